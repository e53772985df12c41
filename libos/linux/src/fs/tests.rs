//! What the comparison with Linux can't reach: the root image, the memory limit, the name cache, and a second process.

use std::fs as host;
use std::process::Command;

use libos_erofs::Image;
use linux_raw_sys::general::{O_CREAT, O_RDONLY, O_RDWR, O_WRONLY};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::filesystem::Allocation;
use super::listing::Listing;
use super::locks::{Lock, Locks, Owner};
use super::memory::MemoryFs;
use super::naming::Collision;
use super::*;
use crate::file::OpenFile;
use crate::user::{Sink, Source};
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

fn start_on(image: Vec<u8>) -> Result<()> {
    layout::mount_system(MemoryFs::over(Image::parse(image.leak()).map_err(|_| Errno::EUCLEAN)?))
}

fn start() {
    start_on(image("-Enoinline_data")).unwrap();
}

fn path(text: &str) -> Path {
    Path::new(text.as_bytes()).unwrap()
}

fn open(name: &str, flags: u32) -> Result<Rc<OpenFile>> {
    Caller::current().open(&path(name), flags, 0o644)
}

fn content(open: &OpenFile) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 16];
    let count = open.file.read_at(open, &mut Sink::slice(&mut bytes), 0).unwrap();
    bytes[..count].into()
}

fn write_at(open: &OpenFile, bytes: &[u8], offset: u64) -> Result<usize> {
    open.file.write_at(open, &mut Source::slice(bytes), offset)
}

fn next_name(directory: &OpenFile) -> Result<Option<String>> {
    let mut name = None;
    directory.downcast::<Listing>().ok_or(Errno::ENOTDIR)?.list(directory, |entry| {
        name.is_none().then(|| name = Some(String::from_utf8_lossy(entry.name).into_owned())).is_some()
    })?;
    Ok(name)
}

fn check<T: Strategy>(cases: u32, inputs: T, test: impl Fn(T::Value)) {
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let passes = |input| {
        test(input);
        Ok(())
    };
    TestRunner::new(config).run(&inputs, passes).unwrap();
}

#[test]
fn a_write_to_the_image_copies_one_page_and_shows_under_every_name() {
    start();
    let (reader, before) = (open("/dir/twin", O_RDONLY).unwrap(), memory::used());
    let inode = reader.file.handle().unwrap().inode();
    assert!(inode.filesystem().image_offset(inode.ino).is_some());
    write_at(&open("/data", O_WRONLY).unwrap(), b"new", 5000).unwrap();
    let mut expected = original();
    expected[5000..5003].copy_from_slice(b"new");
    assert_eq!((content(&reader), memory::used() - before), (expected, memory::PAGE_SIZE));
    assert_eq!(inode.filesystem().image_offset(inode.ino), None);
}

#[test]
fn a_directory_of_the_image_moves_with_its_files_and_a_new_one_in_its_place_is_empty() {
    start();
    let caller = Caller::current();
    assert_eq!(caller.remove_directory(&path("/dir")), Err(Errno::ENOTEMPTY));
    caller.rename(&path("/dir"), &path("/many/moved"), Collision::Refuse).unwrap();
    caller.make(&path("/dir"), &Wanted::new(Kind::Directory, 0o755)).unwrap();
    tree().sweep();
    assert_eq!(content(&open("/many/moved/sub/../sub/leaf", O_RDONLY).unwrap()), b"leaf");
    assert_eq!(open("/dir/sub", O_RDONLY).err(), Some(Errno::ENOENT));
    assert_eq!(open("/many", O_RDONLY).unwrap().file.stat().unwrap().links, 3);
}

#[test]
fn a_listing_that_starts_in_the_image_survives_the_removal_of_what_it_lists() {
    start();
    let directory = open("/many", O_RDONLY).unwrap();
    let names = core::iter::from_fn(|| next_name(&directory).unwrap()).skip(2);
    assert_eq!(names.map(|name| Caller::current().unlink(&path(&format!("/many/{name}"))).unwrap()).count(), NAMES);
    Caller::current().remove_directory(&path("/many")).unwrap();
}

#[test]
fn a_file_over_the_image_behaves_as_a_vector_of_bytes() {
    start();
    let images = ["-Enoinline_data", "-T0"].map(|option| Image::parse(image(option).leak()).unwrap());
    let edits = proptest::collection::vec((0..3, 0..20_000usize, 1..9000usize), 0..8);
    check(300, (0..2usize, edits), |(which, edits)| {
        mount(b"/case", Rc::new(MemoryFs::over(images[which])), "case", false).unwrap();
        let (file, mut model) = (open("/case/data", O_RDWR).unwrap(), original());
        let entry = &file.file.handle().unwrap().entry;
        for (edit, start, length) in edits {
            let size = model.len();
            match edit {
                0 => {
                    assert_eq!(write_at(&file, &vec![255; length], start as u64), Ok(length));
                    model.resize(size.max(start + length), 0);
                    model[start..start + length].fill(255);
                }
                1 => {
                    entry.truncate(start as u64).unwrap();
                    model.resize(start, 0);
                }
                _ => {
                    entry.allocate(start as u64, length as u64, Allocation::PunchHole, true).unwrap();
                    model[start.min(size)..size.min(start + length)].fill(0);
                }
            }
            assert!(content(&file) == model);
        }
    });
}

