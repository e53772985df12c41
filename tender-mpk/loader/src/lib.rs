//! Loads a unikernel, attaches its devices and execs the core, which leaves all of this behind.
//!
//! Nothing of the guest is mapped here. The loader writes down a plan, and the core carries it out in an empty process.

mod block;
mod boot;
mod code;
mod descriptors;
mod devices;
mod error;
mod exec;
mod host;
mod image;
mod memory;
mod net;
mod options;
mod placed;
mod plan;
mod redirect;

use std::convert::Infallible;
use std::ffi::OsString;

pub use blk_client::Shown;
pub use error::Error;
pub use host::{Installation, has_keys, has_tls_instructions};
pub use options::{BlockOptions, Keys, NetOptions, NetSource, Options};
use seccomp_policies::{NABLA, Refusal, Rules};

use crate::devices::{Devices, Wanted};
use crate::image::Image;
use crate::memory::GuestMemory;
use crate::plan::PlanWriter;

/// Becomes the guest. `title` is what `ps` goes on showing.
pub fn run(options: &Options, title: &[OsString]) -> Result<Infallible, Error> {
    net::claim_inherited(options)?;
    let installation = Installation::find()?;
    let keys = host::choose_keys(options.keys)?;
    let image = Image::open(&options.image)?;
    let wanted = Wanted::match_manifest(&image, options)?;
    let mut memory = GuestMemory::lay_out(image, options, &installation, keys)?;
    let command_line = boot::command_line(&options.arguments)?;
    let mut core = exec::Core::open(&installation, options)?;

    // Only from here on is anything outside this process touched.
    let mut devices = Devices::attach(wanted, options, &installation, |file| memory.runs(file) || core.is(file))?;
    let filter = NABLA.rules(&devices.subjects())?.compile(Refusal::Trap)?;
    let first_unused = devices.renumber(memory.files(), core.file())?;
    let mut plan = PlanWriter::new(keys, options.fault_status)?;
    memory.describe(&mut plan, &command_line, &devices)?;
    host::warn_of_weakness(options, keys);
    core.exec(plan.finish(&filter, first_unused)?, title)
}

/// The rules that [`run`] would install. It attaches nothing.
pub fn rules(options: &Options) -> Result<Rules, Error> {
    let image = Image::open(&options.image)?;
    Ok(NABLA.rules(&Wanted::match_manifest(&image, options)?.subjects()?)?)
}
