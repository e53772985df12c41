//! Matches the command line's devices to the manifest's, and attaches them.

use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use blk_ring::RING_SIZE;
use seccomp_policies::Subject;
use solo5_abi::manifest::{self, Entry, Properties};
use solo5_image::DeviceKind as Declared;
use tender_plan::compat::TOKEN_BASE;
use tender_plan::{DISK_STATE_SIZE, Device, DeviceKind};

use crate::block::{self, Block};
use crate::descriptors::{self, FIRST_DEVICE};
use crate::image::Image;
use crate::net::{self, Net};
use crate::plan::{PlanWriter, READ_WRITE};
use crate::{BlockOptions, Error, Installation, NetOptions, Options};

#[derive(Clone, Copy)]
enum Want<'a> {
    Reserved(u32),
    Net(&'a NetOptions),
    Block(&'a BlockOptions),
}

/// For each handle from 0 up: what it is to be, and the number of its first descriptor in the guest's process.
pub struct Wanted<'a>(Vec<(Want<'a>, u32)>);

impl<'a> Wanted<'a> {
    pub fn match_manifest(image: &Image, options: &'a Options) -> Result<Self, Error> {
        let (declared, path) = (&image.notes.devices, || options.image.clone());
        let nets = options.nets.iter().map(|net| (Declared::Net, "network", &net.name));
        let blocks = options.blocks.iter().map(|block| (Declared::Block, "block", &block.device.name));
        for (kind, word, name) in nets.chain(blocks) {
            let names: Vec<_> = declared.iter().filter(|it| it.kind == kind).map(|it| it.name.as_str()).collect();
            match names.iter().filter(|it| **it == name).count() {
                1 => {}
                0 => {
                    let declared = if names.is_empty() { "none".into() } else { names.join(", ") };
                    return Err(Error::Undeclared { path: path(), kind: word, name: name.clone(), declared });
                }
                _ => return Err(Error::DeclaredTwice { path: path(), name: name.clone() }),
            }
        }

        let mut wanted = vec![(Want::Reserved(manifest::KIND_RESERVED), FIRST_DEVICE)];
        let mut next = FIRST_DEVICE;
        for solo5_image::Device { name, kind } in declared {
            let (want, descriptors) = match *kind {
                Declared::Reserved(kind) => (Want::Reserved(kind), 0),
                Declared::Net => {
                    let net = options.nets.iter().find(|net| net.name == *name);
                    (Want::Net(net.ok_or_else(|| Error::MissingNet { path: path(), name: name.clone() })?), 1)
                }
                Declared::Block => {
                    let block = options.blocks.iter().find(|block| block.device.name == *name);
                    let block = block.ok_or_else(|| Error::MissingBlock { path: path(), name: name.clone() })?;
                    (Want::Block(block), block.descriptor_count())
                }
            };
            wanted.push((want, next));
            next += descriptors;
        }
        Ok(Self(wanted))
    }

    /// What [`Devices::subjects`] will give.
    pub fn subjects(&self) -> Result<Vec<Subject>, Error> {
        let mut subjects = Vec::new();
        for (want, first) in &self.0 {
            match want {
                Want::Reserved(_) => {}
                Want::Net(options) => subjects.push(net::subject(&options.name, *first)),
                Want::Block(options) => subjects.extend(options.subjects(*first, options.measure()?)),
            }
        }
        Ok(subjects)
    }
}

enum Attached<'a> {
    Reserved(u32),
    Net(&'a NetOptions, Net),
    Block(&'a BlockOptions, Block),
}

/// As [`Wanted`], attached.
pub struct Devices<'a>(Vec<(Attached<'a>, u32)>);

impl<'a> Devices<'a> {
    pub fn attach(
        Wanted(wanted): Wanted<'a>,
        options: &Options,
        installation: &Installation,
        is_code: impl Fn(&Metadata) -> bool,
    ) -> Result<Self, Error> {
        let (mut nets, mut disks) = (Vec::new(), Vec::new());
        for (want, _) in &wanted {
            match want {
                Want::Reserved(_) => {}
                Want::Net(net) => nets.push(Net::attach(net)?),
                Want::Block(disk) => disks.push(*disk),
            }
        }
        let (mut nets, mut blocks) =
            (nets.into_iter(), block::attach(&disks, options, installation, is_code)?.into_iter());
        let attached = wanted.into_iter().filter_map(|(want, first)| match want {
            Want::Reserved(kind) => Some((Attached::Reserved(kind), first)),
            Want::Net(options) => Some((Attached::Net(options, nets.next()?), first)),
            Want::Block(options) => Some((Attached::Block(options, blocks.next()?), first)),
        });
        Ok(Self(attached.collect()))
    }

