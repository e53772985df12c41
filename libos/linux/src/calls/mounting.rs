//! `mount`, `umount2` and `pivot_root`, and the calls that mount in steps.

use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;

use libos_launch::Tmpfs;
use linux_raw_sys::general::*;

use super::Task;
use super::children::read_extensible;
use super::names::{check_flags, target};
use crate::fs::file::{File, OpenFile};
use crate::fs::inode::Superblock;
use crate::fs::mounts::{self, ACCESS_TIMES, BUILT_IN, Mount, RESTRICTING};
use crate::fs::open::open_location;
use crate::fs::tmpfs::{self, MemoryFs};
use crate::fs::tree::Entry;
use crate::memory::user::{UserPtr, UserString};
use crate::memory::{PAGE, PAGE_SIZE};
use crate::sched::Lock;
use crate::{Errno, Result, fs, memory, task};

const PROPAGATIONS: u32 = MS_SHARED | MS_PRIVATE | MS_SLAVE | MS_UNBINDABLE;
const MNT_FORCE: u32 = 1;
const MNT_DETACH: u32 = 2;
const UMOUNT_NOFOLLOW: u32 = 8;
/// The longest key and value of `fsconfig`.
const LONGEST_OPTION: usize = 256;

/// What a file system is to be made or mounted again with.
#[derive(Clone, Default)]
struct Settings {
    type_name: &'static str,
    source: Option<String>,
    read_only: Option<bool>,
    tmpfs: Tmpfs,
}

/// A number with any of the suffixes of tmpfs(5).
fn parse_size(text: &str, task: &Task) -> Option<u64> {
    let (digits, suffix) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let number: u64 = digits.parse().ok()?;
    match suffix.to_ascii_lowercase().as_bytes() {
        b"" => Some(number),
        b"%" => Some(number.checked_mul(memory::limit(task) as u64)? / 100),
        [letter] => number.checked_mul(1024 << (10 * b"kmgtpe".iter().position(|it| it == letter)?)),
        _ => None,
    }
}

impl Settings {
    fn new(type_name: &[u8]) -> Result<Self> {
        let known = BUILT_IN.into_iter().chain(["tmpfs"]).find(|name| name.as_bytes() == type_name);
        Ok(Self { type_name: known.ok_or(Errno::ENODEV)?, ..Self::default() })
    }

    fn of(mount: &Mount) -> Self {
        Self { type_name: mount.superblock().type_name, ..Self::default() }
    }

    fn set(&mut self, key: &str, value: Option<&str>, task: &Task) -> Option<()> {
        let octal = || u32::from_str_radix(value?, 8).ok();
        let id = || value?.parse().ok().filter(|&id| id != u32::MAX);
        match (self.type_name, key, value) {
            (_, "source", Some(name)) if self.source.is_none() => self.source = Some(name.into()),
            (_, "ro" | "rw", None) => self.read_only = Some(key == "ro"),
            ("tmpfs", "size", _) => self.tmpfs.size = Some(parse_size(value?, task)?),
            ("tmpfs", "nr_blocks", _) => self.tmpfs.size = Some(parse_size(value?, task)?.checked_mul(PAGE)?),
            ("tmpfs", "mode", _) => self.tmpfs.permissions = Some(octal()?),
            ("tmpfs", "uid", _) => self.tmpfs.user = Some(id()?),
            ("tmpfs", "gid", _) => self.tmpfs.group = Some(id()?),
            // These ask for what holds anyway.
            ("tmpfs", "inode64" | "noswap", None)
            | ("tmpfs", "huge", Some("never"))
            | ("tmpfs", "nr_inodes", Some("0")) => {}
            ("proc", "hidepid", Some("0" | "off")) | ("devpts", "newinstance", None) | ("devpts", "gid", Some("5")) => {
            }
            ("devpts", "mode", _) if octal()? == 0o620 => {}
            ("devpts", "ptmxmode", _) if octal()? == 0o666 => {}
            _ => return None,
        }
        Some(())
    }

    /// `mount`'s last argument.
    fn set_all(mut self, options: UserString, flags: u32, task: &Task) -> Result<Self> {
        self.read_only = Some(flags & MS_RDONLY != 0);
        let text = if options.is_null() { Vec::new() } else { options.read(PAGE_SIZE - 1, task)? };
        for option in str::from_utf8(&text).or(Err(Errno::EINVAL))?.split(',').filter(|it| !it.is_empty()) {
            let (key, value) = option.split_once('=').map_or((option, None), |(key, value)| (key, Some(value)));
            self.set(key, value, task).ok_or(Errno::EINVAL)?;
        }
        Ok(self)
    }

