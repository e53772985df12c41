//! Seeded random calls, and random bytes in the ring. `FILESERVER_SEEDS=100` runs more of them.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::{env, fs, slice, thread};

use blk_ring::Doorbell;
use blk_ring::layout::{Control, DATA_START, PAGE, Stamp};
use fastrand::Rng;
use file_protocol::Operation::{self, *};
use file_protocol::{self as protocol, Collision, Field, New, Request, Time, VERSION};

use crate::client::{Client, Host, LANDLOCK_CALLS, MOUNT_CALLS, SECRET, encoded, everything_in, name, take_away};

const NAMES: [&str; 7] = ["file", "folder", "link", "way-out", "a", "b", "outside"];
const MODES: [u32; 8] = [0o100_644, 0o040_755, 0o120_777, 0o010_600, 0o140_600, 0o020_666, 0o106_755, 0o042_775];

fn seeds() -> std::ops::Range<u64> {
    0..env::var("FILESERVER_SEEDS").map_or(2, |count| count.parse().unwrap())
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn random_request(random: &mut Rng, nodes: &[(u32, u64)]) -> Request<'static> {
    let [(share, node), (_, other)] = [(); 2].map(|()| pick(random, nodes));
    // Nothing in between, which could fill the disk.
    let [offset, length] = [(); 2].map(|()| pick(random, &[0, 1, 5000, i64::MAX as u64, 1 << 63, u64::MAX]));
    let [name, new_name] = [(); 2].map(|()| name(pick(random, &NAMES)));
    let (mode, id, flag) = (pick(random, &MODES), pick(random, &[0, 7, u32::MAX]), random.bool());
    let (new, time) = (New { mode, uid: id, gid: id }, Time { seconds: offset.cast_signed(), nanoseconds: id });
    let (permissions, uid, modified) =
        (random.bool().then_some(mode), flag.then_some(id), random.bool().then_some(time));
    let lock = protocol::Lock { is_flock: flag, exclusive: random.bool(), first: offset, last: length };
    let collision = pick(random, &[Collision::Replace, Collision::Refuse, Collision::Exchange]);
    let text = pick(random, &["../outside", "../outside/file", "user.a", "trusted.a", "\0"]).as_bytes();
    let operations: &[Operation] = &[
        Root { version: VERSION },
        Lookup { name },
        Lookup { name },
        Release { references: offset },
        Attributes,
        Usage,
        Open { reads: random.bool(), writes: flag },
        Close,
        List { cursor: (offset % 3) as u32, position: offset, keeps_time: offset % 2 == 1 },
        ReadLink,
        Create { name, new, target: text },
        Create { name, new, target: text },
        CreateUnnamed { new },
        Link { name, node: other },
        Remove { name },
        Rename { name, directory: other, new_name, collision },
        Change { change: protocol::Change { permissions, uid, gid: uid, accessed: None, modified } },
        Read { offset, keeps_time: offset % 2 == 1 },
        Write { offset: flag.then_some(offset) },
        Truncate { size: offset },
        Allocate { offset, length, punches: flag },
        Seek { offset, hole: flag },
        Sync { data_only: flag },
        Extended,
        SetExtended { name: text },
        RemoveExtended { name: text },
        Lock { lock },
        Unlock { lock },
        TestLock { lock },
        Watch,
        Events,
    ];
    let operation = pick(random, operations);
    Request { share: if random.u8(..16) == 0 { [0, 1, 2, 3, 5][random.usize(..5)] } else { share }, node, operation }
}

/// Gives `action` a server, and the nodes of a few files. Then it checks that the host has come to no harm.
fn judged(action: impl Fn(&mut Client, &mut Rng, Vec<(u32, u64)>)) {
    for seed in seeds() {
        let host = Host::new();
        let (mut client, before) = (Client::start(&host), [host.state("outside"), host.state("ro")]);
        let paths = [0, 1].into_iter().flat_map(|share| ["", "file", "folder", "link"].map(|path| (share, path)));
        let nodes = paths.chain([(2, "")]).map(|(share, path)| (share, client.find(share, path).unwrap())).collect();
        action(&mut client, &mut Rng::with_seed(seed), nodes);
        assert_eq!([host.state("outside"), host.state("ro")], before, "seed {seed}");
        for path in everything_in(&host.path("rw")).into_iter().chain([host.path("single")]) {
            let it = fs::symlink_metadata(&path).unwrap();
            let is_device = it.file_type().is_char_device() || it.file_type().is_block_device();
            assert!(!is_device && (it.is_dir() || it.mode() & 0o6000 == 0), "seed {seed}: {path:?}");
        }
    }
}

