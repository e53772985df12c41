//! Where a volume's bytes lie on its disk.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Extent {
    pub start: u64,
    pub length: u64,
}

impl Extent {
    pub fn end(self) -> u64 {
        self.start + self.length
    }
}

/// In the order of the volume's offsets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extents(pub Vec<Extent>);

impl Extents {
    pub fn whole(length: u64) -> Self {
        Self(vec![Extent { start: 0, length }])
    }

    pub fn length(&self) -> u64 {
        self.0.iter().map(|extent| extent.length).sum()
    }

    /// The pieces of the disk that hold a range of the volume.
    pub fn locate(&self, mut offset: u64, mut length: u64) -> impl Iterator<Item = Extent> {
        self.0.iter().filter_map(move |extent| {
            let skipped = offset.min(extent.length);
            let piece = Extent { start: extent.start + skipped, length: length.min(extent.length - skipped) };
            offset -= skipped;
            length -= piece.length;
            (piece.length != 0).then_some(piece)
        })
    }

    pub fn push(&mut self, extent: Extent) {
        match self.0.last_mut() {
            Some(last) if last.end() == extent.start => last.length += extent.length,
            _ => self.0.push(extent),
        }
    }
}
