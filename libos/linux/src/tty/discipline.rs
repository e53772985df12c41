//! What lies between a terminal's keyboard and screen and the program: Linux's `n_tty`, without the waiting.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    B38400, CBAUD, CBAUDEX, CREAD, CS8, CSIZE, ECHO, ECHOCTL, ECHOE, ECHOK, ECHOKE, ECHONL, ECHOPRT, EXTPROC, IBSHIFT,
    ICANON, ICRNL, IEXTEN, IGNCR, INLCR, ISIG, ISTRIP, IUCLC, IUTF8, IXANY, IXON, NOFLSH, OCRNL, OLCUC, ONLCR, ONLRET,
    ONOCR, OPOST, PARENB, PARMRK, SIGINT, SIGQUIT, SIGTSTP, TABDLY, VEOF, VEOL, VEOL2, VERASE, VINTR, VKILL, VLNEXT,
    VMIN, VQUIT, VREPRINT, VSTART, VSTOP, VSUSP, VTIME, VWERASE, XTABS, termios2,
};

/// Both as on Linux. A line may have one byte more: its end.
const MOST_INPUT: usize = 4095;
const MOST_OUTPUT: usize = 64 << 10;

/// What the codes of `CBAUD` stand for, and then those with `CBAUDEX`.
const SPEEDS: [u32; 31] = [
    0, 50, 75, 110, 134, 150, 200, 300, 600, 1200, 1800, 2400, 4800, 9600, 19_200, 38_400, 57_600, 115_200, 230_400,
    460_800, 500_000, 576_000, 921_600, 1_000_000, 1_152_000, 1_500_000, 2_000_000, 2_500_000, 3_000_000, 3_500_000,
    4_000_000,
];

/// `CBAUDEX` alone says that the speed is `given` as a number.
fn speed(code: u32, given: u32) -> u32 {
    match code & CBAUD {
        CBAUDEX => given,
        code => SPEEDS[(code & !CBAUDEX) as usize + if code & CBAUDEX == 0 { 0 } else { 15 }],
    }
}

pub struct Discipline {
    settings: termios2,
    /// What a read may take. None is the end of a line that Ctrl-D ended.
    input: VecDeque<Option<u8>>,
    /// In canonical mode, how much of `input` each line takes up, and the line that is being typed.
    lines: VecDeque<usize>,
    typed: Vec<u8>,
    typed_from_column: usize,
    next_is_literal: bool,
    pub output: VecDeque<u8>,
    column: usize,
    /// By Ctrl-S, or by `tcflow`.
    pub is_stopped: bool,
    /// By `tcflow`, which no key undoes.
    is_suspended: bool,
    /// By `tcflow` on the master.
    pub keys_are_suspended: bool,
    /// With `ECHOPRT`, erased characters are shown between `\` and `/`.
    is_erasing: bool,
}

impl Default for Discipline {
    fn default() -> Self {
        let settings = termios2 {
            c_iflag: ICRNL | IXON,
            c_oflag: OPOST | ONLCR,
            c_cflag: B38400 | CS8 | CREAD,
            c_lflag: ISIG | ICANON | ECHO | ECHOE | ECHOK | ECHOCTL | ECHOKE | IEXTEN,
            c_line: 0,
            c_cc: *b"\x03\x1c\x7f\x15\x04\0\x01\0\x11\x13\x1a\0\x12\x0f\x17\x16\0\0\0",
            c_ispeed: 38400,
            c_ospeed: 38400,
        };
        let (input, lines, typed, output) = Default::default();
        Self {
            settings,
            input,
            lines,
            typed,
            typed_from_column: 0,
            next_is_literal: false,
            output,
            column: 0,
            is_stopped: false,
            is_suspended: false,
            keys_are_suspended: false,
            is_erasing: false,
        }
    }
}

impl Discipline {
    pub fn settings(&self) -> termios2 {
        self.settings
    }

