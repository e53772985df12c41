//! The flows that the host's kernel tracks.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};

use nabla_netlink::Netlink;
use netlink_bindings::conntrack::{Nfgenmsg, Request};

use crate::{Port, Protocol};

const IPV4: u8 = 2;
const UDP: u8 = 17;
/// `IPCTNL_MSG_CT_DELETE` of `NFNL_SUBSYS_CTNETLINK`.
const DELETE_FLOW: u16 = 1 << 8 | 2;

/// The kernel translates a flow as it did the first packet, so a client that went on sending while the port was closed
/// or another guest's would never reach this one.
pub fn forget_datagrams(ports: &[Port], is_local: impl Fn(Ipv4Addr) -> bool) -> io::Result<()> {
    let ports: Vec<_> = ports.iter().filter(|it| it.protocol == Protocol::Udp).map(|it| it.host).collect();
    if ports.is_empty() {
        return Ok(());
    }
    let (netlink, header) = (Netlink::netfilter()?, Nfgenmsg { nfgen_family: IPV4, ..Nfgenmsg::new() });
    let flows = netlink.ask(&Request::new().op_get_dump(&header), |(_, flow)| {
        let ends = flow.get_tuple_orig().ok()?;
        let (ip, transport) = (ends.get_tuple_ip().ok()?, ends.get_tuple_proto().ok()?);
        let from = SocketAddrV4::new(ip.get_ip_v4_src().ok()?, transport.get_proto_src_port().ok()?);
        let to = SocketAddrV4::new(ip.get_ip_v4_dst().ok()?, transport.get_proto_dst_port().ok()?);
        (transport.get_proto_num().ok()? == UDP && ports.contains(&to.port()) && is_local(*to.ip()))
            .then_some((from, to))
    })?;
    for (from, to) in flows {
        let mut request = Request::new().op_get_do(&header);
        let ip = request.encode().nested_tuple_orig().nested_tuple_ip();
        let transport = ip.push_ip_v4_src(*from.ip()).push_ip_v4_dst(*to.ip()).end_nested().nested_tuple_proto();
        let transport = transport.push_proto_num(UDP).push_proto_src_port(from.port()).push_proto_dst_port(to.port());
        transport.end_nested().end_nested();
        // It may have expired since.
        _ = netlink.change_as(DELETE_FLOW, &request);
    }
    Ok(())
}
