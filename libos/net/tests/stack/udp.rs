use libos_net::{Error, Family, Protocol};

use crate::wire::{CLIENT, SERVER, Wire, server};

#[test]
fn datagrams_of_any_length_arrive_whole() {
    for family in [Family::V4, Family::V6] {
        let mut wire = Wire::plain();
        let [client, listener] = wire.stacks.each_mut().map(|stack| stack.open(family, Protocol::Udp));
        wire.stacks[SERVER].bind(listener, server(family)).unwrap();
        for length in [0, 1, 1452, 1453, 1472, 1473, 9000, 65507] {
            let bytes: Vec<u8> = (0..=250).cycle().take(length).collect();
            wire.stacks[CLIENT].send_datagram(client, Some(server(family)), Default::default(), &bytes).unwrap();
            assert!(wire.outboxes[CLIENT].0.borrow().iter().all(|frame| frame.len() <= 1514));
            wire.settle();
            assert!(wire.stacks[SERVER].take_datagram(listener, false).unwrap().unwrap().bytes == bytes);
        }
    }
}

#[test]
fn a_closed_port_is_reported_to_a_connected_socket() {
    for family in [Family::V4, Family::V6] {
        let mut wire = Wire::plain();
        let client = wire.stacks[CLIENT].open(family, Protocol::Udp);
        wire.stacks[CLIENT].connect(client, server(family)).unwrap();
        wire.stacks[CLIENT].send_datagram(client, None, Default::default(), b"anyone?").unwrap();
        wire.settle();
        assert_eq!(wire.stacks[CLIENT].take_datagram(client, false).unwrap_err(), Error::Refused);
    }
}
