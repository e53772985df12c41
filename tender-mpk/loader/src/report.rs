//! Writes down what the report of a fault will need to know of the guest.

use nabla_host::text::Shown;
use tender_plan::Region;
use tender_plan::report::{Domain, Guest, LONGEST_NAME};

use crate::Error;
use crate::domains::PlacedDomain;
use crate::placed::Placed;
use crate::plan::{Arrays, PlanWriter};

pub fn describe(
    writer: &mut PlanWriter,
    image: &Placed,
    regions: &[Region],
    domains: &[PlacedDomain],
) -> Result<(), Error> {
    let mut arrays = Arrays::after::<Guest>();
    let name = Shown(&std::path::absolute(&image.program.path)?).to_string();
    let describe = |it: &PlacedDomain| Domain {
        rights: it.rights,
        name: arrays.add(it.name.as_bytes()),
        regions: arrays.add(&it.regions),
    };
    let domains: Vec<_> = domains.iter().map(describe).collect();
    let guest = Guest {
        fault_status: writer.plan.fault_status,
        image_base: image.base,
        image_name: arrays.add(&name.as_bytes()[..name.floor_char_boundary(LONGEST_NAME)]),
        regions: arrays.add(regions),
        domains: arrays.add(&domains),
    };
    writer.plan.for_report = writer.array(&arrays.finish(guest));
    Ok(())
}
