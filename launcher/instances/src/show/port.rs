//! `port`.

use clap::Args;
use launcher::Error;
use nabla_host::text::Shown;

use crate::store::Store;

#[derive(Args)]
pub struct Port {
    instance: String,
    /// Only the host's side of this port of the guest
    #[arg(value_name = "PORT[/udp]")]
    port: Option<String>,
}

impl Port {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        let instance = store.find(&self.instance)?;
        let ports = instance.state().network.ports.into_iter();
        let Some(wanted) = self.port.map(|port| if port.contains('/') { port } else { port + "/tcp" }) else {
            return launcher::print(
                &ports.map(|port| format!("{} -> {}\n", port.guest, port.host)).collect::<String>(),
            );
        };
        match ports.filter(|port| port.guest == wanted).map(|port| format!("{}\n", port.host)).collect::<String>() {
            none if none.is_empty() => Err(format!("{} has not published {}", instance.name, Shown(wanted)).into()),
            lines => launcher::print(&lines),
        }
    }
}
