//! `--trace`: each call on a line of stderr, in the manner of strace.

use alloc::borrow::Cow;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::*;

use super::handler::{Call, Kind};
use crate::signal::{self, Info};
use crate::user::{UserPtr, UserString};
use crate::{Errno, Result, kernel, log, task};

const SHOWN_BYTES: usize = 32;

pub fn name(number: u32) -> Cow<'static, str> {
    let name = solo5_abi::linux::CALL_NAMES.split_ascii_whitespace().nth(number as usize).filter(|name| *name != "-");
    name.map_or_else(|| format!("syscall_{number}").into(), Cow::from)
}

#[cold]
#[allow(non_upper_case_globals, reason = "Linux's names")]
pub fn around(number: u32, call: Option<&Call>, arguments: &[u64; 6], run: &dyn Fn() -> Result<u64>) -> Result<u64> {
    let kinds = call.map_or([Kind::Word; 6], |call| call.kinds);
    let mut shown: Vec<String> = kinds.iter().zip(arguments).filter_map(|(kind, value)| show(*kind, *value)).collect();
    let result = run();
    match (number, result) {
        (__NR_write | __NR_pwrite64 | __NR_sendto, _) => show_bytes(&mut shown[1], arguments[1], arguments[2]),
        (__NR_read | __NR_pread64 | __NR_recvfrom, Ok(length)) => show_bytes(&mut shown[1], arguments[1], length),
        _ => {}
    }
    let outcome = match (number, result) {
        (__NR_exit | __NR_exit_group, _) => "?".into(),
        (__NR_mmap | __NR_mremap | __NR_brk, Ok(address)) => format!("{address:#x}"),
        (_, Ok(value)) => format!("{}", value as i64),
        (_, Err(error)) => format!("-1 {error:?}"),
    };
    print(format_args!("{}({}) = {outcome}", name(number), shown.join(", ")));
    result
}

pub fn trace_signal(info: &Info) {
    if kernel().machine.launch.trace {
        print(format_args!("--- {} {{si_code={}}} ---", signal::name(info.signal), info.code));
    }
}

/// For a call that a seccomp filter has stopped.
pub fn trace_refusal(number: u32, error: Option<Errno>) {
    if kernel().machine.launch.trace {
        let outcome = error.map_or("?".into(), |error| format!("-1 {error:?}"));
        print(format_args!("{}(...) = {outcome} (seccomp)", name(number)));
    }
}

fn print(text: core::fmt::Arguments) {
    let thread = task::thread();
    match thread.process.threads.borrow().len() {
        1 => log::line(text),
        _ => log::line(format_args!("[pid {}] {text}", thread.id.get())),
    }
}

fn show(kind: Kind, value: u64) -> Option<String> {
    Some(match kind {
        Kind::Absent => return None,
        Kind::Int => format!("{}", value as i32),
        Kind::Long => format!("{}", value as i64),
        Kind::Flags if (value as u32) < 10 => format!("{}", value as u32),
        Kind::Flags => format!("{:#x}", value as u32),
        Kind::Pointer | Kind::String if value == 0 => "NULL".into(),
        Kind::Word if value < 10 => format!("{value}"),
        Kind::Word | Kind::Pointer => format!("{value:#x}"),
        Kind::String => match UserString(value).read(PATH_MAX as usize) {
            Ok(text) => format!("\"{}\"", text.escape_ascii()),
            Err(_) => format!("{value:#x}"),
        },
    })
}

fn show_bytes(shown: &mut String, address: u64, length: u64) {
    if let Ok(bytes) = UserPtr::<u8>::new(address).read_vec(SHOWN_BYTES.min(length as usize)) {
        *shown = format!("\"{}\"{}", bytes.escape_ascii(), if length > SHOWN_BYTES as u64 { "..." } else { "" });
    }
}
