//! Two stacks on a simulated wire, with simulated time. tests/test_libos_network.py runs the stack against Linux's.

mod delay;
mod handshakes;
mod hostile;
mod multicast;
mod options;
mod states;
mod tcp;
mod udp;
mod wire;
