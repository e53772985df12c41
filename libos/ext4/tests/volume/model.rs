//! Random calls on a volume, beside a plain model of what it should hold.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use libos_ext4::{BLOCK, Error, ExtendedName, Ino, Name, NewNode, ROOT, Volume};

use crate::{DIRECTORY, FILE, contents, list};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    File(Rc<Vec<u8>>),
    Link(Vec<u8>),
    Directory,
    Whiteout,
}

/// Values by name.
pub type Extended = BTreeMap<Vec<u8>, Vec<u8>>;

/// Every name, by its directory.
pub type Snapshot = BTreeMap<(Ino, Vec<u8>), ((Ino, Extended), Content)>;

pub fn read_extended(volume: &Volume, ino: Ino) -> Extended {
    let value = |name: &[u8]| volume.extended(ino, ExtendedName::new(name).unwrap()).unwrap();
    volume.list_extended(ino).unwrap().into_iter().map(|name| (name.clone(), value(&name))).collect()
}

pub fn read_all(volume: &Volume) -> Snapshot {
    let (mut found, mut directories) = (Snapshot::new(), vec![ROOT]);
    while let Some(directory) = directories.pop() {
        for (name, ino) in list(volume, directory).into_iter().filter(|(name, _)| name != b"lost+found") {
            assert_eq!(volume.lookup(Name { directory, name: &name }), Ok(ino));
            let content = match volume.attributes(ino).unwrap().mode >> 12 {
                2 if volume.attributes(ino).unwrap().is_whiteout() => Content::Whiteout,
                4 => Content::Directory,
                8 => Content::File(contents(volume, ino).into()),
                _ => Content::Link(volume.read_link(ino).unwrap()),
            };
            directories.extend((content == Content::Directory).then_some(ino));
            found.insert((directory, name), ((ino, read_extended(volume, ino)), content));
        }
    }
    found
}

pub struct Model {
    pub random: Rng,
    names: BTreeMap<(Ino, Vec<u8>), Ino>,
    nodes: BTreeMap<Ino, Content>,
    extended: BTreeMap<Ino, Extended>,
    /// Deleted, but still open.
    orphans: Vec<Ino>,
    /// An overwrite isn't atomic with anything, so a model that must match after a crash makes none.
    overwrites: bool,
}

fn name((directory, name): &(Ino, Vec<u8>)) -> Name<'_> {
    Name { directory: *directory, name }
}

impl Model {
    pub fn new(seed: u64, overwrites: bool) -> Self {
        let nodes = [(ROOT, Content::Directory)].into();
        let (names, extended, orphans) = Default::default();
        Self { random: Rng::with_seed(seed), names, nodes, extended, orphans, overwrites }
    }

    /// In order.
    pub fn deleted_but_open(&self) -> Vec<Ino> {
        self.nodes.keys().copied().filter(|ino| self.orphans.contains(ino)).collect()
    }

    pub fn snapshot(&self) -> Snapshot {
        let describe = |ino| ((ino, self.extended.get(&ino).cloned().unwrap_or_default()), self.nodes[&ino].clone());
        self.names.iter().map(|(key, ino)| (key.clone(), describe(*ino))).collect()
    }

    /// Whether a crash in the call that led from `before` to `after` could leave `found`. A long write is several
    /// changes, so only its start may be kept.
    pub fn is_between(&self, found: &Snapshot, before: &Snapshot, after: &Snapshot) -> bool {
        let is_partial = |key, bytes: &[u8]| match (before.get(key), after.get(key)) {
            (Some((_, Content::File(old))), Some((_, Content::File(new)))) => {
                let written = bytes.iter().zip(new.iter()).take_while(|(found, new)| found == new).count();
                let rest = old.get(written..).filter(|_| self.overwrites).unwrap_or_default();
                bytes.len() >= old.len() && bytes[written..] == *rest
            }
            _ => false,
        };
        let suits = |(key, it): (_, &(_, Content))| {
            after[key] == *it || matches!(&it.1, Content::File(bytes) if is_partial(key, bytes))
        };
        found == before || (found.keys().eq(after.keys()) && found.iter().all(suits))
    }

