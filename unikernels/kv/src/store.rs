//! The keys and values, all in memory, and the batch of changes that the log doesn't have yet.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use crate::log::{Disk, Log, OpenError, Record};

/// What the map and the allocator spend on an entry, at most.
const ENTRY_OVERHEAD: usize = 128;
/// A batch takes no further request once it has about this many bytes.
const BATCH_SIZE: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub enum Refusal {
    DiskFull,
    MemoryFull,
    DiskFailed,
}

pub struct Store<D> {
    table: Table,
    log: Log<D>,
    memory_limit: usize,
    /// The encoded records of the changes since the last commit.
    batch: Vec<u8>,
    undo: Vec<Undo>,
    refuses_writes: bool,
    commits: u64,
}

#[derive(Default)]
struct Table {
    entries: BTreeMap<Box<[u8]>, Box<[u8]>>,
    /// Of keys and values.
    bytes: usize,
}

enum Undo {
    Entry(Box<[u8]>, Option<Box<[u8]>>),
    Table(Table),
}

impl Table {
    /// Sets or removes an entry, and returns the old value.
    fn put(&mut self, key: &[u8], value: Option<Box<[u8]>>) -> Option<Box<[u8]>> {
        self.bytes += value.as_ref().map_or(0, |value| key.len() + value.len());
        let old = match value {
            Some(value) => self.entries.insert(key.into(), value),
            None => self.entries.remove(key),
        };
        old.inspect(|old| self.bytes -= key.len() + old.len())
    }

    fn apply(&mut self, record: Record) -> Undo {
        match record {
            Record::Set(key, value) => Undo::Entry(key.into(), self.put(key, Some(value.into()))),
            Record::Delete(key) => Undo::Entry(key.into(), self.put(key, None)),
            Record::Clear => Undo::Table(core::mem::take(self)),
        }
    }

    fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.entries.iter().map(|(key, value)| Record::Set(key, value))
    }

    fn memory_size(&self) -> usize {
        self.bytes + self.entries.len() * ENTRY_OVERHEAD
    }

    fn disk_size(&self) -> u64 {
        (self.bytes + self.entries.len() * Record::OVERHEAD) as u64
    }
}

impl<D: Disk> Store<D> {
    pub fn open(disk: D, memory_limit: usize) -> Result<Self, OpenError> {
        let mut table = Table::default();
        let mut log = Log::open(disk, |record| {
            table.apply(record);
            // A batch may pass through a state that is over the limit on its way to one that isn't.
            if table.memory_size() > memory_limit + 2 * BATCH_SIZE { Err(OpenError::TooMuchData) } else { Ok(()) }
        })?;
        if log.can_grow() {
            // On a disk that can't be written the old size stands, and the data can still be read.
            _ = log.grow(table.records());
        }
        Ok(Self { table, log, memory_limit, batch: Vec::new(), undo: Vec::new(), refuses_writes: false, commits: 0 })
    }

    pub fn len(&self) -> usize {
        self.table.entries.len()
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.table.entries.get(key).map(|value| &**value)
    }

    /// Sets all of the pairs, or none.
    pub fn set(&mut self, pairs: &[(&[u8], &[u8])]) -> Result<(), Refusal> {
        let (batch_length, undo_length, memory_before) = (self.batch.len(), self.undo.len(), self.table.memory_size());
        pairs.iter().try_for_each(|(key, value)| self.change(Record::Set(key, value)))?;
        let refusal = if self.table.disk_size() > self.log.data_limit() {
            Refusal::DiskFull
        } else if self.table.memory_size() > self.memory_limit.max(memory_before) {
            Refusal::MemoryFull
        } else {
            return Ok(());
        };
        self.batch.truncate(batch_length);
        self.roll_back(undo_length);
        Err(refusal)
    }

    /// Returns how many keys that removed: 0 or 1.
    pub fn delete(&mut self, key: &[u8]) -> Result<usize, Refusal> {
        if self.get(key).is_none() { Ok(0) } else { self.change(Record::Delete(key)).and(Ok(1)) }
    }

    pub fn clear(&mut self) -> Result<(), Refusal> {
        self.change(Record::Clear)
    }

    pub fn has_changes(&self) -> bool {
        !self.batch.is_empty()
    }

    pub fn is_batch_full(&self) -> bool {
        self.batch.len() + self.undo.len() * ENTRY_OVERHEAD >= BATCH_SIZE
    }

    /// Makes all changes since the last commit durable, or undoes them all.
    pub fn commit(&mut self) -> solo5::Result<()> {
        if !self.has_changes() {
            return Ok(());
        }
        let result = if self.log.should_append(self.batch.len(), self.table.disk_size()) {
            self.log.append(&self.batch)
        } else {
            self.log.replace(self.table.records())
        };
        if result.is_err() {
            self.roll_back(0);
        }
        self.commits += u64::from(result.is_ok());
        self.batch.clear();
        self.undo.clear();
        result
    }

    pub fn refusing_writes(&mut self, action: impl FnOnce(&mut Self)) {
        self.refuses_writes = true;
        action(self);
        self.refuses_writes = false;
    }

    /// In the form of Redis's INFO.
    pub fn report(&self) -> String {
        let figures = [
            ("keys", self.len() as u64),
            ("used_memory", self.table.memory_size() as u64),
            ("maxmemory", self.memory_limit as u64),
            ("used_disk", self.table.disk_size()),
            ("maxdisk", self.log.data_limit()),
            ("commits", self.commits),
            ("generation", self.log.generation()),
        ];
        figures.map(|(name, value)| format!("{name}:{value}\r\n")).concat()
    }

    fn change(&mut self, record: Record) -> Result<(), Refusal> {
        if self.refuses_writes {
            return Err(Refusal::DiskFailed);
        }
        record.encode(&mut self.batch);
        self.undo.push(self.table.apply(record));
        Ok(())
    }

    fn roll_back(&mut self, keep: usize) {
        for undo in self.undo.drain(keep..).rev() {
            match undo {
                Undo::Entry(key, value) => _ = self.table.put(&key, value),
                Undo::Table(table) => self.table = table,
            }
        }
    }
}
