//! A pipe in the kernel lock's shared mode. The pages that reads have emptied are kept for the next writes.

use linux_raw_sys::general::O_DIRECT;

use super::Pipe;
use crate::Result;
use crate::fs::parallel::Transfer;
use crate::memory::PAGE_SIZE;
use crate::memory::user::{Sink, Source};
use crate::sched::wait::{READABLE, WRITABLE};

impl Pipe {
    #[inline]
    pub(super) fn read_in_parallel(&self, to: &mut Sink, cx: &Transfer) -> Option<Result<usize>> {
        let mut chunks = self.chunks.latch(cx)?;
        if chunks.is_empty() {
            return cx.refusal().filter(|_| self.writers.open.get() > 0);
        } else if chunks.len() >= self.capacity.get() {
            self.queue.unmoved_by(WRITABLE, cx)?;
        }
        let mut count = 0;
        for chunk in chunks.iter() {
            // Another pipe, or a socket, may have the page too, and then it is no spare.
            if chunk.is_packet || chunk.page.is_shared_in_parallel(cx) {
                return None;
            }
            count += chunk.page.read(chunk.range.clone(), to).ok()?;
            if to.remaining() == 0 {
                break;
            }
        }
        let mut left = count;
        while let Some(first) = chunks.front_mut().filter(|_| left > 0) {
            let taken = left.min(first.range.len());
            (first.range.start, left) = (first.range.start + taken, left - taken);
            if first.range.is_empty() {
                chunks.retire();
            }
        }
        Some(Ok(count))
    }

    /// All of it, or nothing.
    #[inline]
    pub(super) fn write_in_parallel(&self, from: &mut Source, cx: &Transfer) -> Option<usize> {
        self.queue.unmoved_by(READABLE, cx).filter(|()| cx.flags & O_DIRECT == 0 && self.readers.open.get() > 0)?;
        let (length, mut chunks) = (from.remaining(), self.chunks.latch(cx)?);
        let odd = length % PAGE_SIZE;
        let added = match chunks.back_mut() {
            Some(last) if last.has_room_for(odd) && !last.page.is_shared_in_parallel(cx) => {
                last.page.write(last.range.end..last.range.end + odd, from).ok()?
            }
            _ => 0,
        };
        let (pages, room) = (from.remaining().div_ceil(PAGE_SIZE), self.capacity.get().saturating_sub(chunks.len()));
        if pages > chunks.spares().len().min(room) {
            return None;
        }
        for spare in chunks.spares().take(pages) {
            spare.range = 0..spare.page.write(0..PAGE_SIZE, from).ok()?;
        }
        chunks.back_mut().into_iter().for_each(|last| last.range.end += added);
        chunks.revive(pages);
        Some(length)
    }
}
