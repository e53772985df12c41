//! What the server writes from a dead guest's tables of mapped pages.

use std::fs;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use blk_client::memory::GuestMemory;
use file_protocol::{MappedPage, mapped_pages_of};

use crate::client::{self, Client, Host, LANDLOCK_CALLS, MOUNT_CALLS, READ_ONLY, SINGLE_FILE, WRITABLE};

#[test]
fn mapped_pages_are_written_only_where_a_call_could_write() {
    const MAPPED_AT: u64 = 1 << 20;
    const TWIN_AT: u64 = 2 << 20;
    client::take_away(&[MOUNT_CALLS, LANDLOCK_CALLS].concat());
    let (host, memory) = (Host::new(), GuestMemory { file: tempfile::tempfile().unwrap(), most_bytes: 1 << 20 });
    memory.file.set_len(3 << 20).unwrap();
    let put = |at, words: &[u64]| {
        memory.file.write_all_at(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>(), at).unwrap();
    };
    memory.file.write_all_at(b"X\0\0\0\0Y, and bytes past the end", MAPPED_AT).unwrap();
    let (mut client, before) = (Client::start_with(&host, Some(&memory)), ["ro", "outside"].map(|it| host.state(it)));
    put(8, &[u64::from_le_bytes(*b"S5NDIRT1"), 64]);
    for (share, names) in [(WRITABLE, &["link", "folder"][..]), (READ_ONLY, &["file"]), (SINGLE_FILE, &[""])] {
        let (header, page) = (64 * u64::from(share + 1), 4096 * u64::from(share + 1));
        put(header, &[header + 64, mapped_pages_of(share), 1, page]);
        let nodes = names.iter().map(|name| client.find(share, name).unwrap()).chain([12345]);
        let pages = nodes.flat_map(|node| {
            let sound = MappedPage { node, offset: 0, mapped_at: MAPPED_AT, twin_at: TWIN_AT };
            [MappedPage { offset: u64::MAX, ..sound }, MappedPage { twin_at: u64::MAX, ..sound }, sound]
        });
        for (slot, mapped) in (page + 8..).step_by(48).zip(pages) {
            put(slot, &[&[0, u64::MAX][..], &<[u64; 4]>::from(mapped)].concat());
        }
    }
    drop(client);
    let started = Instant::now();
    while fs::read(host.path("single")).unwrap() != b"XinglY" {
        assert!(started.elapsed() < Duration::from_secs(120), "the last share's page was not written");
        sleep(Duration::from_millis(5));
    }
    assert_eq!(["ro", "outside"].map(|it| host.state(it)), before);
}
