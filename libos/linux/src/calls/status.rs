//! Asking about files and file systems.

use linux_raw_sys::general::{
    AT_EACCESS, AT_EMPTY_PATH, AT_FDCWD, AT_NO_AUTOMOUNT, AT_STATX_FORCE_SYNC, AT_STATX_SYNC_TYPE, AT_SYMLINK_NOFOLLOW,
    DEVPTS_SUPER_MAGIC, MS_NOATIME, MS_NODEV, MS_NODIRATIME, MS_NOEXEC, MS_NOSUID, MS_NOSYMFOLLOW, MS_RELATIME,
    NAME_MAX, STATX__RESERVED, STATX_ATTR_MOUNT_ROOT, STATX_BASIC_STATS, STATX_BTIME, STATX_MNT_ID, stat, statfs,
    statx,
};

use super::Task;
use super::names::{check_flags, target};
use crate::fs::attributes::Usage;
use crate::fs::file::{Stat, Timestamp};
use crate::fs::mounts::Mount;
use crate::fs::open::Target;
use crate::fs::parallel::walk::Seen;
use crate::fs::permission::{EXECUTE, Identity, READ, WRITE};
use crate::fs::tree::Entry;
use crate::fs::walk::Caller;
use crate::memory::PAGE_SIZE;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::Integer;
use crate::platform::{Plain, plain};
use crate::{Errno, Result, fs};

plain!(stat, statx, statfs);

pub(super) const STAT_FLAGS: u32 = AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT | AT_EMPTY_PATH | AT_STATX_SYNC_TYPE;
const ST_VALID: i64 = 0x20;
const ANONYMOUS_MAGIC: u64 = 0x0904_1934;

fn find(directory: i32, path: UserString, flags: u32, task: &mut Task) -> Result<Target> {
    check_flags(flags, STAT_FLAGS)?;
    // The C library's `fstat` comes this way.
    if flags & AT_EMPTY_PATH != 0 && directory >= 0 && (path.is_null() || UserPtr::<u8>::new(path.0).read(task)? == 0) {
        return task.descriptors().get(directory, task).map(Target::Open);
    }
    target(directory, path, flags, task)
}

#[inline]
pub(super) fn to_stat(found: &Stat) -> stat {
    stat {
        st_dev: found.device,
        st_ino: found.inode,
        st_nlink: found.links.into(),
        st_mode: found.mode,
        st_uid: found.uid,
        st_gid: found.gid,
        st_rdev: found.special_device,
        st_size: found.size.cast_signed(),
        st_blksize: PAGE_SIZE.saturate::<i64>(),
        st_blocks: found.blocks.cast_signed(),
        st_atime: found.accessed.seconds.cast_unsigned(),
        st_atime_nsec: found.accessed.nanoseconds.into(),
        st_mtime: found.modified.seconds.cast_unsigned(),
        st_mtime_nsec: found.modified.nanoseconds.into(),
        st_ctime: found.changed.seconds.cast_unsigned(),
        st_ctime_nsec: found.changed.nanoseconds.into(),
        ..stat::zeroed()
    }
}

pub(super) fn to_statx(found: &Stat, entry: Option<Seen>) -> statx {
    let is_mount_root = entry.is_some_and(Seen::is_mount_root);
    let split =
        |device: u64| ((device >> 8 & 0xfff) as u32, (device & 0xff | device >> 12 & 0xf_ff00).low_bits::<u32>());
    let mut answer = statx {
        stx_mask: STATX_BASIC_STATS | STATX_MNT_ID | found.created.map_or(0, |_| STATX_BTIME),
        stx_attributes: if is_mount_root { STATX_ATTR_MOUNT_ROOT.into() } else { 0 },
        stx_attributes_mask: STATX_ATTR_MOUNT_ROOT.into(),
        stx_blksize: PAGE_SIZE.saturate::<u32>(),
        stx_nlink: found.links,
        stx_uid: found.uid,
        stx_gid: found.gid,
        stx_mode: found.mode.low_bits::<u16>(),
        stx_ino: found.inode,
        stx_size: found.size,
        stx_blocks: found.blocks,
        stx_mnt_id: entry.map_or(0, |entry| entry.mount.id),
        ..statx::zeroed()
    };
    (answer.stx_dev_major, answer.stx_dev_minor) = split(found.device);
    (answer.stx_rdev_major, answer.stx_rdev_minor) = split(found.special_device);
    let fields = [&mut answer.stx_atime, &mut answer.stx_mtime, &mut answer.stx_ctime, &mut answer.stx_btime];
    for (field, Timestamp { seconds, nanoseconds }) in
        fields.into_iter().zip([found.accessed, found.modified, found.changed, found.created.unwrap_or_default()])
    {
        (field.tv_sec, field.tv_nsec) = (seconds, nanoseconds);
    }
    answer
}

