//! Threads and futexes.

use alloc::vec::Vec;

use linux_raw_sys::general::*;

use super::children::ADDRESSES_END;
use super::{Task, lacking};
use crate::memory::user::UserPtr;
use crate::platform::arch::Bases;
use crate::platform::convert::Integer;
use crate::sched::{time, vcpu};
use crate::task::futex::Futex;
use crate::{Errno, Result, task};

const ROBUST_HEAD_SIZE: usize = 24;

/// Changes the word as `FUTEX_WAKE_OP` encodes it, and returns whether its old value passes the comparison.
fn operate(futex: Futex, encoded: u32, task: &mut Task) -> Result<bool> {
    let (operand, bound) = (encoded.cast_signed() << 8 >> 20, encoded.cast_signed() << 20 >> 20);
    let operand = if encoded >> 28 & FUTEX_OP_OPARG_SHIFT != 0 { 1 << (operand & 31) } else { operand };
    let changes: [fn(i32, i32) -> i32; 5] = [|_, b| b, i32::wrapping_add, |a, b| a | b, |a, b| a & !b, |a, b| a ^ b];
    let change = changes.get(encoded as usize >> 28 & 7).ok_or(Errno::ENOSYS)?;
    let old = futex.update(task, |old, _| change(old.cast_signed(), operand).cast_unsigned())?.cast_signed();
    let passes = [old == bound, old != bound, old < bound, old <= bound, old > bound, old >= bound];
    passes.get(encoded as usize >> 24 & 15).copied().ok_or(Errno::ENOSYS)
}

impl Task {
    fn exit(&mut self, status: i32) -> Result<()> {
        task::exit_thread(status.low_bits::<u8>(), self);
        Ok(())
    }

    fn set_tid_address(&mut self, address: u64) -> Result<i32> {
        let thread = self.thread();
        thread.clear_on_exit.set(address);
        Ok(thread.id.get())
    }

    fn arch_prctl(&mut self, option: u32, argument: u64) -> Result<u32> {
        const SET_GS: u32 = 0x1001;
        const SET_FS: u32 = 0x1002;
        const GET_FS: u32 = 0x1003;
        const GET_GS: u32 = 0x1004;
        const GET_CPUID: u32 = 0x1011;
        const SET_CPUID: u32 = 0x1012;
        let bases = Bases::read();
        match option {
            SET_FS | SET_GS if argument >= ADDRESSES_END => return Err(Errno::EPERM),
            SET_FS => Bases { fs: argument, ..bases }.load(),
            SET_GS => Bases { gs: argument, ..bases }.load(),
            GET_FS => UserPtr::new(argument).write(bases.fs, self)?,
            GET_GS => UserPtr::new(argument).write(bases.gs, self)?,
            // As on a processor that can't make the instruction fault.
            GET_CPUID => return Ok(1),
            SET_CPUID => return Err(Errno::ENODEV),
            _ => return Err(Errno::EINVAL),
        }
        Ok(0)
    }

    fn set_robust_list(&mut self, head: u64, size: usize) -> Result<()> {
        (size == ROBUST_HEAD_SIZE).then(|| self.thread().robust_list.set(head)).ok_or(Errno::EINVAL)
    }

    fn get_robust_list(&mut self, thread: i32, head: UserPtr<u64>, size: UserPtr<usize>) -> Result<()> {
        let thread = Some(task::find_thread(thread, self)?)
            .filter(|it| it.process.is_open_to_caller(self))
            .ok_or(Errno::EPERM)?;
        head.write(thread.robust_list.get(), self)?;
        size.write(ROBUST_HEAD_SIZE, self)
    }

