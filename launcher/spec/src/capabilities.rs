//! Capabilities by name, and Docker's way of choosing them.

use libos_launch::Privileges;

/// From 0 up, each without its `CAP_`.
const NAMES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE \
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE \
    SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL \
    SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";
const DOCKERS_DEFAULT: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP \
    SETGID SETPCAP SETUID SYS_CHROOT";
pub const ALL: u64 = (1 << 41) - 1;

pub fn names() -> impl Iterator<Item = String> {
    NAMES.split(' ').map(|name| format!("CAP_{name}"))
}

/// Its bit in a set. The name may be in either case, and may lack its `CAP_`.
pub fn bit(name: &str) -> Option<u64> {
    let name = name.split_at_checked(4).filter(|(head, _)| head.eq_ignore_ascii_case("CAP_")).map_or(name, |it| it.1);
    NAMES.split(' ').position(|known| known.eq_ignore_ascii_case(name)).map(|number| 1 << number)
}

/// What `--cap-add` or `--cap-drop` have named.
#[derive(Clone, Copy, Default)]
pub struct Named {
    all: bool,
    each: u64,
}

impl Named {
    /// `None` if there is no such capability.
    pub fn add(&mut self, name: &str) -> Option<()> {
        match name.eq_ignore_ascii_case("ALL") {
            true => self.all = true,
            false => self.each |= bit(name)?,
        }
        Some(())
    }
}

#[derive(Default)]
pub struct Choice {
    pub added: Named,
    pub dropped: Named,
    pub is_privileged: bool,
}

impl Choice {
    /// The order of the options doesn't matter.
    fn set(&self) -> u64 {
        let Self { added, dropped, is_privileged } = self;
        match (added.all, dropped.all) {
            _ if *is_privileged => ALL,
            (true, _) => ALL & !dropped.each,
            (false, true) => added.each,
            (false, false) => DOCKERS_DEFAULT.split(' ').filter_map(bit).sum::<u64>() & !dropped.each | added.each,
        }
    }

    pub fn for_user(&self, user: u32) -> Privileges {
        for_user(self.set(), user)
    }
}

/// A user other than root gets those of the bounding set only from a program's file.
pub fn for_user(bounding: u64, user: u32) -> Privileges {
    let held = if user == 0 { bounding } else { 0 };
    Privileges { bounding, effective: held, permitted: held, ..Privileges::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adding_and_dropping_come_to_dockers_sets() {
        let named = |list: &str| {
            let mut named = Named::default();
            list.split_whitespace().for_each(|name| named.add(name).unwrap());
            named
        };
        let set = |added, dropped| Choice { added: named(added), dropped: named(dropped), is_privileged: false }.set();
        assert_eq!(set("", ""), 0xa804_25fb);
        assert_eq!(set("cap_sys_admin KILL", "chown kill"), 0xa824_25fa);
        assert_eq!(set("CAP_KILL", "all"), 1 << 5);
        assert_eq!(set("ALL", "ALL CHOWN"), ALL - 1);
        assert_eq!(names().filter_map(|name| bit(&name)).sum::<u64>(), ALL);
        assert!(["", "CAP_", "CAP_ALL", "CHOWN,KILL", "caé"].iter().all(|name| Named::default().add(name).is_none()));
    }
}
