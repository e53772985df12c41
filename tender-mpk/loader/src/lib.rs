//! Loads a unikernel, attaches its devices and execs the core, which leaves all of this behind.
//!
//! Nothing of the guest is mapped here. The loader writes down a plan, and the core carries it out in an empty process.

mod block;
mod boot;
mod code;
mod copies;
mod descriptors;
mod devices;
mod domains;
mod error;
mod exec;
mod flusher;
mod folders;
mod fork;
mod host;
mod image;
mod linux;
mod memory;
mod net;
mod options;
mod outputs;
mod placed;
mod plan;
mod redirect;
mod unchanging;

use std::convert::Infallible;
use std::ffi::OsString;

pub use error::Error;
pub use host::{Installation, has_keys, has_tls_instructions};
pub use net::make_tap;
pub use options::{BlockOptions, Folders, Keys, Linux, NetOptions, NetSource, Options, Share, Wire};
use seccomp_policies::{LINUX, LINUX_FORK, NABLA, Refusal, Rules, Subject};
pub use solo5_abi::fork::MOST_PROCESSES;

use crate::devices::{Devices, Handles};
use crate::image::Image;
use crate::linux::LinuxFiles;
use crate::memory::GuestMemory;
use crate::plan::PlanWriter;

/// Becomes the guest. `title` is what `ps` goes on showing.
pub fn run(options: &Options, title: &[OsString]) -> Result<Infallible, Error> {
    net::claim_inherited(options)?;
    let installation = Installation::find()?;
    let keys = host::choose_keys(options.keys)?;
    let mut image = Image::open(&options.image)?;
    let handles = Handles::choose(&image, options)?;
    // The library OS is one of our installed files, which are replaced only by renaming.
    if options.linux.is_none() {
        copies::detach(&mut image.program)?;
    }
    let mut memory = GuestMemory::lay_out(image, options, &installation, keys)?;
    let command_line = boot::command_line(&options.arguments)?;
    let mut linux = options.linux.as_ref().map(|linux| LinuxFiles::open(linux, options, keys)).transpose()?;
    let mut core = exec::Core::open(&installation, options)?;

    // Only from here on is anything outside this process touched.
    let is_code = |file: &_| memory.runs(file) || core.is(file) || linux.iter().any(|linux| linux.is_root(file));
    let mut devices = Devices::attach(handles, options, &installation, is_code)?;
    linux.iter_mut().try_for_each(|linux| flusher::start(linux, &devices, options, &installation))?;
    let before = linux.as_mut().map(LinuxFiles::descriptors).unwrap_or_default();
    let first_unused = devices.renumber(before, memory.files(), core.file())?;
    let mut plan = PlanWriter::new(keys, options.fault_status)?;
    memory.describe(&mut plan, &command_line, &devices, linux.as_ref())?;
    host::warn_of_weakness(options, keys, plan.plan.domains.count != 0);
    if linux.is_some() {
        plan.plan.linux.blocking_outputs = outputs::stop_blocking().into();
    }
    core.become_its_user()?;
    let may_fork = fork::prepare(options, &mut plan)?;
    let filter = rules_for(options, keys, devices.subjects()?, may_fork)?.compile(Refusal::Trap)?;
    core.exec(plan.finish(&filter, first_unused)?, title)
}

/// The rules that [`run`] would install. It attaches nothing.
pub fn rules(options: &Options) -> Result<Rules, Error> {
    let keys = options.keys != Keys::Off && has_keys();
    let devices = Handles::choose(&Image::open(&options.image)?, options)?.subjects(|_, disk| disk.measure())?;
    rules_for(options, keys, devices, fork::is_wanted(options))
}

fn rules_for(options: &Options, keys: bool, devices: Vec<Subject>, may_fork: bool) -> Result<Rules, Error> {
    Ok(match options.linux {
        None => NABLA.rules(&devices)?,
        Some(_) => {
            let policy = if may_fork { &LINUX_FORK } else { &LINUX };
            policy.rules(&[devices, linux::subjects(options, keys)].concat())?
        }
    })
}
