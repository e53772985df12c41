//! A guest that rewrites a call which the server has answered, for the server's replacement to find.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use blk_ring::layout::{Control, DATA_START, PAGE};
use file_protocol::Operation::{Create, Truncate};
use file_protocol::{Field, New, Reply, Request};
use rustix::process::{Pid, Signal, kill_process};

use crate::client::{Client, Host, READ_ONLY, WRITABLE, encoded, name};
use crate::unconfined;

/// Of the processes that serve `host`, the one that has no child.
fn server_of(host: &Host) -> Pid {
    let share = host.path("ro");
    let is_server = |pid: &i32| {
        let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        words.split(|byte| *byte == 0).any(|word| word.ends_with(share.as_os_str().as_bytes()))
            && fs::read(format!("/proc/{pid}/task/{pid}/children")).unwrap().is_empty()
    };
    let mut all = fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    all.find(is_server).and_then(Pid::from_raw).unwrap()
}

/// Makes the last call pending again, as `request`, and kills the server.
fn replay_as(host: &Host, client: &Client, request: Request) -> Reply {
    // SAFETY: a ring starts with this.
    let control = unsafe { &*client.memory.start().cast::<Control>() };
    let [asked, answer] = [2, 1].map(|back| control.slot(control.newest().byte().wrapping_sub(back)));
    let data = |page: u32| client.memory.start().wrapping_add(DATA_START + page as usize * PAGE);
    let bytes = encoded(request);
    // SAFETY: the page is in the ring, and nothing is using it.
    unsafe { data(asked.page.load(SeqCst)).copy_from(bytes.as_ptr(), bytes.len()) };
    [&asked.offset, &asked.length].into_iter().for_each(|field| field.store(bytes.len() as u64, SeqCst));
    [asked, answer].into_iter().for_each(|slot| slot.reply.store(0, SeqCst));
    kill_process(server_of(host), Signal::KILL).unwrap();
    let start = Instant::now();
    while control.has_pending() {
        assert!(start.elapsed() < Duration::from_secs(120), "the server isn't replaced");
        std::thread::sleep(Duration::from_millis(1));
    }
    // SAFETY: the server has finished with the page.
    Reply::take(&mut unsafe { std::slice::from_raw_parts(data(answer.page.load(SeqCst)), PAGE) }).unwrap()
}

#[test]
fn a_replayed_call_changes_nothing_in_a_read_only_share() {
    let (host, mut client) = unconfined();
    let (node, before) = (client.find(READ_ONLY, "").unwrap(), host.state("ro"));
    client.at(WRITABLE, "file", Truncate { size: 0 }).unwrap();
    let operation = Create { name: name("file"), new: New { mode: libc::S_IFREG, uid: 7, gid: 7 }, target: b"" };
    let reply = replay_as(&host, &client, Request { share: READ_ONLY, node, operation });
    assert_eq!((i32::from(reply.error), host.state("ro")), (libc::EROFS, before));
}
