//! Makes room for a guest's children: a PID namespace that they can't leave, its init process, and a limit on their
//! number.

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getpid, getrlimit, setrlimit};
use seccomp_policies::{INIT, Refusal, Subject};
use solo5_abi::fork::MOST_PROCESSES;
use tender_plan::fork::{
    INIT_EVENTFD, InitSettings, LEASE_DESCRIPTOR, PARENT_DESCRIPTOR, TABLE_DESCRIPTOR, TABLE_SIZE, lease_descriptors,
};
use tender_plan::{ANY_RESULT, FIRST_LAYER};

use crate::plan::{PlanWriter, word};
use crate::{Error, Installation, Options, exec, linux};

/// The steps open these after the devices' descriptors: the eventfds, the table's file, and a pidfd of each process.
pub const DESCRIPTORS: u32 = INIT_EVENTFD + 4;
/// Besides a pidfd for each process and the leases of layers, the init process has fewer descriptors than this.
const INITS_OWN: u64 = 32;

pub fn is_wanted(options: &Options) -> bool {
    options.linux.as_ref().is_some_and(|linux| linux.processes > 1)
}

fn eventfds(first: u32) -> RangeInclusive<u32> {
    first..=first + INIT_EVENTFD
}

pub fn subject(first: u32) -> Subject {
    Subject::new("eventfds", "processes", [("first", first.into()), ("last", (*eventfds(first).end()).into())])
}

/// For a guest that was asked to be able to fork.
pub struct Forking {
    processes: u32,
    shared_size: u64,
    pub init_program: File,
}

impl Forking {
    pub fn open(options: &Options, installation: &Installation) -> Result<Option<Self>, Error> {
        let Some(linux) = options.linux.as_ref().filter(|_| is_wanted(options)) else { return Ok(None) };
        let init_program = exec::open_part(&installation.part("solo5-nabla-init"))?;
        let shared_size = linux::shared_size(linux, options);
        Ok(Some(Self { processes: linux.processes.min(MOST_PROCESSES), shared_size, init_program }))
    }

    /// Returns whether the guest may fork. [`DESCRIPTORS`] numbers are free from `first` up, and `table` is an address.
    ///
    /// The caller has given up root, whom no limit on processes binds, and forks no more: its next child would be the
    /// namespace's process 1.
    pub fn prepare(&self, writer: &mut PlanWriter, first: u32, table: u64, leases: &[File]) -> Result<bool, Error> {
        writer.on_failure("can't prepare the guest to fork; raise the host's limit on processes, or add --no-fork");
        // The fork comes before the guest's memory is mapped, so it has next to nothing to copy.
        let mapping = std::mem::take(&mut writer.steps);
        let [table_file, own_pidfd, init_pidfd] = [1, 2, 3].map(|after| eventfds(first).end() + after);
        let outcome = enter_namespaces(self.processes.into(), INITS_OWN + leases.len().saturating_sub(1) as u64);
        if outcome.is_ok() {
            self.describe_init(writer, first, table_file, own_pidfd, leases);
        }
        // The caller may have left descriptors open, and Linux gives each new one the lowest free number.
        writer.close(first..=init_pidfd);
        match outcome {
            Ok(processes) => {
                let fork = &mut writer.plan.fork;
                (fork.processes, fork.table, fork.first_eventfd, fork.init_pidfd) =
                    (processes, table, first, init_pidfd);
                describe_start(writer, table_file, own_pidfd, self.shared_size)?;
                writer.steps.extend(mapping);
                writer.map_shared(table, TABLE_SIZE, table_file.cast_signed());
                writer.give_to_tender(table, TABLE_SIZE);
                writer.close(table_file..=own_pidfd);
            }
            Err(errno) => {
                writer.plan.fork.errno = errno.raw_os_error().unsigned_abs().into();
                writer.steps.extend(mapping);
            }
        }
        Ok(outcome.is_ok())
    }

