//! `prctl` and `personality`: the settings of a thread and of its process.

use core::cell::Cell;

use linux_raw_sys::prctl::*;

use super::sandbox::PR_NABLA_SANDBOX;
use super::{Task, capabilities, sandbox, seccomp};
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::Integer;
use crate::task::personality::Personality;
use crate::task::signal;
use crate::{Errno, Result, task};

/// How many arguments an option takes, if Linux wants the others to be zero.
fn strict_count(option: u32, first: u64) -> Option<usize> {
    match option {
        PR_GET_NO_NEW_PRIVS | PR_GET_THP_DISABLE => Some(0),
        PR_SET_NO_NEW_PRIVS | PR_SET_THP_DISABLE => Some(1),
        PR_CAP_AMBIENT => Some(if first == PR_CAP_AMBIENT_CLEAR_ALL.into() { 1 } else { 2 }),
        _ => None,
    }
}

impl Task {
    fn prctl(&mut self, option: u32, first: u64, second: u64, third: u64, fourth: u64) -> Result<u64> {
        let arguments = [first, second, third, fourth];
        if strict_count(option, first).is_some_and(|count| arguments[count..].iter().any(|&it| it != 0)) {
            return Err(Errno::EINVAL);
        }
        let thread = self.thread();
        let settings = &thread.process.settings;
        let set = |setting: &Cell<bool>, to: bool| (first <= 1).then(|| setting.set(to)).ok_or(Errno::EINVAL);
        match option {
            PR_GET_DUMPABLE => return Ok((!settings.is_undumpable.get()).into()),
            PR_GET_NO_NEW_PRIVS => return Ok(self.credentials().no_new_privileges.into()),
            PR_GET_THP_DISABLE => return Ok(settings.refuses_huge_pages.get().into()),
            PR_GET_SECCOMP => return Ok(self.credentials().seccomp_mode().into()),
            PR_GET_TIMERSLACK => return Ok(thread.timer_slack.current()),
            PR_SET_TIMERSLACK => thread.timer_slack.set(first),
            // Each of these has one value, which is Linux's default.
            PR_GET_TIMING => return Ok(PR_TIMING_STATISTICAL.into()),
            PR_SET_TIMING if first == PR_TIMING_STATISTICAL.into() => {}
            PR_GET_TSC => UserPtr::new(first).write(PR_TSC_ENABLE, self)?,
            PR_SET_TSC if first == PR_TSC_ENABLE.into() => {}
            PR_GET_TID_ADDRESS => UserPtr::new(first).write(thread.clear_on_exit.get(), self)?,
            PR_SET_SECCOMP => _ = seccomp::set_mode(first, second, self)?,
            PR_SET_DUMPABLE => set(&settings.is_undumpable, first == 0)?,
            PR_SET_NO_NEW_PRIVS if first == 1 => thread.change_credentials(|it| it.no_new_privileges = true),
            PR_SET_THP_DISABLE => settings.refuses_huge_pages.set(first != 0),
            PR_SET_CHILD_SUBREAPER => settings.is_subreaper.set(first != 0),
            PR_GET_CHILD_SUBREAPER => UserPtr::<u32>::new(first).write(settings.is_subreaper.get().into(), self)?,
            PR_SET_PDEATHSIG if first <= signal::LAST.into() => settings.parent_death_signal.set(first.saturate()),
            PR_GET_PDEATHSIG => UserPtr::new(first).write(settings.parent_death_signal.get(), self)?,
            PR_SET_NAME => drop(thread.name.replace(UserString(first).read(task::LONGEST_NAME, self)?)),
            PR_GET_NAME => {
                let mut name = thread.name.get();
                name.resize(task::LONGEST_NAME + 1, 0);
                UserPtr::new(first).write_slice(&name, self)?;
            }
            PR_NABLA_SANDBOX => sandbox::control(first, second, third, self)?,
            _ => return capabilities::control(option, first, second, self),
        }
        Ok(0)
    }

    fn personality(&mut self, new: u32) -> Result<u32> {
        const QUERY: u32 = u32::MAX;
        let personality = &self.process().settings.personality;
        Ok(if new == QUERY { personality.get() } else { personality.replace(Personality::new(new)?) }.bits())
    }
}

calls! {
    __NR_prctl => Task::prctl,
    __NR_personality => Task::personality,
}
