//! Extended attributes: those that an inode shares with others, then its own.

use crate::{Error, Fields, Image, Inode, Result, slice};

const HEADER: usize = 12;

/// The attribute's whole name is `prefix` and then `name`.
#[derive(Clone, Copy, Debug)]
pub struct Extended<'a> {
    pub prefix: &'static [u8],
    pub name: &'a [u8],
    pub value: &'a [u8],
}

impl<'a> Image<'a> {
    /// Hands over the attributes in the `user`, `trusted` and `security` name spaces.
    pub fn extended(&self, inode: &Inode<'a>, mut take: impl FnMut(Extended<'a>)) -> Result<()> {
        self.extended_with_acls(inode, |it| {
            if !it.prefix.starts_with(b"system.") {
                take(it);
            }
        })
    }

    /// The same with the access control lists, which a guest doesn't enforce and so must not show.
    pub fn extended_with_acls(&self, inode: &Inode<'a>, mut take: impl FnMut(Extended<'a>)) -> Result<()> {
        if inode.extended.is_empty() {
            return Ok(());
        }
        let fields = Fields(inode.extended);
        let shared_end = HEADER + 4 * usize::from(fields.u8(4)?);
        for reference in (HEADER..shared_end).step_by(4) {
            let start = self.extended_area + 4 * fields.u32(reference)? as usize;
            read(self.bytes.get(start..).ok_or(Error::Corrupt)?, &mut take)?;
        }
        let mut offset = shared_end;
        while offset < inode.extended.len() {
            offset += read(&inode.extended[offset..], &mut take)?;
        }
        Ok(())
    }
}

/// Returns the record's length.
fn read<'a>(record: &'a [u8], take: &mut impl FnMut(Extended<'a>)) -> Result<usize> {
    let fields = Fields(record);
    let name = slice(record, 4, fields.u8(0)?.into())?;
    let value = slice(record, 4 + name.len(), fields.u16(2)?.into())?;
    match fields.u8(1)? {
        1 => take(Extended { prefix: b"user.", name, value }),
        2 => take(Extended { prefix: b"system.posix_acl_access", name, value }),
        3 => take(Extended { prefix: b"system.posix_acl_default", name, value }),
        4 => take(Extended { prefix: b"trusted.", name, value }),
        6 => take(Extended { prefix: b"security.", name, value }),
        _ => {}
    }
    Ok((4 + name.len() + value.len()).next_multiple_of(4))
}
