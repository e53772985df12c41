//! Reads the command line of `run`, which is also that of Solo5's tenders.

use std::collections::BTreeMap;
use std::ffi::OsString;

use blk_client::Source;
use tender_loader::{BlockOptions, Keys, NetOptions, NetSource};

use crate::flag::{self, Flag, MIB};
use crate::{Settings, instance_options, linux, unlimited_memory, volumes};

/// Docker's least.
const MIN_MEMORY: u64 = 6 * MIB;

pub enum Request {
    Guest(Box<Settings>),
    Help,
    Version,
}

/// The options of devices, by option and device. Each is taken out as it is used.
struct DeviceFlags<'a>(BTreeMap<(&'a str, &'a str), Flag<'a>>);

const DEVICE_OPTIONS: [&str; 7] =
    ["--net", "--net-mac", "--block", "--block-sector-size", "--block-read-only", "--block-mode", "--block-cache"];

/// Reads the next option of `run`.
pub fn next_flag<'a>(words: &mut &'a [OsString]) -> Option<Flag<'a>> {
    // `-h` asks for help, unless a host name and an image follow.
    let names_host = matches!(words, [_, name, _, ..] if !name.as_encoded_bytes().starts_with(b"-"));
    if words.first().is_some_and(|word| word == "-h") && !names_host {
        return Flag::next(words, &[]).map(|mut flag| {
            flag.option = "--help";
            flag
        });
    }
    Flag::next(words, &[linux::Options::WITH_VALUES, instance_options::WITH_VALUES, &["-m", "--memory"]].concat())
}

/// An error is a whole message.
pub fn parse(mut words: &[OsString]) -> Result<Request, String> {
    let Settings { mut options, mut linux } = Settings::default();
    linux.network.is_on_by_default = true;
    let mut devices = DeviceFlags(BTreeMap::new());
    while let Some(flag) = next_flag(&mut words) {
        match (flag.option, flag.device) {
            ("--help", None) => return Ok(Request::Help),
            ("--version", None) => return Ok(Request::Version),
            ("--mem", None) => options.memory = flag.size()?,
            ("-m" | "--memory", None) => {
                options.memory = flag.read("0 for no limit, or a size from 6m to 8t, such as 512m", memory_limit)?;
            }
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
            (_, None) if instance_options::takes(&flag)? || linux.add(&flag)? => {}
            _ => return Err(flag.bad(flag::UNKNOWN)),
        }
    }
    (options.nets, options.blocks) = devices.assemble()?;
    volumes::arrange(&mut linux.mounts)?;
    options.image = words.split_off_first().ok_or("name a unikernel's file or an image after the options")?.into();
    options.arguments = words.to_vec();
    Ok(Request::Guest(Box::new(Settings { options, linux })))
}

fn memory_limit(text: &str) -> Option<u64> {
    match flag::bytes(text)? {
        0 => Some(unlimited_memory()),
        bytes => (bytes >= MIN_MEMORY).then(|| bytes.next_multiple_of(MIB)),
    }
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

fn mac(text: &str) -> Option<[u8; 6]> {
    let byte = |part: &str| {
        let is_hex = (1..=2).contains(&part.len()) && part.bytes().all(|digit| digit.is_ascii_hexdigit());
        u8::from_str_radix(part, 16).ok().filter(|_| is_hex)
    };
    text.split(':').map(byte).collect::<Option<Vec<_>>>()?.try_into().ok()
}

pub fn net_source(text: &str) -> Option<NetSource> {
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
    fn an_address_has_six_hexadecimal_bytes() {
        assert_eq!(mac("02:aB:0:ff:10:01"), Some([2, 0xab, 0, 0xff, 0x10, 1]));
        for text in ["", "02:00:00:00:00", "02:00:00:00:00:00:00", "02:00:00:00:00:+1", "002:00:00:00:00:01"] {
            assert_eq!(mac(text), None, "{text}");
        }
    }
}
