//! A layer in the store: its tar stream, taken apart so that guests can map the data, and `save` can put it together.
//!
//! First comes each member's data, from the start of a page. Then comes the rest of the stream, and then a footer.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom, Take, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nabla_host::descriptors;
use nabla_host::progress::Meter;
use nabla_image::layers::{self, IMAGE_SUFFIX};
use nabla_pack::{BLOCK, Extent};
use rustix::fs::{AtFlags, CWD, linkat};
use sha2::{Digest as _, Sha256};

use super::flat;
use crate::archive::tar::{self, Member};
use crate::archive::{Allowance, Digest, Error, Result, Watched, writing};

const VERSION: u32 = 1;
const MAGIC: &[u8; 8] = b"NABLALYR";
/// The size of the data with its padding and that of the whole tar stream, [`VERSION`] and [`MAGIC`].
const FOOTER: u64 = 28;
const PAGE: u64 = BLOCK as u64;
/// Data is copied in such pieces, and one of only zeroes becomes a hole.
const PIECE: u64 = 64 << 10;

pub struct LayerFile {
    /// Of the tar stream, as is `size`.
    pub digest: Digest,
    pub size: u64,
    pub file: File,
    /// The bytes at the start of the file in which the members' data lies.
    pub data_size: u64,
    /// If the file is an image without layers.
    flat: Option<libos_erofs::Image<'static>>,
}

impl LayerFile {
    /// One that is damaged counts as missing, and so is replaced.
    pub fn find(digest: &Digest) -> Option<Self> {
        ["", IMAGE_SUFFIX].into_iter().find_map(|suffix| Self::open(&format!("{digest}{suffix}")).ok())
    }

    pub fn open(name: &str) -> Result<Self> {
        let (path, damaged) = (layers::path(name)?, || Error::StoredLayer(name.into()));
        let digest = Digest::of_digits(name.trim_end_matches(IMAGE_SUFFIX)).ok_or_else(damaged)?;
        let file =
            File::open(path).map_err(|it| if it.kind() == ErrorKind::NotFound { damaged() } else { it.into() })?;
        if name.ends_with(IMAGE_SUFFIX) {
            return Self::flat(file, digest);
        }
        let end = file.metadata()?.len().checked_sub(FOOTER).ok_or_else(damaged)?;
        let number = |offset| {
            let mut bytes = [0; 8];
            file.read_exact_at(&mut bytes, end + offset).map(|()| u64::from_le_bytes(bytes))
        };
        let (data_size, size, mut rest) = (number(0)?, number(8)?, [0; 12]);
        file.read_exact_at(&mut rest, end + 16)?;
        if rest[..] != [&VERSION.to_le_bytes()[..], MAGIC].concat()
            || data_size > end
            || !data_size.is_multiple_of(PAGE)
        {
            return Err(damaged());
        }
        Ok(Self { digest, size, file, data_size, flat: None })
    }

    fn flat(file: File, digest: Digest) -> Result<Self> {
        let (root, mut size) = (flat::open(&file)?, writing::END.len() as u64);
        flat::members(&root, |member, _| {
            let mut headers = Vec::new();
            writing::headers(&mut headers, &member)?;
            size += headers.len() as u64 + member.size.next_multiple_of(tar::RECORD);
            Ok(())
        })?;
        Ok(Self { digest, size, file, data_size: root.size() as u64, flat: Some(root) })
    }

    /// The image's file also becomes the store's layer of that digest, so that images made from this one share it.
    /// From then on its data needn't be read for the digest.
    pub fn of_flat_image(image: &File) -> Result<Self> {
        let stored = layers::name_of(&image.metadata()?);
        if let Some(digest) = stored.and_then(|name| Digest::of_digits(name.strip_suffix(IMAGE_SUFFIX)?)) {
            return Self::flat(image.try_clone()?, digest);
        }
        let mut layer = Self::flat(image.try_clone()?, Digest::of(&[]))?;
        let mut hashed = Hashed(Sha256::new());
        layer.write(&mut hashed, "read")?;
        layer.digest = hashed.0.into();
        // Where no link is allowed, it can still be saved, and `commit` stores a copy.
        _ = linkat(CWD, descriptors::path(image), CWD, layers::path(&layer.name())?, AtFlags::SYMLINK_FOLLOW);
        Ok(layer)
    }

    pub fn name(&self) -> String {
        format!("{}{}", self.digest, if self.flat.is_some() { IMAGE_SUFFIX } else { "" })
    }

    /// It is good until the next call.
    pub fn data(&self, Extent { offset, size, .. }: Extent) -> io::Result<Take<&File>> {
        (&self.file).seek(SeekFrom::Start(offset)).map(|_| (&self.file).take(size))
    }

    /// Hands over each with the offset of its data.
    pub fn members(&self, take: impl FnMut(Member, u64) -> Result<()>) -> Result<()> {
        match &self.flat {
            Some(root) => flat::members(root, take),
            None => read_stream(self.rest()?, self.placing(take)),
        }
    }

    /// All of the tar stream but the members' data. It has an offset of its own.
    fn rest(&self) -> io::Result<impl Read> {
        let mut file = File::from(descriptors::reopen(&self.file, rustix::fs::OFlags::RDONLY)?);
        file.seek(SeekFrom::Start(self.data_size))?;
        let length = file.metadata()?.len().saturating_sub(self.data_size + FOOTER);
        Ok(BufReader::with_capacity(1 << 16, file.take(length)))
    }

