//! Takes requests from the host to start processes, as `podman exec` makes them.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::cell::{Cell, RefCell};

use libos_launch::exec::{LARGEST_PACKET, ToGuest};

use super::session::Session;
use crate::driver::{self, Driver, Interest};
use crate::kernel;
use crate::platform::{Handles, NetDevice};

/// So that a stream of packets doesn't keep the guest's threads from running.
const PACKETS_AT_ONCE: usize = 16;

struct Service {
    device: Rc<dyn NetDevice>,
    sessions: RefCell<BTreeMap<u32, Rc<Session>>>,
    /// How many times in a row it was ready and had nothing, as it is for ever once the relay is gone.
    misses: Cell<u32>,
}

/// Only a guest that has the device takes requests.
pub fn listen() {
    if let Some(device) = kernel().machine.exec.clone() {
        driver::register(Rc::new(Service { device, sessions: RefCell::default(), misses: Cell::new(0) }));
    }
}

impl Service {
    fn take(&self, number: u32, packet: ToGuest) {
        let session = match packet {
            ToGuest::HangUp => self.sessions.borrow_mut().remove(&number),
            _ => {
                let new = || Rc::new(Session::new(number, self.device.clone()));
                Some(self.sessions.borrow_mut().entry(number).or_insert_with(new).clone())
            }
        };
        session.inspect(|session| session.take(packet));
    }

    fn is_cut_off(&self) -> bool {
        self.misses.get() > 10_000
    }
}

impl Driver for Service {
    fn prepare(&self) -> Interest {
        Interest { handles: Handles::from(!self.is_cut_off()) << self.device.handle(), deadline: None }
    }

    fn service(&self, _: Handles) {
        let mut buffer = alloc::vec![0; LARGEST_PACKET];
        self.misses.set(self.misses.get() + 1);
        for _ in 0..PACKETS_AT_ONCE {
            let Some(length) = self.device.receive(&mut buffer) else { break };
            self.misses.set(0);
            if let Some((number, rest)) = buffer[..length].split_first_chunk()
                && let Some(packet) = ToGuest::decode(rest)
            {
                self.take(u32::from_le_bytes(*number), packet);
            }
        }
        if self.is_cut_off() {
            self.sessions.take().values().for_each(|session| session.take(ToGuest::HangUp));
        }
    }
}
