//! `solo5-nabla policy`: the rules in force for a command line.

use seccomp_policies::{Rule, Rules};
use serde_json::json;

const CONDITIONS: &str = "A call must also be a 64-bit one, come from the core's own `syscall` instruction, and carry the \
                          core's secret.\nAny other call is reported, and ends the guest with status 159.\n";

pub fn show(rules: &Rules, json: bool) -> String {
    if !json {
        return format!("{rules}{CONDITIONS}");
    }
    let rule = |rule: &Rule| json!({"call": rule.call, "conditions": rule.arguments(), "why": rule.reason()});
    let listed: Vec<_> = rules.iter().map(rule).collect();
    format!("{:#}\n", json!({"policy": rules.policy(), "calls": rules.calls(), "rules": listed}))
}
