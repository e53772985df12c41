//! The guest dies, and a flusher finishes its work.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use libos_dirty::{Damaged, Memory};
use libos_ext4::{BLOCK, Error};

use crate::disk::{Disk, Image};
use crate::model::{Model, read_all};
use crate::{FILE, SMALL_GROUPS, contents, seeds, top};

#[test]
fn a_kill_at_any_moment_leaves_a_clean_volume_with_every_call_that_returned() {
    let (mut kills, mut cuts) = (0, 0);
    for seed in seeds(4) {
        let disk = Disk::new(&Image::new([10, 24][usize::from(seed % 2 == 0)], SMALL_GROUPS), seed);
        let (volume, mut model) = (disk.mount(), Model::new(seed, true));
        disk.kill_odds.set(700);
        for step in (0..700).rev() {
            let before = model.snapshot();
            model.step(&volume);
            match model.random.u8(..60) {
                _ if step == 0 => {
                    disk.kill_odds.set(20);
                    volume.unmount().unwrap();
                }
                0 => volume.sync(model.random.bool()).unwrap(),
                1 | 2 => volume.start_commit(),
                // Loans and queued reads meet dirty chunks.
                3 => drop(read_all(&volume)),
                _ => {}
            }
            for flushed in disk.kills.take() {
                let image = flushed.durable.borrow();
                image.assert_clean();
                let found = read_all(&Disk::new(&image, 0).mount());
                assert!(model.is_between(&found, &before, &model.snapshot()), "seed {seed}, step {step}");
                for image in flushed.cuts.take() {
                    image.replayed().assert_clean();
                    cuts += 1;
                }
                kills += 1;
            }
        }
    }
    assert!(kills > 30 && cuts > 10, "only {kills} kills, and {cuts} power cuts of a flusher");
}

#[test]
fn a_second_flusher_finishes_what_a_killed_one_began() {
    let mut steps = BTreeSet::new();
    for seed in seeds(4) {
        let disk = Disk::new(&Image::new(16, SMALL_GROUPS), seed);
        let (volume, mut model, page) = (disk.mount(), Model::new(seed, true), Box::new([7; BLOCK]));
        for step in 1..=200 {
            model.step(&volume);
            // Requests pile up towards the end.
            disk.is_slow.set(step > 150);
            if step % 30 == 0 {
                volume.start_commit();
            }
        }
        let deleted = volume.create(None, &FILE).unwrap();
        volume.truncate(deleted, 5).unwrap();
        let (_mapped, first) = (volume.note_mapped(deleted, 0, &*page), disk.after_kill());
        first.interruption_odds.set(10);
        disk.flush_to(&first);
        for second in first.interruptions.take() {
            steps.insert(second.progress.load(SeqCst));
            disk.flush_to(&second);
            second.durable.borrow().assert_clean();
            assert!(read_all(&second.mount()) == model.snapshot(), "seed {seed}");
        }
    }
    assert_eq!(steps.len(), 5);
}

#[test]
fn a_kill_in_a_call_leaves_none_of_it_in_blocks_that_were_dirty() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let ino = volume.create(Some(top("file")), &FILE).unwrap();
    volume.write(ino, 0, b"earlier bytes").unwrap();
    disk.kill_odds.set(1);
    volume.truncate(ino, 3).unwrap();
    let last_inside = disk.kills.take().remove(0);
    assert_eq!(last_inside.durable.borrow().debugfs("cat file"), b"earlier bytes");
    assert_eq!(disk.flushed_after_kill(0).durable.borrow().debugfs("cat file"), b"ear");
}

#[test]
fn a_kill_in_an_overwrite_beside_others_leaves_each_block_whole() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let ino = volume.create(Some(top("file")), &FILE).unwrap();
    volume.write(ino, 0, &[b'.'; 2 * BLOCK]).unwrap();
    volume.expect_writer(1);
    let after_kill = || contents(&disk.flushed_after_kill(0).mount(), ino)[BLOCK - 3..BLOCK + 3].to_vec();
    let mut found = Vec::new();
    // SAFETY: the flusher only reads the volume's memory.
    let mut overwrite = || unsafe {
        volume.cached_file(ino).unwrap().overwrite(BLOCK as u64 - 2, 4, 1, |part| {
            part[0] = b'x';
            found.push(after_kill());
            part[1] = b'x';
        })
    };
    let loan = volume.read(ino, 0, 1).unwrap();
    assert!(!overwrite(), "a loan's bytes never change");
    drop(loan);
    assert!(overwrite());
    volume.sync(false).unwrap();
    assert!(!overwrite(), "a clean block would never be written");
    assert_eq!(found, [b"......", b".xx..."]);
    assert_eq!(after_kill(), b".xxxx.");
}

#[test]
fn a_mapped_page_is_saved_up_to_the_end_of_its_file() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let [file, deleted] = [Some(top("file")), None].map(|name| volume.create(name, &FILE).unwrap());
    volume.truncate(file, 2 * BLOCK as u64 + 5).unwrap();
    volume.truncate(deleted, 5).unwrap();
    let page = Box::new([7; BLOCK]);
    let places = [(file, 0), (file, 1), (file, 2), (file, 3), (deleted, 0)];
    let mut entries = Vec::from(places.map(|(ino, index)| volume.note_mapped(ino, index, &*page)));
    entries.remove(1);
    let flushed = disk.flushed_after_kill(0);
    flushed.durable.borrow().assert_clean();
    assert!(contents(&flushed.mount(), file) == [&page[..], &[0; BLOCK], &page[..5]].concat());
}

#[test]
fn what_was_accepted_before_the_disk_failed_is_written_once_it_works() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let ino = volume.create(Some(top("file")), &FILE).unwrap();
    volume.write(ino, 0, b"kept").unwrap();
    assert!(!volume.has_lost_changes());
    disk.is_broken.set(true);
    assert_eq!(volume.unmount(), Err(Error::Device));
    assert!(volume.has_lost_changes());
    assert_eq!(disk.flushed_after_kill(0).durable.borrow().debugfs("cat file"), b"kept");
}

/// Has the same byte everywhere, in its first mebibyte.
struct Junk(u8);

impl Memory for Junk {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Damaged> {
        bytes.fill(self.0);
        if offset < 1 << 20 { Ok(()) } else { Err(Damaged) }
    }
}

#[test]
fn hostile_records_are_an_error_and_never_a_panic() {
    let (image, mut random, mut refused) = (Image::new(16, SMALL_GROUPS), Rng::with_seed(1), 0);
    for _ in seeds(1000) {
        let word = |random: &mut Rng| {
            let most = [2, 16, 5000, u64::MAX][random.usize(..4)];
            [random.u64(..most), random.u64(..16) << 12, u64::MAX][random.usize(..5) / 2]
        };
        let record =
            |random: &mut Rng| [random.u64(1..10) | word(random) << 32, word(random), word(random), word(random)];
        let records: Vec<_> = (0..random.usize(1..4)).map(|_| record(&mut random)).collect();
        let disk = Disk::new(&image, 0);
        disk.allocate_all();
        refused += usize::from(libos_ext4::finish(disk, &records, &Junk(random.u8(..)), 1 << 20, &0.into()).is_err());
    }
    assert!(refused > 0);
}
