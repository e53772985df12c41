//! A new program's stack: its arguments, its environment and the auxiliary vector.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::auxvec::*;

use super::Command;
use super::elf::{Loaded, Segment};
use crate::Result;
use crate::memory::PAGE;
use crate::memory::user::UserPtr;
use crate::platform::arch;
use crate::tty::Context;

pub struct Stack {
    pub pointer: u64,
    pub arguments: Range<u64>,
    pub environment: Range<u64>,
    pub auxiliary: Vec<[u64; 2]>,
}

pub fn build(top: u64, command: &Command, program: &Loaded, interpreter_base: u64, cx: &Context) -> Result<Stack> {
    const HWCAP2_FSGSBASE: u64 = 2;
    /// What every x86-64 processor has of `cpuid` leaf 1. Programs ask the processor for the rest.
    const BASELINE_FEATURES: u64 = 0x0780_8111;
    let mut bytes = alloc::vec![0; 16];
    cx.platform().entropy(&mut bytes);
    // Each returns an offset, and is made an address below.
    let mut add = |text: &[u8]| {
        let offset = bytes.len() as u64;
        bytes.extend(text);
        bytes.push(0);
        offset
    };
    let platform = add(b"x86_64");
    let arguments: Vec<u64> = command.arguments.iter().map(|text| add(text)).collect();
    let environment: Vec<u64> = command.environment.iter().map(|text| add(text)).collect();
    let path = add(&command.path);
    let base = top - 8 - bytes.len() as u64;

    let credentials = cx.credentials();
    let (user, group) = (credentials.user, credentials.group);
    let auxiliary = [
        (AT_SYSINFO_EHDR, arch::vdso()),
        (AT_MINSIGSTKSZ, 3632),
        (AT_HWCAP, BASELINE_FEATURES),
        (AT_PAGESZ, PAGE),
        (AT_CLKTCK, 100),
        (AT_PHDR, program.segments),
        (AT_PHENT, size_of::<Segment>() as u64),
        (AT_PHNUM, program.segment_count),
        (AT_BASE, interpreter_base),
        (AT_FLAGS, 0),
        (AT_ENTRY, program.entry),
        (AT_UID, user.real.into()),
        (AT_EUID, user.effective.into()),
        (AT_GID, group.real.into()),
        (AT_EGID, group.effective.into()),
        (AT_SECURE, credentials.is_secure.into()),
        (AT_RANDOM, base),
        (AT_HWCAP2, HWCAP2_FSGSBASE),
        (AT_EXECFN, base + path),
        (AT_PLATFORM, base + platform),
        (AT_NULL, 0),
    ]
    .map(|(key, value)| [key.into(), value]);

    let mut words = alloc::vec![arguments.len() as u64];
    for list in [&arguments, &environment] {
        words.extend(list.iter().map(|offset| base + offset).chain([0]));
    }
    words.extend(auxiliary.as_flattened());
    let pointer = (base - size_of_val(&words[..]) as u64) & !15;
    UserPtr::new(base).write_slice(&bytes, cx)?;
    UserPtr::new(pointer).write_slice(&words, cx)?;

    let boundary = base + environment.first().unwrap_or(&path);
    let (arguments, environment) = (base + arguments[0]..boundary, boundary..base + path);
    Ok(Stack { pointer, arguments, environment, auxiliary: auxiliary.into() })
}
