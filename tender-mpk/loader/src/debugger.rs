//! Lists the guest's programs as a dynamic linker lists libraries, so that a debugger finds their symbols.

use std::mem::offset_of;
use std::os::unix::ffi::OsStringExt;

use tender_plan::{Debugger, Link};

use crate::Error;
use crate::placed::Placed;
use crate::plan::PlanWriter;

pub fn describe<'a>(writer: &mut PlanWriter, programs: impl Iterator<Item = &'a Placed>) -> Result<(), Error> {
    // The core comes first, with an empty name, and fills in its own addresses.
    let mut links = vec![Link { path: writer.data(&[0u8]), ..Link::default() }];
    for Placed { program, base, .. } in programs {
        let mut path = std::path::absolute(&program.path)?.into_os_string().into_vec();
        path.push(0);
        let dynamic = if program.layout.dynamic == 0 { 0 } else { base.wrapping_add(program.layout.dynamic) };
        links.push(Link { base: *base, path: writer.data(&path), dynamic, ..Link::default() });
    }
    let start = writer.next_offset();
    let place =
        |link: usize, field: usize| start + (offset_of!(Debugger, links) + link * size_of::<Link>() + field) as u64;
    let mut list = Debugger { version: 1, first: place(0, 0), ..Debugger::default() };
    writer.pointer_at(start + offset_of!(Debugger, first) as u64);
    for (at, link) in links.into_iter().enumerate() {
        list.links[at] = link;
        writer.pointer_at(place(at, offset_of!(Link, path)));
        if let Some(before) = at.checked_sub(1) {
            (list.links[before].next, list.links[at].previous) = (place(at, 0), place(before, 0));
            writer.pointer_at(place(before, offset_of!(Link, next)));
            writer.pointer_at(place(at, offset_of!(Link, previous)));
        }
    }
    writer.plan.debugger = writer.array(&[list]);
    Ok(())
}
