//! One instance's folder. It is held open, so a later instance of the same name is never taken for it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use nabla_host::descriptors;
use nabla_spec::GuestSpec;
pub use nabla_spec::instance::SHORT_ID;
use nabla_spec::instance::is_name;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use crate::message::Message;
use crate::process::Process;
use crate::record::Record;
use crate::state::{Phase, State, UNKNOWN_STATUS};
use crate::time::Moment;
use crate::{Damage, Error, state_file};

const STATE: &str = "state.json";
const LAYER: &str = "layer.ext4";
pub const SOCKET: &str = "socket";
/// Whoever holds its lock may start the guest, write the state, or remove the folder.
pub const LOCK: &str = "lock";
/// The names of one empty file. Unlike making a file, renaming it takes no room.
const INTENTS: [(Intent, &str); 3] =
    [(Intent::Stop, "stopped"), (Intent::Restart, "restarting"), (Intent::Run, "started")];
/// How long a monitor gets to write down what has just happened.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A monitor doesn't answer while its guest is set up, by when the file will do.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(200);
pub const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub struct Instance {
    pub name: String,
    pub record: Record,
    /// Why the record can't be read.
    pub damage: Option<Arc<Damage>>,
    pub folder: File,
}

/// What the user last asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Run,
    /// The monitor restarts nothing.
    Stop,
    /// Nor does it remove the instance, whatever `--rm` says.
    Restart,
}

