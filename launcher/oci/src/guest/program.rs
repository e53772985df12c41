//! Finds a container's program, and tells which kind it is.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use launcher::linux::DEFAULT_PATH;
use nabla_host::text::Shown;
use solo5_image::Notes;

use super::urunc;
use super::view::View;
use crate::Result;
use crate::config::Config;

pub enum Program {
    Linux,
    Unikernel(Image),
}

/// A unikernel's.
pub struct Image {
    /// For messages.
    pub name: String,
    pub file: File,
    pub notes: Notes,
    pub arguments: Vec<String>,
    /// The path in the container of a disk that has no name.
    pub disk: Option<String>,
}

pub fn refuse_rumprun(name: &str) -> String {
    format!(
        "{} is a rumprun unikernel, which solo5-nabla doesn't run; its library OS takes rumprun's place, \
         so run an image of the plain Linux program",
        Shown(name)
    )
}

impl Program {
    pub fn find(config: &Config, view: &View) -> Result<Self> {
        if let Some(image) = urunc::image(config, view)? {
            return Ok(Self::Unikernel(image));
        }
        let (name, arguments) =
            config.process.args.split_first().ok_or_else(|| "the container has no command; give one".to_owned())?;
        let search = config.process.variable("PATH").unwrap_or(DEFAULT_PATH);
        let paths: Vec<PathBuf> = match name.contains('/') {
            true => vec![name.into()],
            false => search.split(':').map(|folder| Path::new(folder).join(name)).collect(),
        };
        // podman goes by these words, which are Go's, to exit with 126 or 127.
        let mut problem =
            if name.contains('/') { "no such file or directory" } else { "executable file not found in $PATH" };
        for path in paths {
            let file = match view.open(&path) {
                Ok(file) => file,
                Err(cause) if is_absent(&cause) => continue,
                Err(_) => {
                    problem = "permission denied";
                    continue;
                }
            };
            match Notes::read(&file) {
                Ok(notes) => {
                    let (name, arguments) = (name.clone(), arguments.to_vec());
                    return Ok(Self::Unikernel(Image { name, file, notes, arguments, disk: None }));
                }
                // That ending is how runnc knew them, and they are older than Solo5's notes.
                Err(_) if name.ends_with(".nabla") && is_elf(&file) => return Err(refuse_rumprun(name).into()),
                Err(_) if file.metadata().is_ok_and(|it| it.permissions().mode() & 0o111 != 0) => {
                    return Ok(Self::Linux);
                }
                Err(_) => problem = "permission denied",
            }
        }
        Err(format!("can't execute '{}' in the container: {problem}", Shown(name)).into())
    }
}

fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn is_elf(file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"\x7fELF"
}
