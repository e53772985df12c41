//! The stored form's version, and its form of the types that the spec shares with the library OS's message.
//!
//! serde checks each list of fields against the type that it stands for.

use libos_launch::{Addressing, DeviceNode, Limit, MountFlags, Privileges, Tmpfs};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::VERSION;

/// It is written as [`VERSION`], and no other number is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version;

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        VERSION.serialize(serializer)
    }
}

impl<'a> Deserialize<'a> for Version {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            VERSION => Ok(Self),
            other => Err(D::Error::custom(format_args!(
                "its guest has format version {other}, and this solo5-nabla reads version {VERSION}"
            ))),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Privileges")]
pub struct PrivilegesFields {
    bounding: u64,
    effective: u64,
    permitted: u64,
    inheritable: u64,
    ambient: u64,
    no_new_privileges: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "MountFlags")]
pub struct MountFlagsFields {
    noexec: bool,
    nosuid: bool,
    nodev: bool,
    nosymfollow: bool,
    noatime: bool,
    nodiratime: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Tmpfs")]
pub struct TmpfsFields {
    size: Option<u64>,
    permissions: Option<u32>,
    user: Option<u32>,
    group: Option<u32>,
    shows_image: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Limit")]
struct LimitFields {
    resource: u32,
    current: u64,
    maximum: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "DeviceNode")]
struct DeviceNodeFields {
    path: Vec<u8>,
    mode: u32,
    number: u64,
    user: u32,
    group: u32,
}

/// serde has no form for a list of another crate's type.
macro_rules! list {
    ($module:ident, $item:ident, $fields:literal) => {
        pub mod $module {
            use super::*;

            #[derive(Serialize, Deserialize)]
            struct Item(#[serde(with = $fields)] $item);

            pub fn serialize<S: Serializer>(items: &[$item], serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_seq(items.iter().cloned().map(Item))
            }

            pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Vec<$item>, D::Error> {
                Ok(Vec::<Item>::deserialize(deserializer)?.into_iter().map(|item| item.0).collect())
            }
        }
    };
}

list!(limits, Limit, "LimitFields");
list!(device_nodes, DeviceNode, "DeviceNodeFields");

pub mod addressing {
    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Fields<A> {
        address: A,
        prefix: u8,
        gateway: Option<A>,
    }

    pub fn serialize<A, S>(value: &Option<Addressing<A>>, serializer: S) -> Result<S::Ok, S::Error>
    where
        A: Copy + Serialize,
        S: Serializer,
    {
        value.map(|Addressing { address, prefix, gateway }| Fields { address, prefix, gateway }).serialize(serializer)
    }

    pub fn deserialize<'a, A, D>(deserializer: D) -> Result<Option<Addressing<A>>, D::Error>
    where
        A: Deserialize<'a>,
        D: Deserializer<'a>,
    {
        let fields = Option::<Fields<A>>::deserialize(deserializer)?;
        Ok(fields.map(|Fields { address, prefix, gateway }| Addressing { address, prefix, gateway }))
    }
}
