//! The volume table on a simulated disk that loses power.

use std::cell::{Cell, RefCell};
use std::io;

use proptest::prelude::*;

use super::table::{self, DATA_START, Record, Surface, Table, UNIT};
use crate::extents::Extents;
use crate::{seeded, to_usize};

/// Unsynced sectors wait in a cache. After `steps` writes and syncs the power fails, and only some of them land.
struct Fragile {
    platter: RefCell<Vec<u8>>,
    cache: RefCell<Vec<(usize, Vec<u8>)>>,
    steps: Cell<usize>,
}

impl Fragile {
    fn holding(table: &Table) -> Self {
        let platter = RefCell::new(vec![0; to_usize(DATA_START)]);
        let disk = Self { platter, cache: RefCell::default(), steps: Cell::new(usize::MAX) };
        table::save(&disk, &mut table.encode(1).unwrap()).unwrap();
        disk
    }

    fn step(&self) -> io::Result<()> {
        self.steps.set(self.steps.get().checked_sub(1).ok_or(io::ErrorKind::BrokenPipe)?);
        Ok(())
    }

    /// The bits of `survivors` say which cached sectors land.
    fn land(&self, survivors: u64) {
        for (bit, (offset, sector)) in (0..64).cycle().zip(self.cache.take()) {
            if survivors >> bit & 1 != 0 {
                self.platter.borrow_mut()[offset..][..512].copy_from_slice(&sector);
            }
        }
    }
}

impl Surface for Fragile {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.platter.borrow()[to_usize(offset)..][..bytes.len()]);
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.step()?;
        self.cache.borrow_mut().extend((to_usize(offset)..).step_by(512).zip(bytes.chunks(512).map(Vec::from)));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.step().map(|()| self.land(u64::MAX))
    }
}

#[test]
fn a_table_whose_generation_could_overflow_is_refused() {
    let disk = Fragile::holding(&table_of(1));
    table::save(&disk, &mut table_of(1).encode(u64::MAX).unwrap()).unwrap();
    assert!(Table::load(&disk).is_err());
}

fn table_of(volumes: u64) -> Table {
    let mut table = Table { size: DATA_START + 64 * UNIT, flush_failed: false, volumes: Vec::new() };
    for id in 0..volumes {
        let extents = table.fit(&Extents::default(), UNIT).unwrap();
        table.volumes.push(Record { name: format!("v{volumes}-{id}"), id, size: UNIT, extents, ..Record::default() });
    }
    table
}

#[test]
fn damage_to_one_copy_loses_nothing_and_to_both_is_reported() {
    let disk = Fragile::holding(&table_of(1));
    table::save(&disk, &mut table_of(2).encode(2).unwrap()).unwrap();
    for copy in [0, to_usize(DATA_START / 2)] {
        for byte in copy..copy + 64 {
            disk.platter.borrow_mut()[byte] ^= 4;
            assert_eq!(Table::load(&disk).unwrap(), (table_of(2), 2, true), "byte {byte}");
            disk.platter.borrow_mut()[byte] ^= 4;
        }
    }
    [40, to_usize(DATA_START / 2) + 40].into_iter().for_each(|byte| disk.platter.borrow_mut()[byte] ^= 4);
    assert!(Table::load(&disk).unwrap_err().to_string().contains("both copies"));
}

#[test]
fn a_newer_format_is_refused() {
    let disk = Fragile::holding(&table_of(0));
    let mut header = [&table::MAGIC[..], &[2, 0, 0, 0], &[0; 20]].concat();
    let checksum = crc32fast::hash(&[&header[..12], &header[16..]].concat());
    header[12..16].copy_from_slice(&checksum.to_le_bytes());
    disk.platter.borrow_mut()[..32].copy_from_slice(&header);
    assert!(Table::load(&disk).unwrap_err().to_string().contains("version 2"));
}

#[test]
fn a_table_whose_volumes_overlap_or_stray_is_refused() {
    let flaws: [fn(&mut Record); 5] = [
        |it| it.extents.0[0].start -= UNIT,
        |it| it.extents.0[0].start = 0,
        |it| it.extents.0[0].start += 512,
        |it| it.extents.0[0].length = u64::MAX - UNIT + 1,
        |it| it.size += 512,
    ];
    for flaw in flaws {
        let mut table = table_of(2);
        flaw(&mut table.volumes[1]);
        assert!(Table::load(&Fragile::holding(&table)).unwrap_err().to_string().contains("contradicts"));
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    /// Each round starts as the server does, and the power may fail in the mending as well as in the update.
    #[test]
    fn a_power_cut_leaves_the_old_table_or_the_new(rounds in prop::collection::vec((0..8_usize, any::<u64>()), 1..6)) {
        let disk = Fragile::holding(&table_of(8));
        for (volumes, (steps, survivors)) in (9..).zip(rounds) {
            let ((old, generation, differ), new) = (Table::load(&disk).unwrap(), table_of(volumes));
            disk.steps.set(steps);
            let mended = !differ || table::mend(&disk, &old, generation).is_ok();
            let saved = mended && table::save(&disk, &mut new.encode(generation + 1).unwrap()).is_ok();
            disk.land(survivors);
            let (found, ..) = Table::load(&disk).unwrap();
            prop_assert!(found == new || !saved && found == old);
        }
    }

    #[test]
    fn space_is_never_given_twice_nor_lost(changes in prop::collection::vec((0..6_u64, 0..30 * UNIT), 1..40)) {
        let mut table = table_of(6);
        for (index, size) in changes {
            let (old, size) = (table.volumes[to_usize(index)].clone(), size + 1);
            let Some(extents) = table.fit(&old.extents, size) else {
                prop_assert!(size > old.extents.length() + table.free());
                continue;
            };
            let kept = size.min(old.size);
            prop_assert!(extents.locate(0, kept).eq(old.extents.locate(0, kept)));
            table.volumes[to_usize(index)] = Record { size, extents, ..old };
            prop_assert_eq!(table.volumes.iter().map(|it| it.extents.length()).sum::<u64>() + table.free(), 64 * UNIT);
        }
        prop_assert!(Table::load(&Fragile::holding(&table)).is_ok());
    }
}
