//! Making, naming and connecting sockets, and their options.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK, O_RDWR};
use linux_raw_sys::net::{SHUT_RD, SHUT_RDWR, SHUT_WR};

use super::Task;
use crate::fs::file::OpenFile;
use crate::memory::user::UserPtr;
use crate::net::{Socket, SocketFile};
use crate::platform::convert::Integer;
use crate::{Errno, Result, net};

/// The size of `struct sockaddr_storage`.
pub(super) const LONGEST_ADDRESS: usize = 128;
/// No option that we have is longer.
const LONGEST_OPTION: usize = 256;
const TYPE_MASK: u32 = 0xf;

pub(super) fn with_socket<T>(
    descriptor: i32,
    task: &mut Task,
    action: impl FnOnce(&OpenFile, &SocketFile, &mut Task) -> Result<T>,
) -> Result<T> {
    let open = task.descriptors().usable(descriptor, task)?;
    action(&open, open.downcast().ok_or(Errno::ENOTSOCK)?, task)
}

fn size(length: i32) -> Result<usize> {
    usize::try_from(length).map_err(|_| Errno::EINVAL)
}

pub(super) fn read_address(address: UserPtr, length: i32, task: &Task) -> Result<Vec<u8>> {
    if size(length)? > LONGEST_ADDRESS {
        Err(Errno::EINVAL)
    } else {
        address.read_vec(length.saturate::<usize>(), task)
    }
}

/// Writes what fits, and tells the whole length.
pub(super) fn write_address(name: &[u8], address: UserPtr, length: UserPtr<i32>, task: &Task) -> Result<()> {
    address.write_slice(&name[..name.len().min(size(length.read(task)?)?)], task)?;
    length.write(name.len().saturate::<i32>(), task)
}

fn check_flags(flags: u32) -> Result<()> {
    if flags & !(O_CLOEXEC | O_NONBLOCK) == 0 { Ok(()) } else { Err(Errno::EINVAL) }
}

fn open(socket: Rc<dyn Socket>, flags: u32, task: &Task) -> Rc<OpenFile> {
    OpenFile::new(SocketFile::new(socket, task), O_RDWR | flags & O_NONBLOCK)
}

impl Task {
    fn socket(&mut self, family: u32, kind: u32, protocol: u32) -> Result<i32> {
        check_flags(kind & !TYPE_MASK)?;
        self.descriptors().add(
            open(net::socket(family, kind & TYPE_MASK, protocol, self)?, kind, self),
            kind & O_CLOEXEC != 0,
            self,
        )
    }

    fn socketpair(&mut self, family: u32, kind: u32, protocol: u32, pair: UserPtr<[i32; 2]>) -> Result<()> {
        check_flags(kind & !TYPE_MASK)?;
        let first = self.descriptors().next_free(0, self)?;
        let numbers = [first, self.descriptors().next_free(first.saturate::<usize>() + 1, self)?];
        pair.write(numbers, self)?;
        let files = net::pair(family, kind & TYPE_MASK, protocol, self)?.map(|socket| open(socket, kind, self));
        numbers
            .into_iter()
            .zip(files)
            .try_for_each(|(number, file)| self.descriptors().put(number, file, kind & O_CLOEXEC != 0, self))
    }

    fn bind(&mut self, descriptor: i32, address: UserPtr, length: i32) -> Result<()> {
        with_socket(descriptor, self, |open, socket, task| {
            socket.0.common().permissions.set(open.stat(task)?.mode & 0o7777);
            socket.0.bind(&read_address(address, length, task)?, task)
        })
    }

    fn connect(&mut self, descriptor: i32, address: UserPtr, length: i32) -> Result<()> {
        with_socket(descriptor, self, |open, socket, task| {
            socket.0.connect(&read_address(address, length, task)?, socket.send_timeout(open, 0, task), task)
        })
    }

    fn listen(&mut self, descriptor: i32, backlog: u32) -> Result<()> {
        with_socket(descriptor, self, |_, socket, task| {
            socket.0.listen((net::longest_backlog(task) as usize).min(backlog as usize), task)
        })
    }

    fn accept(&mut self, descriptor: i32, address: UserPtr, length: UserPtr<i32>) -> Result<i32> {
        self.accept4(descriptor, address, length, 0)
    }

    fn accept4(&mut self, descriptor: i32, address: UserPtr, length: UserPtr<i32>, flags: u32) -> Result<i32> {
        with_socket(descriptor, self, |listener, socket, task| {
            check_flags(flags)?;
            // Without a descriptor for it, the connection stays in the queue.
            let attempt = |task: &mut Task| task.descriptors().next_free(0, task).and_then(|_| socket.0.accept(task));
            let (accepted, peer) =
                socket.receive_timeout(listener, 0, task).retry(&socket.0.common().queue, task, attempt)?;
            let file = open(accepted, flags, task);
            if !address.is_null() {
                write_address(&peer, address, length, task)?;
            }
            task.descriptors().add(file, flags & O_CLOEXEC != 0, task)
        })
    }

    fn shutdown(&mut self, descriptor: i32, how: u32) -> Result<()> {
        with_socket(descriptor, self, |_, socket, task| match how {
            SHUT_RD | SHUT_WR | SHUT_RDWR => socket.0.shutdown(how != SHUT_WR, how != SHUT_RD, task),
            _ => Err(Errno::EINVAL),
        })
    }

    fn getsockname(&mut self, descriptor: i32, address: UserPtr, length: UserPtr<i32>) -> Result<()> {
        with_socket(descriptor, self, |_, socket, task| write_address(&socket.0.name(task), address, length, task))
    }

    fn getpeername(&mut self, descriptor: i32, address: UserPtr, length: UserPtr<i32>) -> Result<()> {
        with_socket(descriptor, self, |_, socket, task| {
            write_address(&socket.0.peer_name(task)?, address, length, task)
        })
    }

    fn setsockopt(&mut self, descriptor: i32, level: i32, name: i32, value: UserPtr, length: i32) -> Result<()> {
        with_socket(descriptor, self, |_, socket, task| {
            socket.0.set_option(
                (level.cast_unsigned(), name.cast_unsigned()),
                &value.read_vec(size(length)?.min(LONGEST_OPTION), task)?,
                task,
            )
        })
    }

    fn getsockopt(
        &mut self,
        descriptor: i32,
        level: i32,
        name: i32,
        value: UserPtr,
        length: UserPtr<i32>,
    ) -> Result<()> {
        with_socket(descriptor, self, |_, socket, task| {
            let room = size(length.read(task)?)?;
            let mut bytes = socket.0.option((level.cast_unsigned(), name.cast_unsigned()), task)?;
            bytes.truncate(room);
            value.write_slice(&bytes, task)?;
            length.write(bytes.len().saturate::<i32>(), task)
        })
    }
}

calls! {
    __NR_socket => Task::socket,
    __NR_socketpair => Task::socketpair,
    __NR_bind => Task::bind,
    __NR_connect => Task::connect,
    __NR_listen => Task::listen,
    __NR_accept => Task::accept,
    __NR_accept4 => Task::accept4,
    __NR_shutdown => Task::shutdown,
    __NR_getsockname => Task::getsockname,
    __NR_getpeername => Task::getpeername,
    __NR_setsockopt => Task::setsockopt,
    __NR_getsockopt => Task::getsockopt,
}
