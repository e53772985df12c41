//! The store against a model, on a disk that fails and loses power.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::log::{Disk, OpenError};
use crate::session::Session;
use crate::store::Store;

const SECTOR: usize = 512;
const KEYS: u8 = 6;

#[derive(Default)]
struct Platter {
    /// What reads see.
    cached: Vec<u8>,
    /// What each sector written since the last flush held before.
    unflushed: BTreeMap<usize, Vec<u8>>,
    /// Counts writes and flushes down; at 0 they fail, though a write still lands.
    fails_in: Option<u8>,
    epochs: u64,
}

#[derive(Clone)]
struct Flaky(Rc<RefCell<Platter>>);

impl Flaky {
    fn new() -> Self {
        Self(Rc::new(RefCell::new(Platter { cached: vec![0; 1 << 20], ..Platter::default() })))
    }

    fn open(&self) -> Result<Store<Self>, OpenError> {
        Store::open(self.clone(), 1 << 30)
    }

    /// The bits say which unflushed sectors are lost.
    fn cut_power(&self, lost: u64) {
        let platter = &mut *self.0.borrow_mut();
        for (offset, old) in std::mem::take(&mut platter.unflushed) {
            if lost >> (offset / SECTOR % 61) & 1 == 1 {
                platter.cached[offset..][..SECTOR].copy_from_slice(&old);
            }
        }
    }

    fn step(&self) -> solo5::Result<()> {
        match &mut self.0.borrow_mut().fails_in {
            Some(0) => return Err(solo5::Error::Failed),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }
}

impl Disk for Flaky {
    fn capacity(&self) -> u64 {
        self.0.borrow().cached.len() as u64
    }

    fn sector_size(&self) -> usize {
        SECTOR
    }

    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> solo5::Result<()> {
        buffer.copy_from_slice(&self.0.borrow().cached[offset.try_into().unwrap()..][..buffer.len()]);
        Ok(())
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> solo5::Result<()> {
        for (at, sector) in (usize::try_from(offset).unwrap()..).step_by(SECTOR).zip(bytes.chunks(SECTOR)) {
            let Platter { cached, unflushed, .. } = &mut *self.0.borrow_mut();
            unflushed.entry(at).or_insert_with(|| cached[at..][..SECTOR].to_vec());
            cached[at..][..SECTOR].copy_from_slice(sector);
        }
        self.step()
    }

    fn flush(&mut self) -> solo5::Result<()> {
        self.step().map(|()| self.0.borrow_mut().unflushed.clear())
    }

    fn new_epoch(&mut self) -> u64 {
        self.0.borrow_mut().epochs += 1;
        self.0.borrow().epochs.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

fn contents(store: &Store<Flaky>) -> Vec<Option<Vec<u8>>> {
    (0..KEYS).map(|key| store.get(&[key]).map(<[u8]>::to_vec)).collect()
}

/// A key, and its value's length and byte, or nothing to delete it.
type Change = (u8, Option<(usize, u8)>);

fn batches() -> impl Strategy<Value = (Vec<Change>, Option<u8>, Option<u64>)> {
    let change = (0..KEYS, prop::option::weighted(0.8, (prop_oneof![0..600_usize, 0..120_000_usize], any::<u8>())));
    let lost = prop_oneof![Just(0), Just(u64::MAX), any::<u64>()];
    (prop::collection::vec(change, 1..5), prop::option::weighted(0.4, 0..7_u8), prop::option::weighted(0.3, lost))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_restart_finds_the_last_commit_or_a_whole_failed_one(batches in prop::collection::vec(batches(), 20..60)) {
        let disk = Flaky::new();
        let mut store = disk.open().unwrap();
        let mut allowed = vec![contents(&store)];
        for (changes, fails_in, power_cut) in batches {
            let mut model = allowed[0].clone();
            for (key, value) in changes {
                let value = value.map(|(length, byte)| vec![byte; length]);
                let is_taken = match &value {
                    Some(value) => store.set(&[(&[key], value)]).is_ok(),
                    None => store.delete(&[key]).is_ok(),
                };
                if is_taken {
                    model[usize::from(key)] = value;
                }
            }
            let is_empty = !store.has_changes();
            disk.0.borrow_mut().fails_in = fails_in;
            match store.commit() {
                Ok(()) if is_empty => {}
                Ok(()) => allowed = vec![model],
                Err(_) => allowed.push(model),
            }
            disk.0.borrow_mut().fails_in = None;
            prop_assert!(contents(&store) == allowed[0]);
            if let Some(lost) = power_cut {
                disk.cut_power(lost);
                store = disk.open().unwrap();
                prop_assert!(allowed.contains(&contents(&store)));
                allowed = vec![contents(&store)];
            }
        }
    }

    #[test]
    fn a_flipped_bit_never_silently_loses_an_earlier_commit(
        place in prop_oneof![0..68_usize, 32768..32836_usize, 65536..65536 + 5 * SECTOR],
        bit in 0..8_u8,
    ) {
        let disk = Flaky::new();
        let mut store = disk.open().unwrap();
        for key in 0..KEYS {
            store.set(&[(&[key], &[key; 400])]).unwrap();
            store.commit().unwrap();
        }
        disk.0.borrow_mut().cached[place] ^= 1 << bit;
        match disk.open() {
            Ok(reopened) => prop_assert!(contents(&reopened) == contents(&store)),
            Err(error) => prop_assert!(matches!(error, OpenError::Damaged(_) | OpenError::Foreign)),
        }
    }
}

#[test]
fn a_failed_commit_takes_back_the_replies_that_rested_on_it() {
    let disk = Flaky::new();
    let mut store = disk.open().unwrap();
    let mut session = Session::default();
    session.feed(b"SET a 1\r\nGET a\r\n");
    session.run(&mut store);
    disk.0.borrow_mut().fails_in = Some(0);
    store.commit().unwrap_err();
    store.refusing_writes(|store| session.run(store));
    let mut sent = Vec::new();
    session.settle(|bytes| std::io::Write::write(&mut sent, bytes).unwrap());
    assert_eq!(sent, b"-IOERR the disk failed or is read-only, so this write is not stored\r\n$-1\r\n");
}
