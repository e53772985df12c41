//! Looks into a Linux guest's root image before the guest starts.

use std::ffi::{OsStr, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, ptr, slice};

use libos_erofs::{Image, Inode};
use nabla_host::links::resolve_links;
use nabla_volume::ImageFolder;
use rustix::fs::FileType;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use tender_loader::{Layer, RootFiles};

pub struct Root {
    start: *mut c_void,
    length: usize,
}

impl Root {
    pub fn open(files: &RootFiles) -> io::Result<Self> {
        let size = |bytes: u64| usize::try_from(bytes).map_err(io::Error::other);
        let file = File::open(&files.image)?;
        let length = size(files.layers.last().map_or(file.metadata()?.len(), |layer| layer.place.end))?;
        // SAFETY: the kernel chooses a free place.
        let start = unsafe { mmap(ptr::null_mut(), length, ProtFlags::READ, MapFlags::PRIVATE, &file, 0) }?;
        let root = Self { start, length };
        for Layer { path, place } in &files.layers {
            let (file, place) = (File::open(path)?, size(place.start)?..size(place.end)?);
            if place.end > length || size(file.metadata()?.len())? < place.len() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let (at, flags) = (start.wrapping_byte_add(place.start), MapFlags::PRIVATE | MapFlags::FIXED);
            // SAFETY: it replaces a part of our own mapping, which nothing borrows yet.
            unsafe { mmap(at, place.len(), ProtFlags::READ, flags, &file, 0) }?;
        }
        Ok(root)
    }

    /// None if it is damaged, which the guest then reports.
    fn image(&self) -> Option<Image<'_>> {
        // SAFETY: the mapping lasts as long as `self`, and a stored image is replaced only by renaming.
        Image::parse(unsafe { slice::from_raw_parts(self.start.cast(), self.length) }).ok()
    }

    /// `path` is absolute, and no link in it is followed.
    fn inode(&self, path: &Path) -> Option<Inode<'_>> {
        let image = self.image()?;
        path.iter().skip(1).try_fold(image.inode(image.root()).ok()?, |folder, name| {
            image.inode(folder.is_directory().then(|| folder.lookup(name.as_bytes()))?.ok()??).ok()
        })
    }

    fn read_link(&self, path: &Path) -> Option<PathBuf> {
        let link = self.inode(path).filter(|it| FileType::from_raw_mode(it.mode) == FileType::Symlink)?;
        Some(OsStr::from_bytes(&[link.data.body, link.data.tail].concat()).into())
    }

    /// Where the image's links lead that path.
    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        resolve_links(path, |step| self.read_link(step)).ok()
    }

    pub fn folder(&self, path: &Path) -> Option<ImageFolder<'_>> {
        Some(ImageFolder { image: self.image()?, inode: self.inode(&self.resolve(path)?).filter(Inode::is_directory)? })
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and nothing borrows it any more.
        _ = unsafe { munmap(self.start, self.length) };
    }
}
