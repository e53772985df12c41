//! A shared volume as a file system: its ext4, in the guest's turn.

use alloc::vec::Vec;
use core::ops::Range;

use super::SharedVolume;
use super::turn::State;
use crate::Result;
use crate::fs::Context;
use crate::fs::attributes::{Attributes, Change, Times, Usage};
use crate::fs::filesystem::{Allocation, FileSystem, Ino, Listed, Loan, Name, NewNode};
use crate::fs::volume::number;
use crate::memory::Page;
use crate::memory::user::{Sink, Source};
use crate::sched::Parallel;

/// The context follows the arguments that are given.
macro_rules! in_turn {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type,)* cx: &mut Context) -> Result<$result> {
            let _step = self.step(cx)?;
            self.ext4.$name($($argument,)* cx)
        }
    )*};
}

impl FileSystem for SharedVolume {
    in_turn! {
        fn usage() -> Usage;
        fn attributes(ino: Ino) -> Attributes;
        fn change(ino: Ino, change: &Change) -> ();
        fn set_times(ino: Ino, times: Times) -> ();
        fn lookup(name: Name) -> Ino;
        fn read_link(ino: Ino) -> Vec<u8>;
        fn create(name: Name, node: &NewNode) -> Ino;
        fn create_unnamed(node: &NewNode) -> Ino;
        fn link(name: Name, ino: Ino) -> ();
        fn remove(name: Name) -> ();
        fn rename(from: Name, to: Name) -> ();
        fn exchange(first: Name, second: Name) -> ();
        fn read(ino: Ino, offset: u64, to: &mut Sink) -> usize;
        fn lend(ino: Ino, offset: u64, length: usize) -> Loan;
        fn write(ino: Ino, offset: u64, from: &mut Source) -> usize;
        fn truncate(ino: Ino, size: u64) -> ();
        fn allocate(ino: Ino, offset: u64, length: u64, how: Allocation) -> ();
        fn next_data(ino: Ino, offset: u64) -> Option<u64>;
        fn next_hole(ino: Ino, offset: u64) -> u64;
        fn sync(ino: Option<Ino>, data_only: bool) -> ();
        fn share(ino: Ino, pages: Range<u64>) -> Vec<Page>;
        fn extended(ino: Ino) -> Vec<(Vec<u8>, Vec<u8>)>;
        fn set_extended(ino: Ino, name: &[u8], value: Option<&[u8]>) -> ();
    }

    fn attributes_in_parallel(&self, ino: Ino, cx: &Parallel) -> Option<Attributes> {
        self.turn.is_in_use().then(|| self.ext4.attributes_in_parallel(ino, cx))?
    }

    fn read_in_parallel(&self, ino: Ino, offset: u64, to: &mut Sink, cx: &Parallel) -> Option<usize> {
        self.turn.is_in_use().then(|| self.ext4.read_in_parallel(ino, offset, to, cx))?
    }

    fn write_in_parallel(&self, ino: Ino, offset: u64, from: &mut Source, cx: &Parallel) -> Option<()> {
        self.turn.is_in_use().then(|| self.ext4.write_in_parallel(ino, offset, from, cx))?
    }

    fn type_name(&self) -> &'static str {
        self.ext4.type_name()
    }

    fn root(&self) -> Ino {
        self.ext4.root()
    }

    fn as_shared_volume(&self) -> Option<&SharedVolume> {
        Some(self)
    }

    fn release(&self, ino: Ino, cx: &Context) {
        self.ext4.release(ino, cx);
        if self.turn.state() == State::Away && self.posted.write(cx).release(number(ino)) {
            self.post_soon(cx);
        }
    }

    fn list(
        &self,
        directory: Ino,
        position: u64,
        cx: &mut Context,
        take: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let _step = self.step(cx)?;
        self.ext4.list(directory, position, cx, take)
    }

    /// Pages are mapped only in the guest's turn.
    fn expect_stores(&self, ino: Ino, pages: Range<u64>, cx: &Context) -> Result<()> {
        self.ext4.expect_stores(ino, pages, cx)
    }

    fn mark_written(&self, ino: Ino, pages: Range<u64>, cx: &mut Context) -> Result<()> {
        // The end of the turn has saved them all.
        if self.turn.state() == State::Away {
            return Ok(());
        }
        let _step = self.step(cx)?;
        self.ext4.mark_written(ino, pages, cx)
    }
}
