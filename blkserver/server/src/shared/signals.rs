//! The signals that stop the shared server, taken by one thread.

const STOPPING: [i32; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

/// Call it before any thread is started.
pub fn block() {
    change_mask(libc::SIG_BLOCK);
}

/// For a worker, which inherits the mask.
pub fn unblock() {
    change_mask(libc::SIG_UNBLOCK);
}

pub fn wait() {
    // SAFETY: both pointers are valid.
    unsafe { libc::sigwait(&set(), &mut 0) };
}

fn change_mask(how: i32) {
    // SAFETY: it reads one set.
    unsafe { libc::pthread_sigmask(how, &set(), std::ptr::null_mut()) };
}

/// Leaves out a signal that is ignored, as under `nohup`: blocking it would bring it back.
fn set() -> libc::sigset_t {
    // SAFETY: all zeroes is an empty set and a valid action, and each call only fills in what it is given.
    unsafe {
        let (mut set, mut action): (_, libc::sigaction) = std::mem::zeroed();
        for signal in STOPPING {
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            if action.sa_sigaction != libc::SIG_IGN {
                libc::sigaddset(&raw mut set, signal);
            }
        }
        set
    }
}
