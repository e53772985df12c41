//! Whatever a guest sends, nothing changes outside the copy, and a tar stream is a tree.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use libos_launch::files::{Change, Extended, Header};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::extract::extract;
use crate::archive::tar::{self, Kind};
use crate::files::{Members, TarStream, split};

const FOLDER: u32 = 0o040_755;
const LINK: u32 = 0o120_777;
const FILE: u32 = 0o106_755;

fn header(path: &str, mode: u32, target: &str) -> Header {
    Header { path: path.into(), mode, target: target.into(), size: (mode == FILE).into(), ..Header::default() }
}

fn any_header() -> impl Strategy<Value = Header> {
    let path = prop_oneof![
        12 => select(&["a", "a", "b", "a/b", "a/secret", "planted", "planted/secret"][..]),
        1 => select(&["", "..", "../secret", "a/../../secret", "/a", "a/", "./a", "a\0", "\x1b["][..]),
    ];
    let target = select(&["a", "b", "a/secret", "planted/secret", "..", "../..", "../secret", "../../secret"][..]);
    let mode = select(&[FOLDER, FOLDER, FOLDER, LINK, LINK, FILE, FILE, 0o010_666, 0o020_666, 0o060_666][..]);
    (path, mode, target, 0..6).prop_map(|(path, mode, target, chance)| match chance {
        0 => Header { is_hard_link: true, size: 0, ..header(path, FILE, target) },
        _ => header(path, mode, target),
    })
}

/// Each file has one byte of data.
fn encode(headers: &[Header]) -> Vec<u8> {
    headers.iter().flat_map(|it| it.encode().unwrap().into_iter().chain((0..it.size).map(|_| b'x'))).collect()
}

fn any_stream() -> impl Strategy<Value = Vec<u8>> {
    let damage = prop::option::weighted(0.2, any::<(Index, u8)>());
    (prop::collection::vec(any_header(), 0..6), damage).prop_map(|(headers, damage)| {
        let mut bytes = [encode(&[header("", FOLDER, "")]), encode(&headers)].concat();
        damage.inspect(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        bytes
    })
}

fn all_in(folder: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| (it.path(), it.metadata().unwrap()));
    entries.flat_map(|it| [if it.1.is_dir() { all_in(&it.0) } else { Vec::new() }, vec![it]].concat()).collect()
}

/// Copies to `outer/copy`, which has a link to `outer` already.
fn check_extraction(bytes: &[u8]) -> io::Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    let (outer, copy) = (scratch.path().join("outer"), scratch.path().join("outer/copy"));
    fs::create_dir_all(&copy).unwrap();
    [scratch.path(), &outer].iter().for_each(|folder| fs::write(folder.join("secret"), "kept").unwrap());
    symlink(&outer, copy.join("planted")).unwrap();
    let outside = || -> BTreeSet<_> {
        let all = all_in(scratch.path()).into_iter().filter(|(path, _)| !path.starts_with(&copy));
        all.map(|(path, it)| (path, it.ino(), it.mode(), it.nlink(), it.len(), it.mtime())).collect()
    };
    let (before, mut members) = (outside(), Members::new(bytes));
    let outcome =
        members.top().and_then(|top| extract(outer.as_os_str().as_bytes(), b"copy", top, &mut members, false));
    assert_eq!(outside(), before);
    for (path, it) in all_in(&copy) {
        assert!(it.mode() & 0o6000 == 0 && !matches!(it.mode() >> 12, 2 | 6), "{path:?} is set-user-ID, or a device");
    }
    outcome.inspect_err(|error| assert!(!error.to_string().contains(char::is_control), "{error:?}"))
}

#[test]
fn a_sound_tree_is_taken_and_a_path_through_a_link_is_not() {
    let start = [header("", FOLDER, ""), header("a", LINK, ".."), header("b", FOLDER, ""), header("b/c", FILE, "")];
    check_extraction(&encode(&start)).unwrap();
    let hard_link = |target| Header { is_hard_link: true, size: 0, ..header("d", FILE, target) };
    check_extraction(&encode(&[&start[..], &[hard_link("b/c")]].concat())).unwrap();
    for bad in [header("a/secret", FILE, ""), header("a", FOLDER, ""), header("..", FOLDER, ""), hard_link("a/secret")]
    {
        check_extraction(&encode(&[&start[..], &[bad]].concat())).unwrap_err();
    }
}

#[test]
fn a_folders_attributes_are_not_kept_until_it_is_full() {
    let (scratch, note) = (tempfile::tempdir().unwrap(), Extended { name: "user.note".into(), value: "a".into() });
    let mut bytes = encode(&[Header { extended: vec![note], ..header("", FOLDER, "") }, header("a", FILE, "")]);
    bytes.pop();
    let mut members = Members::new(&bytes[..]);
    extract(scratch.path().as_os_str().as_bytes(), b"copy", members.top().unwrap(), &mut members, false).unwrap_err();
    let length = rustix::fs::getxattr(scratch.path().join("copy"), "user.note", &mut [0_u8; 8][..]);
    assert!(matches!(length, Ok(1) | Err(rustix::io::Errno::OPNOTSUPP)), "{length:?}");
}

#[test]
fn a_deletion_is_a_whiteout_and_no_other_file_looks_like_one() {
    let layer = |last| {
        let (bytes, mut tar) = (encode(&[header("", FOLDER, ""), header("a", FOLDER, ""), last]), Vec::new());
        TarStream::layer(Members::new(&bytes[..])).read_to_end(&mut tar).map(|_| tar)
    };
    let tar = layer(Header { change: Change::Deleted, ..header("a/b", 0, "") }).unwrap();
    assert_eq!(tar::next(&mut &tar[1024..]).unwrap().unwrap().path, b"a/.wh.b");
    layer(header("a/.wh.b", FILE, "")).unwrap_err();
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn nothing_changes_outside_the_copy(bytes in any_stream()) {
        _ = check_extraction(&bytes);
    }

    #[test]
    fn each_member_of_a_tar_stream_lies_in_a_folder_that_came_before(bytes in any_stream()) {
        let (mut members, mut stream) = (Members::new(&bytes[..]), Vec::new());
        _ = members.top().and_then(|top| TarStream::named(b"top", top, members)?.read_to_end(&mut stream));
        let (mut rest, mut folders) = (&stream[..], BTreeSet::from([Vec::new()]));
        while let Some(member) = tar::next(&mut rest).unwrap() {
            let path = member.path.strip_suffix(b"/").unwrap_or(&member.path);
            prop_assert!(path.starts_with(b"top") && folders.contains(split(path).0) && split(path).1 != b"..");
            if member.kind == Kind::Folder { folders.insert(path.to_vec()) } else { folders.remove(path) };
            rest = rest.get(usize::try_from(member.size.next_multiple_of(tar::RECORD)).unwrap()..).unwrap_or_default();
        }
    }
}
