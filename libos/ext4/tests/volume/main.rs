//! The driver against e2fsprogs, on a simulated disk. `EXT4_SEEDS=N` runs the random tests with more seeds.

mod disk;
mod extended;
mod format;
mod hostile;
mod kills;
mod model;
mod room;
mod turns;
mod whiteouts;

use std::collections::BTreeMap;
use std::fs;

use disk::{Disk, Image};
use fastrand::Rng;
use libos_ext4::{BLOCK, Change, Error, Ino, Name, NewNode, ROOT, Time, Volume};
use model::{Model, Snapshot, read_all};

const FILE: NewNode = NewNode { mode: 0o100_644, uid: 0, gid: 0, device: 0, target: b"" };
const DIRECTORY: NewNode = NewNode { mode: 0o040_755, ..FILE };
/// Several groups, most of them never initialized.
const SMALL_GROUPS: &[&str] = &["-g", "1024", "-N", "256"];

fn seeds(default: u64) -> std::ops::Range<u64> {
    0..std::env::var("EXT4_SEEDS").map_or(default, |count| count.parse().unwrap())
}

fn top(name: &str) -> Name<'_> {
    Name { directory: ROOT, name: name.as_bytes() }
}

fn contents(volume: &Volume, ino: Ino) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let loan = volume.read(ino, bytes.len() as u64, 100_000).unwrap();
        if loan.range.is_empty() {
            return bytes;
        }
        bytes.extend_from_slice(&loan.buffer[loan.range]);
    }
}

/// A few names at a time, as `getdents` does.
fn list(volume: &Volume, directory: Ino) -> BTreeMap<Vec<u8>, Ino> {
    let (mut names, mut position) = (BTreeMap::new(), 0);
    loop {
        let (before, start) = (names.len(), position);
        let mut take = |it: libos_ext4::Listed| {
            assert!(names.insert(it.name.to_vec(), it.ino).is_none());
            position = it.next;
            names.len() < before + 7
        };
        volume.list(directory, start, &mut take).unwrap();
        if names.len() == before {
            return names;
        }
    }
}

fn unmounted(volume: Volume, disk: &Disk) -> Image {
    volume.unmount().unwrap();
    let image = disk.durable.borrow().clone();
    image.assert_clean();
    image
}

#[test]
fn random_calls_agree_with_a_model_also_on_a_full_volume() {
    for seed in seeds(4) {
        let disk = Disk::new(&Image::new([10, 40][usize::from(seed % 2 == 0)], SMALL_GROUPS), seed);
        let (volume, mut model) = (disk.mount(), Model::new(seed, true));
        for step in 1..=1500 {
            model.step(&volume);
            if model.random.u8(..20) == 0 {
                volume.sync(model.random.bool()).unwrap();
            }
            if step % 300 == 0 {
                assert!(read_all(&volume) == model.snapshot(), "seed {seed}, step {step}");
                volume.sync(true).unwrap();
                assert!(
                    read_all(&Disk::new(&disk.power_cut(), 0).mount()) == model.snapshot(),
                    "seed {seed}, step {step}"
                );
            }
        }
        assert!(read_all(&Disk::new(&unmounted(volume, &disk), 0).mount()) == model.snapshot(), "seed {seed}");
    }
}

#[test]
fn a_power_cut_leaves_a_clean_volume_as_it_was_at_some_moment_since_the_last_sync() {
    let mut cuts = 0;
    for seed in seeds(4) {
        let disk = Disk::new(&Image::new([10, 24][usize::from(seed % 2 == 0)], SMALL_GROUPS), seed);
        let (volume, mut model) = (disk.mount(), Model::new(seed, false));
        let mut history = vec![model.snapshot()];
        disk.cut_odds.set(60);
        for step in (0..700).rev() {
            model.step(&volume);
            history.push(model.snapshot());
            let is_durable = match model.random.u8(..12) {
                _ if step == 0 => {
                    disk.cut_odds.set(20);
                    volume.unmount().map(|()| true).unwrap()
                }
                0 => volume.sync(model.random.bool()).map(|()| true).unwrap(),
                1 => (volume.start_commit(), false).1,
                _ => false,
            };
            for image in disk.cuts.take() {
                let found = check_recovery(&image, cuts);
                assert!(
                    history.windows(2).any(|it| model.is_between(&found, &it[0], &it[1])),
                    "seed {seed}, step {step}"
                );
                cuts += 1;
            }
            if is_durable {
                history.drain(..history.len() - 1);
            }
        }
    }
    assert!(cuts > 50, "only {cuts} power cuts");
}

