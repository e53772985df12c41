//! Reads the command line of `run` into an instance's record.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use launcher::flag::{self, Flag};
use launcher::images::Image;
use launcher::run_options::{self, Request};
use launcher::{Error, Guest, Settings, cannot, instance_options};

use crate::instance::SHORT_ID;
use crate::record::{Mount, Record, Summary, Word};
use crate::restart::Policy;
use crate::time::Moment;
use crate::{log, names, signal};

const DEFAULT_STOP_TIMEOUT: i64 = 10;
pub const DEFAULT_TERMINAL: &str = "TERM=xterm";

#[derive(Default)]
pub struct Wanted {
    pub record: Record,
    pub name: Option<String>,
    pub detach: bool,
    pub publishes_ports: bool,
    pub id_file: Option<PathBuf>,
    pub image: Option<File>,
    pub volumes: launcher::volumes::Mounts,
}

impl Wanted {
    /// It changes nothing. The error within is the status of `--help` or `--version`, which have been served.
    pub fn parse(words: &[OsString]) -> Result<Result<Self, u8>, Error> {
        let words = instance_options::unbundle(words);
        let mut settings = match run_options::parse(&words)? {
            Request::Guest(settings) => *settings,
            Request::Help => return launcher::help().map(Err),
            Request::Version => return launcher::version().map(Err),
        };
        let record = Record {
            id: names::new_id().map_err(cannot("make", "an id"))?,
            created: Moment::now(),
            folder: Word::new(env::current_dir().unwrap_or_default()),
            storage_server: settings.options.socket.clone().map(Word::new).or(storage_server().map(Word::new)),
            stop_signal: libc::SIGTERM,
            stop_timeout: DEFAULT_STOP_TIMEOUT,
            ..Record::default()
        };
        let mut wanted = Self { record, publishes_ports: instance_options::publish_ports(&words), ..Self::default() };
        let image = settings.image()?;
        if let Some(Image { config, .. }) = &image {
            wanted.record.labels.clone_from(&config.labels);
            wanted.record.stop_signal = config.stop_signal.as_deref().and_then(signal::parse).unwrap_or(libc::SIGTERM);
        }
        wanted.read_flags(&words, settings.linux.restrictions.profile_in_one_word())?;
        settings.linux.host_name.get_or_insert_with(|| wanted.record.id[..SHORT_ID].into());
        let names_terminal = |image: &Image| image.config.environment.iter().any(|it| it.starts_with("TERM="));
        if wanted.record.terminal && !image.as_ref().is_some_and(names_terminal) {
            settings.linux.process.from_files.insert(0, DEFAULT_TERMINAL.into());
        }
        wanted.describe(settings, image)?;
        if wanted.record.auto_remove && wanted.record.restart != Policy::No {
            return Err("--rm and --restart conflict; leave one out".to_owned().into());
        }
        wanted.record.input_once = !wanted.detach;
        Ok(Ok(wanted))
    }

    fn describe(&mut self, settings: Settings, image: Option<Image>) -> Result<(), Error> {
        let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
        let (Settings { options, linux }, record) = (&settings, &mut self.record);
        let changes = linux.process.from_files.iter().chain(&linux.process.from_flags);
        record.environment = changes.map(|change| Word::new(OsString::from_vec(change.clone()))).collect();
        let mount = |mount: &launcher::volumes::Mount| Mount {
            source: mount.host.as_ref().map_or(mount.volume.clone(), |host| host.to_string_lossy().into()),
            path: mount.path.to_string_lossy().into(),
            read_only: mount.read_only,
        };
        let summary = Summary {
            image: options.image.to_string_lossy().into(),
            command: options.arguments.iter().map(|word| word.to_string_lossy().into()).collect(),
            user: linux.process.user.clone().unwrap_or_default(),
            memory: options.memory,
            mounts: linux.mounts.iter().filter(|it| it.in_guest.is_none()).map(mount).collect(),
            ..Summary::default()
        };
        let guest = match image {
            Some(image) => {
                record.image_name = Some(image.name.to_string());
                self.image = image.file.try_clone().ok();
                settings.warn_of_unkept_data(&image);
                Guest::of_image(image, settings)?
            }
            None => Guest::of_file(settings)?,
        };
        self.volumes = guest.volumes;
        record.summary = match guest.linux.map(|linux| linux.launch) {
            Some(launch) => Summary {
                command: launch.arguments.iter().map(text).collect(),
                environment: launch.environment.iter().map(text).collect(),
                working_folder: text(&launch.working_folder),
                host_name: text(&launch.host_name),
                ..summary
            },
            None => summary,
        };
        Ok(())
    }

    /// A seccomp profile is recorded whole, since its file may change or go.
    fn read_flags(&mut self, mut words: &[OsString], profile: Option<String>) -> Result<(), String> {
        self.record.words.extend(profile.map(Word::new));
        loop {
            let before = words;
            let Some(flag) = run_options::next_flag(&mut words) else {
                self.record.words.extend(before.iter().map(Word::new));
                return Ok(());
            };
            self.add(&flag)?;
            let is_profile =
                flag.option == "--security-opt" && flag.value()?.as_encoded_bytes().starts_with(b"seccomp");
            if !is_profile && !["-e", "--env", "--env-file"].contains(&flag.option) {
                self.record.words.extend(before[..before.len() - words.len()].iter().map(Word::new));
            }
        }
    }

    fn add(&mut self, flag: &Flag) -> Result<(), String> {
        let record = &mut self.record;
        match flag.option {
            "-d" | "--detach" => self.detach = flag.boolean()?,
            "-t" | "--tty" => record.terminal = flag.boolean()?,
            "-i" | "--interactive" => record.interactive = flag.boolean()?,
            "--rm" => record.auto_remove = flag.boolean()?,
            "--name" => self.name = Some(flag.read(names::EXPECTED, |it| names::is_valid(it).then(|| it.into()))?),
            "--restart" => {
                record.restart = flag.read("no, on-failure[:TIMES], always or unless-stopped", Policy::parse)?
            }
            "-l" | "--label" => {
                let split = |text| Some(str::split_once(text, '=').unwrap_or((text, ""))).filter(|it| !it.0.is_empty());
                let (key, value) = flag.read("KEY=VALUE or KEY, in UTF-8", split)?;
                record.labels.insert(key.into(), value.into());
            }
            "--log-opt" => {
                let expected = "max-size=SIZE, from 1k up, or max-file=N, from 1 to 100";
                record.log = flag.read(expected, |text| log_bounds(record.log, text))?;
            }
            "--stop-signal" => record.stop_signal = flag.read(signal::EXPECTED, signal::parse)?,
            "--stop-timeout" => record.stop_timeout = flag.read("seconds, or -1 for no limit", |it| it.parse().ok())?,
            "--cidfile" => self.id_file = Some(flag.value()?.into()),
            _ => {}
        }
        Ok(())
    }
}

pub fn storage_server() -> Option<OsString> {
    env::var_os("SOLO5_BLKSERVER").filter(|socket| !socket.is_empty())
}

fn log_bounds(old: log::Bounds, text: &str) -> Option<log::Bounds> {
    match text.split_once('=')? {
        ("max-size", size) => Some(log::Bounds { size: flag::bytes(size).filter(|it| *it >= log::MIN_SIZE)?, ..old }),
        ("max-file", files) => {
            Some(log::Bounds { files: files.parse().ok().filter(|it| (1..=log::MAX_FILES).contains(it))?, ..old })
        }
        _ => None,
    }
}
