//! Keys and keyrings, as keyrings(7) has them. A key lasts while a keyring or a thread holds it.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use super::Context;
use crate::sched::time::{self, Deadline};
use crate::sched::{KernelRef, Lock};
use crate::{Errno, Result, memory};

pub const VIEW: u32 = 1;
pub const READ: u32 = 2;
pub const WRITE: u32 = 4;
pub const SEARCH: u32 = 8;
pub const LINK: u32 = 16;
pub const SET_ATTRIBUTES: u32 = 32;

/// The ids that stand for the caller's own keyrings.
pub const OF_THREAD: i32 = -1;
pub const OF_PROCESS: i32 = -2;
pub const OF_SESSION: i32 = -3;
const OF_USER: i32 = -4;
const OF_USERS_SESSION: i32 = -5;

/// How many keys a user may own, and how many bytes they may hold.
pub const QUOTA: [usize; 2] = [200, 20_000];
pub const ROOTS_QUOTA: [usize; 2] = [1_000_000, 25_000_000];
/// A search goes this many keyrings down.
const DEEPEST: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Keyring,
    User,
    /// Its payload can't be read.
    Logon,
}

impl Kind {
    pub const NAMES: [(Self, &str); 3] = [(Self::Keyring, "keyring"), (Self::User, "user"), (Self::Logon, "logon")];
}

/// A keyring has one key of each.
pub type Index = (Kind, Vec<u8>);

#[derive(Default)]
pub struct State {
    all: Lock<BTreeMap<i32, Weak<Key>>>,
    /// By user: what counts against the quota.
    owned: Lock<BTreeMap<u32, [usize; 2]>>,
    /// By user and special id.
    of_users: Lock<BTreeMap<(u32, i32), Rc<Key>>>,
}

/// A thread's part.
#[derive(Default)]
pub struct Keyrings {
    pub own: Lock<Option<Rc<Key>>>,
    pub session: Lock<Option<Rc<Key>>>,
    /// One of `KEY_REQKEY_DEFL_*`.
    pub for_requests: Cell<u32>,
}

pub struct Key {
    pub serial: i32,
    pub index: Index,
    pub user: Cell<u32>,
    pub group: Cell<u32>,
    /// A byte each for whoever possesses it, its user, its group and others.
    pub permissions: Cell<u32>,
    pub expiry: Cell<Deadline>,
    /// Why it can't be used any more.
    pub failure: Cell<Option<Errno>>,
    pub payload: Lock<Vec<u8>>,
    pub links: Lock<BTreeMap<Index, Rc<Key>>>,
    kernel: KernelRef,
}

/// Changes what a user has from `old` by `new`, unless that is more and too much.
fn charge(user: u32, old: [usize; 2], new: [usize; 2], cx: &Context) -> Result<()> {
    let mut owned = cx.tasks().keys.owned.write(cx);
    let (before, quota) = (owned.get(&user).copied().unwrap_or_default(), if user == 0 { ROOTS_QUOTA } else { QUOTA });
    let after = [0, 1].map(|it| before[it] - old[it] + new[it]);
    if [0, 1].iter().any(|&it| after[it] > quota[it].max(before[it])) {
        return Err(Errno::EDQUOT);
    }
    _ = if after == [0, 0] { owned.remove(&user) } else { owned.insert(user, after) };
    Ok(())
}

impl Key {
    pub fn new(index: Index, payload: Vec<u8>, permissions: u32, cx: &Context) -> Result<Rc<Self>> {
        let (caller, all) = (cx.credentials(), &cx.tasks().keys.all);
        memory::ensure_room_for_records(0, cx)?;
        charge(caller.user.files, [0, 0], [1, index.1.len() + 1 + payload.len()], cx)?;
        let serial = loop {
            let mut bytes = [0; 4];
            cx.platform().entropy(&mut bytes);
            let serial = i32::from_le_bytes(bytes) & i32::MAX;
            if serial > 2 && !all.read(cx).contains_key(&serial) {
                break serial;
            }
        };
        let [user, group, permissions] = [caller.user.files, caller.group.files, permissions].map(Cell::new);
        let ((expiry, failure, links), payload, kernel) = (Default::default(), Lock::new(payload), cx.kernel_ref());
        let key = Rc::new(Self { serial, index, user, group, permissions, expiry, failure, payload, links, kernel });
        all.write(cx).insert(serial, Rc::downgrade(&key));
        Ok(key)
    }

