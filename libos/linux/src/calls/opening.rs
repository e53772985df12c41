//! Getting descriptors, and giving them up.

use linux_raw_sys::general::*;

use super::Task;
use super::children::read_extensible;
use super::names::{at, check_flags};
use crate::fs::open::open_memory_file;
use crate::fs::pipe;
use crate::fs::walk::{Caller, Path, SCOPED};
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::Integer;
use crate::{Errno, Result};

const CLOSE_RANGE_UNSHARE: u32 = 2;
const CLOSE_RANGE_CLOEXEC: u32 = 4;
const LONGEST_MEMFD_NAME: usize = 249;

impl Task {
    fn openat(&mut self, directory: i32, path: UserString, flags: u32, mode: u32) -> Result<i32> {
        let path = path.read_path(self)?;
        // So that nothing is created or truncated in vain.
        let descriptors = self.descriptors();
        descriptors.next_free(0, self)?;
        descriptors.expect_drafts(self);
        descriptors.add(
            Caller::current(self).open(&Path::at(directory, path, self)?, flags, mode, self)?,
            flags & O_CLOEXEC != 0,
            self,
        )
    }

    fn openat2(&mut self, directory: i32, path: UserString, how: UserPtr, size: usize) -> Result<i32> {
        const FOR_PATH: u32 = O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
        const FLAGS: u32 = (__O_TMPFILE << 1) - O_CREAT + O_ACCMODE;
        const LIMITS: u32 = (RESOLVE_CACHED << 1) - 1;
        if size < size_of::<[u64; 3]>() {
            return Err(Errno::EINVAL);
        }
        let words = read_extensible::<[u64; 3]>(how, size, self)?.map(u32::try_from);
        let [Ok(flags), Ok(mode), Ok(limits)] = words else { return Err(Errno::EINVAL) };
        let creates = flags & (O_CREAT | __O_TMPFILE) != 0;
        check_flags(flags, if flags & O_PATH == 0 { FLAGS } else { FOR_PATH })?;
        check_flags(mode, if creates { 0o7777 } else { 0 })?;
        check_flags(limits, if limits & RESOLVE_BENEATH == 0 { LIMITS } else { LIMITS & !RESOLVE_IN_ROOT })?;
        if limits & RESOLVE_CACHED != 0 && (creates || flags & O_TRUNC != 0) {
            return Err(Errno::EAGAIN);
        }
        let (path, mut caller) = (at(directory, path, self)?, Caller { limits, ..Caller::current(self) });
        if limits & SCOPED != 0 {
            caller.root = Path::at(directory, b".".into(), self)?.start;
        }
        self.descriptors().next_free(0, self)?;
        self.descriptors().add(caller.open(&path, flags, mode, self)?, flags & O_CLOEXEC != 0, self)
    }

    fn open(&mut self, path: UserString, flags: u32, mode: u32) -> Result<i32> {
        self.openat(AT_FDCWD, path, flags, mode)
    }

    fn creat(&mut self, path: UserString, mode: u32) -> Result<i32> {
        self.open(path, O_CREAT | O_WRONLY | O_TRUNC, mode)
    }

    fn memfd_create(&mut self, name: UserString, flags: u32) -> Result<i32> {
        let name = name.read(LONGEST_MEMFD_NAME + 1, self)?;
        let is_known = flags & !(MFD_CLOEXEC | MFD_ALLOW_SEALING | MFD_EXEC | MFD_NOEXEC_SEAL) == 0;
        if !is_known
            || flags & (MFD_EXEC | MFD_NOEXEC_SEAL) == MFD_EXEC | MFD_NOEXEC_SEAL
            || name.len() > LONGEST_MEMFD_NAME
        {
            return Err(Errno::EINVAL);
        }
        let permissions = if flags & MFD_NOEXEC_SEAL == 0 { 0o777 } else { 0o666 };
        let file = open_memory_file(&name, permissions, flags & (MFD_ALLOW_SEALING | MFD_NOEXEC_SEAL) != 0, self)?;
        if flags & MFD_NOEXEC_SEAL != 0 {
            file.file.handle().inspect(|handle| handle.inode().seals.set(Some(F_SEAL_EXEC)));
        }
        self.descriptors().add(file, flags & MFD_CLOEXEC != 0, self)
    }

    fn pipe2(&mut self, result: UserPtr<[i32; 2]>, flags: u32) -> Result<()> {
        if flags & !(O_CLOEXEC | O_NONBLOCK | O_DIRECT) != 0 {
            return Err(Errno::EINVAL);
        }
        let ends = pipe::pair(flags & !O_CLOEXEC, self)?;
        let first = self.descriptors().next_free(0, self)?;
        let numbers = [first, self.descriptors().next_free(first.saturate::<usize>() + 1, self)?];
        result.write(numbers, self)?;
        numbers
            .into_iter()
            .zip(ends)
            .try_for_each(|(number, end)| self.descriptors().put(number, end, flags & O_CLOEXEC != 0, self))
    }

    fn pipe(&mut self, result: UserPtr<[i32; 2]>) -> Result<()> {
        self.pipe2(result, 0)
    }

    fn dup(&mut self, descriptor: i32) -> Result<i32> {
        self.descriptors().add(self.descriptors().get(descriptor, self)?, false, self)
    }

    fn dup2(&mut self, old: i32, new: i32) -> Result<i32> {
        if old == new { self.descriptors().get(old, self).map(|_| new) } else { self.dup3(old, new, 0) }
    }

    fn dup3(&mut self, old: i32, new: i32, flags: u32) -> Result<i32> {
        if flags & !O_CLOEXEC != 0 || old == new {
            return Err(Errno::EINVAL);
        }
        self.descriptors().put(new, self.descriptors().get(old, self)?, flags != 0, self).map(|()| new)
    }

    fn close_range(&mut self, first: u32, last: u32, flags: u32) -> Result<()> {
        // Threads can't be given tables of their own.
        let unshares = flags & CLOSE_RANGE_UNSHARE != 0 && self.process().threads.read(self).len() > 1;
        if flags & !(CLOSE_RANGE_UNSHARE | CLOSE_RANGE_CLOEXEC) != 0 || first > last || unshares {
            return Err(Errno::EINVAL);
        }
        if flags & CLOSE_RANGE_UNSHARE != 0 && self.process().descriptors.is_shared() {
            self.descriptors().ensure_room_for_copy(self)?;
            self.process().descriptors.unshare();
        }
        for descriptor in
            self.descriptors().all(self).into_iter().filter(|&number| (first..=last).contains(&number.cast_unsigned()))
        {
            // Another thread may close one while a close waits.
            _ = match flags & CLOSE_RANGE_CLOEXEC {
                0 => self.descriptors().close(descriptor, self),
                _ => self.descriptors().set_close_on_exec(descriptor, true, self),
            };
        }
        Ok(())
    }
}

calls! {
    __NR_open => Task::open,
    __NR_openat => Task::openat,
    __NR_openat2 => Task::openat2,
    __NR_creat => Task::creat,
    __NR_memfd_create => Task::memfd_create,
    __NR_pipe => Task::pipe,
    __NR_pipe2 => Task::pipe2,
    __NR_dup => Task::dup,
    __NR_dup2 => Task::dup2,
    __NR_dup3 => Task::dup3,
    __NR_close => |task, descriptor| task.descriptors().close(descriptor, task),
    __NR_close_range => Task::close_range,
}