    /// The init process lets go of the guest's devices, sleeps until the guest needs it, and only then runs its program.
    fn describe_init(&self, writer: &mut PlanWriter, first: u32, table_file: u32, parent: u32, leases: &[File]) {
        const PROGRAM: u32 = linux::ROOT;
        writer.set_signal_mask(u64::MAX);
        writer.step(libc::SYS_prctl, &[word(libc::PR_SET_PDEATHSIG), word(libc::SIGKILL)], 0);
        writer.set_name(c"solo5-init");
        let program = self.init_program.as_raw_fd().unsigned_abs();
        for (from, to, flags) in
            [(table_file, TABLE_DESCRIPTOR, 0), (parent, PARENT_DESCRIPTOR, 0), (program, PROGRAM, libc::O_CLOEXEC)]
        {
            writer.step(libc::SYS_dup3, &[from.into(), to.into(), word(flags)], to.into());
        }
        writer.close(LEASE_DESCRIPTOR..=LEASE_DESCRIPTOR);
        let mut unneeded = vec![linux::SHARED + 1..=first - 1, table_file..=u32::MAX];
        for (lease, number) in leases.iter().zip(lease_descriptors(leases.len() as u64)) {
            writer.step(libc::SYS_dup3, &[word(lease.as_raw_fd()), number.into()], number.into());
            if number >= FIRST_LAYER {
                unneeded.splice(1.., [table_file..=FIRST_LAYER - 1, number + 1..=u32::MAX]);
            }
        }
        unneeded.into_iter().for_each(|numbers| writer.close(numbers));
        // The parent may have died before it could signal the child. Each word is a `struct pollfd`.
        let watch = |descriptor: u32| u64::from(descriptor) | word(libc::POLLIN.into()) << 32;
        let watches = writer.data(&[PARENT_DESCRIPTOR, *eventfds(first).end()].map(watch));
        writer.step_with_pointers(libc::SYS_ppoll, &[watches, 2], &[0], ANY_RESULT);
        let (name, nothing) = (writer.data(c"solo5-init".to_bytes_with_nul()), writer.data(&[0u64]));
        let words = writer.data(&[name, 0]);
        writer.pointer_at(words);
        let arguments = [PROGRAM.into(), nothing, words, nothing, word(libc::AT_EMPTY_PATH)];
        writer.step_with_pointers(libc::SYS_execveat, &arguments, &[1, 2, 3], 0);
        writer.plan.fork.init_steps = writer.store_steps();
    }
}

/// The steps that make what the init process shares with the guest, and fork it.
fn describe_start(writer: &mut PlanWriter, table_file: u32, own_pidfd: u32, shared_size: u64) -> Result<(), Error> {
    let tender_plan::fork::Fork { processes, first_eventfd, .. } = writer.plan.fork;
    for number in eventfds(first_eventfd) {
        writer.step(libc::SYS_eventfd2, &[0, word(libc::EFD_NONBLOCK)], number.into());
    }
    let leases = writer.plan.linux.leases;
    let mut settings = InitSettings {
        processes,
        first_eventfd,
        shared: linux::SHARED,
        shared_size,
        leases,
        filter_length: 0,
        filter: [0; _],
    };
    let shared = Subject::new("shared", "memory", [("fd", linux::SHARED.into())]);
    for instruction in INIT.rules(&[subject(first_eventfd), shared])?.compile(Refusal::Kill)?.instructions() {
        settings.filter[usize::try_from(settings.filter_length).map_err(io::Error::other)?] = instruction;
        settings.filter_length += 1;
    }
    let (name, settings) = (writer.data(c"processes".to_bytes_with_nul()), writer.data(&[settings]));
    writer.step_with_pointers(libc::SYS_memfd_create, &[name], &[0], table_file.into());
    let size = size_of::<InitSettings>() as u64;
    writer.step_with_pointers(libc::SYS_pwrite64, &[table_file.into(), settings, size, TABLE_SIZE], &[1], size);
    writer.step(libc::SYS_pidfd_open, &[word(getpid().as_raw_pid())], own_pidfd.into());
    // So no child of the guest's or of the init process's is left a zombie.
    let ignore = writer.data(&[libc::SIG_IGN as u64, 0, 0, 0]);
    writer.step_with_pointers(libc::SYS_rt_sigaction, &[word(libc::SIGCHLD), ignore, 0, 8], &[1], 0);
    let pidfd = writer.data(&[0u64]);
    writer.step_with_pointers(libc::SYS_clone, &[word(libc::SIGCHLD | libc::CLONE_PIDFD), 0, pidfd], &[2], ANY_RESULT);
    Ok(())
}

/// Returns how many processes the host's own limits leave of those wanted.
fn enter_namespaces(wanted: u64, inits_own: u64) -> Result<u64, Errno> {
    let descriptors = getrlimit(Resource::Nofile).maximum;
    if descriptors.is_some_and(|most| most < inits_own + 2) {
        return Err(Errno::MFILE);
    }
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors })?;
    let for_host =
        [descriptors.map(|most| most - inits_own), getrlimit(Resource::Nproc).maximum.map(|most| most.max(1) - 1)];
    let processes = for_host.into_iter().flatten().fold(wanted, u64::min);
    if processes < 2 {
        return Err(Errno::AGAIN);
    }
    // SAFETY: it names no memory. We have no user in the new namespace, so the exec drops its capabilities.
    if unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWPID) } != 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::PERM));
    }
    // Only now does the limit count this guest's processes alone. One more is the init process.
    setrlimit(Resource::Nproc, Rlimit { current: Some(processes + 1), maximum: Some(processes + 1) })?;
    Ok(processes)
}
