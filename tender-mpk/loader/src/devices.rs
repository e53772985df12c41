//! Gives each of a guest's devices its handle, and attaches them.

use std::fs::Metadata;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use blk_ring::RING_SIZE;
use seccomp_policies::Subject;
use solo5_abi::linux::{KIND_EXEC, KIND_FOLDERS, KIND_INPUT, KIND_READER_GONE, KIND_REPORTS, KIND_ROOM, KIND_SIGNALS};
use solo5_abi::manifest::{self, Entry, Properties};
use solo5_image::DeviceKind as Declared;
use tender_plan::compat::TOKEN_BASE;
use tender_plan::fork::EXTRA_WATCHES;
use tender_plan::{DISK_STATE_SIZE, Device, DeviceKind};

use crate::block::{self, Block, Geometry};
use crate::descriptors::{Descriptors, FIRST};
use crate::image::Image;
use crate::net::{self, Net};
use crate::plan::{PlanWriter, READ_WRITE};
use crate::{BlockOptions, Error, Installation, Linux, NetOptions, Options, Wire, folders, linux};

/// What a handle stands for.
#[derive(Clone, Copy)]
enum Kind<'a> {
    /// By its kind in the manifest. It is never attached.
    Reserved(u32),
    Net(&'a NetOptions),
    Disk(&'a BlockOptions),
    Folders,
    Exec(RawFd),
    Reports(RawFd),
    Input,
    Signals,
    /// This and the next tell of stdout or stderr, by its number, and have no descriptor of their own.
    Room(u32),
    ReaderGone(u32),
}

impl<'a> Kind<'a> {
    fn descriptor_count(self) -> u32 {
        match self {
            Self::Reserved(_) | Self::Room(_) | Self::ReaderGone(_) => 0,
            Self::Net(_) | Self::Exec(_) | Self::Reports(_) | Self::Input | Self::Signals => 1,
            Self::Folders => 2,
            Self::Disk(disk) => disk.descriptor_count(),
        }
    }

    /// Its name and its kind in the manifest.
    fn in_manifest(self) -> (&'a str, u32) {
        match self {
            Self::Reserved(kind) => ("", kind),
            Self::Net(net) => (&net.name, manifest::KIND_NET),
            Self::Disk(disk) => (&disk.device.name, manifest::KIND_BLOCK),
            Self::Folders => (folders::NAME, KIND_FOLDERS),
            Self::Exec(_) => ("exec", KIND_EXEC),
            Self::Reports(_) => ("reports", KIND_REPORTS),
            Self::Input => ("input", KIND_INPUT),
            Self::Signals => ("signals", KIND_SIGNALS),
            Self::Room(_) => ("output", KIND_ROOM),
            Self::ReaderGone(_) => ("output", KIND_READER_GONE),
        }
    }
}

/// For each handle from 0 up: what it stands for, and the number of its first descriptor in the guest's process.
pub struct Handles<'a>(Vec<(Kind<'a>, u32)>);

impl<'a> Handles<'a> {
    pub fn choose(image: &Image, options: &'a Options) -> Result<Self, Error> {
        let (kinds, first) = match &options.linux {
            None => (Self::match_manifest(image, options)?, FIRST),
            Some(linux) => (Self::take_all(options, linux)?, FIRST + linux::DESCRIPTORS),
        };
        let number =
            |next: &mut u32, kind: Kind<'a>| Some((kind, std::mem::replace(next, *next + kind.descriptor_count())));
        Ok(Self([Kind::Reserved(manifest::KIND_RESERVED)].into_iter().chain(kinds).scan(first, number).collect()))
    }

