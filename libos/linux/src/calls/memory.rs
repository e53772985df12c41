//! Mappings.

use alloc::rc::Rc;
use core::ops::Range;

use linux_raw_sys::general::*;

use super::Task;
use super::children::ADDRESSES_END;
use crate::fs::file::{Backing, File, OpenFile, Sharing};
use crate::fs::regular::RegularFile;
use crate::memory::user::UserPtr;
use crate::memory::{Access, PAGE, USER_END};
use crate::mm::{Commit, Inheritance, Locking, Move, Place, Request, Traits, is_charged_at_once};
use crate::platform::convert::to_usize;
use crate::{Errno, Result, fs, memory};

const RIGHTS: u32 = PROT_READ | PROT_WRITE | PROT_EXEC;
/// What `MAP_SHARED_VALIDATE` takes. `MAP_SYNC` needs a kind of disk that we lack.
const KNOWN_FLAGS: u32 = MAP_TYPE
    | MAP_FIXED
    | MAP_ANONYMOUS
    | MAP_32BIT
    | MAP_ABOVE4G
    | MAP_GROWSDOWN
    | MAP_DENYWRITE
    | MAP_EXECUTABLE
    | MAP_LOCKED
    | MAP_NORESERVE
    | MAP_POPULATE
    | MAP_NONBLOCK
    | MAP_STACK
    | MAP_HUGETLB
    | MAP_UNINITIALIZED;

fn whole_pages(length: usize) -> Option<u64> {
    (length as u64).checked_next_multiple_of(PAGE)
}

fn pages(start: u64, length: usize) -> Result<Range<u64>> {
    let end = whole_pages(length).and_then(|length| start.checked_add(length));
    end.filter(|_| start.is_multiple_of(PAGE)).map(|end| start..end).ok_or(Errno::EINVAL)
}

/// For a change to a range. Only one inside a mapping adds to the table, so memory can always be given back whole.
fn changed(range: Range<u64>, task: &Task) -> Result<Range<u64>> {
    let is_short = memory::ensure_room_for_records(0, task).is_err();
    if is_short && task.process().memory.is_cut_by(&range, task) { Err(Errno::ENOMEM) } else { Ok(range) }
}

/// For anonymous shared memory that is large, only reserved, or code. A file's pages are made when they are touched,
/// and it hears of stores.
fn zeroes(length: u64, task: &mut Task) -> Result<Rc<OpenFile>> {
    let file = fs::open::open_memory_file(b"zero", 0o600, false, task)?;
    let inode = file.file.handle().ok_or(Errno::EINVAL)?.inode();
    inode.filesystem().truncate(inode.ino, length, task)?;
    Ok(file)
}

/// The pages that hold any of these bytes.
fn pages_around(address: u64, length: usize, task: &Task) -> Result<Range<u64>> {
    changed(pages(address & !(PAGE - 1), length.checked_add((address % PAGE) as usize).ok_or(Errno::EINVAL)?)?, task)
}

fn locking(on_fault: bool) -> Locking {
    if on_fault { Locking::OnFault } else { Locking::AtOnce }
}

