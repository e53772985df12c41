//! Carries out operations on real files and devices.

use std::cell::OnceCell;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context as _, Result};
use rustix::io::Errno;
use seccomp_policies::Filter;

use super::device::{BATCH, Finished, Io, MOST_OPERATIONS, Operation};
use super::libaio::{self, Context};
use super::room;
use crate::ledger::{Action, Promised};

pub struct Kernel {
    /// One for all tenants, as the host has few, and made at first need, as it slows the worker's exit.
    /// `None` if the host had none left: then each operation is done on the spot.
    context: OnceCell<Option<Context>>,
    /// An eventfd, signalled for each result that comes later.
    results: Arc<OwnedFd>,
    promised: &'static Promised,
    done_on_the_spot: Vec<Finished>,
    discards: mpsc::Sender<Discard>,
    discarded: mpsc::Receiver<Finished>,
    discarding: usize,
}

struct Discard {
    tag: usize,
    disk: BorrowedFd<'static>,
    offset: u64,
    length: u64,
}

impl Kernel {
    /// libaio can't discard, so this starts a thread for that, under `filter`.
    pub fn new(results: Arc<OwnedFd>, promised: &'static Promised, filter: Arc<Filter>) -> Result<Self> {
        let (discards, queue) = mpsc::channel::<Discard>();
        let (finish, discarded) = mpsc::channel();
        let (confine, confined) = mpsc::channel();
        let signal = results.clone();
        let discard = move || {
            let _ = confine.send(filter.install());
            for Discard { tag, disk, offset, length } in queue {
                let result = room::discard(disk, offset, length);
                let _ = finish.send(Finished { tag, result });
                let _ = rustix::io::write(&*signal, &1_u64.to_ne_bytes());
            }
        };
        thread::Builder::new().spawn(discard).context("can't start a thread")?;
        confined.recv()??;
        Ok(Self {
            context: OnceCell::new(),
            results,
            promised,
            done_on_the_spot: Vec::new(),
            discards,
            discarded,
            discarding: 0,
        })
    }

    fn describe(&self, operation: &Operation) -> libc::iocb {
        // SAFETY: it holds only numbers.
        let mut request: libc::iocb = unsafe { std::mem::zeroed() };
        request.aio_data = operation.tag as u64;
        request.aio_fildes = operation.disk.cast_unsigned();
        request.aio_lio_opcode = match operation.action {
            Action::Read => libaio::READ,
            Action::Write => libaio::WRITE,
            Action::Flush | Action::Discard | Action::Allocate => libaio::FDATASYNC,
        };
        (request.aio_buf, request.aio_nbytes) = (operation.data as u64, operation.length);
        request.aio_offset = operation.offset.cast_signed();
        (request.aio_flags, request.aio_resfd) = (libaio::SIGNAL_EVENTFD, self.results.as_raw_fd().cast_unsigned());
        request
    }
}

/// libaio reads a cached file no less synchronously than `pread`, and more slowly.
fn suits_libaio(operation: &Operation) -> bool {
    match operation.action {
        Action::Read => !operation.cached,
        Action::Write | Action::Flush => true,
        Action::Discard | Action::Allocate => false,
    }
}

impl Io for Kernel {
    unsafe fn submit(&mut self, operations: &[Operation]) -> Result<usize, Errno> {
        let count = operations.iter().take(BATCH).take_while(|operation| suits_libaio(operation)).count();
        if count != 0
            && let Some(context) = self.context.get_or_init(|| Context::new(MOST_OPERATIONS).ok())
        {
            let requests: [_; BATCH] = std::array::from_fn(|index| self.describe(&operations[index.min(count - 1)]));
            let requests = &requests.each_ref().map(std::ptr::from_ref)[..count];
            // SAFETY: the caller keeps the buffers valid.
            return self.promised.around(count, || unsafe { context.submit(requests) });
        }
        let Operation { tag, disk, action, offset, length, data, .. } = operations[0];
        let (size, position) = (crate::to_usize(length), offset.cast_signed());
        // SAFETY: the caller keeps the buffer valid, and the disk open, until it has the result.
        let result = unsafe {
            match action {
                Action::Read => libc::pread(disk, data.cast(), size, position),
                Action::Write => libc::pwrite(disk, data.cast(), size, position),
                Action::Flush => libc::fdatasync(disk) as isize,
                Action::Allocate => {
                    let result = room::allocate(BorrowedFd::borrow_raw(disk), offset, length);
                    self.done_on_the_spot.push(Finished { tag, result });
                    return Ok(1);
                }
                Action::Discard => {
                    let discard = Discard { tag, disk: BorrowedFd::borrow_raw(disk), offset, length };
                    self.promised.around(1, || self.discards.send(discard).map(|()| 1).or(Err(Errno::IO)))?;
                    self.discarding += 1;
                    return Ok(1);
                }
            }
        };
        let last_errno = |_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
        self.done_on_the_spot.push(Finished { tag, result: u64::try_from(result).map_err(last_errno) });
        Ok(1)
    }

    fn reap(&mut self, finished: &mut Vec<Finished>) {
        finished.append(&mut self.done_on_the_spot);
        while self.discarding != 0
            && let Ok(discarded) = self.discarded.try_recv()
        {
            self.discarding -= 1;
            finished.push(discarded);
        }
        if let Some(Some(context)) = self.context.get()
            && context.has_events()
        {
            finished.extend(context.events(&mut [libaio::Event::default(); 32]).iter().map(|event| {
                let errno = |_| i32::try_from(-event.result).map_or(Errno::IO, Errno::from_raw_os_error);
                Finished { tag: crate::to_usize(event.data), result: u64::try_from(event.result).map_err(errno) }
            }));
        }
    }
}
