//! The namespaces that a guest can have more of: those of mounts, of host names and of IPC objects.

use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::OnceCell;

use linux_raw_sys::general::{
    CAP_SYS_ADMIN, CAP_SYS_CHROOT, CLONE_NEWCGROUP, CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID,
    CLONE_NEWUSER, CLONE_NEWUTS, O_RDONLY, S_IFREG,
};

use super::{Context, Thread};
use crate::fs::file::{File, OpenFile, Stat};
use crate::fs::mounts;
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::sched::Lock;
use crate::{Errno, Result, fs, memory};

pub const SEVERAL: u32 = CLONE_NEWNS | CLONE_NEWUTS | CLONE_NEWIPC;
/// Each kind's name in `/proc/PID/ns`.
const KINDS: [(&str, u32); 7] = [
    ("cgroup", CLONE_NEWCGROUP),
    ("ipc", CLONE_NEWIPC),
    ("mnt", CLONE_NEWNS),
    ("net", CLONE_NEWNET),
    ("pid", CLONE_NEWPID),
    ("user", CLONE_NEWUSER),
    ("uts", CLONE_NEWUTS),
];

#[derive(Clone, Default)]
pub struct Uts {
    number: u64,
    pub host_name: Lock<Vec<u8>>,
    pub domain_name: Lock<Option<Vec<u8>>>,
}

#[derive(Default)]
pub struct Ipc {
    number: u64,
    /// The IPC layer's.
    pub objects: OnceCell<Rc<dyn Any>>,
}

/// A thread's. Its mounts go with its process's folders.
#[derive(Clone, Default)]
pub struct Namespaces {
    uts: Rc<Uts>,
    ipc: Rc<Ipc>,
}

impl Context {
    pub fn uts(&self) -> Rc<Uts> {
        self.thread().namespaces(self).uts
    }

    pub fn ipc_namespace(&self) -> Rc<Ipc> {
        self.thread().namespaces(self).ipc
    }
}

/// What a thread is about to enter.
#[derive(Clone, Default)]
pub struct Choice {
    uts: Option<Rc<Uts>>,
    ipc: Option<Rc<Ipc>>,
    mounts: Option<Rc<mounts::Namespace>>,
    /// Its root and its working directory there, unless both are the namespace's root.
    folders: Option<[fs::tree::Entry; 2]>,
}

fn check_capability(kinds: u32, cx: &Context) -> Result<()> {
    if kinds == 0 || cx.credentials().can(CAP_SYS_ADMIN) { Ok(()) } else { Err(Errno::EPERM) }
}

impl Choice {
    /// New namespaces of the `kinds` among [`SEVERAL`], for the current thread or its child.
    pub fn fresh(kinds: u32, cx: &Context) -> Result<Self> {
        if kinds & SEVERAL == 0 {
            return Ok(Self::default());
        }
        check_capability(kinds, cx)?;
        memory::ensure_room_for_records(0, cx)?;
        let number = || fs::tree(cx).new_number();
        let (mounts, folders) =
            (kinds & CLONE_NEWNS != 0).then(|| cx.directories().copy_of_mounts(cx)).transpose()?.unzip();
        Ok(Self {
            uts: (kinds & CLONE_NEWUTS != 0).then(|| Rc::new(Uts { number: number(), ..Uts::clone(&cx.uts()) })),
            ipc: (kinds & CLONE_NEWIPC != 0).then(|| Rc::new(Ipc { number: number(), ..Ipc::default() })),
            mounts,
            folders,
        })
    }

    /// Those of the `kinds` that the thread is in.
    pub fn of(thread: &Thread, kinds: u32, cx: &Context) -> Self {
        let (Namespaces { uts, ipc }, mounts) =
            (thread.namespaces(cx), thread.process.directories.current().namespace(cx));
        Self {
            uts: (kinds & CLONE_NEWUTS != 0).then_some(uts),
            ipc: (kinds & CLONE_NEWIPC != 0).then_some(ipc),
            mounts: (kinds & CLONE_NEWNS != 0).then_some(mounts),
            folders: None,
        }
    }

