//! Threads and processes.

mod capabilities;
mod credentials;
mod family;
mod fork;
mod life;
mod limits;
pub mod pidfd;
mod quota;
pub mod sandbox;
pub mod title;

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

pub use capabilities::{Capabilities, FileCapabilities, SecureBit};
pub use credentials::{Credentials, Grant, Ids};
pub use family::*;
pub use fork::*;
pub use life::*;
pub use limits::{Limit, Limits};
pub use quota::Charge;

use crate::file::OpenFile;
use crate::sched::usage::{Account, Usage};
use crate::time::{self, Nanos};
use crate::wait::WaitQueue;
use crate::{Errno, Result, arch, descriptors, fs, host, ipc, kernel, memory, sched, signal};

pub const LONGEST_NAME: usize = 15;
const FIRST_ID: i32 = 1;

#[derive(Default)]
pub struct Table {
    last_id: Cell<i32>,
    ids_wrapped: Cell<bool>,
    /// By id, until they have been waited for.
    processes: RefCell<BTreeMap<i32, Rc<Process>>>,
    quotas: quota::Quotas,
    /// The first process has ended, and no more may begin.
    is_closing: Cell<bool>,
    /// Each reason why a fork fails is given once.
    explained_refusal: Cell<bool>,
    explained_limit: Cell<bool>,
    explained_shortage: Cell<bool>,
    /// Woken when any process is sent a signal: a signalfd reads those of whichever process uses it.
    pub signal_arrivals: WaitQueue,
    pub host_name: RefCell<Vec<u8>>,
    pub domain_name: RefCell<Option<Vec<u8>>>,
}

#[derive(Default)]
pub struct Process {
    pub id: i32,
    pub descriptors: descriptors::Table,
    /// The working directory and the umask.
    pub fs: fs::Context,
    pub limits: Limits,
    pub memory: memory::ProcessMemory,
    pub program: RefCell<Program>,
    /// The program's threads, oldest first.
    pub threads: RefCell<Vec<Rc<Thread>>>,
    pub signals: signal::ProcessSignals,
    pub settings: Settings,
    pub sandbox: sandbox::Sandbox,
    pub family: Family,
    pub born: Birthday,
    pub account: Account,
    /// How it will end.
    status: Cell<Ending>,
    is_exiting: Cell<bool>,
    thread_ended: WaitQueue,
    /// These stand in for its threads once they have ended; the first only until it has been waited for.
    last_thread: RefCell<Option<Rc<Thread>>>,
    last_credentials: RefCell<Rc<Credentials>>,
}

/// On the monotonic clock.
pub struct Birthday(pub Nanos);

impl Default for Birthday {
    fn default() -> Self {
        Self(time::monotonic())
    }
}

impl Process {
    pub fn is_first(&self) -> bool {
        self.id == FIRST_ID
    }

    /// Its oldest thread, or else its last.
    pub fn leader(&self) -> Option<Rc<Thread>> {
        self.threads.borrow().first().cloned().or_else(|| self.last_thread.borrow().clone())
    }

    /// Up to its last tick, or to its end.
    pub fn usage(&self) -> Usage {
        Usage { peak: self.memory.footprint.peak(), ..self.account.booked() }
    }

    pub fn credentials(&self) -> Rc<Credentials> {
        self.threads.borrow().first().map_or(&self.last_credentials, |thread| &thread.credentials).borrow().clone()
    }

