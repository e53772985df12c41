//! Threads and processes.

mod credentials;
mod limits;

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

pub use credentials::{Credentials, Ids};
pub use limits::{Limit, Limits};

use crate::file::OpenFile;
use crate::kernel::local;
use crate::{descriptors, fs, kernel, memory, sched, signal};

#[derive(Default)]
pub struct Table {
    last_id: Cell<i32>,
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
    pub(crate) run_queue: sched::RunQueue,
}

/// What the process last executed.
#[derive(Default)]
pub struct Program {
    pub file: Option<Rc<OpenFile>>,
    /// Where the strings lie in the program's memory.
    pub arguments: core::ops::Range<u64>,
    pub environment: core::ops::Range<u64>,
}

pub struct Thread {
    pub id: i32,
    pub process: Rc<Process>,
    pub credentials: RefCell<Rc<Credentials>>,
    /// At most 15 bytes.
    pub name: RefCell<Vec<u8>>,
    pub signals: signal::ThreadSignals,
    pub(crate) context: sched::Context,
}

impl Thread {
    fn new(id: i32, process: Rc<Process>, credentials: Rc<Credentials>) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            id,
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

fn new_id() -> i32 {
    let last = &kernel().tasks.last_id;
    last.set(last.get() + 1);
    last.get()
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
