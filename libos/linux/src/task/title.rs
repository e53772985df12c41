//! A process's arguments and environment as they are now. A program writes over them to change its title.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::ops::Range;

use super::{Context, Process, Program, remote};
use crate::memory::PAGE;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::to_usize;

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

/// Empty once it has ended.
fn read_in_process(target: &Rc<Process>, cx: &mut Context, look: fn(&Program, &Context) -> Vec<u8>) -> Vec<u8> {
    let (Ok(memory), target) = (remote::Memory::of(target, false, cx), target.clone()) else { return Vec::new() };
    // A child of `vfork` may have left for memory of its own meanwhile.
    let is_here = |target: &Process, cx: &Context| target.memory.identity() == cx.process().memory.identity();
    let found = memory.visit(cx, move |_, cx| is_here(&target, cx).then(|| look(&target.program.get(), cx)));
    found.ok().flatten().unwrap_or_default()
}
