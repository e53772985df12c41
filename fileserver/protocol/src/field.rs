//! Values as bytes. Numbers are little-endian, text starts with its length, and an option with a flag.

use alloc::vec::Vec;

pub trait Field<'a>: Sized {
    fn put(&self, bytes: &mut Vec<u8>);
    /// Takes a value from the start of `bytes`, if a valid one is there.
    fn take(bytes: &mut &'a [u8]) -> Option<Self>;
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Field<'_> for $type {
            fn put(&self, bytes: &mut Vec<u8>) {
                bytes.extend_from_slice(&self.to_le_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let (value, rest) = bytes.split_first_chunk()?;
                *bytes = rest;
                Some(Self::from_le_bytes(*value))
            }
        }
    )*};
}
numbers!(u8, u16, u32, u64, i64);

impl Field<'_> for bool {
    fn put(&self, bytes: &mut Vec<u8>) {
        u8::from(*self).put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u8::take(bytes).filter(|&flag| flag < 2).map(|flag| flag == 1)
    }
}

impl<'a, T: Field<'a>> Field<'a> for Option<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.is_some().put(bytes);
        self.iter().for_each(|value| value.put(bytes));
    }

    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        if bool::take(bytes)? { T::take(bytes).map(Some) } else { Some(None) }
    }
}

impl<'a> Field<'a> for &'a [u8] {
    fn put(&self, bytes: &mut Vec<u8>) {
        u32::try_from(self.len()).unwrap_or(u32::MAX).put(bytes);
        bytes.extend_from_slice(self);
    }

    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let length = u32::take(bytes)?;
        bytes.split_off(..length as usize)
    }
}

/// Defines structs that are sent as their fields, in order.
macro_rules! records {
    ($($(#[$doc:meta])* pub struct $name:ident $(<$life:lifetime>)? {
        $($(#[$field_doc:meta])* pub $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name $(<$life>)? { $($(#[$field_doc])* pub $field: $type,)* }

        impl<'a> Field<'a> for $name $(<$life>)? {
            fn put(&self, bytes: &mut Vec<u8>) {
                $(self.$field.put(bytes);)*
            }

            fn take(bytes: &mut &'a [u8]) -> Option<Self> {
                Some(Self { $($field: Field::take(bytes)?,)* })
            }
        }
    )*};
}
pub(crate) use records;

/// Defines an enum that is sent as its variant's number, in a byte, and then that variant's fields.
macro_rules! choice {
    ($(#[$doc:meta])* pub enum $name:ident $(<$life:lifetime>)? {
        $($(#[$variant_doc:meta])* $number:literal => $variant:ident $({ $($field:ident: $type:ty),* })?,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name $(<$life>)? { $($(#[$variant_doc])* $variant $({ $($field: $type),* })?,)* }

        impl<'a> Field<'a> for $name $(<$life>)? {
            fn put(&self, bytes: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        bytes.push($number);
                        $($($field.put(bytes);)*)?
                    })*
                }
            }

            fn take(bytes: &mut &'a [u8]) -> Option<Self> {
                match u8::take(bytes)? {
                    $($number => Some(Self::$variant $({ $($field: Field::take(bytes)?),* })?),)*
                    _ => None,
                }
            }
        }
    };
}
pub(crate) use choice;
