//! `seccomp`.

use alloc::rc::Rc;

use linux_raw_sys::general::CAP_SYS_ADMIN;
use linux_raw_sys::ptrace::*;

use super::Task;
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::security::{Filter, Program};
use crate::task::seccomp;
use crate::{Errno, Result};

const ACTIONS: [u32; 7] = [
    SECCOMP_RET_KILL_PROCESS,
    SECCOMP_RET_KILL_THREAD,
    SECCOMP_RET_TRAP,
    SECCOMP_RET_ERRNO,
    SECCOMP_RET_TRACE,
    SECCOMP_RET_LOG,
    SECCOMP_RET_ALLOW,
];

/// `description` is a `struct sock_fprog`.
fn add_filter(flags: u32, description: UserPtr<[u64; 2]>, task: &Task) -> Result<i32> {
    // The last two are about the host's audit log and its processor, which no program sees.
    const KNOWN: u32 = SECCOMP_FILTER_FLAG_TSYNC
        | SECCOMP_FILTER_FLAG_TSYNC_ESRCH
        | SECCOMP_FILTER_FLAG_LOG
        | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    if flags & !KNOWN != 0 {
        return Err(Errno::EINVAL);
    }
    let [length, address] = description.read(task)?;
    let (length, credentials) = (u32::from(length.low_bits::<u16>()), task.credentials());
    if !(1..=BPF_MAXINSNS).contains(&length) {
        return Err(Errno::EINVAL);
    } else if !credentials.no_new_privileges && !credentials.can(CAP_SYS_ADMIN) {
        return Err(Errno::EACCES);
    } else if address == 0 {
        return Err(Errno::EINVAL);
    }
    let program = Program::check(&UserPtr::new(address).read_vec(length as usize, task)?)?;
    let filter = Rc::new(Filter::over(task.credentials().filter.clone(), program, task)?);
    if flags & SECCOMP_FILTER_FLAG_TSYNC == 0 {
        task.thread().change_credentials(|it| it.filter = Some(filter));
        return Ok(0);
    }
    match seccomp::give_to_all_threads(&filter, task) {
        Err(_) if flags & SECCOMP_FILTER_FLAG_TSYNC_ESRCH != 0 => Err(Errno::ESRCH),
        outcome => Ok(outcome.err().unwrap_or(0)),
    }
}

/// `PR_SET_SECCOMP`
pub fn set_mode(mode: u64, description: u64, task: &mut Task) -> Result<i32> {
    match u32::try_from(mode) {
        Ok(SECCOMP_MODE_STRICT) => task.seccomp(SECCOMP_SET_MODE_STRICT, 0, UserPtr::new(0)),
        Ok(SECCOMP_MODE_FILTER) => add_filter(0, UserPtr::new(description), task),
        _ => Err(Errno::EINVAL),
    }
}

impl Task {
    fn seccomp(&mut self, operation: u32, flags: u32, argument: UserPtr) -> Result<i32> {
        match (operation, flags) {
            (SECCOMP_SET_MODE_FILTER, _) => return add_filter(flags, argument.cast(), self),
            (SECCOMP_SET_MODE_STRICT, 0) if argument.is_null() && self.credentials().filter.is_none() => {
                self.thread().change_credentials(|it| it.filter = Some(Rc::new(Filter::strict())));
            }
            (SECCOMP_GET_ACTION_AVAIL, 0) if ACTIONS.contains(&argument.cast().read(self)?) => {}
            (SECCOMP_GET_ACTION_AVAIL, 0) => return Err(Errno::EOPNOTSUPP),
            _ => return Err(Errno::EINVAL),
        }
        Ok(0)
    }
}

calls! {
    __NR_seccomp => Task::seccomp,
}
