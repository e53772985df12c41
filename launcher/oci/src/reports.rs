//! `list`, `ps` and `features`.

use std::fs;

use nabla_host::text::Shown;
use serde_json::{Value, json};

use crate::command_line::Globals;
use crate::container::Container;
use crate::{SPECIFICATION, VERSION, bundle, lifecycle, namespaces};

pub fn list(globals: &Globals, is_json: bool, is_quiet: bool) -> String {
    let entries = fs::read_dir(globals.root()).into_iter().flatten();
    let mut ids: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    ids.sort();
    let find = |id: &String| Container::find(globals, id).map_err(|error| globals.log.warn(error)).ok()?;
    let containers = ids.iter().filter_map(find);
    if is_quiet {
        return containers.map(|container| format!("{}\n", Shown(container.id))).collect();
    }
    if is_json {
        return format!("{}\n", containers.map(|container| container.state()).collect::<Value>());
    }
    let width = ids.iter().map(String::len).fold(2, usize::max);
    let row = |[id, pid, status, bundle]: [&str; 4]| format!("{id:width$}   {pid:8} {status:9} {}\n", Shown(bundle));
    let rows = containers.map(|container| container.state()).map(|state| {
        let text = |key| state[key].as_str().unwrap_or_default();
        row([&Shown(text("id")).to_string(), &state["pid"].to_string(), text("status"), text("bundle")])
    });
    row(["ID", "PID", "STATUS", "BUNDLE"]) + &rows.collect::<String>()
}

pub fn ps(container: &Container, is_json: bool) -> String {
    let mut members = lifecycle::members(container);
    // As runc lists no threads, this lists no further cores, which are younger than their process.
    members.sort_by_key(|member| (member.started, member.pid));
    nabla_host::process::keep_one_for_each_memory(&mut members, |member| member.pid);
    let pids = members.into_iter().map(|member| member.pid);
    if is_json {
        return format!("{}\n", pids.collect::<Value>());
    }
    let row = |pid| {
        let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        format!("{pid:<8} {}\n", Shown(String::from_utf8_lossy(&words).replace('\0', " ").trim_end()))
    };
    format!("PID      CMD\n{}", pids.map(row).collect::<String>())
}

pub fn features() -> Value {
    let off = json!({"enabled": false});
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": SPECIFICATION,
        "hooks": ["prestart", "createRuntime", "createContainer", "poststart", "poststop"],
        "mountOptions": [
            "bind", "rbind", "ro", "rro", "rw", "rrw", "tmpcopyup", "exec", "rexec", "noexec", "rnoexec", "suid", "rsuid",
            "nosuid", "rnosuid", "dev", "rdev", "nodev", "rnodev", "symfollow", "rsymfollow", "nosymfollow", "rnosymfollow",
        ],
        "linux": {
            "namespaces": namespaces::KINDS.map(|(name, _)| name),
            "capabilities": nabla_spec::capabilities::names().collect::<Value>(),
            "cgroup": {"v1": true, "v2": true, "systemd": false, "systemdUser": false, "rdma": false},
            "seccomp": {"enabled": true, "archs": ["SCMP_ARCH_X86_64"]},
            "apparmor": {"enabled": true}, "selinux": off, "intelRdt": off,
            "mountExtensions": {"idmap": off},
        },
        "potentiallyUnsafeConfigAnnotations": bundle::annotations::WEAKENING,
        "annotations": {"solo5-nabla.version": VERSION},
    })
}
