//! `fcntl`, `ioctl` and `flock`.

use linux_raw_sys::general::{
    F_ADD_SEALS, F_DUPFD, F_DUPFD_CLOEXEC, F_GET_SEALS, F_GETFD, F_GETFL, F_GETLEASE, F_GETLK, F_GETOWN, F_GETOWN_EX,
    F_GETPIPE_SZ, F_GETSIG, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_RDLCK, F_SEAL_EXEC, F_SEAL_FUTURE_WRITE,
    F_SEAL_GROW, F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_WRITE, F_SETFD, F_SETFL, F_SETLK, F_SETLKW, F_SETOWN, F_SETOWN_EX,
    F_SETPIPE_SZ, F_SETSIG, F_UNLCK, F_WRLCK, FASYNC, FD_CLOEXEC, LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, O_APPEND,
    O_DIRECT, O_NOATIME, O_NONBLOCK, SEEK_CUR, SEEK_END, SEEK_SET,
};
use linux_raw_sys::ioctl::{FIOASYNC, FIOCLEX, FIONBIO, FIONCLEX};

use crate::file::OpenFile;
use crate::fs::Handle;
use crate::fs::locks::{Lock, Owner};
use crate::fs::permission::Identity;
use crate::fs::pipe::PipeEnd;
use crate::fs::streams::{self, StreamEnd};
use crate::ready::sigio;
use crate::user::UserPtr;
use crate::{Errno, Result, descriptors, task};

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
crate::plain!(Record);

fn fcntl(descriptor: i32, command: i32, argument: u64) -> Result<i64> {
    let (open, value) = (descriptors::get(descriptor)?, argument as u32);
    match command as u32 {
        command @ (F_DUPFD | F_DUPFD_CLOEXEC) => {
            if value as usize >= descriptors::limit() {
                return Err(Errno::EINVAL);
            }
            let new = descriptors::next_free(value as usize)?;
            descriptors::put(new, open, command == F_DUPFD_CLOEXEC).map(|()| new.into())
        }
        F_GETFD => descriptors::closes_on_exec(descriptor).map(i64::from),
        F_SETFD => descriptors::set_close_on_exec(descriptor, value & FD_CLOEXEC != 0).map(|()| 0),
        F_GETFL => Ok(open.flags.get().into()),
        command => control(&*descriptors::usable(descriptor)?, descriptor, command, argument),
    }
}

