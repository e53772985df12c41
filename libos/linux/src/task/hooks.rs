//! This layer's answers to what the layers below ask about threads and processes.

use alloc::rc::Rc;

use linux_raw_sys::general::{SIGKILL, SIGSEGV};

use super::{Context, Ending, Process, ThreadState, oom, signal};
use crate::fs::{self, Directories, descriptors, log};
use crate::mm::{self, ProcessMemory};
use crate::sched;
use crate::sched::usage::Account;
use crate::sched::vcpu::HostProcess;
use crate::security::{Credentials, Sandbox};

impl sched::Task for ThreadState {
    fn is_interrupted(&self) -> bool {
        signal::interrupts(self)
    }

    fn is_ending(&self) -> bool {
        self.signals.is_ending()
    }

    fn wait_while_stopped(&self, cx: &mut sched::Context) -> bool {
        self.process.is_stopped() && super::wait_while_stopped(Context::of_mut(cx))
    }

    fn ask_for_attention(&self) {
        self.signals.ask_for_attention();
    }

    fn process_account(&self) -> &Account {
        &self.process.account
    }

    fn has_memory(&self) -> bool {
        self.process.memory.is_on_a_host()
    }

    fn note_killed(&self, cx: &sched::Context) {
        self.process.memory.note_lost();
        super::end_process(&self.process, Ending::Killed(SIGKILL), Context::of(cx));
    }

    fn finish(&self, cx: &mut sched::Context) {
        super::finish_thread(Context::of_mut(cx));
    }
}

pub struct Hooks;

impl fs::Tasks for Hooks {
    fn thread_id(&self, cx: &fs::Context) -> i32 {
        Context::of(cx).thread().id.get()
    }

    fn process_id(&self, cx: &fs::Context) -> i32 {
        Context::of(cx).process_id()
    }

    fn credentials(&self, cx: &fs::Context) -> Rc<Credentials> {
        Context::of(cx).credentials()
    }

    fn descriptors(&self, cx: &fs::Context) -> Rc<descriptors::Table> {
        Context::of(cx).descriptors()
    }

    fn directories(&self, cx: &fs::Context) -> Rc<Directories> {
        Context::of(cx).directories()
    }

    fn limit(&self, resource: u32, cx: &fs::Context) -> u64 {
        Context::of(cx).limit(resource)
    }

    fn raise(&self, signal: u32, cx: &fs::Context) {
        signal::raise_in_caller(signal, Context::of(cx));
    }
}

impl mm::Tasks for Hooks {
    fn current(&self, cx: &mm::Context) -> Rc<dyn mm::Process> {
        Context::of(cx).process()
    }

    fn owner_of(&self, host: &HostProcess) -> Option<Rc<dyn mm::Process>> {
        Some(super::owner_of(host)?)
    }

    fn kill_for_memory(&self, cx: &mm::Context) -> bool {
        oom::kill_for_memory(Context::of(cx))
    }
}

impl mm::Process for Process {
    fn id(&self) -> i32 {
        self.id
    }

    fn memory(&self) -> &ProcessMemory {
        &self.memory
    }

    fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    fn end_for_stray_store(&self, cx: &mm::Context) {
        let cx = Context::of(cx);
        if self.signals.ignored_and_caught(cx)[1] & signal::bit(SIGSEGV) == 0 {
            log!(cx, "process {} was killed by SIGSEGV, for a store to a page that it may only read", self.id);
            super::end_process(self, Ending::Killed(SIGSEGV), cx);
        }
    }

    fn kill(&self, cx: &mm::Context) {
        super::end_process(self, Ending::Killed(SIGKILL), Context::of(cx));
    }
}
