//! Lists a host's directory. Each open file gets one of the server's cursors, so that no listing disturbs another.

use file_protocol::{self as protocol, Operation, each};

use super::{Folder, Node};
use crate::fs::Context;
use crate::fs::attributes::Kind;
use crate::fs::filesystem::{Ino, Listed};
use crate::{Errno, Result};

const LISTED_AT_ONCE: usize = 16 << 10;
/// ext4 ends a listing at the largest offset, which leaves a caller no room to add to it.
const END_POSITIONS: [u64; 2] = [i64::MAX as u64, i64::MAX as u64 - 2];

impl Node {
    /// The one that `lister` has, or else the first that is free.
    fn cursor(&mut self, lister: Option<usize>) -> Result<u32> {
        let place_of = |wanted| self.listers.iter().position(|it| *it == wanted);
        let place = place_of(lister).or_else(|| place_of(None)).unwrap_or(self.listers.len());
        self.listers.resize(self.listers.len().max(place + 1), None);
        self.listers[place] = lister;
        u32::try_from(place).or(Err(Errno::ENFILE))
    }

    pub fn end_listing(&mut self, lister: usize) {
        self.listers.iter_mut().filter(|it| **it == Some(lister)).for_each(|it| *it = None);
    }
}

impl Folder {
    /// `lister` is the id of the open file, if there is one.
    pub(in crate::fs) fn list_for(
        &self,
        lister: Option<usize>,
        directory: Ino,
        position: u64,
        cx: &mut Context,
        take: &mut dyn FnMut(Listed) -> bool,
    ) -> Result<()> {
        let [theirs, ours] = END_POSITIONS;
        let mut position = if position == ours { theirs } else { position };
        let (cursor, keeps_time) = self.with_node(directory, cx, |it| (it.cursor(lister), it.keeps_access_time))?;
        loop {
            let operation = Operation::List { cursor: cursor?, position, keeps_time };
            let answer = self.ask(directory, operation, LISTED_AT_ONCE, cx)?;
            if answer.payload().is_empty() {
                return Ok(());
            }
            for protocol::Listed { name, node, mode, next } in each(answer.payload()) {
                position = next;
                let next = if next == theirs { ours } else { next };
                if !take(Listed { name: name.text(), ino: node, kind: Kind::from_mode(mode), next }) {
                    return Ok(());
                }
            }
        }
    }
}
