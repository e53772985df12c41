//! From the launcher's message to the program's first instruction.

mod host_signals;
pub(crate) mod kernel;
pub(crate) mod mounts;

use alloc::format;
use alloc::string::String;

use libos_launch::exec::{FromGuest, PIECE};

use crate::calls::Task;
use crate::exec::{command, service};
use crate::fs::log;
use crate::platform::convert::to_usize;
use crate::platform::{Machine, Platform, arch};
use crate::{Errno, memory, net, sched, task};

/// As Docker gives it.
const SET_UP_FAILED: u8 = 125;
/// As a shell gives them.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// # Safety
/// It is called once.
pub unsafe fn run(platform: &'static dyn Platform, machine: Machine) -> ! {
    arch::start(&machine);
    // SAFETY: the caller's promise.
    let mut context = unsafe { kernel::create(platform, machine) };
    let cx = Task::of_mut(&mut context);
    let launch = &cx.machine().launch;
    memory::set_limit(to_usize(launch.memory_limit), cx);
    memory::start_trimming(cx);
    cx.uts().host_name.replace(launch.host_name.clone());
    cx.uts().domain_name.replace(launch.domain_name.clone());
    if launch.sandbox.is_some() {
        task::sandbox::warn_unless_enforced(cx);
    }
    if let Err(why) = mounts::start(cx).and_then(|()| net::start(cx)) {
        give_up(why, SET_UP_FAILED, cx);
    }
    // Mounting may block, and the terminal's size, which the host has queued, would then come before the terminal.
    host_signals::listen_to_host(cx);
    if launch.terminal {
        sched::poll_devices(cx);
    }
    if let Err(error) = command::become_user(launch.user, launch.group, &launch.groups, &launch.privileges, cx) {
        give_up(format!("can't apply the seccomp profile ({error:?})"), SET_UP_FAILED, cx);
    }
    service::listen(cx);
    if launch.arguments.is_empty() {
        service::idle(cx);
    }

    if let Err(error) = command::execute(&launch.arguments, &launch.environment, cx) {
        let name = launch.arguments[0].escape_ascii();
        match error {
            Errno::ENOENT => give_up(
                format!("{name}, or its interpreter, is not in the image; add it with `solo5-nabla build --program`"),
                NOT_FOUND,
                cx,
            ),
            Errno::ENOEXEC => give_up(format!("{name} is no x86-64 Linux program or #! script"), CANNOT_EXECUTE, cx),
            Errno::EACCES => give_up(
                format!("{name} may not be executed; check its permissions, and its mount for noexec"),
                CANNOT_EXECUTE,
                cx,
            ),
            Errno::EPERM => give_up(
                format!("{name} needs a capability that the guest lacks; add it with --cap-add"),
                CANNOT_EXECUTE,
                cx,
            ),
            _ => give_up(format!("{name} can't be executed: {error:?}"), CANNOT_EXECUTE, cx),
        }
    }
    service::report_boot(FromGuest::Started, cx);
    task::run_first_thread(cx)
}

fn give_up(why: String, status: u8, cx: &mut Task) -> ! {
    log!(cx, "{why}");
    let outcome = match status {
        NOT_FOUND => FromGuest::NotFound(why.as_bytes()),
        CANNOT_EXECUTE => FromGuest::Refused(why.as_bytes()),
        _ => FromGuest::Errors(&why.as_bytes()[..why.len().min(PIECE)]),
    };
    service::report_boot(outcome, cx);
    task::exit_guest(status, cx)
}
