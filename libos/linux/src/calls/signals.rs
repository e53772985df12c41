//! Signals.

use core::cell::Cell;

use linux_raw_sys::general::{
    O_CLOEXEC, O_NONBLOCK, O_RDWR, POLLIN, SI_TKILL, SI_USER, SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, timespec,
};

use crate::file::OpenFile;
use crate::signal::signalfd::SignalFile;
use crate::signal::{self, Action, AlternateStack, Info, SignalSet};
use crate::user::UserPtr;
use crate::{Errno, Result, descriptors, sched, task, time};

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

fn send_to_process(id: i32, signal: i32, info: Info) -> Result<()> {
    let process = task::find_process(id)?;
    number(signal)?.map_or(Ok(()), |signal| signal::send_to_process(&process, info.with_signal(signal)))
}

fn send_to_thread(process: i32, id: i32, signal: i32, info: Info) -> Result<()> {
    if process <= 0 || id <= 0 {
        return Err(Errno::EINVAL);
    }
    let thread = task::find_thread(id).ok().filter(|thread| thread.process.id == process).ok_or(Errno::ESRCH)?;
    number(signal)?.map_or(Ok(()), |signal| signal::send_to_thread(&thread, info.with_signal(signal)))
}

fn kill(target: i32, signal: i32) -> Result<()> {
    // -1 means all but the caller, and any other negative number a process group, which has its leader's id.
    let id = if target == -1 { return Err(Errno::ESRCH) } else { target.saturating_abs() };
    send_to_process(id, signal, Info::from_caller(0, SI_USER as i32))
}

fn tgkill(process: i32, thread: i32, signal: i32) -> Result<()> {
    send_to_thread(process, thread, signal, Info::from_caller(0, SI_TKILL))
}

fn signalfd4(descriptor: i32, set: UserPtr<SignalSet>, size: usize, flags: u32) -> Result<i32> {
    let (set, process) = (signal::read_set(set, size)?, task::process());
    if flags & !(O_CLOEXEC | O_NONBLOCK) != 0 {
        return Err(Errno::EINVAL);
    }
    if descriptor == -1 {
        let file = OpenFile::new(SignalFile { wanted: Cell::new(set), process }, O_RDWR | flags & O_NONBLOCK);
        return descriptors::add(file, flags & O_CLOEXEC != 0);
    }
    descriptors::get(descriptor)?.downcast::<SignalFile>().ok_or(Errno::EINVAL)?.wanted.set(set);
    process.signals.arrivals.wake(POLLIN);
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
    __NR_tkill => |thread, signal| tgkill(task::process().id, thread, signal),
    __NR_rt_sigqueueinfo => |process, signal, info: UserPtr<Info>| send_to_process(process, signal, info.read()?),
    __NR_rt_tgsigqueueinfo => |process, thread, signal, info: UserPtr<Info>| send_to_thread(process, thread, signal, info.read()?),
    __NR_signalfd => |descriptor, set, size| signalfd4(descriptor, set, size, 0),
    __NR_signalfd4 => signalfd4,
}
