//! The machine's name, its size and its entropy.

use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_SYS_ADMIN, GRND_INSECURE, GRND_NONBLOCK, GRND_RANDOM};

use crate::user::{Plain, Sink, UserPtr};
use crate::{Errno, Result, kernel, memory, sched, task, time};

const LONGEST_NAME: usize = 64;

/// Linux's `struct sysinfo`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Summary {
    uptime: u64,
    loads: [u64; 3],
    total_memory: usize,
    free_memory: usize,
    shared_buffers_and_swap: [u64; 4],
    threads: usize,
    high_memory: [u64; 2],
    memory_unit: u64,
}
crate::plain!(Summary);

fn uname(to: UserPtr<[[u8; LONGEST_NAME + 1]; 6]>) -> Result<()> {
    let (host, domain) = (kernel().tasks.host_name.borrow().clone(), kernel().tasks.domain_name.borrow().clone());
    let domain = domain.as_deref().unwrap_or(b"(none)");
    let fields = [b"Linux", &host[..], crate::RELEASE.as_bytes(), crate::VERSION.as_bytes(), b"x86_64", domain];
    to.write(
        fields.map(|text| core::array::from_fn(|at| text.get(at).copied().filter(|_| at < LONGEST_NAME).unwrap_or(0))),
    )
}

fn read_name(name: UserPtr, length: usize) -> Result<Vec<u8>> {
    match length {
        _ if !task::credentials().can(CAP_SYS_ADMIN) => Err(Errno::EPERM),
        ..=LONGEST_NAME => name.read_vec(length),
        _ => Err(Errno::EINVAL),
    }
}

fn sysinfo(to: UserPtr<Summary>) -> Result<()> {
    to.write(Summary {
        uptime: time::monotonic() / time::SECOND,
        loads: sched::load::averages(),
        total_memory: memory::limit(),
        free_memory: memory::available(),
        threads: task::threads().len().min(u16::MAX.into()),
        memory_unit: 1,
        ..Summary::zeroed()
    })
}

fn getrandom(buffer: UserPtr, length: usize, flags: u32) -> Result<usize> {
    if flags & !(GRND_NONBLOCK | GRND_RANDOM | GRND_INSECURE) != 0 {
        return Err(Errno::EINVAL);
    }
    let (mut to, mut piece, mut done) = (Sink::user(buffer, length)?, [0; 1024], 0);
    while let length @ 1.. = to.remaining().min(piece.len()) {
        kernel().platform.entropy(&mut piece[..length]);
        done += to.write(&piece[..length])?;
    }
    Ok(done)
}

calls! {
    __NR_uname => uname,
    __NR_sethostname => |name, length| read_name(name, length).map(|name| drop(kernel().tasks.host_name.replace(name))),
    __NR_setdomainname => |name, length| read_name(name, length).map(|name| drop(kernel().tasks.domain_name.replace(Some(name)))),
    __NR_sysinfo => sysinfo,
    __NR_getrandom => getrandom,
}
