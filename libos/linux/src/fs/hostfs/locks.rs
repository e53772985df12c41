//! Locks on a host's file. The host holds, for the guest as a whole, what any of its owners hold.

use file_protocol::{self as protocol, Field, Operation};

use super::Folder;
use crate::Result;
use crate::fs::Context;
use crate::fs::attributes::Kind;
use crate::fs::inode::Inode;
use crate::fs::locks::{FileLock, Owner};

fn on_host(lock: &FileLock) -> protocol::Lock {
    let FileLock { owner, exclusive, first, last } = *lock;
    protocol::Lock { is_flock: matches!(owner, Owner::Flock(_)), exclusive, first, last }
}

impl Inode {
    fn locking_folder(&self) -> Option<&Folder> {
        // Nobody else runs in a container's root, and an overlay would copy a file up that is opened for a lock.
        self.folder().filter(|it| !it.is_root() && matches!(self.kind, Kind::Regular | Kind::Directory))
    }

    /// Backs a lock that has just been taken in the guest. If it fails, the owner holds `former` in its range again.
    pub(in crate::fs) fn lock_on_host(&self, lock: &FileLock, former: &[FileLock], cx: &mut Context) -> Result<()> {
        let outcome = if let Some(folder) = self.locking_folder() {
            let outcome = folder.ask(self.ino, Operation::Lock { lock: on_host(lock) }, 0, cx);
            // Its last holder's changes must be seen.
            folder.server.end_lease();
            outcome.map(drop)
        } else {
            self.shared_volume().map_or(Ok(()), |volume| volume.confirm_lock(self, lock, cx))
        };
        outcome.inspect_err(|_| {
            self.locks.write(cx).release(lock);
            former.iter().for_each(|held| _ = self.locks.write(cx).take(*held));
            self.unlock_on_host(lock, cx);
        })
    }

    /// Gives up those parts of the range that nobody in the guest holds.
    pub(in crate::fs) fn unlock_on_host(&self, range: &FileLock, cx: &Context) {
        self.shared_volume().inspect(|volume| volume.note_unlock(self, range, cx));
        let Some(folder) = self.locking_folder() else { return };
        let gaps = self.locks.read(cx).gaps(range);
        gaps.iter().for_each(|gap| folder.post(self.ino, Operation::Unlock { lock: on_host(gap) }, cx));
    }

    /// The first lock that is in the way of `wanted`, in the guest or else on the host.
    pub fn conflict(&self, wanted: &FileLock, cx: &mut Context) -> Result<Option<FileLock>> {
        let ours = self.locks.read(cx).conflict(wanted);
        if let Some(volume) = self.shared_volume().filter(|_| ours.is_none()) {
            return volume.conflict(self, wanted, cx);
        }
        let Some(folder) = self.locking_folder().filter(|_| ours.is_none()) else { return Ok(ours) };
        let answer = folder.ask(self.ino, Operation::TestLock { lock: on_host(wanted) }, 32, cx)?;
        // As Linux shows a holder from outside the caller's namespace.
        let foreign = |protocol::Lock { exclusive, first, last, .. }| FileLock {
            owner: Owner::Process(0),
            exclusive,
            first,
            last,
        };
        Ok(Field::take(&mut answer.payload()).map(foreign))
    }
}