impl Instance {
    pub fn open(path: &Path, name: &str) -> io::Result<Self> {
        let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)?;
        let (record, damage) = match Record::read(&descriptors::path(&folder)) {
            Ok(record) => (record, None),
            Err(cause) => (Record::default(), Some(cause.into())),
        };
        Ok(Self { name: name.into(), record, damage, folder })
    }

    /// `rename` may have changed it since the folder was opened.
    pub fn current_name(&self) -> String {
        let path = fs::read_link(descriptors::path(&self.folder)).unwrap_or_default();
        path.file_name().and_then(|name| name.to_str()).filter(|name| is_name(name)).unwrap_or(&self.name).into()
    }

    /// It is short enough for a socket, wherever the folder is.
    pub fn path(&self, file: &str) -> PathBuf {
        descriptors::path(&self.folder).join(file)
    }

    /// The writable layer. It is missing or empty until the guest first writes.
    pub fn layer_file(&self) -> PathBuf {
        self.path(LAYER)
    }

    /// What the writable layer takes of the disk.
    pub fn layer_bytes(&self) -> u64 {
        fs::metadata(self.layer_file()).map_or(0, |file| file.blocks() * 512)
    }

    /// The layer's file, by a path that other programs can open.
    pub fn shown_layer_file(&self) -> PathBuf {
        fs::read_link(descriptors::path(&self.folder)).unwrap_or_default().join(LAYER)
    }

    /// For `map_err`: "can't ACTION NAME: cause".
    pub fn cannot(&self, action: &'static str) -> impl FnOnce(io::Error) -> Error {
        move |cause| nabla_home::cannot(action, &self.name)(cause).into()
    }

    pub fn not_running(&self) -> Error {
        Error::NotRunning(self.name.clone())
    }

    /// Without a record, the name stands in, so that `rm $(ps -aq)` works.
    pub fn shown_id(&self, whole: bool) -> &str {
        let id = &self.record.id;
        if self.damage.is_some() { &self.name } else { id.get(..SHORT_ID).filter(|_| !whole).unwrap_or(id) }
    }

    /// The error is for a damaged record.
    pub fn spec(&self) -> Result<&GuestSpec, Error> {
        let damage = || self.damage.clone().unwrap_or_else(|| Damage::NoGuest.into());
        self.record.guest.as_ref().ok_or_else(|| Error::Damaged(self.name.clone(), damage()))
    }

    /// None if another process has it. It is not inherited, and goes when this process closes *any* descriptor of the
    /// file, so the holder must not call [`Self::holder`] or [`Self::state`].
    pub fn try_lock(&self) -> io::Result<Option<File>> {
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(self.path(LOCK))?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            result => Ok(result.map(|()| Some(file))?),
        }
    }

    /// The pid that has the lock; 0 if it is in another pid namespace.
    pub fn holder(&self) -> Option<i32> {
        let file = File::open(self.path(LOCK)).ok()?;
        // SAFETY: zeroes ask about the whole file, and the call touches only `lock`.
        unsafe {
            let mut lock: libc::flock = mem::zeroed();
            let result = libc::fcntl(file.as_raw_fd(), libc::F_GETLK, &raw mut lock);
            (result == 0 && i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid)
        }
    }

    /// As it was last written, which may be out of date.
    pub fn written_state(&self) -> State {
        match state_file::read(&self.path(STATE)) {
            Ok(state) => state,
            Err(cause) if cause.kind() == ErrorKind::NotFound => State::default(),
            // It isn't synced, so a power cut can leave it empty.
            Err(_) => State::default().ended(Phase::Exited, 255, self.last_written()),
        }
    }

    fn last_written(&self) -> Moment {
        fs::metadata(self.path(STATE)).and_then(|file| file.modified()).map(Into::into).unwrap_or_default()
    }

    pub fn write_state(&self, state: &State) -> io::Result<()> {
        state_file::write(&self.path(STATE), state)
    }

    /// From the monitor's memory, which no full disk or damaged file affects.
    fn ask_state(&self) -> Option<State> {
        let monitor = self.connect().ok()?;
        monitor.set_read_timeout(Some(ANSWER_TIMEOUT)).and_then(|()| Message::AskState.send(&monitor)).ok()?;
        loop {
            if let Message::State(state) = Message::read(&monitor).ok()? {
                return Some(*state);
            }
        }
    }

    /// The guest's process, if it is alive. Unlike [`Self::state`], it doesn't wait for the monitor to settle.
    pub fn live_guest(&self) -> Option<Process> {
        state_file::read(&self.path(STATE)).ok().or_else(|| self.ask_state())?.guest.filter(Process::is_alive)
    }

    /// As it is. While the monitor is between two states, this waits for the next.
    pub fn state(&self) -> State {
        let (deadline, is_up) =
            (Instant::now() + SETTLE_TIMEOUT, |it: &State| it.guest.as_ref().is_some_and(Process::is_alive));
        loop {
            let had_holder = self.holder().is_some();
            let state = self.written_state();
            if is_up(&state) {
                return state;
            }
            if !had_holder && self.holder().is_none() {
                // A whole run may have passed between the two looks at the lock.
                let again = self.written_state();
                if again.guest == state.guest {
                    let state = again.abandoned(self.last_written());
                    return State { phase: if self.damage.is_some() { Phase::Dead } else { state.phase }, ..state };
                }
            } else if state.phase == Phase::Restarting {
                return state;
            } else if let Some(told) = self.ask_state().filter(|it| is_up(it) || it.phase == Phase::Restarting) {
                return told;
            } else if Instant::now() > deadline {
                // The monitor is stuck, so it has not reaped its guest.
                let Some(guest) = state.guest.clone() else { return state };
                return state.ended(Phase::Exited, guest.zombie_status().unwrap_or(UNKNOWN_STATUS), Moment::now());
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// For where there is no monitor to say when.
    pub fn wait_for_end(&self) -> State {
        loop {
            match self.state() {
                state if state.phase == Phase::Running => thread::sleep(10 * POLL_INTERVAL),
                state => return state,
            }
        }
    }

    pub fn intent(&self) -> Intent {
        INTENTS.into_iter().find(|(_, file)| self.path(file).exists()).map_or(Intent::Run, |(intent, _)| intent)
    }

    pub fn set_intent(&self, wanted: Intent) -> io::Result<()> {
        let path = INTENTS.into_iter().find(|(intent, _)| *intent == wanted).map(|(_, file)| self.path(file));
        let path = path.expect("each has a name");
        let unless_gone = |cause: io::Error| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) };
        INTENTS.into_iter().try_for_each(|(_, file)| fs::rename(self.path(file), &path).or_else(unless_gone))?;
        if path.exists() { Ok(()) } else { File::create(path).map(drop).or_else(unless_gone) }
    }

    /// Whether `--rm` is to take it, now that it has ended.
    pub fn is_disposable(&self) -> bool {
        self.record.auto_remove && self.intent() != Intent::Restart
    }

    /// To the monitor.
    pub fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(self.path(SOCKET))
    }
}
