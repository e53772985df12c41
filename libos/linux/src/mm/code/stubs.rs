//! Little pieces of our code among the program's, within reach of a five-byte jump.

use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ};

use crate::memory::PAGE;
use crate::memory::user::{UserPtr, read_or_zeroes};
use crate::mm::space::protect_without_rewriting;
use crate::mm::{AddressSpace, Context, Place, READ_WRITE, Request};
use crate::sched::Lock;

const REACH: u64 = 1 << 30;
pub const CODE: u32 = PROT_READ | PROT_EXEC;
pub const JUMP: usize = 5;

/// What is left of each page of stubs.
#[derive(Clone, Default)]
pub struct Stubs(Lock<Vec<Range<u64>>>);

/// Code for a known address.
#[derive(Clone)]
pub struct Code {
    start: u64,
    pub bytes: Vec<u8>,
}

impl Code {
    pub fn at(start: u64) -> Self {
        Self { start, bytes: Vec::new() }
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn add(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend(bytes);
        self
    }

    /// Adds the distance to `target` from the end of an instruction that has `more` bytes after it.
    pub fn distance(self, target: u64, more: usize) -> Option<Self> {
        let distance = i32::try_from(target.wrapping_sub(self.end() + 4 + more as u64).cast_signed()).ok()?;
        Some(self.add(&distance.to_le_bytes()))
    }

    pub fn jump(self, target: u64) -> Option<Self> {
        self.add(&[0xe9]).distance(target, 0)
    }

    pub fn far_jump(self, target: u64) -> Self {
        self.add(&[0xff, 0x25, 0, 0, 0, 0]).add(&target.to_le_bytes())
    }

    /// Fills it up to `length` bytes with breakpoints.
    pub fn pad(mut self, length: usize) -> Self {
        self.bytes.resize(length, 0xcc);
        self
    }

    /// Whether the tender would refuse it, between the bytes that it will have around it.
    fn is_forbidden(&self, cx: &Context) -> bool {
        let bytes =
            [&read_or_zeroes::<2>(self.start - 2, cx)[..], &self.bytes, &read_or_zeroes::<2>(self.end(), cx)].concat();
        solo5_abi::key_instruction::find(&bytes).is_some()
    }

    /// Writes it, and leaves its pages with `rights`, or only readable if the tender won't have them as code.
    pub fn write(&self, rights: u32, cx: &Context) -> Option<()> {
        let pages = self.start & !(PAGE - 1)..self.end().next_multiple_of(PAGE);
        cx.address_space().make_own(&pages, cx).ok()?;
        protect_without_rewriting(&pages, READ_WRITE, cx).ok()?;
        let written = UserPtr::new(self.start).write_slice(&self.bytes, cx);
        protect_without_rewriting(&pages, rights, cx).ok().and(written.ok())
    }

    /// The same among code that may have been translated.
    pub fn patch(&self, space: &AddressSpace, rights: u32, cx: &Context) -> Option<()> {
        space.patches.translations.note_change(&(self.start..self.end()), cx);
        self.write(rights, cx)
    }
}

impl Stubs {
    /// Adds the stub that `make` gives for an address, and writes the code for `site` that it gives with it. That takes
    /// the place of one instruction, so no thread can be in the middle of it.
    pub fn divert(
        &self,
        space: &AddressSpace,
        site: u64,
        site_rights: u32,
        cx: &mut Context,
        make: impl Fn(u64) -> Option<(Code, Code)>,
    ) -> Option<()> {
        self.add(space, site, cx, make)?.1.patch(space, site_rights, cx)
    }

    /// Only adds the stub. Returns its address, and the code for the site.
    pub fn add(
        &self,
        space: &AddressSpace,
        site: u64,
        cx: &mut Context,
        make: impl Fn(u64) -> Option<(Code, Code)>,
    ) -> Option<(u64, Code)> {
        /// A distance may happen to hold forbidden bytes. At another address it is a different one.
        const SHIFTS: [u64; 3] = [0, 16, 272];
        const ROOM: u64 = 272 + 64;
        let is_near = |free: &Range<u64>| free.start.abs_diff(site) < REACH && free.end - free.start >= ROOM;
        let found = self.0.read(cx).iter().position(is_near);
        let index = found.or_else(|| self.add_page(space, site, cx))?;
        let free = self.0.read(cx)[index].start;
        let mut attempts = SHIFTS.iter().filter_map(|shift| make(free + shift));
        let (stub, patch) = attempts.find(|(stub, patch)| !stub.is_forbidden(cx) && !patch.is_forbidden(cx))?;
        stub.patch(space, CODE, cx)?;
        self.0.write(cx)[index].start = stub.end().next_multiple_of(16);
        Some((stub.start, patch))
    }

    fn add_page(&self, space: &AddressSpace, site: u64, cx: &mut Context) -> Option<usize> {
        let near = (site & !(PAGE - 1)).saturating_sub(REACH - PAGE).max(1 << 20)..site + REACH / 2;
        let among_others = space.find_free(space.floor.get().max(near.start)..near.end, PAGE, cx);
        let start = among_others.or_else(|| space.find_free(near, PAGE, cx))?;
        space.map(Request { label: "[stubs]", ..Request::anonymous(Place::Exactly(start), PAGE, CODE) }, cx).ok()?;
        let mut pages = self.0.write(cx);
        pages.push(start..start + PAGE);
        Some(pages.len() - 1)
    }

    pub fn forget(&self, range: &Range<u64>, cx: &Context) {
        self.0.write(cx).retain(|free| !range.contains(&(free.end - 1)));
    }
}
