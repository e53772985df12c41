//! The server against a guest that writes the ring itself.
//!
//! Most tests take mounts and Landlock away, so that they show what the server's own checks do. `walls` shows theirs.

mod client;
#[path = "../../src/confinement.rs"]
#[allow(dead_code, reason = "only entering is tested")]
mod confinement;
mod mapped;
mod random;
mod replay;
mod walls;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use client::{
    Client, Host, LANDLOCK_CALLS, MOUNT_CALLS, PRIVATE_ROOT, PUBLIC_ROOT, READ_ONLY, SINGLE_FILE, WRITABLE, encoded,
    name, new,
};
use file_protocol::Operation::*;
use file_protocol::{self as protocol, Collision, Request, VERSION};
use libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFREG};
use rustix::io::Errno;

type Failure = Box<dyn std::error::Error>;

fn unconfined() -> (Host, Client) {
    client::take_away(&[MOUNT_CALLS, LANDLOCK_CALLS].concat());
    let host = Host::new();
    let client = Client::start(&host);
    (host, client)
}

fn mode(bits: u32) -> protocol::Operation<'static> {
    Change { change: protocol::Change { permissions: Some(bits), ..Default::default() } }
}

#[test]
fn another_version_is_refused() {
    assert_eq!(unconfined().1.ask(WRITABLE, 0, Root { version: VERSION + 1 }), Err(Errno::PROTO));
}

#[test]
fn a_name_is_never_a_path() {
    let (host, mut client) = unconfined();
    let (node, before) = (client.find(WRITABLE, "").unwrap(), host.state("outside"));
    for path in ["..", ".", "../outside/file", "way-out/file", "file\0", host.path("outside/file").to_str().unwrap()] {
        let stand_in = "x".repeat(path.len());
        for operation in [Lookup { name: name(&stand_in) }, Remove { name: name(&stand_in) }] {
            let mut request = encoded(Request { share: WRITABLE, node, operation });
            request.splice(request.len() - path.len().., path.bytes());
            assert_eq!(i32::from(client.send(&request, request.len(), 256).unwrap().0.error), libc::EINVAL, "{path}");
        }
    }
    assert_eq!(host.state("outside"), before);
}

#[test]
fn no_link_is_followed() {
    let (host, mut client) = unconfined();
    let before = host.state("outside");
    assert_eq!(client.find(WRITABLE, "way-out/file"), Err(Errno::NOTDIR));
    let create = |text| Create { name: name(text), new: new(S_IFREG | 0o600), target: b"" };
    assert_eq!(client.at(WRITABLE, "way-out", create("new")), Err(Errno::NOTDIR));
    assert_eq!(client.at(WRITABLE, "", create("link")), Err(Errno::EXIST));
    let marks = SetExtended { name: b"user.mark" };
    for operation in
        [Read { offset: 0, keeps_time: false }, Write { offset: None }, Truncate { size: 0 }, mode(0o777), marks]
    {
        assert!(client.at(WRITABLE, "link", operation).is_err(), "{operation:?}");
    }
    let (time, link) = (Some(protocol::Time { seconds: 1, nanoseconds: 0 }), client.find(WRITABLE, "link").unwrap());
    let change = protocol::Change { uid: Some(7), modified: time, ..Default::default() };
    client.ask(WRITABLE, link, Change { change }).unwrap();
    client.at(WRITABLE, "", Link { name: name("second"), node: link }).unwrap();
    assert!(host.path("rw/second").is_symlink());
    assert_eq!(host.state("outside"), before);
}

#[test]
fn a_link_that_takes_the_place_of_a_known_file_leads_nowhere() {
    let (host, mut client) = unconfined();
    let (file, folder) = (client.find(WRITABLE, "file").unwrap(), client.find(WRITABLE, "folder").unwrap());
    for known in ["file", "folder"] {
        fs::rename(host.path("rw").join(known), host.path(&format!("rw/old-{known}"))).unwrap();
        symlink(host.path("outside").join(known), host.path("rw").join(known)).unwrap();
    }
    let before = host.state("outside");
    client.ask(WRITABLE, file, Write { offset: Some(0) }).unwrap();
    client.ask(WRITABLE, folder, Create { name: name("new"), new: new(S_IFDIR | 0o700), target: b"" }).unwrap();
    assert_eq!(fs::read(host.path("rw/old-file")).unwrap(), b"payload");
    assert!(host.path("rw/old-folder/new").exists());
    assert_eq!(host.state("outside"), before);
}

