//! From a request to its reply. The request is a private copy, and holds whatever the guest likes.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use blk_client::memory::GuestMemory;
use file_protocol::{Attributes, Field, Operation, Reply, Request, VERSION};
use rustix::io::{Errno, Result};

use crate::confinement::with_privileges;
use crate::content::Flush;
use crate::journal::{Attempt, Journal};
use crate::share::Share;
use crate::watches::{OwnEvents, Watches};
use crate::{recovery, replay};

pub enum Answer {
    Now(Reply),
    After(Flush),
}

pub struct Service {
    shares: Vec<Share>,
    pub watches: Watches,
    journal: &'static Journal,
    /// What an earlier server opened for the call over which it was killed.
    unclaimed: Vec<OwnedFd>,
}

pub fn refusal(error: Errno) -> Reply {
    // The limit that was met is ours, not the program's.
    let error = if error == Errno::MFILE { Errno::NFILE } else { error };
    Reply { error: u16::try_from(error.raw_os_error()).unwrap_or(u16::MAX), ..Reply::default() }
}

impl Service {
    /// Goes on where the journal's last server stopped, if there was one.
    ///
    /// # Safety
    /// Nothing in this process owns a descriptor but those that are `in_use`.
    pub unsafe fn new(mut shares: Vec<Share>, journal: &'static Journal, in_use: &[RawFd]) -> Self {
        let (mut watches, mut unclaimed) = (Watches::default(), Vec::new());
        if !journal.is_empty() {
            // SAFETY: the caller's promise.
            unclaimed = unsafe { recovery::take_over(journal, in_use, &mut shares, &mut watches) };
            unclaimed.retain(|_| journal.is_unfinished());
        }
        in_use.iter().for_each(|descriptor| journal.cover(*descriptor));
        Self { shares, watches, journal, unclaimed }
    }

    pub fn save_mapped(&mut self, memory: &GuestMemory) -> Result<()> {
        crate::mapped::save(memory, &mut self.shares)
    }

    pub fn gather_events(&mut self) {
        self.watches.gather(&self.shares, None);
    }

    /// `payload` and `room` are in the ring. They are only copied to and from.
    pub fn answer(&mut self, sequence: u64, mut request: &[u8], payload: &[u8], room: &mut [u8]) -> Answer {
        let Some(request) = Request::take(&mut request).filter(|it| (it.share as usize) < self.shares.len()) else {
            return Answer::Now(refusal(Errno::INVAL));
        };
        let closes =
            matches!(request.operation, Operation::Close | Operation::Release { .. } | Operation::Unlock { .. });
        let own_events = (self.watches.is_watching() && (closes || request.operation.is_change())).then(|| {
            self.gather_events();
            OwnEvents::of(&request, &mut self.shares[request.share as usize])
        });
        let share = &self.shares[request.share as usize];
        let (needs_journal, needs_privileges) = (needs_journal(share, request), share.needs_privileges(request));
        let mut act = || match needs_journal {
            true => self.carry_out_once(sequence, request, payload, room),
            false => self.carry_out(request, payload, room),
        };
        let answer = if needs_privileges { with_privileges(act) } else { act() };
        own_events.inspect(|own_events| self.watches.gather(&self.shares, Some(own_events)));
        answer.unwrap_or_else(|error| Answer::Now(refusal(error)))
    }

    fn carry_out_once(&mut self, sequence: u64, request: Request, payload: &[u8], room: &mut [u8]) -> Result<Answer> {
        let (journal, index) = (self.journal, request.share);
        let attempt = journal.begin(sequence);
        if attempt == Attempt::Overtaken {
            let is_sync = matches!(request.operation, Operation::Sync { .. } | Operation::SyncAll);
            return if is_sync { self.carry_out(request, payload, room) } else { Err(Errno::INVAL) };
        }
        let undone = journal.earlier_references().filter(|(share, ..)| *share == index);
        let (share, unclaimed) = (&mut self.shares[index as usize], std::mem::take(&mut self.unclaimed));
        if let Some((_, number, references)) = undone
            && let Ok(node) = share.node_mut(number)
        {
            node.references = references;
        }
        let file_of = |number| Some((number, share.node(number).ok()?.file.as_raw_fd()));
        let touched = [Some(request.node), undone.map(|(_, number, _)| number)].map(|it| it.and_then(file_of));
        // The guest may have put another request in the place of the first attempt's.
        let may_have_acted = attempt == Attempt::Again && check_allowed(share, request).is_ok();
        let outcome = may_have_acted.then(|| replay::outcome(journal, share, request, payload, unclaimed));
        let answer = match outcome.flatten() {
            Some(outcome) => outcome.map(Answer::Now),
            None => self.carry_out(request, payload, room),
        };
        if let Some((_, number, 0)) = undone {
            // The first attempt may have made a file without a name, of which the guest never heard.
            _ = self.shares[index as usize].release(number, 0);
        }
        for (number, file) in touched.into_iter().flatten() {
            if !self.save(index, number) {
                journal.forget(file);
            }
        }
        if let Ok(Answer::Now(Reply { attributes: Some(found), .. })) = answer {
            self.save(index, found.node);
        }
        journal.finish();
        answer
    }

    /// False if there is no such node.
    fn save(&self, share: u32, number: u64) -> bool {
        let saved = self.shares[share as usize].save(share, number, self.watches.covers((share, number)));
        saved.map(|saved| self.journal.save(saved)).is_some()
    }

