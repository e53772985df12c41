//! Turns an image's root into a tar stream, without unpacking it on the host.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::{ptr, slice};

use libos_erofs::{Image, Inode};
use nabla_host::progress::Meter;
use nabla_host::text::Shown;
use rustix::fs::FileType;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use sha2::{Digest as _, Sha256};
use tar::{EntryType, Header};

use crate::archive::{Digest, LONGEST_PATH};

const RECORD: usize = 512;
pub const END: [u8; 2 * RECORD] = [0; 2 * RECORD];
/// The least user or group, and the least size or time, that a header's octal digits can't hold.
const LARGE_ID: u64 = 1 << 21;
const LARGE_NUMBER: u64 = 1 << 33;

#[derive(Debug, thiserror::Error)]
pub enum BadRoot {
    #[error("its root {0}; build or load it again")]
    Erofs(#[from] libos_erofs::Error),
    #[error("a layer can't hold /{}, since such a name deletes a file there; rename it", Shown(.0))]
    Whiteout(OsString),
    #[error("it has a path longer than {LONGEST_PATH} bytes, which no tool could unpack")]
    LongPath,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// An archive gives a layer's digest and size before its bytes, so the stream is made twice, and stored nowhere.
pub struct Layer {
    root: Image<'static>,
    pub digest: Digest,
    pub size: u64,
}

/// Passes bytes on, and shows how many there have been.
struct Counted<W> {
    out: W,
    done: u64,
    total: Option<u64>,
    meter: Meter,
}

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.out.write(&bytes[..bytes.len().min(1 << 20)])?;
        self.done += length as u64;
        self.meter.show_part(self.done, self.total);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

struct Hashed(Sha256);

impl Write for Hashed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Layer {
    pub fn of(image: &File) -> Result<Self, BadRoot> {
        let root = Image::parse(map(image)?)?;
        let mut counted = Counted { out: Hashed(Sha256::new()), done: 0, total: None, meter: Meter::new("read") };
        write_root(&root, &mut counted)?;
        Ok(Self { root, digest: counted.out.0.into(), size: counted.done })
    }

    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut counted = Counted { out, done: 0, total: Some(self.size), meter: Meter::new("wrote") };
        write_root(&self.root, &mut counted).map_err(io::Error::other)
    }
}

/// It stays mapped until the command ends.
fn map(image: &File) -> io::Result<&'static [u8]> {
    let length = usize::try_from(image.metadata()?.len()).map_err(io::Error::other)?;
    // SAFETY: the mapping is new and is never removed, and a stored image is replaced by a rename, never written.
    unsafe {
        let start = mmap(ptr::null_mut(), length, ProtFlags::READ, MapFlags::PRIVATE, image, 0)?;
        Ok(slice::from_raw_parts(start.cast(), length))
    }
}

/// One member of a tar stream, whose data is all of `pieces`.
pub fn append(out: &mut impl Write, header: &Header, pieces: &[&[u8]]) -> io::Result<()> {
    let length: usize = pieces.iter().map(|piece| piece.len()).sum();
    out.write_all(header.as_bytes())?;
    pieces.iter().try_for_each(|piece| out.write_all(piece))?;
    out.write_all(&END[..length.next_multiple_of(RECORD) - length])
}

fn write_root(root: &Image, out: &mut impl Write) -> Result<(), BadRoot> {
    // For each folder and each file with several names, the path under which it was written.
    let (mut written, mut ahead) = (HashMap::<u64, Vec<u8>>::new(), vec![(Vec::new(), root.root())]);
    while let Some((path, number)) = ahead.pop() {
        let (inode, first) = (root.inode(number)?, written.get(&number));
        if inode.is_directory() && first.is_some() {
            return Err(libos_erofs::Error::Corrupt.into());
        }
        if path.len() >= LONGEST_PATH {
            return Err(BadRoot::LongPath);
        }
        if path.rsplit(|byte| *byte == b'/').next().is_some_and(|name| name.starts_with(b".wh.")) {
            return Err(BadRoot::Whiteout(OsString::from_vec(path)));
        }
        write_member(root, &inode, &path, first.map(Vec::as_slice), out)?;
        if inode.is_directory() {
            let (start, slash) = (ahead.len(), if path.is_empty() { &b""[..] } else { b"/" });
            inode.list(0, |entry| {
                ahead.push(([&path, slash, entry.name].concat(), entry.inode));
                true
            })?;
            ahead[start..].reverse();
        }
        if inode.is_directory() || inode.links > 1 {
            written.entry(number).or_insert(path);
        }
    }
    Ok(out.write_all(&END)?)
}

/// `first` is the path of an earlier member that is the same file.
fn write_member(
    root: &Image,
    inode: &Inode,
    path: &[u8],
    first: Option<&[u8]>,
    out: &mut impl Write,
) -> Result<(), BadRoot> {
    let data = [inode.data.body, inode.data.tail];
    let kind = match FileType::from_raw_mode(inode.mode) {
        FileType::Socket | FileType::Unknown => return Ok(()),
        _ if first.is_some() => EntryType::Link,
        FileType::RegularFile => EntryType::Regular,
        FileType::Directory => EntryType::Directory,
        FileType::Symlink => EntryType::Symlink,
        FileType::CharacterDevice => EntryType::Char,
        FileType::BlockDevice => EntryType::Block,
        FileType::Fifo => EntryType::Fifo,
    };
    let (mut header, mut fields) = (Header::new_ustar(), Fields::default());
    let path = [if path.is_empty() { b"." } else { path }, if kind.is_dir() { b"/" } else { b"" }].concat();
    let target = if kind.is_symlink() { data.concat() } else { first.unwrap_or_default().into() };
    fields.text("path", &path, &mut header.as_old_mut().name);
    fields.text("linkpath", &target, &mut header.as_old_mut().linkname);
    header.set_entry_type(kind);
    header.set_mode(inode.mode & 0o7777);
    header.set_uid(fields.number("uid", inode.uid.into(), LARGE_ID));
    header.set_gid(fields.number("gid", inode.gid.into(), LARGE_ID));
    header.set_size(fields.number("size", if kind.is_file() { inode.data.len() as u64 } else { 0 }, LARGE_NUMBER));
    header.set_mtime(fields.time(inode.modified));
    header.set_device_major(inode.device >> 8 & 0xfff)?;
    header.set_device_minor(inode.device & 0xff | inode.device >> 12 & 0xf_ff00)?;
    header.set_cksum();
    root.extended_with_acls(inode, |it| fields.add(&[b"SCHILY.xattr.", it.prefix, it.name].concat(), it.value))?;
    fields.write(out)?;
    Ok(append(out, &header, if kind.is_file() { &data } else { &[] })?)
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
        append(out, &super::header("PaxHeader", EntryType::XHeader, self.0.len() as u64)?, &[&self.0])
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