#[test]
fn a_folder_that_the_host_moves_out_is_out_of_reach() {
    let (host, mut client) = unconfined();
    fs::create_dir_all(host.path("rw/folder/inner")).unwrap();
    let [root, inner] = ["", "folder/inner"].map(|path| client.find(WRITABLE, path).unwrap());
    fs::rename(host.path("rw/folder"), host.path("outside/moved")).unwrap();
    fs::write(host.path("outside/moved/inner/later"), client::SECRET).unwrap();
    for operation in [
        Lookup { name: name("later") },
        List { cursor: 0, position: 0, keeps_time: false },
        Remove { name: name("later") },
        mode(0o777),
    ] {
        assert_eq!(client.ask(WRITABLE, inner, operation), Err(Errno::NOENT));
    }
    let rename =
        Rename { name: name("file"), directory: inner, new_name: name("later"), collision: Collision::Replace };
    assert_eq!(client.ask(WRITABLE, root, rename), Err(Errno::NOENT));

    // Anywhere inside will do.
    fs::rename(host.path("outside/moved/inner"), host.path("rw/back")).unwrap();
    client.ask(WRITABLE, inner, Lookup { name: name("later") }).unwrap();
}

#[test]
fn a_single_file_gives_no_way_to_its_folder_and_shares_none_to_each_other() {
    let (_host, mut client) = unconfined();
    assert_eq!(client.at(SINGLE_FILE, "", Read { offset: 0, keeps_time: false }).unwrap(), b"single");
    assert_eq!(client.find(SINGLE_FILE, "outside"), Err(Errno::NOTDIR));
    let node = client.find(READ_ONLY, "file").unwrap();
    assert_eq!(client.ask(WRITABLE, node, Write { offset: None }), Err(Errno::STALE));
    assert_eq!(client.at(WRITABLE, "", Link { name: name("second"), node }), Err(Errno::STALE));
}

#[test]
fn no_device_or_set_id_file_can_be_made() {
    let (host, mut client) = unconfined();
    for mode in [S_IFCHR | 0o666, S_IFBLK | 0o666, S_IFREG | 0o4755, S_IFREG | 0o2755, S_IFIFO | 0o4755] {
        assert_eq!(
            client.at(WRITABLE, "", Create { name: name("new"), new: new(mode), target: b"" }),
            Err(Errno::PERM)
        );
    }
    assert_eq!(client.at(WRITABLE, "", CreateUnnamed { new: new(S_IFDIR | 0o4755) }), Err(Errno::PERM));
    assert_eq!(client.at(WRITABLE, "file", mode(0o4755)), Err(Errno::PERM));
    assert_eq!(client.at(WRITABLE, "file", SetExtended { name: b"security.capability" }), Err(Errno::OPNOTSUPP));
    client.at(WRITABLE, "folder", mode(0o2775)).unwrap();
    assert_eq!(fs::metadata(host.path("rw/folder")).unwrap().mode(), S_IFDIR | 0o2775);

    let node = client.find(WRITABLE, "file").unwrap();
    let allocate = Allocate { offset: 0, length: 1, punches: true };
    for operation in [Write { offset: Some(0) }, Write { offset: None }, Truncate { size: 1 }, allocate] {
        fs::set_permissions(host.path("rw/file"), PermissionsExt::from_mode(0o6755)).unwrap();
        assert_eq!(client.at(WRITABLE, "", Link { name: name("second"), node }), Err(Errno::PERM));
        client.ask(WRITABLE, node, operation).unwrap();
        assert_eq!(fs::metadata(host.path("rw/file")).unwrap().mode(), S_IFREG | 0o755, "{operation:?}");
    }
}

#[test]
fn only_a_root_that_nobody_else_can_reach_takes_set_id_files() {
    let (host, mut client) = unconfined();
    assert_eq!(client.at(PUBLIC_ROOT, "file", mode(0o4755)), Err(Errno::PERM));
    assert_eq!(client.at(PUBLIC_ROOT, "file", SetExtended { name: b"security.capability" }), Err(Errno::PERM));
    client.at(PRIVATE_ROOT, "file", mode(0o4755)).unwrap();
    assert_eq!(fs::metadata(host.path("rw/file")).unwrap().mode(), S_IFREG | 0o4755);

    let whiteout = Create { name: name("new"), new: new(S_IFCHR | 0o666), target: b"" };
    assert_eq!(client.at(PRIVATE_ROOT, "", whiteout), Err(Errno::PERM));
    let redirect = SetExtended { name: b"trusted.overlay.redirect" };
    assert_eq!(client.at(PRIVATE_ROOT, "folder", redirect), Err(Errno::OPNOTSUPP));
    assert_eq!(client.find(PRIVATE_ROOT, "way-out/file"), Err(Errno::NOTDIR));
}

#[test]
fn a_fifo_is_never_opened() {
    let (_host, mut client) = unconfined();
    client.at(WRITABLE, "", Create { name: name("fifo"), new: new(S_IFIFO | 0o600), target: b"" }).unwrap();
    assert_eq!(client.at(WRITABLE, "fifo", Open { reads: true, writes: false }), Err(Errno::INVAL));
}
