//! What a program finds when it starts: the mounts, `/dev`, its working directory and its standard streams.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;

use libos_erofs::Image;
use libos_launch::{DeviceNode, Mount, MountKind, SmallFile};

use crate::calls::Task;
use crate::fs::attributes::{Change, Kind};
use crate::fs::filesystem::FileSystem;
use crate::fs::image::ImageFs;
use crate::fs::mounting::{make_directories, make_parent};
use crate::fs::naming::Wanted;
use crate::fs::tmpfs::{self, MemoryFs};
use crate::fs::union::Union;
use crate::fs::walk::{Caller, Links, Path};
use crate::fs::{self, devices, hostfs, mount, restricting, streams, volume};
use crate::{Errno, Result, ipc, procfs, tty};

const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Mounts everything, enters the working directory, and opens descriptors 0 to 2. An error is a line for the user.
pub fn start(cx: &mut Task) -> Result<(), String> {
    let image = Image::parse(cx.machine().root).map_err(|error| format!("the root image {error}; build it again"))?;
    let launch = &cx.machine().launch;
    let root: Rc<dyn FileSystem> = match launch.root_share {
        Some(share) => Rc::new(hostfs::root(share, image, cx)?),
        None => Rc::new(Union::of_launch(ImageFs::new(image), cx)?),
    };
    mount_system(root.clone(), cx).map_err(|error| {
        format!("can't mount /dev, /proc, /sys and /tmp ({error:?}); each must be a folder in the image, or absent")
    })?;
    for SmallFile { path, bytes } in &launch.files {
        tmpfs::mounting::small_file(path, bytes, launch.read_only_root, cx)
            .and_then(|()| if launch.read_only_root { restricting::keep_read_only(path, cx) } else { Ok(()) })
            .map_err(|error| format!("can't write {} ({error:?}); is it a folder?", path.escape_ascii()))?;
    }
    for node in &cx.machine().launch.devices {
        make_device(node, cx)
            .map_err(|error| format!("can't make the device {} ({error:?})", node.path.escape_ascii()))?;
    }
    for wanted in &cx.machine().launch.mounts {
        mount_one(wanted, cx)?;
    }
    let streams = if cx.machine().launch.terminal { tty::start_console(cx) } else { streams::start(cx) };
    streams.map_err(|error| format!("can't open the standard streams ({error:?}); raise its memory limit"))?;

    let folder = &cx.machine().launch.working_folder;
    let cant_work =
        |error| format!("can't work in {} ({error:?}); choose another folder with -w", folder.escape_ascii());
    make_directories(folder, cx).map_err(cant_work)?;
    restricting::apply(&cx.machine().launch, cx)?;
    // That may have covered the folder.
    make_directories(folder, cx).and_then(|entry| cx.directories().change_directory(entry, cx)).map_err(cant_work)?;
    root.finish_boot();
    if launch.read_only_root {
        restricting::make_root_read_only(cx);
    }
    Ok(())
}

/// Each kind of mount has an arm here. An error is a line for the user.
fn mount_one(wanted: &Mount, cx: &mut Task) -> Result<(), String> {
    match &wanted.kind {
        MountKind::Volume => volume::mount(wanted, cx),
        MountKind::Host(share) => hostfs::mount(wanted, *share, cx),
        // These are there already, and only get their flags.
        MountKind::Own => return Ok(()),
        MountKind::Tmpfs(_) if tmpfs::mounting::is_dev(wanted) => return Ok(()),
        MountKind::Tmpfs(settings) => tmpfs::mounting::tmpfs(wanted, settings, cx),
        MountKind::Copy(contents) => tmpfs::mounting::copy(wanted, contents, cx),
    }?;
    restricting::set_flags(wanted, cx)
}

pub fn mount_system(root: Rc<dyn FileSystem>, cx: &mut Task) -> Result<()> {
    fs::mounting::mount_root(root, cx)?;
    devices::register(&tty::Terminals, cx);
    mount(b"/proc", Rc::new(procfs::PROC), "proc", false, cx)?;
    mount(b"/sys", Rc::new(procfs::SYS), "sysfs", true, cx)?;
    mount(b"/dev", Rc::new(tmpfs::mounting::dev(cx)?), "tmpfs", false, cx)?;
    tty::mount(cx)?;
    mount(b"/dev/mqueue", Rc::new(ipc::posix::Folder), "mqueue", false, cx)?;
    mount(b"/dev/shm", Rc::new(MemoryFs::empty(0o1777, cx)), "shm", false, cx)?;
    // As in Docker, /tmp is a folder of the root, and no mount. An engine would take a new one for a change.
    if cx.machine().launch.root_share.is_none()
        && Caller::system(cx).resolve(&Path::new(b"/tmp", cx)?, Links::Follow, cx).is_err()
    {
        make(b"/tmp", &Wanted::new(Kind::Directory, 0o1777), cx)?;
    }
    for (path, device) in devices::nodes(cx) {
        make(path.as_bytes(), &Wanted { device, ..Wanted::new(Kind::CharacterDevice, 0o666) }, cx)?;
    }
    for (path, target) in DEVICE_LINKS {
        make(path.as_bytes(), &Wanted { target: target.as_bytes(), ..Wanted::new(Kind::Symlink, 0) }, cx)?;
    }
    Ok(())
}

fn make(path: &[u8], wanted: &Wanted, cx: &mut Task) -> Result<()> {
    Caller::system(cx).make(&Path::new(path, cx)?, wanted, cx).map(drop)
}

/// One that the guest has already stays as it is.
fn make_device(node: &DeviceNode, cx: &mut Task) -> Result<()> {
    make_parent(&node.path, cx)?;
    let kind = Kind::from_mode(node.mode).ok_or(Errno::EINVAL)?;
    let owner = Change { uid: Some(node.user), gid: Some(node.group), ..Change::default() };
    // The file server makes no device in an engine's root.
    if cx.machine().launch.root_share.is_some() && !node.path.starts_with(b"/dev/") {
        let memory = tmpfs::mounting::single(kind, node.mode & 0o7777, node.number, cx);
        memory.change(memory.root(), &owner, cx)?;
        return mount(&node.path, Rc::new(memory), "tmpfs", false, cx);
    }
    match Caller::system(cx).make(
        &Path::new(&node.path, cx)?,
        &Wanted { device: node.number, ..Wanted::new(kind, node.mode) },
        cx,
    ) {
        Err(Errno::EEXIST) => Ok(()),
        made => made?.inode.change(&owner, cx),
    }
}
