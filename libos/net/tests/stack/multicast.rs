use std::net::{IpAddr, SocketAddr};

use libos_net::{Family, Options, PerFamily, Protocol, SocketId, Stack};

use crate::wire::{CLIENT, SERVER, Wire, host};

const GROUPS: [(Family, &str, &str); 2] = [(Family::V4, "0.0.0.0:80", "239.1.2.3"), (Family::V6, "[::]:80", "ff15::7")];

fn member(stack: &mut Stack, family: Family, any: &str, group: IpAddr) -> SocketId {
    let socket = stack.open(family, Protocol::Udp);
    stack.bind(socket, any.parse().unwrap()).unwrap();
    stack.join(socket, None, group).unwrap();
    socket
}

#[test]
fn a_group_s_datagram_reaches_members_here_and_there_as_the_options_say() {
    for (family, any, group) in GROUPS {
        let (mut wire, group) = (Wire::plain(), group.parse().unwrap());
        let members = wire.stacks.each_mut().map(|stack| member(stack, family, any, group));
        let heard = |wire: &mut Wire, options: Options| {
            let (stack, to) = (&mut wire.stacks[CLIENT], Some(SocketAddr::new(group, 80)));
            stack.set_options(members[CLIENT], options);
            stack.send_datagram(members[CLIENT], to, Default::default(), &[7; 3000]).unwrap();
            wire.settle();
            [CLIENT, SERVER].map(|side| Some(wire.stacks[side].take_datagram(members[side], false).ok()??.local))
        };
        let [here, there] = [CLIENT, SERVER].map(|side| Some(host(side, family)));
        assert_eq!(heard(&mut wire, Options::default()), [here, there]);
        assert_eq!(
            heard(&mut wire, Options { multicast_loop: PerFamily::default(), ..Options::default() }),
            [None, there]
        );
        assert_eq!(
            heard(&mut wire, Options { multicast_hop_limit: Default::default(), ..Options::default() }),
            [here, None]
        );
        wire.stacks[SERVER].leave(members[SERVER], None, group).unwrap();
        assert_eq!(heard(&mut wire, Options::default()), [here, None]);
    }
}

#[test]
fn a_group_is_reported_on_joining_when_asked_for_and_on_leaving() {
    // Where the message starts, and its types for a query, a report and a farewell.
    for ((family, any, group), (start, kinds)) in
        GROUPS.into_iter().zip([(48, [0x11, 0x16, 0x17]), (72, [130, 131, 132])])
    {
        let mut wire = Wire::new(true, 1 << 20, 0);
        wire.settle();
        let sockets = wire.stacks.each_mut().map(|stack| member(stack, family, any, group.parse().unwrap()));
        let sent = |wire: &Wire| Vec::from_iter(wire.outboxes[SERVER].0.take().iter().map(|frame| frame[start]));
        assert_eq!(sent(&wire), [kinds[1]]);

        // The other's report becomes a query, with a checksum to match.
        let mut query = wire.outboxes[CLIENT].0.take().pop_front().unwrap();
        query[start] = kinds[0];
        query[start + 2] += kinds[1] - kinds[0];
        wire.stacks[SERVER].receive(&query);
        assert_eq!(sent(&wire), [kinds[1]]);
        wire.stacks[SERVER].close(sockets[SERVER]);
        wire.stacks[SERVER].receive(&query);
        assert_eq!(sent(&wire), [kinds[2]]);
    }
}