/// The commands that don't work with `O_PATH`.
fn control(open: &OpenFile, descriptor: i32, command: u32, argument: u64) -> Result<i64> {
    let (pipe, value) = (open.downcast::<PipeEnd>().ok_or(Errno::EBADF), argument as u32);
    let is_stream = open.downcast::<StreamEnd>().is_some();
    match command {
        F_GETOWN => return Ok(sigio::signed_owner(open).into()),
        F_GETSIG => return Ok(sigio::signal(open).into()),
        // The host's pipe isn't ours to resize.
        F_SETPIPE_SZ if is_stream && value as usize > streams::PIECE => return Err(Errno::EPERM),
        F_GETPIPE_SZ | F_SETPIPE_SZ if is_stream => return Ok(streams::PIECE as i64),
        // As on Linux with leases turned off, none can be taken.
        F_GETLEASE => return Ok(F_UNLCK.into()),
        F_GETPIPE_SZ => return Ok(pipe?.capacity() as i64),
        F_SETPIPE_SZ => return Ok(pipe?.set_capacity(value)? as i64),
        F_GET_SEALS => {
            return open.file.handle().and_then(|h| h.inode().seals.get()).map(i64::from).ok_or(Errno::EINVAL);
        }
        F_ADD_SEALS => add_seals(open, value)?,
        F_SETFL => set_status(open, descriptor, value)?,
        F_SETOWN => sigio::set_signed_owner(open, value as i32)?,
        F_GETOWN_EX => UserPtr::new(argument).write(sigio::owner(open))?,
        F_SETOWN_EX => sigio::set_owner(open, UserPtr::new(argument).read()?)?,
        F_SETSIG => sigio::set_signal(open, value)?,
        F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW => {
            lock_range(open, command, UserPtr::new(argument))?;
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

fn set_status(open: &OpenFile, descriptor: i32, flags: u32) -> Result<()> {
    let inode = open.file.handle().map(Handle::inode);
    if flags & !open.flags.get() & O_NOATIME != 0 {
        inode.map_or(Ok(()), |inode| Identity::current().check_keeping_access_time(inode))?;
    }
    // For a pipe it means packets.
    if flags & O_DIRECT != 0 && open.downcast::<PipeEnd>().is_none() && !inode.is_some_and(|it| it.takes_direct_io()) {
        return Err(Errno::EINVAL);
    }
    set_flags(open, O_APPEND | O_NONBLOCK | O_DIRECT | O_NOATIME, flags);
    // As on Linux, a file that can't signal is left without the flag, and that is no error.
    _ = sigio::set_async(open, descriptor, flags & FASYNC != 0);
    Ok(())
}

fn set_flags(open: &OpenFile, which: u32, flags: u32) {
    open.flags.set(open.flags.get() & !which | flags & which);
}

fn add_seals(open: &OpenFile, mut seals: u32) -> Result<()> {
    const CONTENT: u32 = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE | F_SEAL_FUTURE_WRITE;
    const KNOWN: u32 = F_SEAL_SEAL | F_SEAL_EXEC | CONTENT;
    let inode = open.file.handle().ok_or(Errno::EINVAL)?.inode();
    let old = inode.seals.get().filter(|_| seals & !KNOWN == 0).ok_or(Errno::EINVAL)?;
    if !open.is_writable() || old & F_SEAL_SEAL != 0 {
        return Err(Errno::EPERM);
    }
    if seals & !old & F_SEAL_WRITE != 0 && crate::memory::is_mapped_for_stores(inode) {
        return Err(Errno::EBUSY);
    }
    // A file that stays executable must stay as it is.
    if seals & F_SEAL_EXEC != 0 && inode.ownership().permissions & 0o111 != 0 {
        seals |= CONTENT;
    }
    inode.seals.set(Some(old | seals));
    Ok(())
}

fn lock_range(open: &OpenFile, command: u32, pointer: UserPtr<Record>) -> Result<()> {
    let (request, handle) = (pointer.read()?, open.lockable()?);
    let (first, last) = range_of(open, &request)?;
    let owner = match command {
        F_GETLK | F_SETLK | F_SETLKW => Owner::Process(task::process().id),
        _ if request.process != 0 => return Err(Errno::EINVAL),
        _ => Owner::OpenFile(handle.id()),
    };
    let kind = request.kind as u32;
    let lock = Lock { owner, exclusive: kind == F_WRLCK, first, last };
    match (command, kind) {
        (F_GETLK | F_OFD_GETLK, F_RDLCK | F_WRLCK) => {
            let obstacle = handle.inode().obstacle(&lock)?;
            pointer.write(obstacle.map_or(Record { kind: F_UNLCK as i16, ..request }, |it| describe(it, request)))
        }
        (F_GETLK | F_OFD_GETLK, _) => Err(Errno::EINVAL),
        (_, F_RDLCK) if !open.is_readable() => Err(Errno::EBADF),
        (_, F_WRLCK) if !open.is_writable() => Err(Errno::EBADF),
        (_, F_RDLCK | F_WRLCK) => handle.lock(lock, matches!(command, F_SETLKW | F_OFD_SETLKW)),
        (_, F_UNLCK) => {
            handle.unlock(&lock);
            Ok(())
        }
        _ => Err(Errno::EINVAL),
    }
}

/// The first and the last byte.
fn range_of(open: &OpenFile, request: &Record) -> Result<(u64, u64)> {
    let base = match request.whence as u32 {
        SEEK_SET => 0,
        SEEK_CUR => open.file.seek(0, SEEK_CUR).unwrap_or(0),
        SEEK_END => open.file.stat()?.size,
        _ => return Err(Errno::EINVAL),
    };
    let start = (base as i64).checked_add(request.start).ok_or(Errno::EOVERFLOW)?;
    let (first, last) = match request.length {
        _ if start < 0 => return Err(Errno::EINVAL),
        0 => (start, i64::MAX),
        length @ 1.. => (start, start.checked_add(length - 1).ok_or(Errno::EOVERFLOW)?),
        length => (start + length, start - 1),
    };
    if first < 0 { Err(Errno::EINVAL) } else { Ok((first as u64, last as u64)) }
}

fn describe(lock: Lock, request: Record) -> Record {
    Record {
        kind: if lock.exclusive { F_WRLCK } else { F_RDLCK } as i16,
        whence: SEEK_SET as i16,
        start: lock.first as i64,
        length: if lock.last == Lock::END { 0 } else { (lock.last - lock.first + 1) as i64 },
        process: if let Owner::Process(id) = lock.owner { id } else { -1 },
        ..request
    }
}

fn lock_file(descriptor: i32, operation: u32) -> Result<()> {
    let kind = operation & !LOCK_NB;
    if !matches!(kind, LOCK_SH | LOCK_EX | LOCK_UN) {
        return Err(Errno::EINVAL);
    }
    let open = descriptors::usable(descriptor)?;
    let handle = open.lockable()?;
    let lock = Lock::whole(Owner::Flock(handle.id()), kind == LOCK_EX);
    // As on Linux, a change of kind first gives the old lock up. Two who both change would else wait for ever.
    handle.unlock(&lock);
    if kind == LOCK_UN { Ok(()) } else { handle.lock(lock, operation & LOCK_NB == 0) }
}

fn ioctl(descriptor: i32, request: u32, argument: u64) -> Result<usize> {
    let open = descriptors::usable(descriptor)?;
    let is_on = || UserPtr::<i32>::new(argument).read().map(|value| value != 0);
    match request {
        FIOCLEX | FIONCLEX => descriptors::set_close_on_exec(descriptor, request == FIOCLEX)?,
        FIONBIO => set_flags(&open, O_NONBLOCK, if is_on()? { O_NONBLOCK } else { 0 }),
        FIOASYNC => sigio::set_async(&open, descriptor, is_on()?)?,
        _ => return open.file.ioctl(&open, request, argument),
    }
    Ok(0)
}

calls! {
    __NR_fcntl => fcntl,
    __NR_flock => lock_file,
    __NR_ioctl => ioctl,
}
