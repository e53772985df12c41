//! Volumes that are damaged or crafted, and calls with the most extreme arguments.

use std::rc::Rc;

use crc::{CRC_32_ISCSI, Crc};
use fastrand::Rng;
use libos_ext4::{BLOCK, Change, Error, ExtendedName, Ino, Name, ROOT, Result, Time, Volume};

use crate::disk::{Disk, Image};
use crate::model::Model;
use crate::{DIRECTORY, FILE, SMALL_GROUPS, seeds, top, unmounted};

const EXTREMES: [u64; 9] = [0, 1, 4095, 1 << 32, (1 << 44) - 4097, (1 << 44) - 4096, 1 << 63, u64::MAX - 1, u64::MAX];

fn used_volume(options: &[&str]) -> (Image, Model) {
    let disk = Disk::new(&Image::new(16, options), 0);
    let (volume, mut model) = (disk.mount(), Model::new(1, true));
    (0..150).for_each(|_| model.step(&volume));
    (unmounted(volume, &disk), model)
}

#[test]
fn damage_is_an_error_and_never_a_panic() {
    let ((sound, model), mut random, mut noticed) = (used_volume(SMALL_GROUPS), Rng::with_seed(1), 0);
    for _ in seeds(300) {
        let mut image = sound.clone();
        let (_, block) = random.choice(image.blocks.iter_mut().take(40).collect::<Vec<_>>()).unwrap();
        (0..20).for_each(|_| Rc::make_mut(block)[random.usize(..BLOCK)] = random.u8(..));
        let use_all = |volume: Volume| {
            for ((directory, name), _) in model.snapshot() {
                volume.attributes(volume.lookup(Name { directory, name: &name })?)?;
            }
            volume.write(volume.create(Some(top("new")), &FILE)?, 0, &[1; 9000])?;
            volume.unmount()
        };
        noticed += usize::from(Volume::mount(Disk::new(&image, 0), false, 0).and_then(use_all).is_err());
    }
    assert!(noticed > 0);
}

/// As ext4 has it, without the last inversion.
fn checksum(parts: &[&[u8]]) -> [u8; 4] {
    (!Crc::<u32>::new(&CRC_32_ISCSI).checksum(&parts.concat())).to_le_bytes()
}

