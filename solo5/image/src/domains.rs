//! The protection domains that an image declares.

use std::mem::offset_of;
use std::ops::Range;

use solo5_abi::domain::{self as abi, MAX_DOMAINS, MAX_NAME, Table};

use crate::elf::{Elf, LE};
use crate::{Error, PAGE, Segment};

const MAX_SIZE: u64 = 1 << 40;

#[derive(Clone, Debug)]
pub struct Domains {
    /// The address of the [`Table`].
    pub table: u64,
    /// The writable segment, which holds the table and all of the domains' data in its part of the file.
    pub segment: Segment,
    /// The pages of all their data, which have no gap.
    pub data: Range<u64>,
    /// At least one, in the table's order.
    pub list: Vec<Domain>,
}

#[derive(Clone, Debug)]
pub struct Domain {
    /// Letters, digits and underscores.
    pub name: String,
    /// The address of its record in the table.
    pub record: u64,
    /// This and the sizes are whole pages, and not none.
    pub data: Range<u64>,
    pub stack_size: u64,
    pub heap_size: u64,
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|byte| bytes[at + byte]))
}

impl Domains {
    pub(crate) fn read(elf: &Elf, segments: &[Segment]) -> Result<Option<Self>, Error> {
        const MISPLACED: Error = Error::Inconsistent("its protection domains don't lie as the linker puts them");
        const HEAD: u64 = size_of::<Table>() as u64;
        const RECORD: usize = size_of::<abi::Domain>();
        let Some(header) = elf.headers(abi::SEGMENT).find(|it| it.p_filesz.get(LE) > HEAD) else { return Ok(None) };
        let (table, size) = (header.p_vaddr.get(LE), header.p_filesz.get(LE));
        let holds = |it: &&Segment| it.writable && (it.address..it.address + it.file_size).contains(&table);
        let segment = *segments.iter().find(holds).filter(|_| table.is_multiple_of(8)).ok_or(MISPLACED)?;
        let read = |at: u64, length| elf.bytes(segment.offset + (at - segment.address), length, "protection domains");

        let head = read(table, size_of::<Table>())?;
        let (version, count) = (word(&head, offset_of!(Table, version)), (size - HEAD) / RECORD as u64);
        if version != abi::VERSION {
            return Err(Error::DomainVersion(version));
        }
        let length = usize::try_from(count).ok().filter(|it| *it <= MAX_DOMAINS).ok_or(Error::TooManyDomains(count))?;
        let records = read(table + HEAD, length * RECORD)?;
        let addresses = (table + HEAD..).step_by(RECORD);
        let list: Vec<_> = records.chunks(RECORD).zip(addresses).map(Domain::read).collect::<Result<_, _>>()?;

        let mut parts: Vec<_> = list.iter().map(|domain| domain.data.clone()).collect();
        parts.sort_by_key(|part| part.start);
        let data = parts.first().ok_or(MISPLACED)?.start..parts.last().ok_or(MISPLACED)?.end;
        if parts.iter().any(|it| it.is_empty() || !(it.start | it.end).is_multiple_of(PAGE))
            || data.start < table + size
            || data.end > segment.address + segment.file_size
        {
            return Err(MISPLACED);
        }
        if parts.windows(2).any(|pair| pair[0].end != pair[1].start)
            || data.end - data.start != word(&head, offset_of!(Table, data_size))
        {
            return Err(Error::UndefinedDomain);
        }
        Ok(Some(Self { table, segment, data, list }))
    }
}

impl Domain {
    fn read((bytes, record): (&[u8], u64)) -> Result<Self, Error> {
        let name = std::ffi::CStr::from_bytes_until_nul(&bytes[offset_of!(abi::Domain, name)..][..=MAX_NAME]).ok();
        let is_name = |it: &&str| !it.is_empty() && it.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let name = name.and_then(|name| name.to_str().ok()).filter(is_name);
        let name = name.ok_or(Error::Inconsistent("a domain's name isn't 1 to 39 letters, digits and underscores"))?;
        let address = |field| record.wrapping_add(word(bytes, field));
        let size = |field| match word(bytes, field) {
            size @ 1..=MAX_SIZE => Ok(size.next_multiple_of(PAGE)),
            _ => Err(Error::DomainSize(name.into())),
        };
        Ok(Self {
            name: name.into(),
            record,
            data: address(offset_of!(abi::Domain, data_start))..address(offset_of!(abi::Domain, data_end)),
            stack_size: size(offset_of!(abi::Domain, stack_size))?,
            heap_size: size(offset_of!(abi::Domain, heap_size))?,
        })
    }
}
