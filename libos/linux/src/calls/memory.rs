//! Mappings.

use core::ops::Range;

use linux_raw_sys::general::*;

use crate::file::{File, Sharing};
use crate::fs::regular::RegularFile;
use crate::memory::{self, Commit, Inheritance, PAGE, Place, Request, USER_END};
use crate::user::UserPtr;
use crate::{Errno, Result, descriptors, task};

const RIGHTS: u32 = PROT_READ | PROT_WRITE | PROT_EXEC;

fn whole_pages(length: usize) -> Option<u64> {
    (length as u64).checked_next_multiple_of(PAGE)
}

fn pages(start: u64, length: usize) -> Result<Range<u64>> {
    let end = whole_pages(length).and_then(|length| start.checked_add(length));
    end.filter(|_| start.is_multiple_of(PAGE)).map(|end| start..end).ok_or(Errno::EINVAL)
}

/// For a change to a range. Only one inside a mapping adds to the table, so memory can always be given back whole.
fn changed(range: Range<u64>) -> Result<Range<u64>> {
    let is_short = memory::ensure_room_for_records(0).is_err();
    if is_short && task::process().memory.is_cut_by(&range) { Err(Errno::ENOMEM) } else { Ok(range) }
}

fn mmap(address: u64, length: usize, rights: u32, flags: u32, descriptor: i32, offset: u64) -> Result<u64> {
    let file = (flags & MAP_ANONYMOUS == 0).then(|| descriptors::usable(descriptor)).transpose()?;
    let is_fixed = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0;
    if length == 0 || !offset.is_multiple_of(PAGE) || (is_fixed && !address.is_multiple_of(PAGE)) {
        return Err(Errno::EINVAL);
    }
    let length = whole_pages(length).filter(|_| flags & MAP_HUGETLB == 0).ok_or(Errno::ENOMEM)?;
    let mut sharing = match flags & MAP_TYPE {
        MAP_PRIVATE => Sharing::Private,
        MAP_SHARED_VALIDATE if flags & MAP_SYNC != 0 => return Err(Errno::EOPNOTSUPP),
        MAP_SHARED | MAP_SHARED_VALIDATE => Sharing::Shared,
        _ => return Err(Errno::EINVAL),
    };
    if let Some(file) = &file {
        if !file.is_readable() {
            return Err(Errno::EACCES);
        } else if rights & PROT_EXEC != 0 && file.is_on_noexec_mount() {
            return Err(Errno::EPERM);
        } else if offset.saturating_add(length) > i64::MAX as u64 {
            return Err(Errno::EOVERFLOW);
        }
        let seals =
            || file.file.handle().map_or(Ok(()), |it| it.inode().check_seals(F_SEAL_WRITE | F_SEAL_FUTURE_WRITE));
        let may_write = || if file.is_writable() { seals() } else { Err(Errno::EACCES) };
        if sharing == Sharing::Shared
            && let Err(error) = may_write()
        {
            sharing = if rights & PROT_WRITE == 0 { Sharing::SharedReadOnly } else { return Err(error) };
        }
    }
    memory::ensure_room_for_records(0)?;
    let space = &task::process().memory;
    let place = match flags {
        _ if flags & MAP_FIXED_NOREPLACE != 0 => Place::Exactly(address),
        _ if is_fixed => Place::Replacing(address),
        _ if flags & MAP_32BIT != 0 => Place::Exactly(space.find_free(1 << 30..1 << 31, length).ok_or(Errno::ENOMEM)?),
        _ => Place::Hint(address & !(PAGE - 1)),
    };
    let commit = match flags {
        _ if flags & (MAP_STACK | MAP_GROWSDOWN) != 0 => Commit::OnTouch,
        _ if flags & MAP_NORESERVE != 0 => Commit::Unchecked,
        _ => Commit::Checked,
    };
    if let Some((open, handle)) =
        file.as_ref().and_then(|open| Some(open).zip(open.downcast::<RegularFile>()?.handle()))
    {
        handle.inode().note_access(open.flags.get());
    }
    let file = file.map(|file| (file, offset));
    space.map(Request {
        place,
        length,
        rights: rights & RIGHTS,
        sharing,
        file,
        commit,
        label: "",
        inheritance: Inheritance::Copy,
    })
}

fn munmap(address: u64, length: usize) -> Result<()> {
    let range = pages(address, length)?;
    if range.is_empty() || range.end > 1 << 47 {
        return Err(Errno::EINVAL);
    }
    task::process().memory.unmap(&changed(range)?);
    Ok(())
}