impl Task {
    fn mmap(
        &mut self,
        address: u64,
        length: usize,
        rights: u32,
        flags: u32,
        descriptor: i32,
        offset: u64,
    ) -> Result<u64> {
        let file = (flags & MAP_ANONYMOUS == 0).then(|| self.descriptors().usable(descriptor, self)).transpose()?;
        let is_fixed = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0;
        if length == 0 || !offset.is_multiple_of(PAGE) || (is_fixed && !address.is_multiple_of(PAGE)) {
            return Err(Errno::EINVAL);
        }
        let is_plain = file.is_none() && flags & MAP_TYPE == MAP_PRIVATE;
        if flags & MAP_HUGETLB != 0 && file.is_some() || flags & MAP_GROWSDOWN != 0 && !is_plain {
            return Err(Errno::EINVAL);
        }
        let length = whole_pages(length).filter(|_| flags & MAP_HUGETLB == 0).ok_or(Errno::ENOMEM)?;
        let mut sharing = match flags & MAP_TYPE {
            MAP_PRIVATE => Sharing::Private,
            MAP_SHARED_VALIDATE if file.is_none() => return Err(Errno::EINVAL),
            MAP_SHARED_VALIDATE if flags & !KNOWN_FLAGS != 0 => return Err(Errno::EOPNOTSUPP),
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
        memory::ensure_room_for_records(0, self)?;
        let space = &self.process().memory;
        let (end, replaces) = (address.saturating_add(length), flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) == MAP_FIXED);
        if is_plain && rights == 0 && replaces && end > USER_END && end <= ADDRESSES_END {
            return space.close_off(&(address..end), self).map(|()| address);
        }
        let place = match flags {
            _ if flags & MAP_FIXED_NOREPLACE != 0 => Place::Exactly(address),
            _ if is_fixed => Place::Replacing(address),
            _ if flags & MAP_32BIT != 0 => {
                Place::Exactly(space.find_free(1 << 30..1 << 31, length, self).ok_or(Errno::ENOMEM)?)
            }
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
            handle.entry.note_mapping(open.flags.get(), self);
        }
        let may_be_code = rights == 0 || flags & MAP_NORESERVE != 0 || rights & PROT_EXEC != 0;
        let is_zeroes = file.as_ref().is_none_or(|open| open.file.backing() == Ok(Backing::Zeroes));
        // Only a file has a way to refuse stores.
        let needs_file = may_be_code || sharing == Sharing::SharedReadOnly || !is_charged_at_once(length, self);
        let hides_file = is_zeroes && sharing != Sharing::Private && needs_file;
        let file = if hides_file { Some((zeroes(length, self)?, 0)) } else { file.map(|file| (file, offset)) };
        let traits = Traits {
            grows_down: flags & MAP_GROWSDOWN != 0,
            is_locked: flags & MAP_LOCKED != 0,
            hides_file,
            is_shmem: hides_file && !may_be_code,
            ..Traits::default()
        };
        let start = space
            .map(Request { place, length, rights: rights & RIGHTS, sharing, file, commit, label: "", traits }, self)?;
        if traits.is_locked || flags & (MAP_POPULATE | MAP_NONBLOCK) == MAP_POPULATE {
            space.populate_if_room(&(start..start + length), self);
        }
        Ok(start)
    }

    fn munmap(&mut self, address: u64, length: usize) -> Result<()> {
        let range = pages(address, length)?;
        if range.is_empty() || range.end > 1 << 47 {
            return Err(Errno::EINVAL);
        }
        self.process().memory.unmap(&changed(range, self)?, self);
        Ok(())
    }

    fn mprotect(&mut self, address: u64, length: usize, rights: u32) -> Result<()> {
        if rights & !(RIGHTS | PROT_GROWSDOWN | PROT_SEM) != 0 {
            return Err(Errno::EINVAL);
        }
        let (space, mut range) = (&self.process().memory, pages(address, length)?);
        if rights & PROT_GROWSDOWN != 0 && !range.is_empty() {
            range.start = space.stack_bottom(address, self)?;
        }
        space.protect(&changed(range, self)?, rights & RIGHTS, self)
    }

    fn mremap(&mut self, address: u64, old_length: usize, length: usize, flags: u32, target: u64) -> Result<u64> {
        let (old, length) = (pages(address, old_length)?, pages(0, length)?.end);
        let (is_fixed, leaves) = (flags & MREMAP_FIXED != 0, flags & MREMAP_DONTUNMAP != 0);
        if is_fixed || leaves {
            let new = pages(target, to_usize(length))?;
            if new.start < old.end && old.start < new.end || leaves && old.end - old.start != length {
                return Err(Errno::EINVAL);
            }
        }
        let how = match flags & !(MREMAP_FIXED | MREMAP_DONTUNMAP) {
            _ if length == 0 || length > USER_END => return Err(Errno::EINVAL),
            0 if flags == 0 => Move::Never,
            MREMAP_MAYMOVE if leaves => {
                Move::LeavingEmpty(if is_fixed { Place::Replacing(target) } else { Place::Hint(target) })
            }
            MREMAP_MAYMOVE if is_fixed => Move::To(target),
            MREMAP_MAYMOVE => Move::IfNeeded,
            _ => return Err(Errno::EINVAL),
        };
        memory::ensure_room_for_records(0, self)?;
        self.process().memory.remap(old, length, how, self)
    }

    /// As on Linux, it is a new mapping of the same file.
    fn remap_file_pages(&mut self, address: u64, length: u64, rights: u32, page: u64) -> Result<()> {
        let (space, start, length) = (&self.process().memory, address & !(PAGE - 1), length & !(PAGE - 1));
        let offset = page.checked_mul(PAGE).filter(|it| it.saturating_add(length) <= i64::MAX as u64);
        let offset = offset.filter(|_| rights == 0 && length != 0).ok_or(Errno::EINVAL)?;
        memory::ensure_room_for_records(0, self)?;
        space.map_elsewhere_in_file(pages(start, to_usize(length))?, offset, self)
    }

