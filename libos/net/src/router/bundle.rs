//! Several [messages](super::Message) in one datagram, which costs each side one system call and one wake-up.

use alloc::vec::Vec;

use super::message::BUNDLE;
use crate::link::LONGEST_FRAME;

/// After its first byte, each message follows two bytes of length.
#[derive(Default)]
pub struct Bundle(Vec<u8>);

impl Bundle {
    /// A longer message goes alone: copying it would cost more than the call.
    pub const LONGEST_MESSAGE: usize = 16 << 10;

    /// False if it doesn't fit.
    pub fn add(&mut self, message: &[u8]) -> bool {
        let fits = message.len() <= Self::LONGEST_MESSAGE && self.0.len() + 2 + message.len() <= LONGEST_FRAME;
        if fits {
            self.0.extend(self.0.is_empty().then_some(BUNDLE));
            self.0.extend_from_slice(&crate::field(message.len()).to_le_bytes());
            self.0.extend_from_slice(message);
        }
        fits
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Shows its bytes to `send`, unless it is empty, and leaves it empty.
    pub fn send(&mut self, send: impl FnOnce(&[u8])) {
        if !self.0.is_empty() {
            send(&self.0);
            self.0.clear();
        }
    }

    /// Those in a datagram, which may also be a lone one.
    pub fn messages(datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
        let (lone, mut rest) = datagram.strip_prefix(&[BUNDLE]).map_or((Some(datagram), &[][..]), |rest| (None, rest));
        lone.into_iter().chain(core::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            let message;
            (message, rest) = after.split_at_checked(u16::from_le_bytes(*length).into())?;
            Some(message)
        }))
    }
}
