//! The host's stdin, stdout and stderr. To the program they are pipes, as under a container runtime.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use core::cell::Cell;

use linux_raw_sys::general::{O_RDONLY, O_WRONLY, POLLHUP, POLLIN, POLLRDNORM, SIGPIPE};

use super::Context;
use crate::fs::file::{File, OpenFile};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::output::Output;
use crate::fs::pipe::new_inode;
use crate::fs::transfer::{answer_unread, in_steps};
use crate::memory::user::{Sink, Source};
use crate::platform::Handles;
use crate::sched::Lock;
use crate::sched::driver::{self, Driver, Interest};
use crate::sched::wait::{Events, WaitQueue};
use crate::{Errno, Result, sched};

/// The most that goes to or from the host at once.
pub const PIECE: usize = 64 << 10;

/// Opens descriptors 0 to 2.
pub fn start(cx: &mut Context) -> Result<()> {
    let (input, outputs) = (Rc::new(Input::default()), &cx.fs().outputs);
    driver::register(input.clone(), cx);
    let streams = [
        (Stream::Input(input), O_RDONLY),
        (Stream::Output(outputs.standard.clone()), O_WRONLY),
        (Stream::Output(outputs.errors.clone()), O_WRONLY),
    ];
    for (number, (stream, flags)) in (0..).zip(streams) {
        let stream = Rc::new(stream);
        // Anyone may open it again, as a server that has given up root does with `/dev/stderr`.
        let entry = new_inode(0o666, cx)?;
        entry.inode.set_endpoint(&stream, cx);
        cx.descriptors().put(
            number,
            OpenFile::new(StreamEnd::new(Handle::new(entry, flags, cx), stream), flags),
            false,
            cx,
        )?;
    }
    Ok(())
}

pub enum Stream {
    Input(Rc<Input>),
    Output(Rc<Output>),
}

#[derive(Default)]
pub struct Input {
    queue: WaitQueue,
    /// Input is taken from the host only once the program has asked about it, and stays there otherwise.
    is_wanted: Cell<bool>,
    input: Lock<VecDeque<u8>>,
    has_ended: Cell<bool>,
}

impl Input {
    /// Takes up to `length` bytes from the host, unless some are here already.
    fn fetch(&self, length: usize, cx: &Context) {
        let mut input = self.input.write(cx);
        if !input.is_empty() || self.has_ended.get() {
            return;
        }
        let mut bytes = alloc::vec![0; length.min(PIECE)];
        match cx.platform().read_stream(cx.machine().input, &mut bytes) {
            Ok(count @ 1..) => input.extend(&bytes[..count]),
            Err(Errno::EAGAIN) => {}
            _ => self.has_ended.set(true),
        }
        self.is_wanted.set(true);
    }

    fn events(&self, cx: &Context) -> Events {
        let has_input = if self.input.read(cx).is_empty() { 0 } else { POLLIN | POLLRDNORM };
        has_input | if self.has_ended.get() { POLLHUP } else { 0 }
    }
}

impl Driver for Input {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let cx = Context::of(cx);
        let waits = self.is_wanted.get() && self.events(cx) == 0;
        Interest { handles: Handles::from(waits) << cx.machine().input, deadline: None }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        let cx = Context::of(cx);
        self.fetch(PIECE, cx);
        self.queue.wake(self.events(cx), cx);
    }
}

pub struct StreamEnd {
    handle: Handle,
    stream: Rc<Stream>,
}

impl StreamEnd {
    pub fn new(handle: Handle, stream: Rc<Stream>) -> Self {
        Self { handle, stream }
    }

    /// Returns once a read, or a write of up to a page, wouldn't wait.
    pub fn wait_until_ready(&self, nonblocking: bool, cx: &mut Context) -> Result<()> {
        self.queue().retry_unless(
            nonblocking,
            cx,
            |cx| if self.readiness(cx) == 0 { Err(Errno::EAGAIN) } else { Ok(()) },
        )
    }

    /// For what `splice` has read, and couldn't write.
    pub fn put_back(&self, bytes: &[u8], cx: &Context) {
        if let Stream::Input(input) = &*self.stream {
            bytes.iter().rev().for_each(|&byte| input.input.write(cx).push_front(byte));
        }
    }

    fn queue(&self) -> &WaitQueue {
        match &*self.stream {
            Stream::Input(input) => &input.queue,
            Stream::Output(output) => &output.queue,
        }
    }
}

impl File for StreamEnd {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        let (Stream::Input(stream), 1..) = (&*self.stream, to.remaining()) else { return Ok(0) };
        stream.queue.retry_unless(open.is_nonblocking(), cx, |cx| {
            stream.fetch(to.remaining(), cx);
            if stream.events(cx) == 0 {
                return Err(Errno::EAGAIN);
            }
            let mut input = stream.input.write(cx);
            to.write(input.make_contiguous()).inspect(|&count| drop(input.drain(..count)))
        })
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut Context) -> Result<usize> {
        let Stream::Output(output) = &*self.stream else { return Err(Errno::EBADF) };
        // A vector is gathered first, so that a line reaches the host in one piece.
        let (mut buffer, mut gathered) = (alloc::vec![0; from.remaining().min(PIECE)], 0..0);
        in_steps(from.remaining(), |_| {
            if gathered.is_empty() {
                gathered = 0..from.clone().read(&mut buffer)?;
            }
            let taken =
                output.queue.retry_unless(open.is_nonblocking(), cx, |cx| output.offer(&buffer[gathered.clone()], cx));
            if taken == Err(Errno::EPIPE) {
                cx.raise(SIGPIPE);
            }
            taken.inspect(|&count| {
                gathered.start += count;
                from.skip(count);
            })
        })
    }

    fn readiness(&self, cx: &Context) -> Events {
        match &*self.stream {
            Stream::Output(output) => output.readiness(cx),
            Stream::Input(input) => {
                if !input.is_wanted.get() {
                    input.fetch(PIECE, cx);
                }
                input.events(cx)
            }
        }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(self.queue())
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64, cx: &mut Context) -> Result<usize> {
        answer_unread(request, argument, cx, |cx| {
            let Stream::Input(input) = &*self.stream else { return Ok(0) };
            self.readiness(cx);
            Ok(input.input.read(cx).len())
        })
    }
}
