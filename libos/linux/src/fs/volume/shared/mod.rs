//! A volume that other guests may have too. They take turns, and each runs its own ext4 on the disk in its turn.
//!
//! A guest keeps its turn until another asks, so one that is alone works as on a disk of its own. Readers have their
//! turns together. `docs/design-storage.md` has the design.

mod claims;
mod keeper;
mod locks;
mod names;
mod operations;
mod turn;
mod watches;

use alloc::format;
use alloc::rc::{Rc, Weak};
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::{Cell, OnceCell};

use libos_launch::keeper::{Call, Summary};
use solo5_abi::nabla::operation;

use self::claims::Claims;
pub use self::keeper::Keeper;
use self::keeper::Tag;
pub use self::turn::Hold;
use self::turn::{Scope, State, Turn};
use self::watches::Watched;
use super::{Disk, Ext4, flags_of, number};
use crate::fs::dentry::Dentry;
use crate::fs::filesystem::FileSystem;
use crate::fs::inode::{Inode, Superblock};
use crate::fs::mounting::mount_superblock;
use crate::fs::{Context, log};
use crate::platform::{BlockCompletion, BlockDevice, BlockRequest};
use crate::sched::Lock;
use crate::sched::order;
use crate::sched::time::{self, Deadline, MILLISECOND, Nanos, SECOND};
use crate::sched::wait::{Mutex, WaitQueue};
use crate::{Errno, Result, sched};

/// Once another waits, a turn ends when the volume has gone unused for the first, or at the latest after the second.
const LULL: Nanos = MILLISECOND;
const LONGEST_OVERTIME: Nanos = 20 * MILLISECOND;
/// How often a guest looks whether the others have gone or let go of files, and whether they changed what it watches.
const REVIEW_EVERY: Nanos = SECOND;
const WATCH_EVERY: Nanos = SECOND / 4;
/// How long it waits for a turn before it says so, at its start, and at its end.
const COMPLAIN_AFTER: Nanos = 10 * SECOND;
const FIRST_PATIENCE: Nanos = 60 * SECOND;
const LAST_PATIENCE: Nanos = 2 * SECOND;

pub struct SharedVolume {
    this: Weak<Self>,
    ext4: Rc<Ext4>,
    seat: Seat,
    read_only: bool,
    root: OnceCell<Rc<Dentry>>,
    turn: Turn,
    /// That of the disk, as it is cached.
    version: Cell<u64>,
    /// Is answered when another guest wants a turn.
    rival: Cell<Option<Tag>>,
    /// As they were when the guest last looked.
    others: Lock<Claims>,
    is_alone: Cell<bool>,
    /// The guest's own, as the others are to see them.
    posted: Lock<Claims>,
    is_post_due: Cell<bool>,
    /// Keeps posts, and looks, in order.
    at_board: Mutex<(), { order::BOARD }>,
    watched: Lock<Watched>,
    review_at: Cell<Deadline>,
    /// One thread begins and ends the turns, and only while there is such work.
    has_worker: Cell<bool>,
    worker_ended: WaitQueue,
}

/// The guest's way to one volume's turns.
pub(super) struct Seat {
    keeper: &'static Keeper,
    /// Its place among the block devices.
    number: u8,
    block: Rc<dyn BlockDevice>,
    /// For messages.
    name: String,
    /// It is set at the guest's start and end.
    gives_up_at: Cell<Deadline>,
}

impl Seat {
    /// Waits for the first turn. `None` if no other guest can have the volume. An error is a line for the user.
    pub(super) fn take_first(disk: &Disk, cx: &mut Context) -> Result<Option<Self>, String> {
        let number = cx.machine().blocks.iter().position(|block| Rc::ptr_eq(block, &disk.block));
        let Some((keeper, number)) = Keeper::find(cx).zip(number.and_then(|it| it.try_into().ok())) else {
            return Ok(None);
        };
        let (block, name, gives_up_at) =
            (disk.block.clone(), disk.name.clone(), time::after(FIRST_PATIENCE, cx).into());
        let it = Self { keeper, number, block, name, gives_up_at };
        match it.take(cx) {
            Ok(()) => Ok(Some(Self { gives_up_at: Cell::new(None), ..it })),
            Err(Errno::EINVAL) => Ok(None),
            Err(Errno::ETIMEDOUT) => Err(format!("another guest doesn't let go of {}; continue or stop it", it.name)),
            Err(_) => Err(it.no_keeper()),
        }
    }

