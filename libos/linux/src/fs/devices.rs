//! The character devices.

use alloc::rc::Rc;

use linux_raw_sys::general::{IN_ACCESS, IN_MODIFY};
use linux_raw_sys::ioctl::RNDGETENTCNT;

use super::Context;
use crate::fs::file::{Backing, File, OpenFile};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::parallel::Transfer;
use crate::fs::transfer::in_steps;
use crate::memory::user::{Sink, Source, UserPtr};
use crate::{Errno, Result};

/// The size of Linux's pool of entropy.
pub const POOL_BITS: u32 = 256;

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

/// Character devices that a layer above this one implements.
pub trait CharacterDriver {
    /// The usual path and the number of each that `/dev` has from the start.
    fn nodes(&self) -> &'static [(&'static str, u64)];

    fn has(&self, number: u64) -> bool;

    /// `flags` are the open file's, and `asked` those that `open` was given.
    fn open(&self, handle: Handle, number: u64, flags: u32, asked: u32, cx: &mut Context) -> Result<Rc<OpenFile>>;
}

pub fn register(driver: &'static dyn CharacterDriver, cx: &Context) {
    cx.fs().character_drivers.write(cx).push(driver);
}

/// Each device's usual path, and its number.
pub fn nodes(cx: &Context) -> impl Iterator<Item = (&'static str, u64)> + use<> {
    let others = cx.fs().character_drivers.get().into_iter().flat_map(|driver| driver.nodes().iter().copied());
    DEVICES.into_iter().map(|(path, number, _)| (path, number)).chain(others)
}

struct Device {
    handle: Handle,
    behaviour: Behaviour,
}

/// `flags` are the open file's, and `asked` those that `open` was given.
pub fn open(handle: Handle, flags: u32, asked: u32, cx: &mut Context) -> Result<Rc<OpenFile>> {
    let wanted = handle.inode().attributes(cx)?.device;
    match DEVICES.into_iter().find(|&(_, number, _)| number == wanted) {
        Some((_, _, behaviour)) => Ok(OpenFile::new(Device { handle, behaviour }, flags)),
        None => {
            let driver = cx.fs().character_drivers.read(cx).iter().copied().find(|driver| driver.has(wanted));
            driver.ok_or(Errno::ENXIO)?.open(handle, wanted, flags, asked, cx)
        }
    }
}

impl Device {
    fn note(&self, count: usize, event: u32, cx: &Context) -> usize {
        if count > 0 {
            self.handle.entry.notify(event, cx);
        }
        count
    }
}

impl File for Device {
    by_handle!();

    fn read(&self, _: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        let count = match self.behaviour {
            Behaviour::Zero | Behaviour::Full => to.write_zeroes(to.remaining()),
            Behaviour::Random => in_steps(to.remaining(), |_| {
                let mut bytes = [0; 1024];
                let bytes = &mut bytes[..to.remaining().min(1024)];
                cx.platform().entropy(bytes);
                to.write(bytes)
            }),
            Behaviour::Null => Ok(0),
        }?;
        Ok(self.note(count, IN_ACCESS, cx))
    }

    fn write(&self, _: &OpenFile, from: &mut Source, cx: &mut Context) -> Result<usize> {
        if self.behaviour == Behaviour::Full {
            Err(Errno::ENOSPC)
        } else {
            Ok(self.note(from.remaining(), IN_MODIFY, cx))
        }
    }

    fn read_at(&self, open: &OpenFile, to: &mut Sink, _: u64, cx: &mut Context) -> Result<usize> {
        self.read(open, to, cx)
    }

    fn write_at(&self, open: &OpenFile, from: &mut Source, _: u64, cx: &mut Context) -> Result<usize> {
        self.write(open, from, cx)
    }

    fn read_in_parallel(&self, to: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        cx.unwatched()?;
        match self.behaviour {
            Behaviour::Zero | Behaviour::Full => to.write_zeroes(to.remaining()).ok().map(Ok),
            Behaviour::Null => Some(Ok(0)),
            Behaviour::Random => None,
        }
    }

    fn write_in_parallel(&self, from: &mut Source, cx: &Transfer) -> Option<Result<usize>> {
        cx.unwatched().filter(|()| self.behaviour != Behaviour::Full).map(|()| Ok(from.remaining()))
    }

    fn seek(&self, _: i64, _: u32, _: &mut Context) -> Result<u64> {
        Ok(0)
    }

    /// The host's pool has been full since before the guest started.
    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64, cx: &mut Context) -> Result<usize> {
        match (self.behaviour, request) {
            (Behaviour::Random, RNDGETENTCNT) => UserPtr::new(argument).write(POOL_BITS, cx).map(|()| 0),
            (Behaviour::Random, _) => Err(Errno::EINVAL),
            _ => Err(Errno::ENOTTY),
        }
    }

    fn backing(&self) -> Result<Backing> {
        if self.behaviour == Behaviour::Zero { Ok(Backing::Zeroes) } else { Err(Errno::ENODEV) }
    }
}
