//! Takes requests from the host to start processes, as `podman exec` makes them.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::cell::Cell;

use libos_launch::exec::{BOOT_SESSION, FromGuest, LARGEST_PACKET, ToGuest};

use super::processes;
use super::session::Session;
use crate::fs::dentry::Dentry;
use crate::memory::user::Sink;
use crate::platform::{ExecChannel, Handles};
use crate::sched::Lock;
use crate::sched::driver::{self, Driver, Interest};
use crate::tty::Context;
use crate::{fs, sched, task};

/// So that a stream of packets doesn't keep the guest's threads from running.
const PACKETS_AT_ONCE: usize = 16;

struct Service {
    device: Rc<dyn ExecChannel>,
    /// As it was at the start.
    root: Rc<Dentry>,
    sessions: Lock<BTreeMap<u32, Rc<Session>>>,
    /// How many times in a row it was ready and had nothing, as it is for ever once the relay is gone.
    misses: Cell<u32>,
}

/// Only a guest that has the device takes requests.
pub fn listen(cx: &Context) {
    cx.machine().launch.process_share.inspect(|share| processes::keep_copy(*share, cx));
    if let Some(device) = cx.machine().exec.clone() {
        let root = fs::tree(cx).root().dentry;
        driver::register(Rc::new(Service { device, root, sessions: Lock::default(), misses: Cell::new(0) }), cx);
    }
}

pub fn report_boot(outcome: FromGuest, cx: &Context) {
    _ = cx.machine().exec.as_ref().map(|device| device.send(&outcome.encode(BOOT_SESSION)));
}

/// For a guest that runs no program: it takes requests until its standard input ends.
pub fn idle(cx: &mut Context) -> ! {
    if let Ok(input) = cx.descriptors().get(0, cx) {
        _ = input.file.read(&input, &mut Sink::slice(&mut [0]), cx);
    }
    task::exit_guest(0, cx)
}

impl Service {
    fn take(&self, number: u32, packet: ToGuest, cx: &Context) {
        let session = match packet {
            ToGuest::HangUp => self.sessions.write(cx).remove(&number),
            _ => {
                let new = || Rc::new(Session::new(number, self.device.clone()));
                Some(self.sessions.write(cx).entry(number).or_insert_with(new).clone())
            }
        };
        session.inspect(|session| session.take(packet, &self.root, cx));
    }

    fn is_cut_off(&self) -> bool {
        self.misses.get() > 10_000
    }
}

impl Driver for Service {
    fn prepare(&self, _: &sched::Context) -> Interest {
        Interest { handles: Handles::from(!self.is_cut_off()) << self.device.handle(), deadline: None }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        let cx = Context::of(cx);
        let mut buffer = alloc::vec![0; LARGEST_PACKET];
        self.misses.set(self.misses.get() + 1);
        for _ in 0..PACKETS_AT_ONCE {
            let Some(length) = self.device.receive(&mut buffer) else { break };
            self.misses.set(0);
            if let Some((number, rest)) = buffer[..length].split_first_chunk()
                && let Some(packet) = ToGuest::decode(rest)
            {
                self.take(u32::from_le_bytes(*number), packet, cx);
            }
        }
        if self.is_cut_off() {
            self.sessions.take().values().for_each(|session| session.take(ToGuest::HangUp, &self.root, cx));
        }
    }
}
