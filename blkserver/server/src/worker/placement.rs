//! Where the worker runs. A failure costs only speed.

use std::fs::File;
use std::os::unix::fs::FileExt;

use blk_ring::pace;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The least time between two looks for a free processor, in cycles.
const LOOK_EVERY: u64 = 2_000_000;
const LONGEST_PAUSE: u64 = 1024 * LOOK_EVERY;

pub struct Placement {
    load: Option<File>,
    last_look: u64,
    last_move: u64,
    pause: u64,
}

impl Placement {
    /// Call it before the filter is in force.
    pub fn new() -> Self {
        Self { load: File::open("/proc/loadavg").ok(), last_look: 0, last_move: 0, pause: 0 }
    }

    /// Leaves a processor that a guest wants, if another is free. Two tasks that only wake each other look like one
    /// to the scheduler, which can leave them together for seconds, at several times the cost for each request.
    pub fn make_way(&mut self, now: u64, announce: impl FnOnce() -> bool) -> bool {
        if now.wrapping_sub(self.last_look) < LOOK_EVERY || now.wrapping_sub(self.last_move) < self.pause {
            return false;
        }
        self.last_look = now;
        let moved = self.try_moving(announce).is_some();
        if moved {
            // A move onto a processor that was busy after all costs a time slice, and is soon undone.
            let is_repeat = now.wrapping_sub(self.last_move) < 2 * self.pause + 16 * LOOK_EVERY;
            self.pause = if is_repeat { (self.pause * 8).min(LONGEST_PAUSE) } else { LOOK_EVERY };
            self.last_move = now;
        }
        moved
    }

    fn try_moving(&self, announce: impl FnOnce() -> bool) -> Option<()> {
        let allowed = sched_getaffinity(None).ok().filter(|allowed| allowed.count() > 1)?;
        // The worker and the guest are two of the runnable tasks, on one processor. `announce` says whether
        // the guest still is: one that has gone to sleep would hide a rival in that count.
        if self.runnable_tasks()? > allowed.count() || !announce() {
            return None;
        }
        let mut others = allowed;
        others.unset((pace::processor() as usize).checked_sub(1).filter(|here| *here < CpuSet::MAX_CPU)?);
        sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed)).ok()
    }

    fn runnable_tasks(&self) -> Option<u32> {
        let mut text = [0; 128];
        let length = self.load.as_ref()?.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..length]).ok()?.split([' ', '/']).nth(3)?.parse().ok()
    }
}
