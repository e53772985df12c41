//! Signals: sending them, and who takes them. They are all our own: the host's only tell us what to send.

mod delivery;
mod frame;

mod info;
pub mod sigio;
pub mod signalfd;
pub mod timers;

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{
    POLLIN, RLIMIT_SIGPENDING, SA_NOCLDSTOP, SA_NOCLDWAIT, SI_TIMER, SI_USER, SIGCHLD, SIGCONT, SIGKILL, SIGRTMIN,
    SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH,
};

use super::Context;
use crate::memory::user::UserPtr;
use crate::platform::plain;
use crate::sched::Lock;
use crate::sched::wait::WaitQueue;
use crate::task::shareable::Shareable;
use crate::task::{Charge, Ending, Process, Thread, ThreadState};
use crate::{Errno, Result, sched, task};

pub use delivery::{Interrupted, deliver};
pub use frame::{AlternateStack, PROGRAM_FLAGS, return_from_handler};

pub use info::{Info, name};

/// Bit `n - 1` stands for signal `n`.
pub type SignalSet = u64;

pub const LAST: u32 = 64;
const UNBLOCKABLE: SignalSet = bit(SIGKILL) | bit(SIGSTOP);
const IGNORED_BY_DEFAULT: SignalSet = bit(SIGCHLD) | bit(SIGURG) | bit(SIGWINCH) | bit(SIGCONT);
const STOPPING: [u32; 4] = [SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU];
const DEFAULT: u64 = 0;
const IGNORE: u64 = 1;

pub const fn bit(signal: u32) -> SignalSet {
    1 << (signal - 1)
}

/// Linux's `struct sigaction`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Action {
    handler: u64,
    flags: u64,
    restorer: u64,
    mask: SignalSet,
}
plain!(Action);

/// These are about the action for `SIGCHLD`.
impl Action {
    pub fn wants_report(&self, of_an_end: bool) -> bool {
        self.handler != IGNORE && (of_an_end || self.flags & u64::from(SA_NOCLDSTOP) == 0)
    }

    pub fn wants_no_zombies(&self) -> bool {
        self.handler == IGNORE || self.flags & u64::from(SA_NOCLDWAIT) != 0
    }
}

impl Action {
    pub fn ignores(self) -> bool {
        self.handler == IGNORE
    }
}

#[derive(Default)]
struct Pending {
    set: Cell<SignalSet>,
    queue: Lock<Vec<(Info, Option<Charge>)>>,
}

impl Pending {
    /// Real-time signals count against `RLIMIT_SIGPENDING`. Beyond it, those that can't fail are merged as others are.
    fn add(&self, info: Info, receiver: &Process, cx: &Context) -> Result<()> {
        let (signal, is_real_time) = (info.signal, info.signal >= SIGRTMIN);
        let charge = is_real_time.then(|| Charge::new(receiver, RLIMIT_SIGPENDING, 1, cx)).flatten();
        if is_real_time && charge.is_none() && info.code < 0 && info.code != SI_TIMER {
            return Err(Errno::EAGAIN);
        } else if charge.is_some() || self.set.get() & bit(signal) == 0 {
            self.queue.write(cx).push((info, charge));
        }
        self.set.set(self.set.get() | bit(signal));
        Ok(())
    }

    /// The oldest of the lowest signal.
    fn take(&self, among: SignalSet, cx: &Context) -> Option<Info> {
        let signal = core::num::NonZero::new(self.set.get() & among)?.trailing_zeros() + 1;
        let mut queue = self.queue.write(cx);
        let index = queue.iter().position(|(info, _)| info.signal == signal)?;
        let (info, _) = queue.remove(index);
        if !queue[index..].iter().any(|(info, _)| info.signal == signal) {
            self.set.set(self.set.get() & !bit(signal));
        }
        Some(info)
    }

    fn clear(&self) {
        self.queue.take();
        self.set.set(0);
    }

    fn discard(&self, signal: u32, cx: &Context) {
        self.queue.write(cx).retain(|(info, _)| info.signal != signal);
        self.set.set(self.set.get() & !bit(signal));
    }
}

#[derive(Default)]
pub struct ProcessSignals {
    pub actions: Shareable<Lock<BTreeMap<u32, Action>>>,
    pending: Pending,
    /// Woken when a signal is sent to the process or to one of its threads.
    pub arrivals: WaitQueue,
    pub timers: timers::Timers,
}

