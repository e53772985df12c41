//! The machine's name, its size and its entropy.

use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_SYS_ADMIN, GRND_INSECURE, GRND_NONBLOCK, GRND_RANDOM};

use super::Task;
use crate::memory::user::{Sink, UserPtr};
use crate::platform::{Plain, VERSION, plain};
use crate::sched::time;
use crate::{Errno, Result, mm, sched, task};

const LONGEST_NAME: usize = 64;

/// Linux's `struct sysinfo`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Summary {
    uptime: u64,
    loads: [u64; 3],
    total_memory: u64,
    free_memory: u64,
    shared_memory: u64,
    buffers_and_swap: [u64; 3],
    threads: usize,
    high_memory: [u64; 2],
    memory_unit: u64,
}
plain!(Summary);

fn read_name(name: UserPtr, length: usize, task: &Task) -> Result<Vec<u8>> {
    match length {
        _ if !task.credentials().can(CAP_SYS_ADMIN) => Err(Errno::EPERM),
        ..=LONGEST_NAME => name.read_vec(length, task),
        _ => Err(Errno::EINVAL),
    }
}

impl Task {
    fn uname(&mut self, to: UserPtr<[[u8; LONGEST_NAME + 1]; 6]>) -> Result<()> {
        let (host, domain) = (self.uts().host_name.get(), self.uts().domain_name.get());
        let domain = domain.as_deref().unwrap_or(b"(none)");
        let personality = self.process().settings.personality.get();
        let (release, machine) = (personality.release(), personality.machine());
        let fields = [b"Linux", &host[..], release.as_bytes(), VERSION.as_bytes(), machine.as_bytes(), domain];
        to.write(
            fields.map(|text| {
                core::array::from_fn(|at| text.get(at).copied().filter(|_| at < LONGEST_NAME).unwrap_or(0))
            }),
            self,
        )
    }

    fn sysinfo(&mut self, to: UserPtr<Summary>) -> Result<()> {
        let memory = mm::memory_use(self);
        to.write(
            Summary {
                uptime: time::monotonic(self) / time::SECOND,
                loads: sched::load::averages(self),
                total_memory: memory.total,
                free_memory: memory.free,
                shared_memory: memory.shmem,
                threads: task::threads(self).len().min(u16::MAX.into()),
                memory_unit: 1,
                ..Summary::zeroed()
            },
            self,
        )
    }

    fn getrandom(&mut self, buffer: UserPtr, length: usize, flags: u32) -> Result<usize> {
        if !matches!(flags & !GRND_NONBLOCK, 0 | GRND_RANDOM | GRND_INSECURE) {
            return Err(Errno::EINVAL);
        }
        let (mut to, mut piece, mut done) = (Sink::user(buffer, length, self)?, [0; 1024], 0);
        while let length @ 1.. = to.remaining().min(piece.len()) {
            self.platform().entropy(&mut piece[..length]);
            done += to.write(&piece[..length])?;
        }
        Ok(done)
    }
}

calls! {
    __NR_uname => Task::uname,
    __NR_sethostname => |task, name, length| {
        read_name(name, length, task).map(|name| drop(task.uts().host_name.replace(name)))
    },
    __NR_setdomainname => |task, name, length| {
        read_name(name, length, task).map(|name| drop(task.uts().domain_name.replace(Some(name))))
    },
    __NR_sysinfo => Task::sysinfo,
    __NR_getrandom => Task::getrandom,
}
