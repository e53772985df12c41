//! Inodes, in their compact and extended forms, and where their data lies.

use crate::{BLOCK, Error, Fields, Image, Result, slice};

const SLOT: usize = 32;
const EXTENDED_FORM: u16 = 1;
/// In a compact inode that is no directory: it has one link, and the field for their count has another use.
const ONE_LINK: u16 = 1 << 4;
const PLAIN: u16 = 0;
const INLINE_TAIL: u16 = 2;

const KIND: u32 = 0o170_000;
const DIRECTORY: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;

#[derive(Clone, Copy, Debug)]
pub struct Inode<'a> {
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    /// For a device: its number, as `st_rdev` has it.
    pub device: u32,
    pub data: Data<'a>,
    pub(crate) extended: &'a [u8],
}

/// A file's bytes: a run of blocks, then perhaps a tail that is stored with the inode.
#[derive(Clone, Copy, Debug, Default)]
pub struct Data<'a> {
    /// Where `body` starts in the image. A multiple of [`BLOCK`].
    pub offset: usize,
    pub body: &'a [u8],
    pub tail: &'a [u8],
}

impl<'a> Data<'a> {
    pub fn len(&self) -> usize {
        self.body.len() + self.tail.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes from `offset` that lie together. None, from the end on.
    pub fn run(&self, offset: usize) -> &'a [u8] {
        match offset.checked_sub(self.body.len()) {
            None => &self.body[offset..],
            Some(in_tail) => self.tail.get(in_tail..).unwrap_or_default(),
        }
    }
}

impl Inode<'_> {
    pub fn is_directory(&self) -> bool {
        self.mode & KIND == DIRECTORY
    }
}

impl<'a> Image<'a> {
    pub fn inode(&self, number: u64) -> Result<Inode<'a>> {
        let slots = self.bytes.get(self.inode_area..).ok_or(Error::Corrupt)?;
        let start = usize::try_from(number).ok().and_then(|number| number.checked_mul(SLOT));
        let fields = Fields(start.and_then(|start| slots.get(start..)).ok_or(Error::Corrupt)?);
        let (format, mode) = (fields.u16(0)?, u32::from(fields.u16(4)?));

        let (length, size, links, uid, gid, (seconds, nanoseconds)) = if format & EXTENDED_FORM != 0 {
            let modified = (fields.u64(32)?.cast_signed(), fields.u32(40)?);
            (2 * SLOT, fields.u64(8)?, fields.u32(44)?, fields.u32(24)?, fields.u32(28)?, modified)
        } else {
            let modified = (self.built.0.saturating_add(fields.u32(12)?.into()), self.built.1);
            let links = if format & ONE_LINK != 0 && mode & KIND != DIRECTORY { 1 } else { fields.u16(6)?.into() };
            (SLOT, fields.u32(8)?.into(), links, fields.u16(24)?.into(), fields.u16(26)?.into(), modified)
        };
        let extended_length = match usize::from(fields.u16(2)?) {
            0 => 0,
            words => 8 + 4 * words,
        };
        let extended = slice(fields.0, length, extended_length)?;

        let (data, device) = if matches!(mode & KIND, REGULAR | DIRECTORY | SYMLINK) {
            let size = usize::try_from(size).map_err(|_| Error::Corrupt)?;
            (self.data(format >> 1 & 7, fields.block(16)?, size, &fields.0[length + extended_length..])?, 0)
        } else {
            (Data::default(), fields.u32(16)?)
        };
        Ok(Inode { mode, links, uid, gid, modified: (seconds, nanoseconds.min(999_999_999)), device, data, extended })
    }

    fn data(&self, layout: u16, offset: usize, size: usize, after_inode: &'a [u8]) -> Result<Data<'a>> {
        let in_blocks = match layout {
            PLAIN => size,
            INLINE_TAIL => size.saturating_sub(1) / BLOCK * BLOCK,
            _ => return Err(Error::Unsupported),
        };
        let tail = slice(after_inode, 0, size - in_blocks)?;
        // Without blocks, the block number means nothing.
        let offset = if in_blocks == 0 { 0 } else { offset };
        Ok(Data { offset, body: slice(self.bytes, offset, in_blocks)?, tail })
    }
}
