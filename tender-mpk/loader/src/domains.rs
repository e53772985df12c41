//! Gives each protection domain its memory and its key, and puts the main program under a key of its own.
//!
//! What stays under key 0, which is open to all, is the image's code and constants, the exchange and the signal stack.

use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::AsFd;

use libc::{PROT_READ, c_int};
use solo5_abi::domain::{Domain, Table};
use solo5_image::Domains;
use tender_plan::{MAIN_KEY, RIGHTS_KEY, Region, RegionKind, with_keys};

use crate::placed::Placed;
use crate::plan::{PlanWriter, READ_WRITE, bytes_of};

/// Left unmapped around each piece.
const GUARD: u64 = 1 << 20;

fn exchange_size(domains: &Domains) -> u64 {
    domains.list.iter().map(|domain| domain.heap_size).max().unwrap_or(0)
}

/// Their part of `--mem`, beside their data.
pub fn memory(domains: &Domains) -> u64 {
    exchange_size(domains) + domains.list.iter().map(|domain| domain.stack_size + domain.heap_size).sum::<u64>()
}

fn region(range: Range<u64>, kind: RegionKind) -> Region {
    Region { start: range.start, end: range.end, kind }
}

pub struct PlacedDomain<'a> {
    pub name: &'a str,
    pub rights: u64,
    pub regions: Vec<Region>,
}

/// Uses addresses from `free` up. `regions`, which are mapped, become the main program's alone.
pub fn describe<'a>(
    writer: &mut PlanWriter,
    image: &'a Placed,
    regions: &mut Vec<Region>,
    mut free: u64,
    heap_rights: c_int,
) -> Vec<PlacedDomain<'a>> {
    let Some(domains) = &image.program.layout.domains else { return Vec::new() };
    let place = |range: &Range<u64>| image.base + range.start..image.base + range.end;
    let mut take = |size: u64| {
        free += 2 * GUARD + size;
        free - GUARD - size..free - GUARD
    };
    if writer.plan.keys != 0 {
        (MAIN_KEY..=MAIN_KEY + domains.list.len() as u64).for_each(|key| writer.allocate_key(key));
    }
    writer.plan.first_keys = 1 << RIGHTS_KEY | 1 << MAIN_KEY;

    let (segment, all_data) = (place(&domains.segment.pages()), place(&domains.data));
    let common = segment.start..all_data.start;
    regions.retain(|it| it.start != segment.start);
    regions.push(region(all_data.end..segment.end, RegionKind::Data));
    let mut shared = vec![region(common.clone(), RegionKind::Constants)];
    for &Region { start, end, kind } in &*regions {
        match kind {
            RegionKind::Data | RegionKind::Boot => writer.put_under_key(start, end - start, READ_WRITE, MAIN_KEY),
            RegionKind::Heap | RegionKind::Stack => writer.put_under_key(start, end - start, heap_rights, MAIN_KEY),
            RegionKind::Code | RegionKind::Constants => shared.push(region(start..end, kind)),
            _ => {}
        }
    }
    writer.put_under_key(common.start, common.end - common.start, READ_WRITE, RIGHTS_KEY);
    let exchange = region(take(exchange_size(domains)), RegionKind::Exchange);
    let (table, exchange_size) = (image.base + domains.table, exchange.end - exchange.start);
    writer.map_sparse(exchange.start, exchange_size, READ_WRITE);
    writer.write(table + offset_of!(Table, exchange) as u64, bytes_of(&[exchange.start, exchange_size]));
    regions.extend([region(common, RegionKind::Data), exchange]);
    shared.push(exchange);

    let (mut placed, mut planned) = (Vec::new(), Vec::new());
    for (domain, key) in domains.list.iter().zip(MAIN_KEY + 1..) {
        let (data, data_size) = (place(&domain.data), domain.data.end - domain.data.start);
        let (stack, heap, template) = (take(domain.stack_size), take(domain.heap_size), take(data_size).start);
        let offset = domains.segment.offset + (domain.data.start - domains.segment.address);
        writer.map_file(template, data_size, PROT_READ, image.program.file.as_fd(), offset);
        writer.put_under_key(template, data_size, PROT_READ, key);
        writer.put_under_key(data.start, data_size, READ_WRITE, key);
        for Range { start, end } in [&stack, &heap] {
            writer.map_sparse(*start, end - start, READ_WRITE);
            writer.put_under_key(*start, end - start, READ_WRITE, key);
        }
        let rights = with_keys(1 << key).into();
        let filled = [domain.stack_size, domain.heap_size, rights, stack.start, heap.start, template];
        writer.write(image.base + domain.record + offset_of!(Domain, stack_size) as u64, bytes_of(&filled));

        let mut own = vec![
            region(data, RegionKind::Data),
            region(stack.start - GUARD..stack.start, RegionKind::StackGuard),
            region(heap.end..heap.end + GUARD, RegionKind::HeapGuard),
            region(stack, RegionKind::Stack),
            region(heap, RegionKind::Heap),
        ];
        own.extend(&shared);
        own.sort_by_key(|region| region.start);
        planned.push(tender_plan::Domain { rights, regions: writer.array(&own) });
        placed.push(PlacedDomain { name: &domain.name, rights, regions: own });
    }
    (writer.plan.domain_table, writer.plan.domains) = (table, writer.array(&planned));
    placed
}
