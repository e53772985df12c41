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
use core::cell::{Cell, OnceCell};

use linux_raw_sys::general::{MS_NOEXEC, MS_NOSUID, O_NOCTTY, O_RDWR, POLLIN, SIGWINCH};

use self::discipline::Discipline;
use self::ends::{Master, Slave};
use crate::fs::attributes::{Change, Kind};
use crate::fs::devices::CharacterDriver;
use crate::fs::file::OpenFile;
use crate::fs::handle::Handle;
use crate::fs::inode::Superblock;
use crate::fs::naming::Wanted;
use crate::fs::tmpfs::MemoryFs;
use crate::fs::tree::Entry;
use crate::fs::walk::{Caller, Path};
use crate::sched::Lock;
use crate::sched::wait::WaitQueue;
use crate::{Errno, Result, fs, ipc, memory, sched};

pub use console::{note_console_unread, resize_console, start_console};
pub use jobs::of_process;

/// Device numbers: the controlling terminal, the maker of new ones, and the first of those.
const CONTROLLING: u64 = 5 << 8;
const MULTIPLEXER: u64 = 5 << 8 | 2;
const FIRST: u64 = 136 << 8;
/// As many as have a number with that major.
const MOST: u64 = 256;
const TTY_GROUP: u32 = 5;
/// What a terminal's full buffers take.
const FOOTPRINT: usize = 160 << 10;

sched::layer!(Context over ipc::Context, with tty: State);

#[derive(Default)]
pub struct State {
    /// By number, while the master is open.
    terminals: Lock<BTreeMap<u64, Rc<Terminal>>>,
    console: Lock<Option<Rc<Terminal>>>,
    /// `/dev/pts` through a mount that no program can change, and where it was first mounted.
    folders: OnceCell<[Entry; 2]>,
}

pub struct Terminal {
    number: u64,
    node: Entry,
    line: Lock<Discipline>,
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

fn all(cx: &Context) -> Vec<Rc<Terminal>> {
    cx.tty().terminals.read(cx).values().cloned().collect()
}

/// Mounts `/dev/pts`.
pub fn mount(cx: &mut Context) -> Result<()> {
    let superblock = Superblock::of_type("devpts", Rc::new(MemoryFs::empty(0o755, cx)), "devpts", cx);
    let shown = fs::mounting::mount_superblock(b"/dev/pts", &superblock, MS_NOSUID | MS_NOEXEC, cx)?;
    _ = cx.tty().folders.set([shown.bind(false, cx)?.root_entry(), shown]);
    let wanted = Wanted { device: MULTIPLEXER, ..Wanted::new(Kind::CharacterDevice, 0o666) };
    Caller::system(cx).make(&path_of("ptmx", cx), &wanted, cx).map(drop)
}

fn folders(cx: &Context) -> &'static [Entry; 2] {
    cx.tty().folders.get().expect("it is mounted first")
}

fn path_of(name: impl core::fmt::Display, cx: &Context) -> Path {
    Path { start: folders(cx)[0].clone(), text: format!("{name}").into() }
}

impl Terminal {
    fn new(owner: u32, is_console: bool, cx: &mut Context) -> Result<Rc<Self>> {
        memory::ensure_room(FOOTPRINT, cx)?;
        let number = (0..MOST).find(|number| !cx.tty().terminals.read(cx).contains_key(number)).ok_or(Errno::ENOSPC)?;
        let wanted = Wanted { device: FIRST + number, ..Wanted::new(Kind::CharacterDevice, 0o620) };
        let node = Caller::system(cx).make(&path_of(number, cx), &wanted, cx)?;
        let node = folders(cx)[1].with(node.dentry);
        let ownership =
            Change { uid: Some(owner), gid: Some(TTY_GROUP), permissions: Some(0o620), ..Change::default() };
        node.inode.change(&ownership, cx)?;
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
        Ok(cx.tty().terminals.write(cx).entry(number).or_insert(Rc::new(terminal)).clone())
    }

    /// Takes keys from the master while there is room, and returns how many.
    fn receive(&self, keys: &[u8], cx: &Context) -> usize {
        let shown = self.line.read(cx).output.len();
        let taken = keys.iter().take_while(|_| self.line.read(cx).takes_input()).map(|&key| {
            let signal = self.line.write(cx).receive(key);
            signal.into_iter().for_each(|signal| self.signal_foreground(signal, cx));
        });
        let count = taken.count();
        if count != 0 && self.line.read(cx).is_readable() {
            self.slave_signals.wake(POLLIN, cx);
        }
        if self.line.read(cx).output.len() > shown {
            self.master_signals.wake(POLLIN, cx);
        }
        self.changed(cx);
        count
    }

    fn changed(&self, cx: &Context) {
        if self.is_console {
            console::show(&mut self.line.write(cx), cx);
        }
        self.queue.wake(0, cx);
    }

