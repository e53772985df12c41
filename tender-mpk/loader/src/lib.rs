//! Loads a unikernel, attaches its devices and execs the core, which leaves all of this behind.
//!
//! Nothing of the guest is mapped here. The loader writes down a plan, and the core carries it out in an empty process.

mod block;
mod boot;
mod code;
mod copies;
mod cores;
mod debugger;
mod descriptors;
mod devices;
mod domains;
mod error;
mod exec;
mod flusher;
mod folders;
mod fork;
mod image;
mod installation;
mod layout;
mod lease;
mod linux;
mod memory;
mod mount_namespace;
mod net;
mod options;
mod outputs;
mod placed;
mod plan;
mod processor;
mod redirect;
mod report;
mod vdso;

use std::convert::Infallible;
use std::ffi::OsString;

pub use cores::keys_hold_with_cores;
pub use error::Error;
pub use installation::Installation;
pub use net::{make_tap, open_tap};
pub use options::{
    BlockOptions, ContainerRoot, Folders, Keys, Layer, Linux, MountNamespace, MountPoint, NetOptions, NetSource,
    Options, RootFiles, Share, Wire,
};
pub use processor::{has_keys, has_tls_instructions};
use seccomp_policies::{LINUX, LINUX_CORES, LINUX_FORK, NABLA, Refusal, Rules, Subject};
pub use solo5_abi::fork::MOST_PROCESSES;
pub use tender_plan::MOST_LAYERS;

use crate::descriptors::Descriptors;
use crate::devices::{Devices, Handles};
use crate::fork::Forking;
use crate::image::Image;
use crate::linux::LinuxFiles;
use crate::memory::GuestMemory;
use crate::plan::PlanWriter;

/// Becomes the guest. `title` is what `ps` goes on showing.
pub fn run(options: &Options, title: &[OsString]) -> Result<Infallible, Error> {
    net::claim_inherited(options)?;
    let installation = Installation::find()?;
    let keys = processor::choose_keys(options.keys)?;
    let mut image = Image::open(&options.image)?;
    let handles = Handles::choose(&image, options)?;
    // The library OS is one of our installed files, which are replaced only by renaming.
    if options.linux.is_none() {
        copies::detach(&mut image.program)?;
    }
    let mut memory = GuestMemory::lay_out(image, options, &installation, keys)?;
    let command_line = boot::command_line(&options.arguments)?;
    let mut linux = options.linux.as_ref().map(|linux| LinuxFiles::open(linux, options, keys)).transpose()?;
    let signals = if linux.is_some() { linux::forwarded_signals() } else { 0 };
    let mut core = exec::Core::open(&installation, options)?;
    let mut forking = Forking::open(options, &installation)?;

    // Only from here on is anything outside this process touched.
    let is_code = |file: &_| memory.runs(file) || core.is(file) || linux.iter().any(|linux| linux.is_root(file));
    let mut devices = Devices::attach(handles, options, &installation, signals, is_code)?;
    linux.iter().try_for_each(|linux| flusher::start(linux, &devices, options, &installation))?;
    processor::warn_of_weakness(options, keys, memory.has_domains());
    memory.core_base.map(|base| core.fix_address(base)).transpose()?;

    let mut descriptors = Descriptors { files: memory.files().collect(), ..Descriptors::default() };
    linux.iter_mut().for_each(|linux| linux.list_descriptors(&mut descriptors));
    devices.list_descriptors(&mut descriptors);
    let gap = if forking.is_some() { fork::DESCRIPTORS } else { 0 };
    descriptors.files.extend(forking.as_mut().map(|forking| &mut forking.init_program));
    let (before_layers, first_unused) = descriptors.renumber(gap, core.file())?;

    let mut plan = PlanWriter::new(keys, options.fault_status)?;
    memory.describe(&mut plan, &command_line, &devices, linux.as_ref())?;
    options.apparmor_profile.as_deref().map(exec::set_apparmor_profile).transpose()?;
    core.become_its_user()?;
    let first_eventfd = devices.descriptors_end();
    let leases = linux.as_ref().map_or(&[][..], LinuxFiles::leases);
    let may_fork = forking
        .as_ref()
        .map_or(Ok(false), |it| it.prepare(&mut plan, first_eventfd, memory.process_table(), leases))?;
    if let Some(count) = cores::count(options, keys).filter(|_| may_fork) {
        cores::describe(&mut plan, count, memory.core_stacks());
    }
    if !before_layers.is_empty() {
        plan.close(before_layers.start.unsigned_abs()..=before_layers.end.unsigned_abs() - 1);
    }
    let rules = rules_for(options, keys, devices.subjects()?, may_fork.then_some(first_eventfd))?;
    core.exec(plan.finish(&rules.compile(Refusal::Trap)?, first_unused, signals)?, title)
}

/// The rules that [`run`] would install. It attaches nothing.
pub fn rules(options: &Options) -> Result<Rules, Error> {
    let keys = options.keys != Keys::Off && has_keys();
    let handles = Handles::choose(&Image::open(&options.image)?, options)?;
    let first_eventfd = fork::is_wanted(options).then(|| handles.descriptors_end());
    rules_for(options, keys, handles.subjects(|_, disk| disk.measure())?, first_eventfd)
}

/// Only a guest that may fork has eventfds.
fn rules_for(
    options: &Options,
    keys: bool,
    mut subjects: Vec<Subject>,
    first_eventfd: Option<u32>,
) -> Result<Rules, Error> {
    if options.linux.is_none() {
        return Ok(NABLA.rules(&subjects)?);
    }
    subjects.extend(linux::subjects(options, keys).into_iter().chain(first_eventfd.map(fork::subject)));
    let policy = match (first_eventfd, cores::count(options, keys)) {
        (None, _) => &LINUX,
        (Some(_), None) => &LINUX_FORK,
        (Some(_), Some(_)) => &LINUX_CORES,
    };
    Ok(policy.rules(&subjects)?)
}
