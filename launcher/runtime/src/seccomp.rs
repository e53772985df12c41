//! Compiles a seccomp profile for the library OS.
//!
//! libseccomp takes milliseconds for the hundreds of calls in an engine's default profile. So it gets only the rules
//! that look at arguments, and the others go into a table.

use std::collections::BTreeMap;

use libos_launch::{RELEASE, Seccomp};
use libseccomp::error::SeccompError;
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext};
use nabla_host::text::Shown;
use nabla_spec::capabilities;
use nabla_spec::seccomp::{Circumstances, Comparison, Profile, Rule};
use solo5_abi::linux::CALL_NAMES;

/// libseccomp's time grows faster than their number, and more would hardly fit a filter.
const MOST_COMPARISONS: usize = 1024;
/// As in Linux.
const MOST_INSTRUCTIONS: usize = 4096;
/// The numbers from here on are those of another architecture's calls.
const NUMBERS: usize = 512;
const ARGUMENTS: u32 = 6;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("'{}' is no action that a guest has; use SCMP_ACT_ALLOW, ERRNO, KILL, KILL_PROCESS, TRAP or LOG", Shown(.0))]
    Action(String),
    #[error("'{}' can't be the name of a system call; write it in small letters, without spaces", Shown(.0))]
    Name(String),
    #[error("{0} is no error number; give one below 4096")]
    Errno(u32),
    #[error("'{}' is no comparison; use one such as SCMP_CMP_EQ", Shown(.0))]
    Comparison(String),
    #[error("a call has no argument {0}; give an index from 0 to 5")]
    Index(u32),
    #[error("'{}' is no version of Linux; give one such as 4.8", Shown(.0))]
    Version(String),
    #[error("it has over {MOST_COMPARISONS} comparisons of arguments or {MOST_INSTRUCTIONS} instructions; shorten it")]
    TooLarge,
    #[error("libseccomp refuses its rule for {}: {cause}", Shown(call))]
    Rule { call: String, cause: SeccompError },
    #[error(transparent)]
    Compile(#[from] seccomp_policies::Error),
}

/// Whether each of them holds.
fn holding(circumstances: &Circumstances, bounding: u64) -> Result<Vec<bool>, Error> {
    let version = |text: &str| {
        let mut numbers = text.split('.').map(|number| number.parse::<u32>().ok());
        numbers.next().flatten().zip(numbers.next().flatten()).ok_or_else(|| Error::Version(text.into()))
    };
    let held =
        circumstances.caps.iter().flatten().map(|name| capabilities::bit(name).is_some_and(|bit| bounding & bit != 0));
    let is_ours =
        circumstances.arches.as_ref().filter(|it| !it.is_empty()).map(|all| all.iter().any(|it| it == "amd64"));
    let least = circumstances.min_kernel.as_deref().filter(|it| !it.is_empty()).map(version).transpose()?;
    let ours = version(RELEASE)?;
    Ok(held.chain(is_ours).chain(least.map(|least| ours >= least)).collect())
}

/// As libseccomp names it, and as Linux does.
fn action(name: &str, errno: Option<u32>) -> Result<(ScmpAction, u32), Error> {
    let errno = errno.unwrap_or(libc::EPERM as u32);
    let short = u16::try_from(errno).ok().filter(|it| *it < 4096).ok_or(Error::Errno(errno));
    Ok(match name {
        "SCMP_ACT_ALLOW" => (ScmpAction::Allow, libc::SECCOMP_RET_ALLOW),
        // libseccomp would ask the host whether it has this, and a guest has no audit log.
        "SCMP_ACT_LOG" => (ScmpAction::Allow, libc::SECCOMP_RET_ALLOW),
        "SCMP_ACT_ERRNO" => (ScmpAction::Errno(short?.into()), libc::SECCOMP_RET_ERRNO | errno),
        "SCMP_ACT_TRACE" => (ScmpAction::Trace(0), libc::SECCOMP_RET_TRACE),
        "SCMP_ACT_TRAP" => (ScmpAction::Trap, libc::SECCOMP_RET_TRAP),
        "SCMP_ACT_KILL" | "SCMP_ACT_KILL_THREAD" => (ScmpAction::KillThread, libc::SECCOMP_RET_KILL_THREAD),
        "SCMP_ACT_KILL_PROCESS" => (ScmpAction::KillProcess, libc::SECCOMP_RET_KILL_PROCESS),
        _ => return Err(Error::Action(name.into())),
    })
}

fn compile_comparison(comparison: &Comparison) -> Result<ScmpArgCompare, Error> {
    match comparison.op.parse().map_err(|_| Error::Comparison(comparison.op.clone()))? {
        _ if comparison.index >= ARGUMENTS => Err(Error::Index(comparison.index)),
        ScmpCompareOp::MaskedEqual(_) => Ok(ScmpArgCompare::new(
            comparison.index,
            ScmpCompareOp::MaskedEqual(comparison.value),
            comparison.value_two,
        )),
        operator => Ok(ScmpArgCompare::new(comparison.index, operator, comparison.value)),
    }
}

fn applies(rule: &Rule, bounding: u64) -> Result<bool, Error> {
    let each = |it: &Option<Circumstances>| it.as_ref().map_or(Ok(Vec::new()), |it| holding(it, bounding));
    Ok(!each(&rule.includes)?.contains(&false) && !each(&rule.excludes)?.contains(&true))
}

