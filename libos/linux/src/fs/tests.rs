//! What the comparison with Linux can't reach: the root image, the memory limit, the name cache, and a second process.

use alloc::rc::Rc;
use std::fs as host;
use std::process::Command;

use libos_erofs::Image;
use linux_raw_sys::general::{O_CREAT, O_RDONLY, O_RDWR, O_WRONLY};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::Context;
use super::filesystem::Allocation;
use super::image::ImageFs;
use super::listing::Listing;
use super::locks::{FileLock, Locks, Owner};
use super::naming::Collision;
use super::union::tests::over;
use super::*;
use crate::fs::file::OpenFile;
use crate::memory::user::{Sink, Source};
use crate::sched::Lock;
use crate::{memory, sched};

const NAMES: usize = 300;

fn original() -> Vec<u8> {
    (1..=250).cycle().take(10_000).collect()
}

/// `/data` with a second name `/dir/twin`, `/dir/sub/leaf`, and [`NAMES`] files in `/many`.
fn image(option: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    host::create_dir_all(at("root/dir/sub")).and(host::create_dir(at("root/many"))).unwrap();
    host::write(at("root/data"), original()).and(host::write(at("root/dir/sub/leaf"), "leaf")).unwrap();
    host::hard_link(at("root/data"), at("root/dir/twin")).unwrap();
    (0..NAMES).for_each(|number| host::write(at(&format!("root/many/file-{number}")), "").unwrap());
    assert!(
        Command::new("mkfs.erofs")
            .args(["--quiet", option])
            .args([at("image"), at("root")])
            .status()
            .unwrap()
            .success()
    );
    host::read(at("image")).unwrap()
}

pub(super) fn parsed(image: Vec<u8>) -> ImageFs {
    ImageFs::new(Image::parse(image.leak()).unwrap())
}

pub fn start() -> &'static mut Context {
    let cx = crate::testing::start();
    let root = over(parsed(image("-Enoinline_data")), cx);
    crate::testing::mount_system(root.clone(), cx).unwrap();
    root.finish_boot();
    cx
}

fn mount_image(at: &[u8], image: ImageFs, read_only: bool, cx: &mut Context) -> Result<()> {
    let union = over(image, cx);
    union.finish_boot();
    mount(at, union, "it", read_only, cx)
}

pub(super) fn path(text: &str, cx: &Context) -> Path {
    Path::new(text.as_bytes(), cx).unwrap()
}

pub(super) fn open(name: &str, flags: u32, cx: &mut Context) -> Result<Rc<OpenFile>> {
    Caller::current(cx).open(&path(name, cx), flags, 0o644, cx)
}

pub(super) fn content(open: &OpenFile, cx: &mut Context) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 16];
    let count = open.file.read_at(open, &mut Sink::slice(&mut bytes), 0, cx).unwrap();
    bytes[..count].into()
}

pub(super) fn write_at(open: &OpenFile, bytes: &[u8], offset: u64, cx: &mut Context) -> Result<usize> {
    open.file.write_at(open, &mut Source::slice(bytes), offset, cx)
}

pub(super) fn next_name(directory: &OpenFile, cx: &mut Context) -> Result<Option<String>> {
    let mut name = None;
    directory.downcast::<Listing>().ok_or(Errno::ENOTDIR)?.list(directory, cx, |entry| {
        name.is_none().then(|| name = Some(String::from_utf8_lossy(entry.name).into_owned())).is_some()
    })?;
    Ok(name)
}

pub(super) fn check<T: Strategy>(cases: u32, inputs: T, test: impl FnMut(T::Value)) {
    let test = Lock::new(Some(test));
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let passes = |input| {
        let mut run = test.take().unwrap();
        run(input);
        test.replace(Some(run));
        Ok(())
    };
    TestRunner::new(config).run(&inputs, passes).unwrap();
}

#[test]
fn a_write_to_the_image_shows_under_every_name() {
    let cx = start();
    let reader = open("/dir/twin", O_RDONLY, cx).unwrap();
    let inode = reader.file.handle().unwrap().inode();
    assert!(inode.filesystem().image_offset(inode.ino, cx).is_some());
    write_at(&open("/data", O_WRONLY, cx).unwrap(), b"new", 5000, cx).unwrap();
    let mut expected = original();
    expected[5000..5003].copy_from_slice(b"new");
    assert_eq!(content(&reader, cx), expected);
    assert_eq!(inode.filesystem().image_offset(inode.ino, cx), None);
}

