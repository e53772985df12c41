//! `solo5-nabla push`.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use nabla_home::cannot;
use nabla_image::{Image, Name};
use nabla_image_cli::Push;

use crate::save::Blobs;
use crate::{Error, Result, print_line, skopeo};

pub fn push(Push { name, registry, quiet }: &Push) -> Result<()> {
    let name = Name::require(name)?;
    let stored = nabla_image::stored_name(&name).filter(|it| !it.is_id());
    let name = stored.ok_or(nabla_image::Error::NoSuchName(name))?;
    let (mut command, scratch) = (skopeo::command()?, nabla_image::scratch()?);
    let _held = nabla_image::layers::hold()?;
    write_folder(&Blobs::of(&Image::open_stored(name.clone())?)?, &scratch.path)?;

    let digest_file = scratch.path.join("digest");
    // The policy says whose images to trust, and the source is our own.
    command.args(["--insecure-policy", "copy", "--digestfile"]).arg(&digest_file).args(quiet.then_some("--quiet"));
    command.args(skopeo::verifies_tls(&name, registry).map(|verifies| format!("--dest-tls-verify={verifies}")));
    command.arg(skopeo::folder(&scratch.path)).arg(format!("docker://{name}"));
    if !skopeo::succeeds(&mut command)? {
        return Err(Error::Push(name));
    }
    let digest = fs::read_to_string(&digest_file).map_err(cannot("read", &digest_file))?;
    if *quiet { print_line(name.qualified()) } else { print_line(format_args!("{}: digest: {digest}", name.tag)) }
}

/// In the form of skopeo's `dir:`.
fn write_folder(blobs: &Blobs, folder: &Path) -> Result<()> {
    let write = || {
        for layer in &blobs.layers {
            let mut file = BufWriter::new(File::create(folder.join(layer.digest.to_string()))?);
            layer.write(&mut file, "wrote")?;
            file.flush()?;
        }
        fs::write(folder.join(blobs.config.digest.to_string()), &blobs.config.text)?;
        fs::write(folder.join("manifest.json"), &blobs.manifest.text)
    };
    Ok(write().map_err(cannot("write in", folder))?)
}
