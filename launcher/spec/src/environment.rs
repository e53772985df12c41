//! A program's environment, and the files and options that change it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use nabla_host::text::Shown;

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What `-t` sets, unless the image or the user does.
pub const DEFAULT_TERMINAL: &str = "TERM=xterm";
/// The most bytes that a file of variables may have.
pub const MAX_FILE: u64 = 4 << 20;

/// Gives a variable of the user's shell.
pub type Lookup = fn(&OsStr) -> Option<OsString>;

/// What is wrong with a file of variables.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileError {
    #[error("it is larger than the 4 MiB that an environment file may have")]
    TooLarge,
    #[error("it is damaged UTF-16; save it as UTF-8")]
    Encoding,
    #[error("line {0} has a NUL byte; save the file as UTF-8")]
    Nul(usize),
    #[error("line {line}: '{}' is no variable's name; write NAME=VALUE", Shown(name))]
    Name { line: usize, name: OsString },
}

/// Each entry is `NAME=VALUE`, or only a name to unset it.
pub type Changes = Vec<Vec<u8>>;

fn name(entry: &[u8]) -> &[u8] {
    entry.split(|byte| *byte == b'=').next().unwrap_or_default()
}

pub fn value<'a>(environment: &'a [Vec<u8>], wanted: &str) -> Option<&'a [u8]> {
    environment.iter().find_map(|entry| entry.strip_prefix(wanted.as_bytes())?.strip_prefix(b"="))
}

/// A name alone stands for the shell's variable.
pub fn change(entry: &[u8], lookup: Lookup) -> Option<Vec<u8>> {
    match name(entry) {
        [] => None,
        name if name.len() < entry.len() => Some(entry.into()),
        name => Some(match lookup(OsStr::from_bytes(name)) {
            Some(value) => [name, b"=", value.as_bytes()].concat(),
            None => name.into(),
        }),
    }
}

pub fn apply(environment: &mut Vec<Vec<u8>>, changes: impl IntoIterator<Item = Vec<u8>>) {
    let all: Vec<_> = environment.drain(..).chain(changes).collect();
    environment
        .extend(last_values(all.iter().map(|entry| (name(entry), entry.contains(&b'=').then_some(entry)))).cloned());
}

/// Each key's last value, at the place of its first. None takes the key out.
fn last_values<K: Ord, V>(changes: impl Iterator<Item = (K, Option<V>)>) -> impl Iterator<Item = V> {
    let (mut values, mut places) = (Vec::new(), BTreeMap::new());
    for (key, value) in changes {
        let place = places.entry(key).or_insert(values.len());
        match values.get_mut(*place) {
            Some(old @ Some(_)) => *old = value,
            _ => {
                *place = values.len();
                values.push(value);
            }
        }
    }
    values.into_iter().flatten()
}

/// As in Docker, a value is all that follows the first `=`, quotes and spaces included.
pub fn parse_file(bytes: &[u8], lookup: Lookup) -> Result<Changes, FileError> {
    if bytes.len() as u64 > MAX_FILE {
        return Err(FileError::TooLarge);
    }
    let text = as_utf8(bytes)?;
    // A carriage return ends a line only in a file that has no line feed.
    let ending = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut changes = Changes::new();
    for (number, mut line) in (1..).zip(text.split(|byte| *byte == ending)) {
        while let [rest @ .., b'\r'] = line {
            line = rest;
        }
        // Files that were joined have a mark in the middle.
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_start();
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        if line.contains(&0) {
            return Err(FileError::Nul(number));
        }
        let is_plain = |it: char| !it.is_whitespace() && !it.is_control() && !"\"'\u{200b}\u{feff}".contains(it);
        let change = change(line, lookup).filter(|_| String::from_utf8_lossy(name(line)).chars().all(is_plain));
        let start = || OsStr::from_bytes(&name(line)[..name(line).len().min(80)]).into();
        let change = change.ok_or_else(|| FileError::Name { line: number, name: start() })?;
        // In a file, Docker passes over a name that the shell lacks.
        changes.extend(change.contains(&b'=').then_some(change));
    }
    Ok(changes)
}

/// PowerShell and Notepad can save UTF-16.
fn as_utf8(bytes: &[u8]) -> Result<Vec<u8>, FileError> {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return Ok(bytes.into()),
    };
    let (pairs, odd) = bytes.as_chunks();
    let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok().filter(|_| odd.is_empty());
    text.map(String::into_bytes).ok_or(FileError::Encoding)
}

#[cfg(test)]
mod tests {
    use std::cmp::Ordering;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "# note\nA=b c \n\n  Q=\"é\"=#\nEMPTY=\nNOT_SET_ANYWHERE\n";
        let wanted = Ok(["A=b c ", "Q=\"é\"=#", "EMPTY="].map(Vec::from).to_vec());
        let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
        let variants: [Vec<u8>; 6] = [
            clean.into(),
            clean.trim_end().into(),
            clean.replace('\n', "\r").into(),
            marked.clone().into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ];
        for variant in variants {
            assert_eq!(parse_file(&variant, |_| None), wanted, "{variant:?}");
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        for line in ["export A=b", "A = b", "=b", "A=\0", "\"A=b\""] {
            let error = parse_file(format!("OK=1\n{line}").as_bytes(), |_| None).unwrap_err();
            assert!(error.to_string().starts_with("line 2"), "{line}");
        }
    }

    #[test]
    fn many_variables_take_few_comparisons_each() {
        static COMPARISONS: AtomicUsize = AtomicUsize::new(0);
        #[derive(Eq)]
        struct Key(usize);
        impl Ord for Key {
            fn cmp(&self, other: &Self) -> Ordering {
                COMPARISONS.fetch_add(1, Relaxed);
                self.0.cmp(&other.0)
            }
        }
        impl PartialOrd for Key {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }
        impl PartialEq for Key {
            fn eq(&self, other: &Self) -> bool {
                self.cmp(other).is_eq()
            }
        }
        assert!(last_values((0..20_000).map(|number| (Key(number), Some(number)))).eq(0..20_000));
        assert!(COMPARISONS.load(Relaxed) < 20_000 * 64);
    }

    #[test]
    fn later_changes_win() {
        let mut environment = ["A=1", "AB=2", "C=3"].map(Vec::from).to_vec();
        apply(&mut environment, ["A=4", "C", "D=5", "E"].map(Vec::from));
        assert_eq!(environment, ["A=4", "AB=2", "D=5"].map(Vec::from));
    }
}
