//! `--trace`: each call on a line of stderr, in the manner of strace.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::*;

use super::Task;
use super::handler::{Call, Kind};
use crate::Result;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::{Integer, to_usize};
use crate::task::trace::{name, print};

const SHOWN_BYTES: usize = 32;

#[cold]
#[allow(non_upper_case_globals, reason = "Linux's names")]
pub fn around(
    number: u32,
    call: Option<&Call>,
    arguments: &[u64; 6],
    task: &mut Task,
    run: &dyn Fn(&mut Task) -> Result<u64>,
) -> Result<u64> {
    let kinds = call.map_or([Kind::Word; 6], |call| call.kinds);
    let mut shown: Vec<String> =
        kinds.iter().zip(arguments).filter_map(|(kind, value)| show(*kind, *value, task)).collect();
    let result = run(task);
    match (number, result) {
        (__NR_write | __NR_pwrite64 | __NR_sendto, _) => show_bytes(&mut shown[1], arguments[1], arguments[2], task),
        (__NR_read | __NR_pread64 | __NR_recvfrom, Ok(length)) => show_bytes(&mut shown[1], arguments[1], length, task),
        _ => {}
    }
    let outcome = match (number, result) {
        (__NR_exit | __NR_exit_group, _) => "?".into(),
        (__NR_mmap | __NR_mremap | __NR_brk, Ok(address)) => format!("{address:#x}"),
        (_, Ok(value)) => format!("{}", value.cast_signed()),
        (_, Err(error)) => format!("-1 {error:?}"),
    };
    print(format_args!("{}({}) = {outcome}", name(number), shown.join(", ")), task);
    result
}

fn show(kind: Kind, value: u64, task: &Task) -> Option<String> {
    Some(match kind {
        Kind::Absent => return None,
        Kind::Int => format!("{}", value.low_bits::<i32>()),
        Kind::Long => format!("{}", value.cast_signed()),
        Kind::Flags if value.low_bits::<u32>() < 10 => format!("{}", value.low_bits::<u32>()),
        Kind::Flags => format!("{:#x}", value.low_bits::<u32>()),
        Kind::Pointer | Kind::String if value == 0 => "NULL".into(),
        Kind::Word if value < 10 => format!("{value}"),
        Kind::Word | Kind::Pointer => format!("{value:#x}"),
        Kind::String => match UserString(value).read(PATH_MAX as usize, task) {
            Ok(text) => format!("\"{}\"", text.escape_ascii()),
            Err(_) => format!("{value:#x}"),
        },
    })
}

fn show_bytes(shown: &mut String, address: u64, length: u64, task: &Task) {
    if let Ok(bytes) = UserPtr::<u8>::new(address).read_vec(SHOWN_BYTES.min(to_usize(length)), task) {
        *shown = format!("\"{}\"{}", bytes.escape_ascii(), if length > SHOWN_BYTES as u64 { "..." } else { "" });
    }
}
