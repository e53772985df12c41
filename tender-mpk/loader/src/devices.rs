//! Matches the command line's devices to the manifest's, and attaches them.

use std::collections::VecDeque;
use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use blk_ring::RING_SIZE;
use seccomp_policies::Subject;
use solo5_abi::linux::{KIND_INPUT, KIND_READER_GONE, KIND_ROOM, KIND_SIGNALS};
use solo5_abi::manifest::{self, Entry, Properties};
use solo5_image::DeviceKind as Declared;
use tender_plan::compat::TOKEN_BASE;
use tender_plan::{DISK_STATE_SIZE, Device, DeviceKind, FAMILY_WATCHES};

use crate::block::{self, Block};
use crate::descriptors::{self, FIRST};
use crate::image::Image;
use crate::net::{self, Net};
use crate::plan::{PlanWriter, READ_WRITE};
use crate::{BlockOptions, Error, Installation, NetOptions, Options, Wire, linux};

/// A handle that tells of stdout or stderr, and has no descriptor of its own.
#[derive(Clone, Copy)]
struct Output {
    kind: u32,
    descriptor: u32,
}

#[derive(Clone, Copy)]
enum Want<'a> {
    Reserved(u32),
    /// By its kind in the manifest.
    Stream(u32),
    Output(Output),
    Net(&'a NetOptions),
    Block(&'a BlockOptions),
}

/// For each handle from 0 up: what it is to be, and the number of its first descriptor in the guest's process.
pub struct Wanted<'a>(Vec<(Want<'a>, u32)>);

