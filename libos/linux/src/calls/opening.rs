//! Getting descriptors, and giving them up.

use linux_raw_sys::general::{
    AT_FDCWD, F_SEAL_EXEC, MFD_ALLOW_SEALING, MFD_CLOEXEC, MFD_EXEC, MFD_NOEXEC_SEAL, O_CLOEXEC, O_CREAT, O_DIRECT,
    O_NONBLOCK, O_TRUNC, O_WRONLY,
};

use super::Task;
use crate::fs::open::open_memory_file;
use crate::fs::pipe;
use crate::fs::walk::{Caller, Path};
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
        self.descriptors().next_free(0, self)?;
        self.descriptors().add(
            Caller::current(self).open(&Path::at(directory, path, self)?, flags, mode, self)?,
            flags & O_CLOEXEC != 0,
            self,
        )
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
