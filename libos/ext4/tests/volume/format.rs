//! File systems that the driver has made itself.

use std::rc::Rc;

use libos_ext4::{BLOCK, Error, NewVolume, ROOT, Volume};

use crate::disk::{Disk, Image};
use crate::model::{Model, read_all};
use crate::{FILE, check_recovery, seeds, top, unmounted};

const NEW: NewVolume = NewVolume { uuid: *b"sixteen of bytes", permissions: 0o1755, uid: 70_000, gid: 9 };
const GROUP: u64 = 128 << 20;

fn format(disk: &Rc<Disk>) -> Volume {
    Volume::format(disk.clone(), &NEW, 0).unwrap()
}

#[test]
fn every_size_is_clean_and_holds_files() {
    // The last group is whole, too short for its tables, or just long enough, with and without a superblock.
    for size in
        [16 << 20, (17 << 20) + 512, GROUP, GROUP + 2052 * 4096, GROUP + 2053 * 4096, 2 * GROUP + 2051 * 4096, 9 << 30]
    {
        let disk = Disk::new(&Image::blank(size), 0);
        let empty = unmounted(format(&disk), &disk);
        assert!(empty.replayed().blocks.len() == empty.blocks.len());
        let (volume, mut model) = (disk.mount(), Model::new(size, true));
        let root = volume.attributes(ROOT).unwrap();
        assert_eq!((root.mode, root.uid, root.gid), (0o041_755, 70_000, 9));
        (0..100).for_each(|_| model.step(&volume));
        assert!(read_all(&Disk::new(&unmounted(volume, &disk), 0).mount()) == model.snapshot(), "{size}");
    }
    for size in [0, (16 << 20) - 1, (8 << 40) + 4096, u64::MAX] {
        assert!(matches!(Volume::format(Disk::new(&Image::blank(size), 0), &NEW, 0), Err(Error::Unsupported(_))));
    }
}

#[test]
fn files_and_inodes_reach_the_later_groups() {
    let disk = Disk::new(&Image::blank(4 * GROUP), 0);
    let volume = format(&disk);
    let file = volume.create(Some(top("file")), &FILE).unwrap();
    (0..32_800).for_each(|number| _ = volume.create(Some(top(&number.to_string())), &FILE).unwrap());
    assert_eq!(volume.reserve(file, 0, 4 * GROUP), Err(Error::NoSpace));
    assert!(volume.attributes(file).unwrap().sectors * 512 > 3 * GROUP);
    unmounted(volume, &disk);
}

#[test]
fn a_large_disk_costs_its_descriptors_and_no_wait() {
    for (size, descriptors) in [(64 << 30, 8), (2 << 40, 256)] {
        let disk = Disk::new(&Image::blank(size), 0);
        let room = disk.room.get();
        disk.is_slow.set(true);
        let volume = format(&disk);
        assert_eq!((disk.reads.get(), disk.flushes.get()), (0, 0));
        assert!(disk.allocations.get() <= 5 && (room - disk.room.get()) * BLOCK <= 6 << 20);
        assert_eq!(unmounted(volume, &disk).blocks.len(), descriptors + 8);
    }
}

#[test]
fn the_largest_disk_has_its_journal_in_four_groups() {
    let disk = Disk::new(&Image::blank(8 << 40), 0);
    let volume = format(&disk);
    volume.write(volume.create(Some(top("file")), &FILE).unwrap(), 0, b"kept").unwrap();
    volume.sync(false).unwrap();
    assert_eq!(read_all(&Disk::new(&disk.power_cut(), 0).mount()).len(), 1);
}

#[test]
fn a_full_host_is_left_blank() {
    for room in 0..9 {
        let disk = Disk::new(&Image::blank(1 << 30), 0);
        disk.room.set(room);
        assert_eq!(Volume::format(disk.clone(), &NEW, 0).err(), Some(Error::NoSpace));
        assert!(disk.flushed_after_kill(0).power_cut().blocks.is_empty());
    }
}

#[test]
fn a_crash_leaves_no_file_system_or_a_clean_one() {
    let mut outcomes = [0; 2];
    for seed in seeds(3) {
        let disk = Disk::new(&Image::blank(2 * GROUP), seed);
        disk.is_slow.set(true);
        disk.cut_odds.set(2);
        disk.kill_odds.set(3);
        let volume = format(&disk);
        disk.kill_odds.set(0);
        volume.write(volume.create(Some(top("file")), &FILE).unwrap(), 0, b"kept").unwrap();
        let flushed = disk.flushed_after_kill(0).durable.borrow().clone();
        flushed.assert_clean();
        assert_eq!(flushed.debugfs("cat file"), b"kept");
        volume.sync(false).unwrap();
        assert_eq!(disk.power_cut().replayed().debugfs("cat file"), b"kept");
        for image in disk.cuts.take().into_iter().chain(disk.kills.take().iter().map(|it| it.power_cut())) {
            let is_formatted = image.blocks.contains_key(&0);
            assert!(!is_formatted || check_recovery(&image, seed).len() <= 1);
            outcomes[usize::from(is_formatted)] += 1;
        }
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
}
