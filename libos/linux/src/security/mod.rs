//! What a thread may do: its credentials, its resource limits, its seccomp filters and its sandbox.

mod bpf;
mod capabilities;
mod credentials;
mod filter;
mod limits;
mod sandbox;

pub use bpf::Program;
pub use capabilities::{Capabilities, FileCapabilities, SecureBit};
pub use credentials::{Credentials, Grant, Ids};
pub use filter::{Filter, allows};
pub use limits::{Limit, Limits};
pub use sandbox::Sandbox;
