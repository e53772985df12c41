//! The `prctl` that `libos/include/nabla_sandbox.h` wraps.

use alloc::string::String;
use alloc::vec::Vec;

use libos_launch::CallSet;

use super::Task;
use crate::fs::log;
use crate::memory::USER_END;
use crate::memory::user::{UserPtr, UserString};
use crate::mm::Portion;
use crate::platform::convert::to_usize;
use crate::platform::plain;
use crate::task::{sandbox, trace};
use crate::{Errno, Result};

/// Far from Linux's own options, so that Linux refuses it. The operations' numbers version the structures.
pub const PR_NABLA_SANDBOX: u32 = u32::from_be_bytes(*b"NSBX");
const NAME_CALLS: u64 = 1;
const CHECK: u64 = 2;
const ENTER: u64 = 3;

const LONGEST_LIST: usize = 16 << 10;
const MOST_PORTIONS: u64 = 1024;

/// `struct nabla_sandbox`
#[derive(Clone, Copy)]
#[repr(C)]
struct Wanted {
    denied: [u64; 8],
    memory: u64,
    memory_count: u64,
}
plain!(Wanted);

pub fn control(operation: u64, address: u64, list: u64, task: &mut Task) -> Result<()> {
    let wanted = UserPtr::<Wanted>::new(address).read(task)?;
    let mut denied = CallSet(wanted.denied);
    match operation {
        NAME_CALLS => {
            let list = Some(UserString(list).read(LONGEST_LIST, task)?).filter(|list| list.len() < LONGEST_LIST);
            let list = String::from_utf8(list.ok_or(Errno::E2BIG)?).or(Err(Errno::EINVAL))?;
            denied.apply(&list).or(Err(Errno::EINVAL))?;
            UserPtr::new(address).write(denied.0, task)
        }
        CHECK => task.process().memory.check_portions(&read_portions(&wanted, task)?, task),
        ENTER => sandbox::enter(&denied, &read_portions(&wanted, task)?, task),
        _ => Err(Errno::EINVAL),
    }
}

fn read_portions(wanted: &Wanted, task: &Task) -> Result<Vec<Portion>> {
    if wanted.memory_count > MOST_PORTIONS {
        return Err(Errno::E2BIG);
    }
    let read = |index| {
        let [start, size, kind] = UserPtr::<[u64; 3]>::new(wanted.memory).at(index).read(task)?;
        let range = start..start.checked_add(size).filter(|end| *end <= USER_END).ok_or(Errno::ENOMEM)?;
        Ok(match kind {
            1 => Portion::Copy(range),
            2 => Portion::Share(range),
            3 => Portion::Zeroes(range),
            4 => Portion::Nothing(range),
            _ => return Err(Errno::EINVAL),
        })
    };
    (0..to_usize(wanted.memory_count)).map(read).collect()
}

/// Fails with `EPERM`, and says so the first time.
#[cold]
pub fn deny(number: u32, task: &Task) -> Result<u64> {
    if sandbox::note_denial(number, task) {
        log!(task, "a sandboxed process is denied {}, and gets EPERM", trace::name(number));
    }
    Err(Errno::EPERM)
}
