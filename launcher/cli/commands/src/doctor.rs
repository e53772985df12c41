//! `solo5-nabla doctor`: what this host offers, and what to do about what it lacks.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use clap::Args;
use nabla_host::cgroups::Cgroups;
use nabla_host::cpus;
use nabla_host::text::Shown;
use serde_json::json;
use tender_loader::Installation;

use crate::Error;
use crate::output::print;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Required,
    Optional,
}

#[derive(Args)]
pub struct Doctor {
    /// Print one JSON array
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self) -> Result<u8, Error> {
        let findings = examine();
        print(&show(&findings, self.json))?;
        Ok(findings.iter().any(Finding::is_fatal).into())
    }
}

enum Verdict {
    /// With what was found.
    Found(String),
    /// With what is lacking, and the way out.
    Lacking(String),
}

struct Finding {
    name: &'static str,
    need: Need,
    verdict: Verdict,
}

impl Finding {
    fn is_fatal(&self) -> bool {
        self.need == Need::Required && matches!(self.verdict, Verdict::Lacking(_))
    }

    fn state(&self) -> &'static str {
        match (&self.verdict, self.need) {
            (Verdict::Found(_), _) => "ok",
            (Verdict::Lacking(_), Need::Optional) => "lacking",
            (Verdict::Lacking(_), Need::Required) => "FAILED",
        }
    }

    fn detail(&self) -> &str {
        let (Verdict::Found(text) | Verdict::Lacking(text)) = &self.verdict;
        text
    }
}

fn examine() -> Vec<Finding> {
    let (cpu_count, has_namespaces) = (cpu_count(), has_namespaces());
    let checks = [
        ("installation", Need::Required, installation()),
        ("kernel", Need::Required, kernel()),
        ("seccomp", Need::Required, seccomp()),
        ("fsgsbase", Need::Required, tls_instructions()),
        ("protection keys", Need::Optional, keys()),
        ("random addresses", Need::Optional, random_addresses()),
        ("clock", Need::Optional, clock()),
        ("fork", Need::Optional, namespaces(has_namespaces)),
        ("programs", Need::Optional, programs()),
        ("taps", Need::Optional, taps()),
        ("asynchronous I/O", Need::Optional, aio()),
        ("processors", Need::Optional, processors(cpu_count)),
        ("threads", Need::Optional, threads(cpu_count, has_namespaces)),
        ("nvme", Need::Optional, nvme()),
    ];
    checks.into_iter().map(|(name, need, verdict)| Finding { name, need, verdict }).collect()
}

fn show(findings: &[Finding], json: bool) -> String {
    if json {
        let entry = |it: &Finding| json!({"check": it.name, "state": it.state(), "detail": it.detail()});
        return format!("{:#}\n", findings.iter().map(entry).collect::<serde_json::Value>());
    }
    findings.iter().map(|it| format!("{:<8} {:<17} {}\n", it.state(), it.name, it.detail())).collect()
}

fn verdict(good: bool, found: impl Into<String>, advice: impl Into<String>) -> Verdict {
    if good { Verdict::Found(found.into()) } else { Verdict::Lacking(advice.into()) }
}

/// As a guest's own user, since the rules for root differ.
fn has_namespaces() -> bool {
    nabla_host::process::succeeds_in_child(|| {
        // SAFETY: the child has one thread, and neither flag touches its memory or descriptors.
        nabla_host::privileges::give_up().is_ok()
            && unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWPID) } == 0
    })
}

fn namespaces(are_allowed: bool) -> Verdict {
    verdict(
        are_allowed,
        "user namespaces are allowed, so a Linux program can fork",
        "user namespaces are forbidden, so a Linux program can't fork; see the sysctls user.max_user_namespaces, \
         kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns",
    )
}

