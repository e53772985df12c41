//! The terminal whose master is the host's standard streams, which are then a pseudo-terminal in raw mode.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::O_RDWR;

use super::discipline::Discipline;
use super::{Context, Terminal};
use crate::platform::Handles;
use crate::sched::Lock;
use crate::sched::driver::{self, Driver, Interest};
use crate::{Errno, Result, sched};

/// Opens descriptors 0 to 2 on it, and makes it the first process's controlling terminal.
pub fn start_console(cx: &mut Context) -> Result<()> {
    let terminal = Terminal::new(cx.machine().launch.user, true, cx)?;
    let open = terminal.open_own_slave(O_RDWR, cx)?;
    (0..3).try_for_each(|descriptor| cx.descriptors().put(descriptor, open.clone(), false, cx))?;
    terminal.control(false, cx)?;
    cx.tty().console.replace(Some(terminal.clone()));
    driver::register(Rc::new(Keyboard { terminal: terminal.clone(), waiting: Lock::default() }), cx);
    driver::register(Rc::new(Screen(terminal)), cx);
    Ok(())
}

pub fn resize_console(rows: u16, columns: u16, cx: &Context) {
    let console = cx.tty().console.get();
    console.into_iter().for_each(|terminal| terminal.resize([rows, columns, 0, 0], cx));
}

/// Whoever read what it shows has gone.
pub fn note_console_unread(cx: &Context) {
    let console = cx.tty().console.get();
    console.into_iter().for_each(|terminal| terminal.lose_reader(cx));
}

/// Passes on as much as the host has room for. A failure means that the host's terminal has hung up, which the keyboard
/// notices.
pub(super) fn show(line: &mut Discipline, cx: &Context) {
    while !line.output.is_empty() && !line.is_stopped {
        match cx.platform().offer_stream(1, line.output.make_contiguous()) {
            Err(Errno::EAGAIN) => break,
            written => drop(line.output.drain(..written.unwrap_or(line.output.len()))),
        }
    }
}

/// Waits for the room that the host lacked.
struct Screen(Rc<Terminal>);

impl Driver for Screen {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let line = self.0.line.read(cx);
        let waits = !line.output.is_empty() && !line.is_stopped;
        Interest { handles: Handles::from(waits) << cx.machine().outputs[0].room, deadline: None }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        let cx = Context::of(cx);
        self.0.changed(cx);
    }

    fn finish(&self, cx: &mut sched::Context) {
        let cx = Context::of_mut(cx);
        cx.fs()
            .outputs
            .standard
            .write_or_keep(core::mem::take(&mut self.0.line.write(cx).output).make_contiguous(), cx);
    }
}

struct Keyboard {
    terminal: Rc<Terminal>,
    /// Keys for which the terminal has no room yet.
    waiting: Lock<Vec<u8>>,
}

impl Keyboard {
    fn pass_on(&self, cx: &Context) {
        let mut waiting = self.waiting.write(cx);
        if !waiting.is_empty() && self.terminal.line.read(cx).takes_input() {
            let taken = self.terminal.receive(&waiting, cx);
            waiting.drain(..taken);
        }
    }
}

impl Driver for Keyboard {
    fn prepare(&self, cx: &sched::Context) -> Interest {
        let cx = Context::of(cx);
        self.pass_on(cx);
        let listens = self.waiting.read(cx).is_empty() && !self.terminal.has_hung_up.get();
        Interest { handles: Handles::from(listens) << cx.machine().input, deadline: None }
    }

    fn service(&self, _: Handles, cx: &sched::Context) {
        let cx = Context::of(cx);
        let mut keys = [0; 1024];
        match cx.platform().read_stream(cx.machine().input, &mut keys) {
            Ok(count @ 1..) => self.waiting.write(cx).extend(&keys[..count]),
            Err(Errno::EAGAIN) => {}
            _ => self.terminal.hang_up(cx),
        }
        self.pass_on(cx);
    }
}
