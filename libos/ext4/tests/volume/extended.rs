//! Extended attributes, beside `debugfs`. The model's random calls take them through kills and power cuts.

use libos_ext4::{Error, ExtendedName, NewNode};

use crate::disk::{Disk, Image};
use crate::model::read_extended;
use crate::{FILE, top, unmounted};

/// As the launcher has always made its volumes.
const FEATURES: &str = "none,has_journal,ext_attr,filetype,extent,64bit,flex_bg,sparse_super,large_file,huge_file,\
                        dir_nlink,extra_isize,metadata_csum";

fn name(text: &str) -> ExtendedName<'_> {
    ExtendedName::new(text.as_bytes()).unwrap()
}

fn shown(image: &Image, request: &str) -> String {
    String::from_utf8(image.debugfs(request)).unwrap()
}

#[test]
fn debugfs_reads_them_from_the_inode_and_from_a_block() {
    for features in [FEATURES, "^ext_attr"] {
        let disk = Disk::new(&Image::new(16, &["-O", features]), 0);
        let (volume, long) = (disk.mount(), "v".repeat(3000));
        let link = NewNode { mode: 0o120_777, target: b"target", ..FILE };
        for (path, new) in [("file", FILE), ("link", link), ("device", NewNode { mode: 0o020_600, device: 5, ..FILE })]
        {
            let ino = volume.create(Some(top(path)), &new).unwrap();
            volume.set_extended(ino, name("trusted.overlay.opaque"), b"y").unwrap();
            volume.set_extended(ino, name("user.empty"), b"").unwrap();
            assert_eq!(volume.attributes(ino).unwrap().sectors, 0);
            volume.set_extended(ino, name("security.long"), long.as_bytes()).unwrap();
            assert_eq!(volume.attributes(ino).unwrap().sectors, 8);
        }
        let image = unmounted(volume, &disk);
        for path in ["file", "link", "device"] {
            let listing = shown(&image, &format!("ea_list {path}"));
            assert!(listing.contains("trusted.overlay.opaque (1) = \"y\"") && listing.contains("user.empty (0)"));
            assert_eq!(shown(&image, &format!("ea_get -V {path} security.long")).trim_end(), long);
        }
        assert!(shown(&image, "stat link").contains("\"target\""));
    }
}

#[test]
fn those_of_debugfs_are_read_and_those_of_other_name_spaces_kept() {
    let long = "v".repeat(300);
    let commands = format!("mkdir d\nea_set d user.a one\nea_set d system.other two\nea_set d user.b {long}");
    let disk = Disk::new(&Image::new(16, &["-O", FEATURES]).edited(&commands), 0);
    let volume = disk.mount();
    let (ino, free) = (volume.lookup(top("d")).unwrap(), volume.usage().free_blocks);
    assert_eq!(read_extended(&volume, ino), [("user.a".into(), "one".into()), ("user.b".into(), long.into())].into());
    for outcome in [Ok(()), Err(Error::NotFound)] {
        assert_eq!(["user.a", "user.b"].map(|text| volume.remove_extended(ino, name(text))), [outcome; 2]);
    }
    assert_eq!((volume.extended(ino, name("user.a")), volume.usage().free_blocks), (Err(Error::NotFound), free + 1));
    assert_eq!(shown(&unmounted(volume, &disk), "ea_get -V d system.other").trim_end(), "two");
}

#[test]
fn a_block_that_two_files_share_is_copied_before_it_is_changed() {
    let image = Image::new(16, &[]).edited(&format!("mkdir a\nmkdir b\nea_set a user.x {}", "v".repeat(300)));
    let status = shown(&image, "stat a");
    let block = status.split("File ACL: ").nth(1).unwrap().split_whitespace().next().unwrap();
    // `e2fsck` corrects the count of references.
    let image = image.edited(&format!("sif b file_acl {block}")).after("e2fsck", &["-fy"], &[1]);
    let disk = Disk::new(&image, 0);
    let volume = disk.mount();
    let [a, b] = ["a", "b"].map(|path| volume.lookup(top(path)).unwrap());
    volume.set_extended(a, name("user.x"), &[b'w'; 200]).unwrap();
    assert_eq!([a, b].map(|ino| volume.extended(ino, name("user.x")).unwrap()), [vec![b'w'; 200], vec![b'v'; 300]]);
    unmounted(volume, &disk);
}

#[test]
fn what_does_not_fit_changes_nothing() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    let [file, other] = ["file", "other"].map(|path| volume.create(Some(top(path)), &FILE).unwrap());
    [file, other].into_iter().for_each(|ino| volume.set_extended(ino, name("user.a"), b"old").unwrap());
    assert_eq!(volume.set_extended(file, name("user.a"), &[1; 4041]), Err(Error::NoSpace));
    assert_eq!(volume.extended(file, name("user.a")).unwrap(), b"old");
    assert_eq!(volume.set_extended(file, name("user.a"), &[1; 4040]), Ok(()));
    volume.write(file, 0, &vec![7; 16 << 20]).unwrap();
    assert_eq!(volume.set_extended(other, name("user.a"), &[1; 200]), Err(Error::NoSpace));
    assert_eq!(volume.extended(other, name("user.a")).unwrap(), b"old");
    unmounted(volume, &disk);
    for text in ["user.", "system.posix_acl_access", "plain", "user.\0", &format!("user.{}", "n".repeat(251))] {
        assert!(ExtendedName::new(text.as_bytes()).is_none(), "{text}");
    }
}
