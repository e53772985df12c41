//! A terminal's `ioctl` requests.

use alloc::rc::Rc;

use linux_raw_sys::general::{
    O_ACCMODE, O_CLOEXEC, O_NOCTTY, O_NONBLOCK, SIGTTOU, TCIFLUSH, TCIOFF, TCIOFLUSH, TCION, TCOFLUSH, TCOOFF, TCOON,
    VSTART, VSTOP, termios, termios2,
};
use linux_raw_sys::ioctl::{
    FIONREAD, TCFLSH, TCGETA, TCGETS, TCGETS2, TCSBRK, TCSBRKP, TCSETA, TCSETAF, TCSETAW, TCSETS, TCSETS2, TCSETSF,
    TCSETSF2, TCSETSW, TCSETSW2, TCXONC, TIOCGPGRP, TIOCGPTN, TIOCGPTPEER, TIOCGSID, TIOCGWINSZ, TIOCNOTTY, TIOCOUTQ,
    TIOCSCTTY, TIOCSPGRP, TIOCSPTLCK, TIOCSWINSZ,
};

use super::{Context, Terminal};
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::platform::{Plain, plain};
use crate::{Errno, Result};

plain!(termios2);

/// Linux's `struct termio`, which has the lower halves of the flags, and the first of the keys.
#[derive(Clone, Copy)]
#[repr(C)]
struct Short {
    flags: [u16; 4],
    line: u8,
    keys: [u8; SHORT_KEYS],
    padding: u8,
}
plain!(Short);
const SHORT_KEYS: usize = 8;

impl Short {
    fn of(it: &termios2) -> Self {
        let flags = [it.c_iflag, it.c_oflag, it.c_cflag, it.c_lflag].map(|flags| flags.low_bits());
        Self { flags, line: it.c_line, keys: core::array::from_fn(|at| it.c_cc[at]), padding: 0 }
    }

    fn apply(self, to: &mut termios2) {
        for (to, low) in
            [&mut to.c_iflag, &mut to.c_oflag, &mut to.c_cflag, &mut to.c_lflag].into_iter().zip(self.flags)
        {
            *to = *to & !0xffff | u32::from(low);
        }
        to.c_line = self.line;
        to.c_cc[..SHORT_KEYS].copy_from_slice(&self.keys);
    }
}

fn answer<T: Plain>(argument: u64, value: T, cx: &Context) -> Result<usize> {
    UserPtr::new(argument).write(value, cx).map(|()| 0)
}

impl Terminal {
    pub(super) fn master_ioctl(self: &Rc<Self>, request: u32, argument: u64, cx: &Context) -> Result<usize> {
        let unread = self.line.read(cx).output.len().saturate::<i32>();
        match request {
            TCFLSH | TCXONC => self.control_master_flow(request, argument.low_bits::<u32>(), cx).map(|()| 0),
            TIOCGPTN => answer(argument, self.number.saturate::<u32>(), cx),
            TIOCSPTLCK => UserPtr::<i32>::new(argument).read(cx).map(|lock| self.is_locked.set(lock != 0)).map(|()| 0),
            TIOCGPTPEER => {
                let flags = argument.low_bits::<u32>();
                let slave = self.open_own_slave(flags & (O_ACCMODE | O_NONBLOCK), cx)?;
                if flags & O_NOCTTY == 0 {
                    _ = self.control(false, cx);
                }
                cx.descriptors().add(slave, flags & O_CLOEXEC != 0, cx).map(|descriptor| descriptor.saturate::<usize>())
            }
            FIONREAD => answer(argument, unread, cx),
            TIOCGPGRP => answer(argument, self.foreground.get(), cx),
            _ => self.ioctl(request, argument, cx),
        }
    }

    /// The master's input is the slave's output, and the other way round.
    fn control_master_flow(&self, request: u32, action: u32, cx: &Context) -> Result<()> {
        let keys = self.line.read(cx).settings().c_cc;
        match (request, action) {
            (TCFLSH, TCIFLUSH | TCIOFLUSH) => self.line.write(cx).output.clear(),
            (TCFLSH, TCOFLUSH) => {}
            (TCXONC, TCOOFF | TCOON) => self.line.write(cx).keys_are_suspended = action == TCOOFF,
            (TCXONC, TCIOFF) => _ = self.receive(&[keys[VSTOP as usize]], cx),
            (TCXONC, TCION) => _ = self.receive(&[keys[VSTART as usize]], cx),
            _ => return Err(Errno::EINVAL),
        }
        self.changed(cx);
        Ok(())
    }

