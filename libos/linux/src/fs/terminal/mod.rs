//! Terminals: `/dev/ptmx`, `/dev/pts` and `/dev/tty`, and the one that stands for the host's.

mod console;
mod control;
mod discipline;
mod ends;
mod jobs;

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

pub use console::{note_console_unread, resize_console, start_console};
pub use jobs::on_leader_exit;
use linux_raw_sys::general::{O_NOCTTY, O_RDWR, POLLIN, SIGWINCH};

use self::discipline::Discipline;
use self::ends::{Master, Slave};
use crate::file::OpenFile;
use crate::fs::attributes::{Change, Kind};
use crate::fs::handle::Handle;
use crate::fs::naming::Wanted;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Path};
use crate::wait::WaitQueue;
use crate::{Errno, Result, kernel, memory, task};

/// Device numbers: the controlling terminal, the maker of new ones, and the first of those.
pub const CONTROLLING: u64 = 5 << 8;
pub const MULTIPLEXER: u64 = 5 << 8 | 2;
const FIRST: u64 = 136 << 8;
/// As many as have a number with that major.
const MOST: u64 = 256;
const TTY_GROUP: u32 = 5;
/// What a terminal's full buffers take.
const FOOTPRINT: usize = 160 << 10;

#[derive(Default)]
pub struct State {
    /// By number, while the master is open.
    terminals: RefCell<BTreeMap<u64, Rc<Terminal>>>,
    console: RefCell<Option<Rc<Terminal>>>,
}

pub struct Terminal {
    number: u64,
    node: Rc<Entry>,
    line: RefCell<Discipline>,
    /// Rows, columns, and the same in pixels.
    size: Cell<[u16; 4]>,
    /// For both ends.
    queue: WaitQueue,
    /// For `O_ASYNC`, each end hears only of what the other has done.
    master_signals: WaitQueue,
    slave_signals: WaitQueue,
    /// The session that it controls, or 0, and that session's foreground group.
    session: Cell<i32>,
    foreground: Cell<i32>,
    /// How many times the slave is open. None until the first.
    slaves: Cell<Option<usize>>,
    is_locked: Cell<bool>,
    has_hung_up: Cell<bool>,
    /// What it shows went into a pipe on the host, whose reader has gone.
    has_lost_reader: Cell<bool>,
    /// Its master is the host's standard streams.
    is_console: bool,
}

fn state() -> &'static State {
    &kernel().fs.terminals
}

fn all() -> Vec<Rc<Terminal>> {
    state().terminals.borrow().values().cloned().collect()
}

fn path_of(number: u64) -> Result<Path> {
    Path::new(format!("/dev/pts/{number}").as_bytes())
}

impl Terminal {
    fn new(owner: u32, is_console: bool) -> Result<Rc<Self>> {
        memory::ensure_room(FOOTPRINT)?;
        let number = (0..MOST).find(|number| !state().terminals.borrow().contains_key(number)).ok_or(Errno::ENOSPC)?;
        let wanted = Wanted { device: FIRST + number, ..Wanted::new(Kind::CharacterDevice, 0o620) };
        let node = Caller::system().make(&path_of(number)?, &wanted)?;
        let ownership =
            Change { uid: Some(owner), gid: Some(TTY_GROUP), permissions: Some(0o620), ..Change::default() };
        node.inode.change(&ownership)?;
        let (line, size, queue, session, foreground, slaves, has_hung_up, has_lost_reader) = Default::default();
        let (master_signals, slave_signals) = Default::default();
        let is_locked = Cell::new(!is_console);
        let terminal = Self {
            number,
            node,
            line,
            size,
            queue,
            master_signals,
            slave_signals,
            session,
            foreground,
            slaves,
            is_locked,
            has_hung_up,
            has_lost_reader,
            is_console,
        };
        Ok(state().terminals.borrow_mut().entry(number).or_insert(Rc::new(terminal)).clone())
    }

