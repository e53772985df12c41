//! A process's table of descriptors.

mod drafts;

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::sync::atomic::AtomicBool;

use linux_raw_sys::general::{O_PATH, RLIMIT_NOFILE};

use super::Context;
use crate::fs::file::OpenFile;
use crate::platform::convert::to_usize;
use crate::sched::Lock;
use crate::{Errno, Result, memory};

pub use drafts::Peeked;

struct Slot {
    file: Rc<OpenFile>,
    close_on_exec: bool,
    /// Only the shared mode ever finds it set: see [`drafts`].
    is_closed: AtomicBool,
}

impl Slot {
    fn new(file: Rc<OpenFile>, close_on_exec: bool) -> Self {
        Self { file, close_on_exec, is_closed: AtomicBool::new(false) }
    }
}

impl Clone for Slot {
    fn clone(&self) -> Self {
        Self::new(self.file.clone(), self.close_on_exec)
    }
}

#[derive(Clone, Default)]
pub struct Table {
    slots: Lock<Vec<Option<Slot>>>,
    /// No descriptor below this is free.
    first_free: Cell<usize>,
    drafts: drafts::Drafts,
}

/// The methods that add or close a descriptor are for the current process's table.
impl Table {
    fn with_slot<T>(&self, descriptor: i32, cx: &Context, action: impl FnOnce(&mut Slot) -> T) -> Result<T> {
        self.slots.write(cx).get_mut(index(descriptor)).and_then(Option::as_mut).map(action).ok_or(Errno::EBADF)
    }

    pub fn get(&self, descriptor: i32, cx: &Context) -> Result<Rc<OpenFile>> {
        self.with_slot(descriptor, cx, |slot| slot.file.clone())
    }

    /// As [`Self::get`], but what was opened with `O_PATH` is `EBADF`, as it is for most calls.
    pub fn usable(&self, descriptor: i32, cx: &Context) -> Result<Rc<OpenFile>> {
        self.get(descriptor, cx)
            .and_then(|open| if open.flags.get() & O_PATH == 0 { Ok(open) } else { Err(Errno::EBADF) })
    }

    pub fn closes_on_exec(&self, descriptor: i32, cx: &Context) -> Result<bool> {
        self.with_slot(descriptor, cx, |slot| slot.close_on_exec)
    }

    pub fn set_close_on_exec(&self, descriptor: i32, close_on_exec: bool, cx: &Context) -> Result<()> {
        self.with_slot(descriptor, cx, |slot| slot.close_on_exec = close_on_exec)
    }

    /// How far `select` looks: as on Linux, to the end of the table as it has grown.
    pub fn capacity(&self, cx: &Context) -> usize {
        self.slots.read(cx).len().next_power_of_two().max(64)
    }

    /// The lowest free descriptor from `lowest` on, or `EMFILE`. `ENOMEM` if there is no room for another file.
    pub fn next_free(&self, lowest: usize, cx: &Context) -> Result<i32> {
        memory::ensure_room_for_records(0, cx)?;
        let slots = self.slots.read(cx);
        let mut free = lowest.max(self.first_free.get());
        while slots.get(free).is_some_and(Option::is_some) {
            free += 1;
        }
        if lowest <= self.first_free.get() {
            self.first_free.set(free);
        }
        i32::try_from(free).ok().filter(|_| free < limit(cx)).ok_or(Errno::EMFILE)
    }

    /// Gives the file the lowest free descriptor.
    pub fn add(&self, file: Rc<OpenFile>, close_on_exec: bool, cx: &Context) -> Result<i32> {
        let descriptor = self.next_free(0, cx)?;
        self.put(descriptor, file, close_on_exec, cx).map(|()| descriptor)
    }

    /// Gives the file this descriptor, and closes what had it.
    pub fn put(&self, descriptor: i32, file: Rc<OpenFile>, close_on_exec: bool, cx: &Context) -> Result<()> {
        let index = index(descriptor);
        if index >= limit(cx) {
            return Err(Errno::EBADF);
        }
        let mut slots = self.slots.write(cx);
        if slots.len() <= index {
            if slots.capacity() <= index {
                memory::ensure_room_for_records(index * size_of::<Option<Slot>>(), cx)?;
            }
            slots.resize(index + 1, None);
        }
        let old = slots[index].replace(Slot::new(file, close_on_exec));
        drop(slots);
        if let Some(old) = old {
            old.file.descriptor_closed(cx.process_id(), cx);
        }
        Ok(())
    }

    pub fn close(&self, descriptor: i32, cx: &Context) -> Result<()> {
        let old = self.slots.write(cx).get_mut(index(descriptor)).and_then(Option::take).ok_or(Errno::EBADF)?;
        self.first_free.set(self.first_free.get().min(index(descriptor)));
        old.file.descriptor_closed(cx.process_id(), cx);
        Ok(())
    }

    pub fn close_all(&self, cx: &Context) {
        self.all(cx).into_iter().for_each(|descriptor| _ = self.close(descriptor, cx));
        self.slots.take();
    }

    /// Fails with `ENOMEM` unless there is room for a copy of it.
    pub fn ensure_room_for_copy(&self, cx: &Context) -> Result<()> {
        let bytes = size_of_val(&self.slots.read(cx)[..]);
        memory::ensure_room_for_records(bytes, cx)
    }

    /// The descriptors in use, in order.
    pub fn all(&self, cx: &Context) -> Vec<i32> {
        (0..)
            .zip(self.slots.read(cx).iter())
            .filter_map(|(descriptor, slot)| slot.as_ref().map(|_| descriptor))
            .collect()
    }
}

/// A negative descriptor lies beyond every table.
fn index(descriptor: i32) -> usize {
    usize::try_from(descriptor).unwrap_or(usize::MAX)
}

/// One more than the highest descriptor that the current process may have.
pub fn limit(cx: &Context) -> usize {
    to_usize(cx.limit(RLIMIT_NOFILE))
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Nothing;
    impl crate::fs::file::File for Nothing {
        fn name(&self, _: &Context) -> Vec<u8> {
            Vec::new()
        }
    }

    #[test]
    fn the_lowest_free_descriptor_is_used() {
        let cx = crate::testing::start();
        let table = Table::default();
        let open = || table.add(OpenFile::new(Nothing, 0), false, cx).unwrap();
        assert_eq!([open(), open(), open()], [0, 1, 2]);
        table.close(1, cx).unwrap();
        assert_eq!(table.next_free(2, cx), Ok(3));
        assert_eq!([open(), open()], [1, 3]);
        assert_eq!(table.close(-1, cx), Err(Errno::EBADF));
    }
}