    /// A mount that has no place yet.
    fn create(&self, flags: u32, task: &mut Task) -> Result<Rc<Mount>> {
        let read_only = self.read_only == Some(true);
        if self.type_name != "tmpfs" {
            return mounts::mount_built_in(
                self.type_name.as_bytes(),
                flags | if read_only { MS_RDONLY } else { 0 },
                task,
            );
        }
        let (caller, Tmpfs { size, user, group, .. }) = (task.credentials(), self.tmpfs);
        let (user, group) = (user.or(Some(caller.user.files)), group.or(Some(caller.group.files)));
        let settings = Tmpfs { size: size.filter(|&bytes| bytes != 0), user, group, ..self.tmpfs };
        let memory = tmpfs::mounting::with_settings(MemoryFs::empty(0o1777, task), &settings, task)?;
        let superblock = Superblock::new(Rc::new(memory), self.source.as_deref().unwrap_or("none"), task);
        superblock.read_only.set(read_only);
        Mount::of(&superblock, flags, task)
    }

    /// As on Linux, the root's mode and owner stay as they are.
    fn reconfigure(&self, mount: &Mount, task: &mut Task) -> Result<()> {
        let superblock = mount.superblock();
        self.tmpfs.size.map_or(Ok(()), |bytes| superblock.filesystem.resize(bytes))?;
        // Each mount of one of those stands for a file system of its own.
        match self.read_only {
            Some(read_only) if BUILT_IN.contains(&self.type_name) => {
                set_flags(mount, mount.flags.get() & !MS_RDONLY | if read_only { MS_RDONLY } else { 0 })
            }
            Some(read_only) => superblock.set_read_only(read_only, task),
            None => Ok(()),
        }
    }
}

/// What `fsopen` and `fspick` give.
struct Configuration {
    settings: Lock<Settings>,
    /// From `FSCONFIG_CMD_CREATE` on.
    mount: Lock<Option<Rc<Mount>>>,
    awaits_fsmount: Cell<bool>,
}

impl File for Configuration {
    /// It keeps no messages.
    fn read(&self, _: &OpenFile, _: &mut memory::user::Sink, _: &mut fs::Context) -> Result<usize> {
        Err(Errno::ENODATA)
    }

    fn name(&self, _: &fs::Context) -> Vec<u8> {
        b"anon_inode:[fscontext]".into()
    }
}

fn open_configuration(settings: Settings, mount: Option<Rc<Mount>>, flags: u32, task: &Task) -> Result<i32> {
    let file =
        Configuration { settings: Lock::new(settings), mount: Lock::new(mount), awaits_fsmount: Cell::new(false) };
    task.descriptors().add(OpenFile::new(file, O_RDWR), flags & FSOPEN_CLOEXEC != 0, task)
}

fn open_fresh(mount: &Rc<Mount>, closes_on_exec: bool, task: &Task) -> Result<i32> {
    mount.is_fresh.set(true);
    task.descriptors().add(open_location(mount.root_entry(), O_PATH, task), closes_on_exec, task)
}

fn check_capability(task: &Task) -> Result<()> {
    if task.credentials().can(CAP_SYS_ADMIN) { mounts::built_in(task).map(drop) } else { Err(Errno::EPERM) }
}

fn find(directory: i32, path: UserString, flags: u32, task: &mut Task) -> Result<Entry> {
    target(directory, path, flags, task)?.entry().cloned().or(Err(Errno::EINVAL))
}

/// `AT_*` for a call that has flags of its own for them.
fn lookup_flags(follows: bool, may_be_empty: bool) -> u32 {
    (if follows { 0 } else { AT_SYMLINK_NOFOLLOW }) | if may_be_empty { AT_EMPTY_PATH } else { 0 }
}

/// Refuses what lies in another namespace, or has been unmounted.
fn own(entry: Entry, task: &Task) -> Result<Entry> {
    if task.directories().namespace(task).holds(&entry.mount) { Ok(entry) } else { Err(Errno::EINVAL) }
}

/// The mount whose root it is, if that is the caller's to change.
fn mount_at(entry: Entry, task: &Task) -> Result<Rc<Mount>> {
    match entry.is_mount_root() {
        true if entry.mount.is_fresh.get() => Ok(entry.mount),
        true => Ok(own(entry, task)?.mount),
        false => Err(Errno::EINVAL),
    }
}