    pub fn change(&mut self, mut settings: termios2) {
        let was_canonical = self.is_canonical();
        // A pseudo-terminal has no other kind of line, and says so.
        settings.c_cflag = settings.c_cflag & !(CSIZE | PARENB) | CS8 | CREAD;
        settings.c_ospeed = speed(settings.c_cflag, settings.c_ospeed);
        settings.c_ispeed = match settings.c_cflag >> IBSHIFT & CBAUD {
            0 => settings.c_ospeed,
            code => speed(code, settings.c_ispeed),
        };
        self.settings = settings;
        if settings.c_iflag & IXON == 0 {
            self.resume();
        }
        if was_canonical != self.is_canonical() {
            self.input.extend(self.typed.drain(..).map(Some));
            self.lines = (!was_canonical && !self.input.is_empty()).then_some(self.input.len()).into_iter().collect();
            (self.next_is_literal, self.is_erasing) = (false, false);
        }
    }

    /// With `EXTPROC`, whoever holds the master edits the lines.
    fn is_canonical(&self) -> bool {
        self.has(ICANON) && !self.has(EXTPROC)
    }

    fn resume(&mut self) {
        self.is_stopped = self.is_suspended;
    }

    pub fn suspend(&mut self, is_suspended: bool) {
        if core::mem::replace(&mut self.is_suspended, is_suspended) != is_suspended {
            self.resume();
        }
    }

    /// A local mode.
    pub fn has(&self, flags: u32) -> bool {
        self.settings.c_lflag & flags == flags
    }

    /// `VMIN` and `VTIME`.
    pub fn least_and_tenths(&self) -> (usize, u8) {
        (self.settings.c_cc[VMIN as usize].into(), self.settings.c_cc[VTIME as usize])
    }

    fn is(&self, byte: u8, key: u32) -> bool {
        byte != 0 && byte == self.settings.c_cc[key as usize]
    }

    /// A line that is too long loses its tail, but can still be edited and ended.
    pub fn takes_input(&self) -> bool {
        let has_room = self.input.len() + self.typed.len() < MOST_INPUT || self.is_canonical() && self.input.is_empty();
        has_room && !self.keys_are_suspended
    }

    /// Takes a byte from the keyboard. Returns the signal that it stands for, if any.
    pub fn receive(&mut self, mut byte: u8) -> Option<u32> {
        let modes = self.settings.c_iflag;
        byte &= if modes & ISTRIP != 0 { 0x7f } else { 0xff };
        if modes & IUCLC != 0 && self.has(IEXTEN) {
            byte.make_ascii_lowercase();
        }
        if self.has(EXTPROC) {
            self.input.push_back(Some(byte));
            return None;
        }
        if core::mem::take(&mut self.next_is_literal) {
            self.add(byte);
            return None;
        }
        if modes & IXON != 0 && (self.is(byte, VSTART) || self.is(byte, VSTOP)) {
            self.is_stopped = self.is_suspended || !self.is(byte, VSTART);
            return None;
        }
        let signals = [(VINTR, SIGINT), (VQUIT, SIGQUIT), (VSUSP, SIGTSTP)];
        if let Some((_, signal)) = signals.into_iter().find(|&(key, _)| self.has(ISIG) && self.is(byte, key)) {
            if !self.has(NOFLSH) {
                self.discard_input();
                self.output.clear();
            }
            self.resume();
            self.echo(byte);
            return Some(signal);
        }
        if modes & IXANY != 0 {
            self.resume();
        }
        match byte {
            b'\r' if modes & IGNCR != 0 => {}
            b'\r' if modes & ICRNL != 0 && !self.has(ICANON) => {
                self.input.push_back(Some(b'\n'));
                self.echo_plainly(b"\n");
            }
            b'\r' if modes & ICRNL != 0 => self.edit(b'\n'),
            b'\n' if modes & INLCR != 0 => self.edit(b'\r'),
            _ => self.edit(byte),
        }
        None
    }

