//! Signals.

use linux_raw_sys::general::{
    CAP_KILL, O_CLOEXEC, O_NONBLOCK, O_RDWR, POLLIN, SI_TKILL, SI_USER, SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, SIGCONT,
    timespec,
};

use super::Task;
use crate::fs::file::OpenFile;
use crate::memory::user::UserPtr;
use crate::sched::time;
use crate::task::Process;
use crate::task::signal::signalfd::SignalFile;
use crate::task::signal::{self, Action, AlternateStack, Info, SignalSet};
use crate::{Errno, Result, sched, task};

fn check_size(size: usize) -> Result<()> {
    if size == size_of::<SignalSet>() { Ok(()) } else { Err(Errno::EINVAL) }
}

/// 0 sends nothing, and only asks whether the target exists.
fn number(signal: i32) -> Result<Option<u32>> {
    if signal.cast_unsigned() > signal::LAST {
        Err(Errno::EINVAL)
    } else {
        Ok((signal != 0).then_some(signal.cast_unsigned()))
    }
}

fn check_permission(target: &Process, signal: i32, task: &Task) -> Result<()> {
    let (caller, ours, theirs) = (task.process(), task.credentials(), target.credentials(task).user);
    let is_same_user = [ours.user.real, ours.user.effective].iter().any(|id| [theirs.real, theirs.saved].contains(id));
    let continues_job = signal == SIGCONT.cast_signed() && caller.session() == target.session();
    if caller.id == target.id || ours.can(CAP_KILL) || is_same_user || continues_job {
        Ok(())
    } else {
        Err(Errno::EPERM)
    }
}

fn send(process: &Process, signal: i32, info: Info, task: &Task) -> Result<()> {
    let number = number(signal)?;
    check_permission(process, signal, task)?;
    number.map_or(Ok(()), |signal| signal::send_to_process(process, info.with_signal(signal), task))
}

/// No program may pass for the kernel, or for a caller of `kill`, but to itself.
fn read_info(info: UserPtr<Info>, process: i32, task: &Task) -> Result<Info> {
    let is_allowed = |info: &Info| info.code < 0 && info.code != SI_TKILL || process == task.process_id();
    Some(info.read(task)?).filter(is_allowed).ok_or(Errno::EPERM)
}

fn send_to_thread(process: i32, id: i32, signal: i32, info: Info, task: &Task) -> Result<()> {
    if process <= 0 || id <= 0 {
        return Err(Errno::EINVAL);
    }
    let thread = task::find_thread(id, task).ok().filter(|thread| thread.process.id == process).ok_or(Errno::ESRCH)?;
    let number = number(signal)?;
    check_permission(&thread.process, signal, task)?;
    number.map_or(Ok(()), |signal| signal::send_to_thread(&thread, info.with_signal(signal), task))
}

pub(super) fn changed_mask(before: SignalSet, how: u32, set: SignalSet) -> Result<SignalSet> {
    match how {
        SIG_BLOCK => Ok(before | set),
        SIG_UNBLOCK => Ok(before & !set),
        SIG_SETMASK => Ok(set),
        _ => Err(Errno::EINVAL),
    }
}

impl Task {
    fn rt_sigaction(&mut self, signal: i32, new: UserPtr<Action>, old: UserPtr<Action>, size: usize) -> Result<()> {
        check_size(size)?;
        let signal = number(signal)?.ok_or(Errno::EINVAL)?;
        let before = self.process().signals.action(signal, self);
        if let Some(action) = new.read_unless_null(self)? {
            signal::set_action(signal, action, self)?;
        }
        old.write_unless_null(before, self)
    }

    fn rt_sigprocmask(
        &mut self,
        how: u32,
        new: UserPtr<SignalSet>,
        old: UserPtr<SignalSet>,
        size: usize,
    ) -> Result<()> {
        check_size(size)?;
        let thread = self.thread();
        let before = thread.signals.blocked();
        if let Some(set) = new.read_unless_null(self)? {
            signal::set_mask(&thread, changed_mask(before, how, set)?, self);
        }
        old.write_unless_null(before, self)
    }

    fn rt_sigpending(&mut self, to: UserPtr<SignalSet>, size: usize) -> Result<()> {
        check_size(size)?;
        to.write(signal::pending(self) & self.thread().signals.blocked(), self)
    }

    fn pause(&mut self) -> Result<()> {
        loop {
            sched::sleep(None, self).map_err(Errno::without_restart)?;
        }
    }

    fn rt_sigsuspend(&mut self, mask: UserPtr<SignalSet>, size: usize) -> Result<()> {
        signal::read_set(mask, size, self)?;
        signal::mask_during_call(mask, size, self)?;
        self.pause()
    }

    fn rt_sigtimedwait(
        &mut self,
        set: UserPtr<SignalSet>,
        to: UserPtr<Info>,
        timeout: UserPtr<timespec>,
        size: usize,
    ) -> Result<u32> {
        let set = signal::read_set(set, size, self)?;
        let deadline =
            timeout.read_unless_null(self)?.map(time::from_timespec).transpose()?.and_then(|it| time::after(it, self));
        let taken =
            self.process().signals.arrivals.retry(deadline, self, |task| signal::take(set, task).ok_or(Errno::EAGAIN));
        let info = taken.map_err(Errno::without_restart)?;
        to.write_unless_null(info, self).map(|()| info.signal)
    }