    fn no_keeper(&self) -> String {
        format!("the keeper of {} has failed; start the guest again", self.name)
    }

    fn take(&self, cx: &mut Context) -> Result<()> {
        let mut complains_at = time::after(COMPLAIN_AFTER, cx);
        loop {
            match self.keeper.call(Call::Take, self.number, cx) {
                // A look fails likewise if the volume has no turns.
                Err(Errno::EINVAL) => self.keeper.look(self.number, cx)?,
                outcome => return outcome,
            };
            let now = time::monotonic(cx);
            if self.gives_up_at.get().is_some_and(|deadline| deadline <= now) {
                return Err(Errno::ETIMEDOUT);
            } else if complains_at.take_if(|deadline| *deadline <= now).is_some() {
                log!(cx, "still waiting for {}; another guest has it, and may have been stopped", self.name);
            }
        }
    }

    fn look(&self, cx: &mut Context) -> Result<(Summary, Claims)> {
        let (summary, notices) = self.keeper.look(self.number, cx)?;
        Ok((summary, notices.map_or_else(Claims::everything, |it| Claims::decode(&it))))
    }

    /// The tender drops what it has read ahead at a ping. The disk has no other request.
    fn forget_read_ahead(&self, cx: &Context) -> Result<()> {
        let ping = BlockRequest { tag: 0, offset: 0, buffer: 0, length: 0, operation: operation::PING, reserved: 0 };
        // SAFETY: it has no buffer.
        unsafe { self.block.submit(&[ping]) }.ok().filter(|taken| *taken == 1).ok_or(Errno::EIO)?;
        while self.block.collect(&mut [BlockCompletion::default()]) == 0 {
            cx.platform().poll(MILLISECOND, !(1 << self.block.handle()), None);
        }
        Ok(())
    }

    /// It is the guest's first turn. `read_only` holds for all the volume's mounts. An error is a line for the user.
    pub(super) fn mount(
        self,
        disk: &Disk,
        wanted: &libos_launch::Mount,
        read_only: bool,
        cx: &mut Context,
    ) -> Result<Result<()>, String> {
        let (summary, others) = self.look(cx).map_err(|_| self.no_keeper())?;
        // To mount it for writing would free the deleted files that the others have open.
        let must_wait = !read_only && !others.inodes.is_empty();
        let ext4 = disk.mount(read_only || must_wait, cx)?;
        let (root, rival, posted, is_post_due, at_board, watched, review_at, has_worker, worker_ended) =
            Default::default();
        let it = Rc::new_cyclic(|this| SharedVolume {
            this: this.clone(),
            ext4,
            seat: self,
            read_only,
            root,
            turn: Turn::new(cx),
            version: summary.version.into(),
            rival,
            others: Lock::new(others),
            is_alone: (summary.others == 0).into(),
            posted,
            is_post_due,
            at_board,
            watched,
            review_at,
            has_worker,
            worker_ended,
        });
        let mut attach = || {
            if must_wait {
                it.keep_others_files(cx);
                it.resume(true, cx)?;
            }
            let superblock = Superblock::new(it.clone(), &wanted.volume, cx);
            let root = mount_superblock(&wanted.path, &superblock, flags_of(wanted), cx)?;
            it.root.get_or_init(|| root.dentry);
            it.seat.keeper.volumes.write(cx).push(it.clone());
            it.await_rival(cx);
            Ok(())
        };
        Ok(attach())
    }
}

impl SharedVolume {
    /// Whether the cached names and owners are true.
    #[inline]
    pub fn is_here(&self) -> bool {
        self.turn.state() == State::Here
    }

