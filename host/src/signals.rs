//! This process's own signals: which it ignores, which it blocks, and reading them from a descriptor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::retry_on_intr;

const LAST: i32 = 64;

pub fn set_ignored(signal: i32, is_ignored: bool) {
    // SAFETY: neither disposition runs any code.
    unsafe { libc::signal(signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// For a helper that ends with its guest. These signals come to all of a service's or a session's processes at once, and
/// the guest needs its helpers while it shuts down, and after it is killed.
pub fn ignore_requests_to_stop() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        set_ignored(signal, true);
    }
}

/// Ask before blocking a signal that `nohup` may have ignored: once blocked, it arrives even so.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes is a valid action, and the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Undoes what `nohup`, a shell's `&` or this program did.
pub fn reset_all() {
    (1..=LAST).for_each(|signal| set_ignored(signal, false));
    Set::of(&[]).set_mask();
}

/// A set of signals as the kernel takes it. libc's would leave out the two that it keeps for its threads.
#[derive(Clone, Copy, Debug)]
pub struct Set(u64);

impl Set {
    pub const ALL: Self = Self(u64::MAX);

    pub fn of(signals: &[i32]) -> Self {
        Self(signals.iter().fold(0, |set, signal| set | 1 << (signal - 1)))
    }

    pub fn with(self, signals: &[i32]) -> Self {
        Self(self.0 | Self::of(signals).0)
    }

    pub fn without(self, signals: &[i32]) -> Self {
        Self(self.0 & !Self::of(signals).0)
    }

    /// Like the next two, it changes the calling thread and those that it starts later.
    pub fn block(self) {
        self.change_mask(libc::SIG_BLOCK);
    }

    pub fn unblock(self) {
        self.change_mask(libc::SIG_UNBLOCK);
    }

    /// Blocks these, and no others.
    pub fn set_mask(self) {
        self.change_mask(libc::SIG_SETMASK);
    }

    fn change_mask(self, how: i32) {
        // SAFETY: the kernel only reads the set.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &raw const self.0, 0_usize, size_of::<Self>()) };
    }

    /// Waits for one of these, which are blocked, and returns its number.
    pub fn wait(self) -> i32 {
        loop {
            // SAFETY: the kernel only reads the set.
            let signal = unsafe {
                libc::syscall(libc::SYS_rt_sigtimedwait, &raw const self.0, 0_usize, 0_usize, size_of::<Self>())
            };
            if let Ok(signal @ 1..) = signal.try_into() {
                return signal;
            }
        }
    }
}

/// Signals that are read, and not delivered.
pub struct SignalFd(OwnedFd);

impl SignalFd {
    /// Blocks them for good. Make it before any other thread.
    pub fn new(set: Set) -> io::Result<Self> {
        set.block();
        // SAFETY: the kernel only reads the set, and returns a new descriptor or -1.
        unsafe {
            match libc::syscall(libc::SYS_signalfd4, -1, &raw const set.0, size_of::<Set>(), libc::SFD_CLOEXEC)
                .try_into()
            {
                Ok(descriptor @ 0..) => Ok(Self(OwnedFd::from_raw_fd(descriptor))),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    /// Waits for a signal, and returns its number.
    pub fn next(&self) -> io::Result<i32> {
        let mut information = [0; size_of::<libc::signalfd_siginfo>()];
        retry_on_intr(|| rustix::io::read(self, &mut information))?;
        Ok(information[0].into())
    }
}

impl AsFd for SignalFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
