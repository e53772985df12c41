//! `solo5-nabla pull`.

use std::path::Path;

use nabla_image::{Image, Name, Pinned};
use nabla_image_cli::{Pull, Unpacking};

use crate::archive::{self, Allowance, Archive, Digest};
use crate::{Error, Result, naming, print_line, skopeo};

pub fn pull(Pull { name, registry, unpacking: options }: &Pull) -> Result<()> {
    let text = name.trim_start_matches("docker://");
    let pinned = Pinned::parse(text.as_ref());
    let name = pinned.as_ref().map_or_else(|| Name::require(text.as_ref()), |it| Ok(it.name.clone()))?;
    let source = pinned.as_ref().map_or(name.to_string(), Pinned::to_string);
    let verifies = skopeo::verifies_tls(&name, registry);

    let scratch = nabla_image::scratch()?;
    let (folder, root) = (scratch.path.join("download"), scratch.path.join("root"));
    download(&source, &folder, verifies, options)?;
    let archive = Archive::Folder(folder);
    let failed = |cause| Error::Archive { name: source.clone().into(), cause };
    let image = archive::find(&archive).map_err(failed)?.remove(0);
    let allowance = &mut Allowance::new(options);
    let mut config = archive::pack(&archive, image, &root, allowance, options).map_err(failed)?;
    let index =
        pinned.as_ref().map(|it| it.digest.clone()).or_else(|| index_digest(&source, verifies, &config.digests));
    config.digests.extend(index);

    // As in Docker, an image that is pulled by its digest gets no tag.
    let names = if pinned.is_some() { Vec::new() } else { vec![name.clone()] };
    let old = pinned.as_ref().map_or_else(|| Image::open(name).ok().flatten(), |it| Image::open_pinned(it).ok());
    let is_new = old.is_none_or(|old| old.config.id != config.id);
    let name = naming::store(&names, &root, config)?.remove(0);
    let status = if is_new { "Downloaded newer image" } else { "Image is up to date" };
    if !options.quiet {
        print_line(format_args!("Status: {status} for {source}"))?;
    }
    print_line(name)
}

/// The digest that a registry shows for a tag is that of its index, of which skopeo copies only one of `manifests`.
fn index_digest(source: &str, verifies: Option<bool>, manifests: &[String]) -> Option<String> {
    let mut command = skopeo::command().ok()?;
    command.args(["inspect", "--raw"]).args(verifies.map(|verifies| format!("--tls-verify={verifies}")));
    let index = command.arg(format!("docker://{source}")).output().ok().filter(|it| it.status.success())?.stdout;
    // The tag may have moved on meanwhile.
    let lists = |manifest: &String| String::from_utf8_lossy(&index).contains(manifest);
    manifests.iter().any(lists).then(|| Digest::of(&index).to_string())
}

fn download(source: &str, folder: &Path, verifies: Option<bool>, options: &Unpacking) -> Result<()> {
    let mut command = skopeo::command()?;
    command.args(["--override-os=linux", "--override-arch=amd64", "copy"]).args(options.quiet.then_some("--quiet"));
    command.args(verifies.map(|verifies| format!("--src-tls-verify={verifies}")));
    command.arg(format!("docker://{source}")).arg(skopeo::folder(folder));
    if skopeo::succeeds(&mut command)? { Ok(()) } else { Err(Error::Pull(source.into())) }
}
