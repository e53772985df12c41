//! The lines that `--trace` prints on stderr.

use alloc::borrow::Cow;
use alloc::format;

use super::signal::Info;
use super::{Context, signal};
use crate::Errno;
use crate::fs::log;

pub fn name(number: u32) -> Cow<'static, str> {
    let name = solo5_abi::linux::CALL_NAMES.split_ascii_whitespace().nth(number as usize).filter(|name| *name != "-");
    name.map_or_else(|| format!("syscall_{number}").into(), Cow::from)
}

pub fn signal(info: &Info, cx: &Context) {
    if cx.machine().launch.trace {
        print(format_args!("--- {} {{si_code={}}} ---", signal::name(info.signal), info.code), cx);
    }
}

/// For a call that a seccomp filter has stopped.
pub fn refusal(number: u32, error: Option<Errno>, cx: &Context) {
    if cx.machine().launch.trace {
        let outcome = error.map_or("?".into(), |error| format!("-1 {error:?}"));
        print(format_args!("{}(...) = {outcome} (seccomp)", name(number)), cx);
    }
}

pub fn print(text: core::fmt::Arguments, cx: &Context) {
    let thread = cx.thread();
    match thread.process.threads.read(cx).len() {
        1 => log::line(text, cx),
        _ => log::line(format_args!("[pid {}] {text}", thread.id.get()), cx),
    }
}
