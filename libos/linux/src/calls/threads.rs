//! Threads and futexes.

use linux_raw_sys::general::*;

use super::lacking;
use crate::arch::Bases;
use crate::futex::Futex;
use crate::time::{self, Deadline};
use crate::user::UserPtr;
use crate::{Errno, Result, task};

/// Above this an address can't be loaded into a segment's base.
const ADDRESSES_END: u64 = (1 << 47) - 4096;

struct Cloning {
    flags: u64,
    stack: u64,
    parent_id: UserPtr<i32>,
    child_id: UserPtr<i32>,
    thread_pointer: u64,
}

fn start_thread(number: u32, cloning: Cloning) -> Result<i32> {
    const NEEDED: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
    const OPTIONAL: u32 =
        CLONE_SYSVSEM | CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID | CLONE_DETACHED;
    let has = |flag: u32| cloning.flags & u64::from(flag) != 0;
    if !has(CLONE_THREAD) {
        return lacking(number, ", for a new process,");
    } else if cloning.flags & !u64::from(OPTIONAL | CLONE_IO | CSIGNAL) != NEEDED.into() {
        return Err(Errno::EINVAL);
    } else if has(CLONE_SETTLS) && cloning.thread_pointer >= ADDRESSES_END {
        return Err(Errno::EPERM);
    }
    let child = task::clone_thread(cloning.stack, has(CLONE_SETTLS).then_some(cloning.thread_pointer))?;
    for (flag, place) in [(CLONE_PARENT_SETTID, cloning.parent_id), (CLONE_CHILD_SETTID, cloning.child_id)] {
        if has(flag) {
            _ = place.write(child.id.get());
        }
    }
    if has(CLONE_CHILD_CLEARTID) {
        child.clear_on_exit.set(cloning.child_id.0);
    }
    Ok(child.id.get())
}

fn clone(flags: u32, stack: u64, parent_id: UserPtr<i32>, child_id: UserPtr<i32>, thread_pointer: u64) -> Result<i32> {
    start_thread(__NR_clone, Cloning { flags: flags.into(), stack, parent_id, child_id, thread_pointer })
}

fn clone3(arguments: UserPtr<[u64; 8]>, size: usize) -> Result<i32> {
    if size < CLONE_ARGS_SIZE_VER0 as usize {
        return Err(Errno::EINVAL);
    }
    let [flags, _, child_id, parent_id, _, stack, stack_size, thread_pointer] = arguments.read()?;
    let (parent_id, child_id) = (UserPtr::new(parent_id), UserPtr::new(child_id));
    start_thread(
        __NR_clone3,
        Cloning { flags, stack: stack.wrapping_add(stack_size), parent_id, child_id, thread_pointer },
    )
}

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
    head.write(task::find_thread(thread)?.robust_list.get())?;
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
    let deadline = |is_wall: bool| -> Result<Deadline> {
        Ok(time()?.map(|time| if is_wall { time::wall_to_monotonic(time) } else { time }))
    };
    let is_wall = operation & FUTEX_CLOCK_REALTIME != 0;
    // Asked to wake none, Linux wakes one.
    let [count, second_count] = [value, timeout as u32].map(|count| (count as i32).max(1) as usize);
    match operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) {
        FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if third == 0 => return Err(Errno::EINVAL),
        FUTEX_WAIT => futex.wait(value, u32::MAX, time()?.and_then(time::after))?,
        FUTEX_WAIT_BITSET => futex.wait(value, third, deadline(is_wall)?)?,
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
            let second_count = if operate(other.word, third)? { second_count } else { 0 };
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
fn operate(word: UserPtr<u32>, encoded: u32) -> Result<bool> {
    let (operand, bound) = ((encoded as i32) << 8 >> 20, (encoded as i32) << 20 >> 20);
    let operand = if encoded >> 28 & FUTEX_OP_OPARG_SHIFT != 0 { 1 << (operand & 31) } else { operand };
    let old = word.read()? as i32;
    let new = [operand, old.wrapping_add(operand), old | operand, old & !operand, old ^ operand];
    word.write(*new.get(encoded as usize >> 28 & 7).ok_or(Errno::ENOSYS)? as u32)?;
    let passes = [old == bound, old != bound, old < bound, old <= bound, old > bound, old >= bound];
    passes.get(encoded as usize >> 24 & 15).copied().ok_or(Errno::ENOSYS)
}

/// A process's threads never run at once, so each already sees what the others have written.
fn membarrier(command: u32) -> Result<u32> {
    /// The global and the private barriers, and registering for them.
    const COMMANDS: u32 = 0x1f;
    match command {
        0 => Ok(COMMANDS),
        _ if command.is_power_of_two() && command & COMMANDS != 0 => Ok(0),
        _ => Err(Errno::EINVAL),
    }
}

calls! {
    __NR_clone => clone,
    __NR_clone3 => clone3,
    __NR_exit => exit,
    __NR_set_tid_address => set_tid_address,
    __NR_arch_prctl => arch_prctl,
    __NR_set_robust_list => set_robust_list,
    __NR_get_robust_list => get_robust_list,
    __NR_futex => futex,
    __NR_membarrier => membarrier,
}
