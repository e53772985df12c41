//! A process's program, its end and its settings.

use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use linux_raw_sys::prctl::*;

use super::sandbox::PR_NABLA_SANDBOX;
use super::{Task, sandbox};
use crate::exec::Command;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::Integer;
use crate::task::signal;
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

    fn prctl(&mut self, option: u32, argument: u64, second: u64, third: u64) -> Result<u64> {
        let thread = self.thread();
        let settings = &thread.process.settings;
        let set = |setting: &Cell<bool>, to: bool| (argument <= 1).then(|| setting.set(to)).ok_or(Errno::EINVAL);
        match option {
            PR_GET_DUMPABLE => return Ok((!settings.is_undumpable.get()).into()),
            PR_GET_NO_NEW_PRIVS => return Ok(self.credentials().no_new_privileges.into()),
            PR_GET_THP_DISABLE => return Ok(settings.refuses_huge_pages.get().into()),
            PR_GET_SECCOMP => return Ok(self.credentials().seccomp_mode().into()),
            PR_SET_SECCOMP => _ = super::seccomp::set_mode(argument, second, self)?,
            PR_SET_DUMPABLE => set(&settings.is_undumpable, argument == 0)?,
            PR_SET_NO_NEW_PRIVS if [argument, second, third] == [1, 0, 0] => {
                thread.change_credentials(|it| it.no_new_privileges = true)
            }
            PR_SET_THP_DISABLE => settings.refuses_huge_pages.set(argument != 0),
            PR_SET_CHILD_SUBREAPER => settings.is_subreaper.set(argument != 0),
            PR_GET_CHILD_SUBREAPER => UserPtr::<u32>::new(argument).write(settings.is_subreaper.get().into(), self)?,
            PR_SET_PDEATHSIG if argument <= signal::LAST.into() => {
                settings.parent_death_signal.set(argument.saturate::<u32>())
            }
            PR_GET_PDEATHSIG => UserPtr::new(argument).write(settings.parent_death_signal.get(), self)?,
            PR_SET_NAME => drop(thread.name.replace(UserString(argument).read(task::LONGEST_NAME, self)?)),
            PR_NABLA_SANDBOX => sandbox::control(argument, second, third, self)?,
            PR_GET_NAME => {
                let mut name = thread.name.get();
                name.resize(task::LONGEST_NAME + 1, 0);
                UserPtr::new(argument).write_slice(&name, self)?;
            }
            _ => return super::capabilities::control(option, argument, second, self),
        }
        Ok(0)
    }

    fn personality(&mut self, new: u32) -> Result<u32> {
        const QUERY: u32 = u32::MAX;
        if matches!(new, 0 | QUERY) { Ok(0) } else { Err(Errno::EINVAL) }
    }
}

calls! {
    __NR_execve => |task, path, words, variables| task.execveat(AT_FDCWD, path, words, variables, 0),
    __NR_execveat => Task::execveat,
    __NR_exit_group => Task::exit_group,
    __NR_prctl => Task::prctl,
    __NR_personality => Task::personality,
}