    /// Takes keys from the master while there is room, and returns how many.
    fn receive(&self, keys: &[u8]) -> usize {
        let shown = self.line.borrow().output.len();
        let taken = keys.iter().take_while(|_| self.line.borrow().takes_input()).map(|&key| {
            let signal = self.line.borrow_mut().receive(key);
            signal.into_iter().for_each(|signal| self.signal_foreground(signal));
        });
        let count = taken.count();
        if count != 0 && self.line.borrow().is_readable() {
            self.slave_signals.wake(POLLIN);
        }
        if self.line.borrow().output.len() > shown {
            self.master_signals.wake(POLLIN);
        }
        self.changed();
        count
    }

    fn changed(&self) {
        if self.is_console {
            console::show(&mut self.line.borrow_mut());
        }
        self.queue.wake(0);
    }

    /// The foreground group, or else the caller.
    fn usual_owner(&self) -> i32 {
        if self.foreground.get() == 0 { task::process().id } else { -self.foreground.get() }
    }

    /// The console keeps nothing but the rest of one write, so that little is lost if the guest is killed.
    fn takes_output(&self) -> bool {
        let line = self.line.borrow();
        line.takes_output() && (!self.is_console || line.output.is_empty())
    }

    fn lose_reader(&self) {
        self.has_lost_reader.set(true);
        self.queue.wake(0);
    }

    fn resize(&self, size: [u16; 4]) {
        if self.size.replace(size) != size {
            self.signal_foreground(SIGWINCH);
        }
    }

    /// The master has gone.
    fn hang_up(&self) {
        self.has_hung_up.set(true);
        self.line.borrow_mut().discard_input();
        state().terminals.borrow_mut().remove(&self.number);
        // Root may have removed it.
        _ = path_of(self.number).and_then(|path| Caller::system().unlink(&path));
        self.hang_up_session();
        self.queue.wake(0);
    }

    fn open_slave(self: &Rc<Self>, handle: Handle, flags: u32) -> Result<Rc<OpenFile>> {
        if self.is_locked.get() {
            return Err(Errno::EIO);
        }
        Ok(OpenFile::new(Slave::new(handle, self.clone()), flags))
    }

    fn open_own_slave(self: &Rc<Self>, flags: u32) -> Result<Rc<OpenFile>> {
        self.open_slave(Handle::new(self.node.clone(), flags), flags)
    }
}

/// `flags` are the open file's, and `asked` those that `open` was given.
pub fn open(handle: Handle, device: u64, flags: u32, asked: u32) -> Result<Rc<OpenFile>> {
    match device {
        CONTROLLING => jobs::controlling().ok_or(Errno::ENXIO)?.open_slave(handle, flags),
        MULTIPLEXER => {
            let terminal = Terminal::new(task::credentials().user.effective, false)?;
            Ok(OpenFile::new(Master { handle, terminal }, flags))
        }
        _ if !(FIRST..FIRST + MOST).contains(&device) => Err(Errno::ENXIO),
        _ => {
            let terminal = state().terminals.borrow().get(&(device - FIRST)).cloned().ok_or(Errno::EIO)?;
            let open = terminal.open_slave(handle, flags)?;
            if asked & O_NOCTTY == 0 && open.is_readable() {
                _ = terminal.control(false);
            }
            Ok(open)
        }
    }
}

/// A new terminal's master and slave.
pub fn open_pair() -> Result<(Rc<OpenFile>, Rc<OpenFile>)> {
    let master = Caller::system().open(&Path::new(b"/dev/ptmx")?, O_RDWR, 0)?;
    let terminal = &master.downcast::<Master>().ok_or(Errno::ENOTTY)?.terminal;
    terminal.is_locked.set(false);
    Ok((master.clone(), terminal.open_own_slave(O_RDWR)?))
}

pub fn resize(master: &OpenFile, rows: u16, columns: u16) {
    master.downcast::<Master>().into_iter().for_each(|master| master.terminal.resize([rows, columns, 0, 0]));
}

/// From now on its writers fail as those of a pipe without a reader do.
pub fn note_unread(master: &OpenFile) {
    master.downcast::<Master>().into_iter().for_each(|master| master.terminal.lose_reader());
}

/// Makes it the controlling terminal of the current process, which leads a session.
pub fn control(slave: &OpenFile) -> Result<()> {
    slave.downcast::<Slave>().ok_or(Errno::ENOTTY)?.terminal.control(false)
}
