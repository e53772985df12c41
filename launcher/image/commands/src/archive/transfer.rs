//! Counts the bytes that come out of an archive, to bound them and to show progress.

use std::io::{self, Read};

use nabla_host::progress::Meter;
use nabla_image_cli::Unpacking;

use super::error::{Error, Result};

pub struct Progress {
    meter: Option<Meter>,
    done: u64,
    total: Option<u64>,
}

impl Progress {
    pub fn new(verb: &'static str, total: Option<u64>, options: &Unpacking) -> Self {
        Self { meter: (!options.quiet).then(|| Meter::new(verb)), done: 0, total }
    }

    pub fn advance(&mut self, bytes: usize) {
        self.done += bytes as u64;
        self.meter.iter_mut().for_each(|meter| meter.show_part(self.done, self.total));
    }
}

/// How much an archive may still unpack to.
pub struct Allowance {
    limit: u64,
    used: u64,
}

impl Allowance {
    pub fn new(options: &Unpacking) -> Self {
        Self { limit: options.max_size.0, used: 0 }
    }

    pub fn unlimited() -> Self {
        Self { limit: u64::MAX, used: 0 }
    }

    /// Fails unless `more` bytes are left.
    pub fn check(&self, more: u64) -> Result<()> {
        if self.used.saturating_add(more) <= self.limit {
            return Ok(());
        }
        Err(Error::TooLarge(self.limit))
    }

    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.check(bytes).map(|()| self.used += bytes)
    }
}

/// Shows each piece that is read to a function, which may refuse it.
pub struct Watched<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(&[u8]) -> Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1(&buffer[..length])?;
        Ok(length)
    }
}
