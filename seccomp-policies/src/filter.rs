//! Compiles rules with libseccomp, and installs the result.

use std::fs::File;
use std::io::{self, Read, Seek};

use libseccomp::{ScmpAction, ScmpFilterContext, ScmpSyscall};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{Error, Rules, comparisons};

/// Linux takes no more.
const MOST_INSTRUCTIONS: usize = 4096;

/// What happens to a call that no rule allows, and to any call of another architecture.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    /// Raises SIGSYS, so that a handler can report it.
    Trap,
    Kill,
}

/// A classic BPF program.
pub struct Filter(Vec<u64>);

impl Rules {
    pub fn compile(&self, refusal: Refusal) -> Result<Filter, Error> {
        let action = match refusal {
            Refusal::Trap => ScmpAction::Trap,
            Refusal::Kill => ScmpAction::KillProcess,
        };
        let mut context = ScmpFilterContext::new(action)?;
        context.set_act_badarch(action)?;
        for rule in self.iter() {
            for comparisons in comparisons::alternatives(rule) {
                context.add_rule_conditional(ScmpAction::Allow, ScmpSyscall::from(rule.number), &comparisons)?;
            }
        }
        match Filter::export(&context)? {
            filter if filter.0.len() > MOST_INSTRUCTIONS => Err(Error::TooLong(self.policy())),
            filter => Ok(filter),
        }
    }
}

impl Filter {
    pub fn export(context: &ScmpFilterContext) -> Result<Self, Error> {
        // libseccomp 2.5 exports only to a descriptor.
        let mut file = File::from(memfd_create("filter", MemfdFlags::CLOEXEC).map_err(|e| Error::Export(e.into()))?);
        context.export_bpf(&file)?;
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map_err(Error::Export)?;
        Ok(Self(bytes.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes)).collect()))
    }

    /// Each is a `struct sock_filter`.
    pub fn instructions(&self) -> impl Iterator<Item = u64> {
        self.0.iter().copied()
    }

    /// Confines the calling thread for good. It allocates nothing, so a forked child may call it.
    pub fn install(&self) -> Result<(), Error> {
        let program = libc::sock_fprog {
            len: u16::try_from(self.0.len()).unwrap_or(u16::MAX),
            filter: self.0.as_ptr().cast_mut().cast(),
        };
        rustix::thread::set_no_new_privs(true).map_err(|e| Error::Install(e.into()))?;
        // SAFETY: the kernel only copies `len` instructions, which `self` holds.
        match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) } {
            0 => Ok(()),
            _ => Err(Error::Install(io::Error::last_os_error())),
        }
    }
}