/// `e2fsck`, we, and we without writing must all find the same, even if power fails again meanwhile.
fn check_recovery(image: &Image, seed: u64) -> Snapshot {
    let reader = Disk::new(image, seed);
    let found = read_all(&Volume::mount(reader.clone(), true, 0).unwrap());
    assert!(reader.power_cut().blocks == image.blocks);
    let replayed = image.replayed();
    replayed.assert_clean();
    let disk = Disk::new(image, seed);
    disk.cut_odds.set(100);
    let ours = unmounted(disk.mount(), &disk);
    for image in [replayed, ours].iter().chain(disk.cuts.borrow().iter()) {
        assert!(read_all(&Disk::new(image, 0).mount()) == found);
    }
    found
}

#[test]
fn an_append_is_made_durable_with_one_flush() {
    let disk = Disk::new(&Image::new(64, &[]), 0);
    let volume = disk.mount();
    let log = volume.create(Some(top("log")), &FILE).unwrap();
    volume.sync(false).unwrap();
    let before = disk.flushes.get();
    for number in 0..50 {
        volume.write(log, number * 1000, &[b'x'; 1000]).unwrap();
        volume.sync(true).unwrap();
        volume.sync(false).unwrap();
    }
    assert_eq!(disk.flushes.get() - before, 50);
    assert_eq!(disk.power_cut().replayed().debugfs("cat log"), [b'x'; 50_000]);
}

#[test]
fn an_overwrite_between_two_checkpoints_is_not_hidden_by_the_journals_copy() {
    let disk = Disk::new(&Image::new(64, &[]), 0);
    let volume = Volume::mount(disk.clone(), false, 64 << 20).unwrap();
    let [padding, file] = ["padding", "file"].map(|name| volume.create(Some(top(name)), &FILE).unwrap());
    volume.reserve(padding, 0, 1 << 20).unwrap();
    volume.write(file, 0, &[0; BLOCK]).unwrap();
    volume.sync(false).unwrap();
    disk.is_slow.set(true);
    for round in 1..=255 {
        volume.write(if round <= 120 { file } else { padding }, 0, &[round; BLOCK]).unwrap();
        volume.start_commit();
    }
    while volume.is_busy() {
        libos_ext4::Host::wait(&*disk);
        volume.advance();
        volume.shrink(usize::MAX);
        assert_eq!(contents(&volume, file)[0], 120);
    }
}

#[test]
fn a_large_file_is_in_few_pieces_and_is_read_in_large_requests() {
    let disk = Disk::new(&Image::new(64, &[]), 0);
    let volume = disk.mount();
    let files = ["a", "b"].map(|name| volume.create(Some(top(name)), &FILE).unwrap());
    for offset in (0..8 << 20).step_by(BLOCK) {
        files.iter().for_each(|ino| assert_eq!(volume.write(*ino, offset, &[1; BLOCK]), Ok(BLOCK)));
    }
    let image = unmounted(volume, &disk);
    assert!(image.debugfs("extents a").split(|byte| *byte == b'\n').count() < 30);
    let disk = Disk::new(&image, 0);
    assert_eq!(contents(&disk.mount(), files[0]).len(), 8 << 20);
    assert!(disk.reads.get() < 300, "{} reads", disk.reads.get());
}

#[test]
fn a_file_in_thousands_of_pieces_grows_and_shrinks() {
    let disk = Disk::new(&Image::new(64, &[]), 0);
    let (volume, mut random) = (disk.mount(), Rng::with_seed(1));
    let ino = volume.create(Some(top("sparse")), &FILE).unwrap();
    let (free, mut expected) = (volume.usage().free_blocks, vec![0; 6000 * BLOCK]);
    volume.truncate(ino, expected.len() as u64).unwrap();
    for _ in 0..4000 {
        let offset = random.usize(..3000) * 2 * BLOCK;
        volume.write(ino, offset as u64, b"x").unwrap();
        expected[offset] = b'x';
    }
    assert!(unmounted(volume, &disk).debugfs("cat sparse") == expected);
    let volume = disk.mount();
    volume.punch(ino, 0, 4000 * BLOCK as u64).unwrap();
    expected[..4000 * BLOCK].fill(0);
    assert_eq!(volume.seek(ino, 0, true), Ok(expected.iter().position(|byte| *byte != 0).map(|it| it as u64)));
    assert!(unmounted(volume, &disk).debugfs("cat sparse") == expected);
    let volume = disk.mount();
    volume.truncate(ino, 0).unwrap();
    assert_eq!(volume.usage().free_blocks, free);
    unmounted(volume, &disk);
}

