use super::*;
use crate::sched;

/// The result, and the events found.
fn poll(descriptor: u64, timeout: u64, task: &Task) -> Option<(u64, u32)> {
    let mut list = [descriptor | u64::from(POLLIN | POLLOUT) << 32];
    let found = parallel(__NR_poll, &[list.as_mut_ptr() as u64, 1, timeout], task)?;
    Some((found.unwrap(), (list[0] >> 48).low_bits()))
}

fn epoll_wait(epoll: u64, most: u64, timeout: u64, task: &Task) -> Option<Vec<[u32; 3]>> {
    let mut events = [[0u32; 3]; 2];
    let found = parallel(__NR_epoll_wait, &[epoll, events.as_mut_ptr() as u64, most, timeout], task)?;
    Some(events[..to_usize(found.unwrap())].into())
}

#[test]
fn a_poll_that_finds_something_runs_in_parallel() {
    let task = start();
    for (kind, idle) in [(0, 0), (SOCK_STREAM, POLLOUT), (SOCK_DGRAM, POLLOUT)] {
        let [reader, writer] = used_pair(kind, task);
        assert_eq!(poll(writer, 9, task), Some((1, POLLOUT)));
        assert_eq!(poll(reader, 9, task), (idle != 0).then_some((1, idle)));
        write(writer, b"a", task).unwrap().unwrap();
        assert_eq!(poll(reader, 9, task), Some((1, POLLIN | idle)));
        while ordinary(__NR_write, &[writer, at(&[0u8; 4096]), 4096], task).is_ok() {}
        assert_eq!(poll(writer, 9, task), None);
    }
    assert_eq!(poll(ordinary(__NR_eventfd, &[1], task).unwrap(), 9, task), Some((1, POLLIN | POLLOUT)));
    assert_eq!(poll(99, 9, task), None);
}

#[test]
fn a_poll_in_a_loop_starves_neither_threads_nor_devices() {
    let task = start();
    let [reader, _] = pair(0, task);
    assert_eq!(poll(reader, 0, task), None);
    sched::yield_now(task);
    assert_eq!([poll(reader, 0, task), poll(reader, 1, task)], [Some((0, 0)), None]);
    sched::spawn(task, |_| {}).unwrap();
    assert_eq!(poll(reader, 0, task), None);
    sched::yield_now(task);
    assert_eq!(poll(reader, 0, task), Some((0, 0)));
    crate::testing::compute(MILLISECOND, task);
    assert_eq!(poll(reader, 0, task), None);
}

#[test]
fn a_poll_after_a_send_is_left_to_flush_it() {
    let task = start();
    let ([_, pipe], [_, connection]) = (pair(0, task), connected(1, task));
    ordinary(__NR_write, &[connection, at(b"x"), 1], task).unwrap();
    assert_eq!(poll(pipe, 0, task), None);
    ordinary(__NR_poll, &[0, 0, 0], task).unwrap();
    assert_eq!(poll(pipe, 0, task), Some((1, POLLOUT)));
}

#[test]
fn epoll_reports_in_parallel_only_what_it_would_report_again() {
    let task = start();
    for mode in [0, EPOLLET, EPOLLONESHOT] {
        let (epoll, pipes) = (ordinary(__NR_epoll_create1, &[0], task).unwrap(), [(); 2].map(|()| used_pair(0, task)));
        for ([reader, writer], data) in pipes.into_iter().zip(1..) {
            ordinary(__NR_epoll_ctl, &[epoll, EPOLL_CTL_ADD.into(), reader, at(&[EPOLLIN | mode, data, 0])], task)
                .unwrap();
            ordinary(__NR_write, &[writer, at(b"a"), 1], task).unwrap();
        }
        assert_eq!(epoll_wait(epoll, 2, 9, task), (mode == 0).then(|| vec![[EPOLLIN, 1, 0], [EPOLLIN, 2, 0]]));
        assert_eq!(epoll_wait(epoll, 1, 9, task), None, "each must get its turn");
        read(pipes[0][0], 1, task).unwrap().unwrap();
        assert_eq!(epoll_wait(epoll, 1, 9, task), (mode == 0).then(|| vec![[EPOLLIN, 2, 0]]));
        read(pipes[1][0], 1, task).unwrap().unwrap();
        sched::yield_now(task);
        assert_eq!([epoll_wait(epoll, 1, 0, task), epoll_wait(epoll, 1, 9, task)], [Some(vec![]), None]);
    }
}

#[test]
fn a_futex_call_runs_in_parallel_unless_it_would_sleep_or_wake() {
    static WORDS: [u32; 2] = [7; 2];
    let task = start();
    let futex = |word: &u32, operation: u32, value, task: &Task| {
        parallel(__NR_futex, &[at(word), operation.into(), value, 0, 0, 1], task)
    };
    for wait in [FUTEX_WAIT_PRIVATE, FUTEX_WAIT_BITSET_PRIVATE | FUTEX_CLOCK_REALTIME] {
        assert_eq!([6, 7].map(|value| futex(&WORDS[0], wait, value, task)), [Some(Err(Errno::EAGAIN)), None]);
    }
    let awaited = crate::task::futex::Futex::private(crate::memory::user::UserPtr::new(at(&WORDS)), task).unwrap();
    sched::spawn(&*task, move |task: &mut Task| awaited.wait(7, u32::MAX, task, |_| None).unwrap()).unwrap();
    sched::yield_now(task);
    assert_eq!(WORDS.each_ref().map(|word| futex(word, FUTEX_WAKE_PRIVATE, 1, task)), [None, Some(Ok(0))]);
    assert_eq!(futex(&WORDS[1], FUTEX_WAKE, 1, task), None, "another process may wait at another address");
}

#[test]
fn the_mask_changes_in_parallel_unless_a_signal_is_pending() {
    let (task, mut old) = (start(), [9u64]);
    let place = old.as_mut_ptr() as u64;
    let change =
        |how: u32, set: u64, task: &Task| parallel(__NR_rt_sigprocmask, &[how.into(), at(&set), place, 8], task);
    let [user, kill] = [SIGUSR1, SIGKILL].map(|it| 1 << (it - 1));
    assert_eq!([change(SIG_SETMASK, user | kill | 1, task), change(SIG_UNBLOCK, 1, task)], [Some(Ok(0)); 2]);
    assert_eq!((old, task.thread().signals.blocked()), ([user | 1], user));
    assert_eq!(change(9, 0, task), None);
    ordinary(__NR_kill, &[1, SIGUSR1.into()], task).unwrap();
    assert!(!task.thread().signals.need_attention());
    assert_eq!(change(SIG_UNBLOCK, user, task), None);
}
