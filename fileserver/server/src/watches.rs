//! Tells the guest what others do to the files that it watches. What it does itself, it knows already.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use file_protocol::{Event, Field, Operation, Request};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{CWD, readlinkat};
use rustix::io::{Errno, Result};

use crate::share::Share;

/// As Linux's `fs.inotify.max_queued_events`.
const MOST_QUEUED: usize = 16384;
const CHANGES: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE_SELF);

/// A share and a node.
type Place = (u32, u64);

#[derive(Default)]
pub struct Watches {
    /// Made on first use: a user may have only 128.
    pub inotify: Option<OwnedFd>,
    /// Two shares may have a file in common.
    watched: BTreeSet<(i32, Place)>,
    ids: BTreeMap<Place, i32>,
    /// Each is an encoded [`Event`].
    queued: VecDeque<Vec<u8>>,
}

/// What the events of one of the guest's own requests are about.
pub struct OwnEvents {
    share: u32,
    names: Vec<Vec<u8>>,
    nodes: Vec<u64>,
}

impl OwnEvents {
    /// Before the request is carried out.
    pub fn of(request: &Request, share: &mut Share) -> Self {
        let here = request.node;
        let (named, mut nodes) = match request.operation {
            Operation::Create { name, .. } | Operation::Remove { name } => (vec![(here, name)], Vec::new()),
            Operation::Link { name, node } => (vec![(here, name)], vec![node]),
            Operation::Rename { name, directory, new_name, .. } => {
                (vec![(here, name), (directory, new_name)], Vec::new())
            }
            _ => {
                let path = share.node(here).and_then(|node| readlinkat(CWD, node.path(), Vec::new()));
                let path = path.unwrap_or_default().into_bytes();
                let name = path.strip_suffix(b" (deleted)").unwrap_or(&path).rsplit(|byte| *byte == b'/').next();
                return Self {
                    share: request.share,
                    names: name.into_iter().map(Vec::from).collect(),
                    nodes: vec![here],
                };
            }
        };
        nodes.extend(named.iter().filter_map(|&(directory, name)| share.number_of(directory, name).ok()));
        Self { share: request.share, names: named.iter().map(|(_, name)| name.text().into()).collect(), nodes }
    }

    fn covers(&self, event: &Event) -> bool {
        let is_named = self.names.iter().any(|name| name == event.name);
        event.share == self.share && if event.name.is_empty() { self.nodes.contains(&event.node) } else { is_named }
    }
}

impl Watches {
    pub fn is_watching(&self) -> bool {
        !self.ids.is_empty()
    }

    pub fn covers(&self, place: Place) -> bool {
        self.ids.contains_key(&place)
    }

    /// Tells the guest, as inotify does, that it has missed events.
    pub fn report_loss(&mut self) {
        self.queue(OVERFLOW);
    }

    pub fn has_events(&self) -> bool {
        !self.queued.is_empty()
    }

    pub fn add(&mut self, place: Place, share: &Share) -> Result<()> {
        let new = || inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).or(Err(Errno::NOSPC));
        let instance = self.inotify.take().map_or_else(new, Ok)?;
        let id = inotify::add_watch(self.inotify.insert(instance), share.node(place.1)?.path(), CHANGES)?;
        self.watched.insert((id, place));
        self.ids.insert(place, id);
        Ok(())
    }

    pub fn remove(&mut self, place: Place) {
        let Some((id, instance)) = self.ids.remove(&place).zip(self.inotify.as_ref()) else { return };
        self.watched.remove(&(id, place));
        if self.places(id).next().is_none() {
            // It fails if the kernel has ended the watch already.
            _ = inotify::remove_watch(instance, id);
        }
    }

    fn places(&self, id: i32) -> impl Iterator<Item = Place> {
        self.watched.range((id, (0, 0))..=(id, (u32::MAX, u64::MAX))).map(|(_, place)| *place)
    }

    /// Queues what the kernel has, but for the guest's own.
    pub fn gather(&mut self, shares: &[Share], own_events: Option<&OwnEvents>) {
        let Some(instance) = self.inotify.take() else { return };
        let mut buffer = [MaybeUninit::uninit(); 8 << 10];
        let mut reader = inotify::Reader::new(&instance, &mut buffer);
        while let Ok(heard) = reader.next() {
            let (mask, name) = (heard.events(), heard.file_name().unwrap_or_default().to_bytes());
            if mask.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.report_loss();
            }
            let event = |(share, node)| Event { share, node, mask: mask.bits(), cookie: heard.cookie(), name };
            let mut events: Vec<_> = self.places(heard.wd()).map(event).collect();
            events.retain(|event| {
                event.mask & CHANGES.bits() != 0 && !own_events.is_some_and(|own_events| own_events.covers(event))
            });
            // The kernel reports a file's end only once nothing holds it, and we do.
            let suspects: Vec<Place> = match mask {
                _ if events.is_empty() => Vec::new(),
                _ if mask.contains(ReadFlags::DELETE | ReadFlags::ISDIR) => self.ids.keys().copied().collect(),
                ReadFlags::ATTRIB if name.is_empty() => events.iter().map(|event| (event.share, event.node)).collect(),
                _ => Vec::new(),
            };
            events.into_iter().for_each(|event| self.queue(event));
            for (share, node) in suspects {
                if shares[share as usize].attributes(node).is_ok_and(|attributes| attributes.links == 0) {
                    self.queue(Event { share, node, mask: ReadFlags::DELETE_SELF.bits(), ..OVERFLOW });
                }
            }
        }
        self.inotify = Some(instance);
    }

    fn queue(&mut self, event: Event) {
        let mut bytes = Vec::new();
        if self.queued.len() < MOST_QUEUED { event } else { OVERFLOW }.put(&mut bytes);
        if self.queued.back() != Some(&bytes) {
            self.queued.push_back(bytes);
        }
    }

    pub fn take(&mut self, room: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while self.queued.front().is_some_and(|event| bytes.len() + event.len() <= room) {
            bytes.extend(self.queued.pop_front().unwrap_or_default());
        }
        bytes
    }
}

const OVERFLOW: Event = Event { share: 0, node: 0, mask: ReadFlags::QUEUE_OVERFLOW.bits(), cookie: 0, name: &[] };