    fn carry_out(&mut self, request: Request, payload: &[u8], room: &mut [u8]) -> Result<Answer> {
        use Operation::*;
        let Request { share: index, node, operation } = request;
        let (share, space) = (&mut self.shares[index as usize], room.len());
        check_allowed(share, request)?;
        if operation.is_change() {
            replay::prepare(self.journal, share, request);
        }
        let read_only = share.read_only;
        let reply = match operation {
            Root { version: VERSION } => described(share.attributes(share.root)?),
            Root { .. } => return Err(Errno::PROTO),
            Lookup { name } => described(share.look_up(node, name)?),
            Release { references } => {
                if share.release(node, references)? {
                    self.watches.remove((index, node));
                }
                Reply::default()
            }
            Attributes => described(share.attributes(node)?),
            Usage => carrying(&encoded(Some(share.usage(node)?)), room)?,
            Open { reads, writes } => share.node_mut(node)?.prepare(reads, writes).map(done)?,
            Close => share.node_mut(node).map(|node| node.writer = None).map(done)?,
            List { cursor, position, keeps_time } => {
                let reader = share.node_mut(node)?.cursor(cursor, keeps_time)?;
                self.journal.cover(reader.as_raw_fd());
                carrying(&share.list(node, &reader, position, space)?, room)?
            }
            ReadLink => carrying(&share.read_link(node)?, room)?,
            Create { name, new, target } => described(share.create(node, name, new, target)?),
            CreateUnnamed { new } => described(share.create_unnamed(node, new)?),
            Link { name, node: file } => share.link(node, name, file).map(done)?,
            Remove { name } => share.remove(node, name).map(done)?,
            Rename { name, directory, new_name, collision } => {
                share.rename((node, name), (directory, new_name), collision).map(done)?
            }
            Change { change } => described(share.change(node, change).and_then(|()| share.attributes(node))?),
            Read { offset, keeps_time } => of_length(share.node_mut(node)?.read(offset, keeps_time, room)?),
            Write { offset } => {
                let count = share.node_mut(node)?.write(offset, payload)? as u64;
                if offset.is_none() { appended(share, node, count) } else { valued(count) }
            }
            Truncate { size } => share.node_mut(node)?.truncate(size).map(done)?,
            Allocate { offset, length, punches } => {
                share.node_mut(node)?.allocate(offset, length, punches).map(done)?
            }
            Seek { offset, hole } => valued(share.node_mut(node)?.seek(offset, hole)?),
            Sync { data_only } => {
                let flush = if data_only { Flush::Data } else { Flush::File };
                return share.node_mut(node)?.for_flushing().map(flush).map(Answer::After);
            }
            SyncAll => return share.node_mut(node)?.for_flushing().map(Flush::FileSystem).map(Answer::After),
            Extended => carrying(&share.extended(node)?, room)?,
            SetExtended { name } => share.set_extended(node, name, Some(payload)).map(done)?,
            RemoveExtended { name } => share.set_extended(node, name, None).map(done)?,
            Lock { lock } => share.node_mut(node)?.lock(lock, read_only).map(done)?,
            Unlock { lock } => share.node_mut(node)?.unlock(lock).map(done)?,
            TestLock { lock } => carrying(&encoded(share.node_mut(node)?.obstacle(lock)?), room)?,
            Watch => self.watches.add((index, node), share).map(done)?,
            Events => carrying(&self.watches.take(space), room)?,
        };
        Ok(Answer::Now(reply))
    }
}

/// The most frequent calls don't: they open nothing, and making one twice does no harm.
fn needs_journal(share: &Share, Request { node, operation, .. }: Request) -> bool {
    match operation {
        Operation::Attributes => false,
        Operation::Read { keeps_time: false, .. } => share.node(node).is_ok_and(|node| node.reader.is_none()),
        Operation::Write { offset: Some(_) } => share.node(node).is_ok_and(|node| node.writer.is_none()),
        _ => true,
    }
}

fn check_allowed(share: &mut Share, Request { node, operation, .. }: Request) -> Result<()> {
    use Operation::*;
    match operation {
        _ if share.read_only && operation.is_change() => Err(Errno::ROFS),
        Root { .. } | Release { .. } | Attributes | Unlock { .. } | Events => Ok(()),
        _ => share.check_inside(node),
    }
}

fn done((): ()) -> Reply {
    Reply::default()
}

/// The size tells the guest where the end is now.
pub fn appended(share: &Share, node: u64, count: u64) -> Reply {
    Reply { attributes: share.attributes(node).ok(), ..valued(count) }
}

pub fn described(attributes: Attributes) -> Reply {
    Reply { attributes: Some(attributes), ..Reply::default() }
}

fn valued(value: u64) -> Reply {
    Reply { value, ..Reply::default() }
}

fn of_length(length: usize) -> Reply {
    Reply { payload_length: u32::try_from(length).expect("a ring is small"), ..Reply::default() }
}

fn carrying(payload: &[u8], room: &mut [u8]) -> Result<Reply> {
    room.get_mut(..payload.len()).ok_or(Errno::RANGE)?.copy_from_slice(payload);
    Ok(of_length(payload.len()))
}

fn encoded<'a>(value: Option<impl Field<'a>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.inspect(|value| value.put(&mut bytes));
    bytes
}
