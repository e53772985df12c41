//! Recognises the options of `run` that ask for an instance, which `solo5-nabla-instances` then reads and serves.

use std::ffi::{OsStr, OsString};
use std::iter;
use std::os::unix::ffi::OsStrExt;

use crate::flag::Flag;
use crate::run_options::next_flag;

pub const WITH_VALUES: &[&str] =
    &["--name", "--restart", "-l", "--label", "--log-opt", "--stop-signal", "--stop-timeout", "--cidfile"];
const SWITCHES: &[&str] = &["-d", "--detach", "-t", "--tty"];
/// A guest that is no instance has the caller's input and leaves nothing behind as it is, and no guest needs an init.
const IMPLIED: &[&str] = &["-i", "--interactive", "--rm", "--init"];
const PORTS: &[&str] = &["-p", "--publish", "-P", "--publish-all"];

/// Whether the option concerns the instance alone, and not its guest. The error is for a switch with a bad value.
pub fn takes(flag: &Flag) -> Result<bool, String> {
    if SWITCHES.contains(&flag.option) || IMPLIED.contains(&flag.option) {
        return flag.boolean().map(|_| true);
    }
    Ok(WITH_VALUES.contains(&flag.option))
}

fn flags(mut words: &[OsString]) -> impl Iterator<Item = Flag<'_>> {
    iter::from_fn(move || next_flag(&mut words))
}

pub(crate) fn ask_for_instance(words: &[OsString]) -> bool {
    flags(words).any(|flag| match flag.option {
        option if SWITCHES.contains(&option) => flag.boolean() != Ok(false),
        option => WITH_VALUES.contains(&option) || PORTS.contains(&option),
    })
}

pub fn publish_ports(words: &[OsString]) -> bool {
    flags(words).any(|flag| PORTS.contains(&flag.option))
}

/// Solo5's tenders have none of these.
pub(crate) fn refuse(words: &[OsString]) -> Result<(), String> {
    let flag = flags(words).find(|flag| takes(flag) != Ok(false));
    flag.map_or(Ok(()), |flag| Err(flag.bad("there is no such option here; `solo5-nabla run` has it")))
}

/// Turns `-itp 80:80` into `-i -t -p 80:80`.
pub fn unbundle(mut words: &[OsString]) -> Vec<OsString> {
    let mut plain = Vec::with_capacity(words.len());
    while let Some(first) = words.first().map(|word| word.as_bytes()).filter(|word| word.starts_with(b"-")) {
        let mut letters = &first[1..];
        while let [switch @ (b'd' | b'i' | b't' | b'P'), next, ..] = *letters
            && next.is_ascii_alphabetic()
        {
            plain.push(OsStr::from_bytes(&[b'-', switch]).into());
            letters = &letters[1..];
        }
        let last = OsStr::from_bytes(&[b"-", letters].concat()).into();
        let ahead: Vec<OsString> = iter::once(last).chain(words[1..].iter().take(2).cloned()).collect();
        let mut rest = &ahead[..];
        let is_option = next_flag(&mut rest).is_some();
        let used = ahead.len() - rest.len();
        plain.extend(ahead.into_iter().take(used));
        words = &words[used..];
        if !is_option {
            break;
        }
    }
    plain.extend_from_slice(words);
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn only_options_are_unbundled() {
        for (given, plain) in [
            ("-dit image -it", "-d -i -t image -it"),
            ("-ite -it -dl a=b -- -it", "-i -t -e -it -d -l a=b -- -it"),
            ("-dw/it -t=false -ih name image", "-d -w/it -t=false -i -h name image"),
        ] {
            assert_eq!(unbundle(&words(given)), words(plain));
        }
    }

    #[test]
    fn a_plain_run_is_no_instance() {
        for (line, is_instance) in
            [("--rm -i image -d", false), ("-e -d -t=false image", false), ("-d image", true), ("--name n image", true)]
        {
            assert_eq!(ask_for_instance(&words(line)), is_instance, "{line}");
        }
    }
}
