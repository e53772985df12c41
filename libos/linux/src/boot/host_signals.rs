//! Signals that other processes send the guest. Each virtual processor reads its own.
//!
//! A terminal or a cgroup sends one to all of them, so only the first of each process passes it on.

use alloc::rc::Rc;

use linux_raw_sys::general::SIGPIPE;
use solo5_abi::linux::{READER_GONE_CODE, RESIZE_CODE, RESIZE_SIGNAL};

use crate::calls::Task;
use crate::platform::convert::Integer;
use crate::platform::{Handles, Plain};
use crate::sched::driver::{self, Driver, Interest};
use crate::task::signal::signalfd::Record;
use crate::task::signal::{Info, LAST, send_to_process};
use crate::{sched, task, tty};

struct HostSignals;

pub fn listen_to_host(cx: &Task) {
    driver::register(Rc::new(HostSignals), cx);
}

impl Driver for HostSignals {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        Interest { handles: 1 << cx.machine().signals, deadline: None }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        let cx = Task::of(cx);
        let mut record = Record::zeroed();
        while cx.platform().read_stream(cx.machine().signals, record.as_bytes_mut()) == Ok(size_of::<Record>()) {
            if (record.signal.cast_signed(), record.code) == (RESIZE_SIGNAL, RESIZE_CODE) {
                tty::resize_console((record.pointer >> 16).low_bits::<u16>(), record.pointer.low_bits::<u16>(), cx);
            } else if record.signal == SIGPIPE {
                // Any other is for a write that has failed, and whose writer has had a signal of its own.
                if record.code == READER_GONE_CODE {
                    tty::note_console_unread(cx);
                }
            } else if (1..=LAST).contains(&record.signal)
                && cx.vcpu().is_first_of_its_process()
                && let Some(process) = task::owner_of(&cx.vcpu().host)
            {
                // As in a container, a sender outside has no process id.
                _ = send_to_process(&process, Info::new(record.signal, record.code, [0, 0], record.pointer), cx);
            }
        }
    }
}
