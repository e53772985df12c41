//! An image whose program is a Solo5 unikernel.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use solo5_image::Source;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unikernel {
    /// The first word of the image's entry point or command.
    pub program: String,
    /// Where its file lies: in this layer's, or else in the image's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer: Option<String>,
    pub offset: u64,
    pub size: u64,
}

struct Within<'a>(&'a Unikernel, &'a File);

impl Source for Within<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.size)
    }

    fn fill(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if offset.saturating_add(buffer.len() as u64) > self.0.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.1.read_exact_at(buffer, self.0.offset + offset)
    }
}

impl Unikernel {
    pub fn within<'a>(&'a self, image: &'a File) -> impl Source + 'a {
        Within(self, image)
    }

    /// The loader takes a whole file.
    pub fn copy_from(&self, image: &File) -> io::Result<File> {
        let open = |name: &String| File::open(crate::layers::path(name).map_err(io::Error::other)?);
        let layer = self.layer.as_ref().map(open).transpose()?;
        let mut image = layer.as_ref().unwrap_or(image);
        let mut copy = File::from(memfd_create("unikernel", MemfdFlags::CLOEXEC)?);
        image.seek(SeekFrom::Start(self.offset))?;
        io::copy(&mut image.take(self.size), &mut copy).map(|_| copy)
    }
}
