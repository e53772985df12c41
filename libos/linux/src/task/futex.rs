//! Futexes. Nobody can wake one between our reading its word and going to sleep on it, but the program in another
//! process may change the word at any time.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};

use super::Context;
use crate::memory::Access;
use crate::memory::user::UserPtr;
use crate::platform::arch;
use crate::sched::time::Deadline;
use crate::sched::{Lock, Parallel};
use crate::task::Thread;
use crate::{Errno, Result, sched, task};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Private {
        space: usize,
        address: u64,
    },
    /// See [`crate::mm::AddressSpace::shared_place`].
    Shared((usize, u64)),
}

/// A futex, and a turn in its queue.
type Place = (Key, u64);

struct Waiter {
    thread: Rc<Thread>,
    bits: u32,
    /// None once it has been woken.
    place: Cell<Option<Place>>,
}

/// One who waits for a priority-inheriting lock.
struct Locker {
    futex: Futex,
    owner: u32,
    owner_has_left: Cell<bool>,
}

#[derive(Default)]
pub struct Table {
    waiters: Lock<BTreeMap<Place, Rc<Waiter>>>,
    turns: Cell<u64>,
    lockers: Lock<Vec<Rc<Locker>>>,
}

#[derive(Clone, Copy)]
pub struct Futex {
    pub word: UserPtr<u32>,
    key: Key,
}

impl Futex {
    pub fn private(word: UserPtr<u32>, cx: &Context) -> Result<Self> {
        Self::private_to(&cx.process(), word)
    }

    #[inline]
    pub fn private_to(process: &task::Process, word: UserPtr<u32>) -> Result<Self> {
        let key = Key::Private { space: process.memory.identity(), address: word.0 };
        if word.0.is_multiple_of(4) { Ok(Self { word, key }) } else { Err(Errno::EINVAL) }
    }

    /// One that every mapping of its page has in common.
    pub fn shared(word: UserPtr<u32>, cx: &mut Context) -> Result<Self> {
        let private = Self::private(word, cx)?;
        Ok(cx.process().memory.shared_place(word.0, cx)?.map_or(private, |at| Self { word, key: Key::Shared(at) }))
    }

    fn enqueue(self, waiter: Rc<Waiter>, cx: &Context) {
        let table = &cx.tasks().futexes;
        let place = (self.key, table.turns.replace(table.turns.get() + 1));
        waiter.place.set(Some(place));
        table.waiters.write(cx).insert(place, waiter);
    }

    /// Takes the first `count` waiters that have one of `bits` out of the queue.
    fn dequeue(self, count: usize, bits: u32, cx: &Context) -> Vec<Rc<Waiter>> {
        let mut waiters = cx.tasks().futexes.waiters.write(cx);
        let queue = waiters.range((self.key, 0)..=(self.key, u64::MAX)).map(|(_, waiter)| waiter);
        let taken: Vec<_> = queue.filter(|waiter| waiter.bits & bits != 0).take(count).cloned().collect();
        for place in taken.iter().filter_map(|waiter| waiter.place.take()) {
            waiters.remove(&place);
        }
        taken
    }

    pub fn wait(
        self,
        expected: u32,
        bits: u32,
        cx: &mut Context,
        deadline: impl Fn(&Context) -> Deadline,
    ) -> Result<()> {
        if self.word.read(cx)? != expected {
            return Err(Errno::EAGAIN);
        }
        let waiter = Rc::new(Waiter { thread: cx.thread(), bits, place: Cell::new(None) });
        self.enqueue(waiter.clone(), cx);
        while let Some(place) = waiter.place.get() {
            let deadline = deadline(cx);
            if let Err(error) = sched::sleep(deadline, cx) {
                cx.tasks().futexes.waiters.write(cx).remove(&place);
                return Err(if deadline.is_some() { error.without_restart() } else { error });
            }
        }
        Ok(())
    }

    pub fn is_deserted(self, cx: &Parallel) -> bool {
        let waiters = cx.state::<Context>().own.futexes.waiters.peek(cx);
        waiters.range((self.key, 0)..=(self.key, u64::MAX)).next().is_none()
    }

    pub fn wake(self, count: usize, bits: u32, cx: &Context) -> usize {
        self.dequeue(count, bits, cx).iter().map(|waiter| sched::wake(&*waiter.thread, cx)).count()
    }

    pub fn requeue(self, count: usize, to: Self, cx: &Context) -> usize {
        self.dequeue(count, u32::MAX, cx).into_iter().map(|waiter| to.enqueue(waiter, cx)).count()
    }

    /// Changes the word in one step, and returns what it was.
    pub fn update(self, cx: &mut Context, change: impl Fn(u32, &Context) -> u32) -> Result<u32> {
        loop {
            let (expected, mut old) = (self.word.read(cx)?, 0);
            // SAFETY: reading it has shown that the word is the program's.
            if !unsafe { arch::swap_or_fault(self.word.0, expected, change(expected, cx), &mut old) } {
                cx.process().memory.resolve_fault(self.word.0, Access::Write, cx).or(Err(Errno::EFAULT))?;
            } else if old == expected {
                return Ok(old);
            }
        }
    }

