//! SYN cookies. A listener that has no room for another handshake keeps nothing of it: its sequence number holds what
//! the SYN asked for, and a signature. Only a peer that has got the answer can send that number back.

use smoltcp::wire::TcpControl;

use super::segment::{Segment, number};
use crate::stack::{Ends, Secret};
use crate::{SECOND, Time};

/// A cookie is good in the period in which it was made, and in the next.
const PERIOD: Time = 64 * SECOND;
pub const LONGEST_LIFE: Time = 2 * PERIOD;

/// A cookie's lowest byte has three bits for one of these, one for selective acknowledgements, and four for the scale.
const SEGMENTS: [u16; 8] = [88, 536, 1220, 1360, 1400, 1440, 1460, 8940];
const SELECTIVE: u8 = 8;
const NO_SCALE: u8 = 15;

fn sign(secret: &Secret, ends: &Ends, theirs: u32, choices: u8, period: u64) -> u32 {
    secret.mix((ends, "cookie", theirs, choices, period)) << 8 | u32::from(choices)
}

pub fn make(secret: &Secret, ends: &Ends, syn: &Segment, now: Time) -> u32 {
    let size = (0..8_u8).rfind(|&it| SEGMENTS[usize::from(it)] <= syn.max_seg_size.unwrap_or(536)).unwrap_or(0);
    let choices = size | if syn.sack_permitted { SELECTIVE } else { 0 } | syn.window_scale.unwrap_or(NO_SCALE) << 4;
    sign(secret, ends, number(syn.seq_number), choices, now / PERIOD)
}

/// If `segment` is the first after a handshake with a cookie: the cookie, and the SYN as far as it is known.
pub fn redeem(secret: &Secret, ends: &Ends, segment: &Segment, now: Time) -> Option<(u32, Segment<'static>)> {
    let (cookie, seq_number) = (number(segment.ack_number?).wrapping_sub(1), segment.seq_number - 1);
    let [choices, ..] = cookie.to_le_bytes();
    let is_from = |period| sign(secret, ends, number(seq_number), choices, period) == cookie;
    let is_good = is_from(now / PERIOD) || is_from((now / PERIOD).wrapping_sub(1));
    let syn = Segment {
        seq_number,
        max_seg_size: Some(SEGMENTS[usize::from(choices & 7)]),
        sack_permitted: choices & SELECTIVE != 0,
        window_scale: Some(choices >> 4).filter(|&scale| scale != NO_SCALE),
        payload: &[],
        ..*segment
    };
    (is_good && !matches!(segment.control, TcpControl::Syn | TcpControl::Rst)).then_some((cookie, syn))
}