fn setting(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn installation() -> Verdict {
    let installation = match Installation::find() {
        Ok(installation) => installation,
        Err(error) => return Verdict::Lacking(error.to_string()),
    };
    let parts = ["solo5-nabla-core", "solo5-nabla-compat", "solo5-nabla-init", "reconnector", "flusher", "keeper"]
        .map(|name| installation.part(name));
    let core = parts[0].clone();
    let servers = ["solo5-blkserver", "solo5-netserver"].map(|name| installation.bin.join(name));
    if let Some(missing) = parts.into_iter().chain(servers).find(|it| !it.is_file()) {
        return Verdict::Lacking(format!("{} is missing; run `make`, or `make install` again", Shown(&missing)));
    }
    // Root's guests have users of their own.
    let runner = if rustix::process::geteuid().is_root() { 0o001 } else { 0o111 };
    verdict(
        fs::metadata(&core).is_ok_and(|file| file.mode() & runner != 0),
        Shown(&installation.bin).to_string(),
        format!("{} can't be run by a guest's user; `chmod 755` it", Shown(&core)),
    )
}

fn kernel() -> Verdict {
    let release = setting("/proc/sys/kernel/osrelease");
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    verdict(
        version[..] >= [6, 1][..],
        format!("Linux {release}"),
        format!("Linux {release} is too old; use 6.1 or later"),
    )
}

fn seccomp() -> Verdict {
    let actions = setting("/proc/sys/kernel/seccomp/actions_avail");
    let offered = ["kill_process", "trap"].iter().all(|needed| actions.split(' ').any(|action| action == *needed));
    verdict(offered, "filters can trap and kill", "no guest can be confined; use a kernel with CONFIG_SECCOMP_FILTER")
}

fn tls_instructions() -> Verdict {
    let advice = "guests need it for thread-local storage; boot without `nofsgsbase`, or have the hypervisor offer it";
    verdict(tender_loader::has_tls_instructions(), "guests switch thread-local storage without a system call", advice)
}

fn keys() -> Verdict {
    let advice = "guests run, behind seccomp alone; keys need Intel Skylake-SP, AMD Zen 3 or later, and in a virtual \
                  machine the `pku` flag";
    verdict(tender_loader::has_keys(), "--mpk=auto keeps guests away from the tender", advice)
}

fn random_addresses() -> Verdict {
    let personality = i32::from_str_radix(&setting("/proc/self/personality"), 16).unwrap_or(0);
    verdict(
        setting("/proc/sys/kernel/randomize_va_space") != "0" && personality & libc::ADDR_NO_RANDOMIZE == 0,
        "the tender's core lies somewhere else in each guest",
        "the tender's core is always at one address; set kernel.randomize_va_space=2, and run without `setarch -R`",
    )
}

fn clock() -> Verdict {
    let source = setting("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    verdict(
        ["tsc", "kvm-clock", "hyperv_clocksource_tsc_page"].contains(&source.as_str()),
        format!("{source}, which guests can read without a system call"),
        format!(
            "with the clock source '{source}', each reading takes a trap; boot with clocksource=tsc if it is stable"
        ),
    )
}

fn programs() -> Verdict {
    let has_skopeo = nabla_home::find_program("skopeo").is_some();
    verdict(has_skopeo, "skopeo, for pull and push", "skopeo is missing; install the package skopeo, for pull and push")
}

fn taps() -> Verdict {
    match File::options().read(true).write(true).open("/dev/net/tun") {
        Ok(_) => Verdict::Found("/dev/net/tun opens".into()),
        Err(cause) => Verdict::Lacking(format!(
            "/dev/net/tun: {cause}; run `modprobe tun`, give it mode 0666, or use --net:NAME=@FD"
        )),
    }
}

fn aio() -> Verdict {
    let number = |path| setting(path).parse::<u64>().ok();
    let limits = number("/proc/sys/fs/aio-max-nr").zip(number("/proc/sys/fs/aio-nr"));
    let Some((most, used)) = limits else {
        let advice = "the storage server needs a kernel with CONFIG_AIO; or use --block-mode:NAME=direct";
        return Verdict::Lacking(advice.into());
    };
    let free = most.saturating_sub(used);
    verdict(
        free >= 4096,
        format!("{free} of {most} events are free"),
        format!("only {free} events are free; raise fs.aio-max-nr"),
    )
}

/// What a guest gets without `--cpus`.
fn cpu_count() -> usize {
    cpus::allowed().len().min(cpus::quota(&Cgroups::own()).map_or(usize::MAX, |quota| quota as usize))
}

fn processors(count: usize) -> Verdict {
    let advice = "a guest and its storage server must take turns on one; --block-mode:NAME=direct is faster here";
    verdict(count > 1, format!("{count}, so a guest and its storage server can run at once"), advice)
}

fn threads(count: usize, has_namespaces: bool) -> Verdict {
    let obstacle = if count == 1 {
        "this process has one CPU; widen its affinity or its cgroup's quota"
    } else if !has_namespaces {
        "a further core needs user namespaces, as fork does"
    } else if tender_loader::has_keys() && !tender_loader::keys_hold_with_cores() {
        "before Linux 6.12, keys can't keep a signal frame from other threads; upgrade, or give them up with --mpk=off"
    } else {
        return Verdict::Found(format!("a Linux program's threads run on up to {count} cores"));
    };
    Verdict::Lacking(format!("a Linux program's threads take turns on one core: {obstacle}"))
}

fn nvme() -> Verdict {
    let names = fs::read_dir("/sys/block").into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut disks: Vec<_> =
        names.filter_map(|name| name.into_string().ok()).filter(|name| name.starts_with("nvme")).collect();
    disks.sort();
    verdict(!disks.is_empty(), disks.join(", "), "none found; files and other block devices work as disks too")
}