    fn edit(&mut self, byte: u8) {
        let is_extended = |key| self.has(IEXTEN) && self.is(byte, key);
        if !self.has(ICANON) {
            self.add(byte);
        } else if self.is(byte, VERASE) {
            self.erase(byte);
        } else if is_extended(VWERASE) {
            let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
            for wanted in [false, true] {
                while self.typed.last().is_some_and(|last| is_word(last) == wanted) {
                    self.erase(byte);
                }
            }
        } else if self.is(byte, VKILL) {
            self.kill(byte);
        } else if is_extended(VLNEXT) {
            self.next_is_literal = true;
            self.finish_erasing();
            self.echo_plainly(if self.has(ECHOCTL) { b"^\x08" } else { b"" });
        } else if is_extended(VREPRINT) && self.has(ECHO) {
            self.finish_erasing();
            self.echo(byte);
            self.show(b'\n');
            self.typed_from_column = self.column;
            self.typed.clone().into_iter().for_each(|byte| self.echo(byte));
        } else if byte == b'\n' {
            if self.has(ECHO) || self.has(ECHONL) {
                self.show(byte);
            }
            self.end_line(Some(byte));
        } else if self.is(byte, VEOF) {
            self.end_line(None);
        } else if self.is(byte, VEOL) || is_extended(VEOL2) {
            self.echo(byte);
            self.end_line(Some(byte));
        } else {
            self.add(byte);
        }
    }

    fn add(&mut self, byte: u8) {
        self.finish_erasing();
        if self.typed.is_empty() {
            self.typed_from_column = self.column;
        }
        self.echo(byte);
        // `PARMRK` would mark an error with this byte.
        for _ in 0..=u8::from(byte == 0xff && self.settings.c_iflag & PARMRK != 0) {
            if !self.has(ICANON) {
                self.input.push_back(Some(byte));
            } else if self.typed.len() < MOST_INPUT {
                self.typed.push(byte);
            }
        }
    }

    fn end_line(&mut self, end: Option<u8>) {
        self.lines.push_back(self.typed.len() + 1);
        self.input.extend(self.typed.drain(..).map(Some).chain([end]));
    }

    fn is_continuation(&self, byte: u8) -> bool {
        self.settings.c_iflag & IUTF8 != 0 && byte & 0xc0 == 0x80
    }

    /// The column after `byte` has been echoed at `column`.
    fn column_after(&self, column: usize, byte: u8) -> usize {
        match byte {
            b'\t' => (column + 1).next_multiple_of(8),
            _ if byte.is_ascii_control() => column + if self.has(ECHOCTL) { 2 } else { 0 },
            _ => column + usize::from(!self.is_continuation(byte)),
        }
    }

    /// Removes the last character. `key` asked for that.
    fn erase(&mut self, key: u8) {
        let Some(at) = self.typed.iter().rposition(|&byte| !self.is_continuation(byte)) else {
            return self.typed.clear();
        };
        let character = self.typed.split_off(at);
        let erased = character[0];
        if self.has(ECHO | ECHOPRT) {
            if !core::mem::replace(&mut self.is_erasing, true) {
                self.show(b'\\');
            }
            character.into_iter().for_each(|byte| self.echo(byte));
            if self.typed.is_empty() {
                self.finish_erasing();
            }
            return;
        }
        if self.is(key, VERASE) && !self.has(ECHOE) {
            return self.echo(key);
        }
        // Only a tab's width depends on where it was.
        let before = if erased == b'\t' { &self.typed[..] } else { &[] };
        let start = before.iter().fold(self.typed_from_column, |column, &byte| self.column_after(column, byte));
        for _ in start..self.column_after(start, erased) {
            self.echo_plainly(if erased == b'\t' { b"\x08" } else { b"\x08 \x08" });
        }
    }

    fn finish_erasing(&mut self) {
        if self.has(ECHO) && core::mem::take(&mut self.is_erasing) {
            self.show(b'/');
        }
    }

    fn kill(&mut self, key: u8) {
        if self.has(ECHOE | ECHOK | ECHOKE) {
            while !self.typed.is_empty() {
                self.erase(key);
            }
        } else if !core::mem::take(&mut self.typed).is_empty() {
            self.finish_erasing();
            self.echo(key);
            self.echo_plainly(if self.has(ECHOK) { b"\n" } else { b"" });
        }
    }

    fn echo(&mut self, byte: u8) {
        if self.has(ECHOCTL) && byte.is_ascii_control() && byte != b'\t' {
            self.echo_plainly(&[b'^', byte ^ 0x40]);
        } else {
            self.echo_plainly(&[byte]);
        }
    }

    fn echo_plainly(&mut self, bytes: &[u8]) {
        if self.has(ECHO) {
            bytes.iter().for_each(|&byte| self.show(byte));
        }
    }

