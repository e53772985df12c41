//! From the launcher's message to the program's first instruction.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::AT_FDCWD;

use crate::exec::{self, Command};
use crate::platform::{Machine, Platform};
use crate::task::{Credentials, Ids};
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
    signal::listen_to_host();
    if let Err(why) = fs::start().and_then(|()| net::start()) {
        give_up(why, 1);
    }
    let (user, group) = (Ids::all(launch.user), Ids::all(launch.group));
    task::thread().credentials.replace(Rc::new(Credentials { user, group, groups: launch.groups.clone() }));

    if let Err(error) = execute_first() {
        let name = launch.arguments[0].escape_ascii();
        match error {
            Errno::ENOENT => give_up(
                format!("{name}, or its interpreter, is not in the image; add it with `solo5-nabla build --program`"),
                NOT_FOUND,
            ),
            Errno::ENOEXEC => give_up(format!("{name} is no x86-64 Linux program or #! script"), CANNOT_EXECUTE),
            Errno::EACCES => give_up(format!("{name} may not be executed; check its permissions"), CANNOT_EXECUTE),
            _ => give_up(format!("{name} can't be executed: {error:?}"), CANNOT_EXECUTE),
        }
    }
    task::run_first_thread()
}

/// As `execvp` does.
fn execute_first() -> Result<(), Errno> {
    let launch = &kernel().machine.launch;
    let name = &launch.arguments[0];
    let search = launch.environment.iter().find_map(|variable| variable.strip_prefix(b"PATH="));
    let paths: Vec<Vec<u8>> = if name.contains(&b'/') {
        alloc::vec![name.clone()]
    } else {
        let folders = search.unwrap_or(b"/usr/local/bin:/usr/bin:/bin").split(|&byte| byte == b':');
        folders.map(|folder| [if folder.is_empty() { b"." } else { folder }, b"/", name].concat()).collect()
    };
    let mut failure = Errno::ENOENT;
    for path in paths {
        let (arguments, environment) = (launch.arguments.clone(), launch.environment.clone());
        match exec::execute(Command { directory: AT_FDCWD, path, flags: 0, arguments, environment }) {
            Err(Errno::ENOENT | Errno::ENOTDIR) => {}
            Err(Errno::EACCES) => failure = Errno::EACCES,
            outcome => return outcome,
        }
    }
    Err(failure)
}

fn give_up(why: String, status: u8) -> ! {
    log!("{why}");
    task::exit_guest(status)
}
