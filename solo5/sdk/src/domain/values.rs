//! What may cross into a domain and out of it: values, which are moved, and buffers, which are lent.

use alloc::string::String;
use alloc::vec::Vec;

use super::Error;

/// Where a [`Value`] writes itself.
pub struct Writer<'a> {
    room: &'a mut [u8],
    used: usize,
}

impl<'a> Writer<'a> {
    #[inline]
    pub(super) fn new(room: &'a mut [u8]) -> Self {
        Self { room, used: 0 }
    }

    #[inline]
    pub(super) fn used(&self) -> usize {
        self.used
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.room[self.used..].get_mut(..bytes.len()).ok_or(Error::TooLarge)?.copy_from_slice(bytes);
        self.used += bytes.len();
        Ok(())
    }

    fn counted(&mut self, bytes: &[u8]) -> Result<(), Error> {
        bytes.len().write(self)?;
        self.bytes(bytes)
    }
}

/// Bytes from the other side of the gate, which may be anything.
pub struct Reader<'a>(&'a mut [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn new(bytes: &'a mut [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub fn bytes(&mut self, count: usize) -> Result<&'a mut [u8], Error> {
        self.0.split_off_mut(..count).ok_or(Error::BadReply)
    }

    fn counted(&mut self) -> Result<&'a mut [u8], Error> {
        let count = usize::read(self)?;
        self.bytes(count)
    }

    fn text(&mut self) -> Result<&'a str, Error> {
        str::from_utf8(self.counted()?).map_err(|_| Error::BadReply)
    }
}

/// A type that is moved between heaps. To make a structure one, write and read each field in turn.
pub trait Value: Sized {
    fn write(&self, to: &mut Writer) -> Result<(), Error>;
    /// Bytes that are no value of the type give [`Error::BadReply`].
    fn read(from: &mut Reader) -> Result<Self, Error>;
}

impl<const N: usize> Value for [u8; N] {
    fn write(&self, to: &mut Writer) -> Result<(), Error> {
        to.bytes(self)
    }

    fn read(from: &mut Reader) -> Result<Self, Error> {
        from.bytes(N)?.try_into().map_err(|_| Error::BadReply)
    }
}

macro_rules! numbers {
    ($($type:ty)*) => {$(
        impl Value for $type {
            #[inline]
            fn write(&self, to: &mut Writer) -> Result<(), Error> {
                to.bytes(&self.to_ne_bytes())
            }

            #[inline]
            fn read(from: &mut Reader) -> Result<Self, Error> {
                Value::read(from).map(Self::from_ne_bytes)
            }
        }
    )*};
}
numbers!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

macro_rules! tuples {
    ($(($($type:ident $at:tt)*))*) => {$(
        impl<$($type: Value),*> Value for ($($type,)*) {
            #[inline]
            fn write(&self, _to: &mut Writer) -> Result<(), Error> {
                $(self.$at.write(_to)?;)*
                Ok(())
            }

            #[inline]
            fn read(_from: &mut Reader) -> Result<Self, Error> {
                Ok(($($type::read(_from)?,)*))
            }
        }
    )*};
}
tuples!(() (A 0 B 1) (A 0 B 1 C 2) (A 0 B 1 C 2 D 3));

impl Value for bool {
    fn write(&self, to: &mut Writer) -> Result<(), Error> {
        u8::from(*self).write(to)
    }

    fn read(from: &mut Reader) -> Result<Self, Error> {
        match u8::read(from)? {
            byte @ 0..=1 => Ok(byte == 1),
            _ => Err(Error::BadReply),
        }
    }
}

impl Value for Vec<u8> {
    fn write(&self, to: &mut Writer) -> Result<(), Error> {
        to.counted(self)
    }

    fn read(from: &mut Reader) -> Result<Self, Error> {
        Ok(from.counted()?.to_vec())
    }
}

impl Value for String {
    fn write(&self, to: &mut Writer) -> Result<(), Error> {
        to.counted(self.as_bytes())
    }

    fn read(from: &mut Reader) -> Result<Self, Error> {
        from.text().map(String::from)
    }
}

impl<T: Value> Value for Option<T> {
    fn write(&self, to: &mut Writer) -> Result<(), Error> {
        self.is_some().write(to)?;
        self.iter().try_for_each(|value| value.write(to))
    }

    fn read(from: &mut Reader) -> Result<Self, Error> {
        bool::read(from)?.then(|| T::read(from)).transpose()
    }
}

impl<T: Value, E: Value> Value for Result<T, E> {
    fn write(&self, to: &mut Writer) -> Result<(), Error> {
        self.is_ok().write(to)?;
        match self {
            Ok(value) => value.write(to),
            Err(error) => error.write(to),
        }
    }

    fn read(from: &mut Reader) -> Result<Self, Error> {
        Ok(if bool::read(from)? { Ok(T::read(from)?) } else { Err(E::read(from)?) })
    }
}

/// An argument, as the main program has it: a [`Value`], or a `&[u8]`, `&mut [u8]` or `&str` that is lent.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't be passed to a domain",
    note = "lend a `&[u8]`, `&mut [u8]` or `&str`, or move a type that implements `solo5::domain::Value`"
)]
pub trait Argument {
    fn send(&self, to: &mut Writer) -> Result<(), Error>;
    /// After a call that succeeded. `bytes` end where those that were sent did.
    fn take_back(&mut self, _bytes: &[u8]) {}
}

/// An [`Argument`], as the domain has it. What is lent lives only until the call returns.
pub trait Parameter<'a>: Sized {
    fn receive(from: &mut Reader<'a>) -> Result<Self, Error>;
}

impl<T: Value> Argument for T {
    fn send(&self, to: &mut Writer) -> Result<(), Error> {
        self.write(to)
    }
}

impl<T: Value> Parameter<'_> for T {
    fn receive(from: &mut Reader) -> Result<Self, Error> {
        T::read(from)
    }
}

impl Argument for &[u8] {
    fn send(&self, to: &mut Writer) -> Result<(), Error> {
        to.counted(self)
    }
}

impl<'a> Parameter<'a> for &'a [u8] {
    fn receive(from: &mut Reader<'a>) -> Result<Self, Error> {
        Ok(from.counted()?)
    }
}

impl Argument for &mut [u8] {
    fn send(&self, to: &mut Writer) -> Result<(), Error> {
        to.counted(self)
    }

    fn take_back(&mut self, bytes: &[u8]) {
        self.copy_from_slice(&bytes[bytes.len() - self.len()..]);
    }
}

impl<'a> Parameter<'a> for &'a mut [u8] {
    fn receive(from: &mut Reader<'a>) -> Result<Self, Error> {
        from.counted()
    }
}

impl Argument for &str {
    fn send(&self, to: &mut Writer) -> Result<(), Error> {
        to.counted(self.as_bytes())
    }
}

impl<'a> Parameter<'a> for &'a str {
    fn receive(from: &mut Reader<'a>) -> Result<Self, Error> {
        from.text()
    }
}
