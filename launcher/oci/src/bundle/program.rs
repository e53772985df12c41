//! Finds a container's program, and tells which kind it is.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nabla_spec::environment::DEFAULT_PATH;
use solo5_image::Notes;

use super::error::{Error, NotExecutable, Result};
use super::urunc;
use super::view::View;
use crate::config::Config;

pub enum Kind {
    Linux,
    Unikernel(UnikernelFile),
}

pub struct UnikernelFile {
    /// For messages.
    pub name: String,
    pub file: File,
    pub notes: Notes,
    pub arguments: Vec<String>,
    /// The path in the container of a disk that has no name.
    pub disk: Option<String>,
}

impl Kind {
    pub fn find(config: &Config, view: &View) -> Result<Self> {
        if let Some(image) = urunc::unikernel(config, view)? {
            return Ok(Self::Unikernel(image));
        }
        let (name, arguments) = config.process.args.split_first().ok_or(Error::NoCommand)?;
        let search = config.process.variable("PATH").unwrap_or(DEFAULT_PATH);
        let paths: Vec<PathBuf> = match name.contains('/') {
            true => vec![name.into()],
            false => search.split(':').map(|folder| Path::new(folder).join(name)).collect(),
        };
        let mut cause = if name.contains('/') { NotExecutable::Missing } else { NotExecutable::NotInPath };
        for path in paths {
            let file = match view.open(&path) {
                Ok(file) => file,
                Err(cause) if is_absent(&cause) => continue,
                Err(_) => {
                    cause = NotExecutable::Denied;
                    continue;
                }
            };
            match Notes::read(&file) {
                Ok(notes) => {
                    let (name, arguments) = (name.clone(), arguments.to_vec());
                    return Ok(Self::Unikernel(UnikernelFile { name, file, notes, arguments, disk: None }));
                }
                // That ending is how runnc knew them, and they are older than Solo5's notes.
                Err(_) if name.ends_with(".nabla") && is_elf(&file) => return Err(Error::Rumprun(name.clone())),
                Err(_) if file.metadata().is_ok_and(|it| it.permissions().mode() & 0o111 != 0) => {
                    return Ok(Self::Linux);
                }
                Err(_) => cause = NotExecutable::Denied,
            }
        }
        Err(Error::Execute { name: name.clone(), cause })
    }
}

fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn is_elf(file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"\x7fELF"
}
