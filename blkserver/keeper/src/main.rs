//! Does at the boards of one guest's volumes what the guest asks for, and ends with it.
//!
//! It has no state but its open files' locks, and each request can be repeated. So if it is killed, its supervisor
//! starts another, which goes on with the requests that are pending.

mod desk;

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use blk_client::board::Board;
use blk_client::ring::{Ends, Mapping};
use blk_client::{SERVICE_CAPACITY, handover};
use blk_ring::RING_SIZE;
use blk_ring::server::{Bounds, Server};
use nabla_host::channel::Channel;
use nabla_host::helpers::{KEEPER, KEEPER_SUPERVISOR};
use nabla_host::process::{self, Role};
use nabla_host::text::say;
use nabla_host::{privileges, signals};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use crate::desk::Desk;

/// Nobody rings for a turn that ends with its guest.
const ASK_EVERY: Duration = Duration::from_millis(2);
const GUEST_GONE: u64 = 1;

fn main() {
    let Err(cause) = serve();
    say(format_args!("the keeper of the guest's volumes has failed: {cause}"));
    process::exit(1)
}

fn serve() -> Result<Infallible, Box<dyn Error>> {
    signals::reset_all();
    signals::ignore_requests_to_stop();
    // A working directory would keep its file system from being unmounted.
    std::env::set_current_dir("/")?;
    // SAFETY: nothing has been opened yet.
    let launcher = unsafe { process::inherit_channel() };
    let (ends, boards) = (handover::take_ring(&launcher)?, receive_boards(&launcher)?);
    let memory = Mapping::new(&ends.ring, RING_SIZE)?;
    privileges::give_up()?;
    match KEEPER_SUPERVISOR.run(&mut ())? {
        Role::Worker => {}
        Role::Supervisor { fatal_signal: None } => process::exit(0),
        Role::Supervisor { fatal_signal: Some(signal) } => return Err(format!("it has died of signal {signal}").into()),
    }

    let watched = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&watched, &ends.wake, EventData::new_u64(GUEST_GONE), EventFlags::empty())?;
    epoll::add(&watched, &ends.kick, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
    for board in boards.iter().flatten() {
        epoll::add(&watched, &board.bell, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
    }
    KEEPER.confine()?;
    let bounds = Bounds { capacity: SERVICE_CAPACITY, sector_size: 1, read_only: false };
    // SAFETY: it is a whole ring, and this function never returns while the result is in use.
    let mut desk = Desk::new(unsafe { Server::resume(memory.start(), bounds) }, boards);
    loop {
        if desk.answer() {
            wake(&ends);
        }
        desk.server.control().server.announce_sleep();
        let timeout =
            if desk.server.has_request() { Some(Duration::ZERO) } else { desk.is_asking().then_some(ASK_EVERY) };
        let mut room = [MaybeUninit::uninit(); 32];
        match epoll::wait(&watched, &mut room, timeout.and_then(|it| it.try_into().ok()).as_ref()) {
            Ok((events, _)) if events.iter().any(|it| { it.data }.u64() == GUEST_GONE) => process::exit(0),
            Ok(_) | Err(Errno::INTR) => desk.server.control().server.announce_waking(),
            Err(cause) => return Err(cause.into()),
        }
    }
}

/// One for each of the guest's block devices that takes turns.
fn receive_boards(launcher: &Channel) -> io::Result<Vec<Option<Board>>> {
    let mut boards = Vec::new();
    while let Some((seat, descriptors)) = launcher.receive::<Option<_>>()? {
        boards
            .push(seat.zip(descriptors.try_into().ok()).map(|(seat, descriptors)| Board::from_fds(seat, descriptors)));
    }
    Ok(boards)
}

/// Whatever the guest's flag says, so that one of its processes can sleep on behalf of all.
fn wake(ends: &Ends) {
    // If the socket is full, it is ringing already.
    _ = send(&ends.wake, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}
