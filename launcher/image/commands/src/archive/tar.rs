//! Reads the headers of a tar stream. The tar crate decodes their fields. Its own reader would take a name of any
//! length into memory, and can't read an attribute whose value holds a line feed.

use std::collections::BTreeMap;

use std::io::{self, ErrorKind, Read};

use nabla_pack::Attributes;
use rustix::fs::{FileType, major, minor};
use tar::{EntryType, Header};

use super::error::{BadMember, Error, Result};

pub const RECORD: u64 = 512;
/// For all the headers of one member.
const LONGEST_HEADERS: u64 = 1 << 20;
pub const LONGEST_PATH: usize = 4095;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Link(Vec<u8>),
    HardLink(Vec<u8>),
    CharacterDevice(u32, u32),
    BlockDevice(u32, u32),
    Pipe,
}

impl Kind {
    /// `device` is as `st_rdev` has it, and `target` is for a link. None for a socket, which no archive holds.
    pub fn of_mode(mode: u32, device: u64, target: impl FnOnce() -> Vec<u8>) -> Option<Self> {
        Some(match FileType::from_raw_mode(mode) {
            FileType::RegularFile => Self::File,
            FileType::Directory => Self::Folder,
            FileType::Symlink => Self::Link(target()),
            FileType::CharacterDevice => Self::CharacterDevice(major(device), minor(device)),
            FileType::BlockDevice => Self::BlockDevice(major(device), minor(device)),
            FileType::Fifo => Self::Pipe,
            FileType::Socket | FileType::Unknown => return None,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Member {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
    /// Of the data that follows, which is padded to a [`RECORD`].
    pub size: u64,
}

/// `None` at the end.
pub fn next(stream: &mut impl Read) -> Result<Option<Member>> {
    let (mut fields, mut room) = (BTreeMap::new(), LONGEST_HEADERS);
    loop {
        let mut bytes = Vec::new();
        if stream.take(RECORD).read_to_end(&mut bytes)? == 0 || bytes.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        let header = check(&bytes)?;
        let key = match header.entry_type() {
            EntryType::GNULongName => Some("path"),
            EntryType::GNULongLink => Some("linkpath"),
            EntryType::XHeader | EntryType::XGlobalHeader => None,
            _ => return member(header, fields).map(Some),
        };
        let size = number(header.entry_size())?;
        room = room.checked_sub(size.min(room).next_multiple_of(RECORD) + RECORD).ok_or(Error::LongHeaders)?;
        let mut data = vec![0; usize::try_from(size.next_multiple_of(RECORD)).map_err(|_| Error::LongHeaders)?];
        stream
            .read_exact(&mut data)
            .map_err(|it| if it.kind() == ErrorKind::UnexpectedEof { Error::CutShort } else { it.into() })?;
        data.truncate(usize::try_from(size).map_err(|_| Error::LongHeaders)?);
        match key {
            Some(key) => _ = fields.insert(key.into(), data.split(|byte| *byte == 0).next().unwrap_or_default().into()),
            None if header.entry_type() == EntryType::XGlobalHeader => {}
            None => read_fields(&data, &mut fields).ok_or(Error::NotTar)?,
        }
    }
}

/// The tar crate's message would quote the header's bytes.
fn number<T>(result: io::Result<T>) -> Result<T> {
    result.map_err(|_| Error::NotTar)
}

fn check(bytes: &[u8]) -> Result<&Header> {
    let header = (bytes.len() as u64 == RECORD).then(|| Header::from_byte_slice(bytes)).ok_or(Error::NotTar)?;
    let sum = bytes[..148].iter().chain(&[b' '; 8]).chain(&bytes[156..]).map(|byte| u32::from(*byte)).sum::<u32>();
    if number(header.cksum())? == sum { Ok(header) } else { Err(Error::NotTar) }
}

/// PAX's records: `LENGTH KEY=VALUE\n`.
fn read_fields(mut data: &[u8], fields: &mut BTreeMap<Vec<u8>, Vec<u8>>) -> Option<()> {
    while !data.is_empty() {
        let space = data.iter().position(|byte| *byte == b' ')?;
        let record = data.split_off(..str::from_utf8(&data[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|byte| *byte == b'=')?;
        fields.insert(pair[..equals].into(), pair[equals + 1..].into());
    }
    Some(())
}

fn time(text: &str) -> Option<(i64, u32)> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some((seconds.parse().ok()?, format!("{fraction:0<9}").get(..9)?.parse().ok()?))
}

fn member(header: &Header, fields: BTreeMap<Vec<u8>, Vec<u8>>) -> Result<Member> {
    let text = |key: &str| fields.get(key.as_bytes()).map(|value| String::from_utf8_lossy(value));
    let field = |key| text(key).map(|text| text.parse::<u64>().map_err(|_| Error::NotTar)).transpose();
    // Some tools leave these blank.
    let owner =
        |key, own: io::Result<u64>| u32::try_from(field(key)?.or(own.ok()).unwrap_or(0)).map_err(|_| Error::NotTar);
    let path = fields.get(&b"path"[..]).cloned().unwrap_or_else(|| header.path_bytes().into());
    let target = fields.get(&b"linkpath"[..]).cloned().or_else(|| header.link_name_bytes().map(Into::into));
    let target = target.unwrap_or_default();
    let refuse = |cause| Err(Error::Member { path: path.clone(), cause });
    if [&path, &target].iter().any(|it| it.len() > LONGEST_PATH || it.contains(&0)) {
        return refuse(BadMember::Path);
    }
    let [major, minor] = [header.device_major(), header.device_minor()].map(|it| it.ok().flatten().unwrap_or(0));
    let is_sparse = header.entry_type().is_gnu_sparse() || fields.keys().any(|key| key.starts_with(b"GNU.sparse."));
    let kind = match header.entry_type() {
        _ if is_sparse => return refuse(BadMember::Sparse),
        EntryType::Regular if path.ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous => Kind::File,
        EntryType::Directory => Kind::Folder,
        EntryType::Symlink if !target.is_empty() => Kind::Link(target),
        EntryType::Link => Kind::HardLink(target),
        EntryType::Char => Kind::CharacterDevice(major, minor),
        EntryType::Block => Kind::BlockDevice(major, minor),
        EntryType::Fifo => Kind::Pipe,
        _ => return refuse(BadMember::Kind),
    };
    let size = if kind == Kind::File { field("size")?.map_or_else(|| number(header.entry_size()), Ok)? } else { 0 };
    let extended =
        fields.iter().filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?.into(), value.clone())));
    let attributes = Attributes {
        permissions: u16::try_from(header.mode().unwrap_or(0) & 0o7777).unwrap_or(0),
        user: owner("uid", header.uid())?,
        group: owner("gid", header.gid())?,
        modified: text("mtime").and_then(|it| time(&it)).unwrap_or((header.mtime().unwrap_or(0).cast_signed(), 0)),
        extended: extended.collect(),
    };
    if size > 1 << 60 { Err(Error::NotTar) } else { Ok(Member { path, kind, attributes, size }) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn example() -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        let fields = [("SCHILY.xattr.user.a", &b"1\n2=\0"[..]), ("uid", b"3000000"), ("mtime", b"7.25")];
        builder.append_pax_extensions(fields).unwrap();
        let mut header = Header::new_gnu();
        header.set_size(0);
        builder.append_data(&mut header, "a/".repeat(100) + "b", io::empty()).unwrap();
        builder.into_inner().unwrap()
    }

    #[test]
    fn long_names_and_binary_attributes_arrive() {
        let Member { path, attributes, .. } = next(&mut &example()[..]).unwrap().unwrap();
        assert_eq!((path.len(), attributes.user, attributes.modified), (201, 3_000_000, (7, 250_000_000)));
        assert_eq!(attributes.extended[&b"user.a"[..]], b"1\n2=\0");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]
        #[test]
        fn a_damaged_header_gives_a_sound_member_or_a_plain_message(changes in any::<[(Index, u8); 8]>()) {
            let mut bytes = example();
            changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes[..2560]) = *byte);
            for start in [0, 1024, 2048] {
                let mut header = Header::from_byte_slice(&bytes[start..start + 512]).clone();
                header.set_cksum();
                bytes[start..start + 512].copy_from_slice(header.as_bytes());
            }
            match next(&mut &bytes[..]) {
                Ok(member) => prop_assert!(member.is_none_or(|it| it.path.len() <= LONGEST_PATH && !it.path.contains(&0))),
                Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
            }
        }
    }
}
