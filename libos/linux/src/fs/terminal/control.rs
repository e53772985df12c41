//! A terminal's `ioctl` requests.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    O_ACCMODE, O_CLOEXEC, O_NOCTTY, O_NONBLOCK, SIGTTOU, TCIFLUSH, TCIOFF, TCIOFLUSH, TCION, TCOFLUSH, TCOOFF, TCOON,
    VSTART, VSTOP, termios, termios2,
};
use linux_raw_sys::ioctl::{
    FIONREAD, TCFLSH, TCGETS, TCGETS2, TCSBRK, TCSBRKP, TCSETS, TCSETS2, TCSETSF, TCSETSF2, TCSETSW, TCSETSW2, TCXONC,
    TIOCGPGRP, TIOCGPTN, TIOCGPTPEER, TIOCGSID, TIOCGWINSZ, TIOCNOTTY, TIOCOUTQ, TIOCSCTTY, TIOCSPGRP, TIOCSPTLCK,
    TIOCSWINSZ,
};

use super::Terminal;
use crate::user::{Plain, UserPtr};
use crate::{Errno, Result, descriptors};

crate::plain!(termios2);

fn answer<T: Plain>(argument: u64, value: T) -> Result<usize> {
    UserPtr::new(argument).write(value).map(|()| 0)
}

impl Terminal {
    pub(super) fn master_ioctl(self: &Rc<Self>, request: u32, argument: u64) -> Result<usize> {
        let unread = self.line.borrow().output.len() as i32;
        match request {
            TCFLSH | TCXONC => self.control_master_flow(request, argument as u32).map(|()| 0),
            TIOCGPTN => answer(argument, self.number as u32),
            TIOCSPTLCK => UserPtr::<i32>::new(argument).read().map(|lock| self.is_locked.set(lock != 0)).map(|()| 0),
            TIOCGPTPEER => {
                let flags = argument as u32;
                let slave = self.open_own_slave(flags & (O_ACCMODE | O_NONBLOCK))?;
                if flags & O_NOCTTY == 0 {
                    _ = self.control(false);
                }
                descriptors::add(slave, flags & O_CLOEXEC != 0).map(|descriptor| descriptor as usize)
            }
            FIONREAD => answer(argument, unread),
            TIOCGPGRP => answer(argument, self.foreground.get()),
            _ => self.ioctl(request, argument),
        }
    }

    /// The master's input is the slave's output, and the other way round.
    fn control_master_flow(&self, request: u32, action: u32) -> Result<()> {
        let keys = self.line.borrow().settings().c_cc;
        match (request, action) {
            (TCFLSH, TCIFLUSH | TCIOFLUSH) => self.line.borrow_mut().output.clear(),
            (TCFLSH, TCOFLUSH) => {}
            (TCXONC, TCOOFF | TCOON) => self.line.borrow_mut().keys_are_suspended = action == TCOOFF,
            (TCXONC, TCIOFF) => _ = self.receive(&[keys[VSTOP as usize]]),
            (TCXONC, TCION) => _ = self.receive(&[keys[VSTART as usize]]),
            _ => return Err(Errno::EINVAL),
        }
        self.changed();
        Ok(())
    }

    pub(super) fn slave_ioctl(&self, request: u32, argument: u64) -> Result<usize> {
        let unread = self.line.borrow().unread() as i32;
        match request {
            _ if self.has_hung_up.get() => Err(Errno::EIO),
            FIONREAD => answer(argument, unread),
            TIOCGPGRP | TIOCGSID | TIOCSPGRP | TIOCNOTTY if !self.is_controlling() => Err(Errno::ENOTTY),
            TIOCGPGRP => answer(argument, self.foreground.get()),
            TIOCGSID => answer(argument, self.session.get()),
            TIOCSPGRP => self.set_foreground(UserPtr::new(argument).read()?).map(|()| 0),
            TIOCSCTTY => self.control(argument == 1).map(|()| 0),
            TIOCNOTTY => self.give_up().map(|()| 0),
            TCSETS | TCSETSW | TCSETSF | TCSETS2 | TCSETSW2 | TCSETSF2 | TCFLSH | TCXONC | TCSBRK | TCSBRKP => {
                self.check_foreground(SIGTTOU).and_then(|()| self.ioctl(request, argument))
            }
            _ => self.ioctl(request, argument),
        }
    }

    /// Those that both ends have. Output reaches the master at once, so there is never any to wait for or discard.
    fn ioctl(&self, request: u32, argument: u64) -> Result<usize> {
        let mut settings = self.line.borrow().settings();
        // The older structure is the start of the newer.
        let is_old = matches!(request, TCGETS | TCSETS | TCSETSW | TCSETSF);
        let bytes = &mut settings.as_bytes_mut()[..if is_old { size_of::<termios>() } else { size_of::<termios2>() }];
        match (request, argument as u32) {
            (TCGETS | TCGETS2, _) => return UserPtr::new(argument).write_slice(bytes).map(|()| 0),
            (TIOCGWINSZ, _) => return answer(argument, self.size.get()),
            (TIOCOUTQ, _) => return answer(argument, 0),
            (TCSETS | TCSETSW | TCSETSF | TCSETS2 | TCSETSW2 | TCSETSF2, _) => {
                UserPtr::new(argument).read_slice(bytes)?;
                if matches!(request, TCSETSF | TCSETSF2) {
                    self.line.borrow_mut().discard_input();
                }
                self.line.borrow_mut().change(settings);
            }
            (TIOCSWINSZ, _) => self.resize(UserPtr::new(argument).read()?),
            (TCFLSH, TCIFLUSH | TCIOFLUSH) => self.line.borrow_mut().discard_input(),
            (TCXONC, action @ (TCOOFF | TCOON)) => self.line.borrow_mut().suspend(action == TCOOFF),
            (TCXONC, TCIOFF) => self.line.borrow_mut().show(settings.c_cc[VSTOP as usize]),
            (TCXONC, TCION) => self.line.borrow_mut().show(settings.c_cc[VSTART as usize]),
            (TCFLSH, TCOFLUSH) | (TCSBRK | TCSBRKP, _) => {}
            (TCFLSH | TCXONC, _) => return Err(Errno::EINVAL),
            _ => return Err(Errno::ENOTTY),
        }
        self.changed();
        Ok(0)
    }
}