fn mprotect(address: u64, length: usize, rights: u32) -> Result<()> {
    if rights & !(RIGHTS | PROT_GROWSDOWN | PROT_SEM) != 0 {
        return Err(Errno::EINVAL);
    }
    task::process().memory.protect(&changed(pages(address, length)?)?, rights & RIGHTS)
}

fn mremap(address: u64, old_length: usize, length: usize, flags: u32, target: u64) -> Result<u64> {
    let (old, length) = (pages(address, old_length)?, pages(0, length)?.end);
    let destination = match flags {
        _ if length == 0 || length > USER_END => return Err(Errno::EINVAL),
        0 => None,
        MREMAP_MAYMOVE => Some(Place::Hint(0)),
        _ if flags == MREMAP_MAYMOVE | MREMAP_FIXED => {
            let new = pages(target, length as usize)?;
            if new.start < old.end && old.start < new.end {
                return Err(Errno::EINVAL);
            }
            Some(Place::Replacing(target))
        }
        _ => return Err(Errno::EINVAL),
    };
    memory::ensure_room_for_records(0)?;
    task::process().memory.remap(old, length, destination)
}

fn madvise(address: u64, length: usize, advice: u32) -> Result<()> {
    let (space, range) = (&task::process().memory, changed(pages(address, length)?)?);
    match advice {
        MADV_DONTNEED | MADV_FREE => space.discard(&range),
        MADV_DONTFORK => space.set_inheritance(&range, Inheritance::Nothing, |_| true),
        MADV_DOFORK => space.set_inheritance(&range, Inheritance::Copy, |old| old == Inheritance::Nothing),
        MADV_WIPEONFORK => space.set_inheritance(&range, Inheritance::Zeroes, |old| old != Inheritance::Nothing),
        MADV_KEEPONFORK => space.set_inheritance(&range, Inheritance::Copy, |old| old == Inheritance::Zeroes),
        // Hints, which Linux too is free to pass over, and what matters only to a core dump.
        MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_HUGEPAGE | MADV_NOHUGEPAGE | MADV_COLD
        | MADV_PAGEOUT | MADV_DONTDUMP | MADV_DODUMP => space.ensure_mapped(&range),
        _ => Err(Errno::EINVAL),
    }
}

fn msync(address: u64, length: usize, flags: u32) -> Result<()> {
    if flags & !(MS_ASYNC | MS_SYNC | MS_INVALIDATE) != 0 || flags & (MS_ASYNC | MS_SYNC) == MS_ASYNC | MS_SYNC {
        return Err(Errno::EINVAL);
    }
    task::process().memory.sync(&pages(address, length)?, flags & MS_SYNC != 0)
}

fn mincore(address: u64, length: usize, vector: UserPtr) -> Result<()> {
    let (space, range) = (&task::process().memory, pages(address, length)?);
    space.ensure_mapped(&range)?;
    let mut pages = range.step_by(PAGE as usize).enumerate();
    pages.try_for_each(|(index, page)| vector.at(index).write(space.is_resident(page).into()))
}

/// The host may swap any page out, so none can be locked. This is Linux's answer at an `RLIMIT_MEMLOCK` of 0.
fn refuse_to_lock() -> Result<()> {
    Err(Errno::EPERM)
}

calls! {
    __NR_brk => |end: u64| Ok(task::process().memory.set_break(end)),
    __NR_mmap => mmap,
    __NR_munmap => munmap,
    __NR_mprotect => mprotect,
    __NR_mremap => mremap,
    __NR_madvise => madvise,
    __NR_msync => msync,
    __NR_mincore => mincore,
    __NR_mlock => |_: u64, _: usize| refuse_to_lock(),
    __NR_mlock2 => |_: u64, _: usize, _: u32| refuse_to_lock(),
    __NR_mlockall => |_: u32| refuse_to_lock(),
    __NR_munlock => |start: u64, length: usize| task::process().memory.ensure_mapped(&(start..start.saturating_add(length as u64))),
    __NR_munlockall => || Ok(()),
    // As on a processor without keys.
    __NR_pkey_alloc => |_: u32, _: u32| Err::<(), _>(Errno::ENOSPC),
    __NR_pkey_free => |_: i32| Err::<(), _>(Errno::EINVAL),
    __NR_pkey_mprotect => |start, length, rights, key: i32| if key == -1 { mprotect(start, length, rights) } else { Err(Errno::EINVAL) },
}