    fn pick(&mut self, wanted: fn(&Content) -> bool) -> Option<Ino> {
        let suitable = self
            .nodes
            .iter()
            .filter(|(ino, it)| wanted(it) && !(self.orphans.contains(ino) && **it == Content::Directory));
        self.random.choice(suitable.map(|(ino, _)| *ino).collect::<Vec<_>>())
    }

    fn new_name(&mut self) -> (Ino, Vec<u8>) {
        let length = if self.random.bool() { 12 } else { self.random.usize(12..=255) };
        let name = (0..length).map(|_| self.random.u8(b'0'..)).collect();
        (self.pick(|it| *it == Content::Directory).filter(|_| self.random.bool()).unwrap_or(ROOT), name)
    }

    fn old_name(&mut self) -> Option<((Ino, Vec<u8>), Ino)> {
        self.random.choice(&self.names).map(|(key, ino)| (key.clone(), *ino))
    }

    fn is_within(&self, mut directory: Ino, ancestor: Ino) -> bool {
        while directory != ROOT && directory != ancestor {
            directory = self.names.iter().find(|(_, ino)| **ino == directory).unwrap().0.0;
        }
        directory == ancestor
    }

    fn note_unlinked(&mut self, ino: Ino) {
        if !self.names.values().any(|other| *other == ino) {
            self.orphans.push(ino);
        }
    }

    /// Makes one call. A full volume and a directory that isn't empty must change nothing.
    pub fn step(&mut self, volume: &Volume) {
        let result = match self.random.u8(..24) {
            0..4 => self.create(volume),
            4..12 => self.change_file(volume),
            12..15 => self.rename(volume),
            15..18 => self.link_or_remove(volume),
            18..22 => self.change_extended(volume),
            _ if self.orphans.is_empty() => Ok(()),
            _ => {
                let ino = self.orphans.swap_remove(self.random.usize(..self.orphans.len()));
                self.nodes.remove(&ino);
                self.extended.remove(&ino);
                volume.release(ino)
            }
        };
        assert!(matches!(result, Ok(()) | Err(Error::NoSpace | Error::NotEmpty)), "{result:?}");
    }

    fn create(&mut self, volume: &Volume) -> Result<(), Error> {
        let (key, target) = (self.new_name(), vec![b't'; self.random.usize(1..120)]);
        let (new, content) = match self.random.u8(..6) {
            0 => (DIRECTORY, Content::Directory),
            1 => (NewNode { mode: 0o120_777, target: &target, ..FILE }, Content::Link(target.clone())),
            _ => (FILE, Content::File(Rc::default())),
        };
        let is_named = new.mode != FILE.mode || self.random.u8(..8) > 0;
        let ino = volume.create(is_named.then(|| name(&key)), &new)?;
        assert!(self.nodes.insert(ino, content).is_none());
        self.names.extend(is_named.then_some((key, ino)));
        self.note_unlinked(ino);
        Ok(())
    }

    fn change_file(&mut self, volume: &Volume) -> Result<(), Error> {
        let Some(ino) = self.pick(|it| matches!(it, Content::File(_))) else { return Ok(()) };
        let (Some(Content::File(bytes)), random) = (self.nodes.get_mut(&ino), &mut self.random) else { unreachable!() };
        let bytes = Rc::make_mut(bytes);
        let most = [100, 5000, 5000, 50_000, 200_000][random.usize(..5)];
        let (length, anywhere) = (random.usize(1..most), random.usize(..bytes.len() + 10_000));
        match random.u8(..10) {
            0 => volume.truncate(ino, anywhere as u64).map(|()| bytes.resize(anywhere, 0)),
            1 => volume.reserve(ino, anywhere as u64, length as u64),
            2 => {
                volume.punch(ino, anywhere as u64, length as u64)?;
                bytes.iter_mut().skip(anywhere).take(length).for_each(|byte| *byte = 0);
                Ok(())
            }
            how => {
                let offset = if how < 6 { bytes.len() } else { anywhere };
                let offset = if self.overwrites { offset } else { offset.max(bytes.len()) };
                let mut data = vec![random.u8(1..); length];
                // A block that starts as the journal's own do must be escaped there.
                if let Some(start) =
                    data.get_mut(offset.next_multiple_of(BLOCK) - offset..).and_then(<[_]>::first_chunk_mut)
                {
                    *start = [0xc0, 0x3b, 0x39, 0x98];
                }
                let end = offset + volume.write(ino, offset as u64, &data)?;
                bytes.resize(bytes.len().max(end), 0);
                bytes[offset..end].copy_from_slice(&data[..end - offset]);
                Ok(())
            }
        }
    }

