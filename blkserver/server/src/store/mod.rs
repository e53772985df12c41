//! A device or file that is carved into volumes.

pub mod format;
pub mod ram;
pub mod table;
#[cfg(test)]
mod tests;
mod zero;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, ensure};
use blk_client::backing::Backing;
use nabla_host::text::Size;

use crate::extents::{Extent, Extents};
use crate::supervisor::{Disk, reopen};
use table::{DATA_START, Record, Table};

/// Hears how many bytes of how many are done. Its error stops the work.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> Result<()>;

pub struct Store {
    pub disk: Arc<Disk>,
    pub alignment: u32,
    pub table: Table,
    /// The disk, opened again, so that no sync of the supervisor's swallows an error that a guest's flush should get.
    own: std::fs::File,
    is_device: bool,
    generation: u64,
    /// A write of the table has failed, so what the disk holds is unknown.
    in_doubt: bool,
}

impl Store {
    pub fn open(path: &Path, uncached: bool) -> Result<Self> {
        let backing = Backing::open(path, false, uncached)?;
        Self::load(backing).with_context(|| format!("can't serve {}", path.display()))
    }

    fn load(Backing { file, capacity, alignment, is_device }: Backing) -> Result<Self> {
        ensure!(capacity > DATA_START, "it holds no store; make one with `solo5-blkserver format`");
        let own = reopen(&file)?;
        let (table, generation, copies_differ) = Table::load(&own)?;
        ensure!(
            table.size <= capacity,
            "it has shrunk from {} to {}; restore its size",
            Size(table.size),
            Size(capacity)
        );
        if copies_differ {
            table::mend(&own, &table, generation).context("can't mend its volume table")?;
        }
        // A hole in a file would give up the space that its volume was promised.
        let disk = Arc::new(Disk::on_file(file, is_device)?);
        disk.flush_failed.store(table.flush_failed, Relaxed);
        Ok(Self { disk, alignment, table, own, is_device, generation, in_doubt: false })
    }

    /// Finds room for a volume to have `size` bytes, and durably zeroes all that it gains. Nothing is recorded yet.
    pub fn make_room(&self, volume: &Record, size: u64, progress: Progress) -> Result<Extents> {
        self.ensure_known()?;
        let extents = self.table.fit(&volume.extents, size).ok_or_else(|| {
            anyhow!("the store has no room for that: {} is free; remove or shrink a volume", Size(self.table.free()))
        })?;
        let (mut done, total) = (0, size.saturating_sub(volume.size));
        let step = if self.is_device { zero::DEVICE_STEP } else { zero::FILE_STEP };
        for piece in extents.locate(volume.size, total) {
            for start in (piece.start..piece.end()).step_by(crate::to_usize(step)) {
                let range = Extent { start, length: step.min(piece.end() - start) };
                if self.is_device { zero::on_device(&self.own, range) } else { zero::in_file(&self.own, range) }
                    .context("can't clear the space")?;
                done += range.length;
                progress(done, total)?;
            }
        }
        self.own.sync_data().context("can't flush the store")?;
        Ok(extents)
    }

    /// Records a volume, new or changed, or with `None` removes it.
    pub fn record(&mut self, name: &str, volume: Option<&Record>) -> Result<()> {
        let mut table = self.table.clone();
        table.volumes.retain(|other| other.name != name);
        table.volumes.extend(volume.cloned());
        self.commit(table)
    }

    pub fn record_flush_failure(&mut self, flush_failed: bool) -> Result<()> {
        self.disk.flush_failed.store(flush_failed, Relaxed);
        self.commit(Table { flush_failed, ..self.table.clone() })
    }

    fn commit(&mut self, table: Table) -> Result<()> {
        self.ensure_known()?;
        let mut copy = table.encode(self.generation + 1)?;
        self.in_doubt = true;
        table::save(&self.own, &mut copy).context("can't write the volume table")?;
        (self.table, self.generation, self.in_doubt) = (table, self.generation + 1, false);
        Ok(())
    }

    fn ensure_known(&self) -> Result<()> {
        ensure!(!self.in_doubt, "an earlier write of the volume table failed; check the disk, and restart the server");
        Ok(())
    }
}
