//! The few calls of libaio that the worker uses.

use std::ffi::{c_int, c_long, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::io::Errno;

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const FDATASYNC: u16 = 3;
/// Signals `aio_resfd` when the request completes.
pub const SIGNAL_EVENTFD: u32 = 1;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Event {
    pub data: u64,
    request: u64,
    pub result: i64,
    unused: i64,
}

/// The start of the kernel's ring of events, whose address is the context's handle.
#[repr(C)]
struct Ring {
    id_and_size: [u32; 2],
    head: AtomicU32,
    tail: AtomicU32,
}

#[link(name = "aio")]
unsafe extern "C" {
    fn io_setup(depth: c_int, context: *mut *mut Ring) -> c_int;
    fn io_submit(context: *mut Ring, count: c_long, requests: *const *const libc::iocb) -> c_int;
    fn io_getevents(context: *mut Ring, least: c_long, most: c_long, events: *mut Event, timeout: *mut c_void)
    -> c_int;
}

/// It lasts as long as the process: destroying one takes tens of milliseconds.
pub struct Context(*mut Ring);

impl Context {
    pub fn new(depth: u16) -> Result<Self, Errno> {
        let mut ring = null_mut();
        // SAFETY: it stores one pointer.
        count(unsafe { io_setup(depth.into(), &raw mut ring) }).map(|_| Self(ring))
    }

    /// Returns how many the kernel took. An error is that of the first.
    ///
    /// # Safety
    /// Each request is valid during the call, and its buffer until its event has been collected.
    pub unsafe fn submit(&self, requests: &[*const libc::iocb]) -> Result<usize, Errno> {
        // SAFETY: the caller's promise.
        count(unsafe { io_submit(self.0, (requests.len() as u64).cast_signed(), requests.as_ptr()) })
    }

    /// Needs no system call.
    pub fn has_events(&self) -> bool {
        // SAFETY: the kernel keeps the ring mapped, and libaio itself reads these two words.
        unsafe { (*self.0).head.load(Relaxed) != (*self.0).tail.load(Relaxed) }
    }

    /// Never waits.
    pub fn events<'a>(&self, room: &'a mut [Event]) -> &'a [Event] {
        let most = (room.len() as u64).cast_signed();
        // SAFETY: it stores at most `most` events.
        let stored = count(unsafe { io_getevents(self.0, 0, most, room.as_mut_ptr(), null_mut()) });
        &room[..stored.unwrap_or(0)]
    }
}

fn count(result: c_int) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result))
}
