//! What a private server, a service or a reconnector receives from the launcher that started it.

use std::io;
use std::os::fd::OwnedFd;

use nabla_host::channel::Channel;
use serde::de::DeserializeOwned;

use crate::ring::Ends;

/// Receives the ring of a [`Source::Service`](crate::Source::Service).
pub fn take_ring(parent: &Channel) -> io::Result<Ends> {
    let ((), descriptors) = parent.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
    let [ring, kick, wake] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
    Ok(Ends { ring, kick, wake })
}

/// Receives all that [`attach`](crate::attach) hands over: each message with its descriptor and its ring.
pub fn take_over<T: DeserializeOwned>(parent: &Channel) -> io::Result<Vec<(T, OwnedFd, Ends)>> {
    // A working directory would keep its file system from being unmounted.
    std::env::set_current_dir("/")?;
    let mut work = Vec::new();
    while let Some((message, descriptors)) = parent.receive()? {
        let [first, ring, kick, wake] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        work.push((message, first, Ends { ring, kick, wake }));
    }
    Ok(work)
}
