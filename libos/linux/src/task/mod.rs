//! Threads and processes.

mod credentials;
mod life;
mod limits;

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

pub use credentials::{Credentials, Ids};
pub use life::*;
pub use limits::{Limit, Limits};

use crate::file::OpenFile;
use crate::kernel::local;
use crate::wait::WaitQueue;
use crate::{Errno, Result, arch, descriptors, fs, kernel, memory, sched, signal};

pub const LONGEST_NAME: usize = 15;

#[derive(Default)]
pub struct Table {
    last_id: Cell<i32>,
    ids_wrapped: Cell<bool>,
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
    pub memory: memory::AddressSpace,
    pub program: RefCell<Program>,
    /// The program's threads, oldest first.
    pub threads: RefCell<Vec<Rc<Thread>>>,
    pub signals: signal::ProcessSignals,
    pub settings: Settings,
    /// What it will exit with.
    status: Cell<u8>,
    thread_ended: WaitQueue,
    pub(crate) run_queue: sched::RunQueue,
}

/// What a program sets and reads back, but which has nothing to act on in a guest.
#[derive(Default)]
pub struct Settings {
    pub nice: Cell<i32>,
    pub is_undumpable: Cell<bool>,
    pub has_no_new_privileges: Cell<bool>,
    pub keeps_capabilities: Cell<bool>,
    pub is_subreaper: Cell<bool>,
    pub refuses_huge_pages: Cell<bool>,
    pub parent_death_signal: Cell<u32>,
}

/// What the process last executed.
#[derive(Default)]
pub struct Program {
    pub file: Option<Rc<OpenFile>>,
    /// Where the strings lie in the program's memory.
    pub arguments: core::ops::Range<u64>,
    pub environment: core::ops::Range<u64>,
    pub auxiliary: Vec<[u64; 2]>,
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
            context: sched::Context::new(this),
        })
    }
}

#[inline]
pub fn thread() -> Rc<Thread> {
    local().thread.borrow().clone().expect("a thread is running")
}

#[inline]
pub fn process() -> Rc<Process> {
    local().thread.borrow().as_ref().expect("a thread is running").process.clone()
}

pub fn credentials() -> Rc<Credentials> {
    thread().credentials.borrow().clone()
}

/// 0 is the current one.
pub fn find_thread(id: i32) -> Result<Rc<Thread>> {
    let found = || process().threads.borrow().iter().find(|thread| thread.id.get() == id).cloned();
    if id == 0 { Ok(thread()) } else { found().ok_or(Errno::ESRCH) }
}

/// 0 is the current one. As on Linux, the id of any of its threads will do.
pub fn find_process(id: i32) -> Result<Rc<Process>> {
    if id == process().id { Ok(process()) } else { find_thread(id).map(|thread| thread.process.clone()) }
}

fn new_id() -> i32 {
    /// Linux's `pid_max`.
    const IDS: i32 = 1 << 22;
    let Table { last_id, ids_wrapped, .. } = &kernel().tasks;
    loop {
        ids_wrapped.set(ids_wrapped.get() || last_id.get() + 1 == IDS);
        last_id.set(last_id.get() % (IDS - 1) + 1);
        if !ids_wrapped.get() || find_process(last_id.get()).is_err() {
            return last_id.get();
        }
    }
}

pub(crate) fn first_thread() -> Rc<Thread> {
    let process = Rc::new(Process { id: new_id(), ..Process::default() });
    let thread = Thread::new(process.id, process.clone(), Rc::default());
    process.threads.borrow_mut().push(thread.clone());
    thread
}

pub(crate) fn helper_thread() -> Rc<Thread> {
    Thread::new(new_id(), process(), Rc::default())
}
