//! `fcntl`, `ioctl` and `flock`.

use linux_raw_sys::general::{
    F_ADD_SEALS, F_DUPFD, F_DUPFD_CLOEXEC, F_GET_SEALS, F_GETFD, F_GETFL, F_GETLEASE, F_GETLK, F_GETOWN, F_GETOWN_EX,
    F_GETPIPE_SZ, F_GETSIG, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_RDLCK, F_SEAL_EXEC, F_SEAL_FUTURE_WRITE,
    F_SEAL_GROW, F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_WRITE, F_SETFD, F_SETFL, F_SETLEASE, F_SETLK, F_SETLKW, F_SETOWN,
    F_SETOWN_EX, F_SETPIPE_SZ, F_SETSIG, F_UNLCK, F_WRLCK, FASYNC, FD_CLOEXEC, LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN,
    O_APPEND, O_DIRECT, O_NOATIME, O_NONBLOCK, SEEK_CUR, SEEK_END, SEEK_SET,
};
use linux_raw_sys::ioctl::{FIOASYNC, FIOCLEX, FIOGETOWN, FIONBIO, FIONCLEX, FIOSETOWN, SIOCGPGRP, SIOCSPGRP};

use super::Task;
use crate::fs::file::OpenFile;
use crate::fs::leases::Strength;
use crate::fs::locks::{FileLock, Owner};
use crate::fs::permission::Identity;
use crate::fs::pipe::PipeEnd;
use crate::fs::streams::{self, StreamEnd};
use crate::fs::{Handle, descriptors};
use crate::memory::user::UserPtr;
use crate::net::SocketFile;
use crate::platform::convert::Integer;
use crate::platform::plain;
use crate::task::signal::sigio;
use crate::{Errno, Result};

/// Linux's `struct flock`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Record {
    kind: i16,
    whence: i16,
    padding: u32,
    start: i64,
    length: i64,
    process: i32,
    end_padding: u32,
}
plain!(Record);

