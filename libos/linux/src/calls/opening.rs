//! Getting descriptors, and giving them up.

use linux_raw_sys::general::{
    AT_FDCWD, F_SEAL_EXEC, MFD_ALLOW_SEALING, MFD_CLOEXEC, MFD_EXEC, MFD_NOEXEC_SEAL, O_CLOEXEC, O_CREAT, O_DIRECT,
    O_NONBLOCK, O_TRUNC, O_WRONLY,
};

use crate::fs::open::open_memory_file;
use crate::fs::pipe;
use crate::fs::walk::{Caller, Path};
use crate::user::{UserPtr, UserString};
use crate::{Errno, Result, descriptors};

const CLOSE_RANGE_UNSHARE: u32 = 2;
const CLOSE_RANGE_CLOEXEC: u32 = 4;
const LONGEST_MEMFD_NAME: usize = 249;

fn openat(directory: i32, path: UserString, flags: u32, mode: u32) -> Result<i32> {
    let path = path.read_path()?;
    // So that nothing is created or truncated in vain.
    descriptors::next_free(0)?;
    descriptors::add(Caller::current().open(&Path::at(directory, path)?, flags, mode)?, flags & O_CLOEXEC != 0)
}

fn open(path: UserString, flags: u32, mode: u32) -> Result<i32> {
    openat(AT_FDCWD, path, flags, mode)
}

fn creat(path: UserString, mode: u32) -> Result<i32> {
    open(path, O_CREAT | O_WRONLY | O_TRUNC, mode)
}

fn memfd_create(name: UserString, flags: u32) -> Result<i32> {
    let name = name.read(LONGEST_MEMFD_NAME + 1)?;
    let is_known = flags & !(MFD_CLOEXEC | MFD_ALLOW_SEALING | MFD_EXEC | MFD_NOEXEC_SEAL) == 0;
    if !is_known
        || flags & (MFD_EXEC | MFD_NOEXEC_SEAL) == MFD_EXEC | MFD_NOEXEC_SEAL
        || name.len() > LONGEST_MEMFD_NAME
    {
        return Err(Errno::EINVAL);
    }
    let permissions = if flags & MFD_NOEXEC_SEAL == 0 { 0o777 } else { 0o666 };
    let file = open_memory_file(&name, permissions, flags & (MFD_ALLOW_SEALING | MFD_NOEXEC_SEAL) != 0)?;
    if flags & MFD_NOEXEC_SEAL != 0 {
        file.file.handle().inspect(|handle| handle.inode().seals.set(Some(F_SEAL_EXEC)));
    }
    descriptors::add(file, flags & MFD_CLOEXEC != 0)
}

fn pipe2(result: UserPtr<[i32; 2]>, flags: u32) -> Result<()> {
    if flags & !(O_CLOEXEC | O_NONBLOCK | O_DIRECT) != 0 {
        return Err(Errno::EINVAL);
    }
    let ends = pipe::pair(flags & !O_CLOEXEC)?;
    let first = descriptors::next_free(0)?;
    let numbers = [first, descriptors::next_free(first as usize + 1)?];
    result.write(numbers)?;
    numbers.into_iter().zip(ends).try_for_each(|(number, end)| descriptors::put(number, end, flags & O_CLOEXEC != 0))
}

fn pipe(result: UserPtr<[i32; 2]>) -> Result<()> {
    pipe2(result, 0)
}

fn dup(descriptor: i32) -> Result<i32> {
    descriptors::add(descriptors::get(descriptor)?, false)
}

fn dup2(old: i32, new: i32) -> Result<i32> {
    if old == new { descriptors::get(old).map(|_| new) } else { dup3(old, new, 0) }
}

fn dup3(old: i32, new: i32, flags: u32) -> Result<i32> {
    if flags & !O_CLOEXEC != 0 || old == new {
        return Err(Errno::EINVAL);
    }
    descriptors::put(new, descriptors::get(old)?, flags != 0).map(|()| new)
}

fn close_range(first: u32, last: u32, flags: u32) -> Result<()> {
    // Threads can't be given tables of their own.
    let unshares = flags & CLOSE_RANGE_UNSHARE != 0 && crate::task::process().threads.borrow().len() > 1;
    if flags & !(CLOSE_RANGE_UNSHARE | CLOSE_RANGE_CLOEXEC) != 0 || first > last || unshares {
        return Err(Errno::EINVAL);
    }
    for descriptor in descriptors::all().into_iter().filter(|&number| (first..=last).contains(&(number as u32))) {
        // Another thread may close one while a close waits.
        _ = match flags & CLOSE_RANGE_CLOEXEC {
            0 => descriptors::close(descriptor),
            _ => descriptors::set_close_on_exec(descriptor, true),
        };
    }
    Ok(())
}

calls! {
    __NR_open => open,
    __NR_openat => openat,
    __NR_creat => creat,
    __NR_memfd_create => memfd_create,
    __NR_pipe => pipe,
    __NR_pipe2 => pipe2,
    __NR_dup => dup,
    __NR_dup2 => dup2,
    __NR_dup3 => dup3,
    __NR_close => descriptors::close,
    __NR_close_range => close_range,
}
