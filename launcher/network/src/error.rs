use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;

use nabla_host::text::Shown;

use crate::Port;
use crate::guard::MOST_ADDRESSES;
use crate::routed::MOST_TAPS;

/// Each is one line.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't {action}: {cause}{}", advice(cause))]
    Host { action: &'static str, cause: io::Error },
    #[error("can't publish {}/{}: {cause}{}", port.on_host(), port.protocol, advice_on_port(cause))]
    Publish { port: Port, cause: io::Error },

    #[error(transparent)]
    Installation(Box<tender_loader::Error>),
    #[error("the network server ended as it started")]
    ServerEnded,
    /// With the server's own message.
    #[error("{0}")]
    ServerFailed(String),
    #[error("can't join {0}: {1}")]
    Join(String, String),
    #[error("{0} has no network server to share; restart it, on a tap that has a name if it has one")]
    NotShared(String),
    #[error("nothing enters or leaves the internal network {0}; leave out -p, --allow-out and --allow-host")]
    Internal(String),
    #[error(transparent)]
    Store(#[from] crate::store::Error),

    #[error("a tap can't carry {0}; use --network=server")]
    PortOnTap(Port),
    #[error("a tap can't reach a name server on IPv6; use --dns or --network=server")]
    NameServerOnTap,
    #[error("the host already has a route to {address}/{prefix}; use --network=server")]
    RouteInUse { address: Ipv4Addr, prefix: u8 },
    #[error("{MOST_TAPS} guests have a tap already; use --network=server")]
    TooManyTaps,

    #[error(
        "another guest is running in this network namespace, and they can share it only if both run Linux programs; \
         put them in a pod or on a user-defined network of Docker's, or give both the annotation solo5-nabla.network=server"
    )]
    Occupied,
    #[error("the container's interface {} is down; bring it up first", Shown(.0))]
    InterfaceDown(String),
    #[error(
        "a guest can't take over the interface {}, which is not a veth, tap, macvlan or ipvlan; give the container a network of its own",
        Shown(.0)
    )]
    InterfaceKind(String),
    #[error("the container has the interfaces {}, and a guest can take over only one; connect it to one network", Shown(.0.join(", ")))]
    SeveralInterfaces(Vec<String>),
    #[error("the container has {0} addresses; a guest takes {MOST_ADDRESSES}")]
    TooManyAddresses(usize),
}

fn advice(cause: &io::Error) -> &'static str {
    if cause.kind() == ErrorKind::PermissionDenied { "; that takes root, or leave the network out" } else { "" }
}

fn advice_on_port(cause: &io::Error) -> &'static str {
    match cause.kind() {
        ErrorKind::AddrInUse => "; stop what has it, or choose another port",
        ErrorKind::PermissionDenied => "; ports below 1024 take root",
        ErrorKind::AddrNotAvailable => "; name an address of this host",
        _ => "",
    }
}

/// For `map_err`: "can't ACTION: cause".
pub fn cannot<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Host { action, cause: cause.into() }
}
