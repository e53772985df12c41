//! Makes the same calls on the union and on a tmpfs with a copy of the image, and compares all that they then hold.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use linux_raw_sys::general::{O_CREAT, O_EXCL, O_NOFOLLOW, O_NONBLOCK, O_PATH, O_WRONLY};
use proptest::prelude::*;

use super::disk::{Blocks, MemoryDisk, assert_clean};
use super::{boot, image, start};
use crate::fs::attributes::{Attributes, Change, Kind};
use crate::fs::file::OpenFile;
use crate::fs::filesystem::{Allocation, FileSystem, Ino, Listed, Name, Origin};
use crate::fs::mounting::make_directories;
use crate::fs::naming::{Collision, Wanted};
use crate::fs::tests::{check, open, path, write_at};
use crate::fs::tmpfs::MemoryFs;
use crate::fs::tree::Entry;
use crate::fs::union::{FIRST_NEW, FIRST_PLACEHOLDER};
use crate::fs::walk::{Caller, Links};
use crate::fs::{Context, mount, tree};
use crate::memory::user::Sink;
use crate::{Errno, Result};

/// Made at each boot, where they are missing.
const MOUNT_POINTS: &[&str] = &["a/b/a/b", "b/b/b"];
const TOPS: [&str; 2] = ["/union", "/model"];

#[derive(Clone, Debug)]
enum Step {
    Make(Kind),
    Create,
    Remove,
    /// With all that is in it.
    RemoveTree,
    Link,
    Rename(Collision),
    Write(u64, usize),
    Truncate(u64),
    Punch(u64, u64),
    Change(u32),
    SetExtended(Option<usize>),
    /// Keeps the file open.
    Hold,
    ForgetNames,
    Restart,
}

/// The paths are chosen among those that exist, and the second may get a further name.
#[derive(Clone, Debug)]
struct Call {
    step: Step,
    first: prop::sample::Index,
    second: prop::sample::Index,
    name: Option<&'static str>,
    /// The first is one of the files that are held open.
    is_on_held: bool,
}

fn calls() -> impl Strategy<Value = Vec<Call>> {
    use prop::sample::select;
    let kinds = [Kind::Directory, Kind::Directory, Kind::Symlink, Kind::Fifo, Kind::Socket, Kind::CharacterDevice];
    let step = prop_oneof![
        4 => select(kinds.to_vec()).prop_map(Step::Make),
        2 => Just(Step::Create),
        3 => Just(Step::Remove),
        1 => Just(Step::RemoveTree),
        3 => Just(Step::Link),
        9 => select(vec![Collision::Replace, Collision::Replace, Collision::Exchange]).prop_map(Step::Rename),
        3 => (0..12_000u64, 1..6000usize).prop_map(|(offset, length)| Step::Write(offset, length)),
        1 => prop_oneof![Just(0), 0..12_000u64].prop_map(Step::Truncate),
        1 => (0..9000u64, 1..9000u64).prop_map(|(offset, length)| Step::Punch(offset, length)),
        2 => (0..0o7777u32).prop_map(Step::Change),
        2 => prop::option::of(0..600usize).prop_map(Step::SetExtended),
        3 => Just(Step::Hold),
        1 => Just(Step::ForgetNames),
        1 => Just(Step::Restart),
    ];
    let name = prop::option::weighted(0.6, select(vec!["a", "b", "c", "d"]));
    let call = (step, any::<prop::sample::Index>(), any::<prop::sample::Index>(), name, prop::bool::weighted(0.2));
    prop::collection::vec(
        call.prop_map(|(step, first, second, name, is_on_held)| Call { step, first, second, name, is_on_held }),
        60,
    )
}

/// All of a file but its times and its number.
#[derive(Debug, PartialEq)]
struct Seen {
    kind: Kind,
    numbers: [u64; 5],
    contents: Vec<u8>,
    extended: BTreeSet<(Vec<u8>, Vec<u8>)>,
}

fn look(filesystem: &dyn FileSystem, ino: Ino, cx: &mut Context) -> Seen {
    let Attributes { kind, permissions, links, uid, gid, size, device, .. } = filesystem.attributes(ino, cx).unwrap();
    let mut contents = vec![0; if kind == Kind::Regular { size.try_into().unwrap() } else { 0 }];
    match kind {
        Kind::Regular => assert_eq!(filesystem.read(ino, 0, &mut Sink::slice(&mut contents), cx), Ok(contents.len())),
        Kind::Symlink => contents = filesystem.read_link(ino, cx).unwrap(),
        _ => {}
    }
    let numbers = [permissions.into(), links.into(), uid.into(), gid.into(), device];
    Seen { kind, numbers, contents, extended: filesystem.extended(ino, cx).unwrap().into_iter().collect() }
}

