//! The host's disk is full. In every test, the simulated disk refuses a write for which no room was taken beforehand.

use libos_ext4::{BLOCK, Error, Host};

use crate::disk::{Disk, Image};
use crate::model::{Model, read_all};
use crate::{FILE, SMALL_GROUPS, contents, seeds, top, unmounted};

#[test]
fn random_calls_agree_with_a_model_while_the_hosts_room_comes_and_goes() {
    for seed in seeds(6) {
        let disk = Disk::new(&Image::new(40, SMALL_GROUPS), seed);
        let (volume, mut model) = (disk.mount(), Model::new(seed, true));
        disk.room.set(0);
        for _ in 0..1500 {
            model.step(&volume);
            match model.random.u8(..100) {
                0..6 => disk.room.set(model.random.usize(..200)),
                6..12 => disk.room.set(0),
                12 => volume.sync(model.random.bool()).unwrap(),
                _ => {}
            }
        }
        disk.room.set(0);
        assert!(model.snapshot().len() > 20, "seed {seed}");
        for image in [disk.flushed_after_kill(0).durable.borrow().clone(), unmounted(volume, &disk)] {
            image.assert_clean();
            assert!(read_all(&Disk::new(&image, 0).mount()) == model.snapshot(), "seed {seed}");
        }
    }
}

#[test]
fn a_deleted_file_gives_its_room_back() {
    let disk = Disk::new(&Image::new(64, &[]), 0);
    disk.room.set(3000);
    let volume = disk.mount();
    let big = volume.create(Some(top("big")), &FILE).unwrap();
    let written = volume.write(big, 0, &vec![7; 32 << 20]).unwrap();
    assert!((1500 * BLOCK..3000 * BLOCK).contains(&written), "{written}");
    assert_eq!(volume.write(big, written as u64, &[7; 1 << 20]), Err(Error::NoSpace));
    disk.room.set(0);
    unmounted(volume, &disk);
    let volume = disk.mount();
    assert_eq!(volume.write(big, 5, b"over"), Ok(4));
    volume.remove(top("big")).unwrap();
    volume.release(big).unwrap();
    unmounted(volume, &disk);
    assert!(disk.room.get() >= written / BLOCK);
}

#[test]
fn a_hole_that_a_copy_made_under_a_file_needs_room_too() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let ino = volume.create(Some(top("zeroes")), &FILE).unwrap();
    volume.write(ino, 0, &vec![0; 4 << 20]).unwrap();
    let mut copy = unmounted(volume, &disk);
    copy.blocks.retain(|_, block| **block != [0; BLOCK]);
    let disk = Disk::new(&copy, 0);
    let volume = disk.mount();
    volume.create(Some(top("other")), &FILE).unwrap();
    disk.room.set(0);
    assert_eq!(volume.write(ino, 3 << 20, b"x"), Err(Error::NoSpace));
    assert_eq!(volume.truncate(ino, (3 << 20) + 1), Err(Error::NoSpace));
    disk.room.set(1);
    assert_eq!(volume.write(ino, 3 << 20, b"x"), Ok(1));
    assert_eq!(contents(&volume, ino).len(), 4 << 20);
    unmounted(volume, &disk);
}

#[test]
fn room_is_taken_in_few_requests() {
    let disk = Disk::new(&Image::new(64, &[]), 0);
    let volume = disk.mount();
    let ino = volume.create(Some(top("file")), &FILE).unwrap();
    (0..32 << 20).step_by(BLOCK).for_each(|offset| assert_eq!(volume.write(ino, offset, &[1; BLOCK]), Ok(BLOCK)));
    assert!(disk.allocations.get() < 16, "{} requests", disk.allocations.get());
}

#[test]
fn freed_blocks_go_back_to_the_host_once_their_commit_is_durable() {
    let disk = Disk::new(&Image::new(64, &[]), 0);
    let volume = disk.mount();
    let [big, kept] = ["big", "kept"].map(|name| volume.create(Some(top(name)), &FILE).unwrap());
    // The first block goes through the journal, which still needs its room after it is freed.
    for (ino, offset, length) in [(big, 0, BLOCK), (big, BLOCK, 8 << 20), (kept, 0, BLOCK)] {
        volume.write(ino, offset as u64, &vec![7; length]).unwrap();
        volume.sync(false).unwrap();
    }
    let room = disk.room.get();
    volume.remove(top("big")).unwrap();
    volume.release(big).unwrap();
    disk.is_slow.set(true);
    volume.start_commit();
    while volume.is_busy() {
        if disk.room.get() > room {
            assert!(disk.durable.borrow().replayed().debugfs("cat big").is_empty());
        }
        disk.wait();
        volume.advance();
    }
    assert!(disk.room.get() >= room + 2048, "{} blocks", disk.room.get() - room);
    disk.power_cut().replayed().assert_clean();
    assert_eq!(unmounted(volume, &disk).debugfs("cat kept"), [7; BLOCK]);
}

#[test]
fn a_block_that_is_being_discarded_is_used_only_afterwards() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let file = volume.create(Some(top("file")), &FILE).unwrap();
    disk.is_slow.set(true);
    for round in 1..4 {
        assert_eq!(volume.write(file, 0, &vec![round; 8 << 20]), Ok(8 << 20));
        volume.sync(false).unwrap();
        assert!(disk.power_cut().replayed().debugfs("cat file") == vec![round; 8 << 20]);
        volume.truncate(file, 0).unwrap();
        volume.sync(false).unwrap();
        assert!(volume.is_busy());
    }
    unmounted(volume, &disk);
}
