//! Keys of the types `user`, `logon` and `keyring`.

use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::CAP_SYS_ADMIN;

use super::Task;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::{Integer, to_usize};
use crate::sched::time::{self, SECOND};
use crate::task::keys::{self, Index, Key, Kind, LINK, READ, SEARCH, SET_ATTRIBUTES, VIEW, WRITE};
use crate::{Errno, Result};

const LONGEST_PAYLOAD: usize = 32767;

/// `limit` counts the NUL.
fn read_text(text: UserString, limit: usize, task: &Task) -> Result<Vec<u8>> {
    Some(text.read(limit, task)?).filter(|text| text.len() < limit).ok_or(Errno::EINVAL)
}

/// None for a type that we lack.
fn read_index(kind: UserString, description: UserString, task: &Task) -> Result<Option<Index>> {
    let name = read_text(kind, 32, task)?;
    if name.first().ok_or(Errno::EINVAL)? == &b'.' {
        return Err(Errno::EPERM);
    }
    let description = if description.is_null() { Vec::new() } else { read_text(description, 4096, task)? };
    Ok(Kind::NAMES.iter().find(|(_, it)| it.as_bytes() == name).map(|(kind, _)| (*kind, description)))
}

fn read_payload(kind: Kind, from: UserPtr, length: usize, task: &Task) -> Result<Vec<u8>> {
    let lengths = if kind == Kind::Keyring { 0..=0 } else { 1..=LONGEST_PAYLOAD };
    if lengths.contains(&length) { from.read_vec(length, task) } else { Err(Errno::EINVAL) }
}

/// A usable key to which the caller has these rights.
fn open(id: i32, rights: u32, may_make: bool, task: &Task) -> Result<Rc<Key>> {
    let (key, is_possessed) = keys::find(id, may_make, task)?;
    key.check_usable(task)?;
    if key.allows(rights, is_possessed, task) { Ok(key) } else { Err(Errno::EACCES) }
}

fn as_keyring(key: Rc<Key>) -> Result<Rc<Key>> {
    if key.index.0 == Kind::Keyring { Ok(key) } else { Err(Errno::ENOTDIR) }
}

/// The first usable one of those that a search has found, which is linked to `destination` unless that is 0.
fn take_found(found: &[Rc<Key>], is_possessed: bool, destination: i32, task: &Task) -> Result<i32> {
    let destination = (destination != 0).then(|| open(destination, WRITE, true, task)).transpose()?;
    let usable = found.iter().map(|key| key.check_usable(task).map(|()| key));
    let key = usable.reduce(|first, next| first.or(next)).unwrap_or(Err(Errno::ENOKEY))?;
    if let Some(keyring) = destination {
        key.allows(LINK, is_possessed, task).then_some(()).ok_or(Errno::EACCES)?;
        keyring.link(key, task)?;
    }
    Ok(key.serial)
}

/// Returns their length, and writes them only if they fit.
fn give(bytes: &[u8], to: u64, room: u64, task: &Task) -> Result<i32> {
    if to != 0 && bytes.len() <= to_usize(room) {
        UserPtr::new(to).write_slice(bytes, task)?;
    }
    Ok(bytes.len().saturate())
}

fn join_session(name: UserString, task: &Task) -> Result<i32> {
    let keyring = match (!name.is_null()).then(|| read_text(name, 4096, task)).transpose()? {
        None => Key::new_keyring(b"_ses", 0x3f03_0000, task)?,
        Some(name) if name.starts_with(b".") => return Err(Errno::EPERM),
        Some(name) if name.is_empty() => return Err(Errno::EINVAL),
        Some(name) => {
            let index = (Kind::Keyring, name);
            let is_meant =
                |it: &Rc<Key>| it.index == index && it.allows(SEARCH, false, task) && it.failure.get().is_none();
            keys::all(task)
                .into_iter()
                .find(is_meant)
                .map_or_else(|| Key::new_keyring(&index.1, 0x3f13_0000, task), Ok)?
        }
    };
    task.thread().keyrings.session.replace(Some(keyring.clone()));
    Ok(keyring.serial)
}

fn change_owner(id: i32, [user, group]: [u32; 2], task: &Task) -> Result<()> {
    let (key, caller) = (open(id, SET_ATTRIBUTES, true, task)?, task.credentials());
    let [user, group] = [(user, &key.user), (group, &key.group)]
        .map(|(new, old)| Some(new).filter(|&it| it != u32::MAX && it != old.get()));
    if !caller.can(CAP_SYS_ADMIN) && (user.is_some() || group.is_some_and(|group| !caller.is_in_group(group))) {
        return Err(Errno::EACCES);
    }
    user.map_or(Ok(()), |user| key.give_to(user, task))?;
    key.group.update(|old| group.unwrap_or(old));
    Ok(())
}