/// Each path's inode. Names are listed one at a time, so that each position is tried.
fn walk(filesystem: &dyn FileSystem, cx: &mut Context) -> BTreeMap<String, Ino> {
    let (mut all, mut folders) = (BTreeMap::new(), vec![(String::new(), filesystem.root())]);
    all.extend(folders.clone());
    while let Some((folder, directory)) = folders.pop() {
        let mut position = 0;
        loop {
            let (mut found, from) = (None, position);
            let mut take = |it: Listed| {
                (found, position) = (Some((String::from_utf8(it.name.into()).unwrap(), it.ino, it.kind)), it.next);
                false
            };
            filesystem.list(directory, from, cx, &mut take).unwrap();
            let Some((name, ino, kind)) = found else { break };
            assert_eq!(filesystem.lookup(Name { directory, name: name.as_bytes() }, cx), Ok(ino));
            assert_eq!(kind, Some(filesystem.attributes(ino, cx).unwrap().kind));
            assert_eq!(all.insert(format!("{folder}/{name}"), ino), None);
            folders.extend((kind == Some(Kind::Directory)).then(|| (format!("{folder}/{name}"), ino)));
        }
    }
    all
}

fn entry_at(name: &str, cx: &mut Context) -> Result<Entry> {
    Caller::current(cx).resolve(&path(name, cx), Links::Keep, cx)
}

fn remove(name: &str, cx: &mut Context) -> Result<()> {
    let caller = Caller::current(cx);
    match caller.unlink(&path(name, cx), cx) {
        Err(Errno::EISDIR) => caller.remove_directory(&path(name, cx), cx),
        outcome => outcome,
    }
}

/// One of the two file systems, and the files that are open in it.
struct Side {
    top: &'static str,
    filesystem: Rc<dyn FileSystem>,
    held: Vec<Rc<OpenFile>>,
}

impl Side {
    fn apply(&mut self, call: &Call, paths: &[String], cx: &mut Context) -> Result<()> {
        let (caller, first) = (Caller::current(cx), format!("{}{}", self.top, call.first.get(paths)));
        let second = format!("{}{}", self.top, call.second.get(paths));
        let second = call.name.map_or(second.clone(), |name| format!("{second}/{name}"));
        let file = match call.is_on_held && !self.held.is_empty() {
            true => call.first.get(&self.held).file.handle().unwrap().entry.clone(),
            false => entry_at(&first, cx)?,
        };
        let is_regular = file.inode.kind == Kind::Regular;
        match call.step {
            Step::Make(kind) => {
                let device = if kind == Kind::CharacterDevice { 0x103 } else { 0 };
                let target: &[u8] = if kind == Kind::Symlink { b"nowhere" } else { b"" };
                caller.make(&path(&second, cx), &Wanted { kind, permissions: 0o750, device, target }, cx).map(drop)
            }
            Step::Create => open(&second, O_CREAT | O_EXCL, cx).map(drop),
            Step::Remove => remove(&first, cx),
            Step::RemoveTree => {
                let top = call.first.get(paths);
                let mut within = paths.iter().rev().filter(|it| !top.is_empty() && it.starts_with(top));
                within.try_for_each(|name| remove(&format!("{}{name}", self.top), cx))
            }
            Step::Link => caller.link(&file, &path(&second, cx), cx),
            Step::Rename(collision) => caller.rename(&path(&first, cx), &path(&second, cx), collision, cx),
            Step::Write(offset, length) if is_regular => {
                let open = caller.open_found(file, O_WRONLY | O_NONBLOCK, 0, cx)?;
                write_at(&open, &vec![255; length], offset, cx).map(|count| assert_eq!(count, length))
            }
            Step::Truncate(size) if is_regular => file.truncate(size, cx),
            Step::Punch(offset, length) if is_regular => file.allocate(offset, length, Allocation::PunchHole, true, cx),
            Step::Change(mode) => {
                let permissions = Some(mode).filter(|_| file.inode.kind != Kind::Symlink);
                file.inode.change(&Change { permissions, uid: Some(mode % 3), ..Change::default() }, cx)
            }
            Step::SetExtended(length) => {
                let (ino, name) = (file.inode.ino, format!("trusted.{}", call.name.unwrap_or("e")));
                let exists = self.filesystem.extended(ino, cx)?.iter().any(|(other, _)| *other == name.as_bytes());
                let value = length.or((!exists).then_some(1)).map(|length| vec![7; length]);
                self.filesystem.set_extended(ino, name.as_bytes(), value.as_deref(), cx)
            }
            Step::Hold => open(&first, O_PATH | O_NOFOLLOW, cx).map(|open| self.held.push(open)),
            _ => Ok(()),
        }
    }

