//! The union on a disk in memory. [`model`] tries changes at random, and these tests what it can't.

mod disk;
mod model;

use std::fs as host;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::rc::Rc;

use linux_raw_sys::general::{O_CREAT, O_RDONLY, O_RDWR, O_WRONLY};

use self::disk::{Blocks, MemoryDisk, assert_clean};
use super::Union;
use super::layer::Layer;
use crate::fs::filesystem::{FileSystem, Origin};
use crate::fs::image::ImageFs;
use crate::fs::mounting::make_directories;
use crate::fs::tests::{open, parsed, path, write_at};
use crate::fs::tmpfs::MemoryFs;
use crate::fs::walk::Caller;
use crate::fs::{Context, mount};
use crate::memory::user::Sink;
use crate::{Errno, sched};

/// Many times what the smallest cache lets be dirty.
const LARGE: usize = 3 << 20;
const ID: &str = "1d";

/// On a blank disk, and still booting.
pub fn over(image: ImageFs, cx: &mut Context) -> Rc<dyn FileSystem> {
    Rc::new(Union::new(image, Layer::blank(Some(MemoryDisk::with(Blocks::new()).attach()), image, ID), cx).unwrap())
}

fn pattern(length: usize) -> Vec<u8> {
    (1..=251).cycle().take(length).collect()
}

/// Every name in it is a, b, c or d. `/d` is a file of this size.
fn image(size: usize) -> ImageFs {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join("root").join(name);
    for name in ["a/a/a", "a/b", "b/a", "b/b"] {
        host::create_dir_all(at(name)).unwrap();
    }
    for (name, length) in [("d", size), ("c", 9000), ("a/c", 0), ("a/a/c", 4096), ("a/b/d", 5), ("b/a/a", 70)] {
        host::write(at(name), pattern(length)).unwrap();
    }
    for (file, name) in [("c", "a/d"), ("c", "b/c"), ("a/b/d", "a/a/d")] {
        host::hard_link(at(file), at(name)).unwrap();
    }
    symlink("nowhere", at("b/d")).unwrap();
    let file = folder.path().join("image");
    let packed = Command::new("mkfs.erofs").args(["--quiet", "-Enoinline_data"]).args([&file, &at("")]).status();
    assert!(packed.unwrap().success());
    parsed(host::read(file).unwrap())
}

fn start() -> &'static mut Context {
    let cx = crate::testing::start();
    crate::testing::mount_system(Rc::new(MemoryFs::empty(0o755, cx)), cx).unwrap();
    cx
}

/// Mounts it on `/union`, over the last one, and makes these folders as a boot does.
fn boot(image: ImageFs, disk: &Rc<MemoryDisk>, folders: &[&str], cx: &mut Context) -> Rc<Union> {
    let layer = Layer::open(disk.attach(), image, ID, cx).unwrap();
    let union = Rc::new(Union::new(image, layer, cx).unwrap());
    mount(b"/union", union.clone(), "union", false, cx).unwrap();
    folders.iter().for_each(|folder| _ = make_directories(format!("/union/{folder}").as_bytes(), cx));
    union.finish_boot();
    union
}

fn read(name: &str, cx: &mut Context) -> Vec<u8> {
    let (file, mut bytes) = (open(name, O_RDONLY, cx).unwrap(), vec![0; 2 * LARGE]);
    let count = file.file.read_at(&file, &mut Sink::slice(&mut bytes), 0, cx).unwrap();
    bytes[..count].into()
}

#[test]
fn booting_reading_and_syncing_ask_nothing_of_the_disk() {
    let (cx, disk) = (start(), MemoryDisk::with(Blocks::new()));
    let union = boot(image(10), &disk, &["mnt/point"], cx);
    disk.requests.set(0);
    assert_eq!(read("/union/c", cx), pattern(9000));
    drop(open("/union/d", O_RDWR, cx).unwrap());
    union.sync(None, false, cx).and(union.usage(cx)).unwrap();
    let point = open("/union/mnt/point", O_RDONLY, cx).unwrap().file.stat(cx).unwrap().inode;
    assert_eq!((disk.requests.get(), union.origin(point)), (0, Origin::Boot));
    open("/union/mnt/point/file", O_CREAT, cx).unwrap();
    assert_eq!((disk.requests.get() > 0, union.origin(point)), (true, Origin::Written));
}

