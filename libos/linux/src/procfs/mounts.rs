//! `/proc/PID/mounts` and `mountinfo`.

use alloc::format;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::MS_RDONLY;

use super::process::escaped;
use super::{Context, Subject, join};
use crate::Result;
use crate::fs::mounts::{Mount, OPTIONS, Propagation};

fn field(text: &[u8]) -> Vec<u8> {
    escaped(text, b" \t\n\\")
}

fn access(is_read_only: bool) -> &'static str {
    if is_read_only { "ro" } else { "rw" }
}

fn options(mount: &Mount, is_read_only: bool) -> String {
    let set = OPTIONS.iter().filter(|(_, flag)| mount.has(*flag)).map(|(name, _)| *name);
    [access(is_read_only)].into_iter().chain(set).collect::<Vec<_>>().join(",")
}

/// A line for each mount that the process can reach. `fields` gets the mount, its source and its path.
fn lines(of: &Subject, cx: &mut Context, fields: impl Fn(&Mount, Vec<u8>, Vec<u8>) -> Vec<Vec<u8>>) -> Result<Vec<u8>> {
    let directories = of.thread.process.directories.current();
    let root = directories.root(cx);
    let line = |mount: Rc<Mount>, _: &mut Context| {
        let source = Some(field(mount.superblock().source.as_bytes())).filter(|it| !it.is_empty());
        let fields = fields(&mount, source.unwrap_or(b"none".into()), field(&mount.root_entry().path(&root)));
        [fields.join(&b' '), b"\n".into()].concat()
    };
    let mut mounts = directories.namespace(cx).mounts(cx);
    mounts.retain(|it| it.root_entry().is_within(&root));
    join(mounts, cx, line)
}

pub(super) fn table(of: &Subject, cx: &mut Context) -> Result<Vec<u8>> {
    lines(of, cx, |mount, source, path| {
        let (superblock, options) = (mount.superblock(), options(mount, mount.is_read_only()));
        let rest = format!("{} {options}{} 0 0", superblock.type_name, superblock.filesystem.options());
        alloc::vec![source, path, rest.into()]
    })
}

pub(super) fn details(of: &Subject, cx: &mut Context) -> Result<Vec<u8>> {
    lines(of, cx, |mount, source, path| {
        let (superblock, parent) = (mount.superblock(), mount.mount_point().map_or(mount.id, |it| it.mount.id));
        let numbers = format!("{} {parent} 0:{}", mount.id, superblock.device & 0xff | superblock.device >> 20 << 8);
        let deleted: &[u8] = if mount.root.is_removed() { b"//deleted" } else { b"" };
        let root = [&field(&mount.root.inner_path()), deleted].concat();
        let Propagation { peers, master, is_unbindable } = mount.propagation.get();
        let groups = [("shared", peers), ("master", master)].into_iter().filter(|(_, group)| *group != 0);
        let groups: String = groups.map(|(name, group)| format!(" {name}:{group}")).collect();
        let (options, unbindable) =
            (options(mount, mount.has(MS_RDONLY)), if is_unbindable { " unbindable" } else { "" });
        let middle = format!("{options}{groups}{unbindable} - {}", superblock.type_name);
        let last = format!("{}{}", access(superblock.read_only.get()), superblock.filesystem.options());
        alloc::vec![numbers.into(), root, path, middle.into(), source, last.into()]
    })
}
