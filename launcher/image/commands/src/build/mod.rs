//! `solo5-nabla build`, for an image of the host's files.

mod config;
mod error;
mod executable;
mod libraries;
mod programs;
mod root;
mod skeleton;

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use error::Error;
use error::Result;
use executable::{Elf, Executable};
use nabla_home::cannot;
use nabla_host::text::{Shown, say};
use nabla_image::Config;
use nabla_image_cli::Build;
use nabla_spec::User;
use nabla_spec::environment::DEFAULT_PATH;
use programs::Programs;
use root::{Owner, Root};

pub fn build(options: &Build) -> crate::Result<()> {
    if let Some(word) = options.words.first() {
        return Err(Error::Stray(word.clone()).into());
    }
    let names = options.tags.iter().map(|tag| crate::naming::new_name(tag)).collect::<crate::Result<Vec<_>>>()?;
    let (name, others) = names.split_first().ok_or(Error::NoName)?;
    if options.rootfs.is_none() && options.programs.is_empty() && options.copies.is_empty() {
        return Err(Error::Empty.into());
    }
    let scratch = nabla_image::scratch()?;
    let image = scratch.path.join("image");
    let config = write_root(options, &image)?;
    nabla_image::store(name, &image, &config)?;
    Ok(others.iter().try_for_each(|other| nabla_image::add_name(&name.familiar(), other))?)
}

fn write_root(options: &Build, image: &Path) -> Result<Config> {
    let programs = options.programs.iter().map(|word| programs::locate(word)).collect::<Result<Vec<_>>>()?;
    let mut config = config::read(options, &programs)?;

    let file = File::options().read(true).write(true).create_new(true).open(image).map_err(cannot("make", image))?;
    let mut root = Root::new(&file, image)?;
    if let Some(rootfs) = &options.rootfs {
        if rootfs.is_file() {
            return Err(Error::RootIsFile(rootfs.clone()));
        }
        // Any other user could only have given the files to that same user.
        let owner = if rustix::process::geteuid().is_root() { Owner::AsOnHost } else { Owner::Root };
        root.copy(rootfs, "/".as_ref(), owner)?;
    }
    skeleton::add(&mut root)?;
    let mut adding = Programs::new(&mut root, config.variable("LD_LIBRARY_PATH").unwrap_or_default().as_bytes());
    programs.iter().try_for_each(|program| adding.add(program))?;
    for (source, path) in &options.copies {
        let is_folder = path.as_os_str().as_bytes().ends_with(b"/") || root.has_folder(path);
        let name = source.file_name().filter(|_| is_folder && !source.is_dir());
        root.copy(source, &name.map_or(path.clone(), |name| path.join(name)), Owner::Root)?;
    }

    config.sandbox.iter_mut().try_for_each(|sandbox| config::resolve_paths(sandbox, &root))?;
    root.record_accounts(&mut config)?;
    User::find(config.user.as_deref().unwrap_or("0"), &config.passwd, &config.group)?;
    warn_unless_it_can_start(&mut root, &config);
    root.finish().map(|()| config)
}

/// Only a warning, since the command may be on a volume.
fn warn_unless_it_can_start(root: &mut Root, config: &Config) {
    let Some(command) = config.command.first() else { return };
    let folders = match command.contains('/') {
        true => vec![config.working_folder.as_deref().unwrap_or("/").into()],
        false => libraries::folders(config.variable("PATH").unwrap_or(DEFAULT_PATH).as_bytes(), "/".as_ref()),
    };
    let lacking = match folders.iter().find_map(|folder| root.executable(&folder.join(command))) {
        None => Some(command.into()),
        Some(Executable::Elf(Elf { interpreter, .. })) => interpreter.filter(|path| !root.has_file(path)),
        Some(Executable::Script(words)) => words.first().map(PathBuf::from).filter(|path| !root.has_file(path)),
        Some(_) => None,
    };
    if let Some(lacking) = lacking {
        say(format_args!(
            "the image's command needs {}, which the image lacks; --program adds a program with all it needs",
            Shown(lacking)
        ));
    }
}
