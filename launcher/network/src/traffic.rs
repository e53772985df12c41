//! Traffic control: what happens to the frames that arrive on an interface.

use std::io;

use nabla_netlink::{CREATE, EXCLUSIVE, REPLACE, attribute, nest, text};

use crate::routing::Routing;

const KIND: u16 = 1;
const OPTIONS: u16 = 2;
const ROOT: u32 = 0xffff_ffff;
const INGRESS: u32 = 0xffff_fff1;
const INGRESS_HANDLE: u32 = 0xffff_0000;
/// Where filters go, under `ingress` and `clsact` alike.
const INGRESS_FILTERS: u32 = 0xffff_fff2;

/// `struct tcmsg`.
fn header(interface: u32, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    [0, interface, handle, parent, info].map(u32::to_ne_bytes).concat()
}

/// Filters run in the order of their `place`, from 1 up.
fn filter_header(interface: u32, place: u16) -> Vec<u8> {
    const ALL_PROTOCOLS: u16 = 3;
    header(interface, 0, INGRESS_FILTERS, u32::from(place) << 16 | u32::from(ALL_PROTOCOLS.to_be()))
}

impl Routing {
    /// A tap has a queue of its own, so one in front of it only costs a lock.
    pub fn remove_queue(&self, interface: u32) -> io::Result<()> {
        self.0.change(libc::RTM_NEWQDISC, CREATE | REPLACE, &[header(interface, 0, ROOT, 0), text(KIND, "noqueue")])
    }

    /// Replaces whatever has that place.
    fn add_filter(&self, interface: u32, place: u16, kind: &str, options: &[Vec<u8>]) -> io::Result<()> {
        let ingress = [header(interface, INGRESS_HANDLE, INGRESS, 0), text(KIND, "ingress")];
        match self.0.change(libc::RTM_NEWQDISC, CREATE | EXCLUSIVE, &ingress) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => _ = self.delete_filter(interface, place),
            result => result?,
        }
        let filter = [filter_header(interface, place), text(KIND, kind), nest(OPTIONS, options)];
        self.0.change(libc::RTM_NEWTFILTER, CREATE | EXCLUSIVE, &filter)
    }

    fn delete_filter(&self, interface: u32, place: u16) -> io::Result<()> {
        self.0.change(libc::RTM_DELTFILTER, 0, &[header(interface, 0, INGRESS_FILTERS, u32::from(place) << 16)])
    }

    /// With the last filter, the hook for filters goes too.
    pub fn remove_filter(&self, interface: u32, place: u16) -> io::Result<()> {
        let outcome = self.delete_filter(interface, place);
        if self.0.dump(libc::RTM_GETTFILTER, &header(interface, 0, INGRESS_FILTERS, 0))?.is_empty() {
            _ = self.0.change(libc::RTM_DELQDISC, 0, &[header(interface, 0, INGRESS, 0), text(KIND, "ingress")]);
        }
        outcome
    }

    /// Every frame that arrives on `from` leaves by `to`.
    pub fn redirect(&self, from: u32, place: u16, to: u32) -> io::Result<()> {
        const SELECTOR: u16 = 5;
        const ACTIONS: u16 = 7;
        const PARAMETERS: u16 = 2;
        const STOLEN: u32 = 4;
        const REDIRECT_TO_EGRESS: u32 = 1;
        // `struct tc_u32_sel`: terminal, with one key that compares no bits.
        let mut everything = [0; 32];
        (everything[0], everything[2]) = (1, 1);
        let mirred = [0, 0, STOLEN, 0, 0, REDIRECT_TO_EGRESS, to].map(u32::to_ne_bytes).concat();
        let action = nest(1, &[text(KIND, "mirred"), nest(OPTIONS, &[attribute(PARAMETERS, mirred)])]);
        self.add_filter(from, place, "u32", &[attribute(SELECTOR, everything), nest(ACTIONS, &[action])])
    }

    /// Runs a classic BPF program, whose result is the verdict.
    pub fn judge(&self, interface: u32, place: u16, program: &[[u8; 8]]) -> io::Result<()> {
        const LENGTH: u16 = 4;
        const PROGRAM: u16 = 5;
        const FLAGS: u16 = 8;
        const DIRECT_ACTION: u32 = 1;
        let length = u16::try_from(program.len()).map_err(io::Error::other)?;
        let options = [
            attribute(LENGTH, length.to_ne_bytes()),
            attribute(PROGRAM, program.as_flattened()),
            attribute(FLAGS, DIRECT_ACTION.to_ne_bytes()),
        ];
        self.add_filter(interface, place, "bpf", &options)
    }
}
