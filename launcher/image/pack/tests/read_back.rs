//! What is written is read back by the library OS's reader, and by erofs-utils.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use libos_erofs::Image;
use nabla_pack::{Attributes, Content, Copier, CopyError, Id, Node, Rules, Treatment, Tree, Writer};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use rustix::fs::Stat;

fn attributes() -> impl Strategy<Value = Attributes> {
    let extended = btree_map("(user|security)\\.[a-z]{1,9}".prop_map(String::into_bytes), bytes(3000), 0..3);
    (0..0o10000_u16, any::<(u32, u32, i64)>(), 0..1_000_000_000_u32, extended).prop_map(
        |(permissions, (user, group, seconds), nanoseconds, extended)| Attributes {
            permissions,
            user,
            group,
            modified: (seconds, nanoseconds),
            extended,
        },
    )
}

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    (prop_oneof![1..40_usize, 1..most], 1..=255_u8).prop_map(|(length, byte)| vec![byte; length])
}

fn compare(image: &Image, number: u64, tree: &Tree, id: Id, data: &BTreeMap<Id, Vec<u8>>) {
    let (inode, wanted) = (image.inode(number).unwrap(), &tree[id].attributes);
    let mut extended = BTreeMap::new();
    image.extended(&inode, |it| _ = extended.insert([it.prefix, it.name].concat(), it.value.to_vec())).unwrap();
    let permissions = u16::try_from(inode.mode & 0o7777).unwrap();
    let found = Attributes { permissions, user: inode.uid, group: inode.gid, modified: inode.modified, extended };
    assert_eq!(&found, wanted);
    let Some(entries) = tree.entries(id) else {
        return assert_eq!([inode.data.body, inode.data.tail].concat(), data[&id]);
    };
    let mut names = Vec::new();
    let take = |entry: libos_erofs::Entry| {
        names.push(entry.name.to_vec());
        true
    };
    inode.list(0, take).unwrap();
    assert!(names.iter().eq(entries.keys()));
    for (name, child) in entries {
        compare(image, inode.lookup(name).unwrap().unwrap(), tree, *child, data);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..ProptestConfig::default() })]
    #[test]
    fn any_tree_comes_back(
        steps in vec((any::<Index>(), "[!-,a-c]{1,3}|[a-z]{255}", 0..12, attributes(), bytes(9000)), 0..120),
    ) {
        let out = tempfile::NamedTempFile::new().unwrap();
        let (mut writer, mut tree) = (Writer::new(out.as_file()).unwrap(), Tree::default());
        let (mut folders, mut data) = (vec![Tree::ROOT; 8], BTreeMap::new());
        for (parent, name, kind, attributes, mut bytes) in steps {
            let content = match kind {
                0 => Content::Folder(BTreeMap::new()),
                1..4 => {
                    bytes.truncate(4095);
                    Content::Link(bytes.clone())
                }
                _ => Content::File(writer.add(&bytes[..], bytes.len() as u64).unwrap()),
            };
            let id = tree.add(*parent.get(&folders), name.as_bytes(), Node { attributes, content });
            folders.extend((kind == 0).then_some(id));
            data.insert(id, bytes);
        }
        writer.finish(&tree).unwrap();
        let bytes = fs::read(out.path()).unwrap();
        let image = Image::parse(&bytes).unwrap();
        compare(&image, image.root(), &tree, Tree::ROOT, &data);
        prop_assert!(Command::new("fsck.erofs").arg("--extract").arg(out.path()).status().unwrap().success());
    }
}

struct NextUser;

impl Rules for NextUser {
    const KEEPS_EXTENDED_ATTRIBUTES: bool = true;

    fn treatment(&self, _: &Path, _: &Stat) -> Treatment {
        Treatment::Copy
    }

    fn owner(&self, status: &Stat) -> (u32, u32) {
        (status.st_uid + 1, 7)
    }
}

/// Moves one folder once data has been read.
struct Moving<'a>(&'a Path, &'a Path);

impl Rules for Moving<'_> {
    const KEEPS_EXTENDED_ATTRIBUTES: bool = false;

    fn treatment(&self, _: &Path, _: &Stat) -> Treatment {
        Treatment::Copy
    }

    fn owner(&self, _: &Stat) -> (u32, u32) {
        (0, 0)
    }

    fn count(&mut self, _: usize) {
        _ = fs::rename(self.0, self.1);
    }
}

#[test]
fn a_folder_that_moves_meanwhile_leads_nowhere_outside() {
    let (top, out) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
    let at = |path: &str| top.path().join(path);
    fs::create_dir_all(at("root/a")).unwrap();
    for path in ["root/a/file", "root/b", "b"] {
        fs::write(at(path), path).unwrap();
    }
    let (mut writer, mut tree) = (Writer::new(&out).unwrap(), Tree::default());
    let copied = Copier::new(&mut tree, &mut writer, Moving(&at("root/a"), &at("a"))).copy(&at("root"), "/".as_ref());
    assert!(matches!(copied, Err(CopyError { from, .. }) if from == at("root/a")));
    assert_eq!(tree.file("/b"), None);
}

#[test]
fn a_folder_keeps_its_links_and_gets_the_given_owners() {
    let (root, out) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let at = |path: &str| root.path().join(path);
    fs::create_dir_all(at("a/b")).unwrap();
    fs::write(at("a/b/file"), "text").unwrap();
    fs::hard_link(at("a/b/file"), at("same")).unwrap();
    symlink("/etc", at("a/link")).unwrap();
    let (mut writer, mut tree) = (Writer::new(out.as_file()).unwrap(), Tree::default());
    Copier::new(&mut tree, &mut writer, NextUser).copy(root.path(), "/".as_ref()).unwrap();
    writer.finish(&tree).unwrap();

    let bytes = fs::read(out.path()).unwrap();
    let image = Image::parse(&bytes).unwrap();
    let step = |number, name: &str| image.inode(number).unwrap().lookup(name.as_bytes()).unwrap().unwrap();
    let number = |path: &str| path.split('/').fold(image.root(), step);
    let file = image.inode(number("same")).unwrap();
    assert_eq!(number("a/b/file"), number("same"));
    assert_eq!((file.data.body, file.links), (&b"text"[..], 2));
    assert_eq!((file.uid, file.gid), (root.path().metadata().unwrap().uid() + 1, 7));
    assert_eq!(image.inode(number("a/link")).unwrap().data.run(0), b"/etc");
    assert_eq!((image.inode(number("a")).unwrap().links, number("a/b/..")), (3, number("a")));
}

#[test]
fn the_data_of_a_replaced_file_is_gone() {
    let out = tempfile::NamedTempFile::new().unwrap();
    let (mut writer, mut tree) = (Writer::new(out.as_file()).unwrap(), Tree::default());
    for text in [b"secret", b"public"] {
        tree.add(Tree::ROOT, b"key", Node::new(0o600, Content::File(writer.add(&text[..], 6).unwrap())));
    }
    writer.finish(&tree).unwrap();
    let bytes = fs::read(out.path()).unwrap();
    assert_eq!([b"secret", b"public"].map(|text| bytes.windows(6).any(|it| it == text)), [false, true]);
}