#[test]
fn a_full_volume_refuses_a_write_and_takes_it_when_room_is_freed() {
    let disk = Disk::new(&Image::new(16, &["-N", "16"]), 0);
    let volume = disk.mount();
    let [big, other] = ["big", "other"].map(|name| volume.create(Some(top(name)), &FILE).unwrap());
    let written = volume.write(big, 0, &vec![7; 16 << 20]).unwrap();
    assert!(written > 10 << 20 && volume.usage().free_blocks == 0);
    assert_eq!(volume.write(other, 0, b"x"), Err(Error::NoSpace));
    assert_eq!(volume.create(Some(top("folder")), &DIRECTORY), Err(Error::NoSpace));
    assert_eq!(volume.write(big, 5, b"over"), Ok(4));
    volume.remove(top("big")).unwrap();
    volume.release(big).unwrap();
    assert_eq!(volume.write(other, 0, &vec![8; written]), Ok(written));
    assert_eq!((0..16).find_map(|it| volume.create(Some(top(&it.to_string())), &FILE).err()), Some(Error::NoSpace));
    unmounted(volume, &disk);
}

#[test]
fn attributes_and_limits_are_linuxs() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let device = NewNode { mode: 0o020_600, uid: 70_000, gid: 80_000, device: 0x0010_0803, ..FILE };
    let [ino, file] =
        [("device", device), ("file", FILE)].map(|(name, new)| volume.create(Some(top(name)), &new).unwrap());
    let [early, late] = [-1, 1 << 33].map(|seconds| Time { seconds, nanoseconds: 999_999_999 });
    let change = Change { permissions: Some(0o4711), accessed: Some(early), modified: Some(late), ..Change::default() };
    volume.set_attributes(ino, &change).unwrap();
    let last = (1 << 44) - BLOCK as u64 - 1;
    assert_eq!([last, last + 1].map(|offset| volume.write(file, offset, b"xy")), [Ok(1), Err(Error::FileTooLarge)]);
    assert_eq!(volume.create(Some(top(&"n".repeat(256))), &FILE), Err(Error::NameTooLong));
    let shown = String::from_utf8(unmounted(volume, &disk).debugfs("stat device")).unwrap();
    for part in ["Mode:  04711", "User: 70000", "Group: 80000", "number: 08:259", "2242"] {
        assert!(shown.contains(part), "{part} in {shown}");
    }
    let it = disk.mount().attributes(ino).unwrap();
    assert_eq!((it.uid, it.device, it.accessed, it.modified), (70_000, 0x0010_0803, early, late));
}

#[test]
fn a_volume_that_e2fsprogs_filled_and_indexed_can_be_changed() {
    let folder = tempfile::tempdir().unwrap();
    let names: Vec<_> = (0..1500).map(|number| format!("{number:0>40}")).collect();
    names.iter().for_each(|name| fs::write(folder.path().join(name), name).unwrap());
    let attribute = format!("ea_set {} user.note {}", names[0], "v".repeat(300));
    let image = Image::new(64, &["-d", folder.path().to_str().unwrap()]).after("e2fsck", &["-fyD"], &[0, 1]);
    let image = image.after("debugfs", &["-w", "-R", &attribute], &[0]);
    assert!(String::from_utf8_lossy(&image.debugfs("htree /")).contains("Root node dump"));
    let disk = Disk::new(&image, 0);
    let volume = disk.mount();
    for name in &names {
        let ino = volume.lookup(top(name)).unwrap();
        assert_eq!(contents(&volume, ino), name.as_bytes());
        volume.rename(top(name), top(&name[30..])).unwrap();
    }
    volume.remove(top(&names[0][30..])).unwrap();
    assert_eq!(list(&Disk::new(&unmounted(volume, &disk), 0).mount(), ROOT).len(), names.len());
}

#[test]
fn a_failed_disk_fails_every_later_sync() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let ino = volume.create(Some(top("file")), &FILE).unwrap();
    volume.sync(false).unwrap();
    volume.write(ino, 0, b"lost").unwrap();
    disk.is_broken.set(true);
    assert_eq!(volume.sync(false), Err(Error::Device));
    disk.is_broken.set(false);
    assert_eq!((volume.sync(false), volume.write(ino, 0, b"x")), (Err(Error::Device), Err(Error::Device)));
    assert_eq!(*disk.reports.borrow(), [Error::Device]);
    disk.power_cut().replayed().assert_clean();
}

#[test]
fn other_formats_are_refused() {
    for options in [["-b", "1024"], ["-O", "inline_data"], ["-O", "^has_journal"], ["-O", "^metadata_csum"]] {
        let result = Volume::mount(Disk::new(&Image::new(16, &options), 0), false, 0);
        assert!(matches!(result, Err(Error::Unsupported(_))), "{options:?}");
    }
}
