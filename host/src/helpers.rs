//! Every process that serves a guest from outside it. To add one:
//!
//! 1. Write its policy, `seccomp-policies/NAME.toml`.
//! 2. Add its entry here.
//! 3. Start it with [`Helper::fork`] or, if it is a program of its own, with [`spawn`](crate::process::spawn).
//! 4. Have it call [`Helper::confine`] before it reads a byte from the guest, and end when the guest does.
//! 5. If the guest can't do without it, give it a [`Supervisor`], which replaces it when it is killed.
//! 6. Have a guest in `tests/test_helpers.py` use it. That test fails until it has seen each entry confined.

use seccomp_policies as policy;

use crate::process::{Helper, Supervisor};

/// Does the I/O that guests ask for on their block rings.
pub static STORAGE_WORKER: Helper = Helper { name: c"blkworker", policy: &policy::BLKWORKER };

/// Starts a private storage server again. That server supervises its own worker, and reads no ring itself.
/// For a layer that is blank, it starts the first one only at the guest's first request.
pub static STORAGE_RESTARTER: Supervisor =
    Supervisor { name: c"blkrestarter", shares_descriptors: false, replaces_crashed: true };

/// Hands a guest's rings to a shared storage server that was started anew.
pub static RECONNECTOR: Helper = Helper { name: c"reconnector", policy: &policy::RECONNECTOR };

/// Serves host folders.
pub static FILE_WORKER: Helper = Helper { name: c"fileserver", policy: &policy::FILESERVER };

/// Has a [`FILE_WORKER`] act as if its guest had ended. Linux never sends this signal.
pub const GUEST_IS_OVER: i32 = libc::SIGSTKFLT;

/// It shares descriptors so that the guest's files stay open, deleted ones too, and its locks stay held.
pub static FILE_SUPERVISOR: Supervisor =
    Supervisor { name: c"filesupervisor", shares_descriptors: true, replaces_crashed: false };

/// Writes what a Linux guest had accepted for its volumes when it died.
pub static FLUSHER: Helper = Helper { name: c"flusher", policy: &policy::FLUSHER };

/// It holds the guest's end of each volume, so to a storage server the guest lasts until a flusher has finished.
pub static FLUSH_SUPERVISOR: Supervisor =
    Supervisor { name: c"flushsupervisor", shares_descriptors: false, replaces_crashed: false };

/// Takes turns on a Linux guest's volumes with the other guests that have them.
pub static KEEPER: Helper = Helper { name: c"keeper", policy: &policy::KEEPER };

/// It holds the open files whose locks are all of a keeper's state.
pub static KEEPER_SUPERVISOR: Supervisor =
    Supervisor { name: c"keepsupervisor", shares_descriptors: false, replaces_crashed: false };

/// Copies an image's files into an empty volume. It has ended before the guest starts.
pub static VOLUME_FILLER: Helper = Helper { name: c"nabla-filler", policy: &policy::VOLUME_FILLER };

/// Owns the host's sockets for a guest, or for all guests of a network.
pub static NETWORK_WORKER: Helper = Helper { name: c"solo5-netserver", policy: &policy::NETSERVER };

/// The same for a container that shares its network namespace.
pub static POD_WORKER: Helper = Helper { name: c"solo5-podserver", policy: &policy::PODSERVER };

/// It shares descriptors so that connections stay open. After a crash, the next worker drops the guest that caused it.
pub static NETWORK_SUPERVISOR: Supervisor =
    Supervisor { name: c"netsupervisor", shares_descriptors: true, replaces_crashed: true };

/// Replaces the [`NETWORK_SUPERVISOR`].
pub static NETWORK_STANDBY: Supervisor =
    Supervisor { name: c"netstandby", shares_descriptors: true, replaces_crashed: false };

/// Passes packets between a Linux guest and the commands that `exec` in it.
pub static EXEC_SERVER: Helper = Helper { name: c"solo5-exec", policy: &policy::EXEC_SERVER };

/// Stands for the process of an engine's detached `exec`.
pub static EXEC_CLIENT: Helper = Helper { name: c"nabla-exec", policy: &policy::EXEC_CLIENT };

/// Passes output on for a command that has become the guest, or that has returned.
pub static STREAM_RELAY: Helper = Helper { name: c"nabla-relay", policy: &policy::STREAM_RELAY };

/// Copies an instance's output to its log and its attached commands, so that its monitor needn't read any.
pub static LOGGER: Helper = Helper { name: c"nabla-logger", policy: &policy::LOGGER };

/// Tells a Linux guest of its terminal's new size.
pub static TERMINAL_WATCHER: Helper = Helper { name: c"nabla-terminal", policy: &policy::TERMINAL_WATCHER };