#[test]
fn a_directory_of_the_image_moves_with_its_files_and_a_new_one_in_its_place_is_empty() {
    let cx = start();
    let caller = Caller::current(cx);
    assert_eq!(caller.remove_directory(&path("/dir", cx), cx), Err(Errno::ENOTEMPTY));
    caller.rename(&path("/dir", cx), &path("/many/moved", cx), Collision::Refuse, cx).unwrap();
    caller.make(&path("/dir", cx), &Wanted::new(Kind::Directory, 0o755), cx).unwrap();
    tree(cx).names.sweep(cx);
    assert_eq!(content(&open("/many/moved/sub/../sub/leaf", O_RDONLY, cx).unwrap(), cx), b"leaf");
    assert_eq!(open("/dir/sub", O_RDONLY, cx).err(), Some(Errno::ENOENT));
    assert_eq!(open("/many", O_RDONLY, cx).unwrap().file.stat(cx).unwrap().links, 3);
}

#[test]
fn a_listing_that_starts_in_the_image_survives_the_removal_of_what_it_lists() {
    let cx = start();
    let directory = open("/many", O_RDONLY, cx).unwrap();
    let mut listed = 0;
    while let Some(name) = next_name(&directory, cx).unwrap() {
        listed += 1;
        if listed > 2 {
            Caller::current(cx).unlink(&path(&format!("/many/{name}"), cx), cx).unwrap();
        }
    }
    assert_eq!(listed, 2 + NAMES);
    Caller::current(cx).remove_directory(&path("/many", cx), cx).unwrap();
}

#[test]
fn a_file_over_the_image_behaves_as_a_vector_of_bytes() {
    let cx = start();
    let images = ["-Enoinline_data", "-T0"].map(|option| parsed(image(option)));
    let edits = proptest::collection::vec((0..3, 0..20_000usize, 1..9000usize), 0..8);
    check(100, (0..2usize, edits), |(which, edits)| {
        mount_image(b"/case", images[which], false, cx).unwrap();
        let (file, mut model) = (open("/case/data", O_RDWR, cx).unwrap(), original());
        let entry = &file.file.handle().unwrap().entry;
        for (edit, start, length) in edits {
            let size = model.len();
            match edit {
                0 => {
                    assert_eq!(write_at(&file, &vec![255; length], start as u64, cx), Ok(length));
                    model.resize(size.max(start + length), 0);
                    model[start..start + length].fill(255);
                }
                1 => {
                    entry.truncate(start as u64, cx).unwrap();
                    model.resize(start, 0);
                }
                _ => {
                    entry.allocate(start as u64, length as u64, Allocation::PunchHole, true, cx).unwrap();
                    model[start.min(size)..size.min(start + length)].fill(0);
                }
            }
            assert!(content(&file, cx) == model);
        }
    });
}

#[test]
fn a_damaged_image_gives_only_errors() {
    let cx = start();
    let whole = image("-T0");
    let used: Vec<usize> = (1024..whole.len()).filter(|&at| whole[at] != 0).collect();
    let place = prop_oneof![1024..2048usize, proptest::sample::select(used)];
    check(300, proptest::collection::vec((place, any::<u8>()), 1..20), |damage| {
        let mut bytes = whole.clone();
        damage.into_iter().for_each(|(at, value)| bytes[at] = value);
        let Ok(image) = Image::parse(bytes.leak()) else { return };
        if mount_image(b"/case", ImageFs::new(image), false, cx).is_err() {
            return;
        }
        let caller = Caller::current(cx);
        for name in ["data", "dir/twin", "dir/sub/leaf", "dir/sub", "dir", "many/file-7", "many"] {
            let name = format!("/case/{name}");
            if let Ok(file) = open(&name, O_RDWR, cx).or_else(|_| open(&name, linux_raw_sys::general::O_DIRECTORY, cx))
            {
                _ = (next_name(&file, cx), file.file.read_at(&file, &mut Sink::slice(&mut [0; 9000]), 3, cx));
                _ = file.file.write_at(&file, &mut Source::slice(b"new"), 5000, cx);
            }
            _ = caller.rename(&path(&name, cx), &path("/case/moved", cx), Collision::Replace, cx);
            _ = caller
                .unlink(&path("/case/moved", cx), cx)
                .or_else(|_| caller.remove_directory(&path("/case/moved", cx), cx));
        }
    });
}

#[test]
fn files_fill_the_memory_limit_to_enospc_and_the_last_close_gives_it_back() {
    let cx = start();
    memory::set_limit(2 << 20, cx);
    let file = open("/dev/shm/large", O_WRONLY | O_CREAT, cx).unwrap();
    let written = write_at(&file, &vec![1; 3 << 20], 0, cx).unwrap();
    assert!((1 << 20..2 << 20).contains(&written));
    assert_eq!(write_at(&file, b"x", written as u64, cx), Err(Errno::ENOSPC));
    Caller::current(cx).unlink(&path("/dev/shm/large", cx), cx).unwrap();
    assert_eq!(memory::used(cx), written);
    drop(file);
    assert_eq!(memory::used(cx), 0);
}

