//! Finds a library on the host, where the dynamic linker would.

use std::ffi::{CStr, OsStr, OsString};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::executable::Executable;

pub const CACHE: &str = "/etc/ld.so.cache";
pub const MUSL_PATH: &str = "/etc/ld-musl-x86_64.path";
const GLIBC_FOLDERS: &str = "/lib/x86_64-linux-gnu:/usr/lib/x86_64-linux-gnu:/lib64:/usr/lib64:/lib:/usr/lib";
const MUSL_FOLDERS: &str = "/lib:/usr/local/lib:/usr/lib";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Libc {
    Glibc,
    Musl,
}

impl Libc {
    pub fn of_interpreter(path: &Path) -> Self {
        if path.file_name().unwrap_or_default().as_bytes().starts_with(b"ld-musl") { Self::Musl } else { Self::Glibc }
    }

    /// musl's dynamic linker is also all of its libraries.
    pub fn has_built_in(self, library: &OsStr) -> bool {
        let names = ["libc.", "libpthread.", "librt.", "libm.", "libdl.", "libutil.", "libxnet."];
        self == Self::Musl && names.iter().any(|name| library.as_bytes().starts_with(name.as_bytes()))
    }

    /// Looks in `first`, then in the system's places.
    pub fn find(self, library: &OsStr, first: &[PathBuf]) -> Option<PathBuf> {
        let is_library = |path: &PathBuf| path.is_file() && matches!(Executable::read(path), Ok(Executable::Elf(_)));
        let search = |folders: &[PathBuf]| folders.iter().map(|folder| folder.join(library)).find(is_library);
        let listed = |list: &[u8]| search(&folders(list, "/".as_ref()));
        search(first).or_else(|| match self {
            Self::Glibc => {
                let cached = in_cache(&fs::read(CACHE).unwrap_or_default(), library);
                cached.filter(is_library).or_else(|| listed(GLIBC_FOLDERS.as_bytes()))
            }
            Self::Musl => listed(&fs::read(MUSL_PATH).unwrap_or(MUSL_FOLDERS.into())),
        })
    }
}

/// The folders of a search path in which `$ORIGIN` stands for `origin`.
pub fn folders(list: &[u8], origin: &Path) -> Vec<PathBuf> {
    let expand = |folder: &[u8]| match folder.strip_prefix(b"$ORIGIN").or(folder.strip_prefix(b"${ORIGIN}")) {
        Some(rest) => OsString::from_vec([origin.as_os_str().as_bytes(), rest].concat()).into(),
        None => PathBuf::from(OsStr::from_bytes(folder)),
    };
    list.split(|byte| b":\n".contains(byte)).map(expand).filter(|folder| folder.is_absolute()).collect()
}

/// Reads glibc's cache, as `ldconfig` has written it since 2.32. It passes over builds for certain processors, since
/// an image may move to another.
fn in_cache(cache: &[u8], library: &OsStr) -> Option<PathBuf> {
    const HEADER: usize = 48;
    const ENTRY: usize = 24;
    const X86_64_LIBRARY: usize = 0x303;
    let word = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let string = |at: usize| Some(OsStr::from_bytes(CStr::from_bytes_until_nul(cache.get(at..)?).ok()?.to_bytes()));
    let count = word(cache.strip_prefix(b"glibc-ld.so.cache1.1")?, 0)?;
    cache.get(HEADER..)?.chunks_exact(ENTRY).take(count).find_map(|entry| {
        let suits = word(entry, 0)? == X86_64_LIBRARY && entry[16..] == [0; 8] && string(word(entry, 4)?)? == library;
        string(word(entry, 8)?).filter(|_| suits).map(PathBuf::from)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_cache_has_libc() {
        let path = in_cache(&fs::read(CACHE).unwrap(), "libc.so.6".as_ref()).unwrap();
        assert!(path.ends_with("libc.so.6") && path.is_file());
    }
}
