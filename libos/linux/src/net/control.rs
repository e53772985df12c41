//! Control messages.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::net::{SCM_CREDENTIALS, SCM_RIGHTS, SOL_SOCKET};

use super::Context;
use super::options::Name;
use crate::fs::file::OpenFile;
use crate::sched::time::{self, MICROSECOND, Nanos, SECOND};
use crate::{Errno, Result};

/// The size of `struct cmsghdr`, which like each message is aligned to 8 bytes.
const HEADER: usize = 16;
/// Linux's `SCM_MAX_FD`.
pub const MOST_FILES: usize = 253;

pub enum Control {
    Files(Vec<Rc<OpenFile>>),
    /// Any other level and type, with its data.
    Plain(Name, Vec<u8>),
}

/// A moment on the monotonic clock, as the wall clock's `struct timeval` or `struct timespec`.
pub fn timestamp(moment: Nanos, has_nanoseconds: bool, cx: &Context) -> Vec<u8> {
    let time = time::wall(cx).saturating_sub(time::monotonic(cx).saturating_sub(moment));
    [time / SECOND, time % SECOND / if has_nanoseconds { 1 } else { MICROSECOND }].map(u64::to_ne_bytes).concat()
}

pub fn parse(mut bytes: &[u8], cx: &Context) -> Result<Vec<Control>> {
    let mut messages = Vec::new();
    while let Some(&[length @ .., a, b, c, d, e, f, g, h]) = bytes.first_chunk::<HEADER>() {
        let (length, name) =
            (usize::from_ne_bytes(length), (u32::from_ne_bytes([a, b, c, d]), u32::from_ne_bytes([e, f, g, h])));
        let data = bytes.get(HEADER..length).ok_or(Errno::EINVAL)?;
        messages.push(match name {
            (SOL_SOCKET, SCM_RIGHTS) if data.len() / 4 <= MOST_FILES => {
                let numbers = data.as_chunks().0.iter().map(|number| i32::from_ne_bytes(*number));
                Control::Files(numbers.map(|number| cx.descriptors().get(number, cx)).collect::<Result<_>>()?)
            }
            (SOL_SOCKET, kind) if kind != SCM_CREDENTIALS => return Err(Errno::EINVAL),
            _ => Control::Plain(name, data.to_vec()),
        });
        bytes = bytes.get(length.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(messages)
}

/// Encodes what fits in `room`, and gives those files descriptors. Also returns whether anything was cut.
pub fn deliver(messages: Vec<Control>, room: usize, close_on_exec: bool, cx: &Context) -> (Vec<u8>, bool) {
    let (mut bytes, mut cut) = (Vec::new(), false);
    for message in messages {
        let Some(space) = (room - bytes.len()).checked_sub(HEADER) else { return (bytes, true) };
        let ((level, kind), mut data) = match message {
            Control::Plain(name, data) => (name, data),
            Control::Files(files) => {
                let count = files.len();
                let numbers = files
                    .into_iter()
                    .take(space / 4)
                    .map_while(|file| cx.descriptors().add(file, close_on_exec, cx).ok());
                let data: Vec<u8> = numbers.flat_map(i32::to_ne_bytes).collect();
                cut |= data.len() / 4 < count;
                if data.is_empty() {
                    continue;
                }
                ((SOL_SOCKET, SCM_RIGHTS), data)
            }
        };
        cut |= data.len() > space;
        data.truncate(space);
        bytes.extend((HEADER + data.len()).to_ne_bytes());
        bytes.extend([level, kind].into_iter().flat_map(u32::to_ne_bytes));
        bytes.extend(data);
        bytes.resize(bytes.len().next_multiple_of(8).min(room), 0);
    }
    (bytes, cut)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
            #[test]
            fn delivered_messages_fit_their_room_and_parse_back(datas in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..4), room in 0..150usize) {
    let cx = crate::testing::start();
                let (bytes, cut) = deliver(datas.iter().map(|data| Control::Plain((0, 8), data.clone())).collect(), room, false, cx);
                prop_assert!(bytes.len() <= room);
                let parsed = parse(&bytes, cx).unwrap().into_iter().map(|it| match it { Control::Plain(_, data) => data, Control::Files(_) => unreachable!() });
                prop_assert_eq!(parsed.collect::<Vec<_>>() == datas, !cut);
            }
        }
}