#[test]
fn a_sweep_forgets_unused_names_and_keeps_open_files_and_mounts() {
    let cx = start();
    let resolve = |name, cx: &mut Context| Caller::current(cx).resolve(&path(name, cx), Links::Follow, cx).unwrap();
    let (unused, held) = (Rc::downgrade(&resolve("/data", cx)), resolve("/dir/sub/leaf", cx));
    write_at(&open("/dev/shm/note", O_WRONLY | O_CREAT, cx).unwrap(), b"kept", 0, cx).unwrap();
    for number in 0..10_000 {
        open(&format!("/dev/shm/{number}"), O_CREAT, cx).unwrap();
    }
    assert_eq!(unused.strong_count(), 0);
    assert!(Rc::ptr_eq(&held, &resolve("/dir/sub/leaf", cx)));
    assert_eq!(content(&open("/dev/shm/note", O_RDONLY, cx).unwrap(), cx), b"kept");
}

#[test]
fn a_mount_keeps_its_place_and_a_read_only_one_refuses_changes() {
    let cx = start();
    mount_image(b"/new/volume", parsed(image("-T0")), true, cx).unwrap();
    let caller = Caller::current(cx);
    assert_eq!(content(&open("/new/volume/../volume/data", O_RDONLY, cx).unwrap(), cx), original());
    assert_eq!(open("/new/volume/data", O_WRONLY, cx).err(), Some(Errno::EROFS));
    assert_eq!(open("/new/volume/other", O_CREAT, cx).err(), Some(Errno::EROFS));
    assert_eq!(caller.unlink(&path("/new/volume/data", cx), cx), Err(Errno::EROFS));
    assert_eq!(caller.remove_directory(&path("/new/volume", cx), cx), Err(Errno::EBUSY));
    assert_eq!(caller.rename(&path("/new/volume", cx), &path("/other", cx), Collision::Replace, cx), Err(Errno::EBUSY));
    caller.rename(&path("/new", cx), &path("/with space", cx), Collision::Replace, cx).unwrap();
    let mounts = String::from_utf8(content(&open("/proc/mounts", O_RDONLY, cx).unwrap(), cx)).unwrap();
    assert!(mounts.ends_with("it /with\\040space/volume overlay ro,relatime 0 0\n"), "{mounts}");
}

#[test]
fn a_deep_chain_of_removed_directories_is_freed_without_recursion() {
    let cx = start();
    let top_folder = Caller::current(cx).resolve(&path("/dev/shm", cx), Links::Follow, cx).unwrap();
    let (caller, mut chain) = (Caller::current(cx), vec![top_folder]);
    let below = |start: &Entry| Path { start: start.clone(), text: b"d".into() };
    for depth in 0..50_000 {
        chain.push(caller.make(&below(&chain[depth]), &Wanted::new(Kind::Directory, 0o755), cx).unwrap());
    }
    let deepest = chain.pop();
    chain.iter().rev().for_each(|parent| caller.remove_directory(&below(parent), cx).unwrap());
    let top = Rc::downgrade(&chain[1].dentry);
    drop((chain, deepest));
    assert_eq!(top.strong_count(), 0);
}

#[test]
fn locks_behave_as_a_table_of_bytes() {
    const BYTES: usize = 12;
    let requests =
        proptest::collection::vec((0..3usize, proptest::option::of(any::<bool>()), 0..BYTES, 0..BYTES), 0..30);
    check(300, requests, |requests| {
        let (mut locks, mut model) = (Locks::default(), [[None; BYTES]; 3]);
        for (owner, kind, a, b) in requests {
            let (range, exclusive) = (a.min(b)..=a.max(b), kind == Some(true));
            let lock = FileLock {
                owner: Owner::Process(owner.try_into().unwrap()),
                exclusive,
                first: a.min(b) as u64,
                last: a.max(b) as u64,
            };
            let mut others = (0..3).filter(|&other| other != owner).flat_map(|other| &model[other][range.clone()]);
            let is_free = kind.is_none() || !others.any(|held| held.is_some_and(|held: bool| held || exclusive));
            match kind {
                Some(_) => assert_eq!(locks.take(lock).is_ok(), is_free),
                None => locks.release(&lock),
            }
            if is_free {
                model[owner][range].fill(kind);
            }
        }
    });
}

#[test]
fn two_processes_that_would_wait_for_each_other_meet_edeadlk() {
    let cx = start();
    let byte = |process, at| FileLock { owner: Owner::Process(process), exclusive: true, first: at, last: at };
    let file = open("/data", O_RDWR, cx).unwrap();
    let (handle, other) = (file.file.handle().unwrap(), file.clone());
    handle.lock(byte(1, 1), false, cx).and(handle.lock(byte(2, 2), false, cx)).unwrap();
    sched::spawn(cx, move |cx| other.file.handle().unwrap().lock(byte(2, 1), true, cx).unwrap()).unwrap();
    sched::yield_now(cx);
    assert_eq!(handle.lock(byte(1, 2), true, cx), Err(Errno::EDEADLK));
    file.file.descriptor_closed(1, cx);
    sched::yield_now(cx);
    assert_eq!(handle.lock(byte(1, 1), false, cx), Err(Errno::EAGAIN));
}
