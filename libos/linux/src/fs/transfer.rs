//! Moving bytes: in steps, and from one open file to another without a visit to the program's memory.

use linux_raw_sys::ioctl::FIONREAD;

use super::Context;
use crate::fs::file::OpenFile;
use crate::fs::filesystem::Loan;
use crate::fs::regular::RegularFile;
use crate::memory::user::{Sink, Source, UserPtr};
use crate::memory::{PAGE_SIZE, Page};
use crate::platform::convert::Integer;
use crate::{Errno, Result};

/// Pages are written this many bytes at a time, so that a socket can make whole segments of them.
const GATHERED: usize = 64 << 10;

/// Calls `step` with the count so far until that reaches `length`, or a step moves nothing. An error counts only if
/// nothing has been moved: else the caller meets it in its next call.
pub fn in_steps(length: usize, mut step: impl FnMut(usize) -> Result<usize>) -> Result<usize> {
    let mut done = 0;
    while done < length {
        match step(done) {
            Ok(moved @ 1..) => done += moved,
            Err(error) if done == 0 => return Err(error),
            _ => break,
        }
    }
    Ok(done)
}

/// The `ioctl` of a file that knows only how many bytes wait to be read.
pub fn answer_unread(
    request: u32,
    argument: u64,
    cx: &mut Context,
    unread: impl FnOnce(&mut Context) -> Result<usize>,
) -> Result<usize> {
    if request == FIONREAD {
        UserPtr::new(argument).write(unread(cx)?.low_bits::<i32>(), cx).map(|()| 0)
    } else {
        Err(Errno::ENOTTY)
    }
}

/// An open file, and the offset to use in place of its own position.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub open: &'a OpenFile,
    pub offset: Option<u64>,
}

impl End<'_> {
    pub fn read(self, to: &mut Sink, cx: &mut Context) -> Result<usize> {
        match self.offset {
            Some(offset) => self.open.file.read_at(self.open, to, offset, cx),
            None => self.open.file.read(self.open, to, cx),
        }
    }

    pub fn write(self, from: &mut Source, cx: &mut Context) -> Result<usize> {
        match self.offset {
            Some(offset) => self.open.file.write_at(self.open, from, offset, cx),
            None => self.open.file.write(self.open, from, cx),
        }
    }

    fn write_loan(self, loan: &Loan, cx: &mut Context) -> Result<usize> {
        let data = &mut Source::slice(loan.bytes());
        match (loan, self.offset) {
            (Loan::Cache(buffer, _), None) => self.open.file.write_shared(self.open, data, buffer, cx),
            _ => self.write(data, cx),
        }
    }

    pub fn after(self, count: usize) -> Self {
        Self { offset: self.offset.map(|offset| offset + count as u64), ..self }
    }

    /// Reads up to a page into a page of its own.
    pub fn read_page(self, length: usize, cx: &mut Context) -> Result<(Page, usize)> {
        let page = Page::new(cx)?;
        // SAFETY: nobody else has the page.
        let count = self.read(&mut Sink::slice(unsafe { &mut (&mut *page.as_ptr())[..length.min(PAGE_SIZE)] }), cx)?;
        Ok((page, count))
    }

    fn lend(self, length: usize, cx: &mut Context) -> Result<Loan> {
        match (self.open.downcast::<RegularFile>(), self.offset) {
            (Some(file), Some(offset)) => file.lend(self.open, offset, length, cx),
            _ => self.read_page(length, cx).map(|(page, count)| Loan::Page(page, 0..count)),
        }
    }
}

/// Copies until `to` takes less than it is given. `from` must have an offset, since what isn't taken is read again.
pub fn copy(from: End, to: End, length: usize, cx: &mut Context) -> Result<usize> {
    let mut is_full = false;
    in_steps(length, |done| {
        if is_full {
            return Ok(0);
        }
        let first = from.after(done).lend(length - done, cx)?;
        let (mut lent, to) = (first.bytes().len(), to.after(done));
        let written = match lent {
            0 => 0,
            _ if lent >= GATHERED.min(length - done) || lent >= GATHERED / 4 && matches!(first, Loan::Cache(..)) => {
                to.write_loan(&first, cx)?
            }
            _ => {
                let mut loans = alloc::vec![first];
                while lent < GATHERED.min(length - done)
                    && let Ok(loan) = from.after(done + lent).lend(length - done - lent, cx)
                    && !loan.bytes().is_empty()
                {
                    lent += loan.bytes().len();
                    loans.push(loan);
                }
                Source::gather(loans.iter().map(Loan::bytes), |source| to.write(source, cx))?
            }
        };
        is_full = written < lent;
        Ok(written)
    })
}
