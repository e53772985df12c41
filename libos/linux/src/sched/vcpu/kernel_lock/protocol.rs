//! The steps by which the kernel lock is taken and given up. They know nothing of the kernel, so that `model` can try
//! them in every order.
//!
//! The exclusive mode is one word, which holds the mark of its holder. For the shared mode, each reader has a seat: a
//! word of its own, so that readers share no cache line that any of them writes. A reader sits down and then looks for
//! a writer, and a writer takes the word and then looks at the seats, so at least one of them sees the other.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use solo5_abi::fork::LOCK_HOLDER;

/// Somebody may be asleep on the eventfd.
pub const WANTED: u32 = 1 << 31;
/// Somebody has slept twice in vain, so it next goes to one who has slept.
const OVERDUE: u32 = 1 << 30;
/// In a seat, beside its owner's mark: the owner is in it.
const OCCUPIED: u32 = 1 << 31;

/// The methods of [`AtomicU32`].
pub trait Word {
    fn load(&self, order: Ordering) -> u32;
    fn store(&self, value: u32, order: Ordering);
    fn fetch_and(&self, mask: u32, order: Ordering) -> u32;
    fn compare_exchange(&self, old: u32, new: u32, order: Ordering) -> Result<u32, u32>;
}

macro_rules! word {
    ($type:ty) => {
        impl Word for $type {
            #[inline]
            fn load(&self, order: Ordering) -> u32 {
                Self::load(self, order)
            }

            #[inline]
            fn store(&self, value: u32, order: Ordering) {
                Self::store(self, value, order);
            }

            #[inline]
            fn fetch_and(&self, mask: u32, order: Ordering) -> u32 {
                Self::fetch_and(self, mask, order)
            }

            #[inline]
            fn compare_exchange(&self, old: u32, new: u32, order: Ordering) -> Result<u32, u32> {
                Self::compare_exchange(self, old, new, order, Relaxed)
            }
        }
    };
}
word!(AtomicU32);
#[cfg(test)]
word!(loom::sync::atomic::AtomicU32);

/// One of those who use the lock. It supplies the first six methods.
pub trait Party {
    type Word: Word;

    /// Not 0, and within [`LOCK_HOLDER`].
    fn mark(&self) -> u32;
    fn word(&self) -> &Self::Word;
    /// How often to look before it sleeps.
    fn spins(&self) -> u32;
    /// Keeps a `SeqCst` exchange before the `SeqCst` loads that follow it.
    fn barrier(&self);
    /// Returns when the eventfd has been written to, and clears it. It may return sooner.
    fn sleep(&self);
    /// Lets a little time pass, in which a reader can run.
    fn nap(&self, earlier: u32);

    /// Then the caller goes on with [`Self::await_reader`].
    #[inline]
    fn try_take(&self) -> bool {
        self.word().compare_exchange(0, self.mark(), SeqCst).inspect(|_| self.barrier()).is_ok()
    }

    /// As [`Self::try_take`], however long it takes.
    fn take(&self) {
        let word = self.word();
        for sleeps in 0u32.. {
            // One who has slept may have cleared the eventfd for others too.
            let (in_the_way, mine) = if sleeps == 0 { (u32::MAX, 0) } else { (LOCK_HOLDER, WANTED) };
            let asking = if sleeps < 2 { WANTED } else { WANTED | OVERDUE };
            let (mut now, mut spins) = (word.load(Relaxed), self.spins());
            loop {
                let is_free = now & in_the_way == 0;
                if !is_free && spins > 0 {
                    core::hint::spin_loop();
                    (now, spins) = (word.load(Relaxed), spins - 1);
                    continue;
                }
                match word.compare_exchange(now, if is_free { self.mark() | mine } else { now | asking }, SeqCst) {
                    Ok(_) if is_free => return self.barrier(),
                    Ok(_) => break,
                    Err(changed) => now = changed,
                }
            }
            self.sleep();
        }
    }

    /// For one who has taken the word. A reader doesn't wake it: that would cost each an exchange as it leaves.
    fn await_reader(&self, seat: &Self::Word) {
        spin_then_nap(self.spins(), || !is_occupied(seat), |earlier| self.nap(earlier));
    }

    /// For the holder of the exclusive mode. It fails if the former owner is just finding out that there is a writer.
    fn claim(&self, seat: &Self::Word) -> bool {
        seat.compare_exchange(owner(seat), self.mark(), Relaxed).is_ok()
    }

    /// Takes the shared mode. It never waits, so readers can't starve a writer.
    #[inline]
    fn sit_down(&self, seat: &Self::Word) -> Result<(), Refusal> {
        seat.compare_exchange(self.mark(), self.mark() | OCCUPIED, SeqCst).or(Err(Refusal::SeatLost))?;
        self.barrier();
        if self.word().load(SeqCst) & LOCK_HOLDER == 0 {
            return Ok(());
        }
        self.stand_up(seat);
        Err(Refusal::Writer)
    }

    #[inline]
    fn stand_up(&self, seat: &Self::Word) {
        seat.store(self.mark(), Release);
    }

    /// Spins until there is no writer, and returns whether it came to that. Otherwise a reader that met a writer would
    /// become one, and so make a writer of the next reader, without end.
    fn outwait_writer(&self) -> bool {
        (0..self.spins()).any(|_| {
            core::hint::spin_loop();
            self.word().load(Acquire) & LOCK_HOLDER == 0
        })
    }
}

/// Waits for something that wakes nobody. `nap` is told how many naps came before.
pub fn spin_then_nap(spins: u32, is_over: impl Fn() -> bool, nap: impl Fn(u32)) {
    for looks in (0u32..).take_while(|_| !is_over()) {
        looks.checked_sub(spins).map_or_else(core::hint::spin_loop, &nap);
    }
}

pub enum Refusal {
    Writer,
    /// Another has claimed it.
    SeatLost,
}

/// Ends the exclusive mode, and returns whether the caller has to write to the eventfd.
#[inline]
pub fn give_up(word: &impl Word) -> bool {
    word.fetch_and(OVERDUE, Release) & WANTED != 0
}

#[inline]
pub fn is_occupied(seat: &impl Word) -> bool {
    seat.load(SeqCst) & OCCUPIED != 0
}

/// Its mark, or 0.
pub fn owner(seat: &impl Word) -> u32 {
    seat.load(Relaxed) & LOCK_HOLDER
}
