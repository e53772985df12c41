//! Reads what the real `mkfs.erofs` makes, whole and damaged.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use libos_erofs::{BLOCK, Error, Image, Inode};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tempfile::TempDir;

fn tree() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let at = |name: &str| root.path().join(name);
    for size in [0, 1, 4095, 4096, 4097, 20_000] {
        fs::write(at(&format!("file-{size}")), (0..=250).cycle().take(size).collect::<Vec<u8>>()).unwrap();
    }
    fs::create_dir_all(at("deep/er/empty")).unwrap();
    fs::create_dir(at("many")).unwrap();
    // Several blocks of names, some of which sort before `.` and some of which start others.
    for name in (0..400).map(|n| format!("name-{n}")).chain(["!".into(), "-".into(), "é".into(), "x".repeat(254)]) {
        fs::write(at("many").join(name), "").unwrap();
    }
    symlink("../file-1", at("deep/link")).unwrap();
    fs::hard_link(at("file-4097"), at("deep/twin")).unwrap();
    root
}

fn pack(tree: &Path, options: &[&str]) -> Vec<u8> {
    let image = tempfile::NamedTempFile::new().unwrap();
    let made = Command::new("mkfs.erofs")
        .arg("--quiet")
        .args(options)
        .arg(image.path())
        .arg(tree)
        .output()
        .expect("erofs-utils");
    assert!(made.status.success(), "{made:?}");
    fs::read(image.path()).unwrap()
}

fn assert_same(image: &Image, inode: &Inode, path: &Path) {
    let host = fs::symlink_metadata(path).unwrap();
    assert_eq!((inode.mode, inode.uid, inode.gid), (host.mode(), host.uid(), host.gid()), "{path:?}");
    let content = [inode.data.body, inode.data.tail].concat();
    if host.is_symlink() {
        assert_eq!(content, fs::read_link(path).unwrap().as_os_str().as_encoded_bytes());
    } else if host.is_file() {
        assert_eq!((content, u64::from(inode.links)), (fs::read(path).unwrap(), host.nlink()), "{path:?}");
    } else {
        let mut entries = Vec::new();
        let mut position = 0;
        // One at a time, so that every position is resumed from.
        while let Some(entry) = first_from(inode, position) {
            position = entry.position + 1;
            entries.push(entry);
        }
        assert_eq!(entries.len(), fs::read_dir(path).unwrap().count(), "{path:?}");
        for entry in entries {
            assert_eq!(inode.lookup(entry.name), Ok(Some(entry.inode)));
            assert_eq!(inode.lookup(&[entry.name, b"?"].concat()), Ok(None));
            let child = image.inode(entry.inode).unwrap();
            assert_eq!(entry.kind, child.mode & 0o170_000);
            assert_same(image, &child, &path.join(str::from_utf8(entry.name).unwrap()));
        }
    }
}

fn first_from<'a>(directory: &Inode<'a>, position: usize) -> Option<libos_erofs::Entry<'a>> {
    let mut first = None;
    let take = |entry| {
        first = Some(entry);
        false
    };
    directory.list(position, take).unwrap();
    first
}

#[test]
fn every_uncompressed_layout_reads_as_its_source() {
    let tree = tree();
    for options in [&["-Enoinline_data"][..], &[], &["-Eforce-inode-compact", "-T0"], &["-Eforce-inode-extended"]] {
        let bytes = pack(tree.path(), options);
        let image = Image::parse(&bytes).unwrap();
        assert_same(&image, &image.inode(image.root()).unwrap(), tree.path());
    }
}

#[test]
fn without_inline_data_a_file_can_be_mapped_whole() {
    let tree = tree();
    let bytes = pack(tree.path(), &["-Enoinline_data"]);
    let image = Image::parse(&bytes).unwrap();
    let file = image.inode(image.inode(image.root()).unwrap().lookup(b"file-4097").unwrap().unwrap()).unwrap();
    let mut padded = fs::read(tree.path().join("file-4097")).unwrap();
    padded.resize(2 * BLOCK, 0);
    assert_eq!(file.data.offset % BLOCK, 0);
    assert_eq!(bytes[file.data.offset..][..2 * BLOCK], padded);
    assert_eq!(file.modified.0, fs::metadata(tree.path().join("file-4097")).unwrap().mtime());
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    let tree = tree();
    let whole = pack(tree.path(), &[]);
    assert_eq!(Image::parse(&[0; BLOCK]).err(), Some(Error::NotErofs));
    assert_eq!(Image::parse(&whole[..whole.len() - 1]).err(), Some(Error::Truncated));
    assert_eq!(Image::parse(&pack(tree.path(), &["--chunksize=4096"])).err(), Some(Error::Unsupported));

    let compressed = pack(tree.path(), &["-zlz4"]);
    let file = Image::parse(&compressed)
        .and_then(|image| image.inode(image.inode(image.root())?.lookup(b"file-20000")?.unwrap()));
    assert_eq!(file.err(), Some(Error::Unsupported));
}

#[test]
fn a_damaged_image_gives_only_errors_and_bytes_of_its_own() {
    let whole = pack(tree().path(), &[]);
    let used: Vec<usize> = (0..whole.len()).filter(|&at| whole[at] != 0).collect();
    // Most damage goes to the first block, which holds the superblock and the root.
    let place = prop_oneof![1024..BLOCK, proptest::sample::select(used)];
    let extreme = proptest::sample::select(vec![0, u64::MAX, u64::MAX >> 1]);
    let bytes = (prop_oneof![any::<u64>(), extreme], proptest::sample::select(vec![1, 1, 1, 2, 4, 8]));
    let damage = proptest::collection::vec((place, bytes), 1..40);
    let config = Config { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let check = |damage: Vec<(usize, (u64, usize))>| {
        let mut bytes = whole.clone();
        for (at, (value, width)) in damage {
            bytes[at / width * width..][..width].copy_from_slice(&value.to_le_bytes()[8 - width..]);
        }
        let Ok(image) = Image::parse(&bytes) else { return Ok(()) };
        let mut pending = vec![image.root()];
        // A damaged directory may hold itself.
        for _ in 0..500 {
            let Some(number) = pending.pop() else { break };
            let Ok(inode) = image.inode(number) else { continue };
            prop_assert!(inode.data.offset + inode.data.body.len().next_multiple_of(BLOCK) <= bytes.len());
            let _ = image.extended(&inode, |_| {});
            let _ = inode.lookup(b"name-200");
            let _ = inode.list(0, |entry| {
                assert!(!entry.name.is_empty() && !entry.name.contains(&b'/') && entry.position < inode.data.len());
                pending.push(entry.inode);
                true
            });
        }
        Ok(())
    };
    TestRunner::new(config).run(&damage, check).unwrap();
}