    pub fn new_keyring(name: &[u8], permissions: u32, cx: &Context) -> Result<Rc<Self>> {
        Self::new((Kind::Keyring, name.into()), Vec::new(), permissions, cx)
    }

    fn cost(&self, cx: &Context) -> [usize; 2] {
        [1, self.index.1.len() + 1 + self.payload.read(cx).len()]
    }

    pub fn set_payload(&self, payload: Vec<u8>, cx: &Context) -> Result<()> {
        charge(self.user.get(), [0, self.payload.read(cx).len()], [0, payload.len()], cx)?;
        self.payload.replace(payload);
        Ok(())
    }

    pub fn give_to(&self, user: u32, cx: &Context) -> Result<()> {
        charge(user, [0, 0], self.cost(cx), cx)?;
        charge(self.user.replace(user), self.cost(cx), [0, 0], cx)
    }

    pub fn check_usable(&self, cx: &Context) -> Result<()> {
        let has_expired = self.expiry.get().is_some_and(|expiry| expiry <= time::monotonic(cx));
        self.failure.get().or(has_expired.then_some(Errno::EKEYEXPIRED)).map_or(Ok(()), Err)
    }

    pub fn allows(&self, rights: u32, is_possessed: bool, cx: &Context) -> bool {
        let (caller, all) = (cx.credentials(), self.permissions.get());
        let granted = match () {
            () if self.user.get() == caller.user.files => all >> 16,
            () if all & 0xff00 != 0 && caller.is_in_group(self.group.get()) => all >> 8,
            () => all,
        };
        rights & !(granted | if is_possessed { all >> 24 } else { 0 }) == 0
    }

    /// The keyrings at each depth from this one down, each once, as far as they are `open`.
    fn levels(self: &Rc<Self>, open: impl Fn(&Self) -> bool) -> impl Iterator<Item = Vec<Rc<Self>>> {
        let mut seen = BTreeSet::new();
        let first = Some(alloc::vec![self.clone()]).filter(|_| open(self));
        core::iter::successors(first, move |level| {
            let inner = |links: &BTreeMap<Index, Rc<Self>>| {
                links.values().take_while(|it| it.index.0 == Kind::Keyring).cloned().collect::<Vec<_>>()
            };
            let next = level.iter().flat_map(|keyring| keyring.links.inspect(inner));
            Some(next.filter(|it| open(it) && seen.insert(it.serial)).collect::<Vec<_>>()).filter(|it| !it.is_empty())
        })
    }

    /// The keys of that index that the caller finds from this keyring, the nearest first.
    pub fn search(self: &Rc<Self>, index: &Index, is_possessed: bool, cx: &Context) -> Vec<Rc<Self>> {
        let may_search = |key: &Self| key.allows(SEARCH, is_possessed, cx);
        let keyrings = self.levels(|it| may_search(it) && it.check_usable(cx).is_ok()).take(DEEPEST + 1).flatten();
        keyrings.filter_map(|it| it.links.read(cx).get(index).cloned()).filter(|key| may_search(key)).collect()
    }

    /// Puts `key` in this keyring, in place of any with its index.
    pub fn link(&self, key: &Rc<Self>, cx: &Context) -> Result<()> {
        if self.index.0 != Kind::Keyring {
            return Err(Errno::ENOTDIR);
        }
        for (depth, level) in key.levels(|_| true).enumerate() {
            if level.iter().any(|it| it.serial == self.serial) {
                return Err(Errno::EDEADLK);
            } else if depth > DEEPEST {
                return Err(Errno::ELOOP);
            }
        }
        memory::ensure_room_for_records(0, cx)?;
        let replaced = self.links.write(cx).insert(key.index.clone(), key.clone());
        drop(replaced);
        Ok(())
    }

