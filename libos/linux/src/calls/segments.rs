//! System V's shared memory. A segment is a file in memory that has a number in place of a name.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::{Rc, Weak};
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{CAP_IPC_OWNER, CAP_SYS_ADMIN, PROT_READ};

use crate::file::{OpenFile, Sharing, Timestamp};
use crate::fs::permission::{READ, WRITE};
use crate::memory::{self, Mapping, PAGE, Place, READ_WRITE, Request};
use crate::user::{Plain, UserPtr};
use crate::{Errno, Result, fs, kernel, task};

/// Linux's `kernel.shmmni`.
const MOST_SEGMENTS: usize = 4096;
const IPC_PRIVATE: i32 = 0;
const IPC_CREAT: u32 = 0o1000;
const IPC_EXCL: u32 = 0o2000;
const SHM_DEST: u32 = 0o1000;
const SHM_HUGETLB: u32 = 0o4000;
const SHM_RDONLY: u32 = 0o10000;
const SHM_RND: u32 = 0o20000;
const SHM_REMAP: u32 = 0o40000;
const SHM_EXEC: u32 = 0o100000;
const IPC_RMID: i32 = 0;
const IPC_SET: i32 = 1;
const IPC_STAT: i32 = 2;

/// Linux's `struct shmid64_ds`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Status {
    key: i32,
    /// Each a user and a group.
    owner: [u32; 2],
    creator: [u32; 2],
    mode: u32,
    unused: [u64; 3],
    size: u64,
    attached_at: i64,
    detached_at: i64,
    changed_at: i64,
    creator_process: i32,
    last_process: i32,
    attachments: usize,
    reserved: [u64; 2],
}
crate::plain!(Status);

struct Segment {
    status: Status,
    file: Weak<OpenFile>,
    /// After its removal, only mappings hold the file.
    held: Option<Rc<OpenFile>>,
}

#[derive(Default)]
pub struct Table {
    segments: RefCell<BTreeMap<i32, Segment>>,
    next_id: Cell<i32>,
}

impl Status {
    fn check(&self, rights: u32) -> Result<()> {
        let caller = task::credentials();
        let granted = match [self.owner, self.creator] {
            _ if caller.can(CAP_IPC_OWNER) => rights,
            both if both.iter().any(|[user, _]| *user == caller.user.effective) => self.mode >> 6,
            both if both.iter().any(|[_, group]| caller.is_in_group(*group)) => self.mode >> 3,
            _ => self.mode,
        };
        if rights & !granted == 0 { Ok(()) } else { Err(Errno::EACCES) }
    }

    fn check_owner(&self) -> Result<()> {
        let caller = task::credentials();
        let owns = [self.owner[0], self.creator[0]].contains(&caller.user.effective);
        if owns || caller.can(CAP_SYS_ADMIN) { Ok(()) } else { Err(Errno::EPERM) }
    }
}

fn with_segments<T>(action: impl FnOnce(&mut BTreeMap<i32, Segment>) -> T) -> T {
    let mut segments = kernel().calls.segments.segments.borrow_mut();
    segments.retain(|_, segment| segment.file.strong_count() > 0);
    action(&mut segments)
}

fn with_segment<T>(id: i32, action: impl FnOnce(&mut Segment) -> Result<T>) -> Result<T> {
    with_segments(|segments| action(segments.get_mut(&id).ok_or(Errno::EINVAL)?))
}

/// The address of the attachment that the mapping is a part of, if it is one of this file.
fn attachment(mapping: &Mapping, file: &Weak<OpenFile>) -> Option<u64> {
    let (mapped, offset) = mapping.file.as_ref()?;
    Rc::downgrade(mapped).ptr_eq(file).then(|| mapping.range.start.wrapping_sub(*offset))
}

fn shmget(key: i32, size: u64, flags: u32) -> Result<i32> {
    let has_key = |segment: &Segment| key != IPC_PRIVATE && segment.status.key == key;
    match with_segments(|all| all.iter().find(|(_, it)| has_key(it)).map(|(id, it)| (*id, it.status))) {
        Some(_) if flags & (IPC_CREAT | IPC_EXCL) == IPC_CREAT | IPC_EXCL => Err(Errno::EEXIST),
        Some((_, status)) if size > status.size => Err(Errno::EINVAL),
        Some((id, status)) => status.check((flags >> 6 | flags >> 3 | flags) & 7).map(|()| id),
        None if key != IPC_PRIVATE && flags & IPC_CREAT == 0 => Err(Errno::ENOENT),
        None if size == 0 => Err(Errno::EINVAL),
        None if size > memory::limit() as u64 || flags & SHM_HUGETLB != 0 => Err(Errno::ENOMEM),
        None => create(key, size, flags & 0o777),
    }
}

