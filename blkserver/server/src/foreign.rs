//! Closes a client's sockets without waiting.
//!
//! A client can queue a TCP socket with `SO_LINGER` on one of them. Whoever closes ours closes that too, and would
//! sleep for as long as the client likes. Only a signal ends that sleep.

use std::mem::{ManuallyDrop, zeroed};
use std::ops::Deref;
use std::ptr::null_mut;

pub struct Foreign<T>(ManuallyDrop<T>);

impl<T> From<T> for Foreign<T> {
    fn from(sockets: T) -> Self {
        Self(ManuallyDrop::new(sockets))
    }
}

impl<T> Deref for Foreign<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for Foreign<T> {
    fn drop(&mut self) {
        let timer = start_interrupting();
        // SAFETY: the value is not used again, nor is the timer.
        unsafe {
            ManuallyDrop::drop(&mut self.0);
            timer.map(|timer| libc::timer_delete(timer));
        }
    }
}

/// Signals this thread each millisecond. None if the host has no timer to spare.
fn start_interrupting() -> Option<libc::timer_t> {
    extern "C" fn do_nothing(_: i32) {}

    let period = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };
    // SAFETY: all zeroes is a valid event, the handler is safe anywhere, and each pointer is to a local.
    unsafe {
        let (mut event, mut timer): (libc::sigevent, _) = (zeroed(), null_mut());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGURG);
        event.sigev_notify_thread_id = libc::gettid();
        libc::signal(libc::SIGURG, do_nothing as extern "C" fn(i32) as usize);
        (libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer) == 0).then(|| {
            libc::timer_settime(timer, 0, &libc::itimerspec { it_interval: period, it_value: period }, null_mut());
            timer
        })
    }
}