fn set_flags(mount: &Mount, flags: u32) -> Result<()> {
    mount.check_flags(flags).map(|()| mount.flags.set(flags))
}

/// What a mount keeps of `mount`'s flags.
fn kept_flags(flags: u32) -> u32 {
    let times = match flags {
        _ if flags & MS_STRICTATIME != 0 => 0,
        _ if flags & MS_NOATIME != 0 => MS_NOATIME,
        _ => MS_RELATIME,
    };
    flags & (RESTRICTING | MS_NODIRATIME) | times
}

/// `MS_*` for `MOUNT_ATTR_*`.
fn from_attributes(attributes: u64) -> Result<u32> {
    const MEANINGS: [(u32, u32); 8] = [
        (MOUNT_ATTR_RDONLY, MS_RDONLY),
        (MOUNT_ATTR_NOSUID, MS_NOSUID),
        (MOUNT_ATTR_NODEV, MS_NODEV),
        (MOUNT_ATTR_NOEXEC, MS_NOEXEC),
        (MOUNT_ATTR_NOATIME, MS_NOATIME),
        (MOUNT_ATTR_STRICTATIME, MS_STRICTATIME),
        (MOUNT_ATTR_NODIRATIME, MS_NODIRATIME),
        (MOUNT_ATTR_NOSYMFOLLOW, MS_NOSYMFOLLOW),
    ];
    let named = MEANINGS.into_iter().filter(|&(attribute, _)| attributes & u64::from(attribute) != 0);
    let (known, flags) = named.fold((0, 0), |(known, flags), (attribute, flag)| (known | attribute, flags | flag));
    let is_valid = attributes == known.into() && (known & MOUNT_ATTR__ATIME).count_ones() <= 1;
    if is_valid { Ok(flags) } else { Err(Errno::EINVAL) }
}

fn chosen(mount: Rc<Mount>, is_recursive: bool, task: &Task) -> Vec<Rc<Mount>> {
    if is_recursive { mount.subtree(task) } else { alloc::vec![mount] }
}

fn remount(mount: &Mount, flags: u32, options: UserString, task: &mut Task) -> Result<()> {
    let new = match flags & (ACCESS_TIMES | MS_STRICTATIME) {
        0 => flags & RESTRICTING | mount.flags.get() & ACCESS_TIMES,
        _ => kept_flags(flags),
    };
    mount.check_flags(new)?;
    if flags & MS_BIND == 0 {
        Settings::of(mount).set_all(options, flags, task)?.reconfigure(mount, task)?;
    }
    set_flags(mount, new)
}

impl Task {
    fn mount(
        &mut self,
        source: UserString,
        path: UserString,
        kind: UserString,
        flags: u32,
        options: UserString,
    ) -> Result<()> {
        let read = |text: UserString, task: &Task| (!text.is_null()).then(|| text.read_path(task)).transpose();
        let (kind, name) = (read(kind, self)?, read(source, self)?);
        let point = find(AT_FDCWD, path, 0, self)?;
        let flags = if flags & MS_MGC_MSK == MS_MGC_VAL { flags & !MS_MGC_MSK } else { flags };
        check_capability(self)?;
        check_flags(flags, !(MS_NOUSER | MS_SYNCHRONOUS | MS_DIRSYNC | MS_MANDLOCK))?;
        let find_source = |task: &mut Task| match name.as_deref() {
            None | Some(b"") => Err(Errno::EINVAL),
            Some(_) => own(find(AT_FDCWD, source, 0, task)?, task),
        };
        if flags & MS_REMOUNT != 0 {
            remount(&*mount_at(point, self)?, flags, options, self)
        } else if flags & MS_BIND != 0 {
            find_source(self)?.bind(flags & MS_REC != 0, self)?.attach(own(point, self)?, self)
        } else if flags & PROPAGATIONS != 0 {
            let kind = Some(flags & !(MS_REC | MS_SILENT)).filter(|it| it.is_power_of_two()).ok_or(Errno::EINVAL)?;
            let all = chosen(mount_at(point, self)?, flags & MS_REC != 0, self);
            all.iter().for_each(|mount| mount.set_propagation(kind, self));
            Ok(())
        } else if flags & MS_MOVE != 0 {
            mount_at(find_source(self)?, self)?.move_to(own(point, self)?, self)
        } else {
            let source = name.map(|name| String::from_utf8_lossy(&name).into());
            let settings = Settings { source, ..Settings::new(&kind.ok_or(Errno::EINVAL)?)? };
            settings.set_all(options, flags, self)?.create(kept_flags(flags), self)?.attach(own(point, self)?, self)
        }
    }