/// The commands that don't work with `O_PATH`.
fn control(open: &OpenFile, descriptor: i32, command: u32, argument: u64, task: &mut Task) -> Result<i64> {
    let (pipe, value) = (open.downcast::<PipeEnd>().ok_or(Errno::EBADF), argument.low_bits::<u32>());
    let is_stream = open.downcast::<StreamEnd>().is_some();
    match command {
        F_GETOWN => return Ok(sigio::signed_owner(open, task).into()),
        F_GETSIG => return Ok(sigio::signal(open, task).into()),
        // The host's pipe isn't ours to resize.
        F_SETPIPE_SZ if is_stream && value as usize > streams::PIECE => return Err(Errno::EPERM),
        F_GETPIPE_SZ | F_SETPIPE_SZ if is_stream => return Ok(streams::PIECE.saturate::<i64>()),
        F_GETLEASE => {
            return Ok(match open.file.handle().map_or(Strength::None, |handle| handle.lease(task)) {
                Strength::None => F_UNLCK,
                Strength::Read => F_RDLCK,
                Strength::Write => F_WRLCK,
            }
            .into());
        }
        F_SETLEASE => set_lease(open, descriptor, value, task)?,
        F_GETPIPE_SZ => return Ok(pipe?.capacity().saturate::<i64>()),
        F_SETPIPE_SZ => return Ok(pipe?.set_capacity(value, task)?.saturate::<i64>()),
        F_GET_SEALS => {
            return open.file.handle().and_then(|h| h.inode().seals.get()).map(i64::from).ok_or(Errno::EINVAL);
        }
        F_ADD_SEALS => add_seals(open, value, task)?,
        F_SETFL => set_status(open, descriptor, value, task)?,
        F_SETOWN => sigio::set_signed_owner(open, value.cast_signed(), task)?,
        F_GETOWN_EX => UserPtr::new(argument).write(sigio::owner(open, task), task)?,
        F_SETOWN_EX => sigio::set_owner(open, UserPtr::new(argument).read(task)?, task)?,
        F_SETSIG => sigio::set_signal(open, value, task)?,
        F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW => {
            lock_range(open, command, UserPtr::new(argument), task)?;
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

fn set_status(open: &OpenFile, descriptor: i32, flags: u32, task: &mut Task) -> Result<()> {
    let inode = open.file.handle().map(Handle::inode);
    if flags & !open.flags.get() & O_NOATIME != 0 {
        inode.map_or(Ok(()), |inode| Identity::current(task).check_keeping_access_time(inode, task))?;
    }
    // For a pipe it means packets.
    if flags & O_DIRECT != 0 && open.downcast::<PipeEnd>().is_none() && !inode.is_some_and(|it| it.takes_direct_io()) {
        return Err(Errno::EINVAL);
    }
    set_flags(open, O_APPEND | O_NONBLOCK | O_DIRECT | O_NOATIME, flags);
    // As on Linux, a file that can't signal is left without the flag, and that is no error.
    _ = sigio::set_async(open, descriptor, flags & FASYNC != 0, task);
    Ok(())
}

fn set_lease(open: &OpenFile, descriptor: i32, kind: u32, task: &Task) -> Result<()> {
    let wanted = match kind {
        F_UNLCK => Strength::None,
        F_RDLCK => Strength::Read,
        F_WRLCK => Strength::Write,
        _ => return Err(Errno::EINVAL),
    };
    open.file.handle().ok_or(Errno::EINVAL)?.set_lease(wanted, sigio::for_lease(open, descriptor, task), task)?;
    if wanted != Strength::None && sigio::signed_owner(open, task) == 0 {
        sigio::set_signed_owner(open, task.process_id(), task)?;
    }
    Ok(())
}

fn set_flags(open: &OpenFile, which: u32, flags: u32) {
    open.flags.set(open.flags.get() & !which | flags & which);
}

fn add_seals(open: &OpenFile, mut seals: u32, task: &Task) -> Result<()> {
    const CONTENT: u32 = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE | F_SEAL_FUTURE_WRITE;
    const KNOWN: u32 = F_SEAL_SEAL | F_SEAL_EXEC | CONTENT;
    let inode = open.file.handle().ok_or(Errno::EINVAL)?.inode();
    let old = inode.seals.get().filter(|_| seals & !KNOWN == 0).ok_or(Errno::EINVAL)?;
    if !open.is_writable() || old & F_SEAL_SEAL != 0 {
        return Err(Errno::EPERM);
    }
    if seals & !old & F_SEAL_WRITE != 0 && crate::mm::is_mapped_for_stores(inode, task) {
        return Err(Errno::EBUSY);
    }
    // A file that stays executable must stay as it is.
    if seals & F_SEAL_EXEC != 0 && inode.ownership().permissions & 0o111 != 0 {
        seals |= CONTENT;
    }
    inode.seals.set(Some(old | seals));
    Ok(())
}

fn lock_range(open: &OpenFile, command: u32, pointer: UserPtr<Record>, task: &mut Task) -> Result<()> {
    let (request, handle) = (pointer.read(task)?, open.lockable(task)?);
    let (first, last) = range_of(open, &request, task)?;
    let owner = match command {
        F_GETLK | F_SETLK | F_SETLKW => Owner::Process(task.process_id()),
        _ if request.process != 0 => return Err(Errno::EINVAL),
        _ => Owner::OpenFile(handle.id()),
    };
    let kind = request.kind.low_bits::<u32>();
    let lock = FileLock { owner, exclusive: kind == F_WRLCK, first, last };
    match (command, kind) {
        (F_GETLK | F_OFD_GETLK, F_RDLCK | F_WRLCK) => {
            let conflict = handle.inode().conflict(&lock, task)?;
            pointer.write(
                conflict.map_or(Record { kind: F_UNLCK.saturate::<i16>(), ..request }, |it| describe(it, request)),
                task,
            )
        }
        (F_GETLK | F_OFD_GETLK, _) => Err(Errno::EINVAL),
        (_, F_RDLCK) if !open.is_readable() => Err(Errno::EBADF),
        (_, F_WRLCK) if !open.is_writable() => Err(Errno::EBADF),
        (_, F_RDLCK | F_WRLCK) => handle.lock(lock, matches!(command, F_SETLKW | F_OFD_SETLKW), task),
        (_, F_UNLCK) => {
            handle.unlock(&lock, task);
            Ok(())
        }
        _ => Err(Errno::EINVAL),
    }
}

/// The first and the last byte.
fn range_of(open: &OpenFile, request: &Record, task: &mut Task) -> Result<(u64, u64)> {
    let base = match request.whence.low_bits::<u32>() {
        SEEK_SET => 0,
        SEEK_CUR => open.file.seek(0, SEEK_CUR, task).unwrap_or(0),
        SEEK_END => open.file.stat(task)?.size,
        _ => return Err(Errno::EINVAL),
    };
    let start = base.cast_signed().checked_add(request.start).ok_or(Errno::EOVERFLOW)?;
    let (first, last) = match request.length {
        _ if start < 0 => return Err(Errno::EINVAL),
        0 => (start, i64::MAX),
        length @ 1.. => (start, start.checked_add(length - 1).ok_or(Errno::EOVERFLOW)?),
        length => (start + length, start - 1),
    };
    if first < 0 { Err(Errno::EINVAL) } else { Ok((first.cast_unsigned(), last.cast_unsigned())) }
}

fn describe(lock: FileLock, request: Record) -> Record {
    Record {
        kind: (if lock.exclusive { F_WRLCK } else { F_RDLCK }).saturate::<i16>(),
        whence: SEEK_SET.saturate::<i16>(),
        start: lock.first.cast_signed(),
        length: if lock.last == FileLock::END {
            0
        } else {
            lock.last.saturating_sub(lock.first).saturating_add(1).saturate()
        },
        process: if let Owner::Process(id) = lock.owner { id } else { -1 },
        ..request
    }
}

impl Task {
    fn fcntl(&mut self, descriptor: i32, command: i32, argument: u64) -> Result<i64> {
        let (open, value) = (self.descriptors().get(descriptor, self)?, argument.low_bits::<u32>());
        match command.cast_unsigned() {
            command @ (F_DUPFD | F_DUPFD_CLOEXEC) => {
                if value as usize >= descriptors::limit(self) {
                    return Err(Errno::EINVAL);
                }
                let new = self.descriptors().next_free(value as usize, self)?;
                self.descriptors().put(new, open, command == F_DUPFD_CLOEXEC, self).map(|()| new.into())
            }
            F_GETFD => self.descriptors().closes_on_exec(descriptor, self).map(i64::from),
            F_SETFD => self.descriptors().set_close_on_exec(descriptor, value & FD_CLOEXEC != 0, self).map(|()| 0),
            F_GETFL => Ok(open.flags.get().into()),
            command => control(&*self.descriptors().usable(descriptor, self)?, descriptor, command, argument, self),
        }
    }

    fn flock(&mut self, descriptor: i32, operation: u32) -> Result<()> {
        let kind = operation & !LOCK_NB;
        if !matches!(kind, LOCK_SH | LOCK_EX | LOCK_UN) {
            return Err(Errno::EINVAL);
        }
        let open = self.descriptors().usable(descriptor, self)?;
        let handle = open.lockable(self)?;
        let lock = FileLock::whole(Owner::Flock(handle.id()), kind == LOCK_EX);
        // As on Linux, a change of kind first gives the old lock up. Two who both change would else wait for ever.
        handle.unlock(&lock, self);
        if kind == LOCK_UN { Ok(()) } else { handle.lock(lock, operation & LOCK_NB == 0, self) }
    }

    fn ioctl(&mut self, descriptor: i32, request: u32, argument: u64) -> Result<usize> {
        let open = self.descriptors().usable(descriptor, self)?;
        let is_socket = || open.downcast::<SocketFile>().is_some();
        let is_on = || UserPtr::<i32>::new(argument).read(self).map(|value| value != 0);
        match request {
            FIOCLEX | FIONCLEX => self.descriptors().set_close_on_exec(descriptor, request == FIOCLEX, self)?,
            FIONBIO => set_flags(&open, O_NONBLOCK, if is_on()? { O_NONBLOCK } else { 0 }),
            FIOASYNC => sigio::set_async(&open, descriptor, is_on()?, self)?,
            FIOGETOWN | SIOCGPGRP if is_socket() => {
                UserPtr::new(argument).write(sigio::signed_owner(&open, self), self)?
            }
            FIOSETOWN | SIOCSPGRP if is_socket() => {
                sigio::set_signed_owner(&open, UserPtr::new(argument).read(self)?, self)?
            }
            _ => return open.file.ioctl(&open, request, argument, self),
        }
        Ok(0)
    }
}

calls! {
    __NR_fcntl => Task::fcntl,
    __NR_flock => Task::flock,
    __NR_ioctl => Task::ioctl,
}
