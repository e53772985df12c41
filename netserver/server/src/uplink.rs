//! A guest's tap, which the guest drives itself or leaves to the server. Only the server can share it with sidecars.
//!
//! Frames pass as they are, and the guest's TCP runs end to end. So a change of mode costs no connection.

use std::os::fd::OwnedFd;

use libos_net::{Marks, Message, OFFLOAD_HEADER, flow_of};
use rustix::io::{Errno, read, write};
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, Ipv6Packet};

use crate::pod::{OWNER, Pod};
use crate::poller::{Poller, Token};

/// The most frames that are read before the guests get a turn.
const BATCH: usize = 256;

pub struct Uplink {
    tap: OwnedFd,
    poller: Poller,
    is_direct: bool,
}

/// What [`Pod`] keeps its guesses by, if the frame is for one socket. It is the same in both directions.
fn conversation(frame: &[u8]) -> Option<u16> {
    let [low, high, ..] = flow_of(frame, true)?.to_le_bytes();
    Some(u16::from_le_bytes([low, high]))
}

fn is_ping(frame: &EthernetFrame<&[u8]>) -> bool {
    match frame.ethertype() {
        EthernetProtocol::Ipv4 => Ipv4Packet::new_checked(frame.payload()).is_ok_and(|it| {
            it.next_header() == IpProtocol::Icmp && it.frag_offset() == 0 && it.payload().starts_with(&[8])
        }),
        EthernetProtocol::Ipv6 => Ipv6Packet::new_checked(frame.payload())
            .is_ok_and(|it| it.next_header() == IpProtocol::Icmpv6 && it.payload().starts_with(&[128])),
        _ => false,
    }
}

impl Uplink {
    pub fn new(tap: OwnedFd, poller: &Poller) -> Self {
        Self { tap, poller: poller.clone(), is_direct: true }
    }

    /// It tells the guest even if nothing changes, since the last worker may not have.
    pub fn set_direct(&mut self, is_direct: bool, pod: &Pod) {
        self.is_direct = is_direct;
        self.poller.forget(&self.tap);
        // If that fails, the guest had better keep the tap.
        let is_direct = is_direct || self.poller.watch(&self.tap, Token::Tap, 0).is_err();
        pod.guest(OWNER).inspect(|owner| owner.outbox.insist(&Message::Direct(is_direct)));
    }

    pub fn receive(&self, pod: &mut Pod, buffer: &mut [u8]) {
        for _ in (0..BATCH).filter(|_| !self.is_direct) {
            let frame = match read(&self.tap, &mut *buffer) {
                Ok(length) => &mut buffer[..length],
                Err(Errno::AGAIN) => return,
                // It has been deleted.
                Err(_) => return self.poller.forget(&self.tap),
            };
            let Some(Ok(ethernet)) = frame.get(OFFLOAD_HEADER..).map(EthernetFrame::new_checked) else { continue };
            let (key, is_ping) = (conversation(frame).filter(|_| ethernet.dst_addr().is_unicast()), is_ping(&ethernet));
            pod.deliver_frame(frame, key, Marks { is_looped: false, offered_to: is_ping.then_some(!(1 << OWNER)) });
        }
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        self.poller.forget(&self.tap);
    }
}

/// Takes a guest's frame. The tap's own filter judges those that leave. `spare` holds any frame.
pub fn take_frame(uplink: Option<&Uplink>, frame: &[u8], guest: usize, pod: &mut Pod, spare: &mut [u8]) {
    let (marks, key) = (Marks::of(frame), conversation(frame));
    if marks.offered_to.is_none() {
        pod.note_sender(guest, key);
    }
    if marks == Marks::default() {
        // It may be lost, as on any link.
        uplink.inspect(|uplink| _ = write(&uplink.tap, frame));
        return;
    }
    let copy = &mut spare[..frame.len()];
    copy.copy_from_slice(frame);
    marks.after(guest).into_iter().any(|marks| pod.deliver_frame(copy, key, marks));
}
