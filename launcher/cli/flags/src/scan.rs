//! Splits a command line into flags, in each of the forms that Docker and Solo5 take.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use nabla_host::text::Shown;
use nabla_spec::HostPath;

use crate::{Error, FLAGS, Flag, Form, Options, Problem, Scope, Shell};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Run,
    /// That of `solo5-spt` and `solo5-hvt`, which make no instances.
    Tender,
}

pub enum Request {
    Guest(Box<Options>),
    Help,
    Version,
}

/// One flag, as it stands in the command line.
pub struct Given<'a> {
    pub shell: &'a Shell,
    /// Empty unless the flag is a device's.
    pub device: &'a str,
    value: Option<&'a OsStr>,
    form: Form,
}

impl<'a> Given<'a> {
    pub fn value_or_empty(&self) -> Result<&'a OsStr, Problem> {
        self.value.ok_or_else(|| self.missing())
    }

    pub fn value(&self) -> Result<&'a OsStr, Problem> {
        self.value.filter(|value| !value.is_empty()).ok_or_else(|| self.missing())
    }

    fn missing(&self) -> Problem {
        if matches!(self.form, Form::Value(_)) { Problem::NeedsValue } else { Problem::NeedsAttachedValue }
    }

    /// `expected` says what `read` takes.
    pub fn read<T>(&self, expected: &'static str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T, Problem> {
        self.value()?.to_str().and_then(read).ok_or(Problem::Expected(expected))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&'static str, T)]) -> Result<T, Problem> {
        let value = self.value()?;
        let found = choices.iter().find(|(word, _)| *word == value).map(|(_, meaning)| *meaning);
        found.ok_or_else(|| Problem::Choice(choices.iter().map(|(word, _)| *word).collect()))
    }

    pub fn boolean(&self) -> Result<bool, Problem> {
        self.value.map_or(Ok(true), |_| self.choice(&[("true", true), ("false", false)]))
    }

    pub fn path(&self) -> Result<HostPath, Problem> {
        self.shell.path(self.value()?.as_ref())
    }
}

struct Scanner<'a> {
    shell: &'a Shell,
    dialect: Dialect,
    rest: &'a [OsString],
    options: Box<Options>,
    /// The word of each device's flag, by flag and device.
    devices: BTreeMap<(&'static str, &'a str), &'a OsStr>,
}

/// It reads no file, so the same words can be parsed again by another program.
pub fn parse(words: &[OsString], dialect: Dialect, shell: &Shell) -> Result<Request, Error> {
    let mut scanner = Scanner::new(words, dialect, shell);
    while let Some(word) = scanner.next_flag() {
        // `-h` asks for help, unless a host name and an image follow.
        let names_host = matches!(scanner.rest, [name, _, ..] if !name.as_bytes().starts_with(b"-"));
        match word.as_bytes() {
            b"--" => break,
            b"--help" => return Ok(Request::Help),
            b"-h" if !names_host => return Ok(Request::Help),
            b"--version" => return Ok(Request::Version),
            _ => scanner.flag(word)?,
        }
    }
    scanner.finish().map(Request::Guest)
}

/// What can be read of a bad command line. The word after a bad flag is taken for its value, unless it `is_guest` or is
/// the last.
pub fn ignoring_errors(words: &[OsString], shell: &Shell, is_guest: fn(&OsStr) -> bool) -> Options {
    let mut scanner = Scanner::new(words, Dialect::Run, shell);
    while let Some(word) = scanner.next_flag().filter(|word| *word != "--") {
        if let Err(Error::Flag { problem: Problem::Unknown | Problem::NeedsAttachedValue, .. }) = scanner.flag(word)
            && let [next, _, ..] = scanner.rest
            && !word.as_bytes().contains(&b'=')
            && !next.as_bytes().starts_with(b"-")
            && !is_guest(next)
        {
            scanner.rest.split_off_first();
        }
    }
    Options { guest: scanner.rest.first().cloned().unwrap_or_default(), ..*scanner.options }
}

fn bad(word: &OsStr, problem: Problem) -> Error {
    Error::Flag { given: Shown(word).to_string(), problem }
}

impl<'a> Scanner<'a> {
    fn new(words: &'a [OsString], dialect: Dialect, shell: &'a Shell) -> Self {
        Self { shell, dialect, rest: words, options: Box::new(Options::new()), devices: BTreeMap::new() }
    }