#[test]
fn a_power_cut_during_a_copy_leaves_the_old_contents_or_the_new() {
    let (cx, image, disk) = (start(), image(LARGE), MemoryDisk::with(Blocks::new()));
    let union = boot(image, &disk, &[], cx);
    disk.flushed.replace(Some(Vec::new()));
    // Its commits fall in the middle of the copy.
    let committer = union.clone();
    let commit = move |cx: &mut Context| {
        for _ in 0..4 {
            committer.sync(None, false, cx).unwrap();
            sched::yield_now(cx);
        }
    };
    sched::spawn(cx, commit).unwrap();
    write_at(&open("/union/d", O_WRONLY, cx).unwrap(), b"new", 0, cx).unwrap();
    union.sync(None, false, cx).unwrap();

    let (old, new) = (pattern(LARGE), [b"new", &pattern(LARGE)[3..]].concat());
    let (mut unfinished, mut last) = (0, Vec::new());
    for blocks in disk.flushed.take().unwrap() {
        let copied = blocks.len();
        if blocks.contains_key(&0) {
            assert_clean(&blocks);
        }
        boot(image, &MemoryDisk::with(blocks), &[], cx);
        last = read("/union/d", cx);
        assert!(last == old || last == new);
        unfinished += usize::from(last == old && copied > 100);
        write_at(&open("/union/d", O_WRONLY, cx).unwrap(), b"new", 0, cx).unwrap();
        assert!(read("/union/d", cx) == new);
    }
    assert!(unfinished > 0 && last == new);
}

#[test]
fn a_copy_that_finds_no_room_changes_nothing_and_gives_its_room_back() {
    let (cx, disk) = (start(), MemoryDisk::with(Blocks::new()));
    let union = boot(image(LARGE), &disk, &[], cx);
    let filler = open("/union/filler", O_CREAT | O_WRONLY, cx).unwrap();
    let size = write_at(&filler, &vec![1; 16 << 20], 0, cx).unwrap();
    filler.file.handle().unwrap().entry.truncate((size - LARGE / 2) as u64, cx).unwrap();
    let (file, free) = (open("/union/d", O_WRONLY, cx).unwrap(), union.usage(cx).unwrap().free_blocks);
    let before = file.file.stat(cx).unwrap();
    assert_eq!(write_at(&file, b"new", 0, cx), Err(Errno::ENOSPC));
    let after = file.file.stat(cx).unwrap();
    assert_eq!((after.size, after.modified, after.changed), (before.size, before.modified, before.changed));
    assert!(read("/union/d", cx) == pattern(LARGE) && union.usage(cx).unwrap().free_blocks + 4 > free);

    drop(filler);
    Caller::current(cx).unlink(&path("/union/filler", cx), cx).unwrap();
    assert_eq!(write_at(&file, b"new", 0, cx), Ok(3));
    union.sync(None, false, cx).unwrap();
    assert_clean(&disk.blocks.get());
}

#[test]
fn a_layer_of_another_image_or_version_is_refused() {
    let (cx, first, disk) = (start(), image(10), MemoryDisk::with(Blocks::new()));
    let union = boot(first, &disk, &[], cx);
    open("/union/new", O_CREAT, cx).unwrap();
    union.sync(None, false, cx).unwrap();
    let mut refusal = |image, id| Layer::open(MemoryDisk::with(disk.blocks.get()).attach(), image, id, cx).err();
    assert_eq!(refusal(first, ID), None);
    assert!(refusal(image(10_000), ID).unwrap().contains("another image"));
    assert!(refusal(first, "2d").unwrap().contains("another image"));

    let name = libos_ext4::Name { directory: libos_ext4::ROOT, name: b"format" };
    let link = libos_ext4::NewNode { mode: 0o120_777, target: b"2 what follows", ..Default::default() };
    union.layer.ext4().unwrap().volume.blocking(cx).create(Some(name), &link).unwrap();
    union.sync(None, false, cx).unwrap();
    assert!(Layer::open(disk.attach(), first, ID, cx).err().unwrap().contains("version '2', not 1"));
}