/// Gives a field of the superblock, a group's descriptor or an inode an extreme value, and the right checksum.
fn craft(image: &mut Image, ino: Ino, random: &mut Rng) {
    let uuid = image.blocks[&0][1024 + 0x68..][..16].to_vec();
    let table = u32::from_le_bytes(image.blocks[&4096][8..12].try_into().unwrap());
    let (kind, group) = (random.u8(..6), random.u32(..2));
    let (start, length, fields) = match kind {
        0 => (1024, 1024, 0..0x160),
        1 => (4096 + 64 * u64::from(group), 64, 0..64),
        2 | 3 => (4096 * u64::from(table) + 256 * u64::from(ino - 1), 256, 0..200),
        // The root of the extent tree.
        _ => (4096 * u64::from(table) + 256 * u64::from(ino - 1), 256, 40..76),
    };
    let Some(block) = image.blocks.get_mut(&(start - start % 4096)) else { return };
    let bytes = &mut Rc::make_mut(block)[usize::try_from(start % 4096).unwrap()..][..length];
    let (width, near) = ([2, 4][random.usize(..2)], random.u32(..1100));
    let value = random.choice([0, 1, 0x7fff, 0x8000, 0x8001, u32::MAX - 1, u32::MAX, near, near]).unwrap();
    bytes[random.usize(fields) / width * width..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
    match kind {
        0 => {
            let sum = checksum(&[&bytes[..1020]]);
            bytes[1020..].copy_from_slice(&sum);
        }
        1 => {
            let sum = checksum(&[&uuid, &group.to_le_bytes(), &bytes[..30], &[0; 2], &bytes[32..]]);
            bytes[30..32].copy_from_slice(&sum[..2]);
        }
        _ => {
            [124, 125, 130, 131].into_iter().for_each(|at| bytes[at] = 0);
            [bytes[124], bytes[125], bytes[130], bytes[131]] =
                checksum(&[&uuid, &ino.to_le_bytes(), &bytes[100..104], bytes]);
        }
    }
}

/// Only the absence of a panic or a hang counts, so the calls' errors are ignored.
fn abuse(volume: &Volume, ino: Ino, random: &mut Rng) -> Result<()> {
    let kind = volume.attributes(ino)?.mode >> 12;
    let attribute = ExtendedName::new(b"user.a").unwrap();
    for _ in 0..12 {
        let [offset, length] = [(); 2].map(|()| random.choice(EXTREMES).unwrap());
        let time = Some(Time { seconds: offset.cast_signed(), nanoseconds: 999_999_999 });
        let inside = Name { directory: ino, name: &[random.u8(b'a'..b'd')] };
        _ = match (kind, random.u8(..9)) {
            (_, 0) => volume.set_attributes(ino, &Change { modified: time, ..Change::default() }),
            (_, 7) => volume.list_extended(ino).map(drop),
            (_, 8) => volume.set_extended(ino, attribute, &[1; 5000][..length.min(5000).try_into().unwrap()]),
            (4, 1) => volume.list(ino, offset, &mut |_| true),
            (4, _) if volume.lookup(inside).is_ok() => volume.remove(inside),
            (4, _) => volume.create(Some(inside), &DIRECTORY).map(drop),
            (8, 1) => volume.read(ino, offset, length.try_into().unwrap()).map(drop),
            (8, 2) => volume.write(ino, offset, &[1; 5000]).map(drop),
            (8, 3) => volume.truncate(ino, offset),
            (8, 4) => volume.punch(ino, offset, length),
            (8, 5) => volume.reserve(ino, offset, length),
            (8, _) => volume.seek(ino, offset, random.bool()).map(drop),
            _ => volume.read_link(ino).map(drop),
        };
    }
    Ok(())
}

#[test]
fn extreme_fields_with_right_checksums_are_never_a_panic() {
    let (sound, model) = used_volume(&[SMALL_GROUPS, &["-O", "^metadata_csum_seed"]].concat());
    let (names, mut random, mut outcomes) = (model.snapshot(), Rng::with_seed(1), [0; 2]);
    for _ in seeds(1000) {
        let (((directory, name), ((ino, _), _)), mut image) = (random.choice(&names).unwrap(), sound.clone());
        for _ in 0..random.u8(1..4) {
            craft(&mut image, random.choice([*ino, *ino, *ino, ROOT, 8]).unwrap(), &mut random);
        }
        let disk = Disk::new(&image, 0);
        disk.allocate_all();
        let outcome = Volume::mount(disk, false, 0).and_then(|volume| {
            [*ino, ROOT].into_iter().try_for_each(|ino| abuse(&volume, ino, &mut random))?;
            _ = volume.remove(Name { directory: *directory, name });
            volume.unmount()
        });
        outcomes[usize::from(outcome.is_ok())] += 1;
    }
    assert!(outcomes[1] > outcomes[0] / 2 && outcomes[0] > 0, "{outcomes:?}");
}

#[test]
fn extreme_arguments_leave_the_volume_clean() {
    let (disk, mut random) = (Disk::new(&Image::new(16, &[]), 0), Rng::with_seed(1));
    let volume = disk.mount();
    let file = volume.create(Some(top("file")), &FILE).unwrap();
    seeds(100).for_each(|_| abuse(&volume, file, &mut random).unwrap());
    unmounted(volume, &disk);
}

#[test]
fn a_name_that_is_a_path_is_never_listed() {
    let blank = Image::new(16, &[]);
    for name in ["../etc", "/", "a\0b", ""] {
        let disk = Disk::new(&blank, 0);
        let writer = disk.mount();
        writer.create(Some(top(name)), &FILE).unwrap();
        writer.unmount().unwrap();
        let listed = disk.mount().list(ROOT, 0, &mut |_| true);
        assert_eq!(listed, Err(Error::Damaged("directories")), "{name:?}");
    }
}

#[test]
fn a_log_that_is_longer_than_any_of_ours_is_not_held_in_memory() {
    const TAGS: u32 = 340;
    let empty = Image::new(128, &["-J", "size=32"]);
    let text = |request: &str| String::from_utf8(empty.debugfs(request)).unwrap();
    let place = |block: u32| 4096 * text(&format!("bmap <8> {block}")).trim().parse::<u64>().unwrap();
    let refusal = |descriptors: u32| {
        let mut image = empty.clone();
        let header = Rc::make_mut(image.blocks.get_mut(&place(0)).unwrap());
        // The first transaction's number and place, no error, and our features.
        header[24..44].copy_from_slice([1_u32, 1, 0, 1, 6].map(u32::to_be_bytes).as_flattened());
        // Each stands for as many blocks of zeroes as it can.
        let mut descriptor = [0; BLOCK];
        descriptor[..12].copy_from_slice([0xc03b_3998_u32, 1, 1].map(u32::to_be_bytes).as_flattened());
        image.blocks.extend((0..descriptors).map(|number| (place(1 + number * (TAGS + 1)), descriptor.into())));
        Volume::mount(Disk::new(&image, 0), true, 0).err()
    };
    assert_eq!([12, 13].map(refusal), [None, Some(Error::Damaged("journal, which is too long"))]);
}

#[test]
fn groups_that_are_too_many_for_the_disk_are_not_held_in_memory() {
    let mut image = Image::new(256, &[]);
    let superblock = &mut Rc::make_mut(image.blocks.get_mut(&0).unwrap())[1024..2048];
    // The inodes, and the blocks and inodes of a group.
    for (at, value) in [(0, 65536_u32), (0x20, 8), (0x28, 8)] {
        superblock[at..at + 4].copy_from_slice(&value.to_le_bytes());
    }
    let sum = checksum(&[&superblock[..1020]]);
    superblock[1020..].copy_from_slice(&sum);
    let refusal = Volume::mount(Disk::new(&image, 0), true, 0).err();
    assert_eq!(refusal, Some(Error::Unsupported("too many block groups for its size")));
}
