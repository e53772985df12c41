//! A process's arguments and environment as they are now. A program writes over them to change its title.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use super::{Process, Program, Thread, process, thread};
use crate::memory::PAGE;
use crate::sched::{self, Stack};
use crate::user::{UserPtr, UserString};

pub fn command_line(of: &Rc<Process>) -> Vec<u8> {
    visit(of, |Program { arguments, environment, .. }| {
        let words = read(arguments);
        if words.last().is_none_or(|&byte| byte == 0) {
            return words;
        }
        // A title that is longer than the arguments were goes on into the environment.
        let room = (environment.end.max(arguments.end) - arguments.start).min(PAGE) as usize;
        let mut title = UserString(arguments.start).read(room).unwrap_or_default();
        title.resize(room.min(title.len() + 1), 0);
        title
    })
}

pub fn environment(of: &Rc<Process>) -> Vec<u8> {
    visit(of, |program| read(&program.environment))
}

fn read(range: &Range<u64>) -> Vec<u8> {
    UserPtr::new(range.start).read_vec((range.end - range.start) as usize).unwrap_or_default()
}

/// Only a process's own host process has its memory, so a thread is sent there to `look`. Empty once it has ended.
fn visit(target: &Rc<Process>, look: fn(&Program) -> Vec<u8>) -> Vec<u8> {
    let (caller, look) = (thread(), move || look(&process().program.borrow().clone()));
    if target.id == caller.process.id {
        return look();
    }
    let found = Rc::new(Cell::new(None));
    while let Some(resident) = target.leader().filter(|_| !target.is_exiting.get())
        && let Ok(stack) = Stack::take()
    {
        let (host, waiter, to) = (resident.context.host(), caller.clone(), found.clone());
        let work = move || {
            // A child of `vfork` may have moved to another host process meanwhile.
            to.set(Some(resident.context.is_here().then(look)));
            sched::wake(&waiter);
        };
        sched::start(&Thread::new(0, target.clone(), Rc::default()), stack, host, Box::new(work));
        loop {
            match found.take() {
                Some(Some(text)) => return text,
                Some(None) => break,
                None if caller.signals.is_ending() => return Vec::new(),
                None => sched::sleep_uninterruptibly(None),
            }
        }
    }
    Vec::new()
}