    fn next_flag(&mut self) -> Option<&'a OsStr> {
        self.rest.first().filter(|word| word.as_bytes().starts_with(b"-"))?;
        self.rest.split_off_first().map(OsString::as_os_str)
    }

    fn flag(&mut self, word: &'a OsStr) -> Result<(), Error> {
        match word.as_bytes() {
            [b'-', b'-', long @ ..] => self.long(word, long),
            letters => self.short(word, &letters[1..]),
        }
    }

    /// `FLAG[:DEVICE][=VALUE]`.
    fn long(&mut self, word: &'a OsStr, text: &'a [u8]) -> Result<(), Error> {
        let mut parts = text.splitn(2, |byte| *byte == b'=');
        let head = parts.next().and_then(|head| str::from_utf8(head).ok()).unwrap_or_default();
        let (long, device) = head.split_once(':').map_or((head, None), |(long, device)| (long, Some(device)));
        // Without a device's name, it is Docker's flag and not Solo5's.
        let long = if (long, device, self.dialect) == ("net", None, Dialect::Run) { "network" } else { long };
        let flag = FLAGS.iter().find(|flag| flag.long == long).ok_or_else(|| bad(word, Problem::Unknown))?;
        let device = if matches!(flag.form, Form::Device(_) | Form::DeviceSwitch) {
            let name = device.filter(|name| solo5_image::is_device_name(name));
            let name = name.ok_or_else(|| bad(word, Problem::DeviceName(flag.long)))?;
            if self.devices.insert((flag.long, name), word).is_some() {
                return Err(Error::DeviceFlagTwice { flag: flag.long, device: name.into() });
            }
            name
        } else {
            device.map_or(Ok(""), |_| Err(bad(word, Problem::Unknown)))?
        };
        self.apply(flag, word, device, parts.next().map(OsStr::from_bytes))
    }

    /// `-itp80:80` is `-i -t -p 80:80`.
    fn short(&mut self, word: &'a OsStr, mut letters: &'a [u8]) -> Result<(), Error> {
        loop {
            let flag = letters.split_off_first().and_then(|it| FLAGS.iter().find(|flag| flag.short == Some(*it)));
            let flag = flag.ok_or_else(|| bad(word, Problem::Unknown))?;
            if flag.form == Form::Boolean && letters.first().is_some_and(|next| *next != b'=') {
                self.apply(flag, word, "", None)?;
                continue;
            }
            let value = (!letters.is_empty()).then(|| letters.strip_prefix(b"=").unwrap_or(letters));
            return self.apply(flag, word, "", value.map(OsStr::from_bytes));
        }
    }

    fn apply(&mut self, flag: &Flag, word: &OsStr, device: &'a str, value: Option<&'a OsStr>) -> Result<(), Error> {
        let takes_next = value.is_none() && matches!(flag.form, Form::Value(_));
        let next = takes_next.then(|| self.rest.split_off_first()).flatten().map(OsString::as_os_str);
        let given = Given { shell: self.shell, device, value: value.or(next), form: flag.form };
        if flag.scope == Scope::Linux {
            self.options.linux_flag.get_or_insert_with(|| match flag.short {
                Some(letter) if !word.as_bytes().starts_with(b"--") => format!("-{}", char::from(letter)),
                _ => format!("--{}", flag.long),
            });
        }
        let outcome = match flag.form {
            _ if flag.scope == Scope::Instance && self.dialect == Dialect::Tender => Err(Problem::OnlyForRun),
            Form::Switch | Form::DeviceSwitch if value.is_some() => Err(Problem::TakesNoValue),
            _ => (flag.set)(&mut self.options, &given),
        };
        outcome.map_err(|problem| match next {
            Some(next) => Error::Flag { given: format!("{} {}", Shown(word), Shown(next)), problem },
            None => bad(word, problem),
        })
    }

    fn finish(mut self) -> Result<Box<Options>, Error> {
        for (&(flag, device), word) in &self.devices {
            // `--block-mode:NAME` applies to `--block:NAME`.
            let attachment = flag.split('-').next().unwrap_or(flag);
            if !self.devices.contains_key(&(attachment, device)) {
                return Err(bad(word, Problem::NoDevice { attachment, device: device.into() }));
            }
        }
        self.options.guest = self.rest.split_off_first().ok_or(Error::NoGuest)?.clone();
        self.options.arguments = self.rest.into();
        Ok(self.options)
    }
}
