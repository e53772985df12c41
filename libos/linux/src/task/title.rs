//! A process's arguments and environment as they are now. A program writes over them to change its title.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use super::{Context, Process, Program, Thread};
use crate::memory::PAGE;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::to_usize;
use crate::sched;
use crate::sched::Stack;

pub fn command_line(of: &Rc<Process>, cx: &mut Context) -> Vec<u8> {
    read_in_process(of, cx, |Program { arguments, environment, .. }, cx| {
        let words = read(arguments, cx);
        if words.last().is_none_or(|&byte| byte == 0) {
            return words;
        }
        // A title that is longer than the arguments were goes on into the environment.
        let room = (environment.end.max(arguments.end) - arguments.start).min(PAGE) as usize;
        let mut title = UserString(arguments.start).read(room, cx).unwrap_or_default();
        title.resize(room.min(title.len() + 1), 0);
        title
    })
}

pub fn environment(of: &Rc<Process>, cx: &mut Context) -> Vec<u8> {
    read_in_process(of, cx, |program, cx| read(&program.environment, cx))
}

fn read(range: &Range<u64>, cx: &Context) -> Vec<u8> {
    UserPtr::new(range.start).read_vec(to_usize(range.end - range.start), cx).unwrap_or_default()
}

/// Only a process's own host process has its memory, so a thread is sent there to `look`. Empty once it has ended.
fn read_in_process(target: &Rc<Process>, cx: &mut Context, look: fn(&Program, &Context) -> Vec<u8>) -> Vec<u8> {
    let (caller, look) = (cx.thread(), move |cx: &Context| look(&cx.process().program.get(), cx));
    if target.id == caller.process.id {
        return look(cx);
    }
    let found = Rc::new(Cell::new(None));
    while let Some(resident) = target.leader(cx).filter(|_| !target.is_exiting.get())
        && let Ok(stack) = Stack::take(cx)
    {
        let (vcpu, waiter, to) = (resident.sched.vcpu(), caller.clone(), found.clone());
        let work = move |cx: &mut Context| {
            // A child of `vfork` may have moved to another host process meanwhile.
            to.set(Some(resident.sched.is_here(cx).then(|| look(cx))));
            sched::wake(&*waiter, cx);
        };
        sched::start(Thread::new(0, target.clone(), Rc::default()), stack, vcpu, cx, work);
        loop {
            match found.take() {
                Some(Some(text)) => return text,
                Some(None) => break,
                None if caller.signals.is_ending() => return Vec::new(),
                None => sched::sleep_uninterruptibly(None, cx),
            }
        }
    }
    Vec::new()
}
