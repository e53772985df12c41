//! What a share that is a container's root has beyond any other.

use file_protocol::{Operation, Request};
use rustix::fs::Statx;

use crate::attributes::CAPABILITIES;
use crate::share::Share;

#[derive(Clone, Copy)]
pub struct ContainerRoot {
    /// In nanoseconds since 1970. The guest's image holds what last changed before this.
    packed_before: u64,
    /// No other user of the host can reach it, so its files may have set-ID bits and capabilities.
    pub is_private: bool,
}

impl ContainerRoot {
    /// Reads `private=NANOSECONDS` or `public=NANOSECONDS`.
    pub fn parse(text: &str) -> Option<Self> {
        let (reach @ ("private" | "public"), time) = text.split_once('=')? else { return None };
        Some(Self { packed_before: time.parse().ok()?, is_private: reach == "private" })
    }

    pub fn is_untouched(self, status: &Statx) -> bool {
        let changed = i128::from(status.stx_ctime.tv_sec) * 1_000_000_000 + i128::from(status.stx_ctime.tv_nsec);
        changed < self.packed_before.into()
    }
}

impl Share {
    pub fn allows_privileges(&self) -> bool {
        self.container_root.is_some_and(|root| root.is_private)
    }

    /// Whether the kernel would refuse it, or clear set-ID bits that the guest has decided to keep. The guest itself
    /// clears them where Linux does.
    pub fn needs_privileges(&self, Request { node, operation, .. }: Request) -> bool {
        use Operation::*;
        match operation {
            Write { .. } | Truncate { .. } | Allocate { .. } => {
                self.allows_privileges() && self.node(node).is_ok_and(|node| node.has_set_id.get())
            }
            SetExtended { name } | RemoveExtended { name } => name == CAPABILITIES,
            _ => false,
        }
    }
}
