//! Writes a tar stream. The same members always give the same bytes.

use std::io::{self, Write};

use tar::{EntryType, Header};

use super::tar::{Kind, Member, RECORD};

pub const END: [u8; 1024] = [0; _];
/// The least user or group, and the least size or time, that a header's octal digits can't hold.
const LARGE_ID: u64 = 1 << 21;
const LARGE_NUMBER: u64 = 1 << 33;

/// What follows `size` bytes of data.
pub fn padding(size: u64) -> &'static [u8] {
    &END[..usize::try_from(size.wrapping_neg() % RECORD).unwrap_or(0)]
}

/// The header of one of an archive's own files, whose path is short.
pub fn plain_header(out: &mut impl Write, path: &str, kind: EntryType, size: u64) -> io::Result<()> {
    let mut header = Header::new_ustar();
    header.set_path(path)?;
    header.set_entry_type(kind);
    header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_cksum();
    out.write_all(header.as_bytes())
}

/// Such a file, with its data.
pub fn append(out: &mut impl Write, path: &str, kind: EntryType, data: &[u8]) -> io::Result<()> {
    plain_header(out, path, kind, data.len() as u64)?;
    out.write_all(data)?;
    out.write_all(padding(data.len() as u64))
}

/// All that comes before a member's data. An empty path is the root's.
pub fn headers(out: &mut impl Write, Member { path, kind, attributes, size }: &Member) -> io::Result<()> {
    let (kind, target, major, minor) = match *kind {
        Kind::File => (EntryType::Regular, &[][..], 0, 0),
        Kind::Folder => (EntryType::Directory, &[][..], 0, 0),
        Kind::Link(ref target) => (EntryType::Symlink, &target[..], 0, 0),
        Kind::HardLink(ref target) => (EntryType::Link, &target[..], 0, 0),
        Kind::CharacterDevice(major, minor) => (EntryType::Char, &[][..], major, minor),
        Kind::BlockDevice(major, minor) => (EntryType::Block, &[][..], major, minor),
        Kind::Pipe => (EntryType::Fifo, &[][..], 0, 0),
    };
    let (mut header, mut fields) = (Header::new_ustar(), Fields::default());
    let path = [if path.is_empty() { b"." } else { &path[..] }, if kind.is_dir() { b"/" } else { b"" }].concat();
    fields.text("path", &path, &mut header.as_old_mut().name);
    fields.text("linkpath", target, &mut header.as_old_mut().linkname);
    header.set_entry_type(kind);
    header.set_mode(attributes.permissions.into());
    header.set_uid(fields.number("uid", attributes.user.into(), LARGE_ID));
    header.set_gid(fields.number("gid", attributes.group.into(), LARGE_ID));
    header.set_size(fields.number("size", *size, LARGE_NUMBER));
    header.set_mtime(fields.time(attributes.modified));
    header.set_device_major(major)?;
    header.set_device_minor(minor)?;
    header.set_cksum();
    attributes.extended.iter().for_each(|(name, value)| fields.add(&[b"SCHILY.xattr.", &name[..]].concat(), value));
    fields.write(out)?;
    out.write_all(header.as_bytes())
}

/// PAX's records, for what a header has no room for. The tar crate's writer takes only keys in UTF-8.
#[derive(Default)]
struct Fields(Vec<u8>);

impl Fields {
    /// `LENGTH KEY=VALUE\n`, where the length counts its own digits.
    fn add(&mut self, key: &[u8], value: &[u8]) {
        let (rest, digits) = (key.len() + value.len() + 3, |number: usize| number.to_string().len());
        let length = rest + digits(rest + digits(rest));
        self.0.extend([length.to_string().as_bytes(), b" ", key, b"=", value, b"\n"].concat());
    }

    fn text(&mut self, key: &str, text: &[u8], in_header: &mut [u8]) {
        in_header.iter_mut().zip(text).for_each(|(place, byte)| *place = *byte);
        if text.len() > in_header.len() {
            self.add(key.as_bytes(), text);
        }
    }

    /// Returns what the header gets.
    fn number(&mut self, key: &str, number: u64, large: u64) -> u64 {
        if number < large {
            return number;
        }
        self.add(key.as_bytes(), number.to_string().as_bytes());
        0
    }

    /// The same for a time. Tools disagree on a fraction before 1970, so that is left out.
    fn time(&mut self, (seconds, nanoseconds): (i64, u32)) -> u64 {
        let text = match u64::try_from(seconds) {
            Ok(seconds) if nanoseconds == 0 => return self.number("mtime", seconds, LARGE_NUMBER),
            Ok(_) => format!("{seconds}.{nanoseconds:09}"),
            Err(_) => seconds.to_string(),
        };
        self.add(b"mtime", text.as_bytes());
        u64::try_from(seconds).ok().filter(|it| *it < LARGE_NUMBER).unwrap_or(0)
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        append(out, "PaxHeader", EntryType::XHeader, &self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_records_length_counts_its_own_digits() {
        for length in 0..1100 {
            let mut fields = Fields::default();
            fields.add(b"k", &vec![b'v'; length]);
            assert!(fields.0.starts_with(format!("{} k=", fields.0.len()).as_bytes()), "{length}");
        }
    }
}
