//! A host with several cores, each a thread of loom's. So loom tries the orders in which they can take the kernel lock,
//! sleep and wake, with the real scheduler on them.
//!
//! The clock jumps only when every core sleeps. A test in which threads wake each other must never see that.

#![expect(clippy::disallowed_types, reason = "the host has no context")]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use loom::sync::{Condvar, Mutex};
use solo5_abi::fork::WOKEN;

use super::{FakePlatform, Task};
use crate::platform::arch::{self, SavedState};
use crate::platform::{Forked, Forking, Handles, Machine, Platform};
use crate::sched::time::{self, MILLISECOND, Nanos, SECOND};
use crate::sched::vcpu::{self, kernel_lock};
use crate::sched::{self, Stack};
use crate::{Result, task};

pub const CORES: u32 = 3;
const STACK_SIZE: usize = 256 << 10;

#[derive(Default)]
struct Sleepers {
    ready_eventfds: u32,
    /// For each core that sleeps: its eventfds, and its deadline.
    asleep: [Option<(u32, Nanos)>; CORES as usize],
}

pub struct Host {
    platform: Cell<Option<&'static FakePlatform>>,
    sleepers: (Mutex<Sleepers>, Condvar),
    /// Each step of a program changes it, so that loom tries every order of those.
    steps: loom::sync::atomic::AtomicU32,
    /// For each core that lives, where its thread of loom's goes on when it ends.
    exits: [Cell<Option<u64>>; CORES as usize],
    threads: RefCell<Vec<loom::thread::JoinHandle<()>>>,
    deaths: RefCell<Vec<u32>>,
    stacks_taken: Cell<usize>,
    clock_jumps: Cell<u32>,
    /// A flaw, to show that the model finds one.
    loses_wake_ups: bool,
}

// SAFETY: loom runs one of its threads at a time, all on one of the host's.
unsafe impl Sync for Host {}

thread_local! {
    /// All runs of a model use the same.
    static STACKS: RefCell<Vec<u64>> = RefCell::default();
}

/// loom runs its threads on one of the host's, so each keeps its number across whatever may switch to another.
fn switching<T>(step: impl FnOnce() -> T) -> T {
    let number = arch::CORE_IN_TEST.get();
    let outcome = step();
    arch::CORE_IN_TEST.set(number);
    outcome
}

impl Host {
    fn now(&self) -> &Cell<Nanos> {
        &self.platform.get().unwrap().now
    }

    pub(super) fn new_stack(&self) -> u64 {
        let index = self.stacks_taken.replace(self.stacks_taken.get() + 1);
        STACKS.with_borrow_mut(|all| {
            all.resize_with(all.len().max(index + 1), || super::leak(STACK_SIZE) + STACK_SIZE as u64);
            all[index]
        })
    }

    pub(super) fn poll(&self, timeout: Nanos, eventfd: Option<u32>) -> Handles {
        let (core, eventfds) = (arch::core_number(), eventfd.map_or(0, |it| 1 << it));
        let ((state, changed), deadline) = (&self.sleepers, self.now().get().saturating_add(timeout));
        switching(|| {
            let mut state = state.lock().unwrap();
            state.asleep[core] = Some((eventfds, deadline));
            while state.ready_eventfds & eventfds == 0 && self.now().get() < deadline {
                let alive = (0..CORES as usize).filter(|&it| it == 0 || self.exits[it].get().is_some());
                let stuck_until = |core: usize| state.asleep[core].filter(|it| it.0 & state.ready_eventfds == 0);
                let first = alive.map(|core| stuck_until(core).map(|it| it.1)).min().flatten();
                if let Some(first) = first.filter(|&it| it > self.now().get()) {
                    self.now().set(first);
                    self.clock_jumps.update(|count| count + 1);
                    changed.notify_all();
                } else {
                    state = changed.wait(state).unwrap();
                }
            }
            state.asleep[core] = None;
            if state.ready_eventfds & eventfds != 0 { WOKEN } else { 0 }
        })
    }

    pub(super) fn exit(&self) -> ! {
        // SAFETY: `start_core` saved it.
        unsafe { arch::switch_stacks(&mut 0, self.exits[arch::core_number()].get().unwrap()) };
        unreachable!()
    }

    /// The current thread goes back to its program, does `step` there, and makes a call.
    pub fn in_program<T>(&self, cx: &mut Task, step: impl FnOnce() -> T) -> T {
        sched::leave_kernel(cx);
        switching(|| self.steps.fetch_add(1, SeqCst));
        let outcome = step();
        kernel_lock::acquire(cx);
        outcome
    }

    /// The current thread computes until a tick comes.
    pub fn compute(&self, cx: &mut Task) {
        self.in_program(cx, || self.now().update(|now| now + 4 * MILLISECOND));
        sched::on_tick(cx);
    }

    /// Starts a thread that the scheduler takes for one of a program's.
    pub fn spawn(&self, cx: &Task, work: impl FnOnce(&mut Task) + 'static) {
        let (thread, mut saved) = (task::new_kernel_thread(cx), Box::new(SavedState::initial()));
        saved.save();
        thread.sched.saved.replace(Some(saved));
        sched::start(thread, Stack::take(cx).unwrap(), vcpu::this_counted(cx), cx, work);
    }