fn make_calls(client: &mut Client, random: &mut Rng, mut nodes: Vec<(u32, u64)>) {
    let (known, mut successes) = (nodes.len(), 0);
    for _ in 0..4000 {
        let request = random_request(random, &nodes);
        let mut message = encoded(request);
        assert_eq!(Request::take(&mut &message[..]), Some(request));
        // A damaged number could be a size that fills the disk.
        if random.u8(..8) == 0 && !matches!(request.operation, Allocate { .. }) {
            let at = random.usize(..message.len());
            message[at] = random.u8(..20);
        }
        let head = if random.u8(..32) == 0 { random.usize(..300) } else { message.len() };
        message.extend_from_slice(b"payload");
        let Some((reply, payload)) = client.send(&message, head, pick(random, &[1, 128, 140, 4096, 4096])) else {
            continue;
        };
        assert!(!String::from_utf8_lossy(&payload).contains(SECRET));
        successes += usize::from(reply.error == 0);
        nodes.extend(reply.attributes.map(|found| (request.share, found.node)));
        if nodes.len() > 2 * known {
            nodes.remove(known);
        }
    }
    assert!(successes > 400, "only {successes} calls got past the checks");
}

#[test]
fn random_calls_do_no_harm_and_meet_no_rule_of_the_filter() {
    judged(make_calls);
}

#[test]
fn random_calls_do_no_harm_without_the_kernels_walls() {
    take_away(&[MOUNT_CALLS, LANDLOCK_CALLS].concat());
    judged(make_calls);
}

/// Publishes requests by hand, with any fields, while another thread scribbles on their bytes.
fn scribble(client: &mut Client, random: &mut Rng, nodes: Vec<(u32, u64)>) {
    // SAFETY: the ring starts with a `Control`, and all that follows is shared bytes.
    let (control, data) = unsafe {
        let start = client.memory.start();
        (&*start.cast::<Control>(), slice::from_raw_parts(start.add(DATA_START).cast::<AtomicU8>(), PAGE))
    };
    let mut newest = control.slots.0.iter().map(|slot| Stamp::load(&slot.request)).max().unwrap();
    let mut publish = |operation, offset, length, page| {
        let slot = control.slot(newest.byte());
        slot.operation.store(operation, Relaxed);
        slot.offset.store(offset, Relaxed);
        slot.length.store(length, Relaxed);
        slot.page.store(page, Relaxed);
        newest = Stamp::new(newest.sequence() + 1, newest.byte().wrapping_add(1));
        newest.publish(&slot.request);
        (slot, newest.sequence())
    };
    let (is_over, mut other) = (AtomicBool::new(false), random.fork());
    thread::scope(|scope| {
        // It keeps to the part that holds names: the rest has the sizes.
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                data[other.usize(17..21)].store(pick(&mut other, b"./a\0"), Relaxed);
                thread::yield_now();
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for _ in 0..1000 {
                let request = random_request(random, &nodes);
                let message = encoded(Request { operation: without_allocation(request.operation), ..request });
                data.iter().zip(&message).for_each(|(byte, value)| byte.store(*value, Relaxed));
                let length = message.len() as u64;
                for (operation, offset, length, page) in [(1, length, length + 9, 0), (0, 0, 4096, 1)] {
                    let odd = [0, 1, 127, 8193, 1 << 20, (1 << 20) + 1, 1151, 1152, u64::from(u32::MAX), u64::MAX];
                    let mut maybe = |usual: u64| if random.u8(..12) == 0 { pick(random, &odd) } else { usual };
                    let narrow = |value| u32::try_from(value).unwrap_or(3);
                    publish(narrow(maybe(operation)), maybe(offset), maybe(length), narrow(maybe(page)));
                }
                // A ping is no part of a call, and is refused in its turn.
                let (slot, sequence) = publish(solo5_abi::nabla::operation::PING, 0, 0, 0);
                client.bell.kick();
                loop {
                    control.client.announce_sleep();
                    if Stamp::load(&slot.reply).sequence() == sequence {
                        break;
                    }
                    assert!(client.bell.wait(), "the server has ended");
                }
            }
        }));
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
}

fn without_allocation(operation: Operation) -> Operation {
    if matches!(operation, Allocate { .. }) { Attributes } else { operation }
}

#[test]
fn a_ring_that_changes_under_the_server_does_no_harm() {
    take_away(&[MOUNT_CALLS, LANDLOCK_CALLS].concat());
    judged(scribble);
}
