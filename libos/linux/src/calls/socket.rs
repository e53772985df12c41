//! Making, naming and connecting sockets, and their options.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK, O_RDWR};
use linux_raw_sys::net::{SHUT_RD, SHUT_RDWR, SHUT_WR};

use crate::file::OpenFile;
use crate::net::{self, Socket, SocketFile};
use crate::user::UserPtr;
use crate::{Errno, Result, descriptors};

/// The size of `struct sockaddr_storage`.
pub(super) const LONGEST_ADDRESS: usize = 128;
/// No option that we have is longer.
const LONGEST_OPTION: usize = 256;
const TYPE_MASK: u32 = 0xf;

pub(super) fn with_socket<T>(descriptor: i32, action: impl FnOnce(&OpenFile, &SocketFile) -> Result<T>) -> Result<T> {
    let open = descriptors::get(descriptor)?;
    action(&open, open.downcast().ok_or(Errno::ENOTSOCK)?)
}

fn size(length: i32) -> Result<usize> {
    usize::try_from(length).map_err(|_| Errno::EINVAL)
}

pub(super) fn read_address(address: UserPtr, length: i32) -> Result<Vec<u8>> {
    if size(length)? > LONGEST_ADDRESS { Err(Errno::EINVAL) } else { address.read_vec(length as usize) }
}

/// Writes what fits, and tells the whole length.
pub(super) fn write_address(name: &[u8], address: UserPtr, length: UserPtr<i32>) -> Result<()> {
    address.write_slice(&name[..name.len().min(size(length.read()?)?)])?;
    length.write(name.len() as i32)
}

fn check_flags(flags: u32) -> Result<()> {
    if flags & !(O_CLOEXEC | O_NONBLOCK) == 0 { Ok(()) } else { Err(Errno::EINVAL) }
}

fn open(socket: Rc<dyn Socket>, flags: u32) -> Rc<OpenFile> {
    OpenFile::new(SocketFile(socket), O_RDWR | flags & O_NONBLOCK)
}

fn socket(family: u32, kind: u32, protocol: u32) -> Result<i32> {
    check_flags(kind & !TYPE_MASK)?;
    descriptors::add(open(net::socket(family, kind & TYPE_MASK, protocol)?, kind), kind & O_CLOEXEC != 0)
}

fn socketpair(family: u32, kind: u32, protocol: u32, pair: UserPtr<[i32; 2]>) -> Result<()> {
    check_flags(kind & !TYPE_MASK)?;
    let first = descriptors::next_free(0)?;
    let numbers = [first, descriptors::next_free(first as usize + 1)?];
    pair.write(numbers)?;
    let files = net::pair(family, kind & TYPE_MASK, protocol)?.map(|socket| open(socket, kind));
    numbers.into_iter().zip(files).try_for_each(|(number, file)| descriptors::put(number, file, kind & O_CLOEXEC != 0))
}

fn bind(descriptor: i32, address: UserPtr, length: i32) -> Result<()> {
    with_socket(descriptor, |open, socket| {
        socket.0.common().permissions.set(open.stat()?.mode & 0o7777);
        socket.0.bind(&read_address(address, length)?)
    })
}

fn connect(descriptor: i32, address: UserPtr, length: i32) -> Result<()> {
    with_socket(descriptor, |open, socket| {
        socket.0.connect(&read_address(address, length)?, socket.patience_to_send(open, 0))
    })
}

fn listen(descriptor: i32, backlog: u32) -> Result<()> {
    with_socket(descriptor, |_, socket| socket.0.listen((net::longest_backlog() as usize).min(backlog as usize)))
}

fn accept(descriptor: i32, address: UserPtr, length: UserPtr<i32>) -> Result<i32> {
    accept4(descriptor, address, length, 0)
}

fn accept4(descriptor: i32, address: UserPtr, length: UserPtr<i32>, flags: u32) -> Result<i32> {
    with_socket(descriptor, |listener, socket| {
        check_flags(flags)?;
        // Without a descriptor for it, the connection stays in the queue.
        let attempt = || descriptors::next_free(0).and_then(|_| socket.0.accept());
        let (accepted, peer) = socket.patience_to_receive(listener, 0).retry(&socket.0.common().queue, attempt)?;
        let file = open(accepted, flags);
        if !address.is_null() {
            write_address(&peer, address, length)?;
        }
        descriptors::add(file, flags & O_CLOEXEC != 0)
    })
}

fn shutdown(descriptor: i32, how: u32) -> Result<()> {
    with_socket(descriptor, |_, socket| match how {
        SHUT_RD | SHUT_WR | SHUT_RDWR => socket.0.shutdown(how != SHUT_WR, how != SHUT_RD),
        _ => Err(Errno::EINVAL),
    })
}

fn getsockname(descriptor: i32, address: UserPtr, length: UserPtr<i32>) -> Result<()> {
    with_socket(descriptor, |_, socket| write_address(&socket.0.name(), address, length))
}

fn getpeername(descriptor: i32, address: UserPtr, length: UserPtr<i32>) -> Result<()> {
    with_socket(descriptor, |_, socket| write_address(&socket.0.peer_name()?, address, length))
}

fn setsockopt(descriptor: i32, level: i32, name: i32, value: UserPtr, length: i32) -> Result<()> {
    with_socket(descriptor, |_, socket| {
        socket.0.set_option((level as u32, name as u32), &value.read_vec(size(length)?.min(LONGEST_OPTION))?)
    })
}

fn getsockopt(descriptor: i32, level: i32, name: i32, value: UserPtr, length: UserPtr<i32>) -> Result<()> {
    with_socket(descriptor, |_, socket| {
        let room = size(length.read()?)?;
        let mut bytes = socket.0.option((level as u32, name as u32))?;
        bytes.truncate(room);
        value.write_slice(&bytes)?;
        length.write(bytes.len() as i32)
    })
}

calls! {
    __NR_socket => socket,
    __NR_socketpair => socketpair,
    __NR_bind => bind,
    __NR_connect => connect,
    __NR_listen => listen,
    __NR_accept => accept,
    __NR_accept4 => accept4,
    __NR_shutdown => shutdown,
    __NR_getsockname => getsockname,
    __NR_getpeername => getpeername,
    __NR_setsockopt => setsockopt,
    __NR_getsockopt => getsockopt,
}