/// `bounding` is the container's set of capabilities, on which a rule of Docker's may depend.
pub fn compile(profile: &Profile, bounding: u64) -> Result<Seccomp, Error> {
    let numbers: BTreeMap<&str, u16> = CALL_NAMES.split_ascii_whitespace().zip(0..).filter(|it| it.0 != "-").collect();
    let (default, default_verdict) = action(&profile.default_action, profile.default_errno_ret)?;
    let mut context = ScmpFilterContext::new(default).map_err(seccomp_policies::Error::from)?;
    let (mut verdicts, mut newest, mut compared) = (vec![None; NUMBERS], None, 0);
    for rule in profile.syscalls.iter().flatten() {
        let (action, verdict) = action(&rule.action, rule.errno_ret)?;
        if !applies(rule, bounding)? {
            continue;
        }
        let given = rule.args.as_deref().unwrap_or_default();
        let comparisons = given.iter().map(compile_comparison).collect::<Result<Vec<_>, _>>()?;
        // As for runc, a rule that looks at one argument twice holds if any of its comparisons does.
        let repeats = (0..ARGUMENTS).any(|index| given.iter().filter(|it| it.index == index).count() > 1);
        let names = rule.names.iter().flatten().chain(&rule.name);
        let is_plain = |name: &str| name.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        if let Some(mistyped) = names.clone().find(|name| !is_plain(name)) {
            return Err(Error::Name(mistyped.clone()));
        }
        // The other names are those of other architectures' calls.
        for (call, &number) in names.filter_map(|name| numbers.get_key_value(name.as_str())) {
            newest = newest.max(Some(usize::from(number)));
            if action == default {
                continue;
            } else if comparisons.is_empty() {
                // As in libseccomp, a call's first rule without comparisons wins over all its others.
                verdicts[usize::from(number)].get_or_insert(verdict);
                continue;
            }
            compared += comparisons.len();
            if compared > MOST_COMPARISONS {
                return Err(Error::TooLarge);
            }
            for together in comparisons.chunks(if repeats { 1 } else { comparisons.len() }) {
                let added = context.add_rule_conditional(action, i32::from(number), together);
                added.map_err(|cause| Error::Rule { call: (*call).into(), cause })?;
            }
        }
    }
    // As under runc, a call that is newer than the profile seems absent, so that the C library does without it.
    if let Some(newest) = newest.filter(|_| default_verdict & libc::SECCOMP_RET_ACTION == libc::SECCOMP_RET_ERRNO) {
        verdicts[newest + 1..].fill(Some(libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32));
    }
    let program: Vec<_> = seccomp_policies::Filter::export(&context)?.instructions().collect();
    if program.len() > MOST_INSTRUCTIONS { Err(Error::TooLarge) } else { Ok(Seccomp { verdicts, program }) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn compile(rules: Value, bounding: u64) -> Result<Seccomp, Error> {
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules});
        super::compile(&serde_json::from_value(profile).unwrap(), bounding)
    }

    #[test]
    fn a_mistyped_name_is_refused_and_another_architectures_is_not() {
        let denying = |name| compile(json!([{"names": [name], "action": "SCMP_ACT_KILL"}]), 0);
        assert!(["mkdir ", "MKDIR", "mkdir,rmdir"].map(denying).iter().all(|it| matches!(it, Err(Error::Name(_)))));
        assert!(denying("s390_runtime_instr").is_ok());
    }

    #[test]
    fn a_rule_of_dockers_depends_on_capabilities_architecture_and_version() {
        let applies = |key: &str, circumstances: &Value| {
            let rule = json!([{"name": "read", "action": "SCMP_ACT_TRAP", key: circumstances}]);
            compile(rule, 1).unwrap().verdicts[0].is_some()
        };
        for (circumstances, included, excluded) in [
            (json!({}), true, false),
            (json!({"caps": ["CAP_CHOWN"]}), true, true),
            (json!({"caps": ["CAP_CHOWN", "CAP_KILL"]}), false, true),
            (json!({"arches": ["x32", "amd64"]}), true, true),
            (json!({"arches": ["arm"]}), false, false),
            (json!({"minKernel": "4.8"}), true, true),
            (json!({"minKernel": "60.0"}), false, false),
        ] {
            assert_eq!(
                (applies("includes", &circumstances), applies("excludes", &circumstances)),
                (included, !excluded)
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn any_rules_are_compiled_or_refused(
            rules in prop::collection::vec(
                ("read|write|-|", "SCMP_ACT_(ALLOW|ERRNO|KILL|TRAP)", 0..4200_u32,
                 prop::collection::vec((0..7_u32, "SCMP_CMP_(EQ|NE|LT|GE|MASKED_EQ)", any::<u64>()), 0..3)),
                0..5,
            )
        ) {
            let rules = rules.into_iter().map(|(name, action, errno, comparisons)| {
                let args = comparisons.into_iter().map(|(index, op, value)| json!({"index": index, "op": op, "value": value}));
                json!({"names": [name], "action": action, "errnoRet": errno, "args": args.collect::<Value>()})
            });
            if let Ok(Seccomp { verdicts, program }) = compile(rules.collect(), 0) {
                prop_assert!(!program.is_empty() && verdicts[2..].iter().all(Option::is_none));
            }
        }
    }
}
