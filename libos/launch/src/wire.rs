//! Values as bytes. Numbers are little-endian, a list starts with its length, and an option with a flag.

use alloc::string::String;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{Addressing, MountKind};

pub trait Wire: Sized {
    fn put(&self, bytes: &mut Vec<u8>);
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

/// Defines a struct that is sent as its fields, so that none can be forgotten.
macro_rules! record {
    ($(#[$meta:meta])* pub struct $name:ident { $($(#[$doc:meta])* pub $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }

        impl Wire for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                $(self.$field.put(bytes);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::take(bytes)?,)* })
            }
        }
    };
}
pub(crate) use record;

macro_rules! fixed_size {
    ($($type:ty: $to_bytes:ident, $from_bytes:ident;)*) => {$(
        impl Wire for $type {
            fn put(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.$to_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let (value, rest) = bytes.split_first_chunk::<{ size_of::<$type>() }>()?;
                *bytes = rest;
                Some(Self::$from_bytes(*value))
            }
        }
    )*};
}

fixed_size! {
    u8: to_le_bytes, from_le_bytes;
    u16: to_le_bytes, from_le_bytes;
    u32: to_le_bytes, from_le_bytes;
    u64: to_le_bytes, from_le_bytes;
    Ipv4Addr: octets, from;
    Ipv6Addr: octets, from;
}

impl Wire for bool {
    fn put(&self, bytes: &mut Vec<u8>) {
        u8::from(*self).put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u8::take(bytes).filter(|&flag| flag < 2).map(|flag| flag == 1)
    }
}

impl Wire for [u8; 6] {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        bytes.split_off(..6)?.try_into().ok()
    }
}

impl Wire for IpAddr {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.is_ipv6().put(bytes);
        match self {
            Self::V4(address) => address.put(bytes),
            Self::V6(address) => address.put(bytes),
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        if bool::take(bytes)? { Wire::take(bytes).map(Self::V6) } else { Wire::take(bytes).map(Self::V4) }
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).put(bytes);
        self.iter().for_each(|item| item.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        (0..u64::take(bytes)?).map(|_| T::take(bytes)).collect()
    }
}

impl Wire for String {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.as_bytes().to_vec().put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Wire::take(bytes)?).ok()
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.is_some().put(bytes);
        self.iter().for_each(|value| value.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        if bool::take(bytes)? { T::take(bytes).map(Some) } else { Some(None) }
    }
}

impl<Address: Wire> Wire for Addressing<Address> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.address.put(bytes);
        self.prefix.put(bytes);
        self.gateway.put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self { address: Wire::take(bytes)?, prefix: Wire::take(bytes)?, gateway: Wire::take(bytes)? })
    }
}

impl Wire for MountKind {
    fn put(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Volume => 0u8.put(bytes),
            Self::Host(share) => {
                1u8.put(bytes);
                share.put(bytes);
            }
            Self::Tmpfs(settings) => {
                2u8.put(bytes);
                settings.put(bytes);
            }
            Self::Copy(contents) => {
                3u8.put(bytes);
                contents.put(bytes);
            }
            Self::Own => 4u8.put(bytes),
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        match u8::take(bytes)? {
            0 => Some(Self::Volume),
            1 => Wire::take(bytes).map(Self::Host),
            2 => Wire::take(bytes).map(Self::Tmpfs),
            3 => Wire::take(bytes).map(Self::Copy),
            4 => Some(Self::Own),
            _ => None,
        }
    }
}
