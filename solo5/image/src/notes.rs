//! The ABI note and the manifest.

use std::mem::offset_of;

use object::elf::{NoteHeader64, PT_NOTE};
use object::{LittleEndian, pod};
use solo5_abi::manifest::{self, Entry, Header};
use solo5_abi::note;

use crate::elf::{Elf, LE};
use crate::{Error, Source};

/// With the owner.
const NOTE_HEADER: usize = size_of::<NoteHeader64<LittleEndian>>() + note::OWNER.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Block,
    Net,
    /// Takes a handle, and needs no attachment.
    Reserved(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// Passes [`is_device_name`], unless the kind is reserved: then it is empty.
    pub name: String,
    pub kind: DeviceKind,
}

#[derive(Clone, Debug)]
pub struct Notes {
    /// See [`note::Target`].
    pub target: u32,
    pub abi_version: u32,
    /// Without entry 0, so a device's handle is its index plus 1.
    pub devices: Vec<Device>,
    /// Where the manifest note lies in memory, which in an spt image is where the code ends.
    pub manifest_address: u64,
}

pub fn is_device_name(name: &str) -> bool {
    (1..=manifest::MAX_NAME).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

impl Notes {
    /// For a caller that needs nothing else of the file.
    pub fn read(source: &dyn Source) -> Result<Self, Error> {
        Self::of(&Elf::read(source)?)
    }

    pub fn of(elf: &Elf) -> Result<Self, Error> {
        let abi = Note::find(elf, note::ABI_TYPE)?.ok_or(Error::NoAbiNote)?;
        if abi.size != note::ABI_SIZE {
            return Err(Error::Inconsistent("its ABI note has the wrong size"));
        }
        let abi = elf.bytes(abi.offset, abi.size, "ABI note")?;
        let manifest = Note::find(elf, note::MANIFEST_TYPE)?.ok_or(Error::NoManifest)?;
        Ok(Self {
            target: word(&abi, 0),
            abi_version: word(&abi, 4),
            devices: devices(elf, &manifest)?,
            manifest_address: manifest.address,
        })
    }
}

struct Note {
    address: u64,
    /// Of the content, as is `size`.
    offset: u64,
    size: usize,
}

impl Note {
    fn find(elf: &Elf, kind: u32) -> Result<Option<Self>, Error> {
        for header in elf.headers(PT_NOTE) {
            let Some(room) = header.p_filesz.get(LE).checked_sub(NOTE_HEADER as u64) else { continue };
            let offset = header.p_offset.get(LE);
            let bytes = elf.bytes(offset, NOTE_HEADER, "notes")?;
            let (head, owner) =
                pod::from_bytes::<NoteHeader64<LittleEndian>>(&bytes).or(Err(Error::Truncated("notes")))?;
            if head.n_namesz.get(LE) != note::OWNER_SIZE || head.n_type.get(LE) != kind || owner != note::OWNER {
                continue;
            }
            let size = head.n_descsz.get(LE);
            if u64::from(size) > room {
                return Err(Error::Inconsistent("a note is larger than its segment"));
            }
            let (address, offset) = (header.p_vaddr.get(LE), offset + NOTE_HEADER as u64);
            return Ok(Some(Self { address, offset, size: size as usize }));
        }
        Ok(None)
    }
}

fn devices(elf: &Elf, note: &Note) -> Result<Vec<Device>, Error> {
    const START: usize = note::MANIFEST_PADDING + size_of::<Header>();
    const WRONG_SIZE: Error = Error::Inconsistent("its manifest has the wrong size");
    let length = note.size.checked_sub(START).ok_or(WRONG_SIZE)?;
    let header = elf.bytes(note.offset, START, "manifest")?;
    let (version, count) = (word(&header, note::MANIFEST_PADDING), word(&header, note::MANIFEST_PADDING + 4));
    if version != manifest::VERSION {
        return Err(Error::ManifestVersion(version));
    }
    if count as usize > manifest::MAX_ENTRIES {
        return Err(Error::TooManyDevices(count - 1));
    }
    if count == 0 || length != count as usize * size_of::<Entry>() {
        return Err(WRONG_SIZE);
    }
    let bytes = elf.bytes(note.offset + START as u64, length, "manifest")?;
    let mut devices = bytes.chunks(size_of::<Entry>()).map(device).collect::<Result<Vec<_>, _>>()?;
    if devices.remove(0).kind != DeviceKind::Reserved(manifest::KIND_RESERVED) {
        return Err(Error::Inconsistent("the first entry of its manifest isn't the reserved one"));
    }
    Ok(devices)
}

fn device(entry: &[u8]) -> Result<Device, Error> {
    if entry[offset_of!(Entry, attached)] != 0 {
        return Err(Error::Inconsistent("its manifest says that a device is attached already"));
    }
    let kind = match word(entry, offset_of!(Entry, kind)) {
        manifest::KIND_BLOCK => DeviceKind::Block,
        manifest::KIND_NET => DeviceKind::Net,
        kind @ manifest::KIND_RESERVED.. => {
            return Ok(Device { name: String::new(), kind: DeviceKind::Reserved(kind) });
        }
        _ => return Err(Error::Inconsistent("its manifest declares a device of an unknown type")),
    };
    let name = std::ffi::CStr::from_bytes_until_nul(&entry[..=manifest::MAX_NAME]).ok();
    let name = name.and_then(|name| name.to_str().ok()).filter(|name| is_device_name(name));
    let name = name.ok_or(Error::Inconsistent("a device name in its manifest isn't 1 to 67 letters and digits"))?;
    Ok(Device { name: name.to_owned(), kind })
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}