    /// Whether all cores have been asleep at once.
    pub fn has_stood_still(&self) -> bool {
        self.clock_jumps.get() != 0
    }

    pub fn cores_started(&self) -> usize {
        self.threads.borrow().len()
    }
}

impl Forking for &'static Host {
    fn limit(&self) -> usize {
        100
    }

    fn core_limit(&self) -> u32 {
        CORES
    }

    fn private_stack(&self, _: u32) -> Result<u64> {
        Ok(self.new_stack())
    }

    fn start_core(&self, number: u32, begin: extern "C" fn(u64) -> !) -> Result<u32> {
        thread_local!(static BEGIN: Cell<Option<extern "C" fn(u64) -> !>> = const { Cell::new(None) });
        extern "C" fn enter() -> ! {
            let number = arch::core_number() as u64;
            BEGIN.get().unwrap()(number << 32 | number)
        }
        let (host, exit) = (*self, &self.exits[number as usize]);
        BEGIN.set(Some(begin));
        exit.set(Some(0));
        let thread = loom::thread::Builder::new().stack_size(STACK_SIZE / 8).spawn(move || {
            arch::CORE_IN_TEST.set(number as usize);
            let exit = &host.exits[number as usize];
            // SAFETY: the stack is new, and the place for this one's pointer holds a value.
            unsafe {
                let place = (*exit.as_ptr()).as_mut().unwrap();
                arch::switch_stacks(place, arch::prepare_stack(host.new_stack(), enter));
            }
            let mut state = host.sleepers.0.lock().unwrap();
            exit.set(None);
            host.deaths.borrow_mut().push(number);
            state.ready_eventfds = u32::MAX;
            host.sleepers.1.notify_all();
        });
        self.threads.borrow_mut().push(thread.unwrap());
        Ok(number)
    }

    fn fork(&self) -> Result<Forked> {
        Err(crate::Errno::ENOSYS)
    }

    fn leave(&self) -> ! {
        self.exit()
    }

    fn next_death(&self) -> Option<u32> {
        self.deaths.borrow_mut().pop()
    }

    fn wake(&self, eventfd: u32) {
        if !self.loses_wake_ups {
            switching(|| self.sleepers.0.lock().unwrap().ready_eventfds |= 1 << eventfd);
            switching(|| self.sleepers.1.notify_all());
        }
    }

    fn clear_wake(&self, eventfd: u32) {
        switching(|| self.sleepers.0.lock().unwrap().ready_eventfds &= !(1 << eventfd));
    }

    fn trim_shared(&self, _: &mut dyn Iterator<Item = Range<u64>>) {}

    fn trim_stacks(&self, _: &mut dyn Iterator<Item = u64>) {}

    fn trim_heap(&self) {}
}

/// Runs `test` on a new kernel for each order that needs at most that many preemptions. Returns what each run did. After
/// each, the further cores must end by themselves.
pub fn explore<T: Send + 'static>(
    preemptions: usize,
    loses_wake_ups: bool,
    test: fn(&'static Host, &mut Task) -> T,
) -> Vec<T> {
    extern "C" fn restore_nothing() {}
    let outcomes = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let (mut model, list) = (loom::model::Builder::new(), outcomes.clone());
    (model.preemption_bound, model.max_branches) = (Some(preemptions), 100_000);
    let run = move || {
        let host: &'static Host = Box::leak(Box::new(Host {
            platform: Cell::new(None),
            sleepers: Default::default(),
            steps: Default::default(),
            exits: Default::default(),
            threads: Default::default(),
            deaths: Default::default(),
            stacks_taken: Cell::new(0),
            clock_jumps: Cell::new(0),
            loses_wake_ups,
        }));
        let platform = Box::leak(Box::new(FakePlatform::new(Some(host))));
        host.platform.set(Some(platform));
        let mut machine = Machine { shared_base: super::leak(4096), page_offsets: 4096..4096, ..Machine::default() };
        (machine.launch.cores, machine.restore_state) = (CORES, restore_nothing as *const () as u64);
        arch::start(&machine);
        arch::CORE_IN_TEST.set(0);
        // SAFETY: the last run's kernel is alone again, and is never used.
        let mut context = unsafe { crate::boot::kernel::create(platform, machine) };
        let cx = Task::of_mut(&mut context);
        let outcome = test(host, cx);
        sched::stay_on_first_vcpu(cx);
        let deadline = platform.monotonic() + 100 * SECOND;
        while vcpu::has_others(cx) && platform.monotonic() < deadline {
            sched::sleep_uninterruptibly(time::after(5 * SECOND, cx), cx);
        }
        assert!(!vcpu::has_others(cx), "an idle core hasn't ended");
        host.threads.take().into_iter().for_each(|thread| thread.join().unwrap());
        list.lock().unwrap().push(outcome);
    };
    model.check(move || {
        loom::thread::Builder::new().stack_size(STACK_SIZE / 8).spawn(run.clone()).unwrap().join().unwrap()
    });
    core::mem::take(&mut *outcomes.lock().unwrap())
}
