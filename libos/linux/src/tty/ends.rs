//! A terminal's two ends as open files.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{ICANON, IN_ACCESS, IN_MODIFY, POLLERR, POLLHUP, SIGPIPE, SIGTTIN, SIGTTOU, TOSTOP};

use super::{Context, Terminal};
use crate::fs::file::{File, OpenFile};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::transfer::in_steps;
use crate::memory::user::{Sink, Source};
use crate::sched::time::{self, SECOND};
use crate::sched::wait::{Events, READABLE, WRITABLE, WaitQueue};
use crate::{Errno, Result, fs};

const STEP: usize = 4096;

/// Hands the bytes to `take`, a step at a time, and waits whenever that takes none.
fn feed(
    terminal: &Terminal,
    handle: &Handle,
    open: &OpenFile,
    from: &mut Source,
    cx: &mut Context,
    take: impl Fn(&[u8], &Context) -> Result<usize>,
) -> Result<usize> {
    let mut buffer = alloc::vec![0; from.remaining().min(STEP)];
    in_steps(from.remaining(), |_| {
        let length = from.clone().read(&mut buffer)?;
        let attempt = |cx: &mut Context| {
            take(&buffer[..length], cx).and_then(|count| if count == 0 { Err(Errno::EAGAIN) } else { Ok(count) })
        };
        terminal.queue.retry_unless(open.is_nonblocking(), cx, attempt).inspect(|&count| from.skip(count))
    })
    .inspect(|&count| note_use(handle, count, IN_MODIFY, cx))
}

fn note_use(handle: &Handle, count: usize, event: u32, cx: &mut Context) {
    if count > 0 {
        handle.inode().note_terminal_use(event == IN_MODIFY, cx);
        handle.entry.notify(event, cx);
    }
}

fn events(is_readable: bool, is_writable: bool) -> Events {
    (if is_readable { READABLE } else { 0 }) | if is_writable { WRITABLE } else { 0 }
}

pub struct Master {
    pub handle: Handle,
    pub terminal: Rc<Terminal>,
}

impl Drop for Master {
    fn drop(&mut self) {
        self.handle.kernel_ref().enter(&self.terminal, Terminal::hang_up);
    }
}

impl File for Master {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        let terminal = &self.terminal;
        terminal.queue.retry_unless(open.is_nonblocking(), cx, |cx| {
            let bytes: Vec<u8> = terminal.line.read(cx).output.iter().take(to.remaining()).copied().collect();
            if bytes.is_empty() && to.remaining() != 0 {
                return Err(if terminal.slaves.get() == Some(0) { Errno::EIO } else { Errno::EAGAIN });
            }
            if !terminal.line.read(cx).takes_output() {
                terminal.slave_signals.wake(WRITABLE, cx);
            }

            terminal.line.write(cx).output.drain(..bytes.len());
            terminal.changed(cx);
            to.write(&bytes).inspect(|&count| note_use(&self.handle, count, IN_ACCESS, cx))
        })
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        feed(&self.terminal, &self.handle, open, from, cx, |keys, cx| Ok(self.terminal.receive(keys, cx)))
    }

    fn readiness(&self, cx: &fs::Context) -> Events {
        let line = self.terminal.line.read(cx);
        events(!line.output.is_empty(), line.takes_input())
            | if self.terminal.slaves.get() == Some(0) { POLLHUP } else { 0 }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.terminal.queue)
    }

    fn signal_queue(&self) -> Option<&WaitQueue> {
        Some(&self.terminal.master_signals)
    }

    fn usual_owner(&self, cx: &fs::Context) -> Option<i32> {
        let cx = Context::of(cx);
        Some(self.terminal.usual_owner(cx))
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        self.terminal.master_ioctl(request, argument, cx)
    }
}

pub struct Slave {
    handle: Handle,
    pub terminal: Rc<Terminal>,
}

