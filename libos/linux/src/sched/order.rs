//! The order in which a thread may take [mutexes](super::wait::Mutex). A debug build holds it to that.

use core::cell::Cell;

use super::Context;

/// An open file's position.
pub const POSITION: u8 = 0;
/// The names in a file system.
pub const NAMES: u8 = 1;
/// A file's content and size.
pub const CONTENT: u8 = 2;
/// The copying of a file from the image to the writable layer.
pub const COPY_UP: u8 = 3;
/// The saving of what was stored to a file's mappings.
pub const WRITE_BACK: u8 = 4;
/// The same, for all of a host's folder.
pub const FOLDER_WRITE_BACK: u8 = 5;
/// The notices between guests that share a volume.
pub const BOARD: u8 = 6;

/// A bit for each rank of which a thread holds a mutex.
#[derive(Default)]
pub(super) struct Held(Cell<u8>);

#[inline]
#[track_caller]
pub(super) fn note_taking(rank: u8, cx: &Context) {
    if cfg!(debug_assertions) {
        let Held(held) = &cx.current().sched.held;
        assert!(held.get() >> rank == 0, "a mutex of rank {rank} is taken out of order, after {:#b}", held.get());
        held.update(|held| held | 1 << rank);
    }
}

#[inline]
pub(super) fn note_release(rank: u8, cx: &Context) {
    if cfg!(debug_assertions) {
        cx.current().sched.held.0.update(|held| held & !(1 << rank));
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;
    use crate::sched::wait::Mutex;

    #[test]
    #[should_panic(expected = "rank 1 is taken out of order")]
    fn a_mutex_that_is_taken_out_of_order_is_caught() {
        let (names, content, cx) =
            (Mutex::<(), NAMES>::default(), Mutex::<(), CONTENT>::default(), crate::testing::start());
        drop((names.lock(cx), content.lock(cx)));
        drop((content.lock(cx), names.lock(cx)));
    }
}
