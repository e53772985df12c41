//! Signals.

use core::cell::Cell;

use linux_raw_sys::general::{
    CAP_KILL, O_CLOEXEC, O_NONBLOCK, O_RDWR, POLLIN, SI_TKILL, SI_USER, SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, SIGCONT,
    timespec,
};

use crate::file::OpenFile;
use crate::signal::signalfd::SignalFile;
use crate::signal::{self, Action, AlternateStack, Info, SignalSet};
use crate::task::{self, Process};
use crate::user::UserPtr;
use crate::{Errno, Result, descriptors, kernel, sched, time};

fn check_size(size: usize) -> Result<()> {
    if size == size_of::<SignalSet>() { Ok(()) } else { Err(Errno::EINVAL) }
}

fn rt_sigaction(signal: i32, new: UserPtr<Action>, old: UserPtr<Action>, size: usize) -> Result<()> {
    check_size(size)?;
    let signal = number(signal)?.ok_or(Errno::EINVAL)?;
    let before = task::process().signals.action(signal);
    if let Some(action) = new.read_unless_null()? {
        signal::set_action(signal, action)?;
    }
    old.write_unless_null(before)
}

fn rt_sigprocmask(how: u32, new: UserPtr<SignalSet>, old: UserPtr<SignalSet>, size: usize) -> Result<()> {
    check_size(size)?;
    let thread = task::thread();
    let before = thread.signals.blocked();
    if let Some(set) = new.read_unless_null()? {
        let mask = match how {
            SIG_BLOCK => before | set,
            SIG_UNBLOCK => before & !set,
            SIG_SETMASK => set,
            _ => return Err(Errno::EINVAL),
        };
        signal::set_mask(&thread, mask);
    }
    old.write_unless_null(before)
}

fn rt_sigpending(to: UserPtr<SignalSet>, size: usize) -> Result<()> {
    check_size(size)?;
    to.write(signal::pending() & task::thread().signals.blocked())
}

fn pause() -> Result<()> {
    loop {
        sched::sleep(None).map_err(Errno::without_restart)?;
    }
}

fn rt_sigsuspend(mask: UserPtr<SignalSet>, size: usize) -> Result<()> {
    signal::read_set(mask, size)?;
    signal::mask_during_call(mask, size)?;
    pause()
}

fn rt_sigtimedwait(set: UserPtr<SignalSet>, to: UserPtr<Info>, timeout: UserPtr<timespec>, size: usize) -> Result<u32> {
    let set = signal::read_set(set, size)?;
    let deadline = timeout.read_unless_null()?.map(time::from_timespec).transpose()?.and_then(time::after);
    let taken = task::process().signals.arrivals.retry(deadline, || signal::take(set).ok_or(Errno::EAGAIN));
    let info = taken.map_err(Errno::without_restart)?;
    to.write_unless_null(info).map(|()| info.signal)
}

fn sigaltstack(new: UserPtr<AlternateStack>, old: UserPtr<AlternateStack>) -> Result<()> {
    let thread = task::thread();
    let before = AlternateStack::of(&thread);
    if let Some(stack) = new.read_unless_null()? {
        stack.install(&thread)?;
    }
    old.write_unless_null(before)
}

/// 0 sends nothing, and only asks whether the target exists.
fn number(signal: i32) -> Result<Option<u32>> {
    if signal as u32 > signal::LAST { Err(Errno::EINVAL) } else { Ok((signal != 0).then_some(signal as u32)) }
}

fn check_permission(target: &Process, signal: i32) -> Result<()> {
    let (caller, ours, theirs) = (task::process(), task::credentials(), target.credentials().user);
    let is_same_user = [ours.user.real, ours.user.effective].iter().any(|id| [theirs.real, theirs.saved].contains(id));
    let continues_job = signal == SIGCONT as i32 && caller.session() == target.session();
    if caller.id == target.id || ours.can(CAP_KILL) || is_same_user || continues_job {
        Ok(())
    } else {
        Err(Errno::EPERM)
    }
}

fn send(process: &Process, signal: i32, info: Info) -> Result<()> {
    let number = number(signal)?;
    check_permission(process, signal)?;
    number.map_or(Ok(()), |signal| signal::send_to_process(process, info.with_signal(signal)))
}