    fn umount2(&mut self, path: UserString, flags: u32) -> Result<()> {
        // None of our file systems has requests to abort, so `MNT_FORCE` adds nothing.
        check_flags(flags, MNT_FORCE | MNT_DETACH | UMOUNT_NOFOLLOW)?;
        let root = find(AT_FDCWD, path, lookup_flags(flags & UMOUNT_NOFOLLOW == 0, false), self)?.topmost(self);
        check_capability(self)?;
        mount_at(root, self)?.unmount(flags & MNT_DETACH != 0, self)
    }

    fn pivot_root(&mut self, new: UserString, put_old: UserString) -> Result<()> {
        check_capability(self)?;
        let (new, put_old) = (find(AT_FDCWD, new, 0, self)?, find(AT_FDCWD, put_old, 0, self)?);
        if !new.inode.is_directory() || !put_old.inode.is_directory() {
            return Err(Errno::ENOTDIR);
        }
        let old = self.directories().root(self);
        self.directories().namespace(self).pivot(&old, &new, put_old, self)?;
        task::processes(self).iter().for_each(|process| process.directories.current().replace_root(&old, &new));
        Ok(())
    }

    fn open_tree(&mut self, directory: i32, path: UserString, flags: u32) -> Result<i32> {
        const LOOKUP: u32 = AT_EMPTY_PATH | AT_NO_AUTOMOUNT | AT_SYMLINK_NOFOLLOW;
        let copying = if flags & OPEN_TREE_CLONE == 0 { 0 } else { OPEN_TREE_CLONE | AT_RECURSIVE };
        check_flags(flags, LOOKUP | O_CLOEXEC | copying)?;
        if copying == 0 {
            let open = open_location(find(directory, path, flags, self)?, O_PATH, self);
            return self.descriptors().add(open, flags & O_CLOEXEC != 0, self);
        }
        check_capability(self)?;
        let copy = own(find(directory, path, flags, self)?, self)?.bind(flags & AT_RECURSIVE != 0, self)?;
        open_fresh(&copy, flags & O_CLOEXEC != 0, self)
    }

    fn move_mount(&mut self, from: i32, old: UserString, to: i32, new: UserString, flags: u32) -> Result<()> {
        const OLD: u32 = MOVE_MOUNT_F_SYMLINKS | MOVE_MOUNT_F_AUTOMOUNTS | MOVE_MOUNT_F_EMPTY_PATH;
        check_capability(self)?;
        // The flags for the new path lie four bits higher.
        check_flags(flags, OLD | OLD << 4)?;
        let lookup = |own: u32| lookup_flags(own & MOVE_MOUNT_F_SYMLINKS != 0, own & MOVE_MOUNT_F_EMPTY_PATH != 0);
        let (old, new) = (find(from, old, lookup(flags), self)?, find(to, new, lookup(flags >> 4), self)?);
        mount_at(old, self)?.move_to(own(new, self)?, self)
    }

    fn mount_setattr(
        &mut self,
        directory: i32,
        path: UserString,
        flags: u32,
        from: UserPtr,
        size: usize,
    ) -> Result<()> {
        check_flags(flags, AT_EMPTY_PATH | AT_NO_AUTOMOUNT | AT_SYMLINK_NOFOLLOW | AT_RECURSIVE)?;
        if size < MOUNT_ATTR_SIZE_VER0 as usize {
            return Err(Errno::EINVAL);
        }
        check_capability(self)?;
        let [set, clear, propagation, _] = read_extensible::<[u64; 4]>(from, size, self)?;
        let kind = u32::try_from(propagation).ok().filter(|it| it & !PROPAGATIONS == 0 && it.count_ones() <= 1);
        let (kind, times) = (kind.ok_or(Errno::EINVAL)?, u64::from(MOUNT_ATTR__ATIME));
        let (set, clear) = match (from_attributes(set)?, from_attributes(clear & !times)?) {
            (new, old) if clear & times == times => (kept_flags(new), old | MS_NOATIME | MS_RELATIME),
            both if (set | clear) & times == 0 => both,
            _ => return Err(Errno::EINVAL),
        };
        let all = chosen(mount_at(find(directory, path, flags, self)?, self)?, flags & AT_RECURSIVE != 0, self);
        all.iter().try_for_each(|mount| mount.check_flags(mount.flags.get() & !clear | set))?;
        for mount in all {
            mount.flags.update(|old| old & !clear | set);
            (kind != 0).then(|| mount.set_propagation(kind, self));
        }
        Ok(())
    }