    pub fn takes_output(&self) -> bool {
        self.output.len() < MOST_OUTPUT && !self.is_stopped
    }

    /// Sends a byte to the screen. An echo that nobody reads is lost in the end.
    pub fn show(&mut self, byte: u8) {
        let modes = if self.settings.c_oflag & OPOST != 0 { self.settings.c_oflag } else { 0 };
        let next_stop = self.column_after(self.column, b'\t');
        let byte = if modes & OLCUC != 0 { byte.to_ascii_uppercase() } else { byte };
        let (bytes, column): (&[u8], _) = match byte {
            _ if self.output.len() >= 2 * MOST_OUTPUT => return,
            b'\n' if modes & ONLCR != 0 => (b"\r\n", 0),
            b'\r' if modes & ONOCR != 0 && self.column == 0 => return,
            b'\n' | b'\r' if byte == b'\n' || modes & OCRNL != 0 => {
                (b"\n", if modes & ONLRET != 0 { 0 } else { self.column })
            }
            b'\r' => (b"\r", 0),
            b'\t' if modes & TABDLY == XTABS => (&b"        "[..next_stop - self.column], next_stop),
            b'\t' => (b"\t", next_stop),
            8 => (&[byte], self.column.saturating_sub(1)),
            _ if byte.is_ascii_control() => (&[byte], self.column),
            _ => (&[byte], self.column_after(self.column, byte)),
        };
        self.output.extend(bytes);
        self.column = column;
    }

    pub fn discard_input(&mut self) {
        (self.input, self.lines, self.typed, self.next_is_literal, self.is_erasing) = Default::default();
    }

    /// How many bytes wait to be read.
    pub fn unread(&self) -> usize {
        self.input.iter().flatten().count()
    }

    /// Whether `poll` calls it readable.
    pub fn is_readable(&self) -> bool {
        match self.least_and_tenths() {
            (least @ 1.., 0) if !self.has(ICANON) => self.input.len() >= least,
            _ => !self.input.is_empty(),
        }
    }

    /// What the next read would give, if there is any input. That is nothing at all after a lone Ctrl-D.
    pub fn peek(&self) -> Option<Vec<u8>> {
        if self.is_lone_end_of_file() {
            return Some(Vec::new());
        }
        let length = self.lines.front().copied().unwrap_or(self.input.len());
        (length != 0).then(|| self.input.range(..length).flatten().copied().collect())
    }

    /// How a master that edits the lines itself passes on Ctrl-D.
    fn is_lone_end_of_file(&self) -> bool {
        self.has(ICANON | EXTPROC) && self.input == [Some(self.settings.c_cc[VEOF as usize])]
    }

    /// A read has taken this many of the bytes that [`Self::peek`] gave.
    pub fn consume(&mut self, mut count: usize) {
        count += usize::from(self.is_lone_end_of_file());
        let length = self.lines.front().copied().unwrap_or(self.input.len());
        let taken = self.input.range(..length).take_while(|byte| {
            let fits = byte.is_none() || count != 0;
            count -= usize::from(fits && byte.is_some());
            fits
        });
        let taken = taken.count();
        self.input.drain(..taken);
        match self.lines.front_mut() {
            Some(line) if *line > taken => *line -= taken,
            _ => drop(self.lines.pop_front()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn any_keys_in_any_modes_leave_input_that_can_be_read_to_its_end(steps: Vec<([u32; 3], Vec<u8>, u8)>) {
            let mut it = Discipline::default();
            for ([c_iflag, c_oflag, c_lflag], keys, wanted) in steps {
                it.change(termios2 { c_iflag, c_oflag, c_lflag, ..it.settings });
                for key in keys {
                    if it.takes_input() {
                        it.receive(key);
                    }
                }
                it.consume(it.peek().map_or(0, |bytes| bytes.len().min(wanted.into())));
                prop_assert!(it.input.len() + it.typed.len() <= MOST_INPUT + 1);
                prop_assert!(!it.is_canonical() || it.lines.iter().sum::<usize>() == it.input.len());
            }
            (0..=MOST_INPUT).for_each(|_| it.consume(it.peek().map_or(0, |bytes| bytes.len())));
            prop_assert_eq!(it.peek(), None);
        }
    }
}