    pub fn give_to(self, thread: &Thread, cx: &Context) {
        if self.ipc.is_some() {
            thread.semaphore_undo.take();
        }
        if self.uts.is_some() || self.ipc.is_some() {
            let Namespaces { uts, ipc } = thread.namespaces(cx);
            thread.namespaces.replace(Some(Namespaces { uts: self.uts.unwrap_or(uts), ipc: self.ipc.unwrap_or(ipc) }));
        }
        if let Some(namespace) = self.mounts {
            let folders = self.folders.unwrap_or_else(|| [(); 2].map(|()| namespace.root().root_entry().topmost(cx)));
            thread.process.directories.current().enter_namespace(namespace, folders);
        }
    }

    /// `setns`
    pub fn join(self, kinds: u32, cx: &Context) -> Result<()> {
        check_capability(kinds, cx)?;
        if self.mounts.is_some() {
            cx.credentials().can(CAP_SYS_CHROOT).then_some(()).ok_or(Errno::EPERM)?;
            cx.process().check_alone(cx)?;
            if cx.process().directories.is_shared() {
                return Err(Errno::EINVAL);
            }
        }
        // Nobody can enter the user namespace that it is in already.
        if kinds & CLONE_NEWUSER != 0 {
            return Err(Errno::EINVAL);
        }
        self.give_to(&cx.thread(), cx);
        Ok(())
    }
}

impl Thread {
    fn namespaces(&self, cx: &Context) -> Namespaces {
        self.namespaces.get().unwrap_or_else(|| cx.tasks().first_namespaces.clone())
    }
}

/// What a link in `/proc/PID/ns` leads to.
pub struct NamespaceFile {
    /// One of `CLONE_NEW*`.
    pub kind: u32,
    choice: Choice,
}

impl NamespaceFile {
    pub fn open(thread: &Thread, kind: u32, cx: &Context) -> Rc<OpenFile> {
        OpenFile::new(Self { kind, choice: Choice::of(thread, kind, cx) }, O_RDONLY)
    }

    pub fn join(&self, cx: &Context) -> Result<()> {
        self.choice.clone().join(self.kind, cx)
    }

    fn name_and_inode(&self) -> (&'static str, u64) {
        /// Where Linux's numbers for namespaces begin.
        const FIRST: u64 = 0xf000_0000;
        let Choice { uts, ipc, mounts, .. } = &self.choice;
        let numbers =
            [uts.as_ref().map(|it| it.number), ipc.as_ref().map(|it| it.number), mounts.as_ref().map(|it| it.number)];
        let index = KINDS.iter().position(|(_, kind)| *kind == self.kind).unwrap_or(0);
        (KINDS[index].0, FIRST + numbers.into_iter().flatten().sum::<u64>() * KINDS.len() as u64 + index as u64)
    }
}

impl File for NamespaceFile {
    fn stat(&self, _: &mut fs::Context) -> Result<Stat> {
        Ok(Stat { mode: S_IFREG | 0o444, links: 1, inode: self.name_and_inode().1, ..Stat::default() })
    }

    fn name(&self, _: &fs::Context) -> Vec<u8> {
        let (name, inode) = self.name_and_inode();
        format!("{name}:[{inode}]").into()
    }

    fn can_be_reopened(&self) -> bool {
        true
    }

    /// Nothing leads out of the guest's one namespace of users, or out of that of processes.
    fn ioctl(&self, _: &OpenFile, request: u32, argument: u64, cx: &mut fs::Context) -> Result<usize> {
        const NS_GET_USERNS: u32 = 0xb701;
        const NS_GET_PARENT: u32 = 0xb702;
        const NS_GET_NSTYPE: u32 = 0xb703;
        const NS_GET_OWNER_UID: u32 = 0xb704;
        match (request, self.kind) {
            (NS_GET_NSTYPE, kind) => Ok(kind as usize),
            (NS_GET_USERNS | NS_GET_PARENT, CLONE_NEWUSER) | (NS_GET_PARENT, CLONE_NEWPID) => Err(Errno::EPERM),
            (NS_GET_USERNS, _) => {
                let users = OpenFile::new(Self { kind: CLONE_NEWUSER, choice: Choice::default() }, O_RDONLY);
                cx.descriptors().add(users, true, cx).map(Integer::saturate)
            }
            (NS_GET_OWNER_UID, CLONE_NEWUSER) => UserPtr::new(argument).write(0u32, cx).map(|()| 0),
            (NS_GET_PARENT | NS_GET_OWNER_UID, _) => Err(Errno::EINVAL),
            _ => Err(Errno::ENOTTY),
        }
    }
}
