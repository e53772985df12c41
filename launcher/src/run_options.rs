//! Reads the command line of `run`, which is also that of Solo5's tenders.
//!
//! No argument parser has a form for `--net:NAME=VALUE`, and building one would add to every guest's start-up time.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use blk_client::Source;
use tender_loader::{BlockOptions, Keys, NetOptions, NetSource, Options, Shown};

const MIB: u64 = 1 << 20;
const DEFAULT_MEMORY: u64 = 512 * MIB;
const MAX_MEMORY: u64 = 8 << 40;

pub enum Request {
    Guest(Box<Options>),
    Help,
    Version,
}

/// One word: `--OPTION[:DEVICE][=VALUE]`.
#[derive(Clone, Copy)]
struct Flag<'a> {
    word: &'a OsStr,
    option: &'a str,
    device: Option<&'a str>,
    value: Option<&'a OsStr>,
}

impl<'a> Flag<'a> {
    fn split(word: &'a OsStr) -> Self {
        let mut parts = word.as_bytes().splitn(2, |byte| *byte == b'=');
        let head = parts.next().and_then(|head| str::from_utf8(head).ok()).unwrap_or_default();
        let (option, device) = head.split_once(':').map_or((head, None), |(option, device)| (option, Some(device)));
        Self { word, option, device, value: parts.next().map(OsStr::from_bytes) }
    }

    fn bad(&self, problem: &str) -> String {
        format!("{}: {problem}", Shown(Path::new(self.word)))
    }

    fn value(&self) -> Result<&'a OsStr, String> {
        self.value
            .filter(|value| !value.is_empty())
            .ok_or_else(|| self.bad("it needs a value, after '=' in the same word"))
    }

    /// `expected` says what `read` takes.
    fn read<T>(&self, expected: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T, String> {
        self.value()?.to_str().and_then(read).ok_or_else(|| self.bad(&format!("expected {expected}")))
    }

    fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, String> {
        let expected = choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(" or ");
        self.read(&expected, |text| choices.iter().find(|(word, _)| *word == text).map(|(_, meaning)| *meaning))
    }

    fn switch(&self) -> Result<bool, String> {
        self.value.map_or(Ok(true), |_| Err(self.bad("it takes no value")))
    }

    fn size(&self) -> Result<u64, String> {
        self.read("a size from 1 MiB to 8 TiB, such as 512 (MiB) or 2G", size)
    }
}

/// The options of devices, by option and device. Each is taken out as it is used.
struct DeviceFlags<'a>(BTreeMap<(&'a str, &'a str), Flag<'a>>);

const DEVICE_OPTIONS: [&str; 7] =
    ["--net", "--net-mac", "--block", "--block-sector-size", "--block-read-only", "--block-mode", "--block-cache"];

/// An error is a whole message.
pub fn parse(words: &[OsString]) -> Result<Request, String> {
    let mut options = Options { memory: DEFAULT_MEMORY, ..Options::default() };
    let mut devices = DeviceFlags(BTreeMap::new());
    let mut words = words.iter().peekable();
    while let Some(word) = words.next_if(|word| word.as_bytes().starts_with(b"-")) {
        let flag = Flag::split(word);
        match (flag.option, flag.device) {
            _ if word == "--" => break,
            ("--help" | "-h", None) => return Ok(Request::Help),
            ("--version", None) => return Ok(Request::Version),
            ("--mem", None) => options.memory = flag.size()?,
            ("--stack", None) => options.stack = Some(flag.size()?),
            ("--mpk", None) => {
                options.keys = flag.choice(&[("auto", Keys::Auto), ("require", Keys::Require), ("off", Keys::Off)])?;
            }
            ("--x-exec-heap", None) => options.executable_heap = flag.switch()?,
            ("--socket", None) => options.socket = Some(flag.value()?.into()),
            ("--dumpcore", None) => options.dump_folder = Some(flag.value()?.into()),
            ("--gdb" | "--gdb-port", None) => {
                return Err(flag.bad("the guest is a process and needs no stub; use `gdb --args` or `gdb -p`"));
            }
            (option, _) if DEVICE_OPTIONS.contains(&option) => devices.add(flag)?,
            _ => return Err(flag.bad("there is no such option; --help lists them")),
        }
    }
    (options.nets, options.blocks) = devices.assemble()?;
    options.image = words.next().ok_or("name a unikernel's file after the options")?.into();
    options.arguments = words.cloned().collect();
    Ok(Request::Guest(Box::new(options)))
}

