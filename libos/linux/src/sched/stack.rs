//! The stacks on which the library OS runs for each thread.

use alloc::vec::Vec;
use core::cell::Cell;

use super::{Context, Lock};
use crate::Result;

/// The default is the one that the guest started on.
#[derive(Clone, Copy, Default)]
pub struct Stack {
    pub(super) top: u64,
    /// The serial number of a host process that has it mapped.
    mapped_in: Option<u64>,
}

#[derive(Default)]
pub struct Stacks {
    /// Those of threads that have ended. The first `trimmed` of them hold no memory.
    spare: Lock<Vec<Stack>>,
    trimmed: Cell<usize>,
    in_use: Cell<usize>,
}

impl Stacks {
    pub fn in_use(&self) -> usize {
        self.in_use.get()
    }

    /// How many spare ones hold memory.
    pub fn idle(&self, cx: &Context) -> usize {
        self.spare.read(cx).len() - self.trimmed.get()
    }

    /// Hands over the tops of those, to have their memory taken.
    pub fn trim(&self, cx: &Context, take: impl FnOnce(&mut dyn Iterator<Item = u64>)) {
        let spare = self.spare.read(cx);
        take(&mut spare[self.trimmed.replace(spare.len())..].iter().map(|stack| stack.top));
    }
}

impl Stack {
    pub(crate) fn take(cx: &Context) -> Result<Self> {
        let stacks = &cx.sched().stacks;
        let spare = stacks.spare.write(cx).pop();
        stacks.trimmed.update(|count| count.min(stacks.spare.read(cx).len()));
        let stack = spare.map_or_else(|| cx.platform().new_stack().map(|top| Self { top, mapped_in: None }), Ok)?;
        stacks.in_use.update(|count| count + 1);
        Ok(stack)
    }

    pub(crate) fn give_back(self, cx: &Context) {
        let stacks = &cx.sched().stacks;
        stacks.spare.write(cx).push(self);
        stacks.in_use.update(|count| count - 1);
    }

    pub(super) fn mapped(self, cx: &Context) -> Result<Self> {
        let here = Some(cx.vcpu().host.serial);
        if self.top != 0 && self.mapped_in != here {
            cx.platform().map_stack(self.top)?;
        }
        Ok(Self { mapped_in: here, ..self })
    }

    /// For a thread of this host process.
    pub(crate) fn take_mapped(cx: &Context) -> Result<Self> {
        let stack = Self::take(cx)?;
        stack.mapped(cx).inspect_err(|_| stack.give_back(cx))
    }
}