    /// Takes a priority-inheriting lock if it is free, and else sets `marks` in its word and returns that.
    /// No thread has a real-time priority, so there is none to inherit. `departed` is an owner that has left its program.
    fn take_or_mark(self, marks: u32, departed: u32, cx: &mut Context) -> Result<Option<u32>> {
        let id = cx.thread().id.get().cast_unsigned();
        let taken = |word: u32, cx: &Context| match word & FUTEX_TID_MASK {
            0 => Some(word | id),
            owner if owner != departed && task::find_thread(owner.cast_signed(), cx).is_ok() => None,
            _ => Some(FUTEX_OWNER_DIED | FUTEX_WAITERS | id),
        };
        match self.update(cx, |word, cx| taken(word, cx).unwrap_or(word | marks))? {
            old if old & FUTEX_TID_MASK == id => Err(Errno::EDEADLK),
            old => Ok(taken(old, cx).is_none().then_some(old | marks)),
        }
    }

    pub fn try_lock(self, cx: &mut Context) -> Result<()> {
        self.take_or_mark(0, 0, cx)?.map_or(Ok(()), |_| Err(Errno::EAGAIN))
    }

    pub fn lock(self, cx: &mut Context, deadline: impl Fn(&Context) -> Deadline) -> Result<()> {
        let (lockers, mut departed) = (&cx.tasks().futexes.lockers, 0);
        while let Some(word) = self.take_or_mark(FUTEX_WAITERS, departed, cx)? {
            let locker =
                Rc::new(Locker { futex: self, owner: word & FUTEX_TID_MASK, owner_has_left: Cell::new(false) });
            lockers.write(cx).push(locker.clone());
            let outcome = self.wait(word, u32::MAX, cx, &deadline);
            lockers.write(cx).retain(|other| !Rc::ptr_eq(other, &locker));
            departed = if locker.owner_has_left.get() { locker.owner } else { 0 };
            match outcome {
                Ok(()) | Err(Errno::EAGAIN) => {}
                Err(Errno::EINTR | Errno::RESTART) => return Err(Errno::ALWAYS_RESTART),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn unlock(self, cx: &Context) -> Result<()> {
        if self.word.read(cx)? & FUTEX_TID_MASK != cx.thread().id.get().cast_unsigned() {
            return Err(Errno::EPERM);
        }
        self.word.write(0, cx)?;
        self.wake(usize::MAX, u32::MAX, cx);
        Ok(())
    }
}

/// Waits on each futex while it has its value, and returns the index of one that was woken.
pub fn wait_for_any(
    futexes: &[(Futex, u32)],
    cx: &mut Context,
    deadline: impl Fn(&Context) -> Deadline,
) -> Result<usize> {
    for (futex, expected) in futexes {
        (futex.word.read(cx)? == *expected).then_some(()).ok_or(Errno::EAGAIN)?;
    }
    let enqueue = |(futex, _): &(Futex, u32)| {
        let waiter = Rc::new(Waiter { thread: cx.thread(), bits: u32::MAX, place: Cell::new(None) });
        futex.enqueue(waiter.clone(), cx);
        waiter
    };
    let waiters: Vec<_> = futexes.iter().map(enqueue).collect();
    let outcome = loop {
        if let Some(index) = waiters.iter().rposition(|waiter| waiter.place.get().is_none()) {
            break Ok(index);
        } else if let Err(error) = sched::sleep(deadline(cx), cx) {
            break Err(error);
        }
    };
    for place in waiters.iter().filter_map(|waiter| waiter.place.get()) {
        cx.tasks().futexes.waiters.write(cx).remove(&place);
    }
    outcome
}

/// At a thread's end, its priority-inheriting locks go to those who wait for them, whether or not they are robust.
pub fn pass_on_locks(owner: i32, cx: &Context) {
    for locker in cx.tasks().futexes.lockers.read(cx).iter().filter(|locker| locker.owner == owner.cast_unsigned()) {
        locker.owner_has_left.set(true);
        locker.futex.wake(usize::MAX, u32::MAX, cx);
    }
}

/// Marks the locks that a thread holds at its end, and wakes their waiters. A broken list ends the walk.
pub fn release_robust_list(head: u64, owner: i32, cx: &mut Context) {
    let list = UserPtr::<[u64; 3]>::new(head);
    list.prepare(1, Access::Read, cx);
    let Ok(Some([mut entry, offset, pending])) = list.read_unless_null(cx) else { return };
    // An entry's lowest bit marks a priority-inheriting lock.
    let release = |entry: u64, cx: &mut Context| -> Result<()> {
        let futex = Futex::shared(UserPtr::new((entry & !1).wrapping_add(offset)), cx)?;
        let is_ours = |word: u32| word & FUTEX_TID_MASK == owner.cast_unsigned();
        futex.update(cx, |word, _| if is_ours(word) { word & FUTEX_WAITERS | FUTEX_OWNER_DIED } else { word })?;
        futex.wake(usize::MAX, u32::MAX, cx);
        Ok(())
    };
    for _ in 0..ROBUST_LIST_LIMIT {
        let next = UserPtr::<u64>::new(entry & !1);
        next.prepare(1, Access::Read, cx);
        let (Ok(next), true) = (next.read(cx), entry != head) else { break };
        _ = release(entry, cx);
        entry = next;
    }
    if pending != 0 {
        _ = release(pending, cx);
    }
}