    fn placing<R>(&self, mut take: impl FnMut(Member, u64) -> Result<()>) -> impl FnMut(Member, &mut R) -> Result<()> {
        let mut next = 0;
        move |member, _| {
            let offset = next;
            next += member.size.next_multiple_of(PAGE);
            if next > self.data_size { Err(Error::StoredLayer(self.name())) } else { take(member, offset) }
        }
    }

    /// The very bytes of the tar stream. `verb` is for the line of progress.
    pub fn write(&self, out: impl Write, verb: &'static str) -> Result<()> {
        let (out, mut meter, mut done) = (RefCell::new(out), Meter::new(verb), 0);
        let mut buffer = Vec::new();
        let mut copy = |size: u64, offset: u64| -> Result<()> {
            for start in (0..size).step_by(1 << 20) {
                buffer.resize(usize::try_from((size - start).min(1 << 20)).unwrap_or(0), 0);
                self.file.read_exact_at(&mut buffer, offset + start)?;
                out.borrow_mut().write_all(&buffer)?;
                done += buffer.len() as u64;
                meter.show_part(done, Some(self.size));
            }
            Ok(())
        };
        let Some(root) = &self.flat else {
            let rest = Watched(self.rest()?, |piece: &[u8]| Ok(out.borrow_mut().write_all(piece)?));
            return read_stream(rest, self.placing(|member, offset| copy(member.size, offset)));
        };
        flat::members(root, |member, offset| {
            writing::headers(&mut *out.borrow_mut(), &member)?;
            copy(member.size, offset)?;
            Ok(out.borrow_mut().write_all(writing::padding(member.size))?)
        })?;
        Ok(out.borrow_mut().write_all(&writing::END)?)
    }
}

/// Reads all of a tar stream but the members' data, which `take` sees to.
fn read_stream<R: Read>(mut stream: R, mut take: impl FnMut(Member, &mut R) -> Result<()>) -> Result<()> {
    while let Some(member) = tar::next(&mut stream)? {
        let padding = writing::padding(member.size).len() as u64;
        take(member, &mut stream)?;
        io::copy(&mut (&mut stream).take(padding), &mut io::sink())?;
    }
    Ok(io::copy(&mut stream, &mut io::sink()).map(drop)?)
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

/// A layer that is not in the store yet.
pub struct NewLayer {
    path: PathBuf,
    file: File,
}

impl NewLayer {
    /// `other` is in a scratch folder. It replaces one that wasn't finished there.
    pub fn beside(other: &Path) -> io::Result<Self> {
        let path = other.with_file_name("layer");
        Ok(Self { file: File::create(&path)?, path })
    }

    /// For a stream whose digest isn't known beforehand.
    pub fn store_stream(other: &Path, stream: impl Read, room: &mut Allowance) -> Result<LayerFile> {
        let (mut new, mut hash) = (Self::beside(other)?, Sha256::new());
        let watch = |piece: &[u8]| {
            hash.update(piece);
            Ok(())
        };
        new.fill(BufReader::with_capacity(1 << 17, Watched(stream, watch)), room)?;
        new.store(&hash.into())
    }

    /// Each file takes whole pages, so the layer can be larger than its stream. Those count against `room`, and
    /// so do the headers.
    pub fn fill(&mut self, stream: impl Read, room: &mut Allowance) -> Result<()> {
        let rest_path = self.path.with_file_name("rest");
        let mut rest = BufWriter::with_capacity(1 << 16, File::create_new(&rest_path)?);
        fs::remove_file(rest_path)?;
        let (mut data_size, mut size, mut piece) = (0, 0, Vec::new());
        let room = RefCell::new(room);
        let keep = |bytes: &[u8]| {
            room.borrow_mut().spend(bytes.len() as u64)?;
            Ok(rest.write_all(bytes)?)
        };
        read_stream(Watched(stream, keep), |member, Watched(stream, _)| {
            room.borrow_mut().spend(member.size.next_multiple_of(PAGE))?;
            let mut done = 0;
            while done < member.size {
                piece.resize(usize::try_from(PIECE.min(member.size - done)).unwrap_or(0), 0);
                let short =
                    |it: io::Error| if it.kind() == ErrorKind::UnexpectedEof { Error::ShortFile } else { it.into() };
                stream.read_exact(&mut piece).map_err(short)?;
                if piece.len() < BLOCK || piece[0] != 0 || piece[1..] != piece[..piece.len() - 1] {
                    self.file.write_all_at(&piece, data_size + done)?;
                }
                done += piece.len() as u64;
            }
            (data_size, size) = (data_size + done.next_multiple_of(PAGE), size + done);
            Ok(())
        })?;
        let mut rest = rest.into_inner().map_err(io::IntoInnerError::into_error)?;
        rest.rewind()?;
        self.file.seek(SeekFrom::Start(data_size))?;
        size += io::copy(&mut rest, &mut self.file)?;
        Ok(self
            .file
            .write_all(&[&data_size.to_le_bytes()[..], &size.to_le_bytes(), &VERSION.to_le_bytes(), MAGIC].concat())?)
    }

    /// The caller holds the layers, and has verified the digest.
    pub fn store(self, digest: &Digest) -> Result<LayerFile> {
        if let Some(same) = LayerFile::find(digest) {
            return Ok(fs::remove_file(&self.path).map(|()| same)?);
        }
        let path = layers::path(&digest.to_string())?;
        rustix::fs::fchmod(&self.file, 0o444.into()).map_err(io::Error::from)?;
        self.file.sync_all()?;
        // A guest can have no lease on a file that is open for writing.
        drop(self.file);
        fs::rename(&self.path, &path)?;
        nabla_home::sync_folder_of(&path)?;
        LayerFile::open(&digest.to_string())
    }
}
