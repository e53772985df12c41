//! Gives a Solo5 unikernel the devices that its manifest declares.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;

use blk_client::{Device, Source};
use launcher::{Guest, Settings, home};
use nabla_host::text::Shown;
use nabla_network::Link;
use solo5_image::DeviceKind;
use tender_loader::BlockOptions;

use super::program::Image;
use super::view::{Found, View};
use crate::Result;
use crate::config::Config;

pub struct Unikernel {
    name: String,
    file: File,
    arguments: Vec<String>,
    net: Option<String>,
    disks: Vec<(String, Found)>,
    is_told_address: bool,
}

impl Unikernel {
    pub fn new(image: Image, config: &Config, view: &View) -> Result<Self> {
        let Image { name, file, notes, arguments, mut disk } = image;
        let declared = |kind| notes.devices.iter().filter(move |it| it.kind == kind).map(|it| it.name.clone());
        let shown = Shown(&name);
        if declared(DeviceKind::Net).count() > 1 {
            return Err(
                format!("{shown} has several network devices, and a container has one; use `solo5-nabla run`").into()
            );
        }
        let find_disk = |device: String| {
            let key = format!("solo5-nabla.block.{device}");
            let path = config.annotations.get(&key).cloned().or_else(|| disk.take());
            let path = path.unwrap_or_else(|| format!("/disks/{device}"));
            // A device node in an image could name any disk of the host.
            let is_disk = |found: &Found| {
                found
                    .file
                    .metadata()
                    .is_ok_and(|it| it.is_file() || (it.file_type().is_block_device() && found.is_mounted))
            };
            let found = view.find(&path).ok().filter(is_disk).ok_or_else(|| {
                let path = Shown(&path);
                format!("{shown} needs a disk named '{device}', and the container has no file {path}; mount one there, or name one with the annotation {key}")
            })?;
            Ok((device, found))
        };
        let disks = declared(DeviceKind::Block).map(find_disk).collect::<Result<_, String>>()?;
        let is_told_address = super::switch(config, "solo5-nabla.pass-address")?.unwrap_or(true);
        Ok(Self { net: declared(DeviceKind::Net).next(), name, file, arguments, disks, is_told_address })
    }

    pub fn has_network(&self) -> bool {
        self.net.is_some()
    }

    pub fn assemble(self, mut settings: Settings, link: Option<&Link>) -> Result<Guest> {
        let mut names = Vec::new();
        let mut keep = |file: File, name: String| {
            let path = home::lasting_path(Box::leak(Box::new(file)));
            names.push((path.clone(), name));
            path
        };
        let options = &mut settings.options;
        if let Some(device) = &self.net {
            let name = Shown(&self.name);
            let link = link
                .ok_or_else(|| format!("{name} needs a network, and the container has none of its own; give it one"))?;
            options.nets.push(link.device(device));
            if let Some(ipv4) = link.settings.ipv4.filter(|_| self.is_told_address) {
                // As MirageOS spells them.
                let address = [("--ipv4", format!("{}/{}", ipv4.address, ipv4.prefix))];
                let gateway = ipv4.gateway.map(|gateway| ("--ipv4-gateway", gateway.to_string()));
                let words = || self.arguments.iter().flat_map(|it| it.split_whitespace());
                let new = address
                    .into_iter()
                    .chain(gateway)
                    .filter(|(option, _)| words().all(|it| it.split('=').next() != Some(option)));
                options.arguments.extend(new.map(|(option, value)| format!("{option}={value}").into()));
            }
        }
        options.arguments.extend(self.arguments.into_iter().map(Into::into));
        options.blocks.extend(self.disks.into_iter().map(|(name, Found { file, is_read_only, .. })| BlockOptions {
            device: Device {
                source: Source::File(keep(file, format!("the disk '{name}'"))),
                name,
                sector_size: None,
                read_only: is_read_only,
                uncached: false,
            },
            direct: false,
        }));
        options.image = keep(self.file, Shown(&self.name).to_string());
        let mut guest = Guest::of_file(settings)?;
        guest.wording.names = names;
        Ok(guest)
    }
}