    pub(super) fn slave_ioctl(self: &Rc<Self>, request: u32, argument: u64, cx: &Context) -> Result<usize> {
        let unread = self.line.read(cx).unread().saturate::<i32>();
        match request {
            _ if self.has_hung_up.get() => Err(Errno::EIO),
            FIONREAD => answer(argument, unread, cx),
            TIOCGPGRP | TIOCGSID | TIOCSPGRP | TIOCNOTTY if !self.is_controlling(cx) => Err(Errno::ENOTTY),
            TIOCGPGRP => answer(argument, self.foreground.get(), cx),
            TIOCGSID => answer(argument, self.session.get(), cx),
            TIOCSPGRP => self.set_foreground(UserPtr::new(argument).read(cx)?, cx).map(|()| 0),
            TIOCSCTTY => self.control(argument == 1, cx).map(|()| 0),
            TIOCNOTTY => self.give_up(cx).map(|()| 0),
            TCSETA | TCSETAW | TCSETAF | TCSETS | TCSETSW | TCSETSF | TCSETS2 | TCSETSW2 | TCSETSF2 | TCFLSH
            | TCXONC | TCSBRK | TCSBRKP => {
                self.check_foreground(SIGTTOU, cx).and_then(|()| self.ioctl(request, argument, cx))
            }
            _ => self.ioctl(request, argument, cx),
        }
    }

    /// Those that both ends have. Output reaches the master at once, so there is never any to wait for or discard.
    fn ioctl(&self, request: u32, argument: u64, cx: &Context) -> Result<usize> {
        let mut settings = self.line.read(cx).settings();
        // The older structure is the start of the newer.
        let is_old = matches!(request, TCGETS | TCSETS | TCSETSW | TCSETSF);
        let bytes = &mut settings.as_bytes_mut()[..if is_old { size_of::<termios>() } else { size_of::<termios2>() }];
        match (request, argument.low_bits::<u32>()) {
            (TCGETS | TCGETS2, _) => return UserPtr::new(argument).write_slice(bytes, cx).map(|()| 0),
            (TIOCGWINSZ, _) => return answer(argument, self.size.get(), cx),
            (TIOCOUTQ, _) => return answer(argument, 0, cx),
            (TCGETA, _) => return answer(argument, Short::of(&settings), cx),
            (TCSETA | TCSETAW | TCSETAF | TCSETS | TCSETSW | TCSETSF | TCSETS2 | TCSETSW2 | TCSETSF2, _) => {
                if matches!(request, TCSETA | TCSETAW | TCSETAF) {
                    UserPtr::<Short>::new(argument).read(cx)?.apply(&mut settings);
                } else {
                    UserPtr::new(argument).read_slice(bytes, cx)?;
                }
                if matches!(request, TCSETAF | TCSETSF | TCSETSF2) {
                    self.line.write(cx).discard_input();
                }
                self.line.write(cx).change(settings);
            }
            (TIOCSWINSZ, _) => self.resize(UserPtr::new(argument).read(cx)?, cx),
            (TCFLSH, TCIFLUSH | TCIOFLUSH) => self.line.write(cx).discard_input(),
            (TCXONC, action @ (TCOOFF | TCOON)) => self.line.write(cx).suspend(action == TCOOFF),
            (TCXONC, TCIOFF) => self.line.write(cx).show(settings.c_cc[VSTOP as usize]),
            (TCXONC, TCION) => self.line.write(cx).show(settings.c_cc[VSTART as usize]),
            (TCFLSH, TCOFLUSH) | (TCSBRK | TCSBRKP, _) => {}
            (TCFLSH | TCXONC, _) => return Err(Errno::EINVAL),
            _ => return Err(Errno::ENOTTY),
        }
        self.changed(cx);
        Ok(0)
    }
}
