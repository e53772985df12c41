//! A terminal's two ends as open files.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{ICANON, IN_ACCESS, IN_MODIFY, POLLERR, POLLHUP, SIGPIPE, SIGTTIN, SIGTTOU, TOSTOP};

use super::Terminal;
use crate::file::{File, OpenFile};
use crate::fs::handle::{Handle, by_handle};
use crate::fs::transfer::in_steps;
use crate::ready::{READABLE, WRITABLE};
use crate::time::{self, SECOND};
use crate::user::{Sink, Source};
use crate::wait::{Events, WaitQueue};
use crate::{Errno, Result, signal};

const STEP: usize = 4096;

/// Hands the bytes to `take`, a step at a time, and waits whenever that takes none.
fn feed(
    terminal: &Terminal,
    handle: &Handle,
    open: &OpenFile,
    from: &mut Source,
    take: impl Fn(&[u8]) -> Result<usize>,
) -> Result<usize> {
    let mut buffer = alloc::vec![0; from.remaining().min(STEP)];
    in_steps(from.remaining(), |_| {
        let length = from.clone().read(&mut buffer)?;
        let attempt =
            || take(&buffer[..length]).and_then(|count| if count == 0 { Err(Errno::EAGAIN) } else { Ok(count) });
        terminal.queue.retry_unless(open.is_nonblocking(), attempt).inspect(|&count| from.skip(count))
    })
    .inspect(|&count| note_use(handle, count, IN_MODIFY))
}

fn note_use(handle: &Handle, count: usize, event: u32) {
    if count > 0 {
        handle.inode().note_terminal_use(event == IN_MODIFY);
        handle.entry.notify(event);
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
        self.terminal.hang_up();
    }
}

impl File for Master {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink) -> Result<usize> {
        let terminal = &self.terminal;
        terminal.queue.retry_unless(open.is_nonblocking(), || {
            let bytes: Vec<u8> = terminal.line.borrow().output.iter().take(to.remaining()).copied().collect();
            if bytes.is_empty() && to.remaining() != 0 {
                return Err(if terminal.slaves.get() == Some(0) { Errno::EIO } else { Errno::EAGAIN });
            }
            if !terminal.line.borrow().takes_output() {
                terminal.slave_signals.wake(WRITABLE);
            }
            // Taken first, because the copy may block.
            terminal.line.borrow_mut().output.drain(..bytes.len());
            terminal.changed();
            to.write(&bytes).inspect(|&count| note_use(&self.handle, count, IN_ACCESS))
        })
    }

    fn write(&self, open: &OpenFile, from: &mut Source) -> Result<usize> {
        feed(&self.terminal, &self.handle, open, from, |keys| Ok(self.terminal.receive(keys)))
    }

    fn readiness(&self) -> Events {
        let line = self.terminal.line.borrow();
        events(!line.output.is_empty(), line.takes_input())
            | if self.terminal.slaves.get() == Some(0) { POLLHUP } else { 0 }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.terminal.queue)
    }

    fn signal_queue(&self) -> Option<&WaitQueue> {
        Some(&self.terminal.master_signals)
    }

    fn usual_owner(&self) -> Option<i32> {
        Some(self.terminal.usual_owner())
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64) -> Result<usize> {
        self.terminal.master_ioctl(request, argument)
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
    fn take(&self, to: &mut Sink) -> Result<usize> {
        let terminal = &self.terminal;
        if terminal.has_hung_up.get() {
            return Ok(0);
        }
        terminal.check_foreground(SIGTTIN)?;
        let bytes = terminal.line.borrow().peek().ok_or(Errno::EAGAIN)?;
        if !terminal.line.borrow().takes_input() {
            terminal.master_signals.wake(WRITABLE);
        }
        terminal.line.borrow_mut().consume(bytes.len().min(to.remaining()));
        terminal.changed();
        to.write(&bytes).inspect(|&count| note_use(&self.handle, count, IN_ACCESS))
    }
}

impl Drop for Slave {
    fn drop(&mut self) {
        self.terminal.slaves.set(self.terminal.slaves.get().map(|count| count - 1));
        self.terminal.queue.wake(0);
    }
}

impl File for Slave {
    by_handle!();

    fn read(&self, open: &OpenFile, to: &mut Sink) -> Result<usize> {
        let (queue, line) = (&self.terminal.queue, &self.terminal.line);
        let (least, tenths) = if line.borrow().has(ICANON) { (1, 0) } else { line.borrow().least_and_tenths() };
        let deadline = || if tenths == 0 && least != 0 { None } else { time::after(u64::from(tenths) * SECOND / 10) };
        match to.remaining() {
            0 => Ok(0),
            _ if least == 0 && (tenths == 0 || !open.is_nonblocking()) => {
                match queue.retry(deadline(), || self.take(to)) {
                    Err(Errno::EAGAIN) => Ok(0),
                    result => result,
                }
            }
            _ if open.is_nonblocking() => self.take(to),
            // The time runs between two bytes, and so only from the first.
            room => in_steps(least.min(room), |done| queue.retry(deadline().filter(|_| done != 0), || self.take(to))),
        }
    }

    fn write(&self, open: &OpenFile, from: &mut Source) -> Result<usize> {
        let terminal = &self.terminal;
        if terminal.line.borrow().has(TOSTOP) {
            terminal.check_foreground(SIGTTOU)?;
        }
        feed(terminal, &self.handle, open, from, |bytes| {
            if terminal.has_hung_up.get() {
                return Err(Errno::EIO);
            } else if terminal.has_lost_reader.get() {
                signal::raise(SIGPIPE);
                return Err(Errno::EPIPE);
            } else if !terminal.takes_output() {
                return Ok(0);
            }
            bytes.iter().for_each(|&byte| terminal.line.borrow_mut().show(byte));
            terminal.master_signals.wake(READABLE);
            terminal.changed();
            Ok(bytes.len())
        })
    }

    fn readiness(&self) -> Events {
        let line = self.terminal.line.borrow();
        match self.terminal.has_hung_up.get() {
            true => READABLE | WRITABLE | POLLERR | POLLHUP,
            false => events(line.is_readable(), self.terminal.takes_output() || self.terminal.has_lost_reader.get()),
        }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.terminal.queue)
    }

    fn signal_queue(&self) -> Option<&WaitQueue> {
        Some(&self.terminal.slave_signals)
    }

    fn usual_owner(&self) -> Option<i32> {
        Some(self.terminal.usual_owner())
    }

    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64) -> Result<usize> {
        self.terminal.slave_ioctl(request, argument)
    }
}
