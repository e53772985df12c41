//! `solo5-nabla pull`.

use std::fs::{self, File};
use std::path::Path;

use nabla_home::cannot;
use nabla_image::{Image, Name, Pinned};
use nabla_image_cli::{Pull, Unpacking};
use serde_json::Value;

use crate::archive::{self, Allowance, Archive, Digest};
use crate::layers::LayerFile;
use crate::{Error, Result, naming, print_line, skopeo};

const PLATFORM: [&str; 2] = ["--override-os=linux", "--override-arch=amd64"];

pub fn pull(options: &Pull) -> Result<()> {
    let Fetched { source, name, is_new } = fetch(options)?;
    let status = if is_new { "Downloaded newer image" } else { "Image is up to date" };
    if !options.unpacking.quiet {
        print_line(format_args!("Status: {status} for {source}"))?;
    }
    print_line(name)
}

pub struct Fetched {
    source: String,
    /// What it is stored as.
    pub name: Name,
    is_new: bool,
}

pub fn fetch(Pull { name, registry, unpacking: options }: &Pull) -> Result<Fetched> {
    let text = name.trim_start_matches("docker://");
    let pinned = Pinned::parse(text.as_ref());
    let name = pinned.as_ref().map_or_else(|| Name::require(text.as_ref()), |it| Ok(it.name.clone()))?;
    let source = pinned.as_ref().map_or(name.to_string(), Pinned::to_string);
    let verifies = skopeo::verifies_tls(&name, registry);

    let scratch = nabla_image::scratch()?;
    let (folder, root) = (scratch.path.join("download"), scratch.path.join("root"));
    let _held = nabla_image::layers::hold()?;
    let omitted = stored_layers(&source, verifies).unwrap_or_default();
    download(&source, &folder, &omitted, verifies, options)?;
    let archive = Archive::Folder(folder);
    let failed = |cause| Error::Archive { name: source.clone().into(), cause };
    let mut image = archive::find(&archive).map_err(failed)?.remove(0);
    for layer in &mut image.layers {
        layer.is_omitted = layer.stored.as_ref().is_some_and(|blob| omitted.contains(blob));
    }
    let allowance = &mut Allowance::new(options);
    let mut config = archive::pack(&archive, image, &root, allowance, options).map_err(failed)?;
    let index =
        pinned.as_ref().map(|it| it.digest.clone()).or_else(|| index_digest(&source, verifies, &config.digests));
    config.digests.extend(index);

    // As in Docker, an image that is pulled by its digest gets no tag.
    let names = if pinned.is_some() { Vec::new() } else { vec![name.clone()] };
    let old = pinned.as_ref().map_or_else(|| Image::open(name).ok().flatten(), |it| Image::open_pinned(it).ok());
    let is_new = old.is_none_or(|old| old.config.id != config.id);
    Ok(Fetched { name: naming::store(&names, &root, config)?.remove(0), source, is_new })
}

/// The digest that a registry shows for a tag is that of its index, of which skopeo copies only one of `manifests`.
fn index_digest(source: &str, verifies: Option<bool>, manifests: &[String]) -> Option<String> {
    let index = inspect(source, verifies, &["--raw"])?;
    // The tag may have moved on meanwhile.
    let lists = |manifest: &String| String::from_utf8_lossy(&index).contains(manifest);
    manifests.iter().any(lists).then(|| Digest::of(&index).to_string())
}

/// None if it fails, which the download then reports.
fn inspect(source: &str, verifies: Option<bool>, options: &[&str]) -> Option<Vec<u8>> {
    let mut command = skopeo::command().ok()?;
    command.args(PLATFORM).arg("inspect").args(options);
    command.args(verifies.map(|verifies| format!("--tls-verify={verifies}")));
    Some(command.arg(format!("docker://{source}")).output().ok().filter(|it| it.status.success())?.stdout)
}

/// The registry's digests of those of the image's layers that the store has. It knows them by what they unpack to.
fn stored_layers(source: &str, verifies: Option<bool>) -> Option<Vec<Digest>> {
    let digests = |options: &[&str], pointer: &str| -> Option<Vec<Digest>> {
        let document: Value = serde_json::from_slice(&inspect(source, verifies, options)?).ok()?;
        let list = document.pointer(pointer)?.as_array()?;
        list.iter().map(|it| Digest::of_digits(it.as_str()?.strip_prefix("sha256:")?)).collect()
    };
    nabla_image::layers::all().ok().filter(|all| !all.is_empty())?;
    let is_stored: Vec<_> =
        digests(&["--config", "--raw"], "/rootfs/diff_ids")?.iter().map(|it| LayerFile::find(it).is_some()).collect();
    let blobs = is_stored.contains(&true).then(|| digests(&["--no-tags"], "/Layers"))??;
    Some(blobs.into_iter().zip(is_stored).filter_map(|(blob, is_stored)| is_stored.then_some(blob)).collect())
}

fn download(
    source: &str,
    folder: &Path,
    omitted: &[Digest],
    verifies: Option<bool>,
    options: &Unpacking,
) -> Result<()> {
    let mut command = skopeo::command()?;
    command.args(PLATFORM).arg("copy").args(options.quiet.then_some("--quiet"));
    command.args(verifies.map(|verifies| format!("--src-tls-verify={verifies}")));
    command.arg(format!("docker://{source}"));
    if omitted.is_empty() {
        command.arg(skopeo::folder(folder));
    } else {
        // skopeo fetches no blob that a layout has a file for. A layout's path can't hold a colon, so it is relative.
        let blobs = folder.join("blobs/sha256");
        let prepare = || {
            fs::create_dir_all(&blobs)?;
            omitted.iter().try_for_each(|blob| File::create(blobs.join(blob.to_string())).map(drop))
        };
        prepare().map_err(cannot("write in", folder))?;
        command.current_dir(folder).args(["oci:.:image", "--preserve-digests", "--remove-signatures"]);
    }
    if skopeo::succeeds(&mut command)? { Ok(()) } else { Err(Error::Pull(source.into())) }
}
