//! Capabilities.

use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_LAST_CAP, CAP_SETPCAP};
use linux_raw_sys::prctl::*;

use super::Task;
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::security::{Capabilities, SecureBit};
use crate::{Errno, Result, task};

/// The effective, permitted and inheritable sets, 32 capabilities at a time.
type Part = [u32; 3];

fn replace(capabilities: Capabilities, task: &Task) {
    task.thread().change_credentials(|it| it.capabilities = capabilities);
}

/// How many parts its version has, and the thread.
fn read_header(header: UserPtr<[u32; 2]>, task: &Task) -> Result<(usize, i32)> {
    const VERSIONS: [u32; 3] = [0x1998_0330, 0x2007_1026, 0x2008_0522];
    let [version, thread] = header.read(task)?;
    if !VERSIONS.contains(&version) {
        header.cast().write(VERSIONS[2], task)?;
        return Err(Errno::EINVAL);
    }
    Ok((if version == VERSIONS[0] { 1 } else { 2 }, thread.cast_signed()))
}

/// Their part of `prctl`. Any other option is `EINVAL`.
pub fn control(option: u32, first: u64, second: u64, task: &Task) -> Result<u64> {
    const KEEP_CAPS: u8 = SecureBit::KeepCaps as u8;
    let mut it = task.credentials().capabilities;
    let bit = |number: u64| (number <= CAP_LAST_CAP.into()).then(|| 1u64 << number).ok_or(Errno::EINVAL);
    match (option, u32::try_from(first).unwrap_or(u32::MAX)) {
        (PR_GET_KEEPCAPS, _) => return Ok(it.is_set(SecureBit::KeepCaps).into()),
        (PR_GET_SECUREBITS, _) => return Ok(it.secure_bits.into()),
        (PR_CAPBSET_READ, _) => return Ok((it.bounding & bit(first)? != 0).into()),
        (PR_CAP_AMBIENT, PR_CAP_AMBIENT_IS_SET) => return Ok((it.ambient & bit(second)? != 0).into()),
        (PR_SET_KEEPCAPS, 0 | 1) if it.secure_bits & KEEP_CAPS << 1 != 0 => return Err(Errno::EPERM),
        (PR_SET_KEEPCAPS, 0) => it.secure_bits &= !KEEP_CAPS,
        (PR_SET_KEEPCAPS, 1) => it.secure_bits |= KEEP_CAPS,
        (PR_CAPBSET_DROP | PR_SET_SECUREBITS, _) if !it.has(CAP_SETPCAP) => return Err(Errno::EPERM),
        (PR_SET_SECUREBITS, _) => it = it.with_secure_bits(first.try_into().or(Err(Errno::EPERM))?)?,
        (PR_CAPBSET_DROP, _) => it.bounding &= !bit(first)?,
        (PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE)
            if it.permitted & it.inheritable & bit(second)? == 0 || it.is_set(SecureBit::NoAmbientRaise) =>
        {
            return Err(Errno::EPERM);
        }
        (PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE) => it.ambient |= bit(second)?,
        (PR_CAP_AMBIENT, PR_CAP_AMBIENT_LOWER) => it.ambient &= !bit(second)?,
        (PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL) => it.ambient = 0,
        _ => return Err(Errno::EINVAL),
    }
    replace(it, task);
    Ok(0)
}

impl Task {
    fn capget(&mut self, header: UserPtr<[u32; 2]>, data: UserPtr<Part>) -> Result<()> {
        let (count, thread) = match read_header(header, self) {
            // A null pointer only asks for the version.
            Ok(_) | Err(Errno::EINVAL) if data.is_null() => return Ok(()),
            header => header?,
        };
        if thread < 0 {
            return Err(Errno::EINVAL);
        }
        let it = task::find_thread_or_zombie(thread, self)?.credentials.read(self).capabilities;
        let part = |index: usize| {
            [it.effective, it.permitted, it.inheritable].map(|set: u64| (set >> (32 * index)).low_bits::<u32>())
        };
        data.write_slice(&(0..count).map(part).collect::<Vec<_>>(), self)
    }

    fn capset(&mut self, header: UserPtr<[u32; 2]>, data: UserPtr<Part>) -> Result<()> {
        let (count, thread) = read_header(header, self)?;
        if thread != 0 && thread != self.thread().id.get() {
            return Err(Errno::EPERM);
        }
        let parts = data.read_vec(count, self)?;
        let sets = [0, 1, 2].map(|index| parts.iter().rev().fold(0, |set, part| set << 32 | u64::from(part[index])));
        self.credentials().capabilities.with_sets(sets).map(|it| replace(it, self))
    }
}

calls! {
    __NR_capget => Task::capget,
    __NR_capset => Task::capset,
}
