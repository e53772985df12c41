//! Passes TCP connections on from the ports that neither passt nor the kernel can serve.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};

/// Each takes two threads. Further clients are turned away.
const MOST_CONNECTIONS: usize = 4096;
/// For what an ended guest wrote last.
const LINGER: Duration = Duration::from_secs(1);

/// Its descriptor is readable when a client waits.
pub struct Proxy {
    poller: OwnedFd,
    listeners: Vec<(TcpListener, SocketAddr)>,
    /// Each connection holds a clone.
    open: Arc<()>,
}

impl AsFd for Proxy {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

/// The keys of what is ready in an epoll set.
pub fn ready(poller: impl AsFd) -> io::Result<Vec<u64>> {
    let mut events = Vec::with_capacity(64);
    epoll::wait(poller, spare_capacity(&mut events), Some(&Timespec::default()))?;
    Ok(events.iter().map(|event| { event.data }.u64()).collect())
}

impl Proxy {
    /// Each listening socket, with where its clients go.
    pub fn new(sockets: impl IntoIterator<Item = (OwnedFd, SocketAddr)>) -> io::Result<Self> {
        let (poller, mut listeners) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Vec::new());
        for ((socket, target), key) in sockets.into_iter().zip(0..) {
            epoll::add(&poller, &socket, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?;
            listeners.push((socket.into(), target));
        }
        Ok(Self { poller, listeners, open: Arc::default() })
    }

    pub fn accept(&self) -> io::Result<()> {
        for key in ready(&self.poller)? {
            let (listener, target) = &self.listeners[usize::try_from(key).map_err(io::Error::other)?];
            match listener.accept() {
                Ok((client, _)) if Arc::strong_count(&self.open) <= MOST_CONNECTIONS => {
                    let (target, open) = (*target, self.open.clone());
                    _ = small_thread().spawn(move || drop((join(&client, target), open)));
                }
                // The client stays in the queue, and would keep us spinning.
                Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => thread::sleep(Duration::from_millis(1)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Frees the ports at once.
    pub fn finish(self) {
        drop(self.listeners);
        let start = Instant::now();
        while Arc::strong_count(&self.open) > 1 && start.elapsed() < LINGER {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

fn small_thread() -> thread::Builder {
    thread::Builder::new().stack_size(128 << 10)
}

fn join(client: &TcpStream, target: SocketAddr) -> io::Result<()> {
    let server = TcpStream::connect(target)?;
    [client, &server].into_iter().try_for_each(|stream| stream.set_nodelay(true))?;
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        _ = to.shutdown(if io::copy(&mut from, &mut to).is_ok() { Shutdown::Write } else { Shutdown::Both });
    };
    thread::scope(|scope| {
        small_thread().spawn_scoped(scope, || pass(client, &server))?;
        pass(&server, client);
        Ok(())
    })
}
