//! Answers one connection. Nothing that the client sends is trusted, its descriptors included.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use blk_client::control::{Envelope, Reply, Request, VERSION};
use blk_client::ring::{Ends, SEALS};
use blk_ring::layout::{self, RING_SIZE, SIGNATURE};
use nabla_host::channel::Channel;
use nabla_host::descriptors;
use rustix::fs::{OFlags, fcntl_get_seals, fcntl_getfl, fstat, fstatfs};
use rustix::net::{AddressFamily, SocketType, getpeername, sockopt};

use super::catalog::{Catalog, Lasting};
use super::peer::Peer;
use crate::foreign::Foreign;

const PROGRESS_EVERY: Duration = Duration::from_millis(200);

pub fn converse(client: &Arc<Foreign<Channel>>, peer: &Peer, catalog: &Catalog) {
    let last = answer(client, peer, catalog)
        .unwrap_or_else(|error| Reply::Refused { reason: format!("{error:#}"), lasting: error.is::<Lasting>() });
    // A client that has gone needs no answer.
    let _ = client.send(&last, &[]);
}

fn answer(client: &Arc<Foreign<Channel>>, peer: &Peer, catalog: &Catalog) -> Result<Reply> {
    let received = client.receive::<Envelope<serde_json::Value>>().context("the server got no proper request")?;
    let (Envelope { version, request }, descriptors) = received.context("the server got no request")?;
    ensure!(
        version == VERSION,
        "the client speaks version {version} and the storage server {VERSION}; use programs of one release"
    );
    let request = serde_json::from_value(request).context("the server got no proper request")?;

    let mut last_told = Instant::now();
    // A client that is interrupted stops its long step, since the next report fails.
    let progress = &mut |done, total| {
        if last_told.elapsed() >= PROGRESS_EVERY {
            client.send(&Reply::Progress { done, total }, &[])?;
            last_told = Instant::now();
        }
        Ok(())
    };
    match request {
        Request::Attach(request) => {
            return catalog.attach(&request, check(descriptors)?.into(), peer, client).map(Reply::Attached);
        }
        Request::Status => {
            let (server, volumes) = catalog.status(peer);
            volumes.into_iter().try_for_each(|volume| client.send(&Reply::Volume(Box::new(volume)), &[]))?;
            return Ok(Reply::Status(server));
        }
        _ if !peer.is_administrator() => bail!("only root and the server's own user may change volumes"),
        Request::Create { volume, size, ram, settings } => catalog.create(&volume, size, ram, settings, progress)?,
        Request::Resize { volume, size, shrink } => catalog.resize(&volume, size, shrink, progress)?,
        Request::Set { volume, settings } => catalog.set(&volume, settings)?,
        Request::Remove { volume } => catalog.remove(&volume)?,
    }
    Ok(Reply::Done)
}

/// Makes sure that no use of the three descriptors can block or kill the worker.
fn check(descriptors: Vec<OwnedFd>) -> Result<Ends> {
    let [ring, kick, wake] =
        descriptors.try_into().map_err(|_| anyhow!("an attach request needs three descriptors"))?;
    // The seals come first: until they are known to hold, the size means nothing. Huge pages can run out at a fault.
    let is_sound = fcntl_get_seals(&ring).is_ok_and(|seals| seals.contains(SEALS))
        && fstatfs(&ring)?.f_type == libc::TMPFS_MAGIC
        && fcntl_getfl(&ring)?.contains(OFlags::RDWR)
        && usize::try_from(fstat(&ring)?.st_size) == Ok(RING_SIZE);
    ensure!(is_sound, "the ring is no sealed memfd of {RING_SIZE} bytes");
    let mut signature = [0; SIGNATURE.len()];
    rustix::io::pread(&ring, &mut signature, 0)?;
    ensure!(signature == SIGNATURE, "the ring is not of version {}; use programs of one release", layout::VERSION);

    ensure!(
        fs::read_link(descriptors::path(&kick))?.as_os_str() == "anon_inode:[eventfd]",
        "the kick descriptor is no eventfd"
    );
    let is_stream = sockopt::socket_domain(&wake) == Ok(AddressFamily::UNIX)
        && sockopt::socket_type(&wake) == Ok(SocketType::STREAM)
        && getpeername(&wake).is_ok();
    ensure!(is_stream, "the wake descriptor is no connected Unix stream socket");
    Ok(Ends { ring, kick, wake })
}
