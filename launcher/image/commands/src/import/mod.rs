//! `solo5-nabla import`.

mod changes;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

pub use changes::BadChange;
use nabla_home::cannot;
use nabla_image::Config;
use nabla_image_cli::Import;

use crate::{Error, Result, archive, naming, print_line};

pub fn import(Import { changes, file, name, unpacking }: &Import) -> Result<()> {
    let name = name.as_deref().map(naming::new_name).transpose()?;
    let id = nabla_image::new_id().map_err(cannot("choose an ID for", "the image"))?;
    let mut config = Config { id: id.clone(), created: nabla_image::now(), ..Config::default() };
    for line in changes {
        changes::apply(line, &mut config).map_err(|cause| Error::Change { line: line.clone(), cause })?;
    }
    let (source, opened) = match file.as_os_str() == "-" {
        true if io::stdin().is_terminal() => return Err(Error::NoArchive),
        true => (Path::new("the standard input"), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        false => (file.as_path(), File::open(file)),
    };
    let failed = |cause| Error::Import { name: source.into(), cause };
    let (opened, scratch) = (opened.map_err(|cause| failed(cause.into()))?, nabla_image::scratch()?);
    let (tar, root) = (archive::uncompressed(opened, &scratch, unpacking).map_err(failed)?, scratch.path.join("root"));
    let config = archive::pack_root(tar, config, &root, unpacking).map_err(failed)?;
    naming::store(name.as_slice(), &root, config)?;
    print_line(format_args!("sha256:{id}"))
}
