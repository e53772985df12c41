//! Capabilities.

use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_LAST_CAP, CAP_SETPCAP};
use linux_raw_sys::prctl::*;

use crate::task::{self, Capabilities, SecureBit};
use crate::user::UserPtr;
use crate::{Errno, Result};

/// The effective, permitted and inheritable sets, 32 capabilities at a time.
type Part = [u32; 3];

fn replace(capabilities: Capabilities) {
    task::thread().change_credentials(|it| it.capabilities = capabilities);
}

/// How many parts its version has, and the thread.
fn read_header(header: UserPtr<[u32; 2]>) -> Result<(usize, i32)> {
    const VERSIONS: [u32; 3] = [0x1998_0330, 0x2007_1026, 0x2008_0522];
    let [version, thread] = header.read()?;
    if !VERSIONS.contains(&version) {
        header.cast().write(VERSIONS[2])?;
        return Err(Errno::EINVAL);
    }
    Ok((if version == VERSIONS[0] { 1 } else { 2 }, thread as i32))
}

fn capget(header: UserPtr<[u32; 2]>, data: UserPtr<Part>) -> Result<()> {
    let (count, thread) = match read_header(header) {
        // A null pointer only asks for the version.
        Ok(_) | Err(Errno::EINVAL) if data.is_null() => return Ok(()),
        header => header?,
    };
    let it = task::find_thread(thread)?.credentials.borrow().capabilities;
    let part = |index| [it.effective, it.permitted, it.inheritable].map(|set| (set >> (32 * index)) as u32);
    data.write_slice(&(0..count).map(part).collect::<Vec<_>>())
}

fn capset(header: UserPtr<[u32; 2]>, data: UserPtr<Part>) -> Result<()> {
    let (count, thread) = read_header(header)?;
    if thread != 0 && thread != task::thread().id.get() {
        return Err(Errno::EPERM);
    }
    let parts = data.read_vec(count)?;
    let sets = [0, 1, 2].map(|index| parts.iter().rev().fold(0, |set, part| set << 32 | u64::from(part[index])));
    task::credentials().capabilities.with_sets(sets).map(replace)
}

/// Their part of `prctl`. Any other option is `EINVAL`.
pub fn control(option: u32, first: u64, second: u64) -> Result<u64> {
    const KEEP_CAPS: u8 = SecureBit::KeepCaps as u8;
    let mut it = task::credentials().capabilities;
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
    replace(it);
    Ok(0)
}

calls! {
    __NR_capget => capget,
    __NR_capset => capset,
}
