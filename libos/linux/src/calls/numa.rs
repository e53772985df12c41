//! NUMA policies, as on a machine with one node.

use alloc::rc::Rc;

use linux_raw_sys::general::CAP_SYS_NICE;

use super::Task;
use crate::memory::user::UserPtr;
use crate::memory::{self, Access, PAGE, PAGE_SIZE};
use crate::mm::Policy;
use crate::task::{self, Thread};
use crate::{Errno, Result};

const DEFAULT: u16 = 0;
const PREFERRED: u16 = 1;
const BIND: u16 = 2;
const INTERLEAVE: u16 = 3;
const LOCAL: u16 = 4;
const PREFERRED_MANY: u16 = 5;
/// The flags of a mode.
const BALANCING: u16 = 1 << 13;
const RELATIVE: u16 = 1 << 14;
const STATIC: u16 = 1 << 15;
const MODE_FLAGS: u16 = BALANCING | RELATIVE | STATIC;

/// The flags of `mbind` and `move_pages`.
const STRICT: u32 = 1;
const MOVE: u32 = 2;
const MOVE_ALL: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Nodes {
    None,
    /// Ours, and perhaps others.
    Ours,
    Others,
}

/// As on Linux, the mask has one bit less than `limit`.
fn read_nodes(mask: UserPtr<u64>, limit: usize, task: &Task) -> Result<Nodes> {
    let bits = limit.wrapping_sub(1);
    if mask.is_null() || bits == 0 {
        return Ok(Nodes::None);
    } else if bits > 8 * PAGE_SIZE {
        return Err(Errno::EINVAL);
    }
    let mut words = mask.read_vec(bits.div_ceil(64), task)?;
    words[(bits - 1) / 64] &= u64::MAX >> (63 - (bits - 1) % 64);
    Ok(match words[0] & 1 {
        1 => Nodes::Ours,
        _ if words.iter().all(|&word| word == 0) => Nodes::None,
        _ => Nodes::Others,
    })
}

fn read_policy(mode: u32, mask: UserPtr<u64>, limit: usize, task: &Task) -> Result<Policy> {
    let mode = u16::try_from(mode).or(Err(Errno::EINVAL))?;
    let (kind, flags) = (mode & !MODE_FLAGS, mode & MODE_FLAGS);
    if kind > PREFERRED_MANY
        || flags & (STATIC | RELATIVE) == STATIC | RELATIVE
        || flags & BALANCING != 0 && kind != BIND
    {
        return Err(Errno::EINVAL);
    }
    match (kind, read_nodes(mask, limit, task)?) {
        (DEFAULT, Nodes::None) => Ok(Policy::default()),
        (PREFERRED | LOCAL, Nodes::None) if flags == 0 => Ok(Policy { mode: LOCAL }),
        (DEFAULT | LOCAL, _) | (_, Nodes::None) => Err(Errno::EINVAL),
        // Relative numbers wrap around.
        (_, Nodes::Others) if flags & RELATIVE == 0 => Err(Errno::EINVAL),
        _ => Ok(Policy { mode }),
    }
}

fn check_move_flags(flags: u32, known: u32, task: &Task) -> Result<()> {
    match flags {
        _ if flags & !known != 0 => Err(Errno::EINVAL),
        _ if flags & MOVE_ALL != 0 && !task.credentials().can(CAP_SYS_NICE) => Err(Errno::EPERM),
        _ => Ok(()),
    }
}

fn find(id: i32, task: &Task) -> Result<Rc<Thread>> {
    Some(task::find_thread(id, task)?).filter(|thread| thread.admits_tracer(task)).ok_or(Errno::EPERM)
}

impl Task {
    fn set_mempolicy(&mut self, mode: u32, mask: UserPtr<u64>, limit: usize) -> Result<()> {
        read_policy(mode, mask, limit, self).map(|policy| self.thread().memory_policy.set(policy))
    }

