//! The times that the use of a file sets. Those of a change to a file's content or attributes are its file system's to
//! set.

use linux_raw_sys::general::{MS_NOATIME, MS_NODIRATIME, MS_RELATIME, O_NOATIME};

use super::Context;
use crate::fs::attributes::{Attributes, Times};
use crate::fs::file::Timestamp;
use crate::fs::inode::Inode;
use crate::fs::parallel::walk::Seen;
use crate::fs::tree::Entry;
use crate::sched::time::{self, MILLISECOND, Nanos, SECOND};
use crate::sched::{Parallel, vcpu};

const SECONDS_IN_DAY: i64 = 24 * 60 * 60;
/// Linux moves a terminal's times in steps of this many seconds, so that they don't show when each key was pressed.
const TERMINAL_STEP: i64 = 8;

/// Linux takes a write's time from a clock that moves with its ticks, which are at least this far apart.
const WRITE_STEP: Nanos = MILLISECOND;

impl Timestamp {
    /// For a time on the monotonic clock. It stays the same, whatever is done to the wall clock.
    pub fn of_monotonic(time: Nanos, cx: &Context) -> Self {
        let wall = cx.fs().boot_time.get_or_init(|| time::wall(cx).saturating_sub(time::monotonic(cx))) + time;
        Self { seconds: (wall / SECOND).cast_signed(), nanoseconds: (wall % SECOND) as u32 }
    }

    /// When the guest started.
    pub fn of_start(cx: &Context) -> Self {
        Self::of_monotonic(cx.fs().started, cx)
    }
}

impl Attributes {
    /// The rule of `relatime`: a read counts if it is the first since a change, or the first for a day.
    pub(super) fn is_access_time_due(&self, now: Timestamp) -> bool {
        self.accessed <= self.modified.max(self.changed)
            || now.seconds.saturating_sub(self.accessed.seconds) >= SECONDS_IN_DAY
    }
}

/// As on Linux, a time that can't be stored doesn't fail the call that set it.
impl Entry {
    /// The file is about to be read, listed, mapped or followed. `flags` are the open file's.
    #[inline]
    pub fn note_access(&self, flags: u32, cx: &mut Context) {
        let (inode, keeps_time) = (&self.inode, flags & O_NOATIME != 0);
        if inode.is_in_folder() {
            inode.folder().inspect(|folder| folder.note_access(inode.ino, keeps_time || self.mount_keeps_time(), cx));
        } else if !keeps_time && inode.access_time_holds_until.get() <= cx.vcpu().turn_start.get() {
            self.review_access_time(cx);
        }
    }

    /// Making a mapping counts as an access, though it reads nothing yet.
    pub fn note_mapping(&self, flags: u32, cx: &mut Context) {
        self.note_access(flags, cx);
        self.inode.folder().inspect(|folder| folder.access_if_due(self.inode.ino, cx));
    }

    fn mount_keeps_time(&self) -> bool {
        self.seen().mount_keeps_time()
    }

    #[inline(never)]
    fn review_access_time(&self, cx: &mut Context) {
        let (inode, is_strict) = (&self.inode, !self.mount.has(MS_RELATIME));
        if self.mount.is_read_only() || self.mount_keeps_time() || inode.filesystem().is_volatile() {
            return;
        } else if !is_strict {
            inode.access_time_holds_until.set(cx.vcpu().turn_start.get() + SECOND);
        }
        let now = Timestamp::now(cx);
        if is_strict || inode.attributes(cx).is_ok_and(|attributes| attributes.is_access_time_due(now)) {
            _ = inode.filesystem().set_times(inode.ino, Times { accessed: Some(now), ..Times::default() }, cx);
        }
    }

    /// For a write to a FIFO, which a read-only mount allows.
    pub fn mark_modified(&self, cx: &mut Context) {
        if !self.mount.is_read_only() {
            self.inode.mark_modified(cx);
        }
    }
}

impl Seen<'_> {
    fn mount_keeps_time(self) -> bool {
        self.mount.has(MS_NOATIME) || self.mount.has(MS_NODIRATIME) && self.inode().is_directory()
    }

    /// Whether [`Entry::note_access`] would do nothing.
    #[inline]
    pub(super) fn access_time_holds(self, flags: u32, cx: &Parallel) -> bool {
        let is_kept = || flags & O_NOATIME != 0 || self.mount.is_read_only() || self.mount_keeps_time();
        !self.inode().is_in_folder() && (self.inode().access_time_holds_until.get() > cx.turn_start() || is_kept())
    }
}

impl Inode {
    /// One of its times has moved, so the next read may count.
    #[inline]
    pub(super) fn note_change(&self) {
        self.access_time_holds_until.set(0);
        self.write_times_hold_until.set(0);
    }

    /// A write is about to set its times.
    #[inline]
    pub(super) fn hold_write_times(&self, cx: &Context) {
        if vcpu::has_others(cx) {
            self.overwriting.get_or_init(Default::default);
            self.write_times_hold_until.set(time::monotonic(cx) + WRITE_STEP);
        }
    }

    /// For a write that the file system doesn't see.
    pub fn mark_modified(&self, cx: &mut Context) {
        let now = Some(Timestamp::now(cx));
        _ = self.filesystem().set_times(self.ino, Times { accessed: None, modified: now, changed: now }, cx);
        self.note_change();
    }

    /// `w` tells from these how long a terminal has been idle.
    pub fn note_terminal_use(&self, wrote: bool, cx: &mut Context) {
        let (Ok(old), now) = (self.attributes(cx), Timestamp::now(cx)) else { return };
        let last = if wrote { old.modified } else { old.accessed };
        if last.seconds / TERMINAL_STEP != now.seconds / TERMINAL_STEP {
            let now = Some(Timestamp { nanoseconds: 0, ..now });
            let times = Times { accessed: now.filter(|_| !wrote), modified: now.filter(|_| wrote), changed: None };
            _ = self.filesystem().set_times(self.ino, times, cx);
        }
    }
}
