//! Tells data from code in an executable mapping, by the file's sections. Some linkers put both in one segment.

use crate::fs::file::OpenFile;
use crate::memory::user::Sink;
use crate::mm::Context;
use crate::platform::Plain;

const IDENTITY: u64 = u64::from_le_bytes(*b"\x7fELF\x02\x01\0\0");
const SHF_EXECINSTR: u64 = 4;
/// An ELF header and a section's header are both eight words.
type Words = [u64; 8];

fn read(file: &OpenFile, offset: u64, cx: &mut Context) -> Option<Words> {
    let mut words = Words::zeroed();
    let offset = Some(offset).filter(|it| *it < 1 << 62)?;
    let length = file.file.read_at(file, &mut Sink::slice(words.as_bytes_mut()), offset, cx).ok()?;
    (length == size_of::<Words>()).then_some(words)
}

/// Whether the offset lies in a section of code. None if the file doesn't say.
pub fn is_code(file: &OpenFile, offset: u64, cx: &mut Context) -> Option<bool> {
    let [identity, _, _, _, _, table, _, sizes] = read(file, 0, cx)?;
    let (entry_size, count) = (sizes >> 16 & 0xffff, sizes >> 32 & 0xffff);
    if identity << 16 >> 16 != IDENTITY || entry_size != size_of::<Words>() as u64 {
        return None;
    }
    for index in 0..count {
        let [_, flags, _, start, size, ..] = read(file, table.checked_add(index * entry_size)?, cx)?;
        if flags & SHF_EXECINSTR != 0 && offset.wrapping_sub(start) < size {
            return Some(true);
        }
    }
    Some(false)
}
