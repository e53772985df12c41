//! From the launcher's message to the program's first instruction.

use alloc::format;
use alloc::string::String;

use crate::exec::{command, service};
use crate::platform::{Machine, Platform};
use crate::{Errno, arch, fs, kernel, log, memory, net, signal, task};

/// As a shell gives them.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub fn run(platform: &'static dyn Platform, machine: Machine) -> ! {
    arch::start(&machine);
    kernel::create(platform, machine);
    let launch = &kernel().machine.launch;
    memory::set_limit(launch.memory_limit as usize);
    kernel().tasks.host_name.replace(launch.host_name.clone());
    kernel().tasks.domain_name.replace(launch.domain_name.clone());
    signal::listen_to_host();
    if launch.sandbox.is_some() {
        task::sandbox::warn_unless_enforced();
    }
    if let Err(why) = fs::start().and_then(|()| net::start()) {
        give_up(why, 1);
    }
    if let Err(error) = command::become_user(launch.user, launch.group, &launch.groups, &launch.privileges) {
        give_up(format!("can't apply the seccomp profile ({error:?})"), 1);
    }
    service::listen();

    if let Err(error) = command::execute(&launch.arguments, &launch.environment) {
        let name = launch.arguments[0].escape_ascii();
        match error {
            Errno::ENOENT => give_up(
                format!("{name}, or its interpreter, is not in the image; add it with `solo5-nabla build --program`"),
                NOT_FOUND,
            ),
            Errno::ENOEXEC => give_up(format!("{name} is no x86-64 Linux program or #! script"), CANNOT_EXECUTE),
            Errno::EACCES => give_up(
                format!("{name} may not be executed; check its permissions, and its mount for noexec"),
                CANNOT_EXECUTE,
            ),
            Errno::EPERM => give_up(
                format!("{name} needs a capability that the guest lacks; add it with --cap-add"),
                CANNOT_EXECUTE,
            ),
            _ => give_up(format!("{name} can't be executed: {error:?}"), CANNOT_EXECUTE),
        }
    }
    task::run_first_thread()
}

fn give_up(why: String, status: u8) -> ! {
    log!("{why}");
    task::exit_guest(status)
}
