//! The two ends of a call, which `#[solo5::inside]` expands to.
//!
//! The arguments, and then the reply, are written one after the other in the exchange. The domain may write anything
//! there, so the main program believes no length or value that it hasn't checked.

use core::arch::asm;
use core::cell::RefCell;

use solo5_abi::domain::Table;

use super::{Argument, Domain, Error, Reader, Value, Writer};

/// The function takes the arguments' length, and returns the reply's, or `usize::MAX` if that didn't fit.
#[repr(C)]
pub struct Entry(pub unsafe extern "C" fn(usize) -> usize, pub *const Domain);

// SAFETY: it never changes.
unsafe impl Sync for Entry {}

unsafe extern "C" {
    safe static solo5_domain_table: Table;
    fn solo5_domain_failed(entry: &Entry) -> u32;
}

/// # Safety
/// No other view of the exchange is in use, and this one isn't used once the gate has been crossed.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "guests run on x86-64 alone")]
unsafe fn exchange<'a>(domain: &Domain) -> &'a mut [u8] {
    // SAFETY: the exchange is as large as the largest heap.
    unsafe { core::slice::from_raw_parts_mut(solo5_domain_table.exchange as _, domain.record().heap_size as usize) }
}

/// # Safety
/// As [`call`].
#[inline]
unsafe fn cross(entry: &Entry, sent: usize) -> Result<usize, Error> {
    const STOPPED: u32 = 2;
    let (failed, value): (u32, usize);
    // SAFETY: the gate's contract, which `solo5_abi::domain` states.
    unsafe {
        asm!("push rbx", "call rax", "pop rbx", in("rax") solo5_domain_table.gate, in("r10") entry, in("rdi") sent,
             inout("esi") 0 => failed, inout("r8") 0_usize => value, in("r9") 0,
             out("r12") _, out("r13") _, out("r14") _, out("r15") _, clobber_abi("sysv64"));
        if failed == 0 {
            return Ok(value);
        }
        Err(if solo5_domain_failed(entry) == STOPPED { Error::Stopped } else { Error::Faulted })
    }
}

/// With `retries`, a stopped domain is restarted, before the call and after it.
///
/// # Safety
/// `entry` belongs to `domain`, and [serves](serve) these arguments.
#[inline]
pub unsafe fn call<R: Value, const N: usize>(
    domain: &Domain,
    entry: &Entry,
    retries: Option<u32>,
    mut arguments: [&mut dyn Argument; N],
) -> Result<R, Error> {
    // SAFETY: the caller's promise.
    let mut attempt = || unsafe { call_once(domain, entry, &mut arguments) };
    let Some(mut retries) = retries else { return attempt() };
    if domain.is_stopped() {
        domain.restart();
    }
    loop {
        let result = attempt();
        let is_broken = matches!(result, Err(Error::Faulted | Error::BadReply));
        if is_broken {
            domain.restart();
        }
        if !is_broken || retries == 0 {
            return result;
        }
        retries -= 1;
    }
}

/// # Safety
/// As [`call`].
#[inline]
unsafe fn call_once<R: Value, const N: usize>(
    domain: &Domain,
    entry: &Entry,
    arguments: &mut [&mut dyn Argument; N],
) -> Result<R, Error> {
    // SAFETY: each of the views below is the only one, and ends before the gate is crossed.
    let view = || unsafe { exchange(domain) };
    let (mut to, mut ends) = (Writer::new(view()), [0; N]);
    for (argument, end) in arguments.iter().zip(&mut ends) {
        if let Err(error) = argument.send(&mut to) {
            view()[..to.used()].fill(0);
            return Err(error);
        }
        *end = to.used();
    }
    let sent = to.used();
    // SAFETY: the caller's promise.
    let replied = unsafe { cross(entry, sent) };

    let bytes = view();
    let end = sent.saturating_add(replied.unwrap_or(0)).min(bytes.len());
    let result = replied.and_then(|length| match bytes[sent..].get_mut(..length) {
        Some(reply) => R::read(&mut Reader::new(reply)),
        None => Err(Error::TooLarge),
    });
    if result.is_ok() {
        arguments.iter_mut().zip(ends).for_each(|(argument, end)| argument.take_back(&bytes[..end]));
    }
    if end != 0 {
        bytes[..end].fill(0);
    }
    result
}

/// # Safety
/// The gate has just entered `domain`, with `sent` bytes of arguments.
#[inline]
pub unsafe fn serve<R: Value>(
    domain: &Domain,
    sent: usize,
    function: impl FnOnce(&mut Reader) -> Result<R, Error>,
) -> usize {
    // SAFETY: the main program holds no view now, and wrote that many bytes.
    let (arguments, room) = unsafe { exchange(domain).split_at_mut_unchecked(sent) };
    let result = function(&mut Reader::new(arguments)).expect("an argument's `read` should take what it wrote");
    let mut to = Writer::new(room);
    result.write(&mut to).map_or(usize::MAX, |()| to.used())
}

/// What implements a domain's trait. It is made at the first call after each start.
pub struct Instance<T>(RefCell<Option<T>>);

// SAFETY: a guest has one thread, and nothing interrupts it.
unsafe impl<T> Sync for Instance<T> {}

impl<T: Default> Instance<T> {
    pub const fn empty() -> Self {
        Self(RefCell::new(None))
    }

    pub fn with<R>(&self, method: impl FnOnce(&mut T) -> R) -> R {
        method(self.0.borrow_mut().get_or_insert_default())
    }
}
