//! Threads, processes, signals and futexes.

mod access;
pub mod clock;
mod family;
mod fork;
pub mod futex;
#[cfg(test)]
mod futex_model;
mod hooks;
pub mod keys;
mod lifecycle;
pub mod namespaces;
pub mod oom;
pub mod pause;
pub mod personality;
pub mod pidfd;
pub mod ptrace;
mod quota;
pub mod remote;
pub mod sandbox;
pub mod seccomp;
mod shareable;
pub mod signal;
pub mod title;
pub mod trace;

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::Cell;

use crate::fs::descriptors;
use crate::fs::file::OpenFile;
use crate::sched::Lock;
use crate::sched::time::Nanos;
use crate::sched::usage::{self, Account, Usage};
use crate::sched::wait::WaitQueue;
use crate::security::{Credentials, Limits, Sandbox};
use crate::{Errno, Result, fs, mm, net, sched};

pub use family::*;
pub use fork::*;
pub use hooks::Hooks;
pub use lifecycle::*;
pub use quota::Charge;

pub const LONGEST_NAME: usize = 15;
const FIRST_ID: i32 = 1;
pub const MOST_IDS: i32 = 1 << 22;

sched::layer!(Context over net::Context, with tasks: State);

#[derive(Default)]
pub struct State {
    last_id: Cell<i32>,
    ids_wrapped: Cell<bool>,
    lowered_id_limit: Cell<Option<i32>>,
    /// By id, until they have been waited for.
    processes: Lock<BTreeMap<i32, Rc<Process>>>,
    quotas: quota::Quotas,
    futexes: futex::Table,
    keys: keys::State,
    sandboxes: sandbox::State,
    pauses: pause::State,
    /// The first process has ended, and no more may begin.
    is_closing: Cell<bool>,
    /// Each reason why a fork fails is given once.
    explained_refusal: Cell<bool>,
    explained_limit: Cell<bool>,
    /// How many processes have been killed for their memory.
    oom_kills: Cell<u64>,
    /// Woken when any process is sent a signal: a signalfd reads those of whichever process uses it.
    pub signal_arrivals: WaitQueue,
    first_namespaces: namespaces::Namespaces,
}

#[derive(Default)]
pub struct Process {
    pub id: i32,
    pub descriptors: shareable::Shareable<descriptors::Table>,
    pub directories: shareable::Shareable<fs::Directories>,
    pub limits: Limits,
    pub memory: mm::ProcessMemory,
    pub program: Lock<Program>,
    /// The program's threads, oldest first.
    pub threads: Lock<Vec<Rc<Thread>>>,
    pub signals: signal::ProcessSignals,
    pub settings: Settings,
    pub sandbox: Sandbox,
    pub family: Family,
    /// On the monotonic clock.
    pub started: Nanos,
    pub account: Account,
    pub keyring: Lock<Option<Rc<keys::Key>>>,
    pub aio: fs::aio::Table,
    pub reads: Transfers,
    pub writes: Transfers,
    tracees: ptrace::Tracees,
    /// How many it has executed.
    programs: Cell<u64>,
    /// How it will end.
    status: Cell<Ending>,
    is_exiting: Cell<bool>,
    thread_ended: WaitQueue,
    /// These stand in for its threads once they have ended; the first only until it has been waited for.
    last_thread: Lock<Option<Rc<Thread>>>,
    last_credentials: Lock<Rc<Credentials>>,
}

impl Process {
    pub fn is_first(&self) -> bool {
        self.id == FIRST_ID
    }

    /// Its oldest thread, or else its last.
    pub fn leader(&self, cx: &Context) -> Option<Rc<Thread>> {
        self.threads.read(cx).first().cloned().or_else(|| self.last_thread.get())
    }

    /// Up to its last tick, or to its end.
    pub fn usage(&self) -> Usage {
        Usage { peak: self.memory.footprint.peak(), ..self.account.booked() }
    }

    /// Up to now.
    pub fn current_usage(&self, cx: &Context) -> Usage {
        usage::settle(cx);
        self.usage()
    }

