//! Answers the requests on the ring. The guest may rewrite any byte of it at any moment.

use std::time::Instant;
use std::{io, slice};

use blk_client::board::{ASKING_TIME, Attempt, Board};
use blk_ring::layout::SLOTS;
use blk_ring::server::{Outcome, Request, Server, Ticket};
use libos_launch::keeper::{Call, Summary};

pub struct Desk {
    pub server: Server,
    volumes: Vec<Option<Volume>>,
    /// An earlier keeper may have been killed between an answer and its wake-up.
    is_new: bool,
}

struct Volume {
    board: Board,
    asking: Option<Asking>,
    awaits_rival: Option<Ticket>,
}

struct Asking {
    ticket: Ticket,
    /// A guest that is stopped meanwhile must not be given a turn, which it couldn't end.
    deadline: Instant,
    has_rung: bool,
}

fn outcome(result: io::Result<()>) -> Outcome {
    result.map_or(Outcome::Failed, |()| Outcome::Done)
}

impl Desk {
    pub fn new(server: Server, boards: Vec<Option<Board>>) -> Self {
        let volume = |board| Volume { board, asking: None, awaits_rival: None };
        Self { server, volumes: boards.into_iter().map(|it| it.map(volume)).collect(), is_new: true }
    }

    pub fn is_asking(&self) -> bool {
        self.volumes.iter().flatten().any(|it| it.asking.is_some())
    }

    /// Does all that can be done now. True if the guest must be woken.
    pub fn answer(&mut self) -> bool {
        let mut answers = Vec::new();
        for _ in 0..SLOTS {
            let Some((ticket, request)) = self.server.take() else { break };
            let outcome = request.ok().and_then(|request| self.take(ticket, request, &mut answers));
            answers.extend(outcome.unwrap_or(Some(Outcome::Invalid)).map(|outcome| (ticket, outcome)));
        }
        for volume in self.volumes.iter_mut().flatten() {
            answers.extend(volume.ask_for_turn());
            let has_rival = volume.awaits_rival.take_if(|_| volume.board.has_rival().unwrap_or(true));
            answers.extend(has_rival.map(|ticket| (ticket, Outcome::Done)));
        }
        answers.iter().for_each(|(ticket, outcome)| self.server.complete(*ticket, *outcome));
        std::mem::take(&mut self.is_new) || !answers.is_empty()
    }

    /// `None` if the request is invalid, and `Some(None)` if it is answered later.
    fn take(
        &mut self,
        ticket: Ticket,
        request: Request,
        answers: &mut Vec<(Ticket, Outcome)>,
    ) -> Option<Option<Outcome>> {
        let (Request::Read { offset, .. } | Request::Write { offset, .. } | Request::Discard { offset, .. }) = request
        else {
            return None;
        };
        let (call, volume) = Call::at(offset)?;
        let volume = self.volumes.get_mut(usize::from(volume))?.as_mut()?;
        Some(match (call, request) {
            (Call::Take, Request::Discard { .. }) if volume.asking.is_none() => {
                volume.asking = Some(Asking { ticket, deadline: Instant::now() + ASKING_TIME, has_rung: false });
                None
            }
            (Call::AwaitRival, Request::Discard { .. }) if volume.awaits_rival.is_none() => {
                volume.awaits_rival = Some(ticket);
                None
            }
            (Call::GiveChanged | Call::GiveUnchanged, Request::Discard { .. }) => {
                answers.extend(volume.awaits_rival.take().map(|ticket| (ticket, Outcome::Done)));
                Some(outcome(volume.board.give(call == Call::GiveChanged)))
            }
            (Call::Post, Request::Write { length, data, .. }) => {
                // SAFETY: it lies in the ring, and is only copied.
                Some(outcome(volume.board.post(unsafe { slice::from_raw_parts(data, length) }.get(1..)?)))
            }
            (Call::Look, Request::Read { length, data, .. }) => {
                // SAFETY: it lies in the ring, and is only written to.
                let room = unsafe { slice::from_raw_parts_mut(data, length) };
                let (head, room) = room.split_at_mut_checked(Summary::SIZE)?;
                Some(outcome(volume.board.look(room).map(|it| head.copy_from_slice(it.encode().as_flattened()))))
            }
            _ => return None,
        })
    }
}

impl Volume {
    fn ask_for_turn(&mut self) -> Option<(Ticket, Outcome)> {
        let asking = self.asking.as_mut()?;
        let answer = match (Instant::now() < asking.deadline).then(|| self.board.try_take()) {
            Some(Ok(Attempt::Taken)) => Outcome::Done,
            Some(Ok(attempt)) => {
                if attempt == Attempt::Next && !std::mem::replace(&mut asking.has_rung, true) {
                    self.board.ring();
                }
                return None;
            }
            Some(Err(_)) => Outcome::Failed,
            None => Outcome::Invalid,
        };
        if answer != Outcome::Done {
            // This keeper or an earlier one may have got that far.
            _ = self.board.give(false);
        }
        let stopped = self.board.stop_asking();
        if asking.has_rung {
            // Another can be next now.
            self.board.ring();
        }
        self.asking.take().map(|it| (it.ticket, stopped.map_or(Outcome::Failed, |()| answer)))
    }
}
