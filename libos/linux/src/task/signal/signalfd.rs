//! A file from which signals are read.

use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{NSIGPOLL, POLLIN, SI_SIGIO, SI_TIMER, SIGCHLD};

use super::{Info, SignalSet};
use crate::fs::file::{File, OpenFile};
use crate::memory::user::Sink;
use crate::platform::convert::Integer;
use crate::platform::{Plain, plain};
use crate::sched::wait::{Events, WaitQueue};
use crate::task::Context;
use crate::task::signal::sigio::WITH_OWN_CODES;
use crate::{Errno, Result, fs};

const LAST_POLL_CODE: i32 = NSIGPOLL.cast_signed();

/// Linux's `struct signalfd_siginfo`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Record {
    pub signal: u32,
    errno: i32,
    pub code: i32,
    sender: [u32; 2],
    descriptor: i32,
    timer: u32,
    band: u32,
    overruns: u32,
    trap: u32,
    status: i32,
    integer: i32,
    pub pointer: u64,
    rest: [u64; 9],
}
plain!(Record);

impl From<Info> for Record {
    fn from(Info { signal, errno, code, source, value, .. }: Info) -> Self {
        let record = Self { signal, errno, code, integer: value.low_bits::<i32>(), pointer: value, ..Self::default() };
        match code {
            SI_TIMER => Self { timer: source[0], overruns: source[1], ..record },
            1.. if signal == SIGCHLD => {
                Self { sender: source, status: value.low_bits::<i32>(), integer: 0, pointer: 0, ..record }
            }
            SI_SIGIO | 1..=LAST_POLL_CODE if code == SI_SIGIO || !WITH_OWN_CODES.contains(&signal) => {
                Self { band: source[0], descriptor: value.low_bits::<i32>(), integer: 0, pointer: 0, ..record }
            }
            _ => Self { sender: source, ..record },
        }
    }
}

pub struct SignalFile {
    pub wanted: Cell<SignalSet>,
    arrivals: &'static WaitQueue,
}

impl SignalFile {
    pub fn new(wanted: SignalSet, cx: &Context) -> Self {
        Self { wanted: Cell::new(wanted), arrivals: &cx.tasks().signal_arrivals }
    }
}

impl File for SignalFile {
    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        let room = to.remaining() / size_of::<Record>();
        if room == 0 {
            return Err(Errno::EINVAL);
        }
        cx.process().signals.arrivals.retry_unless(open.is_nonblocking(), cx, |cx| {
            let signals = core::iter::from_fn(|| super::take(self.wanted.get(), cx)).take(room);
            match signals.map(|info| to.write(Record::from(info).as_bytes_mut())).sum() {
                Ok(0) => Err(Errno::EAGAIN),
                outcome => outcome,
            }
        })
    }

    fn name(&self, _: &fs::Context) -> Vec<u8> {
        b"anon_inode:[signalfd]".into()
    }

    fn readiness(&self, cx: &fs::Context) -> Events {
        let cx = Context::of(cx);
        if super::pending(cx) & self.wanted.get() != 0 { POLLIN } else { 0 }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(self.arrivals)
    }
}