    fn futex(
        &mut self,
        word: UserPtr<u32>,
        operation: u32,
        value: u32,
        timeout: u64,
        other: UserPtr<u32>,
        third: u32,
    ) -> Result<usize> {
        let is_private = operation & FUTEX_PRIVATE_FLAG != 0;
        let find =
            |word, task: &mut Task| if is_private { Futex::private(word, task) } else { Futex::shared(word, task) };
        let futex = find(word, self)?;
        let time = |task: &Task| UserPtr::new(timeout).read_unless_null(task)?.map(time::from_timespec).transpose();
        let deadline = |is_wall: bool, task: &Task| {
            let time = time(task)?;
            Ok(move |task: &task::Context| if is_wall { time.and_then(|time| time::on_wall(time, task)) } else { time })
        };
        let is_wall = operation & FUTEX_CLOCK_REALTIME != 0;
        // Asked to wake none, Linux wakes one.
        let [count, second_count] =
            [value, timeout.low_bits::<u32>()].map(|count| count.cast_signed().max(1).saturate::<usize>());
        match operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME) {
            FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if third == 0 => return Err(Errno::EINVAL),
            FUTEX_WAIT => {
                let deadline = time(self)?.and_then(|it| time::after(it, self));
                futex.wait(value, u32::MAX, self, |_| deadline)?;
            }
            FUTEX_WAIT_BITSET => {
                deadline(is_wall, self).and_then(|deadline| futex.wait(value, third, self, deadline))?
            }
            command if is_wall && command != FUTEX_LOCK_PI2 => return Err(Errno::ENOSYS),
            FUTEX_WAKE => return Ok(futex.wake(count, u32::MAX, self)),
            FUTEX_WAKE_BITSET => return Ok(futex.wake(count, third, self)),
            FUTEX_REQUEUE | FUTEX_CMP_REQUEUE if value.cast_signed() < 0 || timeout.low_bits::<i32>() < 0 => {
                return Err(Errno::EINVAL);
            }
            FUTEX_CMP_REQUEUE if word.read(self)? != third => return Err(Errno::EAGAIN),
            FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
                let other = find(other, self)?;
                return Ok(futex.wake(value as usize, u32::MAX, self)
                    + futex.requeue(timeout.low_bits::<u32>() as usize, other, self));
            }
            FUTEX_WAKE_OP => {
                let other = find(other, self)?;
                let second_count = if operate(other, third, self)? { second_count } else { 0 };
                return Ok(futex.wake(count, u32::MAX, self) + other.wake(second_count, u32::MAX, self));
            }
            FUTEX_LOCK_PI => deadline(true, self).and_then(|deadline| futex.lock(self, deadline))?,
            FUTEX_LOCK_PI2 => deadline(is_wall, self).and_then(|deadline| futex.lock(self, deadline))?,
            FUTEX_TRYLOCK_PI => futex.try_lock(self)?,
            FUTEX_UNLOCK_PI => futex.unlock(self)?,
            _ => return lacking(__NR_futex, ", with this operation,", self),
        }
        Ok(0)
    }

    fn futex_waitv(
        &mut self,
        list: UserPtr<[u64; 3]>,
        count: u32,
        flags: u32,
        end: UserPtr<timespec>,
        clock: u32,
    ) -> Result<usize> {
        let has_clock = end.is_null() || matches!(clock, CLOCK_REALTIME | CLOCK_MONOTONIC);
        if flags != 0 || list.is_null() || !(1..=FUTEX_WAITV_MAX).contains(&count) || !has_clock {
            return Err(Errno::EINVAL);
        }
        let (end, mut futexes) = (end.read_unless_null(self)?.map(time::from_timespec).transpose()?, Vec::new());
        for [value, address, flags] in list.read_vec(count as usize, self)? {
            let (word, value) = (UserPtr::new(address), u32::try_from(value).or(Err(Errno::EINVAL))?);
            futexes.push(match flags ^ u64::from(FUTEX2_SIZE_U32) {
                0 => (Futex::shared(word, self)?, value),
                rest if rest == FUTEX2_PRIVATE.into() => (Futex::private(word, self)?, value),
                _ => return Err(Errno::EINVAL),
            });
        }
        let on_wall = |task: &task::Context| end.and_then(|end| time::on_wall(end, task));
        task::futex::wait_for_any(&futexes, self, |task| if clock == CLOCK_REALTIME { on_wall(task) } else { end })
    }

    /// Taking the kernel lock is a barrier, so it waits until the virtual processors concerned have done that.
    fn membarrier(&mut self, command: u32, flags: u32) -> Result<u32> {
        const QUERY: u32 = 0;
        const GLOBAL: u32 = 1;
        /// Each of these has a command that registers for it, which is the next bit.
        const GLOBAL_EXPEDITED: u32 = 2;
        const PRIVATE: u32 = 8 | 32;
        const REGISTER: u32 = (GLOBAL_EXPEDITED | PRIVATE) << 1;
        let process = self.process();
        let registered = process.program.read(self).barriers.get();
        match command {
            _ if flags != 0 || command.count_ones() > 1 => return Err(Errno::EINVAL),
            QUERY => return Ok(GLOBAL | GLOBAL_EXPEDITED | PRIVATE | REGISTER),
            GLOBAL | GLOBAL_EXPEDITED => vcpu::Grace::of_guest(self).wait(self),
            _ if command & REGISTER != 0 => process.program.read(self).barriers.set(registered | command >> 1),
            _ if command & registered != 0 => vcpu::Grace::begin(self).wait(self),
            _ => return Err(if command & PRIVATE != 0 { Errno::EPERM } else { Errno::EINVAL }),
        }
        Ok(0)
    }
}

calls! {
    __NR_exit => Task::exit,
    __NR_set_tid_address => Task::set_tid_address,
    __NR_arch_prctl => Task::arch_prctl,
    __NR_set_robust_list => Task::set_robust_list,
    __NR_get_robust_list => Task::get_robust_list,
    __NR_futex => Task::futex,
    __NR_futex_waitv => Task::futex_waitv,
    __NR_membarrier => Task::membarrier,
}