    /// Returns whether it was there.
    pub fn unlink(&self, key: &Self, cx: &Context) -> bool {
        let is_there = self.links.read(cx).get(&key.index).is_some_and(|it| it.serial == key.serial);
        is_there && self.links.write(cx).remove(&key.index).is_some()
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.kernel.enter(&*self, |key, cx: &Context| {
            cx.tasks().keys.all.write(cx).remove(&key.serial);
            _ = charge(key.user.get(), key.cost(cx), [0, 0], cx);
        });
        // A chain of keyrings may be longer than our stack is deep.
        let mut orphans: Vec<_> = self.links.take().into_values().collect();
        while let Some(key) = orphans.pop() {
            if Rc::strong_count(&key) == 1 {
                orphans.extend(key.links.take().into_values());
            }
        }
    }
}

pub fn all(cx: &Context) -> Vec<Rc<Key>> {
    cx.tasks().keys.all.read(cx).values().filter_map(Weak::upgrade).collect()
}

fn of_user(id: i32, cx: &Context) -> Result<Rc<Key>> {
    let (user, table) = (cx.credentials().user.real, &cx.tasks().keys.of_users);
    if let Some(keyring) = table.read(cx).get(&(user, id)) {
        return Ok(keyring.clone());
    }
    let name = if id == OF_USER { format!("_uid.{user}") } else { format!("_uid_ses.{user}") };
    let keyring = Key::new_keyring(name.as_bytes(), 0x1f3f_0000, cx)?;
    keyring.group.set(u32::MAX);
    if keyring.user.get() != user {
        keyring.give_to(user, cx)?;
    }
    if id == OF_USERS_SESSION {
        keyring.link(&of_user(OF_USER, cx)?, cx)?;
    }
    table.write(cx).insert((user, id), keyring.clone());
    Ok(keyring)
}

/// What a special id stands for. The caller's own keyring is made if it `may_make` it.
fn special(id: i32, may_make: bool, cx: &Context) -> Result<Rc<Key>> {
    let thread = cx.thread();
    let (place, name, permissions) = match id {
        OF_THREAD => (&thread.keyrings.own, "_tid", 0x3f01_0000),
        OF_PROCESS => (&thread.process.keyring, "_pid", 0x3f01_0000),
        OF_SESSION => (&thread.keyrings.session, "_ses", 0x3f03_0000),
        OF_USER | OF_USERS_SESSION => return of_user(id, cx),
        // These are for a program that makes a key on request, and none does.
        -8 | -7 => return Err(Errno::ENOKEY),
        _ => return Err(Errno::EINVAL),
    };
    let keyring = match place.get() {
        Some(keyring) => keyring,
        None if may_make => Key::new_keyring(name.as_bytes(), permissions, cx)?,
        None if id == OF_SESSION => of_user(OF_USERS_SESSION, cx)?,
        None => return Err(Errno::ENOKEY),
    };
    place.replace(Some(keyring.clone()));
    Ok(keyring)
}

/// Those that the caller possesses, with all that it finds in them.
pub fn callers_keyrings(cx: &Context) -> impl Iterator<Item = Rc<Key>> + use<> {
    let (thread, of_users) = (cx.thread(), cx.tasks().keys.of_users.read(cx));
    let usual = of_users.get(&(cx.credentials().user.real, OF_USERS_SESSION)).cloned();
    [thread.keyrings.own.get(), thread.process.keyring.get(), thread.keyrings.session.get().or(usual)]
        .into_iter()
        .flatten()
}

/// The key, and whether the caller possesses it.
pub fn find(id: i32, may_make: bool, cx: &Context) -> Result<(Rc<Key>, bool)> {
    if id <= 0 {
        return special(id, may_make, cx).map(|keyring| (keyring, true));
    }
    let key = cx.tasks().keys.all.read(cx).get(&id).and_then(Weak::upgrade).ok_or(Errno::ENOKEY)?;
    let holds = |keyring: Rc<Key>| {
        keyring.serial == id || keyring.search(&key.index, true, cx).iter().any(|it| it.serial == id)
    };
    let is_possessed = callers_keyrings(cx).any(holds);
    Ok((key, is_possessed))
}
