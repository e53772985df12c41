//! System V's shared memory. A segment is a file in memory that has a number in place of a name.

use alloc::format;
use alloc::rc::{Rc, Weak};
use alloc::string::String;
use core::cell::Cell;

use linux_raw_sys::general::{CAP_IPC_LOCK, PROT_EXEC, PROT_READ, RLIMIT_MEMLOCK};

use super::table::{IPC_INFO, IPC_RMID, IPC_SET, IPC_STAT, Object, Permissions, Table, now};
use super::{Context, Tunable, limit};
use crate::fs::file::{OpenFile, Sharing};
use crate::fs::permission::{EXECUTE, READ, WRITE};
use crate::memory::PAGE;
use crate::memory::user::UserPtr;
use crate::mm::{Mapping, Place, READ_WRITE, Request};
use crate::platform::{Plain, plain};
use crate::sched::Lock;
use crate::task::Charge;
use crate::{Errno, Result, fs, memory, task};

const SHM_DEST: u32 = 0o1000;
const SHM_LOCKED: u32 = 0o2000;
const SHM_HUGETLB: u32 = 0o4000;
const SHM_RDONLY: u32 = 0o10000;
const SHM_RND: u32 = 0o20000;
const SHM_REMAP: u32 = 0o40000;
const SHM_EXEC: u32 = 0o100000;
const SHM_LOCK: i32 = 11;
const SHM_UNLOCK: i32 = 12;
const SHM_STAT: i32 = 13;
const SHM_INFO: i32 = 14;
const SHM_STAT_ANY: i32 = 15;

/// Linux's `struct shmid64_ds`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Status {
    permissions: Permissions,
    size: u64,
    attached_at: i64,
    detached_at: i64,
    changed_at: i64,
    creator_process: i32,
    last_process: i32,
    attachments: usize,
    unused: [u64; 2],
}
plain!(Status);

pub(super) struct Segment {
    size: u64,
    creator_process: i32,
    last_process: Cell<i32>,
    attached_at: Cell<i64>,
    detached_at: Cell<i64>,
    /// What `SHM_LOCK` has taken. There is no more to it, since a segment's pages are never dropped.
    lock: Lock<Option<Charge>>,
    file: Weak<OpenFile>,
    /// After its removal, only mappings hold the file.
    held: Cell<Option<Rc<OpenFile>>>,
}

fn segments(cx: &Context) -> Rc<Table<Segment>> {
    let table = super::objects(cx).segments.clone();
    table
        .all(cx)
        .iter()
        .filter(|segment| segment.file.strong_count() == 0)
        .for_each(|segment| table.remove(segment, cx));
    table
}

impl Segment {
    fn new(key: i32, size: u64, flags: u32, cx: &mut Context) -> Result<Self> {
        let pages: u64 = segments(cx).all(cx).iter().map(|it| it.size.div_ceil(PAGE)).sum();
        if size == 0 || size > limit(Tunable::LargestSegment, cx) || flags & SHM_HUGETLB != 0 {
            return Err(Errno::EINVAL);
        } else if pages + size.div_ceil(PAGE) > limit(Tunable::MostSegmentPages, cx) {
            return Err(Errno::ENOSPC);
        } else if size > memory::limit(cx) as u64 {
            return Err(Errno::ENOMEM);
        }
        let file = fs::open::open_memory_file(format!("SYSV{key:08x}").as_bytes(), 0o600, false, cx)?;
        let inode = file.file.handle().ok_or(Errno::EINVAL)?.inode();
        inode.filesystem().truncate(inode.ino, size.next_multiple_of(PAGE), cx)?;
        Ok(Self {
            size,
            creator_process: cx.process_id(),
            last_process: Cell::new(0),
            attached_at: Cell::new(0),
            detached_at: Cell::new(0),
            lock: Lock::new(None),
            file: Rc::downgrade(&file),
            held: Cell::new(Some(file)),
        })
    }

    /// The address of the attachment that the mapping is a part of, if it is one of this segment.
    fn attachment(&self, mapping: &Mapping) -> Option<u64> {
        let (mapped, offset) = mapping.file.as_ref()?;
        Rc::downgrade(mapped).ptr_eq(&self.file).then(|| mapping.range.start.wrapping_sub(*offset))
    }

    fn resident_bytes(&self, cx: &mut Context) -> u64 {
        self.file.upgrade().and_then(|open| open.file.stat(cx).ok()).map_or(0, |stat| stat.blocks * 512)
    }
}

pub fn open(key: i32, size: u64, flags: u32, cx: &mut Context) -> Result<i32> {
    segments(cx).open(
        key,
        flags,
        limit(Tunable::MostSegments, cx),
        cx,
        |segment| size <= segment.size,
        |cx| Segment::new(key, size, flags, cx),
    )
}

pub fn attach(id: i32, address: u64, flags: u32, cx: &mut Context) -> Result<u64> {
    let address = if flags & SHM_RND == 0 { address } else { address & !(PAGE - 1) };
    let place = match (address, flags & SHM_REMAP) {
        (0, 0) => Place::Hint(0),
        _ if address == 0 || !address.is_multiple_of(PAGE) => return Err(Errno::EINVAL),
        (_, 0) => Place::Exactly(address),
        _ => Place::Replacing(address),
    };
    let (needed, rights, sharing) = match flags & SHM_RDONLY {
        0 => (READ | WRITE, READ_WRITE, Sharing::Shared),
        _ => (READ, PROT_READ, Sharing::SharedReadOnly),
    };
    let (needed, rights) =
        if flags & SHM_EXEC == 0 { (needed, rights) } else { (needed | EXECUTE, rights | PROT_EXEC) };
    memory::ensure_room_for_records(0, cx)?;
    let segment = segments(cx).get(id, needed, cx)?;
    let (file, size) = (segment.file.upgrade(), segment.size);
    let anonymous = Request::anonymous(place, size.next_multiple_of(PAGE), rights);
    let start = cx.process().memory.map(Request { sharing, file: file.map(|file| (file, 0)), ..anonymous }, cx);
    let start = start.map_err(|error| if error == Errno::EEXIST { Errno::EINVAL } else { error })?;
    segment.attached_at.set(now(cx));
    segment.last_process.set(cx.process_id());
    Ok(start)
}

