//! A terminal's session, and which of its groups is in the foreground.

use alloc::rc::Rc;

use linux_raw_sys::general::{CAP_SYS_ADMIN, SI_KERNEL, SIGCONT, SIGHUP, SIGTTIN, SIGTTOU};

use super::{Context, FIRST, Terminal, all};
use crate::task::signal::{self, Info};
use crate::{Errno, Result, task};

/// The current process's.
pub(super) fn controlling(cx: &Context) -> Option<Rc<Terminal>> {
    all(cx).into_iter().find(|terminal| terminal.is_controlling(cx))
}

/// The device number of the process's controlling terminal, and that terminal's foreground group.
pub fn of_process(process: &task::Process, cx: &Context) -> Option<(u64, i32)> {
    let terminal = all(cx).into_iter().find(|terminal| terminal.session.get() == process.session())?;
    Some((FIRST + terminal.number, terminal.foreground.get()))
}

impl task::ControllingTerminal for Terminal {
    fn note_leader_exit(&self, session: i32, cx: &task::Context) {
        // Another session may have taken it.
        if self.session.get() == session {
            self.release(Context::of(cx));
        }
    }
}

fn from_kernel(signal: u32) -> Info {
    Info::new(signal, SI_KERNEL.cast_signed(), [0, 0], 0)
}

impl Terminal {
    pub(super) fn is_controlling(&self, cx: &Context) -> bool {
        self.session.get() == cx.process().session()
    }

    pub(super) fn signal_foreground(&self, signal: u32, cx: &Context) {
        if self.foreground.get() != 0 {
            // The group may have ended.
            _ = signal::send_to_group(self.foreground.get(), from_kernel(signal), cx);
        }
    }

    /// Gives it to the current process's session. Root may take it from another by `force`.
    pub(super) fn control(self: &Rc<Self>, force: bool, cx: &Context) -> Result<()> {
        let process = cx.process();
        let is_free = self.session.get() == 0 || force && cx.credentials().can(CAP_SYS_ADMIN);
        if process.id != process.session() || !self.is_controlling(cx) && (!is_free || controlling(cx).is_some()) {
            return Err(Errno::EPERM);
        }
        if self.session.replace(process.id) != process.id {
            self.foreground.set(process.group());
            let terminal = Rc::downgrade(self);
            process.family.session.get().terminal.replace(Some(terminal));
        }
        Ok(())
    }

    /// `TIOCNOTTY`. A terminal belongs to a whole session, so only its leader can give it up.
    pub(super) fn give_up(&self, cx: &Context) -> Result<()> {
        (cx.process_id() == self.session.get()).then(|| self.release(cx)).ok_or(Errno::EPERM)
    }

    fn release(&self, cx: &Context) {
        [SIGHUP, SIGCONT].into_iter().for_each(|signal| self.signal_foreground(signal, cx));
        self.session.set(0);
        self.foreground.set(0);
    }

    /// The foreground hears of it when the leader ends.
    pub(super) fn hang_up_session(&self, cx: &Context) {
        if let Some(leader) = task::processes(cx).into_iter().find(|process| process.id == self.session.get()) {
            [SIGHUP, SIGCONT]
                .into_iter()
                .for_each(|signal| _ = signal::send_to_process(&leader, from_kernel(signal), cx));
        }
        self.release(cx);
    }

    pub(super) fn set_foreground(&self, group: i32, cx: &Context) -> Result<()> {
        self.check_foreground(SIGTTOU, cx).map_err(|error| if error == Errno::EIO { Errno::ENOTTY } else { error })?;
        match task::processes(cx).into_iter().find(|process| process.group() == group) {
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
    pub(super) fn check_foreground(&self, signal: u32, cx: &Context) -> Result<()> {
        let (thread, group) = (cx.thread(), cx.process().group());
        if !self.is_controlling(cx) || self.foreground.get() == group {
            Ok(())
        } else if thread.signals.blocked() & signal::bit(signal) != 0
            || thread.process.signals.action(signal, cx).ignores()
        {
            if signal == SIGTTIN { Err(Errno::EIO) } else { Ok(()) }
        } else if task::is_orphaned(group, cx) {
            Err(Errno::EIO)
        } else {
            signal::send_to_group(group, from_kernel(signal), cx).and(Err(Errno::RESTART))
        }
    }
}
