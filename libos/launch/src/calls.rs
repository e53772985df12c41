//! Sets of system calls, and the text that names one, for `solo5-nabla build` and for programs alike.

use solo5_abi::linux::CALL_NAMES;

use crate::wire::Wire;

/// A call that is denied leaves its relatives, which do the same under other names. So each group is whole.
const GROUPS: &[(&str, &str)] = &[
    (
        "@open",
        "open creat openat openat2 open_by_handle_at open_tree open_tree_attr fsmount pidfd_getfd \
         shmat mq_open msgget msgsnd msgrcv msgctl \
         semget semop semtimedop semctl add_key request_key keyctl",
    ),
    (
        "@paths",
        "stat lstat newfstatat statx statfs access faccessat faccessat2 readlink readlinkat truncate chdir chroot \
         rename renameat renameat2 mkdir mkdirat rmdir link linkat unlink unlinkat symlink symlinkat mknod mknodat \
         chmod fchmodat fchmodat2 chown lchown fchownat utime utimes futimesat utimensat setxattr lsetxattr setxattrat \
         getxattr lgetxattr getxattrat listxattr llistxattr listxattrat removexattr lremovexattr removexattrat \
         file_getattr file_setattr inotify_add_watch name_to_handle_at mq_unlink mount umount2 pivot_root move_mount \
         mount_setattr fspick",
    ),
    ("@exec", "execve execveat"),
    ("@fork", "fork vfork clone clone3"),
    ("@network", "socket bind connect listen"),
    ("@signal", "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal"),
];

/// A process can always end, and return from a handler.
const NEVER_DENIED: [usize; 3] = [15, 60, 231];

/// Bit `n % 64` of word `n / 64` stands for call `n`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallSet(pub [u64; 8]);

#[derive(Debug, PartialEq, Eq)]
pub struct UnknownCall<'a>(pub &'a str);

impl core::fmt::Display for UnknownCall<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter) -> core::fmt::Result {
        write!(f, "{:?} is no system call; name calls as Linux does, or the groups @all", self.0)?;
        GROUPS.iter().try_for_each(|(name, _)| write!(f, ", {name}"))
    }
}

impl CallSet {
    #[inline]
    pub fn has(&self, number: u32) -> bool {
        self.0.get(number as usize / 64).is_some_and(|word| word >> (number % 64) & 1 != 0)
    }

    fn set(&mut self, number: usize, is_in: bool) {
        self.0[number / 64] = self.0[number / 64] & !(1 << (number % 64)) | u64::from(is_in) << (number % 64);
    }

    /// Adds those of `other` that can be denied.
    pub fn deny(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(word, more)| *word |= more);
        NEVER_DENIED.into_iter().for_each(|number| self.set(number, false));
    }

    /// Adds calls and groups, which commas or spaces part. One that follows a minus sign is taken out instead.
    pub fn apply<'a>(&mut self, list: &'a str) -> Result<(), UnknownCall<'a>> {
        for word in list.split(|it: char| it == ',' || it.is_whitespace()).filter(|word| !word.is_empty()) {
            let (name, is_in) = word.strip_prefix('-').map_or((word, true), |name| (name, false));
            if name == "@all" {
                self.0.fill(if is_in { u64::MAX } else { 0 });
                continue;
            }
            let members = GROUPS.iter().find(|(group, _)| *group == name).map_or(name, |(_, members)| members);
            for member in members.split(' ') {
                let number = CALL_NAMES.split_ascii_whitespace().position(|it| it == member && it != "-");
                self.set(number.ok_or(UnknownCall(word))?, is_in);
            }
        }
        Ok(())
    }
}

impl Wire for CallSet {
    fn put(&self, bytes: &mut alloc::vec::Vec<u8>) {
        self.0.iter().for_each(|word| word.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let mut set = Self::default();
        set.0.iter_mut().try_for_each(|word| u64::take(bytes).map(|taken| *word = taken))?;
        Some(set)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn denied(list: &str) -> Result<Vec<u32>, UnknownCall<'_>> {
        let (mut asked, mut set) = (CallSet::default(), CallSet::default());
        asked.apply(list)?;
        set.deny(&asked);
        Ok((0..1000).filter(|number| set.has(*number)).collect())
    }

    #[test]
    fn a_list_names_calls_and_groups_in_order() {
        assert_eq!(denied(" read,write  @exec,,\n-execve"), Ok(vec![0, 1, 322]));
        assert_eq!(denied("-read,read,@fork,-@fork"), Ok(vec![0]));
        assert_eq!(denied("exit,exit_group,rt_sigreturn"), Ok(vec![]));
        assert_eq!(denied("@all,-read").map(|all| (all.len(), all[0])), Ok((512 - 4, 1)));
    }

    #[test]
    fn every_group_holds_only_calls() {
        for (group, members) in GROUPS {
            assert_eq!(denied(group).map(|all| all.len()), Ok(members.split(' ').count()));
        }
    }

    #[test]
    fn an_unknown_word_is_named() {
        for word in ["opne", "@files", "-", "--", "-@", "Read"] {
            assert_eq!(denied(&format!("read,{word}")), Err(UnknownCall(word)));
        }
    }
}
