//! Makes a table entry of a method. Its parameters' types say how to read the registers, and how to trace them.
//!
//! This is the one place where registers become typed arguments, and results become a register.

use super::Task;
use crate::Result;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::Integer;

/// Defines a family's `CALLS`. An entry is a method, `__NR_read => Task::read`, or a closure that adapts one,
/// `__NR_dup2 => |task, old, new| task.dup3(old, new, 0)`.
macro_rules! calls {
    ($($number:ident => $($method:path)? $(|$task:tt $(, $argument:tt $(: $type:ty)?)*| $body:expr)?,)*) => {
        pub(super) const CALLS: &[$crate::calls::handler::Call] = &[$(
            call!($number, $($method)? $(|$task: &mut $crate::calls::Task $(, $argument $(: $type)?)*| $body)?)
        ),*];
    };
}

macro_rules! call {
    ($number:ident, $function:expr) => {
        $crate::calls::handler::Call {
            number: linux_raw_sys::general::$number,
            run: |task, registers| $crate::calls::handler::Handler::run(&$function, task, registers),
            kinds: $crate::calls::handler::kinds(&$function),
        }
    };
}

pub struct Call {
    pub number: u32,
    pub run: fn(&mut Task, &[u64; 6]) -> Result<u64>,
    pub kinds: [Kind; 6],
}

/// How `--trace` shows an argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Absent,
    Int,
    Long,
    Flags,
    Word,
    Pointer,
    String,
}

pub trait Argument {
    const KIND: Kind;

    fn from_register(value: u64) -> Self;
}

pub trait Outcome {
    fn into_register(self) -> u64;
}

macro_rules! integers {
    ($($type:ty: $kind:ident),*) => {$(
        impl Argument for $type {
            const KIND: Kind = Kind::$kind;

            /// As on Linux, the bits above a narrower argument are ignored.
            #[inline]
            fn from_register(value: u64) -> Self {
                value.low_bits()
            }
        }

        impl Outcome for $type {
            #[inline]
            fn into_register(self) -> u64 {
                self.low_bits()
            }
        }
    )*};
}

integers!(i32: Int, u32: Flags, i64: Long, usize: Long, u64: Word);

impl<T> Argument for UserPtr<T> {
    const KIND: Kind = Kind::Pointer;

    fn from_register(value: u64) -> Self {
        Self::new(value)
    }
}

impl Argument for UserString {
    const KIND: Kind = Kind::String;

    fn from_register(value: u64) -> Self {
        Self(value)
    }
}

impl Outcome for () {
    fn into_register(self) -> u64 {
        0
    }
}

pub trait Handler<Arguments> {
    const KINDS: &[Kind];

    fn run(&self, task: &mut Task, registers: &[u64; 6]) -> Result<u64>;
}

pub const fn kinds<A, H: Handler<A>>(_: &H) -> [Kind; 6] {
    let mut kinds = [Kind::Absent; 6];
    kinds.split_at_mut(H::KINDS.len()).0.copy_from_slice(H::KINDS);
    kinds
}

macro_rules! handler {
    ($($type:ident $index:literal)*) => {
        impl<Function, R: Outcome, $($type: Argument),*> Handler<($($type,)*)> for Function
        where
            Function: Fn(&mut Task, $($type),*) -> Result<R>,
        {
            const KINDS: &[Kind] = &[$($type::KIND),*];

            #[inline]
            fn run(&self, task: &mut Task, _registers: &[u64; 6]) -> Result<u64> {
                self(task, $($type::from_register(_registers[$index])),*).map(R::into_register)
            }
        }
    };
}

handler!();
handler!(A 0);
handler!(A 0 B 1);
handler!(A 0 B 1 C 2);
handler!(A 0 B 1 C 2 D 3);
handler!(A 0 B 1 C 2 D 3 E 4);
handler!(A 0 B 1 C 2 D 3 E 4 F 5);
