//! Both ends of the shared-memory ring between a tender and the storage server.
//!
//! Neither end trusts the memory, allocates, or makes a system call. `docs/formats.md` has the protocol.

#![no_std]

pub mod cache;
mod client;
pub mod layout;
pub mod pace;
mod pages;
pub mod server;
mod waiting;

pub use client::{Client, Doorbell};
pub use layout::RING_SIZE;
