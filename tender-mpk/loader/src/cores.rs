//! Lets a process of a Linux guest run on several cores, where the walls can hold with that.

use solo5_abi::cores::{MOST_CORES, SPARE_NUMBERS};
use tender_plan::Cores;

use crate::plan::{PlanWriter, READ_WRITE};
use crate::{Options, fork};

/// The addresses that the stacks of the most cores take.
pub const ROOM: u64 = (MOST_CORES + SPARE_NUMBERS) as u64 * tender_plan::CORE_STACKS_SIZE;

/// Whether the host writes a signal's frame where the interrupted code can't. Before Linux 6.12 it kills the process
/// instead, and a frame that another thread can reach is a way through the wall.
pub fn keys_hold_with_cores() -> bool {
    is_at_least(&rustix::system::uname().release().to_string_lossy(), [6, 12])
}

fn is_at_least(release: &str, least: [u32; 2]) -> bool {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    [(); 2].map(|()| numbers.next().unwrap_or(0)) >= least
}

/// How many one process may have, if the host lets the guest fork. None for only one.
pub fn count(options: &Options, keys: bool) -> Option<u32> {
    let wanted = options.linux.as_ref()?.cores.min(MOST_CORES);
    (wanted > 1 && fork::is_wanted(options) && (!keys || keys_hold_with_cores())).then_some(wanted)
}

/// The core puts the stacks under its key.
pub fn describe(writer: &mut PlanWriter, count: u32, stacks: u64) {
    writer.plan.cores = Cores { count: count.into(), stacks };
    writer.map_sparse(stacks, writer.plan.cores.stacks_length(), READ_WRITE);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_compared_by_their_numbers() {
        for release in ["6.12.0", "6.12-rc1", "6.100.3+deb13-amd64", "7.0.0", "10.1"] {
            assert!(is_at_least(release, [6, 12]), "{release}");
        }
        for release in ["6.1.120-amd64", "6.2.0", "6.11.99", "5.15.0", "6", ""] {
            assert!(!is_at_least(release, [6, 12]), "{release}");
        }
    }
}
