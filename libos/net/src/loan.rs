//! Bytes that are sent from where they lie, and don't change meanwhile.

use alloc::rc::Rc;
use core::ops::{Deref, Range};

use crate::pages::PAGE;

#[derive(Clone)]
pub enum Loan {
    Lasting(&'static [u8]),
    /// The whole buffer counts as the socket's memory.
    Shared(Rc<[u8]>, Range<usize>),
}

impl Loan {
    pub(crate) fn part(&self, part: Range<usize>) -> Self {
        match self {
            Self::Lasting(bytes) => Self::Lasting(&bytes[part]),
            Self::Shared(buffer, range) => {
                Self::Shared(buffer.clone(), range.start + part.start..range.start + part.end)
            }
        }
    }

    pub(crate) fn memory(&self) -> usize {
        if let Self::Shared(buffer, _) = self { buffer.len() } else { 0 }
    }

    /// Small ones are copied, which bounds the number of loans and the memory that they hold.
    pub(crate) fn is_small(&self) -> bool {
        self.len() < PAGE.max(self.memory() / 4)
    }
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Lasting(bytes) => bytes,
            Self::Shared(buffer, range) => &buffer[range.clone()],
        }
    }
}
