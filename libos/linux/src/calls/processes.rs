//! A process's program, its end and its settings.

use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use linux_raw_sys::prctl::*;

use super::sandbox::{self, PR_NABLA_SANDBOX};
use crate::exec::{self, Command};
use crate::task::{self};
use crate::user::{UserPtr, UserString};
use crate::{Errno, Result, signal};

fn read_strings(list: UserPtr<u64>, room: &mut usize) -> Result<Vec<Vec<u8>>> {
    let mut strings = Vec::new();
    while !list.is_null()
        && let address @ 1.. = list.at(strings.len()).read()?
    {
        let text = UserString(address).read(exec::LONGEST_ARGUMENT)?;
        let left = room.checked_sub(text.len() + 9).filter(|_| text.len() < exec::LONGEST_ARGUMENT);
        *room = left.ok_or(Errno::E2BIG)?;
        strings.push(text);
    }
    Ok(strings)
}

fn execveat(directory: i32, path: UserString, words: UserPtr<u64>, variables: UserPtr<u64>, flags: u32) -> Result<()> {
    if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
        return Err(Errno::EINVAL);
    }
    let (path, mut room) = (path.read_path()?, exec::room_for_arguments());
    let (arguments, environment) = (read_strings(words, &mut room)?, read_strings(variables, &mut room)?);
    exec::execute(Command { directory, path, flags, arguments, environment })
}

fn exit_group(status: i32) -> Result<()> {
    task::exit_process(status as u8);
    Ok(())
}

fn prctl(option: u32, argument: u64, second: u64, third: u64) -> Result<u64> {
    let thread = task::thread();
    let settings = &thread.process.settings;
    let set = |setting: &Cell<bool>, to: bool| (argument <= 1).then(|| setting.set(to)).ok_or(Errno::EINVAL);
    match option {
        PR_GET_DUMPABLE => return Ok((!settings.is_undumpable.get()).into()),
        PR_GET_NO_NEW_PRIVS => return Ok(task::credentials().no_new_privileges.into()),
        PR_GET_THP_DISABLE => return Ok(settings.refuses_huge_pages.get().into()),
        PR_GET_SECCOMP => return Ok(task::credentials().seccomp_mode().into()),
        PR_SET_SECCOMP => _ = super::seccomp::set_mode(argument, second)?,
        PR_SET_DUMPABLE => set(&settings.is_undumpable, argument == 0)?,
        PR_SET_NO_NEW_PRIVS if [argument, second, third] == [1, 0, 0] => {
            thread.change_credentials(|it| it.no_new_privileges = true)
        }
        PR_SET_THP_DISABLE => settings.refuses_huge_pages.set(argument != 0),
        PR_SET_CHILD_SUBREAPER => settings.is_subreaper.set(argument != 0),
        PR_GET_CHILD_SUBREAPER => UserPtr::<u32>::new(argument).write(settings.is_subreaper.get().into())?,
        PR_SET_PDEATHSIG if argument <= signal::LAST.into() => settings.parent_death_signal.set(argument as u32),
        PR_GET_PDEATHSIG => UserPtr::new(argument).write(settings.parent_death_signal.get())?,
        PR_SET_NAME => drop(thread.name.replace(UserString(argument).read(task::LONGEST_NAME)?)),
        PR_NABLA_SANDBOX => sandbox::control(argument, second, third)?,
        PR_GET_NAME => {
            let mut name = thread.name.borrow().clone();
            name.resize(task::LONGEST_NAME + 1, 0);
            UserPtr::new(argument).write_slice(&name)?;
        }
        _ => return super::capabilities::control(option, argument, second),
    }
    Ok(0)
}

fn personality(new: u32) -> Result<u32> {
    const QUERY: u32 = u32::MAX;
    if matches!(new, 0 | QUERY) { Ok(0) } else { Err(Errno::EINVAL) }
}

calls! {
    __NR_execve => |path, words, variables| execveat(AT_FDCWD, path, words, variables, 0),
    __NR_execveat => execveat,
    __NR_exit_group => exit_group,
    __NR_prctl => prctl,
    __NR_personality => personality,
}
