//! Gives a Solo5 unikernel the devices that its manifest declares.

use std::os::unix::fs::FileTypeExt;

use nabla_host::text::Shown;
use nabla_spec::{BlockDevice, BlockSource, Bytes, Source, Unikernel};
use solo5_image::DeviceKind;

use super::Files;
use super::error::{Error, Result};
use super::program::UnikernelFile;
use super::view::{Found, View};
use crate::config::Config;

pub fn has_network(found: &UnikernelFile) -> Result<bool> {
    match found.notes.devices.iter().filter(|it| it.kind == DeviceKind::Net).count() {
        count @ ..2 => Ok(count == 1),
        _ => Err(Error::SeveralNetworks(found.name.clone())),
    }
}

pub fn describe(found: UnikernelFile, config: &Config, view: &View, files: &mut Files) -> Result<Unikernel> {
    let UnikernelFile { name, file, notes, arguments, mut disk } = found;
    let source = Source::Open(files.hold(file, Shown(&name).to_string()));
    let mut unikernel = Unikernel::new(source, arguments.iter().map(Bytes::new).collect());
    for device in notes.devices.into_iter().filter(|it| it.kind == DeviceKind::Block).map(|it| it.name) {
        let path = config.annotations.get(&format!("solo5-nabla.block.{device}")).cloned().or_else(|| disk.take());
        let path = path.unwrap_or_else(|| format!("/disks/{device}"));
        let Some(Found { file, is_read_only, .. }) = view.find(&path).ok().filter(is_disk) else {
            return Err(Error::NoDisk { name, device, path });
        };
        let source = BlockSource::Open(files.hold(file, format!("the disk '{device}'")));
        unikernel.blocks.push(BlockDevice { read_only: is_read_only, ..BlockDevice::new(device, source) });
    }
    Ok(unikernel)
}

/// A device node in an image could name any disk of the host.
fn is_disk(found: &Found) -> bool {
    found.file.metadata().is_ok_and(|it| it.is_file() || (it.file_type().is_block_device() && found.is_mounted))
}