    fn fsopen(&mut self, type_name: UserString, flags: u32) -> Result<i32> {
        check_capability(self)?;
        check_flags(flags, FSOPEN_CLOEXEC)?;
        open_configuration(Settings::new(&type_name.read_path(self)?)?, None, flags, self)
    }

    fn fspick(&mut self, directory: i32, path: UserString, flags: u32) -> Result<i32> {
        check_capability(self)?;
        check_flags(flags, FSPICK_CLOEXEC | FSPICK_SYMLINK_NOFOLLOW | FSPICK_NO_AUTOMOUNT | FSPICK_EMPTY_PATH)?;
        let lookup = lookup_flags(flags & FSPICK_SYMLINK_NOFOLLOW == 0, flags & FSPICK_EMPTY_PATH != 0);
        let mount = mount_at(find(directory, path, lookup, self)?, self)?;
        open_configuration(Settings::of(&mount), Some(mount), flags, self)
    }

    fn fsconfig(&mut self, descriptor: i32, command: u32, key: UserString, value: UserString, more: i32) -> Result<()> {
        const SET_FLAG: u32 = 0;
        const SET_STRING: u32 = 1;
        const CREATE: u32 = 6;
        const RECONFIGURE: u32 = 7;
        const CREATE_EXCLUSIVELY: u32 = 8;
        match (command, key.is_null(), value.is_null(), more) {
            (SET_FLAG, false, true, 0) | (SET_STRING, false, false, 0) | (CREATE.., true, true, 0)
                if descriptor >= 0 => {}
            (..=CREATE_EXCLUSIVELY, ..) => return Err(Errno::EINVAL),
            _ => return Err(Errno::EOPNOTSUPP),
        }
        let open = self.descriptors().usable(descriptor, self)?;
        let file = open.downcast::<Configuration>().ok_or(Errno::EINVAL)?;
        let read = |text: UserString, task: &Task| {
            String::from_utf8(text.read(LONGEST_OPTION, task)?)
                .ok()
                .filter(|it| it.len() < LONGEST_OPTION)
                .ok_or(Errno::EINVAL)
        };
        match (command, file.mount.get()) {
            _ if file.awaits_fsmount.get() => Err(Errno::EBUSY),
            (SET_FLAG | SET_STRING, _) => {
                let (key, value) = (read(key, self)?, (command == SET_STRING).then(|| read(value, self)).transpose()?);
                file.settings.write(self).set(&key, value.as_deref(), self).ok_or(Errno::EINVAL)
            }
            (CREATE | CREATE_EXCLUSIVELY, None) => {
                check_capability(self)?;
                file.mount.replace(Some(file.settings.get().create(0, self)?));
                file.awaits_fsmount.set(true);
                Ok(())
            }
            (RECONFIGURE, Some(mount)) => {
                check_capability(self)?;
                file.settings.replace(Settings::of(&mount)).reconfigure(&mount, self)
            }
            (..=CREATE_EXCLUSIVELY, _) => Err(Errno::EBUSY),
            _ => Err(Errno::EOPNOTSUPP),
        }
    }

    fn fsmount(&mut self, descriptor: i32, flags: u32, attributes: u32) -> Result<i32> {
        check_capability(self)?;
        check_flags(flags, FSMOUNT_CLOEXEC)?;
        let (wanted, open) =
            (kept_flags(from_attributes(attributes.into())?), self.descriptors().usable(descriptor, self)?);
        let file = open.downcast::<Configuration>().ok_or(Errno::EINVAL)?;
        let made = file.mount.get().ok_or(Errno::EINVAL)?;
        if !file.awaits_fsmount.replace(false) {
            return Err(Errno::EBUSY);
        }
        file.settings.replace(Settings::of(&made));
        // A mount of its own, which the descriptor doesn't keep busy.
        let mount = made.root_entry().bind(true, self)?;
        mount.flags.update(|locked| locked | wanted);
        open_fresh(&mount, flags != 0, self)
    }
}

calls! {
    __NR_mount => Task::mount,
    __NR_umount2 => Task::umount2,
    __NR_pivot_root => Task::pivot_root,
    __NR_open_tree => Task::open_tree,
    __NR_move_mount => Task::move_mount,
    __NR_mount_setattr => Task::mount_setattr,
    __NR_fsopen => Task::fsopen,
    __NR_fspick => Task::fspick,
    __NR_fsconfig => Task::fsconfig,
    __NR_fsmount => Task::fsmount,
}
