//! What the user holds a guest's programs to.

use alloc::vec::Vec;

use crate::wire::{Wire, record};

record! {
    /// What a process has before it executes its program. Each set has a bit for each capability.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Privileges {
        pub bounding: u64,
        pub effective: u64,
        pub permitted: u64,
        pub inheritable: u64,
        pub ambient: u64,
        pub no_new_privileges: bool,
    }
}

record! {
    /// Those that hold for every process of the guest.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Restrictions {
        pub seccomp: Option<Seccomp>,
        /// These two are applied after the mounts, in this order. A path that leads nowhere is passed over.
        pub read_only_paths: Vec<Vec<u8>>,
        pub masked_paths: Vec<Vec<u8>>,
        /// Binding a port below this one takes `CAP_NET_BIND_SERVICE`.
        pub first_unprivileged_port: u32,
        /// Linux's `somaxconn`, if it isn't the default.
        pub longest_backlog: Option<u32>,
        /// Those that may open ping sockets, unless all may.
        pub ping_groups: Option<Groups>,
    }
}

record! {
    /// A range of group ids. It is empty if the first lies beyond the last.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Groups {
        pub first: u32,
        pub last: u32,
    }
}

record! {
    /// A seccomp profile. Its verdicts are Linux's `SECCOMP_RET_*`.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Seccomp {
        /// By the call's number.
        pub verdicts: Vec<Option<u32>>,
        /// Classic BPF, a word for each instruction. It judges the calls that have no verdict above.
        pub program: Vec<u64>,
    }
}

record! {
    /// As mount(8) has them.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct MountFlags {
        pub noexec: bool,
        pub nosuid: bool,
        pub nodev: bool,
        pub nosymfollow: bool,
        pub noatime: bool,
        pub nodiratime: bool,
    }
}

impl MountFlags {
    fn named(&mut self) -> [(&'static str, &mut bool); 6] {
        let Self { nosuid, nodev, noexec, nosymfollow, noatime, nodiratime } = self;
        [
            ("nosuid", nosuid),
            ("nodev", nodev),
            ("noexec", noexec),
            ("noatime", noatime),
            ("nodiratime", nodiratime),
            ("nosymfollow", nosymfollow),
        ]
    }

    /// The names of those that are set.
    pub fn options(mut self) -> Vec<&'static str> {
        self.named().into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
    }

    /// Takes an option such as `noexec` or `exec`. False if it is none of these.
    pub fn apply(&mut self, option: &str) -> bool {
        let found = self.named().into_iter().find(|(name, _)| option == *name || option == &name["no".len()..]);
        found.map(|(name, flag)| *flag = option == name).is_some()
    }
}

record! {
    /// A node for the guest's `/dev`. No device of the host is behind it.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct DeviceNode {
        pub path: Vec<u8>,
        /// With the bits of its kind.
        pub mode: u32,
        /// As `st_rdev` has it.
        pub number: u64,
        pub user: u32,
        pub group: u32,
    }
}
