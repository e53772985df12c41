//! A persistent key-value store that speaks Redis's protocol. docs/unikernels.md has its commands.
//!
//! [`server`] moves bytes; a [`session`] turns them into [`commands`] on the [`store`], which commits to its [`log`].
//! All but the first run on the host too, in the unit tests.

#![cfg_attr(not(test), no_std)]

extern crate alloc;

mod commands;
mod log;
mod resp;
mod server;
mod session;
mod store;

use alloc::format;
use alloc::string::String;

use solo5::{Block, Net, Start, println};
use solo5_tcp::{Config, Server};

use store::Store;

/// For the batch being committed, and for compaction.
const RESERVED_MEMORY: usize = 8 << 20;
const MIN_HEAP: usize = 20 << 20;

solo5::entry!(main);

fn main(start: Start) -> Result<(), String> {
    let mut config = Config::new(6379);
    for option in start.command_line.split_whitespace() {
        config.apply(option).map_err(|expected| format!("kv: bad option {option:?}: {expected}"))?;
    }
    if start.heap_size < MIN_HEAP {
        return Err("kv: too little memory; give it 32 MiB or more".into());
    }
    // Half for the data, a quarter for requests and replies, an eighth for sockets; the rest allows for fragmentation.
    let memory = start.heap_size - RESERVED_MEMORY;
    config.max_connections = config.max_connections.min(memory / 8 / (2 * config.buffer_size));

    let disk = Block::acquire("storage").map_err(|error| format!("kv: storage: {error}"))?;
    let net = Net::acquire("service").map_err(|error| format!("kv: service: {error}"))?;
    let store = Store::open(disk, memory / 2).map_err(|error| format!("kv: the disk {error}"))?;
    let network = Server::new(net, config);
    println!("kv: ready on {}, keys: {}", config.address(), store.len());

    let Err(error) = server::serve(network, store, memory / 4);
    Err(format!("kv: the network device has failed: {error}"))
}

impl log::Disk for Block {
    fn capacity(&self) -> u64 {
        Block::capacity(self)
    }

    fn sector_size(&self) -> usize {
        Block::sector_size(self)
    }

    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> solo5::Result<()> {
        self.read_blocking(offset, buffer)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> solo5::Result<()> {
        self.write_blocking(offset, bytes)
    }

    fn flush(&mut self) -> solo5::Result<()> {
        self.flush_blocking()
    }

    fn new_epoch(&mut self) -> u64 {
        solo5::random()
    }
}

#[cfg(test)]
mod crash_test;