fn set_permissions(id: i32, permissions: u32, task: &Task) -> Result<()> {
    super::names::check_flags(permissions, 0x3f3f_3f3f)?;
    let (key, caller) = (open(id, SET_ATTRIBUTES, true, task)?, task.credentials());
    let may = caller.can(CAP_SYS_ADMIN) || key.user.get() == caller.user.files;
    may.then(|| key.permissions.set(permissions)).ok_or(Errno::EACCES)
}

fn describe(key: &Key) -> Vec<u8> {
    const NOBODY: u32 = 65534;
    let (kind, group) = (Kind::NAMES[key.index.0 as usize].1, Some(key.group.get()).filter(|&it| it != u32::MAX));
    let head = format!("{kind};{};{};{:08x};", key.user.get(), group.unwrap_or(NOBODY), key.permissions.get());
    [head.as_bytes(), &key.index.1, &[0]].concat()
}

fn read(id: i32, task: &Task) -> Result<Vec<u8>> {
    let (key, is_possessed) = keys::find(id, false, task).or(Err(Errno::ENOKEY))?;
    (is_possessed || key.allows(READ, false, task)).then_some(()).ok_or(Errno::EACCES)?;
    key.check_usable(task)?;
    match key.index.0 {
        Kind::Keyring => Ok(key.links.read(task).values().flat_map(|it| it.serial.to_le_bytes()).collect()),
        Kind::User => Ok(key.payload.get()),
        Kind::Logon => Err(Errno::EOPNOTSUPP),
    }
}

fn withdraw(key: &Key, why: Errno, task: &Task) -> Result<()> {
    key.failure.set(Some(why));
    key.links.take();
    key.set_payload(Vec::new(), task)
}

fn set_keyring_for_requests(choice: i32, task: &Task) -> Result<i32> {
    let setting = &task.thread().keyrings.for_requests;
    match choice {
        -1 => return Ok(setting.get().cast_signed()),
        1 | 2 => _ = keys::find(if choice == 1 { keys::OF_THREAD } else { keys::OF_PROCESS }, true, task)?,
        0 | 3..=5 | 7 => {}
        _ => return Err(Errno::EINVAL),
    }
    Ok(setting.replace(choice.cast_unsigned()).cast_signed())
}

/// Linux's `KEYCTL_*`.
mod operation {
    pub const GET_KEYRING_ID: u32 = 0;
    pub const JOIN_SESSION_KEYRING: u32 = 1;
    pub const UPDATE: u32 = 2;
    pub const REVOKE: u32 = 3;
    pub const CHOWN: u32 = 4;
    pub const SETPERM: u32 = 5;
    pub const DESCRIBE: u32 = 6;
    pub const CLEAR: u32 = 7;
    pub const LINK: u32 = 8;
    pub const UNLINK: u32 = 9;
    pub const SEARCH: u32 = 10;
    pub const READ: u32 = 11;
    pub const SET_REQKEY_KEYRING: u32 = 14;
    pub const SET_TIMEOUT: u32 = 15;
    pub const GET_SECURITY: u32 = 17;
    pub const INVALIDATE: u32 = 21;
}

impl Task {
    fn add_key(
        &mut self,
        kind: UserString,
        description: UserString,
        from: UserPtr,
        length: usize,
        keyring: i32,
    ) -> Result<i32> {
        let index = read_index(kind, description, self)?.ok_or(Errno::ENODEV)?;
        let is_well_named = match index.0 {
            Kind::Keyring if index.1.starts_with(b".") => return Err(Errno::EPERM),
            Kind::Logon => index.1.iter().position(|&byte| byte == b':').is_some_and(|at| at > 0),
            _ => !index.1.is_empty(),
        };
        let payload = read_payload(index.0, from, length, self)?;
        let (is_possessed, keyring) =
            (keys::find(keyring, true, self)?.1, as_keyring(open(keyring, WRITE, true, self)?)?);
        is_well_named.then_some(()).ok_or(Errno::EINVAL)?;
        let old = keyring.links.read(self).get(&index).cloned();
        if let Some(key) = old.filter(|it| index.0 != Kind::Keyring && it.failure.get().is_none()) {
            key.allows(WRITE, is_possessed, self).then_some(()).ok_or(Errno::EACCES)?;
            return key.set_payload(payload, self).inspect(|()| key.expiry.set(None)).map(|()| key.serial);
        }
        let permissions = if index.0 == Kind::Logon { 0x3d01_0000 } else { 0x3f01_0000 };
        let key = Key::new(index, payload, permissions, self)?;
        keyring.link(&key, self).map(|()| key.serial)
    }

