//! Network devices.

use alloc::ffi::CString;

use solo5_abi::nabla::status;

use crate::{Error, Result, check, reactor, sys};

/// Carries Ethernet frames.
#[derive(Clone, Copy, Debug)]
pub struct Net {
    handle: u64,
    info: sys::NetInfo,
}

impl Net {
    const HEADER: usize = 14;

    pub fn acquire(name: &str) -> Result<Self> {
        let name = CString::new(name).map_err(|_| Error::NoDevice)?;
        let mut net = Self { handle: 0, info: sys::NetInfo::default() };
        // SAFETY: the name is a C string.
        let result = unsafe { sys::solo5_net_acquire(name.as_ptr(), &mut net.handle, &mut net.info) };
        check(result).and(Ok(net)).or(Err(Error::NoDevice))
    }

    pub fn mac(&self) -> [u8; 6] {
        self.info.mac_address
    }

    /// The MTU plus Ethernet's header.
    pub fn max_frame(&self) -> usize {
        self.info.mtu + Self::HEADER
    }

    /// Sends one frame without waiting. A busy network may drop it.
    pub fn send(&self, frame: &[u8]) -> Result<()> {
        // SAFETY: the frame is readable for its length.
        check(unsafe { sys::solo5_net_write(self.handle, frame.as_ptr(), frame.len()) })
    }

    /// Takes one frame, if there is one, and returns its length. The buffer should hold [`max_frame`](Self::max_frame).
    pub fn try_receive(&self, buffer: &mut [u8]) -> Result<Option<usize>> {
        let mut length = 0;
        // SAFETY: the buffer is writable for its length.
        let result = unsafe { sys::solo5_net_read(self.handle, buffer.as_mut_ptr(), buffer.len(), &mut length) };
        if u64::from(result) == status::AGAIN { Ok(None) } else { check(result).and(Ok(Some(length))) }
    }

    /// As [`try_receive`](Self::try_receive), but the task waits for a frame.
    pub async fn receive(&self, buffer: &mut [u8]) -> Result<usize> {
        core::future::poll_fn(|context| match self.try_receive(buffer).transpose() {
            Some(result) => core::task::Poll::Ready(result),
            None => {
                reactor::wake_when_readable(self.handle, context.waker());
                core::task::Poll::Pending
            }
        })
        .await
    }
}