    pub fn credentials(&self, cx: &Context) -> Rc<Credentials> {
        self.threads.read(cx).first().map_or(&self.last_credentials, |thread| &thread.credentials).get()
    }

    /// Its threads share their descriptors and folders for good.
    pub fn check_alone(&self, cx: &Context) -> Result<()> {
        if self.threads.read(cx).len() == 1 { Ok(()) } else { Err(Errno::EINVAL) }
    }

    /// From now on, no other process can change its descriptors, its folders or its signal handlers.
    pub fn unshare_all(&self) {
        self.descriptors.unshare();
        self.directories.unshare();
        self.signals.actions.unshare();
    }

    fn thread(&self, id: i32, cx: &Context) -> Option<Rc<Thread>> {
        self.threads.read(cx).iter().find(|thread| thread.id.get() == id).cloned()
    }
}

/// How many calls have read or written, and how many bytes.
#[derive(Default)]
pub struct Transfers {
    pub calls: Cell<u64>,
    pub bytes: Cell<u64>,
}

impl Transfers {
    #[inline]
    pub fn add(&self, [calls, bytes]: [u64; 2]) {
        self.calls.update(|sum| sum.wrapping_add(calls));
        self.bytes.update(|sum| sum.wrapping_add(bytes));
    }
}

/// What a program sets with `prctl`, or in `/proc`.
#[derive(Clone, Default)]
pub struct Settings {
    pub is_undumpable: Cell<bool>,
    /// `oom_score_adj`, and how far that may be lowered without `CAP_SYS_RESOURCE`.
    pub oom_adjustment: Cell<i32>,
    pub least_oom_adjustment: Cell<i32>,
    pub is_subreaper: Cell<bool>,
    pub refuses_huge_pages: Cell<bool>,
    pub parent_death_signal: Cell<u32>,
    pub personality: Cell<personality::Personality>,
}

/// How late a thread's timers may be, so that the host can expire several at once. Ours are never put off.
pub struct TimerSlack {
    current: Cell<Nanos>,
    /// What its maker had.
    first: Cell<Nanos>,
}

impl TimerSlack {
    fn new(first: Nanos) -> Self {
        Self { current: Cell::new(first), first: Cell::new(first) }
    }

    fn inherit(&self, maker: &Self) {
        self.first.set(maker.current());
        self.set(0);
    }

    pub fn current(&self) -> Nanos {
        self.current.get()
    }

    /// 0 brings the first value back.
    pub fn set(&self, slack: Nanos) {
        self.current.set(if slack == 0 { self.first.get() } else { slack });
    }
}

/// What the process last executed.
#[derive(Clone, Default)]
pub struct Program {
    pub file: Option<Rc<OpenFile>>,
    /// Where the strings lie in the program's memory.
    pub arguments: core::ops::Range<u64>,
    pub environment: core::ops::Range<u64>,
    pub auxiliary: Vec<[u64; 2]>,
    /// The commands of `membarrier` that it has registered for.
    pub barriers: Cell<u32>,
}

pub type Thread = sched::Thread<ThreadState>;

/// This layer's part of a thread.
pub struct ThreadState {
    /// `execve` makes it the process's.
    pub id: Cell<i32>,

    /// The addresses given to `set_tid_address` and `set_robust_list`.
    pub clear_on_exit: Cell<u64>,
    pub robust_list: Cell<u64>,
    pub process: Rc<Process>,
    pub credentials: Lock<Rc<Credentials>>,
    pub name: Lock<Vec<u8>>,
    pub signals: signal::ThreadSignals,
    /// What the IPC layer undoes when the last thread that shares it has ended.
    pub semaphore_undo: Lock<Option<Rc<dyn Any>>>,
    /// None for the first ones.
    namespaces: Lock<Option<namespaces::Namespaces>>,
    pub keyrings: keys::Keyrings,
    pub io_priority: Cell<i32>,
    pub timer_slack: TimerSlack,
    pub memory_policy: Cell<mm::Policy>,
    pub tracing: ptrace::Tracing,
    /// The call that `restart_syscall` goes on with, and its deadline.
    pub unfinished_wait: Cell<Option<(u32, Nanos)>>,
    /// It has become a user who had too many processes already.
    is_over_user_limit: Cell<bool>,
}