    fn held(&self) -> impl Iterator<Item = Ino> {
        self.held.iter().map(|open| open.file.handle().unwrap().inode().ino)
    }
}

/// Returns the paths. `numbers` has the union's number for each of the model's, which never uses one twice.
fn compare([union, model]: &[Side; 2], numbers: &mut BTreeMap<Ino, Ino>, cx: &mut Context) -> Vec<String> {
    let [found, expected] = [union, model].map(|side| walk(&*side.filesystem, cx));
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
    let pairs = found.values().copied().zip(expected.values().copied()).chain(union.held().zip(model.held()));
    let mut owners = BTreeMap::new();
    for (ino, in_model) in pairs {
        assert_eq!(look(&*union.filesystem, ino, cx), look(&*model.filesystem, in_model, cx), "{ino} in {found:?}");
        assert_eq!(*numbers.entry(in_model).or_insert(ino), ino, "a number has changed");
        assert_eq!(*owners.entry(ino).or_insert(in_model), in_model, "two files have one number");
    }
    found.into_keys().collect()
}

#[test]
fn the_union_behaves_as_a_copy_of_the_image_through_changes_and_restarts() {
    let (cx, image) = (start(), image(20_000));
    mount(b"/image", Rc::new(image), "image", true, cx).unwrap();
    let (cases, mut changes) = (std::env::var("EXT4_SEEDS").map_or(40, |count| count.parse().unwrap()), 0);
    check(cases, calls(), |calls| {
        let model = Rc::new(MemoryFs::empty(0, cx));
        model.fill_from(entry_at("/image", cx).unwrap(), cx).unwrap();
        mount(b"/model", model.clone(), "model", false, cx).unwrap();
        let start_both = |blocks, cx: &mut Context| {
            let disk = MemoryDisk::with(blocks);
            MOUNT_POINTS.iter().for_each(|folder| _ = make_directories(format!("/model/{folder}").as_bytes(), cx));
            let union = boot(image, &disk, MOUNT_POINTS, cx);
            let side = |index: usize, filesystem| Side { top: TOPS[index], filesystem, held: Vec::new() };
            (disk, [side(0, union), side(1, model.clone())])
        };
        let ((mut disk, mut sides), mut numbers) = (start_both(Blocks::new(), cx), BTreeMap::new());
        for call in &calls {
            let (paths, union) = (compare(&sides, &mut numbers, cx), sides[0].filesystem.clone());
            match call.step {
                Step::ForgetNames => tree(cx).names.sweep(cx),
                Step::Restart => {
                    union.sync(None, false, cx).unwrap();
                    // What the boot has made is gone unless it has changed, and then gets a new number.
                    for (name, _) in walk(&*union, cx).iter().rev().filter(|it| union.origin(*it.1) == Origin::Boot) {
                        remove(&format!("/model{name}"), cx).unwrap();
                    }
                    numbers.retain(|_, ino| !(FIRST_PLACEHOLDER..FIRST_NEW).contains(ino));
                    (disk, sides) = start_both(disk.blocks.get(), cx);
                }
                _ => {
                    let [found, expected] = sides.each_mut().map(|side| side.apply(call, &paths, cx));
                    assert_eq!(found, expected, "{call:?}");
                    changes += u32::from(found.is_ok());
                }
            }
        }
        compare(&sides, &mut numbers, cx);
        sides[0].filesystem.sync(None, false, cx).unwrap();
        // A mount frees the files that were deleted while open. e2fsck 1.47.0 would leave a FIFO's attributes behind.
        let disk = MemoryDisk::with(disk.blocks.get());
        boot(image, &disk, &[], cx).sync(None, false, cx).unwrap();
        assert_clean(&disk.blocks.get());
    });
    assert!(changes > 20 * cases, "{changes}");
}
