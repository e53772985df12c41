//! The character devices.

use alloc::rc::Rc;

use linux_raw_sys::general::{IN_ACCESS, IN_MODIFY};

use crate::file::{Backing, File, OpenFile};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::terminal;
use crate::fs::transfer::in_steps;
use crate::user::{Sink, Source};
use crate::{Errno, Result, kernel};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Behaviour {
    Null,
    Zero,
    Full,
    Random,
}

const fn number(major: u64, minor: u64) -> u64 {
    major << 8 | minor
}

const DEVICES: [(&str, u64, Behaviour); 5] = [
    ("/dev/null", number(1, 3), Behaviour::Null),
    ("/dev/zero", number(1, 5), Behaviour::Zero),
    ("/dev/full", number(1, 7), Behaviour::Full),
    ("/dev/random", number(1, 8), Behaviour::Random),
    ("/dev/urandom", number(1, 9), Behaviour::Random),
];

/// Each device's usual path, and its number.
pub fn nodes() -> impl Iterator<Item = (&'static str, u64)> {
    let terminals = [("/dev/tty", terminal::CONTROLLING), ("/dev/ptmx", terminal::MULTIPLEXER)];
    DEVICES.into_iter().map(|(path, number, _)| (path, number)).chain(terminals)
}

struct Device {
    handle: Handle,
    behaviour: Behaviour,
}

/// `flags` are the open file's, and `asked` those that `open` was given.
pub fn open(handle: Handle, flags: u32, asked: u32) -> Result<Rc<OpenFile>> {
    let wanted = handle.inode().attributes()?.device;
    match DEVICES.into_iter().find(|&(_, number, _)| number == wanted) {
        Some((_, _, behaviour)) => Ok(OpenFile::new(Device { handle, behaviour }, flags)),
        None => terminal::open(handle, wanted, flags, asked),
    }
}

impl Device {
    fn note(&self, count: usize, event: u32) -> usize {
        if count > 0 {
            self.handle.entry.notify(event);
        }
        count
    }
}

impl File for Device {
    by_handle!();

    fn read(&self, _: &OpenFile, to: &mut Sink) -> Result<usize> {
        let count = match self.behaviour {
            Behaviour::Zero | Behaviour::Full => to.write_zeroes(to.remaining()),
            Behaviour::Random => in_steps(to.remaining(), |_| {
                let mut bytes = [0; 1024];
                let bytes = &mut bytes[..to.remaining().min(1024)];
                kernel().platform.entropy(bytes);
                to.write(bytes)
            }),
            Behaviour::Null => Ok(0),
        }?;
        Ok(self.note(count, IN_ACCESS))
    }

    fn write(&self, _: &OpenFile, from: &mut Source) -> Result<usize> {
        if self.behaviour == Behaviour::Full { Err(Errno::ENOSPC) } else { Ok(self.note(from.remaining(), IN_MODIFY)) }
    }

    fn read_at(&self, open: &OpenFile, to: &mut Sink, _: u64) -> Result<usize> {
        self.read(open, to)
    }

    fn write_at(&self, open: &OpenFile, from: &mut Source, _: u64) -> Result<usize> {
        self.write(open, from)
    }

    fn seek(&self, _: i64, _: u32) -> Result<u64> {
        Ok(0)
    }

    fn backing(&self) -> Result<Backing> {
        if self.behaviour == Behaviour::Zero { Ok(Backing::Zeroes) } else { Err(Errno::ENODEV) }
    }
}