    fn madvise(&mut self, address: u64, length: usize, advice: u32) -> Result<()> {
        let (space, range) = (&self.process().memory, changed(pages(address, length)?, self)?);
        match advice {
            MADV_DONTNEED | MADV_FREE | MADV_REMOVE | MADV_COLD | MADV_PAGEOUT if space.has_locked(&range, self) => {
                Err(Errno::EINVAL)
            }
            MADV_FREE if !space.is_anonymous(&range, self) => Err(Errno::EINVAL),
            MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE => space.discard(&range, self),
            MADV_REMOVE => space.punch_hole(&range, self),
            MADV_POPULATE_READ => space.populate(&range, Access::Read, self),
            MADV_POPULATE_WRITE => space.populate(&range, Access::Write, self),
            MADV_DONTFORK => space.set_inheritance(&range, Inheritance::Nothing, self, |_| true),
            MADV_DOFORK => space.set_inheritance(&range, Inheritance::Copy, self, |old| old == Inheritance::Nothing),
            MADV_WIPEONFORK => {
                space.set_inheritance(&range, Inheritance::Zeroes, self, |old| old != Inheritance::Nothing)
            }
            MADV_KEEPONFORK => space.set_inheritance(&range, Inheritance::Copy, self, |old| old == Inheritance::Zeroes),
            // Hints, which Linux too is free to pass over, and what matters only to a core dump.
            MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_HUGEPAGE | MADV_NOHUGEPAGE
            | MADV_COLD | MADV_PAGEOUT | MADV_DONTDUMP | MADV_DODUMP => space.ensure_mapped(&range, self),
            _ => Err(Errno::EINVAL),
        }
    }

    fn msync(&mut self, address: u64, length: usize, flags: u32) -> Result<()> {
        if flags & !(MS_ASYNC | MS_SYNC | MS_INVALIDATE) != 0 || flags & (MS_ASYNC | MS_SYNC) == MS_ASYNC | MS_SYNC {
            return Err(Errno::EINVAL);
        }
        let (space, range) = (&self.process().memory, pages(address, length)?);
        if flags & MS_INVALIDATE != 0 && space.has_locked(&range, self) {
            return Err(Errno::EBUSY);
        }
        space.sync(&range, flags & MS_SYNC != 0, self)
    }

    fn mincore(&mut self, address: u64, length: usize, vector: UserPtr) -> Result<()> {
        pages(address, 0)?;
        self.process().memory.write_residency(&pages(address, length).or(Err(Errno::ENOMEM))?, vector, self)
    }

    fn mlock2(&mut self, address: u64, length: usize, flags: u32) -> Result<()> {
        if flags & !MLOCK_ONFAULT != 0 {
            return Err(Errno::EINVAL);
        }
        self.process().memory.lock(&pages_around(address, length, self)?, locking(flags != 0), self)
    }

    fn mlockall(&mut self, flags: u32) -> Result<()> {
        if flags & (MCL_CURRENT | MCL_FUTURE) == 0 || flags & !(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) != 0 {
            return Err(Errno::EINVAL);
        }
        let [present, future] =
            [MCL_CURRENT, MCL_FUTURE].map(|it| (flags & it != 0).then(|| locking(flags & MCL_ONFAULT != 0)));
        self.process().memory.lock_all(present, future, self)
    }
}

calls! {
    __NR_brk => |task, end: u64| Ok(task.process().memory.set_break(end, task)),
    __NR_mmap => Task::mmap,
    __NR_munmap => Task::munmap,
    __NR_mprotect => Task::mprotect,
    __NR_mremap => Task::mremap,
    __NR_remap_file_pages => Task::remap_file_pages,
    __NR_madvise => Task::madvise,
    __NR_msync => Task::msync,
    __NR_mincore => Task::mincore,
    __NR_mlock => |task, address, length| task.mlock2(address, length, 0),
    __NR_mlock2 => Task::mlock2,
    __NR_mlockall => Task::mlockall,
    __NR_munlock => |task, address, length| task.process().memory.unlock(&pages_around(address, length, task)?, task),
    __NR_munlockall => |task| task.process().memory.unlock_all(task),
    // As on a processor without keys.
    __NR_pkey_alloc => |_, _: u32, _: u32| Err::<(), _>(Errno::ENOSPC),
    __NR_pkey_free => |_, _: i32| Err::<(), _>(Errno::EINVAL),
    __NR_pkey_mprotect => |task, start, length, rights, key: i32| {
        if key == -1 { task.mprotect(start, length, rights) } else { Err(Errno::EINVAL) }
    },
}
