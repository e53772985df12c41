//! The control socket: claims its path, and gives each connection a thread.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use blk_client::control::{self, Reply};
use nabla_host::channel::Channel;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use super::catalog::Catalog;
use super::peer::Peer;
use super::session;
use crate::foreign::Foreign;
use crate::supervisor::lock;

/// Connections that are being answered; an attached guest's no longer counts. Administrators have no limit.
const MOST_FOR_A_USER: usize = 512;
const MOST_IN_ALL: usize = 2048;
/// How long a client may take to send its request, or to make room for a reply.
const CLIENT_TIME: Duration = Duration::from_secs(5);

pub struct Listener {
    socket: Channel,
    path: PathBuf,
    connections: Mutex<HashMap<u32, usize>>,
}

impl Listener {
    pub fn bind(path: &Path, mode: u32) -> Result<Self> {
        let address = control::address(path)?;
        let bind = || -> Result<Channel> {
            let folder = path.parent().context("it is no file name")?;
            DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
            // Keeps two servers that start together from each taking the other's socket for a stale one.
            let folder = File::open(folder)?;
            flock(&folder, FlockOperation::LockExclusive)?;
            if let Ok(found) = fs::symlink_metadata(path) {
                let probe = Channel::unconnected()?;
                probe.set_timeout(Some(CLIENT_TIME))?;
                match net::connect(&probe, &address) {
                    _ if !found.file_type().is_socket() => bail!("it exists, and is no socket"),
                    Err(Errno::CONNREFUSED) => fs::remove_file(path)?,
                    _ => bail!("another server is listening there"),
                }
            }
            let socket = Channel::unconnected()?;
            net::bind(&socket, &address)?;
            fs::set_permissions(path, Permissions::from_mode(mode))?;
            net::listen(&socket, 1024)?;
            Ok(socket)
        };
        match bind() {
            Ok(socket) => Ok(Self { socket, path: path.to_owned(), connections: Mutex::default() }),
            Err(error) => bail!("can't listen on {}: {error}; choose another path with --socket", path.display()),
        }
    }

    pub fn remove(&self) {
        // The next server would replace it anyway.
        let _ = fs::remove_file(&self.path);
    }

    pub fn admit(&'static self, catalog: &'static Catalog) {
        loop {
            let accepted = net::accept_with(&self.socket, SocketFlags::CLOEXEC);
            if accepted
                .map_err(Into::into)
                .and_then(|socket| self.greet(Channel::from(socket).into(), catalog))
                .is_err()
            {
                // Out of descriptors or threads: slow clients will soon give some back.
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    fn greet(&'static self, client: Foreign<Channel>, catalog: &'static Catalog) -> Result<()> {
        client.set_timeout(Some(CLIENT_TIME))?;
        let peer = Peer::of(&client)?;
        let Some(seat) = self.seat(&peer) else {
            let reason = "the storage server has too many connections; try again".to_owned();
            let _ = client.send(&Reply::Refused { reason, lasting: false }, &[]);
            return Ok(());
        };
        super::spawn("session", move || {
            session::converse(&Arc::new(client), &peer, catalog);
            drop(seat);
        })
    }

    fn seat(&'static self, peer: &Peer) -> Option<Seat> {
        let mut connections = lock(&self.connections);
        let in_all: usize = connections.values().sum();
        let own = connections.get(&peer.user).copied().unwrap_or(0);
        (peer.is_administrator() || own < MOST_FOR_A_USER && in_all < MOST_IN_ALL).then(|| {
            connections.insert(peer.user, own + 1);
            Seat { listener: self, user: peer.user }
        })
    }
}

/// One connection's part of the limits.
struct Seat {
    listener: &'static Listener,
    user: u32,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut connections = lock(&self.listener.connections);
        connections.entry(self.user).and_modify(|count| *count -= 1);
        connections.retain(|_, count| *count != 0);
    }
}
