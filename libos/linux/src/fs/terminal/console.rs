//! The terminal whose master is the host's standard streams, which are then a pseudo-terminal in raw mode.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;

use linux_raw_sys::general::O_RDWR;

use super::discipline::Discipline;
use super::{Terminal, state};
use crate::driver::{self, Driver, Interest};
use crate::platform::Handles;
use crate::{Errno, Result, descriptors, kernel};

/// Opens descriptors 0 to 2 on it, and makes it the first process's controlling terminal.
pub fn start_console() -> Result<()> {
    let terminal = Terminal::new(kernel().machine.launch.user, true)?;
    let open = terminal.open_own_slave(O_RDWR)?;
    (0..3).try_for_each(|descriptor| descriptors::put(descriptor, open.clone(), false))?;
    terminal.control(false)?;
    state().console.replace(Some(terminal.clone()));
    driver::register(Rc::new(Keyboard { terminal: terminal.clone(), waiting: RefCell::default() }));
    driver::register(Rc::new(Screen(terminal)));
    // The host has queued the size already.
    crate::sched::poll_devices();
    Ok(())
}

pub fn resize_console(rows: u16, columns: u16) {
    let console = state().console.borrow().clone();
    console.into_iter().for_each(|terminal| terminal.resize([rows, columns, 0, 0]));
}

/// Whoever read what it shows has gone.
pub fn note_console_unread() {
    let console = state().console.borrow().clone();
    console.into_iter().for_each(|terminal| terminal.lose_reader());
}

/// Passes on as much as the host has room for. A failure means that the host's terminal has hung up, which the keyboard
/// notices.
pub(super) fn show(line: &mut Discipline) {
    while !line.output.is_empty() && !line.is_stopped {
        match kernel().platform.offer_stream(1, line.output.make_contiguous()) {
            Err(Errno::EAGAIN) => break,
            written => drop(line.output.drain(..written.unwrap_or(line.output.len()))),
        }
    }
}

/// Waits for the room that the host lacked.
struct Screen(Rc<Terminal>);

impl Driver for Screen {
    fn prepare(&self) -> Interest {
        let line = self.0.line.borrow();
        let waits = !line.output.is_empty() && !line.is_stopped;
        Interest { handles: Handles::from(waits) << kernel().machine.outputs[0].room, deadline: None }
    }

    fn service(&self, _: Handles) {
        self.0.changed();
    }

    fn finish(&self) {
        kernel().fs.outputs.standard.insist(core::mem::take(&mut self.0.line.borrow_mut().output).make_contiguous());
    }
}

struct Keyboard {
    terminal: Rc<Terminal>,
    /// Keys for which the terminal has no room yet.
    waiting: RefCell<Vec<u8>>,
}

impl Keyboard {
    fn pass_on(&self) {
        let mut waiting = self.waiting.borrow_mut();
        if !waiting.is_empty() && self.terminal.line.borrow().takes_input() {
            let taken = self.terminal.receive(&waiting);
            waiting.drain(..taken);
        }
    }
}

impl Driver for Keyboard {
    fn prepare(&self) -> Interest {
        self.pass_on();
        let listens = self.waiting.borrow().is_empty() && !self.terminal.has_hung_up.get();
        Interest { handles: Handles::from(listens) << kernel().machine.input, deadline: None }
    }

    fn service(&self, _: Handles) {
        let mut keys = [0; 1024];
        match kernel().platform.read_stream(kernel().machine.input, &mut keys) {
            Ok(count @ 1..) => self.waiting.borrow_mut().extend(&keys[..count]),
            Err(Errno::EAGAIN) => {}
            _ => self.terminal.hang_up(),
        }
        self.pass_on();
    }
}
