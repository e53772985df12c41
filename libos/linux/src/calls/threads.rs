//! Threads and futexes.

use linux_raw_sys::general::*;

use super::children::ADDRESSES_END;
use super::lacking;
use crate::arch::Bases;
use crate::futex::Futex;
use crate::time;
use crate::user::UserPtr;
use crate::{Errno, Result, task};

fn exit(status: i32) -> Result<()> {
    task::exit_thread(status as u8);
    Ok(())
}

fn set_tid_address(address: u64) -> Result<i32> {
    let thread = task::thread();
    thread.clear_on_exit.set(address);
    Ok(thread.id.get())
}

fn arch_prctl(option: u32, argument: u64) -> Result<()> {
    const SET_GS: u32 = 0x1001;
    const SET_FS: u32 = 0x1002;
    const GET_FS: u32 = 0x1003;
    const GET_GS: u32 = 0x1004;
    let bases = Bases::read();
    match option {
        SET_FS | SET_GS if argument >= ADDRESSES_END => return Err(Errno::EPERM),
        SET_FS => Bases { fs: argument, ..bases }.load(),
        SET_GS => Bases { gs: argument, ..bases }.load(),
        GET_FS => UserPtr::new(argument).write(bases.fs)?,
        GET_GS => UserPtr::new(argument).write(bases.gs)?,
        _ => return Err(Errno::EINVAL),
    }
    Ok(())
}

const ROBUST_HEAD_SIZE: usize = 24;

fn set_robust_list(head: u64, size: usize) -> Result<()> {
    (size == ROBUST_HEAD_SIZE).then(|| task::thread().robust_list.set(head)).ok_or(Errno::EINVAL)
}

fn get_robust_list(thread: i32, head: UserPtr<u64>, size: UserPtr<usize>) -> Result<()> {
    let thread = Some(task::find_thread(thread)?).filter(|it| it.process.is_open_to_caller()).ok_or(Errno::EPERM)?;
    head.write(thread.robust_list.get())?;
    size.write(ROBUST_HEAD_SIZE)
}

fn futex(
    word: UserPtr<u32>,
    operation: u32,
    value: u32,
    timeout: u64,
    other: UserPtr<u32>,
    third: u32,
) -> Result<usize> {
    let find = if operation & FUTEX_PRIVATE_FLAG != 0 { Futex::private } else { Futex::shared };
    let futex = find(word)?;
    let time = || UserPtr::new(timeout).read_unless_null()?.map(time::from_timespec).transpose();
    let deadline = |is_wall: bool| time().map(|time| move || if is_wall { time.and_then(time::on_wall) } else { time });
    let is_wall = operation & FUTEX_CLOCK_REALTIME != 0;
    // Asked to wake none, Linux wakes one.
    let [count, second_count] = [value, timeout as u32].map(|count| (count as i32).max(1) as usize);
    match operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) {
        FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if third == 0 => return Err(Errno::EINVAL),
        FUTEX_WAIT => {
            let deadline = time()?.and_then(time::after);
            futex.wait(value, u32::MAX, || deadline)?;
        }
        FUTEX_WAIT_BITSET => futex.wait(value, third, deadline(is_wall)?)?,
        command if is_wall && command != FUTEX_LOCK_PI2 => return Err(Errno::ENOSYS),
        FUTEX_WAKE => return Ok(futex.wake(count, u32::MAX)),
        FUTEX_WAKE_BITSET => return Ok(futex.wake(count, third)),
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE if (value as i32) < 0 || (timeout as i32) < 0 => return Err(Errno::EINVAL),
        FUTEX_CMP_REQUEUE if word.read()? != third => return Err(Errno::EAGAIN),
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
            let other = find(other)?;
            return Ok(futex.wake(value as usize, u32::MAX) + futex.requeue(timeout as u32 as usize, other));
        }
        FUTEX_WAKE_OP => {
            let other = find(other)?;
            let second_count = if operate(other, third)? { second_count } else { 0 };
            return Ok(futex.wake(count, u32::MAX) + other.wake(second_count, u32::MAX));
        }
        FUTEX_LOCK_PI => futex.lock(deadline(true)?)?,
        FUTEX_LOCK_PI2 => futex.lock(deadline(is_wall)?)?,
        FUTEX_TRYLOCK_PI => futex.try_lock()?,
        FUTEX_UNLOCK_PI => futex.unlock()?,
        _ => return lacking(__NR_futex, ", with this operation,"),
    }
    Ok(0)
}

/// Changes the word as `FUTEX_WAKE_OP` encodes it, and returns whether its old value passes the comparison.
fn operate(futex: Futex, encoded: u32) -> Result<bool> {
    let (operand, bound) = ((encoded as i32) << 8 >> 20, (encoded as i32) << 20 >> 20);
    let operand = if encoded >> 28 & FUTEX_OP_OPARG_SHIFT != 0 { 1 << (operand & 31) } else { operand };
    let changes: [fn(i32, i32) -> i32; 5] = [|_, b| b, i32::wrapping_add, |a, b| a | b, |a, b| a & !b, |a, b| a ^ b];
    let change = changes.get(encoded as usize >> 28 & 7).ok_or(Errno::ENOSYS)?;
    let old = futex.update(|old| change(old as i32, operand) as u32)? as i32;
    let passes = [old == bound, old != bound, old < bound, old <= bound, old > bound, old >= bound];
    passes.get(encoded as usize >> 24 & 15).copied().ok_or(Errno::ENOSYS)
}

/// A process's threads never run at once, so each already sees what the others have written.
fn membarrier(command: u32, flags: u32) -> Result<u32> {
    const QUERY: u32 = 0;
    const PRIVATE_EXPEDITED: u32 = 8;
    const REGISTER: u32 = 16;
    let process = task::process();
    let is_registered = &process.program.borrow().is_registered_for_barriers;
    match (command, flags) {
        (QUERY, 0) => return Ok(PRIVATE_EXPEDITED | REGISTER),
        (REGISTER, 0) => is_registered.set(true),
        (PRIVATE_EXPEDITED, 0) if is_registered.get() => {}
        (PRIVATE_EXPEDITED, 0) => return Err(Errno::EPERM),
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

calls! {
    __NR_exit => exit,
    __NR_set_tid_address => set_tid_address,
    __NR_arch_prctl => arch_prctl,
    __NR_set_robust_list => set_robust_list,
    __NR_get_robust_list => get_robust_list,
    __NR_futex => futex,
    __NR_membarrier => membarrier,
}
