//! The descriptors that a worker finds open. It claims those that the journal names, and closes the rest.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::fcntl_getfd;

pub struct Inheritance {
    claimed: BTreeSet<RawFd>,
}

fn look_at<T>(number: RawFd, look: impl FnOnce(BorrowedFd) -> T) -> Option<T> {
    // SAFETY: nothing is opened or closed meanwhile, and on a number that isn't open the first call only fails.
    let descriptor = (number >= 0).then(|| unsafe { BorrowedFd::borrow_raw(number) })?;
    fcntl_getfd(descriptor).is_ok().then(|| look(descriptor))
}

impl Inheritance {
    /// `own` are those that have an owner, besides the standard streams.
    pub fn new(own: &[RawFd]) -> Self {
        Self { claimed: own.iter().copied().chain(0..3).collect() }
    }

    pub fn claim(&mut self, number: RawFd) -> io::Result<OwnedFd> {
        if look_at(number, |_| ()).is_none() || !self.claimed.insert(number) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // SAFETY: it is open, and nothing else has claimed it.
        Ok(unsafe { OwnedFd::from_raw_fd(number) })
    }

    /// Finds the last one that the last worker opened. Linux gave it the lowest free number, so no gap lies before it.
    pub fn claim_newest(&mut self, fits: impl Fn(BorrowedFd) -> bool) -> Option<OwnedFd> {
        let mut open = (0..).map_while(|number| Some((number, look_at(number, &fits)?)));
        let (number, _) = open.find(|(number, fits)| *fits && !self.claimed.contains(number))?;
        self.claim(number).ok()
    }

    pub fn close_rest(self) {
        // SAFETY: nothing owns the others.
        unsafe { nabla_host::descriptors::close_all_but(&self.claimed.into_iter().collect::<Vec<_>>()) };
    }
}