    /// For several steps that no other guest may come between. The caller has no other hold on the volume, and takes
    /// no mutex whose holder may wait for one.
    #[inline]
    pub fn hold(&self, cx: &mut Context) -> Hold<'_> {
        self.turn.hold(Scope::Call, cx, |cx| self.start_work(cx))
    }

    #[inline]
    fn step(&self, cx: &mut Context) -> Result<Hold<'_>> {
        let hold = self.turn.hold(Scope::Step, cx, |cx| self.start_work(cx));
        if self.turn.state() == State::Gone { Err(Errno::EIO) } else { Ok(hold) }
    }

    fn in_use(&self, cx: &Context) -> Vec<Rc<Inode>> {
        self.root.get().map(|root| root.inode.superblock.all_in_use(cx)).unwrap_or_default()
    }

    fn look(&self, cx: &mut Context) -> Result<Summary> {
        let _order = self.at_board.lock(cx);
        let (summary, others) = self.seat.look(cx)?;
        self.others.replace(others);
        self.is_alone.set(summary.others == 0);
        self.keep_others_files(cx);
        Ok(summary)
    }

    fn post(&self, cx: &mut Context) -> Result<()> {
        let _order = self.at_board.lock(cx);
        self.is_post_due.set(false);
        let notice = self.posted.read(cx).encode();
        self.seat.keeper.post(self.seat.number, notice, cx)
    }

    fn await_rival(&self, cx: &mut Context) {
        self.rival.set(Some(self.seat.keeper.ask(Call::AwaitRival, self.seat.number, cx)));
    }

    fn has_rival(&self, cx: &Context) -> bool {
        self.is_here() && self.rival.get().is_some_and(|tag| self.seat.keeper.is_answered(tag, cx))
    }

    fn has_work(&self, cx: &Context) -> bool {
        let is_review_due = self.review_at.get().is_some_and(|deadline| deadline <= time::monotonic(cx));
        self.has_rival(cx) || self.turn.state() == State::Away && self.turn.is_awaited() || is_review_due
    }

    /// When [`Self::start_work`] should be called, if no answer comes first.
    fn next_work(&self, cx: &Context) -> Deadline {
        if self.has_worker.get() {
            return None;
        }
        let interval = match self.turn.state() {
            State::Away if !self.watched.read(cx).is_empty() => Some(WATCH_EVERY),
            State::Away if !self.read_only || !self.posted.read(cx).inodes.is_empty() => Some(REVIEW_EVERY),
            State::Here if !self.read_only && !self.others.read(cx).inodes.is_empty() => Some(REVIEW_EVERY),
            _ => None,
        };
        self.review_at.set(interval.and_then(|it| self.review_at.get().or_else(|| time::after(it, cx))));
        // There was no memory for a thread.
        if self.has_work(cx) { time::after(LULL, cx) } else { self.review_at.get() }
    }

    fn start_work(&self, cx: &Context) {
        if let Some(this) = self.this.upgrade().filter(|_| !self.has_worker.get() && self.has_work(cx)) {
            self.has_worker.set(sched::spawn(cx, move |cx: &mut Context| this.work(cx)).is_ok());
        }
    }

    fn work(&self, cx: &mut Context) {
        while self.has_work(cx) {
            self.review_at.set(None);
            let outcome = match self.turn.state() {
                State::Here if self.has_rival(cx) => self.give_way(cx),
                State::Here => self.look(cx).and_then(|_| self.free_orphans(cx)),
                State::Away => self.take_if_needed(cx),
                State::Changing | State::Gone => Ok(()),
            };
            if outcome.is_err_and(|error| error != Errno::ETIMEDOUT) {
                log!(
                    cx,
                    "{} can't be used any more, so its files give I/O errors; start the guest again",
                    self.seat.name
                );
            }
            if outcome.is_err() {
                self.withdraw(cx);
            }
        }
        self.has_worker.set(false);
        self.worker_ended.wake(0, cx);
    }

    fn take_if_needed(&self, cx: &mut Context) -> Result<()> {
        if !self.turn.is_awaited() {
            // A file that has been closed since the turn is still claimed, for as long as its name is cached.
            self.forget_unused(cx);
        }
        // Whoever is left frees the deleted files that the others had open.
        let is_needed = self.turn.is_awaited() || !self.watched.read(cx).is_empty() || self.look(cx)?.others == 0;
        if is_needed { self.take(cx) } else { Ok(()) }
    }

    fn take(&self, cx: &mut Context) -> Result<()> {
        self.seat.take(cx)?;
        let version = self.look(cx)?.version;
        let has_changed = self.version.replace(version) != version;
        if has_changed {
            self.seat.forget_read_ahead(cx)?;
        }
        self.resume(has_changed, cx)?;
        if let Some(root) = self.root.get().filter(|_| has_changed) {
            let in_use = self.in_use(cx);
            in_use.iter().try_for_each(|inode| inode.follow(&self.ext4.attributes(inode.ino, cx)?))?;
            self.watched.replace(self.watched.take().report(&in_use, &self.ext4, cx));
            self.turn.set(State::Changing, cx);
            names::follow_changes(root, &self.ext4, cx)?;
        }
        self.turn.set(State::Here, cx);
        self.await_rival(cx);
        Ok(())
    }

    fn resume(&self, has_changed: bool, cx: &mut Context) -> Result<()> {
        self.ext4.volume.blocking(cx).resume(has_changed, self.read_only)?;
        self.free_orphans(cx)
    }

    fn keep_others_files(&self, cx: &mut Context) {
        let kept = if self.read_only { Vec::new() } else { self.others.read(cx).inodes.clone() };
        self.ext4.volume.blocking(cx).keep(kept);
    }

    fn free_orphans(&self, cx: &mut Context) -> Result<()> {
        // A call may have made a file without a name, and have yet to say that it uses that.
        if self.turn.is_held() {
            return Ok(());
        }
        let in_use: Vec<_> = self.in_use(cx).iter().map(|inode| number(inode.ino)).collect();
        Ok(self.ext4.volume.blocking(cx).free_orphans(&in_use)?)
    }

    fn give_way(&self, cx: &mut Context) -> Result<()> {
        // Without a keeper nobody else can get a turn, so this one lasts.
        if self.rival.take().is_none_or(|tag| self.seat.keeper.outcome(tag, cx).is_err()) {
            return Ok(());
        }
        self.is_alone.set(false);
        let deadline = time::monotonic(cx) + LONGEST_OVERTIME;
        while self.turn.is_awaited() || self.turn.was_used() && time::monotonic(cx) < deadline {
            sched::sleep_uninterruptibly(time::after(LULL, cx), cx);
        }
        self.end_turn(cx)?;
        self.forget_unused(cx);
        let in_use = self.in_use(cx);
        let has_changed = self.suspend(&in_use, cx)?;
        self.watched.replace(self.watched.take().remember(&in_use, has_changed, &self.ext4, cx));
        self.posted.replace(Claims::of(&in_use, cx));
        self.post(cx)?;
        self.version.update(|version| version.wrapping_add(has_changed.into()));
        self.seat.keeper.call(if has_changed { Call::GiveChanged } else { Call::GiveUnchanged }, self.seat.number, cx)
    }

    /// Lets the calls finish, and takes the shared pages from every mapping. That comes before the last steps, since
    /// one that finds the turn over takes the pages for saved.
    fn end_turn(&self, cx: &mut Context) -> Result<()> {
        if matches!(self.turn.state(), State::Away | State::Gone) {
            return Ok(());
        }
        self.turn.end_for(Scope::Call, cx);
        let (in_use, Ext4 { volume, mapped, .. }) = (self.in_use(cx), &*self.ext4);
        let _unsaved = mapped.hold_all(cx);
        for inode in &in_use {
            inode.mappings.get().inspect(|mappings| mappings.withdraw_shared(inode, cx));
        }
        let saved = mapped.save_all(volume, cx);
        in_use.iter().for_each(|inode| mapped.forget(number(inode.ino), cx));
        self.turn.end_for(Scope::Step, cx);
        saved.inspect_err(|_| cx.sched().drivers.has_lost_data.set(true))
    }

    /// Leaves the disk to the others. The deleted files among `kept` stay.
    fn suspend(&self, kept: &[Rc<Inode>], cx: &mut Context) -> Result<bool> {
        let kept: Vec<_> = kept.iter().map(|inode| number(inode.ino)).collect();
        Ok(self.ext4.volume.blocking(cx).suspend(&kept)?)
    }

    fn forget_unused(&self, cx: &Context) {
        self.root.get().inspect(|root| names::forget_unused(root, cx));
    }

    /// For good, from any state. It gives up the turn if it has that, and every claim.
    fn withdraw(&self, cx: &mut Context) {
        _ = self.end_turn(cx);
        let has_changed = self.suspend(&[], cx) != Ok(false);
        self.turn.set(State::Gone, cx);
        self.posted.take();
        _ = self.post(cx);
        _ = self.seat.keeper.call(
            if has_changed { Call::GiveChanged } else { Call::GiveUnchanged },
            self.seat.number,
            cx,
        );
    }

    /// At the guest's end. A writer takes a last turn, to free the deleted files that only it had open.
    fn leave(&self, cx: &mut Context) {
        self.seat.gives_up_at.set(time::after(if self.read_only { 0 } else { LAST_PATIENCE }, cx));
        self.worker_ended.wait_uninterruptibly(cx, |_| !self.has_worker.replace(true));
        let is_plain = self.read_only || self.is_here() && self.is_alone.get();
        if !is_plain {
            _ = match self.turn.state() {
                State::Away => self.take(cx),
                _ => self.look(cx).map(drop),
            };
            self.withdraw(cx);
        }
    }
}
