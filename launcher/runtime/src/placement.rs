//! Spreads the guests that are held to a few CPUs over all of them.
//!
//! A file in the home lists their processes, and the host says where each may run. So an entry ends with its guest,
//! and one whose pid has been reused only misleads a choice.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use nabla_host::cpus;
use rustix::process::{Pid, getpid};

const FILE: &str = "placed.v1";

pub struct Placements {
    /// The CPUs of each other guest.
    others: Vec<Vec<usize>>,
    _lock: Option<File>,
}

impl Placements {
    /// Lists this process too. Where there is no home to write to, it knows of no others.
    pub fn join() -> Self {
        Self::try_join().unwrap_or(Self { others: Vec::new(), _lock: None })
    }

    fn try_join() -> io::Result<Self> {
        let home = nabla_home::folder("").map_err(io::Error::other)?;
        nabla_home::make_folder(&home).map_err(io::Error::other)?;
        let mut file =
            File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(home.join(FILE))?;
        rustix::fs::flock(&file, rustix::fs::FlockOperation::LockExclusive)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let (text, own) = (String::from_utf8_lossy(&bytes), getpid());
        let pids = text.lines().filter_map(|line| Pid::from_raw(line.parse::<i32>().ok()?.max(0)));
        let living = pids.filter(|pid| *pid != own).filter_map(|pid| Some((pid, cpus::allowed_to(Some(pid))?)));
        let (pids, others): (Vec<_>, _) = living.unzip();
        let text: String = pids.into_iter().chain([own]).map(|pid| format!("{pid}\n")).collect();
        file.write_all_at(text.as_bytes(), 0)?;
        file.set_len(text.len() as u64)?;
        Ok(Self { others, _lock: Some(file) })
    }

    /// Among equals the choice starts at a random one, since other homes have guests too.
    pub fn least_used(&self, candidates: &[usize], count: usize) -> Vec<usize> {
        let mut order = candidates.to_vec();
        order.rotate_left(usize::try_from(RandomState::new().hash_one(())).unwrap_or(0) % candidates.len());
        order.sort_by_cached_key(|cpu| self.others.iter().filter(|set| set.binary_search(cpu).is_ok()).count());
        order.truncate(count);
        order
    }
}