    /// As where there is no `/sbin/request-key`, a key that isn't there is never made.
    fn request_key(
        &mut self,
        kind: UserString,
        description: UserString,
        callout: UserString,
        destination: i32,
    ) -> Result<i32> {
        let index = read_index(kind, description, self)?;
        if description.is_null() {
            return Err(Errno::EFAULT);
        } else if !callout.is_null() {
            read_text(callout, 4096, self)?;
        }
        let index = index.ok_or(Errno::ENOKEY)?;
        let found: Vec<_> = keys::callers_keyrings(self).flat_map(|it| it.search(&index, true, self)).collect();
        take_found(&found, true, destination, self)
    }

    fn keyctl(&mut self, operation: u32, first: u64, second: u64, third: u64, fourth: u64) -> Result<i32> {
        let (id, other): (i32, i32) = (first.low_bits(), second.low_bits());
        match operation {
            operation::GET_KEYRING_ID => return open(id, SEARCH, other != 0, self).map(|key| key.serial),
            operation::JOIN_SESSION_KEYRING => return join_session(UserString(first), self),
            operation::UPDATE => {
                let key = Some(open(id, WRITE, false, self)?).filter(|it| it.index.0 != Kind::Keyring);
                let key = key.ok_or(Errno::EOPNOTSUPP)?;
                key.set_payload(read_payload(key.index.0, UserPtr::new(second), to_usize(third), self)?, self)?;
                key.expiry.set(None);
            }
            operation::REVOKE => {
                let key = open(id, WRITE, false, self).or_else(|_| open(id, SET_ATTRIBUTES, false, self))?;
                withdraw(&key, Errno::EKEYREVOKED, self)?;
            }
            operation::INVALIDATE => {
                let key = open(id, SEARCH, false, self)?;
                keys::all(self).iter().for_each(|keyring| _ = keyring.unlink(&key, self));
                withdraw(&key, Errno::ENOKEY, self)?;
            }
            operation::CHOWN => change_owner(id, [second.low_bits(), third.low_bits()], self)?,
            operation::SETPERM => set_permissions(id, second.low_bits(), self)?,
            operation::DESCRIBE => return give(&describe(&*open(id, VIEW, false, self)?), second, third, self),
            operation::GET_SECURITY => {
                return open(id, VIEW, false, self).and_then(|_| give(&[0], second, third, self));
            }
            operation::READ => return give(&read(id, self)?, second, third, self),
            operation::CLEAR => drop(as_keyring(open(id, WRITE, true, self)?)?.links.take()),
            operation::LINK => open(other, WRITE, true, self)?.link(&open(id, LINK, true, self)?, self)?,
            operation::UNLINK => {
                let (keyring, (key, _)) = (open(other, WRITE, false, self)?, keys::find(id, false, self)?);
                as_keyring(keyring)?.unlink(&key, self).then_some(()).ok_or(Errno::ENOENT)?;
            }
            operation::SEARCH => {
                let index = read_index(UserString(second), UserString(third), self)?.ok_or(Errno::ENOKEY)?;
                let (is_possessed, keyring) =
                    (keys::find(id, false, self)?.1, as_keyring(open(id, SEARCH, false, self)?)?);
                return take_found(&keyring.search(&index, is_possessed, self), is_possessed, fourth.low_bits(), self);
            }
            operation::SET_REQKEY_KEYRING => return set_keyring_for_requests(id, self),
            operation::SET_TIMEOUT => {
                let seconds = Some(u64::from(other.cast_unsigned())).filter(|&seconds| seconds != 0);
                open(id, SET_ATTRIBUTES, true, self)?.expiry.set(seconds.and_then(|it| time::after(it * SECOND, self)));
            }
            _ => return Err(Errno::EOPNOTSUPP),
        }
        Ok(0)
    }
}

calls! {
    __NR_add_key => Task::add_key,
    __NR_request_key => Task::request_key,
    __NR_keyctl => Task::keyctl,
}
