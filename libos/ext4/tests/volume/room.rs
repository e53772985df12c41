//! The host's disk is full. In every test, the simulated disk refuses a write for which no room was taken beforehand.

use libos_ext4::{BLOCK, Error};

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
