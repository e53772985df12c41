//! A process's table of descriptors. The functions work on the current process.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{O_PATH, RLIMIT_NOFILE};

use crate::file::OpenFile;
use crate::{Errno, Result, memory, task};

#[derive(Clone)]
struct Slot {
    file: Rc<OpenFile>,
    close_on_exec: bool,
}

#[derive(Clone, Default)]
pub struct Table {
    slots: RefCell<Vec<Option<Slot>>>,
    /// No descriptor below this is free.
    first_free: Cell<usize>,
}

fn with_slot<T>(descriptor: i32, action: impl FnOnce(&mut Slot) -> T) -> Result<T> {
    let process = task::process();
    let mut slots = process.descriptors.slots.borrow_mut();
    slots.get_mut(descriptor as usize).and_then(Option::as_mut).map(action).ok_or(Errno::EBADF)
}

pub fn get(descriptor: i32) -> Result<Rc<OpenFile>> {
    with_slot(descriptor, |slot| slot.file.clone())
}

/// As [`get`], but what was opened with `O_PATH` is `EBADF`, as it is for most calls.
pub fn usable(descriptor: i32) -> Result<Rc<OpenFile>> {
    get(descriptor).and_then(|open| if open.flags.get() & O_PATH == 0 { Ok(open) } else { Err(Errno::EBADF) })
}

pub fn closes_on_exec(descriptor: i32) -> Result<bool> {
    with_slot(descriptor, |slot| slot.close_on_exec)
}

pub fn set_close_on_exec(descriptor: i32, close_on_exec: bool) -> Result<()> {
    with_slot(descriptor, |slot| slot.close_on_exec = close_on_exec)
}

/// One more than the highest descriptor that the process may have.
pub fn limit() -> usize {
    task::process().limits.current(RLIMIT_NOFILE) as usize
}

/// How far `select` looks: as on Linux, to the end of the table as it has grown.
pub fn capacity() -> usize {
    task::process().descriptors.slots.borrow().len().next_power_of_two().max(64)
}

/// The lowest free descriptor from `lowest` on, or `EMFILE`. `ENOMEM` if there is no room for another file.
pub fn next_free(lowest: usize) -> Result<i32> {
    memory::ensure_room_for_records(0)?;
    let process = task::process();
    let table = &process.descriptors;
    let slots = table.slots.borrow();
    let mut free = lowest.max(table.first_free.get());
    while slots.get(free).is_some_and(Option::is_some) {
        free += 1;
    }
    if lowest <= table.first_free.get() {
        table.first_free.set(free);
    }
    if free < limit() { Ok(free as i32) } else { Err(Errno::EMFILE) }
}

/// Gives the file the lowest free descriptor.
pub fn add(file: Rc<OpenFile>, close_on_exec: bool) -> Result<i32> {
    let descriptor = next_free(0)?;
    put(descriptor, file, close_on_exec).map(|()| descriptor)
}

/// Gives the file this descriptor, and closes what had it.
pub fn put(descriptor: i32, file: Rc<OpenFile>, close_on_exec: bool) -> Result<()> {
    let index = descriptor as usize;
    if index >= limit() {
        return Err(Errno::EBADF);
    }
    let process = task::process();
    let mut slots = process.descriptors.slots.borrow_mut();
    if slots.len() <= index {
        if slots.capacity() <= index {
            memory::ensure_room_for_records(index * size_of::<Option<Slot>>())?;
        }
        slots.resize(index + 1, None);
    }
    let old = slots[index].replace(Slot { file, close_on_exec });
    // Closing may block.
    drop(slots);
    if let Some(old) = old {
        old.file.descriptor_closed(process.id);
    }
    Ok(())
}

pub fn close(descriptor: i32) -> Result<()> {
    let process = task::process();
    let table = &process.descriptors;
    let old = table.slots.borrow_mut().get_mut(descriptor as usize).and_then(Option::take).ok_or(Errno::EBADF)?;
    table.first_free.set(table.first_free.get().min(descriptor as usize));
    old.file.descriptor_closed(process.id);
    Ok(())
}

pub fn close_all() {
    all().into_iter().for_each(|descriptor| _ = close(descriptor));
}

/// The descriptors in use, in order.
pub fn all() -> Vec<i32> {
    task::process().descriptors.all()
}

impl Table {
    pub fn all(&self) -> Vec<i32> {
        (0..)
            .zip(self.slots.borrow().iter())
            .filter_map(|(descriptor, slot)| slot.as_ref().map(|_| descriptor))
            .collect()
    }

    /// The file, and whether it is closed on exec.
    pub fn get(&self, descriptor: i32) -> Option<(Rc<OpenFile>, bool)> {
        self.slots.borrow().get(descriptor as usize)?.clone().map(|slot| (slot.file, slot.close_on_exec))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Nothing;
    impl crate::file::File for Nothing {
        fn name(&self) -> Vec<u8> {
            Vec::new()
        }
    }

    #[test]
    fn the_lowest_free_descriptor_is_used() {
        let open = || add(OpenFile::new(Nothing, 0), false).unwrap();
        assert_eq!([open(), open(), open()], [0, 1, 2]);
        close(1).unwrap();
        assert_eq!(next_free(2), Ok(3));
        assert_eq!([open(), open()], [1, 3]);
        assert_eq!(close(-1), Err(Errno::EBADF));
    }
}
