//! What System V's three kinds of object have in common: keys, ids and permissions.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Deref;

use linux_raw_sys::general::{CAP_IPC_OWNER, CAP_SYS_ADMIN};

use super::Context;
use crate::fs::file::Timestamp;
use crate::fs::permission::READ;
use crate::platform::convert::Integer;
use crate::platform::{Plain, plain};
use crate::sched::Lock;
use crate::{Errno, Result, memory};

const IPC_PRIVATE: i32 = 0;
const IPC_CREAT: u32 = 0o1000;
const IPC_EXCL: u32 = 0o2000;
pub const IPC_NOWAIT: u32 = 0o4000;
pub const IPC_RMID: i32 = 0;
pub const IPC_SET: i32 = 1;
pub const IPC_STAT: i32 = 2;
pub const IPC_INFO: i32 = 3;

/// An id's low bits are its object's index. The others tell it from earlier objects with that index.
const INDICES: i32 = 1 << 15;

pub fn now(cx: &Context) -> i64 {
    Timestamp::now(cx).seconds
}

/// Linux's `struct ipc64_perm`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Permissions {
    pub key: i32,
    /// Each a user and a group.
    owner: [u32; 2],
    creator: [u32; 2],
    pub mode: u32,
    sequence: u64,
    unused: [u64; 2],
}
plain!(Permissions);

impl Permissions {
    /// As `/proc/sysvipc` has the owner and the creator.
    pub fn columns(&self) -> String {
        self.owner.iter().chain(&self.creator).map(|id| format!(" {id:5}")).collect()
    }
}

pub struct Object<T> {
    pub id: i32,
    pub permissions: Cell<Permissions>,
    pub changed_at: Cell<i64>,
    body: T,
}

impl<T> Deref for Object<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.body
    }
}

impl<T> Object<T> {
    pub fn check(&self, rights: u32, cx: &Context) -> Result<()> {
        let (caller, Permissions { owner, creator, mode, .. }) = (cx.credentials(), self.permissions.get());
        let granted = match [owner, creator] {
            _ if caller.can(CAP_IPC_OWNER) => rights,
            both if both.iter().any(|[user, _]| *user == caller.user.effective) => mode >> 6,
            both if both.iter().any(|[_, group]| caller.is_in_group(*group)) => mode >> 3,
            _ => mode,
        };
        if rights & !granted == 0 { Ok(()) } else { Err(Errno::EACCES) }
    }

    /// Whether the caller owns it, or made it.
    pub fn is_callers(&self, cx: &Context) -> bool {
        let Permissions { owner, creator, .. } = self.permissions.get();
        [owner[0], creator[0]].contains(&cx.credentials().user.effective)
    }

    /// One of the mode's bits above the permissions.
    pub fn set_flag(&self, flag: u32, is_set: bool) {
        self.permissions.update(|old| Permissions { mode: old.mode & !flag | if is_set { flag } else { 0 }, ..old });
    }

    /// `IPC_SET`
    pub fn set_permissions(&self, Permissions { owner, mode, .. }: Permissions, cx: &Context) -> Result<()> {
        if owner.contains(&u32::MAX) {
            return Err(Errno::EINVAL);
        }
        self.permissions.update(|old| Permissions { owner, mode: old.mode & !0o777 | mode & 0o777, ..old });
        self.changed_at.set(now(cx));
        Ok(())
    }
}

pub struct Table<T> {
    by_index: Lock<BTreeMap<i32, Rc<Object<T>>>>,
    by_key: Lock<BTreeMap<i32, Rc<Object<T>>>>,
    next_id: Cell<i32>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { by_index: Lock::default(), by_key: Lock::default(), next_id: Cell::new(0) }
    }
}

impl<T> Table<T> {
    /// `shmget` and its kin. An object that has the key must be one that `fits`. There can be `most` objects.
    pub fn open(
        &self,
        key: i32,
        flags: u32,
        most: i32,
        cx: &mut Context,
        fits: impl FnOnce(&T) -> bool,
        make: impl FnOnce(&mut Context) -> Result<T>,
    ) -> Result<i32> {
        let found = self.by_key.read(cx).get(&key).cloned();
        match found {
            Some(_) if flags & (IPC_CREAT | IPC_EXCL) == IPC_CREAT | IPC_EXCL => Err(Errno::EEXIST),
            Some(object) if !fits(&object) => Err(Errno::EINVAL),
            Some(object) => object.check((flags >> 6 | flags >> 3 | flags) & 7, cx).map(|()| object.id),
            None if key != IPC_PRIVATE && flags & IPC_CREAT == 0 => Err(Errno::ENOENT),
            None if self.by_index.read(cx).len() >= most.min(INDICES).saturate::<usize>() => Err(Errno::ENOSPC),
            None => memory::ensure_room_for_records(0, cx)
                .and_then(|()| make(cx))
                .map(|it| self.add(key, flags & 0o777, it, cx)),
        }
    }