    fn thread(&self, id: i32) -> Option<Rc<Thread>> {
        self.threads.borrow().iter().find(|thread| thread.id.get() == id).cloned()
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
}

/// What the process last executed.
#[derive(Clone, Default)]
pub struct Program {
    pub file: Option<Rc<OpenFile>>,
    /// Where the strings lie in the program's memory.
    pub arguments: core::ops::Range<u64>,
    pub environment: core::ops::Range<u64>,
    pub auxiliary: Vec<[u64; 2]>,
    pub is_registered_for_barriers: Cell<bool>,
}

pub struct Thread {
    /// `execve` makes it the process's.
    pub id: Cell<i32>,
    pub(crate) frame: arch::Frame,
    /// The addresses given to `set_tid_address` and `set_robust_list`.
    pub clear_on_exit: Cell<u64>,
    pub robust_list: Cell<u64>,
    pub process: Rc<Process>,
    pub credentials: RefCell<Rc<Credentials>>,
    pub name: RefCell<Vec<u8>>,
    pub signals: signal::ThreadSignals,
    pub(crate) semaphore_undo: RefCell<Option<Rc<ipc::semaphores::Undo>>>,
    pub(crate) context: sched::Context,
}

impl Thread {
    fn new(id: i32, process: Rc<Process>, credentials: Rc<Credentials>) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            id: Cell::new(id),
            frame: arch::Frame::default(),
            clear_on_exit: Cell::new(0),
            robust_list: Cell::new(0),
            process,
            credentials: RefCell::new(credentials),
            name: RefCell::default(),
            signals: Default::default(),
            semaphore_undo: RefCell::new(None),
            context: sched::Context::new(this),
        })
    }
}

#[inline]
pub fn thread() -> Rc<Thread> {
    host::this().current.borrow().clone().expect("a thread is running")
}

#[inline]
pub fn process() -> Rc<Process> {
    host::this().current.borrow().as_ref().expect("a thread is running").process.clone()
}

pub fn credentials() -> Rc<Credentials> {
    thread().credentials.borrow().clone()
}

/// By id, so the first comes first. Those that have ended are among them until they have been waited for.
pub fn processes() -> Vec<Rc<Process>> {
    kernel().tasks.processes.borrow().values().cloned().collect()
}

/// The program's threads, in all processes.
pub fn threads() -> Vec<Rc<Thread>> {
    kernel().tasks.processes.borrow().values().flat_map(|process| process.threads.borrow().clone()).collect()
}

pub fn last_id() -> i32 {
    kernel().tasks.last_id.get()
}

pub fn first_process() -> Rc<Process> {
    kernel().tasks.processes.borrow()[&FIRST_ID].clone()
}

/// 0 is the current one.
pub fn find_thread(id: i32) -> Result<Rc<Thread>> {
    let anywhere = || kernel().tasks.processes.borrow().values().find_map(|process| process.thread(id));
    if id == 0 { Ok(thread()) } else { process().thread(id).or_else(anywhere).ok_or(Errno::ESRCH) }
}

/// As [`find_thread`], in the current process alone.
pub fn find_own_thread(id: i32) -> Result<Rc<Thread>> {
    if id == 0 { Ok(thread()) } else { process().thread(id).ok_or(Errno::ESRCH) }
}

/// 0 is the current one. As on Linux, the id of any of its threads will do.
pub fn find_process(id: i32) -> Result<Rc<Process>> {
    let found = kernel().tasks.processes.borrow().get(&id).cloned();
    found.map_or_else(|| find_thread(id).map(|thread| thread.process.clone()), Ok)
}

fn new_id() -> i32 {
    /// Linux's `pid_max`.
    const IDS: i32 = 1 << 22;
    let Table { last_id, ids_wrapped, .. } = &kernel().tasks;
    loop {
        ids_wrapped.set(ids_wrapped.get() || last_id.get() + 1 == IDS);
        last_id.set(last_id.get() % (IDS - 1) + 1);
        let id = last_id.get();
        let is_taken =
            || find_process(id).is_ok() || processes().iter().any(|it| it.group() == id || it.session() == id);
        if !ids_wrapped.get() || !is_taken() {
            return id;
        }
    }
}

pub(crate) fn first_thread() -> Rc<Thread> {
    let process = Rc::new(Process { id: new_id(), family: Family::of_leader(FIRST_ID), ..Process::default() });
    register(&process);
    host::this().owner.replace(Rc::downgrade(&process));
    let thread = Thread::new(process.id, process.clone(), Rc::default());
    process.threads.borrow_mut().push(thread.clone());
    thread
}

pub(crate) fn helper_thread() -> Rc<Thread> {
    Thread::new(new_id(), first_process(), Rc::default())
}
