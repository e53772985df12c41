//! Decides how many of the host's CPUs a guest gets, and keeps it to them.
//!
//! Without root, the host can hold a process only to a set of CPUs. So a limit becomes the fewest CPUs that can use it
//! up, and the library OS sleeps off the rest. The guest's filter has no call that would widen the set.

use nabla_host::cgroups::Cgroups;
use nabla_host::cpus;
use nabla_spec::GuestSpec;
use nabla_spec::cpus::{ONE, parse_list, show_list};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::Error;
use crate::placement::Placements;

pub struct Allotment {
    /// The host's CPUs to choose from.
    candidates: Vec<usize>,
    /// How many of them the guest and its helpers run on.
    count: usize,
    /// Those that this process has to begin with.
    pub allowed: Vec<usize>,
}

impl Allotment {
    pub fn of(spec: &GuestSpec) -> Result<Self, Error> {
        if spec.cpus.has_fraction() && spec.linux().is_none() {
            return Err(Error::FractionForUnikernel);
        }
        let allowed = cpus::allowed();
        let wanted = spec.cpus.limit.map(|limit| limit.div_ceil(ONE).try_into().unwrap_or(usize::MAX));
        if wanted.is_some_and(|wanted| wanted > allowed.len()) {
            return Err(Error::TooManyCpus(allowed.len()));
        }
        let candidates = spec.cpus.list.as_ref().map_or_else(|| Ok(allowed.clone()), |list| listed(list, &allowed))?;
        let count = candidates.len().min(wanted.unwrap_or(usize::MAX));
        Ok(Self { candidates, count, allowed })
    }

    /// Those that its programs are told of. More than a cgroup pays for would only be throttled.
    pub fn cores(&self, spec: &GuestSpec, cgroups: &Cgroups) -> u32 {
        // A further core takes the namespaces of a guest that may fork.
        if self.count == 1 || spec.linux().is_none_or(|linux| linux.pids_limit == Some(1)) {
            return 1;
        }
        let count = self.count.try_into().unwrap_or(u32::MAX);
        spec.cpus.granted.or_else(|| cpus::quota(cgroups)).map_or(count, |quota| quota.min(count))
    }

    /// Binds this process, and so the helpers that it goes on to start.
    pub fn enforce(&self) -> Result<(), Error> {
        if self.count >= self.allowed.len() {
            return Ok(());
        }
        // The next guest waits for it, and so sees where this one went.
        let placements = Placements::join();
        let mut set = CpuSet::new();
        placements.least_used(&self.candidates, self.count).into_iter().for_each(|cpu| set.set(cpu));
        sched_setaffinity(None, &set).map_err(|errno| Error::SetCpus(errno.into()))
    }
}

/// In thousandths of a CPU, and 0 for no limit.
pub fn quota(spec: &GuestSpec) -> u32 {
    spec.cpus.limit.map_or(0, |limit| (limit / (ONE / 1000)).try_into().unwrap_or(u32::MAX))
}

fn listed(list: &str, allowed: &[usize]) -> Result<Vec<usize>, Error> {
    let ranges = parse_list(list).filter(|ranges| ranges.iter().cloned().flatten().all(|cpu| allowed.contains(&cpu)));
    let ranges = ranges.ok_or_else(|| Error::CpusUnavailable { wanted: list.into(), available: show_list(allowed) })?;
    Ok(allowed.iter().copied().filter(|cpu| ranges.iter().any(|range| range.contains(cpu))).collect())
}