impl Thread {
    fn new(id: i32, process: Rc<Process>, credentials: Rc<Credentials>) -> Rc<Self> {
        Self::with_task(ThreadState {
            id: Cell::new(id),
            clear_on_exit: Cell::new(0),
            robust_list: Cell::new(0),
            process,
            credentials: Lock::new(credentials),
            name: Lock::default(),
            signals: Default::default(),
            semaphore_undo: Lock::new(None),
            namespaces: Lock::new(None),
            keyrings: Default::default(),
            io_priority: Cell::new(0),
            timer_slack: TimerSlack::new(50 * sched::time::MICROSECOND),
            memory_policy: Cell::default(),
            tracing: Default::default(),
            unfinished_wait: Cell::new(None),
            is_over_user_limit: Cell::new(false),
        })
    }

    /// Up to now.
    pub fn current_usage(&self, cx: &Context) -> Usage {
        Usage { peak: self.process.usage().peak, ..usage::of_thread(self, cx) }
    }

    /// What decides whether a parent and its child share what they learn about their code.
    pub fn code_rights(&self) -> mm::code::Rights {
        let (sandbox, is_undumpable) = (self.process.sandbox.number(), self.process.settings.is_undumpable.get());
        mm::code::Rights { credentials: self.credentials.get(), sandbox, is_undumpable }
    }
}

/// These are about the current thread. The last five take the place of the file layer's, which go through a trait.
impl Context {
    #[inline]
    fn thread_address(&self) -> *const Thread {
        self.vcpu().current.address().expect("a thread is running").as_ptr().cast()
    }

    #[inline]
    pub fn thread(&self) -> Rc<Thread> {
        // SAFETY: every thread is made by `Thread::new`, and the virtual processor holds a count of this one.
        Rc::clone(&core::mem::ManuallyDrop::new(unsafe { Rc::from_raw(self.thread_address()) }))
    }

    #[inline]
    fn with_thread<T>(&self, look: impl FnOnce(&Thread) -> T) -> T {
        // SAFETY: as above. Only what blocks changes the current thread, and that needs this context exclusively.
        look(unsafe { &*self.thread_address() })
    }

    #[inline]
    pub fn process(&self) -> Rc<Process> {
        self.with_thread(|thread| thread.process.clone())
    }

    #[inline]
    pub fn process_id(&self) -> i32 {
        self.with_thread(|thread| thread.process.id)
    }

    #[inline]
    pub fn credentials(&self) -> Rc<Credentials> {
        self.with_thread(|thread| thread.credentials.get())
    }

    #[inline]
    pub fn descriptors(&self) -> Rc<descriptors::Table> {
        self.with_thread(|thread| thread.process.descriptors.current())
    }

    pub fn directories(&self) -> Rc<fs::Directories> {
        self.with_thread(|thread| thread.process.directories.current())
    }

    #[inline]
    pub fn limit(&self, resource: u32) -> u64 {
        self.with_thread(|thread| thread.process.limits.current(resource))
    }
}

/// For a caller without the kernel lock, that has come from the program on `vcpu`. Nobody else changes its thread.
#[inline]
pub fn with_running<T>(vcpu: &sched::vcpu::Vcpu, _: &Context, look: impl FnOnce(&Thread) -> T) -> T {
    // SAFETY: as in `Context::with_thread`.
    look(unsafe { vcpu.current.address().expect("a thread is running").cast().as_ref() })
}

/// The process whose memory it holds.
pub fn owner_of(host: &sched::vcpu::HostProcess) -> Option<Rc<Process>> {
    host.owner.get()?.upgrade()?.downcast().ok()
}

fn set_owner(vcpu: &sched::vcpu::Vcpu, process: &Rc<Process>) {
    let owner = Rc::downgrade(process);
    vcpu.host.owner.replace(Some(owner));
}