impl<'a> Wanted<'a> {
    pub fn choose(image: &Image, options: &'a Options) -> Result<Self, Error> {
        let (devices, first) = match options.linux {
            None => (Self::match_manifest(image, options)?, FIRST),
            Some(_) => (Self::take_all(options)?, FIRST + linux::DESCRIPTORS),
        };
        let number = |next: &mut u32, want: Want<'a>| {
            let count = match want {
                Want::Reserved(_) | Want::Output(_) => 0,
                Want::Stream(_) | Want::Net(_) => 1,
                Want::Block(block) => block.descriptor_count(),
            };
            *next += count;
            Some((want, *next - count))
        };
        Ok(Self([Want::Reserved(manifest::KIND_RESERVED)].into_iter().chain(devices).scan(first, number).collect()))
    }

    fn take_all(options: &'a Options) -> Result<Vec<Want<'a>>, Error> {
        let given = options.nets.iter().map(Want::Net).chain(options.blocks.iter().map(Want::Block));
        let count = options.nets.len() + options.blocks.len();
        let outputs = [1, 2].map(|descriptor| [KIND_ROOM, KIND_READER_GONE].map(|kind| Output { kind, descriptor }));
        let outputs = outputs.into_iter().flatten().map(Want::Output);
        let all: Vec<_> = given.chain([KIND_INPUT, KIND_SIGNALS].map(Want::Stream)).chain(outputs).collect();
        if all.len() < manifest::MAX_ENTRIES { Ok(all) } else { Err(Error::TooManyDevices(count)) }
    }

    fn match_manifest(image: &Image, options: &'a Options) -> Result<Vec<Want<'a>>, Error> {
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

        let want = |solo5_image::Device { name, kind }: &solo5_image::Device| match *kind {
            Declared::Reserved(kind) => Ok(Want::Reserved(kind)),
            Declared::Net => {
                let net = options.nets.iter().find(|net| net.name == *name);
                net.map(Want::Net).ok_or_else(|| Error::MissingNet { path: path(), name: name.clone() })
            }
            Declared::Block => {
                let block = options.blocks.iter().find(|block| block.device.name == *name);
                block.map(Want::Block).ok_or_else(|| Error::MissingBlock { path: path(), name: name.clone() })
            }
        };
        declared.iter().map(want).collect()
    }

    /// What [`Devices::subjects`] will give.
    pub fn subjects(&self) -> Result<Vec<Subject>, Error> {
        let mut subjects = vec![watches_subject(self.0.len())];
        for (want, first) in &self.0 {
            match want {
                Want::Reserved(_) | Want::Output(_) => {}
                Want::Stream(kind) => subjects.push(stream_subject(*kind, *first)),
                Want::Net(options) => subjects.push(net::subject(&options.name, *first)),
                Want::Block(options) => subjects.extend(options.subjects(*first, options.measure()?)),
            }
        }
        Ok(subjects)
    }
}

fn watches_subject(handles: usize) -> Subject {
    Subject::new("watches", "devices", [("count", (handles + FAMILY_WATCHES + 1).next_power_of_two() as u64)])
}

fn stream_subject(kind: u32, descriptor: u32) -> Subject {
    Subject::new("stream", linux::stream_name(kind), [("fd", descriptor.into())])
}

enum Attached<'a> {
    Reserved(u32),
    Stream(u32, OwnedFd),
    Output(Output),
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
        let (mut streams, mut nets, mut disks) = (VecDeque::new(), VecDeque::new(), Vec::new());
        for (want, _) in &wanted {
            match want {
                Want::Reserved(_) | Want::Output(_) => {}
                Want::Stream(kind) => streams.push_back(linux::open_stream(*kind)?),
                Want::Net(net) => nets.push_back(Net::attach(net, options.linux.is_some())?),
                Want::Block(disk) => disks.push(*disk),
            }
        }
        let mut blocks = block::attach(&disks, options, installation, is_code)?.into_iter();
        let attached = wanted.into_iter().filter_map(|(want, first)| match want {
            Want::Reserved(kind) => Some((Attached::Reserved(kind), first)),
            Want::Stream(kind) => Some((Attached::Stream(kind, streams.pop_front()?), first)),
            Want::Output(output) => Some((Attached::Output(output), first)),
            Want::Net(options) => Some((Attached::Net(options, nets.pop_front()?), first)),
            Want::Block(options) => Some((Attached::Block(options, blocks.next()?), first)),
        });
        Ok(Self(attached.collect()))
    }

    pub fn subjects(&self) -> Vec<Subject> {
        let subjects = |(device, first): &(Attached, u32)| match device {
            Attached::Reserved(_) | Attached::Output(_) => Vec::new(),
            Attached::Stream(kind, _) => vec![stream_subject(*kind, *first)],
            Attached::Net(options, _) => vec![net::subject(&options.name, *first)],
            Attached::Block(options, block) => options.subjects(*first, Some(block.geometry)),
        };
        [watches_subject(self.0.len())].into_iter().chain(self.0.iter().flat_map(subjects)).collect()
    }

    /// Gives `before`, then the devices' descriptors, the numbers that the rules name, and returns the first number above them. The
    /// files that the core maps, and the core itself, move out of the way.
    pub fn renumber<'f>(
        &'f mut self,
        before: &'f mut [OwnedFd],
        mapped: impl Iterator<Item = &'f mut File>,
        core: &mut File,
    ) -> Result<RawFd, Error> {
        let (mut kept, mut rings): (Vec<&mut OwnedFd>, Vec<&mut OwnedFd>) = (before.iter_mut().collect(), Vec::new());
        for (device, _) in &mut self.0 {
            match device {
                Attached::Reserved(_) | Attached::Output(_) => {}
                Attached::Stream(_, descriptor) => kept.push(descriptor),
                Attached::Net(_, net) => kept.push(&mut net.descriptor),
                Attached::Block(_, block) => {
                    kept.extend(&mut block.descriptors);
                    rings.extend(&mut block.ring);
                }
            }
        }
        Ok(descriptors::renumber(kept, rings, mapped, core)?)
    }

    pub fn disks(&self) -> impl Iterator<Item = (&BlockOptions, &Block)> {
        self.0.iter().filter_map(|(device, _)| match device {
            Attached::Block(options, block) => Some((*options, block)),
            _ => None,
        })
    }

    /// The set of handles whose frames have an offload header.
    pub fn offloads(&self) -> u64 {
        let bit = |((device, _), handle): (&(Attached, u32), u32)| {
            u64::from(matches!(
                device,
                Attached::Net(_, Net { wire: Wire::TapWithOffloads | Wire::RelayWithOffloads, .. })
            )) << handle
        };
        self.0.iter().zip(0..).map(bit).sum()
    }

    /// The guest's copy of the manifest.
    pub fn manifest(&self) -> Vec<Entry> {
        let entry = |((device, _), token): (&(Attached, u32), i32)| {
            let disk =
                |capacity, block_size| Properties { block: manifest::Block { capacity, block_size, padding: [0; 6] } };
            let (text, kind, properties) = match device {
                Attached::Reserved(kind) => ("", *kind, disk(0, 0)),
                Attached::Stream(kind, _) => (linux::stream_name(*kind), *kind, disk(0, 0)),
                Attached::Output(output) => ("output", output.kind, disk(0, 0)),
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
                Attached::Stream(..) => Device { kind: DeviceKind::Stream, descriptor, ..Device::default() },
                Attached::Output(Output { kind, descriptor }) => {
                    let wake = (*kind == KIND_ROOM).into();
                    Device { kind: DeviceKind::Output, descriptor: *descriptor, wake, ..Device::default() }
                }
                Attached::Net(_, net) => {
                    let wake = matches!(net.wire, Wire::Relay | Wire::RelayWithOffloads).into();
                    Device { kind: DeviceKind::Net, descriptor, wake, ..Device::default() }
                }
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