#[derive(Default)]
pub struct ThreadSignals {
    blocked: Cell<SignalSet>,
    pending: Pending,
    /// The mask to go back to when the call returns.
    saved_mask: Cell<Option<SignalSet>>,
    /// Of the threads that could take one of the process's signals, this one is to.
    chosen: Cell<bool>,
    ending: Cell<bool>,
    /// The fault that the last instruction raised.
    fault: Cell<Option<Info>>,
    pub alternate_stack: Cell<AlternateStack>,
    /// Any of the above may call for something to be done before the program goes on.
    attention: Cell<bool>,
}

impl ThreadSignals {
    pub fn blocked(&self) -> SignalSet {
        self.blocked.get()
    }

    pub fn pending(&self) -> SignalSet {
        self.pending.set.get()
    }

    #[inline]
    pub fn need_attention(&self) -> bool {
        self.attention.get()
    }

    pub fn ask_for_attention(&self) {
        self.attention.set(true);
    }

    pub fn has_fault(&self) -> bool {
        self.fault.get().is_some()
    }

    pub fn is_ending(&self) -> bool {
        self.ending.get()
    }

    pub fn inherit(&self, parent: &Self) {
        self.blocked.set(parent.blocked.get());
        self.ending.set(parent.ending.get());
        self.attention.set(true);
    }
}

impl ProcessSignals {
    pub fn action(&self, signal: u32, cx: &Context) -> Action {
        self.actions.current().read(cx).get(&signal).copied().unwrap_or_default()
    }

    /// The signals that it has set to be ignored, and those that it has handlers for.
    pub fn ignored_and_caught(&self, cx: &Context) -> [SignalSet; 2] {
        let actions = self.actions.current();
        let actions = actions.read(cx);
        let those = |is: fn(u64) -> bool| actions.iter().filter(|(_, it)| is(it.handler)).map(|(&it, _)| bit(it)).sum();
        [those(|handler| handler == IGNORE), those(|handler| handler > IGNORE)]
    }

    pub fn pending(&self) -> SignalSet {
        self.pending.set.get()
    }

    pub fn for_child(&self, shares_handlers: bool) -> Self {
        Self { actions: self.actions.for_child(shares_handlers), ..Self::default() }
    }

    pub fn forget_handlers(&self, cx: &Context) {
        self.actions.current().write(cx).retain(|_, action| action.handler == IGNORE);
    }

    fn ignores(&self, signal: u32, cx: &Context) -> bool {
        let handler = self.action(signal, cx).handler;
        handler == IGNORE || (handler == DEFAULT && IGNORED_BY_DEFAULT & bit(signal) != 0)
    }
}

pub fn set_action(signal: u32, action: Action, cx: &Context) -> Result<()> {
    /// A program learns which flags are known by reading them back.
    const KNOWN_FLAGS: u64 = 0xdc00_0807;
    if bit(signal) & UNBLOCKABLE != 0 {
        return Err(Errno::EINVAL);
    }
    let process = cx.process();
    let action = Action { mask: action.mask & !UNBLOCKABLE, flags: action.flags & KNOWN_FLAGS, ..action };
    process.signals.actions.current().write(cx).insert(signal, action);
    if process.signals.ignores(signal, cx) {
        discard(&process, signal, cx);
    }
    Ok(())
}

fn discard(process: &Process, signal: u32, cx: &Context) {
    process.signals.pending.discard(signal, cx);
    process.threads.read(cx).iter().for_each(|thread| thread.signals.pending.discard(signal, cx));
}

/// For a process that has ended: its timers and signals give their places back.
pub fn forget_all(last: &Thread) {
    last.process.signals.timers.clear();
    last.process.signals.pending.clear();
    last.signals.pending.clear();
}

/// Handlers don't outlive their program.
pub fn reset_for_exec(thread: &Thread, cx: &Context) {
    let signals = &thread.process.signals;
    signals.forget_handlers(cx);
    signals.timers.delete_all(cx);
    thread.signals.alternate_stack.take();
}

/// The signals that the thread would take on its way back to the program.
fn deliverable(thread: &ThreadState) -> SignalSet {
    let shared = if thread.signals.chosen.get() { thread.process.signals.pending.set.get() } else { 0 };
    (thread.signals.pending.set.get() | shared) & !thread.signals.blocked.get()
}

