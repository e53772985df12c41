//! What a union's upper half needs. The model's random calls take it through kills and power cuts.

use libos_ext4::{Error, NewNode};

use crate::disk::{Disk, Image};
use crate::{DIRECTORY, FILE, top, unmounted};

#[test]
fn a_whiteout_is_the_character_device_0_0() {
    let disk = Disk::new(&Image::new(16, &[]), 0);
    let volume = disk.mount();
    for (path, new) in [("moved", DIRECTORY), ("removed", FILE), ("made", NewNode::WHITEOUT), ("to", NewNode::WHITEOUT)]
    {
        volume.create(Some(top(path)), &new).unwrap();
    }
    volume.transaction(|steps| steps.rename(top("moved"), top("to"), true)).unwrap();
    volume.create(Some(top("removed")), &NewNode::WHITEOUT).unwrap();
    let image = unmounted(volume, &disk);
    let shown = |path| String::from_utf8(image.debugfs(&format!("stat {path}"))).unwrap();
    for status in ["moved", "removed", "made"].map(shown) {
        assert!(status.contains("character special") && status.contains("number: 00:00"), "{status}");
    }
    assert!(shown("to").contains("Type: directory"));
}

#[test]
fn without_an_inode_for_the_whiteout_nothing_changes() {
    let disk = Disk::new(&Image::new(16, &["-N", "16"]), 0);
    let volume = disk.mount();
    let files = Vec::from_iter((0..).map_while(|it: u8| volume.create(Some(top(&it.to_string())), &FILE).ok()));
    assert_eq!(
        ["1", "new"].map(|to| volume.transaction(|steps| steps.rename(top("0"), top(to), true))),
        [Err(Error::NoSpace); 2]
    );
    assert_eq!(volume.create(Some(top("0")), &NewNode::WHITEOUT), Err(Error::NoSpace));
    assert_eq!(["0", "1", "new"].map(|it| volume.lookup(top(it)).ok()), [Some(files[0]), Some(files[1]), None]);
    unmounted(volume, &disk);
}
