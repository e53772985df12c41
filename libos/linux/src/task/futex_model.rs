//! The scheduler's wake-ups and the futex, in every order that [`explore`] finds for several cores.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::futex::Futex;
use crate::memory::user::UserPtr;
use crate::sched::time::{self, SECOND};
use crate::testing::Task;
use crate::testing::cores::{Host, explore};

#[derive(Debug)]
struct Outcome {
    cores_started: usize,
    /// Only a time limit has got the threads going again.
    lost_a_wake_up: bool,
}

fn word() -> &'static AtomicU32 {
    Box::leak(Box::default())
}

fn futex(word: &AtomicU32, cx: &Task) -> Futex {
    Futex::private(UserPtr::new(word.as_ptr() as u64), cx).unwrap()
}

fn wait(word: &AtomicU32, expected: u32, cx: &mut Task) {
    let deadline = time::after(SECOND, cx);
    _ = futex(word, cx).wait(expected, u32::MAX, cx, |_| deadline);
}

fn wake(word: &AtomicU32, count: usize, cx: &Task) {
    futex(word, cx).wake(count, u32::MAX, cx);
}

/// Runs `work` on the first thread and on others, which a tick spreads over the cores, and waits for all.
fn on_threads(
    count: u32,
    host: &'static Host,
    cx: &mut Task,
    work: impl Fn(u32, &mut Task) + Copy + 'static,
) -> Outcome {
    let ended = word();
    for number in 1..count {
        host.spawn(cx, move |cx| {
            work(number, cx);
            host.in_program(cx, || ended.fetch_add(1, SeqCst));
            wake(ended, 1, cx);
        });
    }
    host.compute(cx);
    work(0, cx);
    while let seen = host.in_program(cx, || ended.load(SeqCst))
        && seen != count - 1
    {
        wait(ended, seen, cx);
    }
    Outcome { cores_started: host.cores_started(), lost_a_wake_up: host.has_stood_still() }
}

/// The C library's lock: 1 if it is held, and 2 if others may be waiting too.
fn contend_for_a_mutex(host: &'static Host, cx: &mut Task) -> Outcome {
    let (mutex, holders) = (word(), word());
    on_threads(3, host, cx, move |_, cx| {
        if host.in_program(cx, || mutex.compare_exchange(0, 1, SeqCst, SeqCst).is_err()) {
            while host.in_program(cx, || mutex.swap(2, SeqCst)) != 0 {
                wait(mutex, 2, cx);
            }
        }
        assert_eq!(holders.fetch_add(1, SeqCst), 0);
        if host.in_program(cx, || (holders.fetch_sub(1, SeqCst), mutex.swap(0, SeqCst)).1) == 2 {
            wake(mutex, 1, cx);
        }
    })
}

/// One of the two computes after its turn, so that the other is handed to an idle core, or is stolen.
fn take_turns<const WAITS_BLINDLY: bool>(host: &'static Host, cx: &mut Task) -> Outcome {
    let turn = word();
    on_threads(2, host, cx, move |number, cx| {
        for own in [number, number + 2] {
            while let seen = host.in_program(cx, || turn.load(SeqCst))
                && seen != own
            {
                host.in_program(cx, || ());
                wait(turn, if WAITS_BLINDLY { turn.load(SeqCst) } else { seen }, cx);
            }
            host.in_program(cx, || turn.store(own + 1, SeqCst));
            wake(turn, 1, cx);
            if own == 1 {
                host.compute(cx);
            }
        }
    })
}

fn assert_sound(outcomes: &[Outcome], cores_started: usize) {
    assert!(outcomes.len() > 100, "only {} orders were tried", outcomes.len());
    assert_eq!(outcomes.iter().map(|it| it.cores_started).max(), Some(cores_started));
    assert_eq!(outcomes.iter().filter(|it| it.lost_a_wake_up).count(), 0);
}

#[test]
fn threads_on_three_cores_pass_a_mutex_and_none_sleeps_for_ever() {
    assert_sound(&explore(1, false, contend_for_a_mutex), 2);
}

#[test]
fn threads_that_move_between_cores_take_their_turns() {
    assert_sound(&explore(2, false, take_turns::<false>), 1);
}

#[test]
fn the_model_finds_a_wait_that_ignores_the_futexs_value() {
    assert!(explore(1, false, take_turns::<true>).iter().any(|it| it.lost_a_wake_up));
}

#[test]
fn the_model_finds_a_core_that_is_not_woken() {
    assert!(explore(1, true, take_turns::<false>).iter().any(|it| it.lost_a_wake_up));
}