#[test]
fn a_damaged_image_gives_only_errors() {
    start();
    let whole = image("-T0");
    let used: Vec<usize> = (1024..whole.len()).filter(|&at| whole[at] != 0).collect();
    let place = prop_oneof![1024..2048usize, proptest::sample::select(used)];
    check(300, proptest::collection::vec((place, any::<u8>()), 1..20), |damage| {
        let mut bytes = whole.clone();
        damage.into_iter().for_each(|(at, value)| bytes[at] = value);
        let Ok(image) = Image::parse(bytes.leak()) else { return };
        if mount(b"/case", Rc::new(MemoryFs::over(image)), "case", false).is_err() {
            return;
        }
        let caller = Caller::current();
        for name in ["data", "dir/twin", "dir/sub/leaf", "dir/sub", "dir", "many/file-7", "many"] {
            let name = format!("/case/{name}");
            if let Ok(file) = open(&name, O_RDWR).or_else(|_| open(&name, linux_raw_sys::general::O_DIRECTORY)) {
                _ = (next_name(&file), file.file.read_at(&file, &mut Sink::slice(&mut [0; 9000]), 3));
                _ = file.file.write_at(&file, &mut Source::slice(b"new"), 5000);
            }
            _ = caller.rename(&path(&name), &path("/case/moved"), Collision::Replace);
            _ = caller.unlink(&path("/case/moved")).or_else(|_| caller.remove_directory(&path("/case/moved")));
        }
    });
}

#[test]
fn files_fill_the_memory_limit_to_enospc_and_the_last_close_gives_it_back() {
    start();
    memory::set_limit(2 << 20);
    let file = open("/tmp/large", O_WRONLY | O_CREAT).unwrap();
    let written = write_at(&file, &vec![1; 3 << 20], 0).unwrap();
    assert!((1 << 20..2 << 20).contains(&written));
    assert_eq!(write_at(&file, b"x", written as u64), Err(Errno::ENOSPC));
    Caller::current().unlink(&path("/tmp/large")).unwrap();
    assert_eq!(memory::used(), written);
    drop(file);
    assert_eq!(memory::used(), 0);
}

#[test]
fn a_sweep_forgets_unused_names_and_keeps_open_files_and_mounts() {
    start();
    let resolve = |name| Caller::current().resolve(&path(name), Links::Follow).unwrap();
    let (unused, held) = (Rc::downgrade(&resolve("/data")), resolve("/dir/sub/leaf"));
    write_file(b"/dev/shm/note", b"kept").unwrap();
    for number in 0..10_000 {
        open(&format!("/tmp/{number}"), O_CREAT).unwrap();
    }
    assert_eq!(unused.strong_count(), 0);
    assert!(Rc::ptr_eq(&held, &resolve("/dir/sub/leaf")));
    assert_eq!(content(&open("/dev/shm/note", O_RDONLY).unwrap()), b"kept");
}

#[test]
fn a_mount_keeps_its_place_and_a_read_only_one_refuses_changes() {
    start();
    mount(b"/new/volume", Rc::new(MemoryFs::over(Image::parse(image("-T0").leak()).unwrap())), "it", true).unwrap();
    let caller = Caller::current();
    assert_eq!(content(&open("/new/volume/../volume/data", O_RDONLY).unwrap()), original());
    assert_eq!(open("/new/volume/data", O_WRONLY).err(), Some(Errno::EROFS));
    assert_eq!(open("/new/volume/other", O_CREAT).err(), Some(Errno::EROFS));
    assert_eq!(caller.unlink(&path("/new/volume/data")), Err(Errno::EROFS));
    assert_eq!(caller.remove_directory(&path("/new/volume")), Err(Errno::EBUSY));
    assert_eq!(caller.rename(&path("/new/volume"), &path("/other"), Collision::Replace), Err(Errno::EBUSY));
    caller.rename(&path("/new"), &path("/with space"), Collision::Replace).unwrap();
    let mounts = String::from_utf8(content(&open("/proc/mounts", O_RDONLY).unwrap())).unwrap();
    assert!(mounts.ends_with("it /with\\040space/volume overlay ro,relatime 0 0\n"), "{mounts}");
}

#[test]
fn a_deep_chain_of_removed_directories_is_freed_without_recursion() {
    start();
    let (caller, mut chain) = (Caller::current(), vec![tree().root.clone()]);
    let below = |start: &Rc<Entry>| Path { start: start.clone(), text: b"d".into() };
    for depth in 0..50_000 {
        chain.push(caller.make(&below(&chain[depth]), &Wanted::new(Kind::Directory, 0o755)).unwrap());
    }
    let deepest = chain.pop();
    chain.iter().rev().for_each(|parent| caller.remove_directory(&below(parent)).unwrap());
    let top = Rc::downgrade(&chain[1]);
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
            let lock =
                Lock { owner: Owner::Process(owner as i32), exclusive, first: a.min(b) as u64, last: a.max(b) as u64 };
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
    start();
    let byte = |process, at| Lock { owner: Owner::Process(process), exclusive: true, first: at, last: at };
    let file = open("/data", O_RDWR).unwrap();
    let (handle, other) = (file.file.handle().unwrap(), file.clone());
    handle.lock(byte(1, 1), false).and(handle.lock(byte(2, 2), false)).unwrap();
    sched::spawn(move || other.file.handle().unwrap().lock(byte(2, 1), true).unwrap()).unwrap();
    sched::yield_now();
    assert_eq!(handle.lock(byte(1, 2), true), Err(Errno::EDEADLK));
    file.file.descriptor_closed(1);
    sched::yield_now();
    assert_eq!(handle.lock(byte(1, 1), false), Err(Errno::EAGAIN));
}
