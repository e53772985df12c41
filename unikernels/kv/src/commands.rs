//! What each command does.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use crate::log::Disk;
use crate::resp::{MAX_REQUEST, Replies, Word};
use crate::store::{Refusal, Store};

/// The settings that clients ask about, as Redis would name them.
const SETTINGS: [(&str, &str); 3] = [("save", ""), ("appendonly", "yes"), ("appendfsync", "always")];
const NOT_AN_INTEGER: &str = "ERR value is not an integer or out of range";

/// The text of an error reply.
struct Failure(String);

impl From<&str> for Failure {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::from(match refusal {
            Refusal::DiskFull => "ERR the disk is full; delete keys, or make the disk larger",
            Refusal::MemoryFull => "OOM the memory is full; delete keys, or raise its memory limit",
            Refusal::DiskFailed => "IOERR the disk failed or is read-only, so this write is not stored",
        })
    }
}

pub fn execute(store: &mut Store<impl Disk>, name: &[u8], arguments: &[Word], replies: &mut Replies) {
    if let Err(Failure(text)) = try_execute(store, name, arguments, replies) {
        replies.error(&text);
    }
}

fn try_execute(store: &mut Store<impl Disk>, name: &[u8], words: &[Word], out: &mut Replies) -> Result<(), Failure> {
    let name = &name[..name.len().min(32)];
    match (name.to_ascii_uppercase().as_slice(), words) {
        (b"PING", []) => out.status("PONG"),
        (b"PING" | b"ECHO", [text]) => out.string(Some(text)),
        (b"GET", [key]) => out.string(store.get(key)),
        (b"MGET", [_, ..]) => get_many(store, words, out)?,
        (b"EXISTS", [_, ..]) => out.integer(words.iter().filter(|key| store.get(key).is_some()).count()),
        (b"DBSIZE", []) => out.integer(store.len()),
        (b"SET", [key, value, options @ ..]) => set(store, key, value, options, out)?,
        (b"MSET", [_, ..]) if words.len().is_multiple_of(2) => {
            store.set(&words.chunks(2).map(|pair| (&*pair[0], &*pair[1])).collect::<Vec<_>>())?;
            out.status("OK");
        }
        (b"DEL", [_, ..]) => out.integer(words.iter().map(|key| store.delete(key)).sum::<Result<usize, _>>()?),
        (b"INCR", [key]) => out.integer(add(store, key, 1)?),
        (b"DECR", [key]) => out.integer(add(store, key, -1)?),
        (b"INCRBY", [key, step]) => out.integer(add(store, key, integer(step)?)?),
        (b"DECRBY", [key, step]) => out.integer(add(store, key, integer(step)?.checked_neg().ok_or(NOT_AN_INTEGER)?)?),
        (b"FLUSHALL" | b"FLUSHDB", []) => {
            store.clear()?;
            out.status("OK");
        }
        (b"SELECT", [number]) if **number == *b"0" => out.status("OK"),
        (b"SELECT", [_]) => return Err("ERR DB index is out of range".into()),
        (b"INFO", _) => out.string(Some(store.report().as_bytes())),
        (b"CONFIG", [verb, setting]) if verb.eq_ignore_ascii_case(b"GET") => get_setting(setting, out),
        // redis-cli asks for descriptions of the commands, and does without.
        (b"COMMAND", _) => out.array(0),
        _ => return Err(Failure(format!("ERR unknown command '{}', or wrong arguments", name.escape_ascii()))),
    }
    Ok(())
}

fn get_many(store: &Store<impl Disk>, keys: &[Word], out: &mut Replies) -> Result<(), Failure> {
    if keys.iter().filter_map(|key| store.get(key)).map(<[u8]>::len).sum::<usize>() > MAX_REQUEST {
        return Err("ERR the values of one reply are limited to 1088 KiB; ask for fewer keys".into());
    }
    out.array(keys.len());
    keys.iter().for_each(|key| out.string(store.get(key)));
    Ok(())
}

fn set(
    store: &mut Store<impl Disk>,
    key: &[u8],
    value: &[u8],
    when: &[Word],
    out: &mut Replies,
) -> Result<(), Failure> {
    let is_wanted = match when {
        [] => true,
        [option] if option.eq_ignore_ascii_case(b"NX") => store.get(key).is_none(),
        [option] if option.eq_ignore_ascii_case(b"XX") => store.get(key).is_some(),
        _ => return Err("ERR SET takes only NX or XX here; keys don't expire".into()),
    };
    if is_wanted {
        store.set(&[(key, value)])?;
        out.status("OK");
    } else {
        out.string(None);
    }
    Ok(())
}

fn add(store: &mut Store<impl Disk>, key: &[u8], step: i64) -> Result<i64, Failure> {
    let sum = store.get(key).map_or(Ok(0), integer)?.checked_add(step);
    let sum = sum.ok_or("ERR increment or decrement would overflow")?;
    store.set(&[(key, sum.to_string().as_bytes())])?;
    Ok(sum)
}

/// As in Redis, "+1" and "01" are text.
fn integer(text: &[u8]) -> Result<i64, Failure> {
    let number = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
    Ok(number.filter(|number| number.to_string().as_bytes() == text).ok_or(NOT_AN_INTEGER)?)
}

fn get_setting(wanted: &[u8], out: &mut Replies) {
    let found = SETTINGS.iter().filter(|(name, _)| wanted == b"*" || wanted.eq_ignore_ascii_case(name.as_bytes()));
    out.array(2 * found.clone().count());
    found.flat_map(|(name, value)| [name, value]).for_each(|text| out.string(Some(text.as_bytes())));
}