    pub fn subjects(&self) -> Vec<Subject> {
        let subjects = |(device, first): &(Attached, u32)| match device {
            Attached::Reserved(_) => Vec::new(),
            Attached::Net(options, _) => vec![net::subject(&options.name, *first)],
            Attached::Block(options, block) => options.subjects(*first, Some(block.geometry)),
        };
        self.0.iter().flat_map(subjects).collect()
    }

    /// Gives the devices' descriptors the numbers that the rules name, and returns the first number above them. The
    /// files that the core maps, and the core itself, move out of the way.
    pub fn renumber<'f>(
        &'f mut self,
        mapped: impl Iterator<Item = &'f mut File>,
        core: &mut File,
    ) -> Result<RawFd, Error> {
        let (mut kept, mut rings): (Vec<&mut OwnedFd>, Vec<&mut OwnedFd>) = (Vec::new(), Vec::new());
        for (device, _) in &mut self.0 {
            match device {
                Attached::Reserved(_) => {}
                Attached::Net(_, net) => kept.push(&mut net.descriptor),
                Attached::Block(_, block) => {
                    kept.extend(&mut block.descriptors);
                    rings.extend(&mut block.ring);
                }
            }
        }
        Ok(descriptors::renumber(kept, rings, mapped, core)?)
    }

    /// The guest's copy of the manifest.
    pub fn manifest(&self) -> Vec<Entry> {
        let entry = |((device, _), token): (&(Attached, u32), i32)| {
            let disk =
                |capacity, block_size| Properties { block: manifest::Block { capacity, block_size, padding: [0; 6] } };
            let (text, kind, properties) = match device {
                Attached::Reserved(kind) => ("", *kind, disk(0, 0)),
                Attached::Net(options, Net { mac, mtu, .. }) => {
                    let net = manifest::Net { mac: *mac, mtu: *mtu, padding: [0; 8] };
                    (options.name.as_str(), manifest::KIND_NET, Properties { net })
                }
                Attached::Block(options, Block { geometry, .. }) => {
                    let sector_size = u16::try_from(geometry.sector_size).expect("no sector is above 32768 bytes");
                    (options.device.name.as_str(), manifest::KIND_BLOCK, disk(geometry.capacity, sector_size))
                }
            };
            let mut name = [0; manifest::MAX_NAME + 1];
            name[..text.len()].copy_from_slice(text.as_bytes());
            Entry { name, kind, properties, token, reserved: 0, attached: (!text.is_empty()).into(), padding: [0; 7] }
        };
        self.0.iter().zip(TOKEN_BASE..).map(entry).collect()
    }

    /// Tells the core of the devices, and maps the disks' state and rings from `start` up. Returns what they take.
    pub fn describe(&self, writer: &mut PlanWriter, start: u64) -> Range<u64> {
        let disks = self.0.iter().filter(|(device, _)| matches!(device, Attached::Block(..))).count() as u64;
        let (mut next_state, mut end) = (start, start + disks * DISK_STATE_SIZE);
        writer.map_sparse(start, end - start, READ_WRITE);
        let mut table = Vec::new();
        for &(ref device, descriptor) in &self.0 {
            table.push(match device {
                Attached::Reserved(_) => Device::default(),
                Attached::Net(..) => Device { kind: DeviceKind::Net, descriptor, ..Device::default() },
                Attached::Block(options, block) => {
                    let (state, ring) = (next_state, end);
                    next_state += DISK_STATE_SIZE;
                    if let Some(memory) = &block.ring {
                        writer.map_shared(ring, RING_SIZE as u64, memory.as_fd());
                        end += RING_SIZE as u64;
                    }
                    Device {
                        kind: if options.direct { DeviceKind::Direct } else { DeviceKind::Ring },
                        descriptor,
                        wake: descriptor + 1,
                        read_only: options.device.read_only.into(),
                        capacity: block.geometry.capacity,
                        sector_size: block.geometry.sector_size.into(),
                        ring,
                        state,
                    }
                }
            });
        }
        writer.give_to_tender(start, end - start);
        writer.plan.devices = writer.array(&table);
        start..end
    }
}