    fn get_mempolicy(
        &mut self,
        to: UserPtr<u32>,
        mask: UserPtr<u64>,
        limit: usize,
        address: u64,
        flags: u32,
    ) -> Result<()> {
        const NODE: u32 = 1;
        const ADDRESS: u32 = 2;
        const ALLOWED: u32 = 4;
        const NODE_OF_ADDRESS: u32 = NODE | ADDRESS;
        if !mask.is_null() && !(1..=8 * PAGE_SIZE + 1).contains(&limit) {
            return Err(Errno::EINVAL);
        }
        let (space, own) = (&self.process().memory, self.thread().memory_policy.get());
        let (answer, mode) = match flags {
            ALLOWED => (0, BIND),
            ADDRESS => space.policy_at(address, self).map(|it| (it.mode, it.mode))?,
            NODE_OF_ADDRESS => {
                let (policy, start) = (space.policy_at(address, self)?, address & !(PAGE - 1));
                space.populate(&(start..start + PAGE), Access::Read, self).or(Err(Errno::EFAULT))?;
                (0, policy.mode)
            }
            0 if address == 0 => (own.mode, own.mode),
            NODE if address == 0 && own.mode & !MODE_FLAGS == INTERLEAVE => (0, own.mode),
            _ => return Err(Errno::EINVAL),
        };
        to.write_unless_null(answer.into(), self)?;
        let mut words = alloc::vec![0; if mask.is_null() { 0 } else { (limit - 1).div_ceil(64) }];
        words.iter_mut().take(1).for_each(|first| *first = (!matches!(mode, DEFAULT | LOCAL)).into());
        mask.write_slice(&words, self)
    }

    fn mbind(
        &mut self,
        start: u64,
        length: u64,
        mode: u32,
        mask: UserPtr<u64>,
        limit: usize,
        flags: u32,
    ) -> Result<()> {
        let policy = read_policy(mode, mask, limit, self)?;
        check_move_flags(flags, STRICT | MOVE | MOVE_ALL, self)?;
        let end = length.checked_next_multiple_of(PAGE).and_then(|length| start.checked_add(length));
        let end = end.filter(|_| start.is_multiple_of(PAGE)).ok_or(Errno::EINVAL)?;
        memory::ensure_room_for_records(0, self)?;
        self.process().memory.set_policy(&(start..end), policy, self)
    }

    /// Returns how many pages could not be moved.
    fn migrate_pages(&mut self, id: i32, limit: usize, from: UserPtr<u64>, to: UserPtr<u64>) -> Result<usize> {
        let to = read_nodes(from, limit, self).and_then(|_| read_nodes(to, limit, self))?;
        match find(id, self).map(|_| to)? {
            Nodes::Ours => Ok(0),
            Nodes::Others if !self.credentials().can(CAP_SYS_NICE) => Err(Errno::EPERM),
            _ => Err(Errno::EINVAL),
        }
    }

    fn move_pages(
        &mut self,
        id: i32,
        count: usize,
        pages: UserPtr<u64>,
        nodes: UserPtr<i32>,
        statuses: UserPtr<i32>,
        flags: u32,
    ) -> Result<()> {
        check_move_flags(flags, MOVE | MOVE_ALL, self)?;
        let space = &find(id, self)?.process.memory;
        for index in 0..count {
            let page = pages.at(index).read(self)? & !(PAGE - 1);
            if !nodes.is_null() && nodes.at(index).read(self)? != 0 {
                return Err(Errno::ENODEV);
            }
            let error = match space.policy_at(page, self) {
                Ok(_) if space.is_resident(page, self) => 0,
                found => found.err().unwrap_or(Errno::ENOENT).0,
            };
            statuses.at(index).write(-i32::from(error), self)?;
        }
        Ok(())
    }
}

calls! {
    __NR_set_mempolicy => Task::set_mempolicy,
    __NR_get_mempolicy => Task::get_mempolicy,
    __NR_mbind => Task::mbind,
    __NR_migrate_pages => Task::migrate_pages,
    __NR_move_pages => Task::move_pages,
}
