//! A terminal's session, and which of its groups is in the foreground.

use alloc::rc::Rc;

use linux_raw_sys::general::{CAP_SYS_ADMIN, SI_KERNEL, SIGCONT, SIGHUP, SIGTTIN, SIGTTOU};

use super::{FIRST, Terminal, all};
use crate::signal::{self, Info};
use crate::{Errno, Result, task};

/// The current process's.
pub(super) fn controlling() -> Option<Rc<Terminal>> {
    all().into_iter().find(|terminal| terminal.is_controlling())
}

impl task::Process {
    /// The device number of its controlling terminal, and that terminal's foreground group.
    pub fn terminal(&self) -> Option<(u64, i32)> {
        let terminal = all().into_iter().find(|terminal| terminal.session.get() == self.session())?;
        Some((FIRST + terminal.number, terminal.foreground.get()))
    }
}

/// The process that leads `session` has ended.
pub fn on_leader_exit(session: i32) {
    all().into_iter().filter(|terminal| terminal.session.get() == session).for_each(|terminal| terminal.release());
}

fn from_kernel(signal: u32) -> Info {
    Info::new(signal, SI_KERNEL as i32, [0, 0], 0)
}

impl Terminal {
    pub(super) fn is_controlling(&self) -> bool {
        self.session.get() == task::process().session()
    }

    pub(super) fn signal_foreground(&self, signal: u32) {
        if self.foreground.get() != 0 {
            // The group may have ended.
            _ = signal::send_to_group(self.foreground.get(), from_kernel(signal));
        }
    }

    /// Gives it to the current process's session. Root may take it from another by `force`.
    pub(super) fn control(&self, force: bool) -> Result<()> {
        let process = task::process();
        let is_free = self.session.get() == 0 || force && task::credentials().can(CAP_SYS_ADMIN);
        if process.id != process.session() || !self.is_controlling() && (!is_free || controlling().is_some()) {
            return Err(Errno::EPERM);
        }
        if self.session.replace(process.id) != process.id {
            self.foreground.set(process.group());
        }
        Ok(())
    }

    /// `TIOCNOTTY`. A terminal belongs to a whole session, so only its leader can give it up.
    pub(super) fn give_up(&self) -> Result<()> {
        (task::process().id == self.session.get()).then(|| self.release()).ok_or(Errno::EPERM)
    }

    fn release(&self) {
        [SIGHUP, SIGCONT].into_iter().for_each(|signal| self.signal_foreground(signal));
        self.session.set(0);
        self.foreground.set(0);
    }

    /// The foreground hears of it when the leader ends.
    pub(super) fn hang_up_session(&self) {
        if let Some(leader) = task::processes().into_iter().find(|process| process.id == self.session.get()) {
            [SIGHUP, SIGCONT].into_iter().for_each(|signal| _ = signal::send_to_process(&leader, from_kernel(signal)));
        }
        self.release();
    }

    pub(super) fn set_foreground(&self, group: i32) -> Result<()> {
        self.check_foreground(SIGTTOU).map_err(|error| if error == Errno::EIO { Errno::ENOTTY } else { error })?;
        match task::processes().into_iter().find(|process| process.group() == group) {
            _ if group < 0 => Err(Errno::EINVAL),
            None => Err(Errno::ESRCH),
            Some(member) if member.session() != self.session.get() => Err(Errno::EPERM),
            Some(_) => {
                self.foreground.set(group);
                Ok(())
            }
        }
    }

    /// Stops a group that uses its terminal from the background, with `signal`.
    pub(super) fn check_foreground(&self, signal: u32) -> Result<()> {
        let (thread, group) = (task::thread(), task::process().group());
        if !self.is_controlling() || self.foreground.get() == group {
            Ok(())
        } else if thread.signals.blocked() & signal::bit(signal) != 0 || thread.process.signals.action(signal).ignores()
        {
            if signal == SIGTTIN { Err(Errno::EIO) } else { Ok(()) }
        } else if task::is_orphaned(group) {
            Err(Errno::EIO)
        } else {
            signal::send_to_group(group, from_kernel(signal)).and(Err(Errno::RESTART))
        }
    }
}