pub fn detach(address: u64, cx: &mut Context) -> Result<()> {
    let process = cx.process();
    let mappings = process.memory.mappings(cx);
    let is_part = |segment: &Segment, mapping: &Mapping| segment.attachment(mapping) == Some(address);
    let segment = segments(cx).all(cx).into_iter().find(|segment| mappings.iter().any(|it| is_part(segment, it)));
    let segment = segment.ok_or(Errno::EINVAL)?;
    segment.detached_at.set(now(cx));
    segment.last_process.set(process.id);
    mappings.iter().filter(|it| is_part(&segment, it)).for_each(|part| process.memory.unmap(&part.range, cx));
    Ok(())
}

fn status(segment: &Object<Segment>, cx: &Context) -> Status {
    let mappings = task::processes(cx).into_iter().flat_map(|process| process.memory.mappings(cx));
    Status {
        permissions: segment.permissions.get(),
        size: segment.size,
        attached_at: segment.attached_at.get(),
        detached_at: segment.detached_at.get(),
        changed_at: segment.changed_at.get(),
        creator_process: segment.creator_process,
        last_process: segment.last_process.get(),
        attachments: mappings.filter(|it| segment.attachment(it) == Some(it.range.start)).count(),
        ..Status::zeroed()
    }
}

fn set_locked(segment: &Object<Segment>, is_locked: bool, cx: &Context) -> Result<()> {
    let (process, is_privileged) = (cx.process(), cx.credentials().can(CAP_IPC_LOCK));
    if !is_privileged && (!segment.is_callers(cx) || is_locked && process.limits.current(RLIMIT_MEMLOCK) == 0) {
        return Err(Errno::EPERM);
    } else if !is_locked {
        segment.lock.take();
    } else if !is_privileged && segment.lock.read(cx).is_none() {
        let charge = Charge::new(&process, RLIMIT_MEMLOCK, segment.size.next_multiple_of(PAGE), cx);
        segment.lock.replace(Some(charge.ok_or(Errno::ENOMEM)?));
    }
    segment.set_flag(SHM_LOCKED, is_locked);
    Ok(())
}

pub fn control(id: i32, command: i32, buffer: u64, cx: &mut Context) -> Result<i32> {
    let table = segments(cx);
    let write_status = |segment: Rc<Object<Segment>>, cx: &Context| {
        UserPtr::new(buffer).write(status(&segment, cx), cx).map(|()| segment.id)
    };
    let write_summary =
        |words: &[u64], cx: &Context| UserPtr::new(buffer).write_slice(words, cx).map(|()| table.highest_index(cx));

    match command {
        _ if id < 0 => Err(Errno::EINVAL),
        // Linux's `struct shminfo64`, and its `struct shm_info`.
        IPC_INFO => {
            let [largest, most, pages] =
                [Tunable::LargestSegment, Tunable::MostSegments, Tunable::MostSegmentPages].map(|it| limit(it, cx));
            write_summary(&[largest, 1, most, most, pages, 0, 0, 0, 0], cx)
        }
        SHM_INFO => {
            let all = table.all(cx);
            let pages = all.iter().map(|it| it.size.div_ceil(PAGE)).sum();
            let resident = all.iter().map(|it| it.resident_bytes(cx) / PAGE).sum();
            write_summary(&[all.len() as u64, pages, resident, 0, 0, 0], cx)
        }
        IPC_STAT => write_status(table.get(id, READ, cx)?, cx).and(Ok(0)),
        SHM_STAT => write_status(table.readable_at(id, cx)?, cx),
        SHM_STAT_ANY => write_status(table.at(id, cx)?, cx),
        IPC_SET => {
            let Status { permissions, .. } = UserPtr::new(buffer).read(cx)?;
            table.owned(id, cx)?.set_permissions(permissions, cx).and(Ok(0))
        }
        IPC_RMID => {
            let segment = table.owned(id, cx)?;
            table.make_private(&segment, cx);
            segment.set_flag(SHM_DEST, true);
            segment.held.take();
            Ok(0)
        }
        SHM_LOCK | SHM_UNLOCK => set_locked(&*table.get(id, 0, cx)?, command == SHM_LOCK, cx).and(Ok(0)),
        _ => Err(Errno::EINVAL),
    }
}

/// `/proc/sysvipc/shm`
pub fn report(cx: &mut Context) -> String {
    let head = "       key      shmid perms                  size  cpid  lpid nattch   uid   gid  cuid  cgid      atime      \
                dtime      ctime                   rss                  swap\n";
    segments(cx).all(cx).iter().fold(head.into(), |mut report, segment| {
        let it @ Status { permissions, size, creator_process, last_process, attachments, .. } = status(segment, cx);
        let (Permissions { key, mode, .. }, id) = (permissions, segment.id);
        report +=
            &format!("{key:10} {id:10}  {mode:4o} {size:21} {creator_process:5} {last_process:5}  {attachments:5}");
        report +=
            &format!("{} {:10} {:10} {:10}", permissions.columns(), it.attached_at, it.detached_at, it.changed_at);
        report + &format!(" {:21} {:21}\n", segment.resident_bytes(cx), 0)
    })
}
