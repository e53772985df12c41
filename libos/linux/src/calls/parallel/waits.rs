//! The calls that may wait or wake, for when they would do neither.

use linux_raw_sys::general::*;

use super::Call;
use crate::calls::poll;
use crate::fs::epoll::{Epoll, Event};
use crate::memory::user::UserPtr;
use crate::platform::Plain;
use crate::platform::convert::{Integer, to_usize};
use crate::sched::time;
use crate::task::futex::Futex;
use crate::{Errno, Result, net};

/// The files and their answers lie on the stack.
const MOST_FILES: usize = 16;

impl Call<'_> {
    /// Whether [`wait_for_any`](crate::calls::waiting::wait_for_any) has nothing to do but to scan once.
    fn is_answer(&self, found: usize, is_at_once: bool) -> Option<Result<u64>> {
        (net::is_flushed(self.cx) && (found > 0 || is_at_once && self.cx.has_just_yielded()))
            .then_some(Ok(found as u64))
    }

    pub(super) fn poll(&self, is_at_once: bool) -> Option<Result<u64>> {
        let (list, mut room) = (UserPtr::new(self.arguments[0]), [pollfd::zeroed(); MOST_FILES]);
        let count = Some(self.int(1).into()).filter(|&it| it <= self.thread.process.limits.current(RLIMIT_NOFILE))?;
        let entries = room.get_mut(..to_usize(count))?;
        list.read_slice_in_parallel(entries, self.cx)?;
        for entry in entries.iter_mut() {
            let ready = || self.descriptors().peek_settled(entry.fd, self.cx)?.file.readiness_in_parallel(self.cx);
            entry.revents = poll::answer(entry, if entry.fd < 0 { 0 } else { ready()? });
        }
        let answer = self.is_answer(entries.iter().filter(|entry| entry.revents != 0).count(), is_at_once)?;
        list.write_in_parallel(entries, self.cx).map(|()| answer)
    }

    /// A time limit that isn't 0 would have to be counted down.
    pub(super) fn ppoll(&self) -> Option<Result<u64>> {
        let limit = UserPtr::<[u64; 2]>::new(self.arguments[2]);
        let is_plain = self.arguments[3] == 0 && (limit.is_null() || limit.read_in_parallel(self.cx)? == [0; 2]);
        is_plain.then(|| self.poll(!limit.is_null()))?
    }

    pub(super) fn epoll_wait(&self) -> Option<Result<u64>> {
        let epoll = self.descriptors().peek_settled(self.arguments[0].low_bits(), self.cx)?.downcast::<Epoll>()?;
        let most = Some(self.arguments[2].low_bits()).filter(crate::calls::epoll::is_valid_count)?;
        let mut room = [Event::zeroed(); MOST_FILES];
        let found = epoll.collect_in_parallel(&mut room[..most.saturate::<usize>().min(MOST_FILES)], self.cx)?;
        let answer = self.is_answer(found.len(), self.int(3) == 0)?;
        UserPtr::new(self.arguments[1]).write_in_parallel(found, self.cx).map(|()| answer)
    }

    /// A waiter reads the word and joins the queue in the exclusive mode, so no wake-up falls between the two.
    pub(super) fn futex(&self) -> Option<Result<u64>> {
        let (word, limit) = (UserPtr::new(self.arguments[0]), UserPtr::new(self.arguments[3]));
        let futex = Futex::private_to(&self.thread.process, word).ok()?;
        let has_changed = || {
            (limit.is_null() || time::from_timespec(limit.read_in_parallel(self.cx)?).is_ok()).then_some(())?;
            (word.read_in_parallel(self.cx)? != self.int(2)).then_some(Err(Errno::EAGAIN))
        };
        match self.int(1) {
            FUTEX_WAKE_PRIVATE => futex.is_deserted(self.cx).then_some(Ok(0)),
            FUTEX_WAIT_PRIVATE => has_changed(),
            it if it & !FUTEX_CLOCK_REALTIME == FUTEX_WAIT_BITSET_PRIVATE && self.int(5) != 0 => has_changed(),
            _ => None,
        }
    }
}