/// Linux's `ST_*`.
fn mount_flags(mount: &Mount) -> i64 {
    const SAME: u32 = MS_NOSUID | MS_NODEV | MS_NOEXEC | MS_NOATIME | MS_NODIRATIME;
    let moved = [(mount.is_read_only(), 0), (mount.has(MS_RELATIME), 12), (mount.has(MS_NOSYMFOLLOW), 13)];
    moved.into_iter().map(|(is_set, bit)| i64::from(is_set) << bit).sum::<i64>() | i64::from(mount.flags.get() & SAME)
}

fn write_usage(file: &Target, result: UserPtr<statfs>, task: &mut Task) -> Result<()> {
    let mut answer = statfs::zeroed();
    let mut usage = Usage { magic: ANONYMOUS_MAGIC, ..Usage::default() };
    if let Ok(entry) = file.entry() {
        usage = match entry.inode.superblock.type_name {
            "devpts" => Usage { magic: DEVPTS_SUPER_MAGIC.into(), ..Usage::default() },
            _ => entry.inode.filesystem().usage(task)?,
        };
        answer.f_fsid.val[0] = entry.inode.superblock.device.saturate::<i32>();
        answer.f_flags = mount_flags(&entry.mount);
    }
    result.write(
        statfs {
            f_type: usage.magic.cast_signed(),
            f_bsize: PAGE_SIZE.saturate::<i64>(),
            f_frsize: PAGE_SIZE.saturate::<i64>(),
            f_blocks: usage.blocks.cast_signed(),
            f_bfree: usage.free_blocks.cast_signed(),
            f_bavail: usage.free_blocks.cast_signed(),
            f_files: usage.inodes.cast_signed(),
            f_ffree: usage.free_inodes.cast_signed(),
            f_namelen: NAME_MAX.into(),
            f_flags: answer.f_flags | ST_VALID,
            ..answer
        },
        task,
    )
}

impl Task {
    fn newfstatat(&mut self, directory: i32, path: UserString, result: UserPtr<stat>, flags: u32) -> Result<()> {
        result.write(to_stat(&find(directory, path, flags, self)?.stat(self)?), self)
    }

    fn fstat(&mut self, descriptor: i32, result: UserPtr<stat>) -> Result<()> {
        result.write(to_stat(&self.descriptors().get(descriptor, self)?.stat(self)?), self)
    }

    fn statx(&mut self, directory: i32, path: UserString, flags: u32, mask: u32, result: UserPtr<statx>) -> Result<()> {
        if mask & STATX__RESERVED != 0 || flags & AT_STATX_SYNC_TYPE == AT_STATX_SYNC_TYPE {
            return Err(Errno::EINVAL);
        }
        if flags & AT_STATX_FORCE_SYNC != 0 {
            fs::invalidate_host_cache(self);
        }
        let file = find(directory, path, flags, self)?;
        let found = file.stat(self)?;
        result.write(to_statx(&found, file.entry().ok().map(Entry::seen)), self)
    }

    fn faccessat2(&mut self, directory: i32, path: UserString, rights: u32, flags: u32) -> Result<()> {
        check_flags(rights, READ | WRITE | EXECUTE)?;
        check_flags(flags, AT_EACCESS | AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?;
        let identity = if flags & AT_EACCESS == 0 { Identity::real(self) } else { Identity::current(self) };
        let caller = Caller { identity, ..Caller::current(self) };
        caller.identity.check(caller.target(directory, path.read_path(self)?, flags, self)?.entry()?, rights, self)
    }
}

calls! {
    __NR_newfstatat => Task::newfstatat,
    __NR_stat => |task, path: UserString, result: UserPtr<stat>| task.newfstatat(AT_FDCWD, path, result, 0),
    __NR_lstat => |task, path: UserString, result: UserPtr<stat>| {
        task.newfstatat(AT_FDCWD, path, result, AT_SYMLINK_NOFOLLOW)
    },
    __NR_fstat => Task::fstat,
    __NR_statx => Task::statx,
    __NR_faccessat2 => Task::faccessat2,
    __NR_faccessat => |task, directory: i32, path: UserString, rights: u32| task.faccessat2(directory, path, rights, 0),
    __NR_access => |task, path: UserString, rights: u32| task.faccessat2(AT_FDCWD, path, rights, 0),
    __NR_statfs => |task, path: UserString, result: UserPtr<statfs>| {
        write_usage(&target(AT_FDCWD, path, 0, task)?, result, task)
    },
    __NR_fstatfs => |task, file: i32, result: UserPtr<statfs>| {
        write_usage(&Target::Open(task.descriptors().get(file, task)?), result, task)
    },
}
