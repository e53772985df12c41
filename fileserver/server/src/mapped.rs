//! Writes what the guest had stored through shared mappings, and not yet sent, when it ended.
//!
//! The guest's dirty tables are no more trusted than its calls, and can do no more than those.

use blk_client::memory::GuestMemory;
use file_protocol::{MAPPED_PAGE, MappedPage, mapped_pages_of};
use libos_dirty::{Damaged, Memory};
use rustix::io::{Errno, Result};

use crate::share::Share;

/// It goes on after a failure, and returns the first.
pub fn save(memory: &GuestMemory, shares: &mut [Share]) -> Result<()> {
    let (mut outcome, mut bytes_left) = (Ok(()), memory.most_bytes);
    for (number, share) in (0..).zip(shares).filter(|(_, share)| !share.read_only) {
        let records = libos_dirty::read(memory, mapped_pages_of(number)).map_err(nonsense)?;
        bytes_left = bytes_left.checked_sub((records.len() * MAPPED_PAGE) as u64).ok_or(Errno::INVAL)?;
        for record in records {
            outcome = outcome.and(save_page(memory, share, record.into()));
        }
    }
    outcome
}

fn nonsense(_: Damaged) -> Errno {
    Errno::INVAL
}

fn save_page(memory: &GuestMemory, share: &mut Share, page: MappedPage) -> Result<()> {
    let [mut mapped, mut twin, mut on_host] = [[0; MAPPED_PAGE]; 3];
    memory.read(page.mapped_at, &mut mapped).and(memory.read(page.twin_at, &mut twin)).map_err(nonsense)?;
    if mapped == twin {
        return Ok(());
    }
    let node = share.node_mut(page.node)?;
    let length = node.read(page.offset, false, &mut on_host)?;
    let stored: Vec<_> = (0..length).filter(|at| mapped[*at] != twin[*at]).collect();
    let Some((mut start, last)) = stored.first().copied().zip(stored.last().copied()) else { return Ok(()) };
    // What the host has written between the program's stores stays.
    stored.into_iter().for_each(|at| on_host[at] = mapped[at]);
    while start <= last {
        match node.write(Some(page.offset + start as u64), &on_host[start..=last])? {
            0 => return Err(Errno::IO),
            count => start += count,
        }
    }
    Ok(())
}
