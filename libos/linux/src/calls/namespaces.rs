//! Leaving and joining namespaces.

use linux_raw_sys::general::*;

use super::Task;
use super::children::NAMESPACES;
use super::names::check_flags;
use crate::task::namespaces::{Choice, NamespaceFile, SEVERAL};
use crate::task::pidfd;
use crate::{Errno, Result};

impl Task {
    fn unshare(&mut self, flags: u32) -> Result<()> {
        const MEMORY: u32 = CLONE_VM | CLONE_SIGHAND | CLONE_THREAD;
        const OF_PROCESS: u32 = MEMORY | CLONE_FILES | CLONE_FS | CLONE_NEWNS;
        check_flags(flags, OF_PROCESS | CLONE_SYSVSEM | NAMESPACES)?;
        if flags & NAMESPACES & !SEVERAL != 0 {
            return Err(Errno::EPERM);
        }
        let (thread, choice) = (self.thread(), Choice::fresh(flags, self)?);
        let process = &thread.process;
        if flags & OF_PROCESS != 0 {
            process.check_alone(self)?;
        }
        if flags & CLONE_VM != 0 && (process.memory.is_borrowed() || process.memory.is_lent())
            || flags & CLONE_SIGHAND != 0 && process.signals.actions.is_shared()
        {
            return Err(Errno::EINVAL);
        }
        if flags & CLONE_FILES != 0 && process.descriptors.is_shared() {
            self.descriptors().ensure_room_for_copy(self)?;
        }
        if flags & (CLONE_FS | CLONE_NEWNS) != 0 {
            process.directories.unshare();
        }
        if flags & CLONE_FILES != 0 {
            process.descriptors.unshare();
        }
        if flags & CLONE_SYSVSEM != 0 {
            thread.semaphore_undo.take();
        }
        choice.give_to(&thread, self);
        Ok(())
    }

    fn setns(&mut self, descriptor: i32, kinds: u32) -> Result<()> {
        let open = self.descriptors().usable(descriptor, self)?;
        if let Some(file) = open.downcast::<NamespaceFile>() {
            return if kinds == 0 || kinds == file.kind { file.join(self) } else { Err(Errno::EINVAL) };
        }
        let process = pidfd::process_of(&open).ok().filter(|_| kinds != 0 && kinds & !NAMESPACES == 0);
        let process = process.ok_or(Errno::EINVAL)?;
        let thread = process.leader(self).filter(|_| process.ending().is_none()).ok_or(Errno::ESRCH)?;
        if process.is_open_to_caller(self) {
            Choice::of(&thread, kinds, self).join(kinds, self)
        } else {
            Err(Errno::EPERM)
        }
    }
}

calls! {
    __NR_unshare => Task::unshare,
    __NR_setns => Task::setns,
}