    fn take_all(options: &'a Options, linux: &Linux) -> Result<Vec<Kind<'a>>, Error> {
        let mut all: Vec<_> = options.nets.iter().map(Kind::Net).chain(options.blocks.iter().map(Kind::Disk)).collect();
        all.extend(linux.folders.as_ref().map(|_| Kind::Folders));
        all.extend(linux.exec.map(Kind::Exec));
        all.extend(linux.reports.map(Kind::Reports));
        let count = all.len();
        all.extend([
            Kind::Input,
            Kind::Signals,
            Kind::Room(1),
            Kind::ReaderGone(1),
            Kind::Room(2),
            Kind::ReaderGone(2),
        ]);
        if all.len() < manifest::MAX_ENTRIES { Ok(all) } else { Err(Error::TooManyDevices(count)) }
    }

    fn match_manifest(image: &Image, options: &'a Options) -> Result<Vec<Kind<'a>>, Error> {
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
            Declared::Reserved(kind) => Ok(Kind::Reserved(kind)),
            Declared::Net => {
                let net = options.nets.iter().find(|net| net.name == *name);
                net.map(Kind::Net).ok_or_else(|| Error::MissingNet { path: path(), name: name.clone() })
            }
            Declared::Block => {
                let block = options.blocks.iter().find(|block| block.device.name == *name);
                block.map(Kind::Disk).ok_or_else(|| Error::MissingBlock { path: path(), name: name.clone() })
            }
        };
        declared.iter().map(want).collect()
    }

    pub fn descriptors_end(&self) -> u32 {
        self.0.last().map_or(FIRST, |(kind, first)| first + kind.descriptor_count())
    }

    /// What brings rules to the filter. `geometry` gives that of the disk with some handle.
    pub fn subjects(
        &self,
        geometry: impl Fn(usize, &BlockOptions) -> Result<Option<Geometry>, Error>,
    ) -> Result<Vec<Subject>, Error> {
        let watches = (self.0.len() + EXTRA_WATCHES + 1).next_power_of_two() as u64;
        let mut subjects = vec![Subject::new("watches", "devices", [("count", watches)])];
        for (handle, &(kind, first)) in self.0.iter().enumerate() {
            let (name, fd) = (kind.in_manifest().0, u64::from(first));
            match kind {
                Kind::Reserved(_) | Kind::Room(_) | Kind::ReaderGone(_) => {}
                Kind::Net(_) => subjects.push(Subject::new("net", name, [("fd", fd)])),
                Kind::Disk(disk) => subjects.extend(disk.subjects(first, geometry(handle, disk)?)),
                Kind::Folders => subjects.push(Subject::new("folders", name, [("kick", fd), ("wake", fd + 1)])),
                Kind::Exec(_) => subjects.push(Subject::new("exec", name, [("fd", fd)])),
                Kind::Reports(_) => subjects.push(Subject::new("reports", name, [("fd", fd)])),
                Kind::Input | Kind::Signals => subjects.push(Subject::new("stream", name, [("fd", fd)])),
            }
        }
        Ok(subjects)
    }
}

/// What this process holds of a device.
enum Attached {
    Nothing,
    Descriptor(OwnedFd),
    Net(Net),
    Block(Block),
}

pub struct Devices<'a> {
    handles: Handles<'a>,
    /// By handle.
    attached: Vec<Attached>,
}

impl<'a> Devices<'a> {
    pub fn attach(
        handles: Handles<'a>,
        options: &Options,
        installation: &Installation,
        signals: u64,
        is_code: impl Fn(&Metadata) -> bool,
    ) -> Result<Self, Error> {
        let (mut attached, mut disks, mut on_servers) = (Vec::new(), Vec::new(), Vec::new());
        for &(kind, _) in &handles.0 {
            attached.push(match kind {
                Kind::Net(net) => Attached::Net(Net::attach(net, options.linux.is_some())?),
                Kind::Exec(given) | Kind::Reports(given) => {
                    Attached::Descriptor(net::borrow(given).try_clone_to_owned()?)
                }
                Kind::Input => Attached::Descriptor(std::io::stdin().as_fd().try_clone_to_owned()?),
                Kind::Signals => Attached::Descriptor(linux::open_signals(signals)?),
                // These come last, so that no server is started for a guest that then can't be.
                Kind::Disk(disk) => {
                    disks.push(disk);
                    on_servers.push(attached.len());
                    Attached::Nothing
                }
                Kind::Folders => {
                    on_servers.push(attached.len());
                    Attached::Nothing
                }
                Kind::Reserved(_) | Kind::Room(_) | Kind::ReaderGone(_) => Attached::Nothing,
            });
        }
        let folders = options.linux.as_ref().and_then(|linux| Some(linux.folders.as_ref()?.server(installation)));
        for (handle, block) in
            on_servers.into_iter().zip(block::attach(&disks, folders, options, installation, is_code)?)
        {
            attached[handle] = Attached::Block(block);
        }
        Ok(Self { handles, attached })
    }

    fn all(&self) -> impl Iterator<Item = (Kind<'a>, u32, &Attached)> {
        self.handles.0.iter().zip(&self.attached).map(|(&(kind, first), attached)| (kind, first, attached))
    }

    pub fn subjects(&self) -> Result<Vec<Subject>, Error> {
        self.handles.subjects(|handle, _| Ok(self.attached[handle].block().map(|block| block.geometry)))
    }

    /// The number after the last of the devices' descriptors.
    pub fn descriptors_end(&self) -> u32 {
        self.handles.descriptors_end()
    }

