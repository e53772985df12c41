//! How an instance is doing: its `state.json`, which only its monitor writes.

use serde::{Deserialize, Serialize};

use crate::log::Gap;
use crate::process::Process;
use crate::time::Moment;

/// The status of a guest whose end nobody saw.
pub const UNKNOWN_STATUS: i32 = -1;
pub const PAUSED: &str = "paused";
const KILLED: i32 = 128 + libc::SIGKILL;
/// What Docker shows after a reboot.
const HOST_WENT_DOWN: i32 = 255;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    #[default]
    Created,
    Running,
    Restarting,
    Exited,
    /// Its files can't be read.
    Dead,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub phase: Phase,
    /// While it is running.
    pub guest: Option<Process>,
    pub status: i32,
    /// Why the last start failed.
    pub error: String,
    pub started: Moment,
    pub finished: Moment,
    pub restarts: u32,
    /// Whether a process of the last run has been killed for its memory.
    pub oom_killed: bool,
    pub network: Network,
    /// Output that the log had no room for, until it has room to say so itself.
    pub lost_output: Option<Gap>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    pub address: Option<String>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    /// Such as `80/tcp`.
    pub guest: String,
    pub host: std::net::SocketAddr,
}

impl Phase {
    pub const ALL: [Self; 5] = [Self::Created, Self::Running, Self::Restarting, Self::Exited, Self::Dead];

    pub fn name(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Running => "running",
            Self::Restarting => "restarting",
            Self::Exited => "exited",
            Self::Dead => "dead",
        }
    }

    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Restarting)
    }
}

impl State {
    pub fn is_paused(&self) -> bool {
        self.guest.as_ref().is_some_and(Process::is_stopped)
    }

    /// Docker's word for it.
    pub fn name(&self) -> &'static str {
        if self.is_paused() { PAUSED } else { self.phase.name() }
    }

    pub fn ended(self, phase: Phase, status: i32, finished: Moment) -> Self {
        Self { phase, status, finished, guest: None, network: Network::default(), ..self }
    }

    /// What it comes to when the guest and the monitor are both gone. `written` is when the monitor last wrote.
    pub fn abandoned(self, written: Moment) -> Self {
        let status = match &self.guest {
            _ if !self.phase.is_active() => return self,
            Some(guest) if guest.is_of_this_boot() => KILLED,
            Some(_) => HOST_WENT_DOWN,
            None => self.status,
        };
        self.ended(Phase::Exited, status, written)
    }
}
