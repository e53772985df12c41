//! Traffic control: what happens to the frames that arrive on an interface.

use std::io;

use netlink_bindings::tc::{OpNewtfilterDo, Request, TcU32Sel, Tcmsg};

use crate::routing::Routing;

const ROOT: u32 = 0xffff_ffff;
const INGRESS: u32 = 0xffff_fff1;
const INGRESS_HANDLE: u32 = 0xffff_0000;
/// Where filters go, under `ingress` and `clsact` alike.
const INGRESS_FILTERS: u32 = 0xffff_fff2;

fn header(interface: u32, parent: u32) -> Tcmsg {
    Tcmsg { ifindex: interface.cast_signed(), parent, ..Tcmsg::new() }
}

/// Filters run in the order of their `place`, from 1 up.
fn filter_header(interface: u32, place: u16, protocol: u16) -> Tcmsg {
    Tcmsg { info: u32::from(place) << 16 | u32::from(protocol.to_be()), ..header(interface, INGRESS_FILTERS) }
}

impl Routing {
    /// A tap has a queue of its own, so one in front of it only costs a lock.
    pub fn remove_queue(&self, interface: u32) -> io::Result<()> {
        let mut request = Request::new().set_change().op_newqdisc_do(&header(interface, ROOT));
        request.encode().push_kind(c"noqueue");
        self.0.change(&request)
    }

    /// Removes whatever has that place, and returns a request for a new filter there.
    fn make_room(&self, interface: u32, place: u16) -> io::Result<OpNewtfilterDo<'static>> {
        const ALL_PROTOCOLS: u16 = 3;
        let new = || Request::new().set_create().set_excl();
        let mut ingress = new().op_newqdisc_do(&Tcmsg { handle: INGRESS_HANDLE, ..header(interface, INGRESS) });
        ingress.encode().push_kind(c"ingress");
        match self.0.change(&ingress) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => _ = self.delete_filter(interface, place),
            result => result?,
        }
        Ok(new().op_newtfilter_do(&filter_header(interface, place, ALL_PROTOCOLS)))
    }

    fn delete_filter(&self, interface: u32, place: u16) -> io::Result<()> {
        self.0.change(&Request::new().op_deltfilter_do(&filter_header(interface, place, 0)))
    }

    /// With the last filter, the hook for filters goes too.
    pub fn remove_filter(&self, interface: u32, place: u16) -> io::Result<()> {
        let outcome = self.delete_filter(interface, place);
        if self.0.ask(&Request::new().op_gettfilter_dump(&header(interface, INGRESS_FILTERS)), |_| Some(()))?.is_empty()
        {
            let mut request = Request::new().op_delqdisc_do(&header(interface, INGRESS));
            request.encode().push_kind(c"ingress");
            _ = self.0.change(&request);
        }
        outcome
    }

    /// Every frame that arrives on `from` leaves by `to`.
    pub fn redirect(&self, from: u32, place: u16, to: u32) -> io::Result<()> {
        const TERMINAL: u8 = 1;
        const STOLEN: u32 = 4;
        const REDIRECT_TO_EGRESS: u32 = 1;
        // Its one key compares no bits.
        let everything = TcU32Sel { flags: TERMINAL, nkeys: 1, ..TcU32Sel::new() };
        // A `struct tc_mirred`, for which the bindings have no type.
        let mirred = [0, 0, STOLEN, 0, 0, REDIRECT_TO_EGRESS, to].map(u32::to_ne_bytes);
        let mut request = self.make_room(from, place)?;
        let actions = request.encode().nested_options_u32().push_sel(everything).array_act();
        // The bindings number the actions from 0, and the kernel skips that number.
        actions.entry_nested().end_nested().entry_nested().nested_options_mirred().push_parms(mirred.as_flattened());
        self.0.change(&request)
    }

    /// Runs a classic BPF program, whose result is the verdict.
    pub fn filter(&self, interface: u32, place: u16, program: &[[u8; 8]]) -> io::Result<()> {
        const DIRECT_ACTION: u32 = 1;
        let length = u16::try_from(program.len()).map_err(io::Error::other)?;
        let mut request = self.make_room(interface, place)?;
        let options = request.encode().nested_options_bpf();
        options.push_ops_len(length).push_ops(program.as_flattened()).push_flags(DIRECT_ACTION);
        self.0.change(&request)
    }
}
