//! `solo5-netserver status`: the server of each network that has guests.

use std::fmt::Write;

use nabla_home::{cannot, names_in};
use nabla_host::text::Shown;
use net_job::NETWORKS;
use net_job::door::{Attached, Request, status_after};
use serde_json::{Value, json};

pub fn report(is_json: bool) -> Result<String, nabla_home::Error> {
    let folder = nabla_home::folder(NETWORKS)?;
    let (mut text, mut list) = (String::new(), Vec::new());
    for name in names_in(&folder)?.iter().filter(|it| !it.starts_with('.')) {
        let path = folder.join(name);
        let Some(status) = status_after(Request::Status, &path).map_err(cannot("ask the server of", &path))? else {
            continue;
        };
        _ = writeln!(text, "{}: worker {}, restarted {} times", Shown(name), status.worker_pid, status.restarts);
        for Attached { name, segment, connections, .. } in &status.guests {
            _ = writeln!(text, "  {}  {}  {connections} connections through the host", segment.guest, Shown(name));
        }
        let guest = |it: &Attached| json!({"id": it.id, "name": it.name, "address": it.segment.guest, "connections": it.connections});
        let guests: Value = status.guests.iter().map(guest).collect();
        list.push(
            json!({"network": name, "worker_pid": status.worker_pid, "restarts": status.restarts, "guests": guests}),
        );
    }
    Ok(match (is_json, list.is_empty()) {
        (true, _) => format!("{:#}\n", Value::from(list)),
        (false, true) => "No network has a guest.\n".into(),
        (false, false) => text,
    })
}
