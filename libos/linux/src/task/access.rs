//! How a thread's credentials change, and what they let it do to other processes.

use alloc::rc::Rc;

use linux_raw_sys::general::{CAP_SYS_NICE, CAP_SYS_PTRACE};

use super::personality::Personality;
use super::{Context, Process, Thread};
use crate::security::Credentials;

impl Thread {
    /// A process that comes to act as someone else may know secrets, so it stops being dumpable.
    pub fn change_credentials(&self, edit: impl FnOnce(&mut Credentials)) {
        let old = self.credentials.get();
        let mut new = Credentials::clone(&old);
        edit(&mut new);
        let acting = |it: &Credentials| [it.user.effective, it.user.files, it.group.effective, it.group.files];
        if acting(&new) != acting(&old) || new.capabilities.permitted & !old.capabilities.permitted != 0 {
            self.process.settings.is_undumpable.set(true);
            self.process.settings.parent_death_signal.set(0);
        }
        self.credentials.replace(Rc::new(new));
    }

    /// `new` is from [`Credentials::for_program`]. A program that its user may not read `is_secret` in memory too.
    pub fn take_programs_credentials(&self, new: Credentials, is_secret: bool) {
        let (settings, old) = (&self.process.settings, self.credentials.get());
        let acts_as_another = old.user.real != old.user.effective || old.group.real != old.group.effective;
        settings.is_undumpable.set(is_secret || acts_as_another);
        if new.is_secure {
            settings.parent_death_signal.set(0);
            settings.personality.update(Personality::secured);
        }
        self.change_credentials(|old| *old = new);
        self.process.programs.update(|count| count + 1);
    }

    /// Whether the current thread may trace it, or take its memory or its descriptors.
    pub fn admits_tracer(&self, cx: &Context) -> bool {
        self.process.admits_caller(CAP_SYS_PTRACE, cx, |ours, _| {
            let theirs = self.credentials.get();
            theirs.is_wholly(ours.user.real, ours.group.real)
                && theirs.capabilities.permitted & !ours.capabilities.permitted == 0
                && !self.process.settings.is_undumpable.get()
        })
    }
}

impl Process {
    /// `allows` gets the current thread's credentials and this process's. The capability makes up for its refusal.
    fn admits_caller(
        &self,
        capability: u32,
        cx: &Context,
        allows: impl FnOnce(&Credentials, &Credentials) -> bool,
    ) -> bool {
        let (caller, ours) = (cx.process(), cx.credentials());
        let is_admitted = self.id == caller.id || ours.can(capability) || allows(&ours, &self.credentials(cx));
        is_admitted && caller.sandbox.reaches(&self.sandbox)
    }

    /// Whether the current thread may see its files, its mappings and its environment.
    pub fn is_open_to_caller(&self, cx: &Context) -> bool {
        self.admits_caller(CAP_SYS_PTRACE, cx, |ours, theirs| {
            theirs.is_wholly(ours.user.files, ours.group.files)
                && theirs.capabilities.permitted & !ours.capabilities.effective == 0
                && !self.settings.is_undumpable.get()
        })
    }

    /// Whether it runs wholly as the current thread's real user and group, or that has the capability.
    pub fn is_callers_or(&self, capability: u32, cx: &Context) -> bool {
        self.admits_caller(capability, cx, |ours, theirs| theirs.is_wholly(ours.user.real, ours.group.real))
    }

    pub fn may_be_rescheduled_by_caller(&self, cx: &Context) -> bool {
        self.admits_caller(CAP_SYS_NICE, cx, |ours, theirs| {
            [theirs.user.real, theirs.user.effective].contains(&ours.user.effective)
                && theirs.capabilities.permitted & !ours.capabilities.permitted == 0
        })
    }
}
