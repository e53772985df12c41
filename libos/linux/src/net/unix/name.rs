//! The names of Unix sockets: paths, and the abstract names that start with a zero byte.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;

use linux_raw_sys::net::AF_UNIX;

use super::Unix;
use crate::net::Context;
use crate::net::socket::family_of;
use crate::platform::convert::Integer;
use crate::sched::Lock;
use crate::{Errno, Result, fs};

/// The size of `sun_path`.
const LONGEST: usize = 108;

/// Each kind of socket has its own.
pub type AbstractNames = Lock<BTreeMap<(u32, Vec<u8>), Weak<Unix>>>;

/// Without the family, or a path's final zero. Empty for a socket that has none.
pub type Name = Rc<[u8]>;

/// What keeps a name for its socket.
pub enum Claim {
    Path(#[allow(dead_code, reason = "it is only held")] fs::tree::Entry),
    Abstract(&'static AbstractNames, (u32, Vec<u8>)),
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Self::Abstract(names, key) = self {
            let key = core::mem::take(key);
            names.update(move |names| names.remove(&key));
        }
    }
}

pub fn decode(address: &[u8]) -> Result<&[u8]> {
    match address {
        _ if family_of(address)? != AF_UNIX || address.len() > 2 + LONGEST => Err(Errno::EINVAL),
        [_, _, 0, ..] => Ok(&address[2..]),
        _ => Ok(address[2..].split(|&byte| byte == 0).next().unwrap_or_default()),
    }
}

pub fn encode(name: &[u8]) -> Vec<u8> {
    let end: &[u8] = if matches!(name, [1..=255, ..]) { &[0] } else { &[] };
    [&AF_UNIX.low_bits::<u16>().to_ne_bytes(), name, end].concat()
}

pub fn claim(name: &[u8], socket: &Rc<Unix>, cx: &mut Context) -> Result<Claim> {
    if name[0] != 0 {
        return Ok(Claim::Path(fs::bind_socket(name, socket, socket.common.permissions.get(), cx)?));
    }
    let key = (socket.common.kind, name.to_vec());
    let mut names = cx.net().unix.abstract_names.write(cx);
    if names.contains_key(&key) {
        return Err(Errno::EADDRINUSE);
    }
    names.insert(key.clone(), Rc::downgrade(socket));
    Ok(Claim::Abstract(&cx.net().unix.abstract_names, key))
}

/// An abstract name of five hexadecimal digits that is free.
pub fn invent(socket: &Unix, cx: &Context) -> Result<Vec<u8>> {
    let names = cx.net().unix.abstract_names.read(cx);
    let mut candidates = (0..1 << 20).map(|n| format!("\0{:05x}", (socket.common.inode + n) & 0xf_ffff).into_bytes());
    candidates.find(|name| !names.contains_key(&(socket.common.kind, name.clone()))).ok_or(Errno::ENOSPC)
}

/// The open socket of this kind that has the address.
pub fn find(address: &[u8], kind: u32, cx: &mut Context) -> Result<Rc<Unix>> {
    let socket = match decode(address)? {
        [] => return Err(Errno::EINVAL),
        name @ [0, ..] => cx.net().unix.abstract_names.read(cx).get(&(kind, name.to_vec())).and_then(Weak::upgrade),
        path => Some(fs::find_socket::<Unix>(path, cx)?),
    };
    let socket = socket.filter(|socket| !socket.closed.get()).ok_or(Errno::ECONNREFUSED)?;
    if socket.common.kind == kind { Ok(socket) } else { Err(Errno::EPROTOTYPE) }
}