/// Whether a signal waits that would interrupt a call.
pub fn is_pending(cx: &Context) -> bool {
    interrupts(&cx.thread())
}

pub(super) fn interrupts(thread: &ThreadState) -> bool {
    thread.signals.need_attention() && (deliverable(thread) != 0 || thread.signals.is_ending() || thread.is_summoned())
}

/// All that wait for the current thread, blocked or not.
pub fn pending(cx: &Context) -> SignalSet {
    let thread = cx.thread();
    thread.signals.pending.set.get() | thread.process.signals.pending.set.get()
}

/// Those that wait for the thread, or for its whole process.
pub fn queued(thread: &Thread, is_shared: bool, cx: &Context) -> Vec<Info> {
    let pending = if is_shared { &thread.process.signals.pending } else { &thread.signals.pending };
    pending.queue.read(cx).iter().map(|(info, _)| *info).collect()
}

/// Takes a signal without running its handler.
pub fn take(among: SignalSet, cx: &Context) -> Option<Info> {
    let thread = cx.thread();
    let among = among & !UNBLOCKABLE;
    let info = thread.signals.pending.take(among, cx).or_else(|| thread.process.signals.pending.take(among, cx))?;
    Some(thread.process.signals.timers.note_taken(info, cx))
}

fn alert(thread: &Thread, cx: &Context) {
    thread.signals.attention.set(true);
    sched::wake(thread, cx);
}

/// For a thread that is to take these signals. It does so only at its next turn, call or tick. If that would kill the
/// process, the other threads must not get so far as to end it in another way.
fn hand_to(thread: &Thread, signals: SignalSet, cx: &Context) {
    alert(thread, cx);
    let is_next = cx.vcpu().running().is_some_and(|it| core::ptr::addr_eq(&*it, thread)) && !thread.sched.is_asleep();
    let may_be_overtaken = !is_next && (thread.sched.runs_elsewhere(cx) || thread.process.threads.read(cx).len() > 1);
    if may_be_overtaken && !thread.is_traced() && !thread.process.is_stopped() {
        let [ignored, caught] = thread.process.signals.ignored_and_caught(cx);
        let harmless = ignored | caught | IGNORED_BY_DEFAULT | STOPPING.into_iter().map(bit).sum::<SignalSet>();
        if let fatal @ 1.. = signals & !harmless {
            task::end_process(&thread.process, Ending::Killed(fatal.trailing_zeros() + 1), cx);
        }
    }
}

/// Makes the thread end instead of going back to the program.
pub fn end(thread: &Thread, cx: &Context) {
    thread.signals.ending.set(true);
    alert(thread, cx);
}

/// For the last thread, whose remaining waits are the library OS's own.
pub fn stop_interrupting(thread: &Thread) {
    thread.signals.blocked.set(SignalSet::MAX);
    thread.signals.ending.set(false);
}

/// Gives each of the process's signals to the oldest thread that doesn't block it.
pub fn choose_takers(process: &Process, cx: &Context) {
    let mut left = process.signals.pending.set.get();
    for thread in process.threads.read(cx).iter().filter(|thread| !thread.signals.is_ending()) {
        if left == 0 {
            break;
        } else if left & !thread.signals.blocked() != 0 {
            thread.signals.chosen.set(true);
            hand_to(thread, left & !thread.signals.blocked(), cx);
            left &= thread.signals.blocked();
        }
    }
}

/// Does what a signal does as soon as it is sent. Returns whether it is still to be queued, as one is for a tracer to see.
fn act_at_once(receiver: &Thread, signal: u32, cx: &Context) -> bool {
    let (process, is_blocked) = (&receiver.process, receiver.signals.blocked() & bit(signal) != 0);
    if signal == SIGKILL {
        task::end_process(process, Ending::Killed(SIGKILL), cx);
        return false;
    } else if signal == SIGCONT {
        STOPPING.into_iter().for_each(|signal| discard(process, signal, cx));
        task::resume(process, cx);
    } else if STOPPING.contains(&signal) {
        discard(process, SIGCONT, cx);
        let stops = signal == SIGSTOP || !is_blocked && process.signals.action(signal, cx).handler == DEFAULT;
        if stops && !receiver.is_traced() {
            task::stop(process, signal, cx);
            return false;
        }
    }
    is_blocked || receiver.is_traced() || !process.signals.ignores(signal, cx)
}