impl<'a> DeviceFlags<'a> {
    fn add(&mut self, flag: Flag<'a>) -> Result<(), String> {
        let name = flag.device.filter(|name| solo5_image::is_device_name(name));
        let name =
            name.ok_or_else(|| flag.bad(&format!("expected {}:NAME, with 1 to 67 letters and digits", flag.option)))?;
        match self.0.insert((flag.option, name), flag) {
            Some(_) => Err(format!("{}:{name} is given twice; leave one out", flag.option)),
            None => Ok(()),
        }
    }

    fn take<T>(
        &mut self,
        option: &'a str,
        name: &'a str,
        read: impl FnOnce(&Flag<'a>) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        self.0.remove(&(option, name)).as_ref().map(read).transpose()
    }

    fn assemble(mut self) -> Result<(Vec<NetOptions>, Vec<BlockOptions>), String> {
        let (mut nets, mut blocks) = (Vec::new(), Vec::new());
        for (option, name) in self.0.keys().copied().collect::<Vec<_>>() {
            match option {
                "--net" => nets.extend(self.net(name)?),
                "--block" => blocks.extend(self.block(name)?),
                _ => {}
            }
        }
        match self.0.first_key_value() {
            Some(((option, name), flag)) => {
                let attachment = if option.starts_with("--net") { "--net" } else { "--block" };
                Err(flag.bad(&format!("there is no {attachment}:{name} for it to apply to")))
            }
            None => Ok((nets, blocks)),
        }
    }

    fn net(&mut self, name: &'a str) -> Result<Option<NetOptions>, String> {
        let mac = self.take("--net-mac", name, |flag| flag.read("an address such as 02:00:00:00:00:01", mac))?;
        let source = self.take("--net", name, |flag| flag.read("a tap's name, or @ and a descriptor", net_source))?;
        Ok(source.map(|source| NetOptions { name: name.into(), source, mac }))
    }

    fn block(&mut self, name: &'a str) -> Result<Option<BlockOptions>, String> {
        let sector_size = self.take("--block-sector-size", name, |flag| {
            let valid = |size: &u32| size.is_power_of_two() && (512..=32768).contains(size);
            flag.read("a power of two from 512 to 32768", |text| text.parse().ok().filter(valid))
        })?;
        let read_only = self.take("--block-read-only", name, Flag::switch)?.unwrap_or(false);
        let direct = self.take("--block-mode", name, |flag| flag.choice(&[("ring", false), ("direct", true)]))?;
        let uncached = self.take("--block-cache", name, |flag| flag.choice(&[("on", false), ("off", true)]))?;
        Ok(self.take("--block", name, Flag::value)?.map(|source| BlockOptions {
            device: blk_client::Device {
                name: name.into(),
                source: Source::parse(source),
                sector_size,
                read_only,
                uncached: uncached.unwrap_or(false),
            },
            direct: direct.unwrap_or(false),
        }))
    }
}

/// Every unit is a power of two, as Docker has it.
fn size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "" | "m" | "mb" | "mib" => MIB,
        "g" | "gb" | "gib" => MIB << 10,
        "t" | "tb" | "tib" => MIB << 20,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(unit).filter(|size| (1..=MAX_MEMORY).contains(size))
}

fn mac(text: &str) -> Option<[u8; 6]> {
    let byte = |part: &str| {
        let is_hex = (1..=2).contains(&part.len()) && part.bytes().all(|digit| digit.is_ascii_hexdigit());
        u8::from_str_radix(part, 16).ok().filter(|_| is_hex)
    };
    text.split(':').map(byte).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn net_source(text: &str) -> Option<NetSource> {
    match text.strip_prefix('@') {
        Some(number) => number.parse().ok().filter(|number| *number >= 0).map(NetSource::Inherited),
        None if text.len() < libc::IFNAMSIZ && !text.contains(|it: char| it.is_control() || " /:".contains(it)) => {
            Some(NetSource::Tap(text.into()))
        }
        None => None,
    }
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
        for text in ["", "0", "0G", "-1", "+1", "1.5G", "G", "1K", "1 G", "9T", "18446744073709551615", "١"] {
            assert_eq!(size(text), None, "{text}");
        }
    }

    #[test]
    fn an_address_has_six_hexadecimal_bytes() {
        assert_eq!(mac("02:aB:0:ff:10:01"), Some([2, 0xab, 0, 0xff, 0x10, 1]));
        for text in ["", "02:00:00:00:00", "02:00:00:00:00:00:00", "02:00:00:00:00:+1", "002:00:00:00:00:01"] {
            assert_eq!(mac(text), None, "{text}");
        }
    }
}
