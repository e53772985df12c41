use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use zerocopy::IntoBytes;

use crate::{Damaged, MAGIC, Memory, PAGE, Table, read};

/// This process's own memory, from a page that stands for the start.
struct Own(*mut u8);

impl Own {
    fn new() -> Self {
        #[repr(align(4096))]
        struct Start([u8; PAGE]);
        Self(Box::leak(Box::new(Start([7; PAGE]))).0.as_mut_ptr())
    }

    fn table(&self, owner: u64) -> Table {
        // SAFETY: the page is for nothing else.
        unsafe { Table::listed(self.0, owner) }
    }

    fn numbers(&self, owner: u64) -> BTreeSet<u64> {
        read(self, owner).unwrap().into_iter().map(|[number, ..]| number).collect()
    }
}

impl Memory for Own {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Damaged> {
        let address = self.0.addr().wrapping_add(offset.try_into().unwrap());
        // SAFETY: a sound table refers only to memory that is never freed.
        unsafe { bytes.as_mut_ptr().copy_from(std::ptr::with_exposed_provenance(address), bytes.len()) };
        Ok(())
    }
}

#[test]
fn a_reader_sees_the_last_publication_and_what_counts_at_once() {
    let (memory, mut random) = (Own::new(), Rng::with_seed(1));
    assert_eq!(memory.numbers(1), BTreeSet::new());
    let (table, other) = (memory.table(1), memory.table(2));
    let _entry = other.add_at_once([u64::MAX; 4]);
    let (mut ordinary, mut at_once) = (BTreeMap::new(), BTreeMap::new());
    let mut published = BTreeSet::new();
    for number in 0..3000 {
        match random.u8(..12) {
            0..4 => drop(ordinary.insert(number, table.add([number; 4]))),
            4 | 5 => drop(at_once.insert(number, table.add_at_once([number; 4]))),
            6 => {
                table.add_meanwhile([number; 4]);
                published.insert(number);
            }
            7 => drop(ordinary.pop_first()),
            8 | 9 => drop(ordinary.pop_last()),
            10 => drop(at_once.pop_first()),
            _ => {
                table.publish();
                published = ordinary.keys().copied().collect();
            }
        }
        assert_eq!(memory.numbers(1), published.iter().chain(at_once.keys()).copied().collect());
    }
    table.withdraw();
    assert_eq!((memory.numbers(1).len(), memory.numbers(2).len()), (0, 1));
}

#[test]
fn tables_that_were_withdrawn_at_once_hide_no_other() {
    let memory = Own::new();
    let _entry = memory.table(1).add_at_once([7; 4]);
    (0..1000).for_each(|_| memory.table(2).withdraw());
    assert_eq!(memory.numbers(1), BTreeSet::from([7]));
}

impl Memory for Vec<u64> {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Damaged> {
        let rest = self.as_bytes().get(usize::try_from(offset).unwrap()..).ok_or(Damaged)?;
        rest.get(..bytes.len()).map(|found| bytes.copy_from_slice(found)).ok_or(Damaged)
    }
}

#[test]
fn any_memory_is_refused_or_gives_no_more_than_it_holds() {
    let (mut random, mut outcomes) = (Rng::with_seed(1), BTreeSet::new());
    for _ in 0..500 {
        let choices = [0, 0, 8, 4096, 4096, 8192, 12288, 12296, 16384, u64::MAX];
        let mut memory: Vec<u64> = (0..2048).map(|_| random.choice(choices).unwrap()).collect();
        memory[1] = MAGIC;
        let found = read(&memory, 4096);
        assert!(found.as_ref().map_or(0, Vec::len) <= memory.len() / 6);
        outcomes.insert(found.map(|records| records.is_empty()).ok());
    }
    assert_eq!(outcomes.len(), 3);
}