/// No program may pass for the kernel, or for a caller of `kill`, but to itself.
fn read_info(info: UserPtr<Info>, process: i32) -> Result<Info> {
    let is_allowed = |info: &Info| info.code < 0 && info.code != SI_TKILL || process == task::process().id;
    Some(info.read()?).filter(is_allowed).ok_or(Errno::EPERM)
}

fn rt_sigqueueinfo(id: i32, signal: i32, info: UserPtr<Info>) -> Result<()> {
    let info = read_info(info, id)?;
    if id > 0 { send(&*task::find_process(id)?, signal, info) } else { Err(Errno::ESRCH) }
}

fn pidfd_send_signal(descriptor: i32, signal: i32, info: UserPtr<Info>, flags: u32) -> Result<()> {
    if flags != 0 {
        return Err(Errno::EINVAL);
    }
    let process = task::pidfd::process_of(&*descriptors::get(descriptor)?)?;
    let info = if info.is_null() { Info::from_caller(0, SI_USER as i32) } else { read_info(info, process.id)? };
    if process.leader().is_some() { send(&process, signal, info) } else { Err(Errno::ESRCH) }
}

fn send_to_thread(process: i32, id: i32, signal: i32, info: Info) -> Result<()> {
    if process <= 0 || id <= 0 {
        return Err(Errno::EINVAL);
    }
    let thread = task::find_thread(id).ok().filter(|thread| thread.process.id == process).ok_or(Errno::ESRCH)?;
    let number = number(signal)?;
    check_permission(&thread.process, signal)?;
    number.map_or(Ok(()), |signal| signal::send_to_thread(&thread, info.with_signal(signal)))
}

fn kill(target: i32, signal: i32) -> Result<()> {
    let (caller, info) = (task::process(), Info::from_caller(0, SI_USER as i32));
    let is_meant = |process: &Process| match target {
        0 => process.group() == caller.group(),
        -1 => !process.is_first() && process.id != caller.id,
        _ => process.group() == target.saturating_neg(),
    };
    if target > 0 {
        return send(&*task::find_process(target)?, signal, info);
    }
    let outcomes = task::processes().into_iter().filter(|it| is_meant(it)).map(|it| send(&it, signal, info));
    outcomes.fold(Err(Errno::ESRCH), Result::or)
}

fn tkill(thread: i32, signal: i32) -> Result<()> {
    if thread > 0 { tgkill(task::find_thread(thread)?.process.id, thread, signal) } else { Err(Errno::EINVAL) }
}

fn tgkill(process: i32, thread: i32, signal: i32) -> Result<()> {
    send_to_thread(process, thread, signal, Info::from_caller(0, SI_TKILL))
}

fn signalfd4(descriptor: i32, set: UserPtr<SignalSet>, size: usize, flags: u32) -> Result<i32> {
    let set = signal::read_set(set, size)?;
    if flags & !(O_CLOEXEC | O_NONBLOCK) != 0 {
        return Err(Errno::EINVAL);
    }
    if descriptor == -1 {
        let file = OpenFile::new(SignalFile { wanted: Cell::new(set) }, O_RDWR | flags & O_NONBLOCK);
        return descriptors::add(file, flags & O_CLOEXEC != 0);
    }
    descriptors::get(descriptor)?.downcast::<SignalFile>().ok_or(Errno::EINVAL)?.wanted.set(set);
    task::process().signals.arrivals.wake(POLLIN);
    kernel().tasks.signal_arrivals.wake(POLLIN);
    Ok(descriptor)
}

calls! {
    __NR_rt_sigaction => rt_sigaction,
    __NR_rt_sigprocmask => rt_sigprocmask,
    __NR_rt_sigpending => rt_sigpending,
    __NR_rt_sigreturn => || Ok(signal::return_from_handler()),
    __NR_rt_sigsuspend => rt_sigsuspend,
    __NR_rt_sigtimedwait => rt_sigtimedwait,
    __NR_pause => pause,
    __NR_sigaltstack => sigaltstack,
    __NR_kill => kill,
    __NR_tgkill => tgkill,
    __NR_tkill => tkill,
    __NR_pidfd_send_signal => pidfd_send_signal,
    __NR_rt_sigqueueinfo => rt_sigqueueinfo,
    __NR_rt_tgsigqueueinfo => |process, thread, signal, info: UserPtr<Info>| send_to_thread(process, thread, signal, read_info(info, process)?),
    __NR_signalfd => |descriptor, set, size| signalfd4(descriptor, set, size, 0),
    __NR_signalfd4 => signalfd4,
}
