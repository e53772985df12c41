//! `port`.

use clap::Args;

use nabla_instances::store::Store;

use crate::Error;
use crate::output::print;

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
            return print(&ports.map(|port| format!("{} -> {}\n", port.guest, port.host)).collect::<String>());
        };
        match ports.filter(|port| port.guest == wanted).map(|port| format!("{}\n", port.host)).collect::<String>() {
            none if none.is_empty() => Err(Error::NotPublished { instance: instance.name, port: wanted }),
            lines => print(&lines),
        }
    }
}
