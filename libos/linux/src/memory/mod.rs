//! Pages, copies to and from the program, and the account against `--mem`. That counts the program's private memory,
//! [`Page`]s, and our own heap and stacks.

mod pages;
mod recycling;
mod span;
mod trim;
pub mod user;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};

use self::span::Span;
use crate::platform::Machine;
use crate::sched::{Layer, Lock};
use crate::{Errno, Result, sched};

pub use pages::Page;
pub use recycling::Recycling;
pub use trim::start_trimming;

pub use crate::platform::USER_END;

pub const PAGE_SIZE: usize = 4096;
pub const PAGE: u64 = PAGE_SIZE as u64;
/// What a thread's stack in the library OS is taken to cost.
pub const STACK_COST: usize = 16 << 10;

sched::layer!(Context over sched::Context, with memory: State);
pub struct State {
    limit: Cell<Option<usize>>,
    /// The bytes of [`Page`]s and of private memory.
    charged: Cell<usize>,
    peak: Cell<usize>,
    /// What is about to be freed, and may be used before it is.
    overdraft: Cell<usize>,
    pages: pages::Pool,
    reclaimers: Lock<Vec<Reclaimer>>,
    cache_sizes: Lock<Vec<CacheSize>>,
    spaces: &'static dyn AddressSpaces,
    pub fetched_span: &'static Span,
}

type Reclaimer = Box<dyn Fn(usize, &Context)>;
type CacheSize = Box<dyn Fn(&Context) -> usize>;

impl State {
    pub fn new(machine: &Machine, spaces: &'static dyn AddressSpaces) -> Self {
        let (limit, charged, peak, overdraft, reclaimers, cache_sizes) = Default::default();
        Self {
            limit,
            charged,
            peak,
            overdraft,
            pages: pages::Pool::new(machine),
            reclaimers,
            cache_sizes,
            spaces,
            fetched_span: sched::process_local!(Span),
        }
    }

    fn refund(&self, bytes: usize) {
        self.charged.update(|charged| charged - bytes);
    }
}

/// What this layer asks of the address spaces above it.
pub trait AddressSpaces {
    /// A copy has faulted at the start of `rest`, in the current process. After `Ok` it is worth another try.
    fn resolve_copy_fault(&self, rest: Range<u64>, access: Access, cx: &Context) -> Result<()>;

    /// Fetches what the range has of mapped files, and holds it until the call ends. Returns how many bytes that is.
    fn prefetch(&self, range: Range<u64>, access: Access, cx: &mut Context) -> u64;

    /// How many bytes of the call's buffer earlier attempts have moved, and how many may be fetched for this one.
    fn resume_transfer(&self, cx: &Context) -> (usize, u64);

    /// See [`fetch_missed`].
    fn fetch_missed(&self, keeps_held: bool, cx: &mut Context) -> bool;

    /// Tries to make that many bytes available by dropping pages of mapped files.
    fn evict(&self, bytes: usize, cx: &Context);
}

/// For a call that can't be made again, and so goes on by itself: fetches what a copy has missed of a mapped file, and
/// returns whether there was any. What the call has used so far may be dropped, unless it `keeps_held`.
#[inline]
pub fn fetch_missed(keeps_held: bool, cx: &mut Context) -> bool {
    !cx.memory().fetched_span.is_empty() && cx.memory().spaces.fetch_missed(keeps_held, cx)
}

pub fn set_limit(bytes: usize, cx: &Context) {
    cx.memory().limit.set(Some(bytes));
}

pub fn limit(cx: &Context) -> usize {
    cx.memory().limit.get().unwrap_or(usize::MAX)
}

/// What all caches of files may take together. The host can't take their memory when it is short itself, so a guest that
/// merely has the default limit doesn't fill it with files.
pub fn cache_limit(cx: &Context) -> usize {
    const BY_DEFAULT: usize = 256 << 20;
    if cx.machine().launch.has_default_memory { BY_DEFAULT.min(limit(cx) / 2) } else { limit(cx) / 2 }
}

pub fn set_overdraft(bytes: usize, cx: &Context) {
    cx.memory().overdraft.set(bytes);
}

