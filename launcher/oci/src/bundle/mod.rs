//! Turns a bundle into a [`GuestSpec`]: a Linux program on the library OS, or a Solo5 unikernel.

pub mod annotations;
mod error;
mod linux;
mod mounts;
pub mod process;
mod program;
mod unikernel;
mod urunc;
mod view;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use annotations::Options;
pub use error::Error;
use error::Result;
use nabla_home::cannot;
use nabla_host::text::say;
use nabla_network::container::Mode;
use nabla_spec::{Bridge, GuestSpec, Keys, MAX_SIZE, MIB, Network, OpenFile, Program, Source};
use program::Kind;
pub use view::View;

use crate::config::Config;

/// The files that a spec names. They are opened before the container's process enters its namespaces, and must stay
/// open until the guest starts.
#[derive(Default)]
pub struct Files(Vec<File>);

impl Files {
    /// `name` is for messages.
    fn hold(&mut self, file: File, name: String) -> OpenFile {
        let descriptor = file.as_raw_fd();
        self.0.push(file);
        OpenFile { descriptor, name }
    }
}

/// `packed_root` is only called for a Linux program.
pub fn describe(
    config: &Config,
    has_own_network: bool,
    allows_host: bool,
    packed_root: impl FnOnce() -> crate::Result<File>,
) -> crate::Result<(GuestSpec, Files)> {
    config.root.path.read_dir().map_err(cannot("read the root", &config.root.path))?;
    let (options, memory) = (Options::read(&config.annotations)?, memory(config)?);
    let (view, mut files) = (View::new(config), Files::default());
    let namespace = Network::Namespace { passes_address: options.passes_address };
    let (program, network) = match Kind::find(config, &view)? {
        // A unikernel makes no Linux calls, and has no users or paths, so the restrictions have nothing to act on.
        Kind::Unikernel(found) => {
            let network = if unikernel::has_network(&found)? { namespace } else { Network::default() };
            (Program::Unikernel(unikernel::describe(found, config, &view, &mut files)?), network)
        }
        Kind::Linux => {
            let network = match () {
                // A pod's sandbox leaves the interface to the container that follows it.
                () if config.is_sandbox() => Network::default(),
                () if has_own_network => namespace,
                () => hosts_network(config, allows_host),
            };
            let root = || Ok(Source::Open(files.hold(packed_root()?, "the container's root".into())));
            (Program::Linux(linux::describe(config, &view, &options, root)?.into()), network)
        }
    };
    if options.keys == Keys::Off && tender_loader::has_keys() {
        say(format_args!("running without protection keys, as the annotation {} asks", annotations::KEYS));
    }
    let Options { keys, executable_heap, .. } = options;
    let has_default_memory = memory.is_none() && matches!(program, Program::Linux(_));
    Ok((GuestSpec { memory, has_default_memory, keys, executable_heap, network, ..GuestSpec::new(program) }, files))
}

/// None leaves it to what the namespace holds. Docker writes its resolver's address only when it plugs the network in.
pub fn network_mode(config: &Config) -> crate::Result<Option<Mode>> {
    let resolv_conf =
        config.mounts.iter().filter(|mount| Path::new(&mount.destination) == Path::new("/etc/resolv.conf"));
    let is_on_loopback = |line: &str| line.split_whitespace().eq(["nameserver", "127.0.0.11"]);
    let mut texts = resolv_conf
        .filter(|mount| Path::new(&mount.source).is_file())
        .flat_map(|it| std::fs::read_to_string(&it.source));
    let needs_loopback = config.is_in_pod() || texts.any(|text| text.lines().any(is_on_loopback));
    Ok(Options::read(&config.annotations)?.network.or(needs_loopback.then_some(Mode::Server)))
}

fn memory(config: &Config) -> Result<Option<u64>> {
    match u64::try_from(config.linux.resources.memory.limit) {
        Ok(0) | Err(_) => Ok(None),
        Ok(limit @ ..MIB) => Err(Error::TooLittleMemory(limit)),
        Ok(limit) => Ok(Some((limit / MIB * MIB).min(MAX_SIZE))),
    }
}

/// The nearest that a guest can have. Whoever asks for the host's network usually means its addresses too.
fn hosts_network(config: &Config, allows_host: bool) -> Network {
    if !config.is_build_step() {
        say("a guest can't share the host's network: it can connect out, but none of its ports is reachable; \
             give it a network of its own");
    }
    Network::Bridge(Bridge { allows_host, is_optional: true, ..Bridge::default() })
}
