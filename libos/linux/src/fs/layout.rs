//! What a program finds when it starts: the mounts, `/dev`, its working directory and its standard streams.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;

use libos_erofs::Image;
use libos_launch::{DeviceNode, MountKind};
use linux_raw_sys::general::{O_CREAT, O_TRUNC, O_WRONLY};

use crate::fs::attributes::{Change, Kind};
use crate::fs::filesystem::FileSystem;
use crate::fs::memory::{MemoryFs, mounting};
use crate::fs::naming::Wanted;
use crate::fs::tree::{Entry, Tree};
use crate::fs::walk::{Caller, Links, Path};
use crate::fs::{devices, host, restricting, streams, synthetic, terminal, tree, volume};
use crate::user::Source;
use crate::{Errno, Result, kernel, task};

const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Mounts everything, enters the working directory, and opens descriptors 0 to 2. An error is a line for the user.
pub fn start() -> Result<(), String> {
    let image =
        Image::parse(kernel().machine.root).map_err(|error| format!("the root image {error}; build it again"))?;
    mount_system(MemoryFs::over(image)).map_err(|error| {
        format!("can't mount /dev, /proc, /sys and /tmp ({error:?}); each must be a folder in the image, or absent")
    })?;
    for file in &kernel().machine.launch.files {
        // It may be a link that leads nowhere.
        _ = Path::new(&file.path).and_then(|path| Caller::system().unlink(&path));
        write_file(&file.path, &file.bytes)
            .map_err(|error| format!("can't write {} ({error:?}); is it a folder?", file.path.escape_ascii()))?;
    }
    for node in &kernel().machine.launch.devices {
        make_device(node).map_err(|error| format!("can't make the device {} ({error:?})", node.path.escape_ascii()))?;
    }
    for wanted in &kernel().machine.launch.mounts {
        match &wanted.kind {
            MountKind::Volume => volume::mount(wanted),
            MountKind::Host(share) => host::mount(wanted, *share),
            MountKind::Tmpfs(settings) => mounting::tmpfs(wanted, settings),
            MountKind::Copy(contents) => mounting::copy(wanted, contents),
            MountKind::Own => continue,
        }?;
        restricting::set_flags(wanted);
    }
    let streams = if kernel().machine.launch.terminal { terminal::start_console() } else { streams::start() };
    streams.map_err(|error| format!("can't open the standard streams ({error:?}); raise --mem"))?;

    let folder = &kernel().machine.launch.working_folder;
    let cant_work =
        |error| format!("can't work in {} ({error:?}); choose another folder with -w", folder.escape_ascii());
    make_directories(folder).map_err(cant_work)?;
    restricting::apply(&kernel().machine.launch)?;
    // That may have covered the folder.
    make_directories(folder).and_then(|entry| task::process().fs.change_directory(entry)).map_err(cant_work)?;
    tree().root.inode.mount.read_only.set(kernel().machine.launch.read_only_root);
    Ok(())
}

pub(super) fn mount_system(root: MemoryFs) -> Result<()> {
    let tree = Tree::new(Rc::new(root), "root")?;
    kernel().fs.tree.get_or_init(|| tree);
    mount(b"/proc", Rc::new(synthetic::PROC), "proc", false)?;
    mount(b"/sys", Rc::new(synthetic::SYS), "sysfs", true)?;
    mount(b"/dev", Rc::new(MemoryFs::empty(0o755)), "tmpfs", false)?;
    make_directories(b"/dev/pts")?;
    mount(b"/dev/shm", Rc::new(MemoryFs::empty(0o1777)), "shm", false)?;
    // The root is writable in memory already, and a mount would hide what the image has in /tmp.
    if Caller::system().resolve(&Path::new(b"/tmp")?, Links::Follow).is_err() {
        make(b"/tmp", &Wanted::new(Kind::Directory, 0o1777))?;
    }
    for (path, device) in devices::nodes() {
        make(path.as_bytes(), &Wanted { device, ..Wanted::new(Kind::CharacterDevice, 0o666) })?;
    }
    for (path, target) in DEVICE_LINKS {
        make(path.as_bytes(), &Wanted { target: target.as_bytes(), ..Wanted::new(Kind::Symlink, 0) })?;
    }
    Ok(())
}

/// Makes the directory or file to cover, if it is missing. `source` is what `/proc/mounts` calls the device.
pub fn mount(path: &[u8], filesystem: Rc<dyn FileSystem>, source: &str, read_only: bool) -> Result<()> {
    let mount = tree().new_mount(filesystem, source, read_only);
    let root = mount.inode(mount.filesystem.root())?;
    let covered = if root.is_directory() { make_directories(path) } else { make_file(path) }?;
    tree().attach(root, &covered)
}

/// A link that leads nowhere, as many images have for `/etc/resolv.conf`, stands in for the file.
fn make_file(path: &[u8]) -> Result<Rc<Entry>> {
    make_parent(path)?;
    let (system, whole) = (Caller::system(), Path::new(path)?);
    let found = system.resolve(&whole, Links::Follow).or_else(|_| system.resolve(&whole, Links::Keep));
    found.or_else(|_| system.make(&whole, &Wanted::new(Kind::Regular, 0o644)))
}

fn make_parent(path: &[u8]) -> Result<()> {
    make_directories(&path[..=path.iter().rposition(|&byte| byte == b'/').ok_or(Errno::EINVAL)?]).map(drop)
}

/// Makes or replaces a file such as `/etc/hosts`, as root.
pub fn write_file(path: &[u8], bytes: &[u8]) -> Result<()> {
    make_parent(path)?;
    let open = Caller::system().open(&Path::new(path)?, O_WRONLY | O_CREAT | O_TRUNC, 0o644)?;
    if open.file.write(&open, &mut Source::slice(bytes))? == bytes.len() { Ok(()) } else { Err(Errno::ENOSPC) }
}

fn make(path: &[u8], wanted: &Wanted) -> Result<()> {
    Caller::system().make(&Path::new(path)?, wanted).map(drop)
}

/// One that the guest has already stays as it is.
fn make_device(node: &DeviceNode) -> Result<()> {
    make_parent(&node.path)?;
    let kind = Kind::from_mode(node.mode).ok_or(Errno::EINVAL)?;
    match Caller::system()
        .make(&Path::new(&node.path)?, &Wanted { device: node.number, ..Wanted::new(kind, node.mode) })
    {
        Err(Errno::EEXIST) => Ok(()),
        made => made?.inode.change(&Change { uid: Some(node.user), gid: Some(node.group), ..Change::default() }),
    }
}

/// As `mkdir -p`, but it also makes what a link that leads nowhere names.
fn make_directories(path: &[u8]) -> Result<Rc<Entry>> {
    make_along(&Path::new(path)?)
}

/// A chain of links is short, or else it gives `ELOOP`, so this recurses little.
fn make_along(path: &Path) -> Result<Rc<Entry>> {
    let (system, text) = (Caller::system(), &path.text);
    for end in (1..=text.len()).filter(|&end| text.get(end).is_none_or(|&byte| byte == b'/')) {
        let part = Path { start: path.start.clone(), text: text[..end].into() };
        if system.resolve(&part, Links::Follow).err() == Some(Errno::ENOENT) {
            match system.resolve(&part, Links::Keep) {
                Ok(link) => make_along(&Path::of_link(&link)?)?,
                Err(_) => system.make(&part, &Wanted::new(Kind::Directory, 0o755))?,
            };
        }
    }
    system.resolve(path, Links::Follow)
}
