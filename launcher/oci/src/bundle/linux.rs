//! A configuration's Linux guest.

use std::path::Path;

use nabla_spec::{Bytes, DeviceNode, Linux, Restrictions, Source};
use tender_loader::MOST_PROCESSES;

use super::annotations::Options;
use super::error::{Error, Result};
use super::view::View;
use super::{mounts, process};
use crate::config::{Config, Device};

/// `root` is called last, since it may take long. What the container's namespaces decide, its process fills in.
pub fn describe(
    config: &Config,
    view: &View,
    options: &Options,
    root: impl FnOnce() -> crate::Result<Source>,
) -> crate::Result<Linux> {
    let mounts = mounts::describe(config)?;
    let paths = |all: &[String]| all.iter().map(|path| Bytes::new(Path::new("/").join(path))).collect();
    let pids_limit = match u32::try_from(config.linux.resources.pids.limit) {
        _ if !options.may_fork || config.is_sandbox() => Some(1),
        Ok(0) | Err(_) => None,
        Ok(limit) => Some(limit.min(MOST_PROCESSES)),
    };
    Ok(Linux {
        layer_size: None,
        process: process::describe(&config.process, view)?,
        device_nodes: config.linux.devices.iter().map(device_node).collect::<Result<_>>()?,
        read_only_root: config.root.readonly,
        added_groups: Vec::new(),
        pids_limit,
        host_name: config.hostname.clone(),
        domain_name: Some(config.domainname.clone()).filter(|name| !name.is_empty()),
        hosts: None,
        mounts,
        restrictions: Restrictions {
            seccomp: config.linux.seccomp.clone(),
            read_only_paths: paths(&config.linux.readonly_paths),
            masked_paths: paths(&config.linux.masked_paths),
            ..Restrictions::default()
        },
        trace: options.trace,
        root: root()?,
    })
}

fn device_node(Device { path, r#type, major, minor, file_mode, uid, gid }: &Device) -> Result<DeviceNode> {
    let kind = match r#type.as_str() {
        "c" | "u" => libc::S_IFCHR,
        "b" => libc::S_IFBLK,
        "p" => libc::S_IFIFO,
        _ => return Err(Error::DeviceKind { path: path.clone(), kind: r#type.clone() }),
    };
    let (mode, number) = (kind | file_mode.unwrap_or(0o666) & 0o7777, rustix::fs::makedev(*major, *minor));
    Ok(DeviceNode { path: path.as_str().into(), mode, number, user: *uid, group: *gid })
}