    /// The foreground group, or else the caller.
    fn usual_owner(&self, cx: &Context) -> i32 {
        if self.foreground.get() == 0 { cx.process_id() } else { -self.foreground.get() }
    }

    /// The console keeps nothing but the rest of one write, so that little is lost if the guest is killed.
    fn takes_output(&self, cx: &Context) -> bool {
        let line = self.line.read(cx);
        line.takes_output() && (!self.is_console || line.output.is_empty())
    }

    fn lose_reader(&self, cx: &Context) {
        self.has_lost_reader.set(true);
        self.queue.wake(0, cx);
    }

    fn resize(&self, size: [u16; 4], cx: &Context) {
        if self.size.replace(size) != size {
            self.signal_foreground(SIGWINCH, cx);
        }
    }

    /// The master has gone.
    fn hang_up(self: &Rc<Self>, cx: &Context) {
        if self.has_hung_up.replace(true) {
            return;
        }
        self.line.write(cx).discard_input();
        self.hang_up_session(cx);
        self.queue.wake(0, cx);
        let terminal = self.clone();
        sched::defer(cx, move |cx| {
            // Root may have removed it. Its number stays taken until it is gone.
            _ = Caller::system(cx).unlink(&path_of(terminal.number, cx), cx);
            cx.tty().terminals.write(cx).remove(&terminal.number);
        });
    }

    fn open_slave(self: &Rc<Self>, handle: Handle, flags: u32) -> Result<Rc<OpenFile>> {
        if self.is_locked.get() {
            return Err(Errno::EIO);
        }
        Ok(OpenFile::new(Slave::new(handle, self.clone()), flags))
    }

    fn open_own_slave(self: &Rc<Self>, flags: u32, cx: &Context) -> Result<Rc<OpenFile>> {
        self.open_slave(Handle::new(self.node.clone(), flags, cx), flags)
    }
}

pub struct Terminals;

impl CharacterDriver for Terminals {
    fn nodes(&self) -> &'static [(&'static str, u64)] {
        &[("/dev/tty", CONTROLLING), ("/dev/ptmx", MULTIPLEXER)]
    }

    fn has(&self, number: u64) -> bool {
        matches!(number, CONTROLLING | MULTIPLEXER) || (FIRST..FIRST + MOST).contains(&number)
    }

    fn open(&self, handle: Handle, number: u64, flags: u32, asked: u32, cx: &mut fs::Context) -> Result<Rc<OpenFile>> {
        open(handle, number, flags, asked, Context::of_mut(cx))
    }
}

fn open(handle: Handle, device: u64, flags: u32, asked: u32, cx: &mut Context) -> Result<Rc<OpenFile>> {
    match device {
        CONTROLLING => jobs::controlling(cx).ok_or(Errno::ENXIO)?.open_slave(handle, flags),
        MULTIPLEXER => {
            let terminal = Terminal::new(cx.credentials().user.effective, false, cx)?;
            Ok(OpenFile::new(Master { handle, terminal }, flags))
        }

        _ => {
            let terminal = cx.tty().terminals.read(cx).get(&(device - FIRST)).cloned().ok_or(Errno::EIO)?;
            let open = terminal.open_slave(handle, flags)?;
            if asked & O_NOCTTY == 0 && open.is_readable() {
                _ = terminal.control(false, cx);
            }
            Ok(open)
        }
    }
}

/// A new terminal's master and slave.
pub fn open_pair(cx: &mut Context) -> Result<(Rc<OpenFile>, Rc<OpenFile>)> {
    let master = Caller::system(cx).open(&path_of("ptmx", cx), O_RDWR, 0, cx)?;
    let terminal = &master.downcast::<Master>().ok_or(Errno::ENOTTY)?.terminal;
    terminal.is_locked.set(false);
    Ok((master.clone(), terminal.open_own_slave(O_RDWR, cx)?))
}

pub fn resize(master: &OpenFile, rows: u16, columns: u16, cx: &Context) {
    master.downcast::<Master>().into_iter().for_each(|master| master.terminal.resize([rows, columns, 0, 0], cx));
}

/// From now on its writers fail as those of a pipe without a reader do.
pub fn note_unread(master: &OpenFile, cx: &Context) {
    master.downcast::<Master>().into_iter().for_each(|master| master.terminal.lose_reader(cx));
}

/// Makes it the controlling terminal of the current process, which leads a session.
pub fn control(slave: &OpenFile, cx: &Context) -> Result<()> {
    slave.downcast::<Slave>().ok_or(Errno::ENOTTY)?.terminal.control(false, cx)
}

/// `vhangup`
pub fn hang_up_controlling(cx: &Context) {
    jobs::controlling(cx).inspect(|terminal| terminal.hang_up(cx));
}
