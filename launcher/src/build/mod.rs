//! `solo5-nabla build`.

mod executable;
mod libraries;
mod links;
mod options;
mod programs;
mod skeleton;
mod stage;

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use executable::{Elf, Executable};
use nabla_host::text::Shown;
pub use options::Options;
use programs::Programs;
use stage::{Owner, Stage};

use crate::images::{self, Config};
use crate::linux::{DEFAULT_PATH, User, environment};
use crate::{Error, cannot, say};

pub fn build(options: &Options) -> Result<(), Error> {
    let programs = options.programs.iter().map(|word| programs::locate(word)).collect::<Result<Vec<_>, _>>()?;
    let mut environment = Vec::new();
    options.process.change_environment(&mut environment);
    let mut config = configure(options, &programs, &environment)?;

    let scratch = images::scratch()?;
    let image = scratch.path.join("image");
    let file = File::options().read(true).write(true).create_new(true).open(&image).map_err(cannot("make", &image))?;
    let mut stage = Stage::new(&file, &image)?;
    if let Some(rootfs) = &options.rootfs {
        if rootfs.is_file() {
            return Err(format!("--rootfs needs a folder, and {} is a file; unpack it first", Shown(rootfs)).into());
        }
        // Any other user could only have given the files to that same user.
        let owner = if rustix::process::geteuid().is_root() { Owner::AsOnHost } else { Owner::Root };
        stage.copy(rootfs, "/".as_ref(), owner)?;
    }
    skeleton::add(&mut stage)?;
    let mut adding = Programs::new(&mut stage, environment::value(&environment, "LD_LIBRARY_PATH").unwrap_or_default());
    programs.iter().try_for_each(|program| adding.add(program))?;
    for (source, path) in &options.copies {
        let is_folder = path.as_os_str().as_bytes().ends_with(b"/") || stage.has_folder(path);
        let name = source.file_name().filter(|_| is_folder && !source.is_dir());
        stage.copy(source, &name.map_or(path.clone(), |name| path.join(name)), Owner::Root)?;
    }

    (config.passwd, config.group) = (stage.read_text("/etc/passwd")?, stage.read_text("/etc/group")?);
    User::find(config.user.as_deref().unwrap_or("0"), &config.passwd, &config.group)?;
    let find = |path: &Path| Ok((stage.path_of(path)?.to_string_lossy().into(), stage.has_file(path)));
    config.sandbox = options.sandbox.clone().resolve(find)?;
    warn_unless_it_can_start(&mut stage, &config, &environment);
    stage.finish()?;
    images::store(&options.name, &image, &config)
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

/// Only a warning, since the command may be on a volume.
fn warn_unless_it_can_start(stage: &mut Stage, config: &Config, environment: &[Vec<u8>]) {
    let Some(command) = config.command.first() else { return };
    let folders = match command.contains('/') {
        true => vec![config.working_folder.as_deref().unwrap_or("/").into()],
        false => {
            libraries::folders(environment::value(environment, "PATH").unwrap_or(DEFAULT_PATH.as_bytes()), "/".as_ref())
        }
    };
    let lacking = match folders.iter().find_map(|folder| stage.executable(&folder.join(command))) {
        None => Some(command.into()),
        Some(Executable::Elf(Elf { interpreter, .. })) => interpreter.filter(|path| !stage.has_file(path)),
        Some(Executable::Script(words)) => words.first().map(PathBuf::from).filter(|path| !stage.has_file(path)),
        Some(_) => None,
    };
    if let Some(lacking) = lacking {
        say(format!(
            "the image's command needs {}, which the image lacks; --program adds a program with all it needs",
            Shown(lacking)
        ));
    }
}