/// By id, so the first comes first. Those that have ended are among them until they have been waited for.
pub fn processes(cx: &Context) -> Vec<Rc<Process>> {
    cx.tasks().processes.read(cx).values().cloned().collect()
}

/// The program's threads, in all processes.
pub fn threads(cx: &Context) -> Vec<Rc<Thread>> {
    cx.tasks().processes.read(cx).values().flat_map(|process| process.threads.get()).collect()
}

pub fn process_count(cx: &Context) -> usize {
    cx.tasks().processes.read(cx).len()
}

pub fn last_id(cx: &Context) -> i32 {
    cx.tasks().last_id.get()
}

pub fn first_process(cx: &Context) -> Rc<Process> {
    cx.tasks().processes.read(cx)[&FIRST_ID].clone()
}

/// 0 is the current one.
pub fn find_thread(id: i32, cx: &Context) -> Result<Rc<Thread>> {
    let anywhere = || cx.tasks().processes.read(cx).values().find_map(|process| process.thread(id, cx));
    if id == 0 { Ok(cx.thread()) } else { cx.process().thread(id, cx).or_else(anywhere).ok_or(Errno::ESRCH) }
}

/// As [`find_thread`], but a process that has ended keeps a thread until it has been waited for.
pub fn find_thread_or_zombie(id: i32, cx: &Context) -> Result<Rc<Thread>> {
    find_thread(id, cx).or_else(|error| find_process(id, cx)?.leader(cx).ok_or(error))
}

/// As [`find_thread`], in the current process alone.
pub fn find_own_thread(id: i32, cx: &Context) -> Result<Rc<Thread>> {
    if id == 0 { Ok(cx.thread()) } else { cx.process().thread(id, cx).ok_or(Errno::ESRCH) }
}

/// 0 is the current one. As on Linux, the id of any of its threads will do.
pub fn find_process(id: i32, cx: &Context) -> Result<Rc<Process>> {
    let found = cx.tasks().processes.read(cx).get(&id).cloned();
    found.map_or_else(|| find_thread(id, cx).map(|thread| thread.process.clone()), Ok)
}

/// Linux's `pid_max`.
pub fn id_limit(cx: &Context) -> i32 {
    cx.tasks().lowered_id_limit.get().unwrap_or(MOST_IDS)
}

pub fn set_id_limit(limit: i32, cx: &Context) {
    cx.tasks().lowered_id_limit.set(Some(limit));
}

/// It goes beyond a lowered limit only when every id below that is taken.
fn new_id(cx: &Context) -> i32 {
    let State { last_id, ids_wrapped, .. } = &cx.tasks();
    let mut attempts = 0;
    loop {
        attempts += 1;
        let wraps = last_id.get() + 1 >= if attempts < id_limit(cx) { id_limit(cx) } else { MOST_IDS };
        ids_wrapped.set(ids_wrapped.get() || wraps);
        last_id.set(if wraps { FIRST_ID } else { last_id.get() + 1 });
        let id = last_id.get();
        let is_taken = || {
            processes(cx)
                .iter()
                .any(|it| [it.id, it.group(), it.session()].contains(&id) || it.thread(id, cx).is_some())
        };
        if !ids_wrapped.get() || !is_taken() {
            return id;
        }
    }
}

/// Makes the caller the first thread of the first process.
pub fn start_first(started: Nanos, cx: &Context) {
    let process =
        Rc::new(Process { id: new_id(cx), family: Family::of_leader(FIRST_ID), started, ..Process::default() });
    register(&process, cx);
    set_owner(cx.vcpu(), &process);
    let thread = Thread::new(process.id, process.clone(), Rc::default());
    process.threads.write(cx).push(thread.clone());
    sched::start_first(thread, cx);
}

/// See [`sched::spawn`].
pub fn new_kernel_thread(cx: &sched::Context) -> Rc<sched::Thread> {
    let cx = Context::of(cx);
    Thread::new(new_id(cx), first_process(cx), Rc::default())
}