fn create(key: i32, size: u64, mode: u32) -> Result<i32> {
    let (next_id, caller) = (&kernel().calls.segments.next_id, task::credentials());
    let id = next_id.get();
    next_id.set(id.checked_add(1).filter(|_| with_segments(|all| all.len()) < MOST_SEGMENTS).ok_or(Errno::ENOSPC)?);
    let file = fs::open::open_memory_file(format!("SYSV{key:08x}").as_bytes(), 0o600, false)?;
    let inode = file.file.handle().ok_or(Errno::EINVAL)?.inode();
    inode.filesystem().truncate(inode.ino, size.next_multiple_of(PAGE))?;
    let (owner, creator_process) = ([caller.user.effective, caller.group.effective], task::process().id);
    let changed_at = Timestamp::now().seconds;
    let status = Status { key, owner, creator: owner, mode, size, changed_at, creator_process, ..Status::zeroed() };
    with_segments(|all| all.insert(id, Segment { status, file: Rc::downgrade(&file), held: Some(file) }));
    Ok(id)
}

fn shmat(id: i32, address: u64, flags: u32) -> Result<u64> {
    let address = if flags & SHM_RND == 0 { address } else { address & !(PAGE - 1) };
    let place = match (address, flags & SHM_REMAP) {
        (0, 0) => Place::Hint(0),
        _ if address == 0 || !address.is_multiple_of(PAGE) => return Err(Errno::EINVAL),
        (_, 0) => Place::Exactly(address),
        _ => Place::Replacing(address),
    };
    let (needed, rights, sharing) = match flags & (SHM_RDONLY | SHM_EXEC) {
        0 => (READ | WRITE, READ_WRITE, Sharing::Shared),
        SHM_RDONLY => (READ, PROT_READ, Sharing::SharedReadOnly),
        _ => return Err(Errno::EACCES),
    };
    memory::ensure_room_for_records(0)?;
    let (file, size) = with_segment(id, |it| it.status.check(needed).map(|()| (it.file.upgrade(), it.status.size)))?;
    let anonymous = Request::anonymous(place, size.next_multiple_of(PAGE), rights);
    let start = task::process().memory.map(Request { sharing, file: file.map(|file| (file, 0)), ..anonymous });
    let start = start.map_err(|error| if error == Errno::EEXIST { Errno::EINVAL } else { error })?;
    with_segment(id, |Segment { status, .. }| {
        (status.attached_at, status.last_process) = (Timestamp::now().seconds, task::process().id);
        Ok(start)
    })
}

fn shmdt(address: u64) -> Result<()> {
    let process = task::process();
    let mappings = process.memory.mappings();
    let parts = |file: Weak<OpenFile>| mappings.iter().filter(move |it| attachment(it, &file) == Some(address));
    let file = with_segments(|all| {
        let Segment { status, file, .. } = all.values_mut().find(|it| parts(it.file.clone()).next().is_some())?;
        (status.detached_at, status.last_process) = (Timestamp::now().seconds, process.id);
        Some(file.clone())
    });
    parts(file.ok_or(Errno::EINVAL)?).for_each(|part| process.memory.unmap(&part.range));
    Ok(())
}

fn shmctl(id: i32, command: i32, buffer: UserPtr<Status>) -> Result<()> {
    match command {
        IPC_STAT => {
            let (status, file) = with_segment(id, |it| it.status.check(READ).map(|()| (it.status, it.file.clone())))?;
            let mappings = task::processes().into_iter().flat_map(|process| process.memory.mappings());
            let attachments = mappings.filter(|it| attachment(it, &file) == Some(it.range.start)).count();
            buffer.write(Status { attachments, ..status })
        }
        IPC_SET => {
            let Status { owner, mode, .. } = buffer.read()?;
            with_segment(id, |Segment { status, .. }| {
                let (mode, changed_at) = (status.mode & !0o777 | mode & 0o777, Timestamp::now().seconds);
                status.check_owner().map(|()| *status = Status { owner, mode, changed_at, ..*status })
            })
        }
        IPC_RMID => with_segment(id, |Segment { status, held, .. }| {
            status.check_owner()?;
            (status.key, status.mode) = (IPC_PRIVATE, status.mode | SHM_DEST);
            Ok(held.take())
        })
        .map(drop),
        _ => Err(Errno::EINVAL),
    }
}

calls! {
    __NR_shmget => shmget,
    __NR_shmat => shmat,
    __NR_shmdt => shmdt,
    __NR_shmctl => shmctl,
}
