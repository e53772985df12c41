//! Signals that other processes send the guest. Each host process reads its own, for the process that it holds.

use alloc::rc::Rc;

use linux_raw_sys::general::SIGPIPE;
use solo5_abi::linux::{READER_GONE_CODE, RESIZE_CODE, RESIZE_SIGNAL};

use super::signalfd::Record;
use super::{Info, LAST, send_to_process};
use crate::driver::{self, Driver, Interest};
use crate::platform::Handles;
use crate::user::Plain;
use crate::{fs, host, kernel};

struct HostSignals;

pub fn listen_to_host() {
    driver::register(Rc::new(HostSignals));
}

impl Driver for HostSignals {
    fn prepare(&self) -> Interest {
        Interest { handles: 1 << kernel().machine.signals, deadline: None }
    }

    fn service(&self, _: Handles) {
        let mut record = Record::zeroed();
        while kernel().platform.read_stream(kernel().machine.signals, record.as_bytes_mut()) == Ok(size_of::<Record>())
        {
            if (record.signal as i32, record.code) == (RESIZE_SIGNAL, RESIZE_CODE) {
                fs::terminal::resize_console((record.pointer >> 16) as u16, record.pointer as u16);
            } else if record.signal == SIGPIPE {
                // Any other is for a write that has failed, and whose writer has had a signal of its own.
                if record.code == READER_GONE_CODE {
                    fs::terminal::note_console_unread();
                }
            } else if (1..=LAST).contains(&record.signal)
                && let Some(process) = host::this().owner.borrow().upgrade()
            {
                // As in a container, a sender outside has no process id.
                _ = send_to_process(&process, Info::new(record.signal, record.code, [0, 0], record.pointer));
            }
        }
    }
}
