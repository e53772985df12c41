//! gzip and zstd, told by their first bytes: media types are often wrong, and Docker's archives have none.

use std::io::{self, BufRead, Read};

use flate2::bufread::MultiGzDecoder;
use nabla_host::text::Size;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::invalid;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    /// With the program that undoes it.
    Other(&'static str),
}

impl Compression {
    pub fn of(start: &[u8]) -> Self {
        match start {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Other("xz"),
            [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => Self::Other("bzip2"),
            _ => Self::None,
        }
    }

    pub fn undo<'a>(self, source: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::None => Box::new(source),
            Self::Gzip => Box::new(MultiGzDecoder::new(source)),
            Self::Zstd => Box::new(Zstd { source, decoder: FrameDecoder::new(), is_in_frame: false }),
            Self::Other(name) => return Err(invalid(format!("it is compressed with {name}, not gzip or zstd"))),
        })
    }
}

/// Any number of frames, some to be skipped, as in `zstd:chunked`.
struct Zstd<R> {
    source: R,
    decoder: FrameDecoder,
    is_in_frame: bool,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let failed = |cause: FrameDecoderError| invalid(format!("its zstd data is damaged ({cause})"));
        loop {
            if self.is_in_frame && self.decoder.can_collect() > 0 {
                return self.decoder.read(buffer);
            }
            if self.is_in_frame && !self.decoder.is_finished() {
                self.decoder.decode_blocks(&mut self.source, BlockDecodingStrategy::UptoBlocks(1)).map_err(failed)?;
                continue;
            }
            if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            }
            self.is_in_frame = match self.decoder.reset(&mut self.source) {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                    io::copy(&mut self.source.by_ref().take(length.into()), &mut io::sink()).map(|_| false)?
                }
                result => result.map(|()| true).map_err(failed)?,
            };
        }
    }
}

/// How much an archive may still unpack to.
pub struct Allowance {
    limit: u64,
    used: u64,
}

impl Allowance {
    pub fn new(limit: u64) -> Self {
        Self { limit, used: 0 }
    }

    /// Fails unless `more` bytes are left.
    pub fn check(&self, more: u64) -> io::Result<()> {
        if self.used.saturating_add(more) <= self.limit {
            return Ok(());
        }
        let problem = format!("it unpacks to more than {}; if it should, raise --max-size", Size(self.limit));
        Err(io::Error::new(io::ErrorKind::FileTooLarge, problem))
    }

    pub fn spend(&mut self, bytes: u64) -> io::Result<()> {
        self.check(bytes).map(|()| self.used += bytes)
    }
}

/// Shows each piece that is read to a function, which may refuse it.
pub struct Watched<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1(&buffer[..length]).map(|()| length)
    }
}
