//! A Solo5 network device as smoltcp wants one.

use alloc::vec;
use alloc::vec::Vec;

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use solo5::Net;

/// Hands smoltcp only the frame that [`fetch`](Self::fetch) took, so that the caller sees each one first.
pub struct Device {
    net: Net,
    incoming: Vec<u8>,
    /// The length of the frame in `incoming`, until smoltcp takes it.
    fetched: Option<usize>,
    outgoing: Vec<u8>,
}

impl Device {
    pub fn new(net: Net) -> Self {
        Self { net, incoming: vec![0; net.max_frame()], fetched: None, outgoing: vec![0; net.max_frame()] }
    }

    pub fn fetch(&mut self) -> solo5::Result<Option<&[u8]>> {
        self.fetched = self.net.try_receive(&mut self.incoming)?;
        Ok(self.fetched.map(|length| &self.incoming[..length]))
    }

    pub fn sender(&mut self) -> Sender<'_> {
        Sender { net: self.net, buffer: &mut self.outgoing }
    }
}

impl phy::Device for Device {
    type RxToken<'a> = Frame<'a>;
    type TxToken<'a> = Sender<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Frame<'_>, Sender<'_>)> {
        let frame = Frame(&self.incoming[..self.fetched.take()?]);
        Some((frame, Sender { net: self.net, buffer: &mut self.outgoing }))
    }

    fn transmit(&mut self, _: Instant) -> Option<Sender<'_>> {
        Some(self.sender())
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = self.net.max_frame();
        capabilities
    }
}

pub struct Frame<'a>(&'a [u8]);

impl phy::RxToken for Frame<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

pub struct Sender<'a> {
    net: Net,
    buffer: &'a mut [u8],
}

impl phy::TxToken for Sender<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let frame = &mut self.buffer[..length];
        let result = fill(frame);
        // To TCP, a frame that can't be sent is one more that was lost.
        _ = self.net.send(frame);
        result
    }
}