    pub fn list_descriptors<'d>(&'d mut self, list: &mut Descriptors<'d>) {
        for device in &mut self.attached {
            match device {
                Attached::Nothing => {}
                Attached::Descriptor(descriptor) => list.kept.push(descriptor),
                Attached::Net(net) => {
                    list.kept.push(&mut net.descriptor);
                    list.held.extend(&mut net.held);
                }
                Attached::Block(block) => {
                    list.kept.extend(&mut block.descriptors);
                    list.rings.extend(&mut block.ring);
                }
            }
        }
    }

    pub fn disks(&self) -> impl Iterator<Item = (&BlockOptions, &Block)> {
        self.all().filter_map(|(kind, _, attached)| match kind {
            Kind::Disk(options) => Some((options, attached.block()?)),
            _ => None,
        })
    }

    /// The ring of the folders' server.
    pub fn folders(&self) -> Option<&Block> {
        self.all().find(|(kind, ..)| matches!(kind, Kind::Folders))?.2.block()
    }

    /// The set of handles whose frames have an offload header.
    pub fn offloads(&self) -> u64 {
        let has = |it: &Attached| {
            matches!(it, Attached::Net(Net { wire: Wire::TapWithOffloads | Wire::RelayWithOffloads, .. }))
        };
        self.attached.iter().enumerate().map(|(handle, device)| u64::from(has(device)) << handle).sum()
    }

    /// The guest's copy of the manifest.
    pub fn manifest(&self) -> Vec<Entry> {
        let disk =
            |capacity, block_size| Properties { block: manifest::Block { capacity, block_size, padding: [0; 6] } };
        let mut entries = Vec::new();
        for ((kind, _, attached), token) in self.all().zip(TOKEN_BASE..) {
            let properties = match attached {
                Attached::Net(Net { mac, mtu, .. }) => {
                    Properties { net: manifest::Net { mac: *mac, mtu: *mtu, padding: [0; 8] } }
                }
                Attached::Block(Block { geometry, .. }) => disk(
                    geometry.capacity,
                    u16::try_from(geometry.sector_size).expect("no sector is above 32768 bytes"),
                ),
                Attached::Nothing | Attached::Descriptor(_) => disk(0, 0),
            };
            let ((text, kind), mut name) = (kind.in_manifest(), [0; manifest::MAX_NAME + 1]);
            name[..text.len()].copy_from_slice(text.as_bytes());
            let attached = (!text.is_empty()).into();
            entries.push(Entry { name, kind, properties, token, reserved: 0, attached, padding: [0; 7] });
        }
        entries
    }

    /// Tells the core of the devices, and maps the disks' state and rings from `start` up. Returns what they take.
    pub fn describe(&self, writer: &mut PlanWriter, start: u64, may_fork: bool) -> Range<u64> {
        let blocks = self.attached.iter().filter_map(Attached::block).count() as u64;
        let (mut next_state, mut end) = (start, start + blocks * DISK_STATE_SIZE);
        if may_fork {
            writer.map_shared_zeroes(start, end - start);
        } else {
            writer.map_sparse(start, end - start, READ_WRITE);
        }
        let mut table = Vec::new();
        for (kind, descriptor, attached) in self.all() {
            let plain = |kind, descriptor| Device { kind, descriptor, ..Device::default() };
            table.push(match (kind, attached) {
                (_, Attached::Block(block)) => {
                    let (state, ring) = (next_state, end);
                    next_state += DISK_STATE_SIZE;
                    if let Some(memory) = &block.ring {
                        writer.map_shared(ring, RING_SIZE as u64, memory.as_raw_fd());
                        end += RING_SIZE as u64;
                    }
                    Device {
                        kind: if block.ring.is_some() { DeviceKind::Ring } else { DeviceKind::Direct },
                        descriptor,
                        wake: descriptor + 1,
                        read_only: matches!(kind, Kind::Disk(disk) if disk.device.read_only).into(),
                        capacity: block.geometry.capacity,
                        sector_size: block.geometry.sector_size.into(),
                        ring,
                        state,
                    }
                }
                (_, Attached::Net(net)) => match net.wire {
                    Wire::Tap | Wire::TapWithOffloads => plain(DeviceKind::Tap, descriptor),
                    Wire::Relay | Wire::RelayWithOffloads => plain(DeviceKind::NetSocket, descriptor),
                },
                (Kind::Exec(_) | Kind::Reports(_), _) => plain(DeviceKind::Exec, descriptor),
                (Kind::Input | Kind::Signals, _) => plain(DeviceKind::Stream, descriptor),
                (Kind::Room(output), _) => plain(DeviceKind::Room, output),
                (Kind::ReaderGone(output), _) => plain(DeviceKind::ReaderGone, output),
                _ => Device::default(),
            });
        }
        writer.give_to_tender(start, end - start);
        writer.plan.devices = writer.array(&table);
        start..end
    }
}

impl Attached {
    fn block(&self) -> Option<&Block> {
        if let Self::Block(block) = self { Some(block) } else { None }
    }
}
