//! Two guests that take turns on one disk.

use std::ops::RangeInclusive;
use std::rc::Rc;

use libos_ext4::{BLOCK, Volume};

use crate::disk::{Disk, Image};
use crate::model::{Model, read_all};
use crate::{FILE, SMALL_GROUPS, contents, seeds, top, unmounted};

/// It is the second one's turn.
fn two_on(disk: &Rc<Disk>) -> [Volume; 2] {
    let first = disk.mount();
    first.suspend(&[]).unwrap();
    [first, disk.mount()]
}

#[test]
fn guests_that_take_turns_agree_with_a_model_whenever_one_is_killed() {
    let (mut kills, mut kept_caches) = (0, 0);
    for seed in seeds(2) {
        let disk = Disk::new(&Image::new(24, SMALL_GROUPS), seed);
        let (volumes, mut model, mut has_changed) = (two_on(&disk), Model::new(seed, true), true);
        for turn in 1..=40 {
            let (ending, next) = (&volumes[turn % 2], &volumes[1 - turn % 2]);
            let steps = model.random.u8(..30).saturating_sub(10);
            (0..steps).for_each(|_| model.step(ending));
            disk.kill_odds.set(150);
            let is_stale = ending.suspend(&model.deleted_but_open()).unwrap() || turn == 1;
            assert!(libos_dirty::read(&disk.memory, 0).unwrap().is_empty(), "a flusher would write out of turn");
            next.resume(is_stale, false).unwrap();
            disk.kill_odds.set(0);
            kept_caches += usize::from(!is_stale && has_changed);
            has_changed = is_stale;
            assert!(read_all(next) == model.snapshot(), "seed {seed}, turn {turn}");
            for flushed in disk.kills.take() {
                flushed.durable.borrow().assert_clean();
                assert!(read_all(&flushed.mount()) == model.snapshot(), "seed {seed}, turn {turn}");
                kills += 1;
            }
        }
        let [_, last] = volumes;
        unmounted(last, &disk);
    }
    assert!(kills > 0 && kept_caches > 0, "{kills} kills, and {kept_caches} turns that kept a cache");
}

#[test]
fn a_turn_without_a_change_costs_no_flush_and_no_read() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let ino = volume.create(Some(top("file")), &FILE).unwrap();
    assert!(volume.suspend(&[]).unwrap());
    let before = (disk.flushes.get(), disk.reads.get());
    volume.resume(false, false).unwrap();
    assert_eq!(volume.lookup(top("file")), Ok(ino));
    assert!(!volume.suspend(&[]).unwrap());
    assert_eq!((disk.flushes.get(), disk.reads.get()), before);
}

#[test]
fn a_parallel_writers_undo_log_outlasts_a_turn_of_another_guests() {
    let volume = Disk::new(&Image::new(16, &[]), 0).mount();
    let ino = volume.create(Some(top("file")), &FILE).unwrap();
    volume.expect_writer(0);
    volume.suspend(&[]).unwrap();
    volume.resume(true, false).unwrap();
    volume.write(ino, 0, &[7; BLOCK]).unwrap();
    // SAFETY: nothing else uses the volume.
    assert!(unsafe { volume.cached_file(ino).unwrap().overwrite(0, 1, 0, |part| part.fill(8)) });
}

#[test]
fn neither_a_guest_nor_its_flusher_frees_a_deleted_file_that_another_has_open() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let [reader, remover] = two_on(&disk);
    let [open, closed] = ["open", "closed"].map(|name| remover.create(Some(top(name)), &FILE).unwrap());
    remover.write(open, 0, &[7; BLOCK]).unwrap();
    remover.keep([open..=open]);
    ["open", "closed"].into_iter().for_each(|name| remover.remove(top(name)).unwrap());
    remover.release(open).unwrap();
    let flushed = disk.flushed_after_kill(0);
    let after_kill = Volume::mount(flushed, true, 0).unwrap();
    assert_eq!(contents(&after_kill, open), [7; BLOCK]);
    let free_inodes = remover.usage().free_inodes;
    assert_eq!(after_kill.usage().free_inodes, free_inodes + 1, "inode {closed} was not freed");

    remover.suspend(&[]).unwrap();
    reader.resume(true, false).unwrap();
    reader.free_orphans(&[open]).unwrap();
    assert_eq!(contents(&reader, open), [7; BLOCK]);
    reader.release(open).unwrap();
    assert_eq!(reader.usage().free_inodes, free_inodes + 2);
    unmounted(reader, &disk);
}

#[test]
fn a_guest_that_writes_out_of_turn_causes_errors_and_never_a_panic() {
    let mut errors = 0;
    for seed in seeds(40) {
        let disk = Disk::new(&Image::new(16, SMALL_GROUPS), seed);
        disk.allocate_all();
        let (volumes, mut random) = ([disk.mount(), disk.mount()], fastrand::Rng::with_seed(seed));
        for _ in 0..200 {
            let (volume, name) = (&volumes[random.usize(..2)], random.char('a'..='f').to_string());
            let mut call = || match (volume.lookup(top(&name)), random.u8(..6)) {
                (_, 0) => volume.suspend(&[]).and_then(|_| volume.resume(random.bool(), false)),
                (Err(_), _) => volume.create(Some(top(&name)), &FILE).map(drop),
                (Ok(ino), 1) => volume.remove(top(&name)).and_then(|()| volume.release(ino)),
                (Ok(ino), 2) => volume.truncate(ino, random.u64(..200_000)),
                (Ok(ino), 3) => volume.read(ino, random.u64(..200_000), 100_000).map(drop),
                (Ok(ino), _) => volume.write(ino, random.u64(..200_000), &[1; 9000]).map(drop),
            };
            // The simulated disk has one queue for both.
            if call().and_then(|()| volume.suspend(&[])).and_then(|_| volume.resume(false, false)).is_err() {
                errors += 1;
                break;
            }
            disk.allocate_all();
        }
    }
    assert!(errors > 0);
}

#[test]
fn a_flusher_leaves_the_disk_alone_until_its_guest_knows_all_that_others_have_open() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = Volume::mount(disk.clone(), true, 0).unwrap();
    volume.keep([12..=12]);
    assert!(libos_dirty::read(&disk.memory, 0).unwrap().is_empty());
    volume.resume(true, false).unwrap();
    assert!(!libos_dirty::read(&disk.memory, 0).unwrap().is_empty());
}

#[test]
fn deleted_files_are_freed_in_any_order_but_for_those_in_the_kept_ranges() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let names: Vec<_> = (12..40).map(|ino| ino.to_string()).collect();
    names.iter().for_each(|name| assert_eq!(volume.create(Some(top(name)), &FILE).unwrap().to_string(), *name));
    (0..names.len()).for_each(|step| volume.remove(top(&names[step * 11 % names.len()])).unwrap());
    let kept = [30..=30, 14..=20, 15..=16, 21..=22, 19..=21, RangeInclusive::new(36, 33), 38..=u32::MAX];
    volume.keep(kept.clone());
    volume.suspend(&[]).unwrap();
    volume.resume(true, false).unwrap();
    let left = Volume::mount(disk.after_kill(), true, 0).unwrap().usage().free_inodes;
    let count = (12..40).filter(|ino| kept.iter().any(|it| it.contains(ino))).count();
    volume.keep([]);
    volume.free_orphans(&[]).unwrap();
    assert_eq!(volume.usage().free_inodes, left + count as u64);
    unmounted(volume, &disk);
}
