//! Makes a table entry of a plain function. Its parameters' types say how to read the registers, and how to trace them.

use crate::Result;
use crate::user::{UserPtr, UserString};

/// `calls! { __NR_read => read, ... }` defines a family's `CALLS`.
macro_rules! calls {
    ($($number:ident => $function:expr),* $(,)?) => {
        pub(super) const CALLS: &[$crate::calls::handler::Call] = &[$($crate::calls::handler::Call {
            number: linux_raw_sys::general::$number,
            run: |registers| $crate::calls::handler::Handler::run(&$function, registers),
            kinds: $crate::calls::handler::kinds(&$function),
        }),*];
    };
}

pub struct Call {
    pub number: u32,
    pub run: fn(&[u64; 6]) -> Result<u64>,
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
            fn from_register(value: u64) -> Self {
                value as Self
            }
        }

        impl Outcome for $type {
            fn into_register(self) -> u64 {
                self as u64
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
    fn run(&self, registers: &[u64; 6]) -> Result<u64>;
}

pub const fn kinds<A, H: Handler<A>>(_: &H) -> [Kind; 6] {
    let mut kinds = [Kind::Absent; 6];
    kinds.split_at_mut(H::KINDS.len()).0.copy_from_slice(H::KINDS);
    kinds
}

macro_rules! handler {
    ($($type:ident $index:literal)*) => {
        impl<Function: Fn($($type),*) -> Result<R>, R: Outcome, $($type: Argument),*> Handler<($($type,)*)> for Function {
            const KINDS: &[Kind] = &[$($type::KIND),*];
            #[inline]
            fn run(&self, _registers: &[u64; 6]) -> Result<u64> {
                self($($type::from_register(_registers[$index])),*).map(R::into_register)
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
