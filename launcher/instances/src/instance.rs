//! One instance's folder. It is held open, so a later instance of the same name is never taken for it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{mem, thread};

use launcher::{Error, home};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::message::Message;
use crate::process::Process;
use crate::record::Record;
use crate::state::{Phase, State, UNKNOWN_STATUS};
use crate::state_file;
use crate::time::Moment;

/// Of the record and the state.
pub const VERSION: u32 = 1;
pub const RECORD: &str = "record.json";
const STATE: &str = "state.json";
pub const SOCKET: &str = "socket";
/// Whoever holds its lock may start the guest, write the state, or remove the folder.
pub const LOCK: &str = "lock";
/// The names of one empty file. Unlike making a file, renaming it takes no room.
const INTENTS: [(Intent, &str); 3] =
    [(Intent::Stop, "stopped"), (Intent::Restart, "restarting"), (Intent::Run, "started")];
/// How long a monitor gets to write down what has just happened.
const SETTLING: Duration = Duration::from_secs(10);
/// A monitor doesn't answer while its guest is set up, by when the file will do.
const ANSWERING: Duration = Duration::from_millis(200);
pub const SHORT_ID: usize = 12;
pub const GLANCE: Duration = Duration::from_millis(2);

pub struct Instance {
    pub name: String,
    pub record: Record,
    /// Why the record can't be read.
    pub damage: Option<String>,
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

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

pub fn write_json(path: &Path, contents: &impl Serialize) -> io::Result<File> {
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.write_all(&serde_json::to_vec_pretty(&Versioned { version: VERSION, contents })?)?;
    Ok(file)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let Versioned::<serde_json::Value> { version, contents } = serde_json::from_slice(&fs::read(path)?)?;
    if version != VERSION {
        let problem = format!("it has format version {version}, and this solo5-nabla reads version {VERSION}");
        return Err(io::Error::other(problem));
    }
    Ok(serde_json::from_value(contents)?)
}

impl Instance {
    pub fn open(path: &Path, name: &str) -> io::Result<Self> {
        let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)?;
        let (record, damage) = match read_json(&home::lasting_path(&folder).join(RECORD)) {
            Ok(record) => (record, None),
            Err(cause) => (Record::default(), Some(cause.to_string())),
        };
        Ok(Self { name: name.into(), record, damage, folder })
    }

    /// It is short enough for a socket, wherever the folder is.
    pub fn path(&self, file: &str) -> PathBuf {
        home::lasting_path(&self.folder).join(file)
    }

    /// For `map_err`: "can't ACTION NAME: cause".
    pub fn cannot(&self, action: &'static str) -> impl FnOnce(io::Error) -> Error {
        launcher::cannot(action, &self.name)
    }

    pub fn not_running(&self) -> Error {
        format!("{} is not running; `solo5-nabla start` starts it", self.name).into()
    }

    /// Without a record, the name stands in, so that `rm $(ps -aq)` works.
    pub fn shown_id(&self, whole: bool) -> &str {
        let id = &self.record.id;
        if self.damage.is_some() { &self.name } else { id.get(..SHORT_ID).filter(|_| !whole).unwrap_or(id) }
    }

    pub fn require_whole(&self) -> Result<(), Error> {
        let Some(damage) = &self.damage else { return Ok(()) };
        Err(format!("the record of {0} can't be read: {damage}; remove it with `solo5-nabla rm {0}`", self.name).into())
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
        monitor.set_read_timeout(Some(ANSWERING)).and_then(|()| Message::AskState.send(&monitor)).ok()?;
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
            (Instant::now() + SETTLING, |it: &State| it.guest.as_ref().is_some_and(Process::is_alive));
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
            thread::sleep(GLANCE);
        }
    }

    /// For where there is no monitor to say when.
    pub fn wait_for_end(&self) -> State {
        loop {
            match self.state() {
                state if state.phase == Phase::Running => thread::sleep(10 * GLANCE),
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
