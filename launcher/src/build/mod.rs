//! `solo5-nabla build`.

mod executable;
mod libraries;
mod links;
mod options;
mod programs;
mod skeleton;
mod stage;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use blk_client::progress::Meter;
use executable::{Elf, Executable};
pub use options::Options;
use programs::Programs;
use stage::{Owner, Stage};
use tender_loader::Shown;

use crate::home::Scratch;
use crate::images::{self, Config};
use crate::linux::{DEFAULT_PATH, User, environment};
use crate::tool::MKFS_EROFS;
use crate::{Error, say};

pub fn build(options: &Options) -> Result<(), Error> {
    MKFS_EROFS.find()?;
    let programs = options.programs.iter().map(|word| programs::locate(word)).collect::<Result<Vec<_>, _>>()?;
    let mut environment = Vec::new();
    options.process.change_environment(&mut environment);
    let mut config = configure(options, &programs, &environment)?;

    let scratch = Scratch::new()?;
    let mut stage = Stage::new(scratch.path.join("root"))?;
    if let Some(rootfs) = &options.rootfs {
        if rootfs.is_file() {
            return Err(format!("--rootfs needs a folder, and {} is a file; unpack it first", Shown(rootfs)).into());
        }
        stage.copy(rootfs, "/".as_ref(), Owner::AsOnHost)?;
    }
    skeleton::add(&stage)?;
    let mut adding = Programs::new(&mut stage, environment::value(&environment, "LD_LIBRARY_PATH").unwrap_or_default());
    programs.iter().try_for_each(|program| adding.add(program))?;
    for (source, path) in &options.copies {
        let is_folder = path.as_os_str().as_bytes().ends_with(b"/") || stage.locate(path)?.is_dir();
        let name = source.file_name().filter(|_| is_folder && !source.is_dir());
        stage.copy(source, &name.map_or(path.clone(), |name| path.join(name)), Owner::Root)?;
    }

    [config.passwd, config.group] = ["/etc/passwd", "/etc/group"].map(|path| read_text(&stage, path));
    User::find(config.user.as_deref().unwrap_or("0"), &config.passwd, &config.group)?;
    let find = |path: &Path| Ok((stage.path_of(path)?.to_string_lossy().into(), stage.locate(path)?.is_file()));
    config.sandbox = options.sandbox.clone().resolve(find)?;
    warn_unless_it_can_start(&stage, &config, &environment);
    images::store(&options.name, &pack(stage, &scratch)?, &config)
}

fn configure(options: &Options, programs: &[PathBuf], environment: &[Vec<u8>]) -> Result<Config, Error> {
    let text = |word: OsString| {
        word.into_string()
            .map_err(|word| format!("'{}' is not UTF-8, as an image's settings are; give it to run", Shown(word)))
    };
    let mut command = options.command.clone();
    if command.is_empty() {
        command.extend(programs.iter().find(|program| program.is_file()).map(Into::into));
    }
    Ok(Config {
        id: images::new_id()?,
        created: images::now(),
        command: command.into_iter().map(text).collect::<Result<_, _>>()?,
        environment: environment.iter().cloned().map(OsString::from_vec).map(text).collect::<Result<_, _>>()?,
        working_folder: options.process.working_folder.clone().map(text).transpose()?,
        user: options.process.user.clone(),
        ..Config::default()
    })
}

fn read_text(stage: &Stage, path: &str) -> String {
    let bytes = stage.locate(path).ok().filter(|place| place.is_file()).and_then(|place| fs::read(place).ok());
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into()
}

/// Only a warning, since the command may be on a volume.
fn warn_unless_it_can_start(stage: &Stage, config: &Config, environment: &[Vec<u8>]) {
    let Some(command) = config.command.first() else { return };
    let folders = match command.contains('/') {
        true => vec![config.working_folder.as_deref().unwrap_or("/").into()],
        false => {
            libraries::folders(environment::value(environment, "PATH").unwrap_or(DEFAULT_PATH.as_bytes()), "/".as_ref())
        }
    };
    let find = |path: &Path| stage.locate(path).ok().filter(|place| place.is_file());
    let lacking = match folders.iter().find_map(|folder| find(&folder.join(command))).map(|it| Executable::read(&it)) {
        None => Some(command.into()),
        Some(Ok(Executable::Elf(Elf { interpreter, .. }))) => interpreter.filter(|path| find(path).is_none()),
        Some(Ok(Executable::Script(words))) => words.first().map(PathBuf::from).filter(|path| find(path).is_none()),
        Some(_) => None,
    };
    if let Some(lacking) = lacking {
        say(format!(
            "the image's command needs {}, which the image lacks; --program adds a program with all it needs",
            Shown(lacking)
        ));
    }
}

/// Makes an EROFS file in which each file's data is whole pages, so that the tender can map it.
fn pack(stage: Stage, scratch: &Scratch) -> Result<PathBuf, Error> {
    let (size, packed) = (stage.copied, scratch.path.join("image"));
    let root = stage.finish()?;
    let mut words = ["--quiet", "-Enoinline_data", "-x-1", "--preserve-mtime"].map(OsStr::new).to_vec();
    words.extend((!rustix::process::geteuid().is_root()).then_some(OsStr::new("--all-root")));
    words.extend([packed.as_os_str(), root.as_os_str()]);
    let mut meter = Meter::new("packed");
    MKFS_EROFS
        .run(&words, scratch, || meter.show(packed.metadata().map_or(0, |it| it.blocks() * 512).min(size), size))?;
    Ok(packed)
}
