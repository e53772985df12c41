//! Decides what becomes of a guest's question about a name, and writes the answers that the server gives itself.

use std::net::{IpAddr, Ipv4Addr};

use libos_net::Time;
use simple_dns::rdata::{OPT, PTR, RData};
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use crate::directory::Directory;
use crate::reach::Reach;

/// In seconds, as Docker has it.
const LIFETIME: u32 = 600;
/// What a datagram can carry without EDNS.
const PLAIN_LENGTH: u16 = 512;
const HEADER: usize = 12;
/// Names that point at each other make parsing cost the square of a message's length.
const LONGEST_QUERY: usize = 1024;
const LONGEST_REPLY: usize = 8192;

pub enum Verdict {
    Answer(Vec<u8>),
    Forward(Vec<u8>),
    Ignore,
}

/// In lower case. A byte that no host's name has is escaped, so that it neither matches one nor reaches a terminal.
fn text(name: &Name) -> String {
    let letter = |byte: &u8| match byte {
        b'-' | b'_' => char::from(*byte).into(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte.to_ascii_lowercase()).into(),
        _ => format!("\\{byte:03}"),
    };
    name.as_bytes().map(|label| label.iter().map(letter).collect()).collect::<Vec<String>>().join(".")
}

fn reply_to<'a>(query: &Packet<'a>, code: RCODE) -> Packet<'a> {
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    if query.has_flags(PacketFlag::RECURSION_DESIRED) {
        reply.set_flags(PacketFlag::RECURSION_DESIRED);
    }
    *reply.rcode_mut() = code;
    reply.questions.extend(query.questions.first().cloned());
    reply
}

/// None unless it is one question, with at most EDNS's record after it.
fn parse_query(bytes: &[u8]) -> Option<Packet<'_>> {
    let is_plain = bytes.len() <= LONGEST_QUERY && matches!(bytes.get(4..HEADER)?, [0, 1, 0, 0, 0, 0, 0, 0 | 1]);
    is_plain.then(|| Packet::parse(bytes).ok())?.filter(|it| it.opcode() == OPCODE::StandardQuery)
}

/// For any bytes with a header.
pub fn failure(query: &[u8], code: RCODE) -> Option<Vec<u8>> {
    let &[a, b, ..] = query.first_chunk::<HEADER>()?;
    let query = parse_query(query).unwrap_or_else(|| Packet::new_query(u16::from_be_bytes([a, b])));
    reply_to(&query, code).build_bytes_vec().ok()
}

/// `reverse` is a name under in-addr.arpa.
fn address_of(reverse: &str) -> Option<Ipv4Addr> {
    let backwards: Ipv4Addr = reverse.strip_suffix(".in-addr.arpa")?.parse().ok()?;
    Some(backwards.to_bits().swap_bytes().into())
}

/// None unless the name is the network's to answer for.
fn local_answer(query: &Packet, name: &str, directory: &Directory, is_stream: bool) -> Option<Vec<u8>> {
    let question = &query.questions[0];
    let host = address_of(name).filter(|it| directory.covers(*it)).map(|address| directory.name_of(address));
    let data: Vec<RData> = match &host {
        Some(None) => return reply_to(query, RCODE::NameError).build_bytes_vec().ok(),
        Some(Some(host)) => vec![RData::PTR(PTR(Name::new_unchecked(host)))],
        None => {
            let record = |address| match address {
                IpAddr::V4(address) => RData::A(address.into()),
                IpAddr::V6(address) => RData::AAAA(address.into()),
            };
            directory.addresses_of(name)?.into_iter().map(record).collect()
        }
    };
    let wanted = data.into_iter().filter(|it| [QTYPE::ANY, QTYPE::TYPE(it.type_code())].contains(&question.qtype));
    let mut reply = reply_to(query, RCODE::NoError);
    reply.answers.extend(wanted.map(|data| ResourceRecord::new(question.qname.clone(), CLASS::IN, LIFETIME, data)));
    let room = if is_stream { u16::MAX } else { query.opt().map_or(0, |it| it.udp_packet_size).max(PLAIN_LENGTH) };
    let whole = reply.build_bytes_vec_compressed().ok()?;
    if whole.len() <= room.into() {
        return Some(whole);
    }
    reply.answers.clear();
    reply.set_flags(PacketFlag::TRUNCATION);
    reply.build_bytes_vec().ok()
}

/// A query that has nothing but the question, so that nothing else leaves with it.
fn bare(query: &Packet) -> Option<Vec<u8>> {
    let mut bare = Packet::new_query(query.id());
    bare.set_flags(PacketFlag::RECURSION_DESIRED);
    bare.questions.clone_from(&query.questions);
    *bare.opt_mut() =
        query.opt().map(|it| OPT { opt_codes: Vec::new(), udp_packet_size: it.udp_packet_size, version: 0 });
    bare.build_bytes_vec().ok()
}

pub fn judge(bytes: &[u8], is_stream: bool, reach: &mut Reach, directory: &Directory, now: Time) -> Verdict {
    let is_open = reach.egress.is_none() && !reach.is_internal();
    let refuse = |code| failure(bytes, code).map_or(Verdict::Ignore, Verdict::Answer);
    let Some(query) = parse_query(bytes) else {
        return if is_open && bytes.len() >= HEADER {
            Verdict::Forward(bytes.into())
        } else {
            refuse(RCODE::NotImplemented)
        };
    };
    let name = text(&query.questions[0].qname);
    if let Some(answer) = local_answer(&query, &name, directory, is_stream) {
        return Verdict::Answer(answer);
    }
    match &reach.egress {
        _ if is_open => Verdict::Forward(bytes.into()),
        Some(egress) if egress.allows_name(&name) => bare(&query).map_or(Verdict::Ignore, Verdict::Forward),
        egress => {
            if egress.is_some() {
                reach.log.refusal(format_args!("a question about {name}"), now);
            }
            // After any other code, a resolver would ask again until its time is up.
            refuse(RCODE::NameError)
        }
    }
}

/// Opens the addresses in a name server's reply to a query that the egress policy has allowed.
pub fn learn(query: &[u8], reply: &[u8], reach: &mut Reach) -> Option<()> {
    let (egress, query) = (reach.egress.as_mut().filter(|_| reply.len() <= LONGEST_REPLY)?, parse_query(query)?);
    let reply = Packet::parse(reply).ok()?;
    let question = query.questions.first().filter(|it| [TYPE::A.into(), TYPE::AAAA.into()].contains(&it.qtype))?;
    let name = text(&question.qname);
    for record in reply.answers {
        match record.rdata {
            RData::A(it) => egress.open(&name, Ipv4Addr::from(it.address).into()),
            RData::AAAA(it) => egress.open(&name, IpAddr::V6(it.address.into()).to_canonical()),
            _ => {}
        }
    }
    Some(())
}
