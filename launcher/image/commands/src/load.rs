//! `solo5-nabla load`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use nabla_image_cli::Load;

use crate::archive::{self, Allowance, Archive};
use crate::{Error, Result, naming, print_line};

pub fn load(Load { input, file, tags, unpacking }: &Load) -> Result<()> {
    let tags = tags.iter().map(|tag| naming::new_name(tag)).collect::<Result<Vec<_>>>()?;
    let path = match input.as_deref().or(file.as_deref()) {
        None if io::stdin().is_terminal() => return Err(Error::NoArchive),
        path => path.filter(|path| path.as_os_str() != "-"),
    };
    let failed = |cause| Error::Archive { name: path.unwrap_or("the standard input".as_ref()).into(), cause };
    let file = path.map_or_else(|| io::stdin().as_fd().try_clone_to_owned().map(File::from), File::open);
    let (file, scratch) = (file.map_err(|cause| failed(cause.into()))?, nabla_image::scratch()?);
    let archive = match path.filter(|path| path.is_dir()) {
        Some(folder) => Archive::Folder(folder.into()),
        None => Archive::of_file(file, &scratch, unpacking).map_err(failed)?,
    };
    let found = archive::find(&archive).map_err(failed)?;
    if !tags.is_empty() && found.len() > 1 {
        return Err(Error::SeveralImages(found.len()));
    }

    // No image is stored until all is verified, and layers that no image has are removed afterwards.
    let _held = nabla_image::layers::hold()?;
    let (mut allowance, mut packed) = (Allowance::new(unpacking), Vec::new());
    for (number, image) in found.into_iter().enumerate() {
        let (root, given) = (scratch.path.join(number.to_string()), image.names.clone());
        packed.push((archive::pack(&archive, image, &root, &mut allowance, unpacking).map_err(failed)?, root, given));
    }
    for (config, root, given) in packed {
        let names = if tags.is_empty() { naming::choose(&given, path, &config.id) } else { tags.clone() };
        for name in naming::store(&names, &root, config)? {
            print_line(format_args!("Loaded image{}: {name}", if name.is_id() { " ID" } else { "" }))?;
        }
    }
    Ok(())
}
