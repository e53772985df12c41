//! A process's program and its end.

use alloc::vec::Vec;

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};

use super::Task;
use crate::exec::Command;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::Integer;
use crate::{Errno, Result, exec, task};

fn read_strings(list: UserPtr<u64>, room: &mut usize, task: &Task) -> Result<Vec<Vec<u8>>> {
    let mut strings = Vec::new();
    while !list.is_null()
        && let address @ 1.. = list.at(strings.len()).read(task)?
    {
        let text = UserString(address).read(exec::LONGEST_ARGUMENT, task)?;
        let left = room.checked_sub(text.len() + 9).filter(|_| text.len() < exec::LONGEST_ARGUMENT);
        *room = left.ok_or(Errno::E2BIG)?;
        strings.push(text);
    }
    Ok(strings)
}

impl Task {
    fn execveat(
        &mut self,
        directory: i32,
        path: UserString,
        words: UserPtr<u64>,
        variables: UserPtr<u64>,
        flags: u32,
    ) -> Result<()> {
        if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
            return Err(Errno::EINVAL);
        }
        let (path, mut room) = (path.read_path(self)?, exec::room_for_arguments(self));
        let (arguments, environment) =
            (read_strings(words, &mut room, self)?, read_strings(variables, &mut room, self)?);
        exec::execute(Command { directory, path, flags, arguments, environment }, self)
    }

    fn exit_group(&mut self, status: i32) -> Result<()> {
        task::exit_process(status.low_bits::<u8>(), self);
        Ok(())
    }
}

calls! {
    __NR_execve => |task, path, words, variables| task.execveat(AT_FDCWD, path, words, variables, 0),
    __NR_execveat => Task::execveat,
    __NR_exit_group => Task::exit_group,
}