    fn change_extended(&mut self, volume: &Volume) -> Result<(), Error> {
        let Some((_, ino)) = self.old_name().into_iter().chain(self.old_name()).min() else { return Ok(()) };
        let (all, random) = (self.extended.entry(ino).or_default(), &mut self.random);
        let text = random.choice(["user.a", "user.é", "trusted.overlay.opaque", "security.capability"]).unwrap();
        let (name, most) = (ExtendedName::new(text.as_bytes()).unwrap(), [1, 40, 90, 4200][random.usize(..4)]);
        // When `e2fsck` 1.47.0 frees an orphan that has no data blocks, it forgets the block of attributes.
        let is_small = most <= 40 && all.keys().all(|other| other == text.as_bytes());
        if !is_small && matches!(self.nodes[&ino], Content::Link(_) | Content::Whiteout) {
            return Ok(());
        }
        if all.contains_key(text.as_bytes()) && random.bool() {
            return volume.remove_extended(ino, name).map(|()| drop(all.remove(text.as_bytes())));
        }
        let value = vec![random.u8(..); random.usize(..most)];
        volume.set_extended(ino, name, &value).map(|()| drop(all.insert(text.into(), value)))
    }

    fn note_whiteout(&mut self, volume: &Volume, key: (Ino, Vec<u8>)) {
        let ino = volume.lookup(name(&key)).unwrap();
        assert!(self.nodes.insert(ino, Content::Whiteout).is_none());
        self.names.insert(key, ino);
    }

    fn rename(&mut self, volume: &Volume) -> Result<(), Error> {
        let Some(((from, moved), (other, replaced))) = self.old_name().zip(self.old_name()) else { return Ok(()) };
        let how = self.random.u8(..3);
        let to = if how == 0 { self.new_name() } else { other };
        let is_alike = (self.nodes[&moved] == Content::Directory) == (self.nodes[&replaced] == Content::Directory)
            || self.nodes[&replaced] == Content::Whiteout;
        if moved == replaced || self.is_within(to.0, moved) || self.is_within(from.0, replaced) {
            return Ok(());
        }
        if how == 1 || (how == 2 && !is_alike) {
            volume.exchange(name(&from), name(&to))?;
            self.names.extend([(from, replaced), (to, moved)]);
        } else {
            if self.random.u8(..3) == 0 {
                volume.transaction(|steps| steps.rename(name(&from), name(&to), true))?;
                self.note_whiteout(volume, from);
            } else {
                volume.rename(name(&from), name(&to))?;
                self.names.remove(&from);
            }
            self.names.insert(to, moved).into_iter().for_each(|replaced| self.note_unlinked(replaced));
        }
        Ok(())
    }

    fn link_or_remove(&mut self, volume: &Volume) -> Result<(), Error> {
        if let Some(ino) = self.pick(|it| *it != Content::Directory).filter(|_| self.random.u8(..4) == 0) {
            let key = self.new_name();
            volume.link(name(&key), ino)?;
            self.names.insert(key, ino);
            self.orphans.retain(|orphan| *orphan != ino);
        } else if let Some((key, ino)) = self.old_name() {
            let has_children = self.names.keys().any(|(directory, _)| *directory == ino);
            if !has_children && self.random.u8(..5) == 0 {
                volume.create(Some(name(&key)), &NewNode::WHITEOUT)?;
                self.note_whiteout(volume, key);
                self.note_unlinked(ino);
                return Ok(());
            }
            assert_eq!(volume.remove(name(&key)), if has_children { Err(Error::NotEmpty) } else { Ok(()) });
            if !has_children {
                self.names.remove(&key);
                self.note_unlinked(ino);
            }
        }
        Ok(())
    }
}
