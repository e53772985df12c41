//! What an administrator asks of the machine. A guest gets the answers of a container: its clock is the host's, and a
//! reboot ends it.

use linux_raw_sys::general::{
    CAP_SYS_ADMIN, CAP_SYS_BOOT, CAP_SYS_TTY_CONFIG, CAP_SYSLOG, CLOCK_REALTIME, SIGHUP, SIGINT, timeval,
};

use super::Task;
use crate::memory::user::{UserPtr, UserString};
use crate::platform::convert::Integer;
use crate::platform::{Plain, plain};
use crate::procfs::FILE_SYSTEMS;
use crate::sched::time;
use crate::task::clock::Clock;
use crate::task::{self, Ending};
use crate::{Errno, Result, fs, sched, tty};

/// Linux's `struct timex`. Its fields of 32 bits are padded to 64.
#[derive(Clone, Copy)]
#[repr(C)]
struct Discipline {
    modes: [u32; 2],
    offset_and_frequency: [i64; 2],
    errors: [i64; 2],
    status: i64,
    time_constant: i64,
    precision: i64,
    tolerance: i64,
    time: timeval,
    tick: i64,
    rest: [i64; 14],
}
plain!(Discipline);

const _: () = assert!(size_of::<Discipline>() == 208);

impl Task {
    /// Nothing tells a guest how well the host keeps time, so it reports a clock that nobody has synchronized.
    fn clock_adjtime(&mut self, clock: i32, at: UserPtr<Discipline>) -> Result<u32> {
        const ADJ_ADJTIME: u32 = 0x8000;
        const ADJ_OFFSET_SS_READ: u32 = 0xa001;
        const STA_UNSYNC: i64 = 0x40;
        const TIME_ERROR: u32 = 5;
        let modes = at.read(self)?.modes;
        if clock != CLOCK_REALTIME.cast_signed() {
            return Clock::from_id(clock, self).and(Err(Errno::EOPNOTSUPP));
        } else if modes[0] & (ADJ_ADJTIME | 1) == ADJ_ADJTIME {
            return Err(Errno::EINVAL);
        } else if !matches!(modes[0], 0 | ADJ_OFFSET_SS_READ) {
            return Err(Errno::EPERM);
        }
        let state = Discipline {
            modes,
            errors: [16_000_000; 2],
            status: STA_UNSYNC,
            time_constant: 2,
            precision: 1,
            tolerance: 500 << 16,
            time: time::to_timeval(time::wall(self)),
            tick: (time::CLOCK_TICK / time::MICROSECOND).cast_signed(),
            ..Discipline::zeroed()
        };
        at.write(state, self).map(|()| TIME_ERROR)
    }

    /// The library OS's messages go to the host's stderr, so this log stays empty.
    fn syslog(&mut self, action: i32, buffer: UserPtr, length: i32) -> Result<usize> {
        const READ: i32 = 2;
        const READ_ALL: i32 = 3;
        const READ_AND_CLEAR: i32 = 4;
        const CONSOLE_OFF: i32 = 6;
        const CONSOLE_ON: i32 = 7;
        const CONSOLE_LEVEL: i32 = 8;
        const SIZE: i32 = 10;
        let (caller, console) = (self.credentials(), &self.procfs().console);
        if !matches!(action, READ_ALL | SIZE) && !caller.can(CAP_SYSLOG) && !caller.can(CAP_SYS_ADMIN) {
            return Err(Errno::EPERM);
        }
        match action {
            READ..=READ_AND_CLEAR if buffer.is_null() || length < 0 => return Err(Errno::EINVAL),
            READ if length > 0 => loop {
                sched::sleep(None, self)?;
            },
            CONSOLE_OFF | CONSOLE_ON => console.is_off.set(action == CONSOLE_OFF),
            CONSOLE_LEVEL => console.set_level(length)?,
            SIZE => return Ok(1 << 14),
            0..SIZE => {}
            _ => return Err(Errno::EINVAL),
        }
        Ok(0)
    }

    /// As in a PID namespace, the first process dies by a signal that says which it was.
    fn reboot(&mut self, first: u32, second: u32, command: u32) -> Result<()> {
        const RESTARTS: [u32; 2] = [0x0123_4567, 0xa1b2_c3d4];
        const HALTS: [u32; 2] = [0xcdef_0123, 0x4321_fedc];
        let is_meant = first == 0xfee1_dead && [0x2812_1969, 0x0512_1996, 0x1604_1998, 0x2011_2000].contains(&second);
        let signal = match command {
            _ if !self.credentials().can(CAP_SYS_BOOT) => return Err(Errno::EPERM),
            _ if is_meant && RESTARTS.contains(&command) => SIGHUP,
            _ if is_meant && HALTS.contains(&command) => SIGINT,
            _ => return Err(Errno::EINVAL),
        };
        task::end_process(&task::first_process(self), Ending::Killed(signal), self);
        task::exit_process(0, self);
        Ok(())
    }

    fn vhangup(&mut self) -> Result<()> {
        self.credentials().can(CAP_SYS_TTY_CONFIG).then(|| tty::hang_up_controlling(self)).ok_or(Errno::EPERM)
    }

    fn sysfs(&mut self, option: i32, argument: u64, to: UserPtr) -> Result<usize> {
        match option {
            1 => {
                let wanted = UserString(argument).read_path(self)?;
                FILE_SYSTEMS.iter().position(|name| name.as_bytes() == wanted).ok_or(Errno::EINVAL)
            }
            2 => {
                let name = FILE_SYSTEMS.get(argument.low_bits::<u32>() as usize).ok_or(Errno::EINVAL)?;
                to.write_slice(&[name.as_bytes(), &[0]].concat(), self).map(|()| 0)
            }
            3 => Ok(FILE_SYSTEMS.len()),
            _ => Err(Errno::EINVAL),
        }
    }

    fn ustat(&mut self, device: u32, to: UserPtr<[u64; 4]>) -> Result<()> {
        let found = fs::tree(self).superblocks(self).into_iter().find(|it| it.device == device.into());
        let usage = found.ok_or(Errno::EINVAL)?.filesystem.usage(self)?;
        to.write([usage.free_blocks.saturate::<i32>().saturate(), usage.free_inodes, 0, 0], self)
    }
}

calls! {
    __NR_adjtimex => |task, at| task.clock_adjtime(CLOCK_REALTIME.cast_signed(), at),
    __NR_clock_adjtime => Task::clock_adjtime,
    __NR_syslog => Task::syslog,
    __NR_reboot => Task::reboot,
    __NR_sysfs => Task::sysfs,
    __NR_vhangup => Task::vhangup,
    __NR_ustat => Task::ustat,
}