fn announce(process: &Process, cx: &Context) {
    process.signals.arrivals.wake(POLLIN, cx);
    cx.tasks().signal_arrivals.wake(POLLIN, cx);
}

pub fn send_to_process(process: &Process, info: Info, cx: &Context) -> Result<()> {
    let Some(first) = process.threads.read(cx).first().cloned() else { return Ok(()) };
    if act_at_once(&first, info.signal, cx) {
        process.signals.pending.add(info, process, cx)?;
        announce(process, cx);
        choose_takers(process, cx);
    }
    Ok(())
}

/// Sends the current process a signal that its processor time has earned. A profiler needs the thread that runs to take
/// it.
fn send_to_running(info: Info, cx: &Context) -> Result<()> {
    let thread = cx.thread();
    if thread.signals.blocked() & bit(info.signal) != 0 || thread.signals.is_ending() {
        return send_to_process(&thread.process, info, cx);
    } else if act_at_once(&thread, info.signal, cx) {
        thread.process.signals.pending.add(info, &thread.process, cx)?;
        announce(&thread.process, cx);
        thread.signals.chosen.set(true);
        alert(&thread, cx);
    }
    Ok(())
}

/// Whoever its members belong to. `ESRCH` if it has none.
pub fn send_to_group(group: i32, info: Info, cx: &Context) -> Result<()> {
    task::members(group, cx).map(|member| send_to_process(&member, info, cx)).fold(Err(Errno::ESRCH), Result::or)
}

pub fn send_to_thread(thread: &Rc<Thread>, info: Info, cx: &Context) -> Result<()> {
    let is_blocked = thread.signals.blocked() & bit(info.signal) != 0;
    if act_at_once(thread, info.signal, cx) {
        thread.signals.pending.add(info, &thread.process, cx)?;
        announce(&thread.process, cx);
        if !is_blocked {
            hand_to(thread, bit(info.signal), cx);
        }
    }
    Ok(())
}

/// Sends the current thread a signal that its call has earned, such as `SIGPIPE`.
pub(super) fn raise_in_caller(signal: u32, cx: &Context) {
    _ = send_to_thread(&cx.thread(), Info::from_caller(signal, SI_USER.cast_signed(), cx), cx);
}

/// The current thread's last instruction faulted.
pub fn fault(signal: u32, code: i32, address: u64, cx: &Context) {
    force(Info::of_fault(signal, code, address), cx);
}

/// Sends the current thread a signal that kills its process unless it is handled at once.
pub fn force(info: Info, cx: &Context) {
    let signals = &cx.thread().signals;
    signals.fault.set(Some(info));
    signals.attention.set(true);
}

pub fn set_mask(thread: &Thread, mask: SignalSet, cx: &Context) {
    thread.signals.blocked.set(mask & !UNBLOCKABLE);
    if thread.process.signals.pending.set.get() != 0 {
        thread.signals.chosen.set(true);
        if thread.process.signals.pending.set.get() & !mask == 0 {
            choose_takers(&thread.process, cx);
        }
    }
    if deliverable(thread) != 0 {
        thread.signals.attention.set(true);
    }
}

/// Whether [`set_mask_in_parallel`] will do.
pub fn has_none_pending(thread: &Thread) -> bool {
    thread.signals.pending() | thread.process.signals.pending.set.get() == 0
}

/// For the caller's own thread. No other call in the shared mode looks at its mask.
pub fn set_mask_in_parallel(thread: &Thread, mask: SignalSet, cx: &sched::Parallel) {
    cx.change_own(|| thread.signals.blocked.set(mask & !UNBLOCKABLE));
}

pub fn read_set(set: UserPtr<SignalSet>, size: usize, cx: &Context) -> Result<SignalSet> {
    if size == size_of::<SignalSet>() { set.read(cx) } else { Err(Errno::EINVAL) }
}

/// For `ppoll` and its kin: blocks these signals instead, until the call returns. A null mask changes nothing.
pub fn mask_during_call(mask: UserPtr<SignalSet>, size: usize, cx: &Context) -> Result<()> {
    if !mask.is_null() {
        let (thread, mask) = (cx.thread(), read_set(mask, size, cx)?);
        thread.signals.saved_mask.set(Some(thread.signals.blocked()));
        thread.signals.attention.set(true);
        set_mask(&thread, mask, cx);
    }
    Ok(())
}
