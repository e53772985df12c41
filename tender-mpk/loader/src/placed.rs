//! Maps a program's segments.

use std::ops::Range;
use std::os::fd::AsFd;

use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};
use solo5_image::{PAGE, Segment};

use crate::image::Program;
use crate::plan::{PlanWriter, READ_WRITE};
use crate::redirect::Patch;

pub struct Placed {
    pub program: Program,
    /// Added to each of its addresses.
    pub base: u64,
    pub patches: Vec<Patch>,
    pub may_fork: bool,
}

impl Placed {
    pub fn entry(&self) -> u64 {
        self.base + self.program.layout.entry
    }

    /// Returns the segment's pages.
    pub fn map(&self, writer: &mut PlanWriter, segment: &Segment) -> Range<u64> {
        let pages = segment.pages();
        let (start, end) = (self.base + pages.start, self.base + pages.end);
        let (file, offset) = (self.program.file.as_fd(), segment.offset / PAGE * PAGE);
        let file_end = if segment.file_size == 0 { start } else { self.base + segment.address + segment.file_size };
        // Pages up to here come straight from the file. The rest are zeroes, with the file's last bytes copied in.
        let mapped_end = match segment {
            Segment { executable: true, .. } if !self.program.mappable => start,
            _ if segment.file_size == segment.memory_size => end,
            _ => file_end / PAGE * PAGE,
        };
        let patches: Vec<_> = self.patches.iter().filter(|patch| pages.contains(&patch.address)).collect();
        let rights =
            PROT_READ | if segment.writable { PROT_WRITE } else { 0 } | if segment.executable { PROT_EXEC } else { 0 };
        // A fork copies the page tables of a file's mapping only if one page is private. Else each child faults them in.
        let owns_a_page = self.may_fork && segment.executable && mapped_end > start;
        let first_rights =
            if mapped_end < file_end || !patches.is_empty() || owns_a_page { READ_WRITE } else { rights };

        writer.map_file(start, mapped_end - start, first_rights, file, offset);
        writer.map_zeroes(mapped_end, end - mapped_end, first_rights);
        writer.read_file(mapped_end, file_end.saturating_sub(mapped_end), file, offset + (mapped_end - start));
        writer.read_file(start, owns_a_page.into(), file, offset);
        for patch in patches {
            writer.write(patch.address, &patch.bytes);
        }
        if first_rights != rights {
            writer.protect(start, end - start, rights);
        }
        start..end
    }
}