    fn sigaltstack(&mut self, new: UserPtr<AlternateStack>, old: UserPtr<AlternateStack>) -> Result<()> {
        let thread = self.thread();
        let before = AlternateStack::of(&thread);
        if let Some(stack) = new.read_unless_null(self)? {
            stack.install(&thread)?;
        }
        old.write_unless_null(before, self)
    }

    fn rt_sigqueueinfo(&mut self, id: i32, signal: i32, info: UserPtr<Info>) -> Result<()> {
        let info = read_info(info, id, self)?;
        if id > 0 { send(&*task::find_process(id, self)?, signal, info, self) } else { Err(Errno::ESRCH) }
    }

    fn pidfd_send_signal(&mut self, descriptor: i32, signal: i32, info: UserPtr<Info>, flags: u32) -> Result<()> {
        if flags != 0 {
            return Err(Errno::EINVAL);
        }
        let open = self.descriptors().get(descriptor, self)?;
        let process = task::pidfd::process_of(&open).or_else(|_| crate::procfs::process_of(&open, self))?;
        if info.read_unless_null(self)?.is_some_and(|info| info.signal != signal.cast_unsigned()) {
            return Err(Errno::EINVAL);
        }
        let info = if info.is_null() {
            Info::from_caller(0, SI_USER.cast_signed(), self)
        } else {
            read_info(info, process.id, self)?
        };
        if process.leader(self).is_some() { send(&process, signal, info, self) } else { Err(Errno::ESRCH) }
    }

    fn kill(&mut self, target: i32, signal: i32) -> Result<()> {
        let (caller, info) = (self.process(), Info::from_caller(0, SI_USER.cast_signed(), self));
        let is_meant = |process: &Process| match target {
            0 => process.group() == caller.group(),
            -1 => !process.is_first() && process.id != caller.id,
            _ => process.group() == target.saturating_neg(),
        };
        if target > 0 {
            return send(&*task::find_process(target, self)?, signal, info, self);
        }
        let outcomes =
            task::processes(self).into_iter().filter(|it| is_meant(it)).map(|it| send(&it, signal, info, self));
        outcomes.fold(Err(Errno::ESRCH), Result::or)
    }

    fn tkill(&mut self, thread: i32, signal: i32) -> Result<()> {
        if thread > 0 {
            self.tgkill(task::find_thread(thread, self)?.process.id, thread, signal)
        } else {
            Err(Errno::EINVAL)
        }
    }

    fn tgkill(&mut self, process: i32, thread: i32, signal: i32) -> Result<()> {
        send_to_thread(process, thread, signal, Info::from_caller(0, SI_TKILL, self), self)
    }

    fn signalfd4(&mut self, descriptor: i32, set: UserPtr<SignalSet>, size: usize, flags: u32) -> Result<i32> {
        let set = signal::read_set(set, size, self)?;
        if flags & !(O_CLOEXEC | O_NONBLOCK) != 0 {
            return Err(Errno::EINVAL);
        }
        if descriptor == -1 {
            let file = OpenFile::new(SignalFile::new(set, self), O_RDWR | flags & O_NONBLOCK);
            return self.descriptors().add(file, flags & O_CLOEXEC != 0, self);
        }
        self.descriptors().get(descriptor, self)?.downcast::<SignalFile>().ok_or(Errno::EINVAL)?.wanted.set(set);
        self.process().signals.arrivals.wake(POLLIN, self);
        self.tasks().signal_arrivals.wake(POLLIN, self);
        Ok(descriptor)
    }
}

calls! {
    __NR_rt_sigaction => Task::rt_sigaction,
    __NR_rt_sigprocmask => Task::rt_sigprocmask,
    __NR_rt_sigpending => Task::rt_sigpending,
    __NR_rt_sigreturn => |task| Ok(signal::return_from_handler(task)),
    __NR_rt_sigsuspend => Task::rt_sigsuspend,
    __NR_rt_sigtimedwait => Task::rt_sigtimedwait,
    __NR_pause => Task::pause,
    __NR_sigaltstack => Task::sigaltstack,
    __NR_kill => Task::kill,
    __NR_tgkill => Task::tgkill,
    __NR_tkill => Task::tkill,
    __NR_pidfd_send_signal => Task::pidfd_send_signal,
    __NR_rt_sigqueueinfo => Task::rt_sigqueueinfo,
    __NR_rt_tgsigqueueinfo => |task, process, thread, signal, info: UserPtr<Info>| {
        send_to_thread(process, thread, signal, read_info(info, process, task)?, task)
    },
    __NR_signalfd => |task, descriptor, set, size| task.signalfd4(descriptor, set, size, 0),
    __NR_signalfd4 => Task::signalfd4,
}