impl Slave {
    pub fn new(handle: Handle, terminal: Rc<Terminal>) -> Self {
        terminal.slaves.set(Some(terminal.slaves.get().unwrap_or(0) + 1));
        Self { handle, terminal }
    }

    /// Moves a line, or in raw mode whatever there is.
    fn take(&self, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        let terminal = &self.terminal;
        if terminal.has_hung_up.get() {
            return Ok(0);
        }
        terminal.check_foreground(SIGTTIN, cx)?;
        let bytes = terminal.line.read(cx).peek().ok_or(Errno::EAGAIN)?;
        if !terminal.line.read(cx).takes_input() {
            terminal.master_signals.wake(WRITABLE, cx);
        }
        terminal.line.write(cx).consume(bytes.len().min(to.remaining()));
        terminal.changed(cx);
        to.write(&bytes).inspect(|&count| note_use(&self.handle, count, IN_ACCESS, cx))
    }
}

impl Drop for Slave {
    fn drop(&mut self) {
        self.terminal.slaves.set(self.terminal.slaves.get().map(|count| count - 1));
        self.handle.kernel_ref().enter(&self.terminal.queue, |queue, cx: &Context| queue.wake(0, cx));
    }
}

impl File for Slave {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        let (queue, line) = (&self.terminal.queue, &self.terminal.line);
        let (least, tenths) = if line.read(cx).has(ICANON) { (1, 0) } else { line.read(cx).least_and_tenths() };
        let deadline = |cx: &Context| {
            if tenths == 0 && least != 0 { None } else { time::after(u64::from(tenths) * SECOND / 10, cx) }
        };
        match to.remaining() {
            0 => Ok(0),
            _ if least == 0 && (tenths == 0 || !open.is_nonblocking()) => {
                match queue.retry(deadline(cx), cx, |cx| self.take(to, cx)) {
                    Err(Errno::EAGAIN) => Ok(0),
                    result => result,
                }
            }
            _ if open.is_nonblocking() => self.take(to, cx),
            // The time runs between two bytes, and so only from the first.
            room => in_steps(least.min(room), |done| {
                queue.retry(deadline(cx).filter(|_| done != 0), cx, |cx| self.take(to, cx))
            }),
        }
    }

    fn write(&self, open: &OpenFile, from: &mut Source, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        let terminal = &self.terminal;
        if terminal.line.read(cx).has(TOSTOP) {
            terminal.check_foreground(SIGTTOU, cx)?;
        }
        feed(terminal, &self.handle, open, from, cx, |bytes, cx| {
            if terminal.has_hung_up.get() {
                return Err(Errno::EIO);
            } else if terminal.has_lost_reader.get() {
                cx.raise(SIGPIPE);
                return Err(Errno::EPIPE);
            } else if !terminal.takes_output(cx) {
                return Ok(0);
            }
            bytes.iter().for_each(|&byte| terminal.line.write(cx).show(byte));
            terminal.master_signals.wake(READABLE, cx);
            terminal.changed(cx);
            Ok(bytes.len())
        })
    }

    fn readiness(&self, cx: &fs::Context) -> Events {
        let cx = Context::of(cx);
        let line = self.terminal.line.read(cx);
        match self.terminal.has_hung_up.get() {
            true => READABLE | WRITABLE | POLLERR | POLLHUP,
            false => events(line.is_readable(), self.terminal.takes_output(cx) || self.terminal.has_lost_reader.get()),
        }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.terminal.queue)
    }

    fn signal_queue(&self) -> Option<&WaitQueue> {
        Some(&self.terminal.slave_signals)
    }

    fn usual_owner(&self, cx: &fs::Context) -> Option<i32> {
        let cx = Context::of(cx);
        Some(self.terminal.usual_owner(cx))
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64, cx: &mut fs::Context) -> Result<usize> {
        let cx = Context::of_mut(cx);
        self.terminal.slave_ioctl(request, argument, cx)
    }
}