    fn add(&self, key: i32, mode: u32, body: T, cx: &Context) -> i32 {
        let mut by_index = self.by_index.write(cx);
        let id = loop {
            let id = self.next_id.replace(self.next_id.get().checked_add(1).unwrap_or(0));
            if !by_index.contains_key(&(id % INDICES)) {
                break id;
            }
        };
        let caller = cx.credentials();
        let (owner, sequence) = ([caller.user.effective, caller.group.effective], (id / INDICES).saturate::<u64>());
        let permissions = Permissions { key, owner, creator: owner, mode, sequence, ..Permissions::zeroed() };
        let object = Rc::new(Object { id, permissions: Cell::new(permissions), changed_at: Cell::new(now(cx)), body });
        if key != IPC_PRIVATE {
            self.by_key.write(cx).insert(key, object.clone());
        }
        by_index.insert(id % INDICES, object);
        id
    }

    /// For the `*_STAT_ANY` commands. As on Linux, an id will do for an index.
    pub fn at(&self, index: i32, cx: &Context) -> Result<Rc<Object<T>>> {
        self.by_index.read(cx).get(&(index % INDICES)).filter(|_| index >= 0).cloned().ok_or(Errno::EINVAL)
    }

    /// For the `*_STAT` commands.
    pub fn readable_at(&self, index: i32, cx: &Context) -> Result<Rc<Object<T>>> {
        self.at(index, cx).and_then(|object| object.check(READ, cx).map(|()| object))
    }

    /// The object, if the caller has these rights to it.
    pub fn get(&self, id: i32, rights: u32, cx: &Context) -> Result<Rc<Object<T>>> {
        let object = self.at(id, cx).ok().filter(|object| object.id == id).ok_or(Errno::EINVAL)?;
        object.check(rights, cx).map(|()| object)
    }

    /// The object, if the caller may change or remove it.
    pub fn owned(&self, id: i32, cx: &Context) -> Result<Rc<Object<T>>> {
        let object = self.get(id, 0, cx)?;
        if object.is_callers(cx) || cx.credentials().can(CAP_SYS_ADMIN) { Ok(object) } else { Err(Errno::EPERM) }
    }

    pub fn all(&self, cx: &Context) -> Vec<Rc<Object<T>>> {
        self.by_index.read(cx).values().cloned().collect()
    }

    /// What the `*_INFO` commands return.
    pub fn highest_index(&self, cx: &Context) -> i32 {
        self.by_index.read(cx).last_key_value().map_or(0, |(index, _)| *index)
    }

    /// Frees its key for another object.
    pub fn make_private(&self, object: &Object<T>, cx: &Context) {
        let old = object.permissions.replace(Permissions { key: IPC_PRIVATE, ..object.permissions.get() });
        self.by_key.write(cx).remove(&old.key);
    }

    pub fn remove(&self, object: &Object<T>, cx: &Context) {
        self.make_private(object, cx);
        self.by_index.write(cx).remove(&(object.id % INDICES));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_pass_over_an_index_in_use_and_a_stale_one_finds_nothing() {
        let cx = crate::testing::start();
        let table = Table::default();
        let make = |cx: &mut Context| table.open(IPC_PRIVATE, 0o600, 2, cx, |()| true, |_| Ok(()));
        let (kept, stale) = (make(cx).unwrap(), make(cx).unwrap());
        assert_eq!(make(cx), Err(Errno::ENOSPC));
        table.remove(&table.owned(stale, cx).unwrap(), cx);
        table.next_id.set(INDICES);
        assert_eq!(make(cx), Ok(INDICES + stale));
        assert!(table.get(kept, READ, cx).is_ok());
        assert_eq!(table.get(stale, READ, cx).err(), Some(Errno::EINVAL));
    }
}
