//! Splits a command line into options.
//!
//! No argument parser has a form for `--net:NAME=VALUE`, and building one would add to every guest's start-up time.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use nabla_host::text::{Shown, Size};

pub const MIB: u64 = 1 << 20;
pub const MAX_SIZE: u64 = 8 << 40;
pub const UNKNOWN: &str = "there is no such option; --help lists them";

/// `--OPTION[:DEVICE][=VALUE]`.
#[derive(Clone, Copy)]
pub struct Flag<'a> {
    word: &'a OsStr,
    pub option: &'a str,
    pub device: Option<&'a str>,
    value: Option<&'a OsStr>,
    spans_two_words: bool,
}

impl<'a> Flag<'a> {
    fn split(word: &'a OsStr) -> Self {
        let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=');
        let head = parts.next().and_then(|head| str::from_utf8(head).ok()).unwrap_or_default();
        let (option, device) = head.split_once(':').map_or((head, None), |(option, device)| (option, Some(device)));
        Self { word, option, device, value: parts.next().map(OsStr::from_bytes), spans_two_words: false }
    }

    /// Reads the next option, unless the options have ended. Those in `like_docker` may also have their value in the
    /// next word, or, if they are short, right after their letter.
    pub fn next(words: &mut &'a [OsString], like_docker: &[&'static str]) -> Option<Self> {
        let word = words.first().filter(|word| word.as_bytes().starts_with(b"-"))?;
        words.split_off_first();
        if word == "--" {
            return None;
        }
        let mut flag = Self::split(word);
        if let Some(short) = like_docker.iter().find(|it| it.len() == 2 && word.as_bytes().starts_with(it.as_bytes())) {
            let rest = &word.as_bytes()[2..];
            let value = (!rest.is_empty()).then(|| OsStr::from_bytes(rest.strip_prefix(b"=").unwrap_or(rest)));
            flag = Self { option: short, device: None, value, ..flag };
        }
        if flag.value.is_none() && flag.device.is_none() && like_docker.contains(&flag.option) {
            flag.value = words.split_off_first().map(OsString::as_os_str);
            flag.spans_two_words = true;
        }
        Some(flag)
    }

    pub fn bad(&self, problem: &str) -> String {
        match self.value.filter(|_| self.spans_two_words) {
            Some(value) => format!("{} {}: {problem}", Shown(self.word), Shown(value)),
            None => format!("{}: {problem}", Shown(self.word)),
        }
    }

    pub fn value(&self) -> Result<&'a OsStr, String> {
        let problem =
            if self.spans_two_words { "it needs a value" } else { "it needs a value, after '=' in the same word" };
        self.value.filter(|value| !value.is_empty()).ok_or_else(|| self.bad(problem))
    }

    pub fn value_or_empty(&self) -> Result<&'a OsStr, String> {
        self.value.map_or_else(|| self.value(), Ok)
    }

    /// `expected` says what `read` takes.
    pub fn read<T>(&self, expected: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T, String> {
        self.value()?.to_str().and_then(read).ok_or_else(|| self.bad(&format!("expected {expected}")))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, String> {
        let expected = choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(" or ");
        self.read(&expected, |text| choices.iter().find(|(word, _)| *word == text).map(|(_, meaning)| *meaning))
    }

    pub fn switch(&self) -> Result<bool, String> {
        self.value.map_or(Ok(true), |_| Err(self.bad("it takes no value")))
    }

    /// A switch of Docker's, which may have a value.
    pub fn boolean(&self) -> Result<bool, String> {
        self.value.map_or(Ok(true), |_| self.choice(&[("true", true), ("false", false)]))
    }

    pub fn size(&self) -> Result<u64, String> {
        self.read("a size from 1 MiB to 8 TiB, such as 512 (MiB) or 2G", size)
    }
}

/// Mebibytes, unless it has a unit. It is rounded up to whole ones.
pub fn size(text: &str) -> Option<u64> {
    Some(Size::parse(text, MIB).ok()?.0)
        .filter(|size| (MIB..=MAX_SIZE).contains(size))
        .map(|it| it.next_multiple_of(MIB))
}

/// As Docker's `--memory` has it: bytes, unless it has a unit.
pub fn bytes(text: &str) -> Option<u64> {
    Some(text.parse::<Size>().ok()?.0).filter(|bytes| *bytes <= MAX_SIZE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_mebibytes_unless_they_have_a_unit() {
        for (text, mebibytes) in [("2", 2), ("512M", 512), ("1G", 1024), ("1g", 1024), ("3GiB", 3072), ("8T", 8 << 20)]
        {
            assert_eq!(size(text), Some(mebibytes * MIB), "{text}");
        }
        assert_eq!(["1.5g", "1.5", "2048k"].map(size), [1536, 2, 2].map(|it| Some(it * MIB)));
        for text in ["", "0", "0G", "-1", "+1", "0.5", "G", "1K", "9T", "18446744073709551615", "١"] {
            assert_eq!(size(text), None, "{text}");
        }
    }

    #[test]
    fn dockers_sizes_are_bytes_unless_they_have_a_unit() {
        for (text, size) in [("0", 0), ("7", 7), ("7b", 7), ("2k", 2048), ("64MiB", 64 << 20), ("1.5G", 3 << 29)] {
            assert_eq!(bytes(text), Some(size), "{text}");
        }
        for text in ["", ".", "g", "-1", "+1", "1.2.3", "1ib", "9t", "99999999999999999999"] {
            assert_eq!(bytes(text), None, "{text}");
        }
    }

    #[test]
    fn a_value_is_read_in_each_of_dockers_forms() {
        for line in ["-e A:b=c", "-eA:b=c", "-e=A:b=c", "--env A:b=c", "--env=A:b=c"] {
            let words: Vec<OsString> = line.split(' ').chain(["image"]).map(Into::into).collect();
            let mut rest = &words[..];
            let flag = Flag::next(&mut rest, &["-e", "--env"]).unwrap();
            assert_eq!((flag.value(), flag.device), (Ok(OsStr::new("A:b=c")), None), "{line}");
            assert_eq!(rest, ["image"]);
        }
    }
}
