//! Signals: their names, and this process's own.

use std::fs::File;
use std::io::{self, Read};
use std::mem;
use std::os::fd::FromRawFd;

const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP \
                     TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
/// As glibc and Docker count them.
const FIRST_REAL_TIME: i32 = 34;
const LAST: i32 = 64;
pub const EXPECTED: &str = "a signal such as SIGHUP, HUP or 1";

pub fn parse(text: &str) -> Option<i32> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = |base: &str, number: i32| {
        let offset = name.strip_prefix(base)?;
        let number = number + if offset.is_empty() { 0 } else { i32::from(offset.parse::<i8>().ok()?) };
        (number >= FIRST_REAL_TIME).then_some(number)
    };
    let named = (1..).zip(NAMES.split(' ')).find_map(|(number, known)| (known == name).then_some(number));
    let number = named.or(text.parse().ok()).or(real_time("RTMIN", FIRST_REAL_TIME)).or(real_time("RTMAX", LAST));
    number.filter(|number| (1..=LAST).contains(number))
}

pub fn name(signal: i32) -> String {
    let known = (1..).zip(NAMES.split(' ')).find(|(number, _)| *number == signal);
    known.map_or_else(|| signal.to_string(), |(_, name)| format!("SIG{name}"))
}

pub fn set_ignored(signal: i32, ignored: bool) {
    // SAFETY: neither disposition runs any code.
    unsafe { libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

pub fn is_ignored(signal: i32) -> bool {
    let mask = std::fs::read_to_string("/proc/self/status").ok().and_then(|status| {
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?.trim(), 16).ok()
    });
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

fn block_only(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: zeroes are the empty set, and the calls touch only that.
    unsafe {
        let mut set = mem::zeroed();
        signals.iter().for_each(|signal| _ = libc::sigaddset(&raw mut set, *signal));
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const set, std::ptr::null_mut());
        set
    }
}

/// Undoes what `nohup`, a shell's `&` or this program did.
pub fn reset_all() {
    (1..=LAST).for_each(|signal| set_ignored(signal, false));
    block_only(&[]);
}

/// Signals that are read, and not delivered. Make it before any other thread.
pub struct Inbox(pub File);

impl Inbox {
    pub fn new(signals: &[i32]) -> io::Result<Self> {
        let set = block_only(signals);
        // SAFETY: it reads the set, and returns a new descriptor or -1.
        unsafe {
            match libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(File::from_raw_fd(descriptor))),
            }
        }
    }

    pub fn next(&self) -> io::Result<i32> {
        let mut information = [0; size_of::<libc::signalfd_siginfo>()];
        (&self.0).read_exact(&mut information)?;
        Ok(information[0].into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_goes_by_name_or_number() {
        let known = [("hup", libc::SIGHUP), ("SIGWINCH", libc::SIGWINCH), ("SYS", libc::SIGSYS), ("9", 9)];
        for (text, number) in known.into_iter().chain([("SIGRTMIN+3", 37), ("RTMAX", 64)]) {
            assert_eq!(parse(text), Some(number), "{text}");
        }
        for text in ["", "0", "65", "-9", "SIG", "SIG9", "RTMIN-1", "RTMAX+1"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