/// The most that has been [`used`].
pub fn peak(cx: &Context) -> usize {
    cx.memory().peak.get().max(used(cx))
}

pub fn used(cx: &Context) -> usize {
    cx.memory().charged.get() + cx.platform().heap_used() + cx.sched().stacks.in_use() * STACK_COST
}

pub fn available(cx: &Context) -> usize {
    limit(cx).saturating_add(cx.memory().overdraft.get()).saturating_sub(used(cx))
}

/// Fails with `ENOMEM` unless this many more bytes fit. Ask before a large or lasting allocation on the heap, which
/// is counted but never refuses.
pub fn ensure_room(bytes: usize, cx: &Context) -> Result<()> {
    if bytes > available(cx) && bytes <= limit(cx) {
        shrink_caches(bytes, cx);
        if bytes > available(cx) {
            cx.memory().spaces.evict(bytes, cx);
        }
    }
    if bytes > available(cx) {
        return Err(Errno::ENOMEM);
    }
    trim::keep_within_limit(bytes, cx);
    Ok(())
}

/// Tries to make that many bytes available.
pub fn shrink_caches(bytes: usize, cx: &Context) {
    for reclaim in cx.memory().reclaimers.read(cx).iter() {
        reclaim(bytes.saturating_sub(available(cx)), cx);
    }
}

/// As [`ensure_room`], for our own records of what the program makes: descriptors, mappings, timers. They may exceed
/// the limit a little, so that a program that has met it can still open a file to say so.
pub fn ensure_room_for_records(bytes: usize, cx: &Context) -> Result<()> {
    const EXCESS: usize = 256 << 10;
    let fits = || used(cx).saturating_add(bytes) <= limit(cx).saturating_add(EXCESS);
    if fits() || ensure_room(bytes.max(EXCESS), cx).is_ok() || fits() { Ok(()) } else { Err(Errno::ENOMEM) }
}

/// Registers a cache's way to free about that many bytes. It is called from anywhere that memory is taken, a copy to
/// the program included: it must pass over what is locked.
pub fn on_shortage<C: Layer>(cx: &C, reclaim: impl Fn(usize, &C) + 'static) {
    let cx = Context::of(cx.base());
    cx.memory().reclaimers.write(cx).push(Box::new(move |bytes, cx| reclaim(bytes, C::from_base(cx))));
}

/// Registers a way to learn how many bytes a cache has, for `/proc/meminfo`.
pub fn report_cache<C: Layer>(cx: &C, size: impl Fn(&C) -> usize + 'static) {
    let cx = Context::of(cx.base());
    cx.memory().cache_sizes.write(cx).push(Box::new(move |cx| size(C::from_base(cx))));
}

/// The bytes of the caches, which give way to any other use.
pub fn cached(cx: &Context) -> usize {
    cx.memory().cache_sizes.read(cx).iter().map(|size| size(cx)).sum()
}

/// The bytes of [`Page`]s and of private memory.
pub fn charged(cx: &Context) -> usize {
    cx.memory().charged.get()
}

pub fn charge(bytes: usize, cx: &Context) -> Result<()> {
    ensure_room(bytes, cx).map(|()| charge_unchecked(bytes, cx))
}

pub fn charge_unchecked(bytes: usize, cx: &Context) {
    let charged = &cx.memory().charged;
    charged.set(charged.get() + bytes);
    cx.memory().peak.set(peak(cx));
}

pub fn refund(bytes: usize, cx: &Context) {
    cx.memory().refund(bytes);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Execute,
}

impl Access {
    pub fn of_page_fault(error_code: u64) -> Self {
        match error_code {
            _ if error_code & 16 != 0 => Self::Execute,
            _ if error_code & 2 != 0 => Self::Write,
            _ => Self::Read,
        }
    }

    pub fn is_allowed_by(self, rights: u32) -> bool {
        let enough = match self {
            Self::Read => PROT_READ | PROT_WRITE | PROT_EXEC,
            Self::Write => PROT_WRITE,
            Self::Execute => PROT_EXEC,
        };
        rights & enough != 0
    }
}
