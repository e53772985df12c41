//! `solo5-nabla build FOLDER`, which has buildah follow a Dockerfile with our OCI runtime.
//!
//! buildah has a store of its own, which is only a cache. It gets the images that the file names from our store, and
//! reaches no registry.

mod bases;
mod buildah;
mod error;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use buildah::Buildah;
pub use error::Error;
use nabla_home::{Scratch, cannot};
use nabla_image::{Image, Name, Pinned};
use nabla_image_cli::{Build, Dockerfile, Network, Pull, Registry, Unpacking};
use serde_json::{Map, Value, json};
use tender_loader::Installation;

use crate::archive::{self, Allowance, Archive};
use crate::save::{self, Blobs};
use crate::{Result, naming, print_line, pull};

const LARGEST_FILE: u64 = 1 << 20;
const USUAL_NAMES: [&str; 2] = ["Dockerfile", "Containerfile"];

pub fn build(context: &Path, Build { tags, dockerfile: options, unpacking, .. }: &Build) -> Result<()> {
    let names = tags.iter().map(|tag| naming::new_name(tag)).collect::<Result<Vec<_>>>()?;
    let (path, scratch) = (locate(context, options)?, nabla_image::scratch()?);
    let text = read(&path)?;
    let bases = bases::find(&text, options).map_err(|cause| Error::Syntax { path: path.clone(), cause })?;
    let buildah = Buildah::find(&scratch)?;
    let mut replacements = Vec::new();
    for base in &bases {
        replacements
            .push((base, hand_over(&stored_or_pulled(&base.name, options.pull, unpacking)?, &buildah, &scratch)?));
    }
    let (file, id_file) = (scratch.path.join("Dockerfile"), scratch.path.join("id"));
    fs::write(&file, bases::replace(&text, &replacements)).map_err(cannot("write", &file))?;

    let mut command = buildah.command("build");
    command.arg("--runtime").arg(runtime()?).arg("--file").arg(&file).arg("--iidfile").arg(&id_file);
    // Only Docker's format keeps HEALTHCHECK and SHELL.
    command.args(["--format=docker", "--layers", "--force-rm", "--pull-never", "--identity-label=false"]);
    // As in Docker, a step gets this process's proxies, and their passwords, only through --build-arg.
    command.arg("--http-proxy=false");
    if !buildah::succeeds(
        command.args(passed_on(&path, options)).args(unpacking.quiet.then_some("--quiet")).arg("--").arg(context),
    )? {
        return Err(Error::Failed(path).into());
    }
    let id = fs::read_to_string(&id_file).map_err(cannot("read", &id_file))?;
    let (id, names) = take_over(id.trim(), &names, &buildah, &scratch, unpacking)?;
    options.iidfile.iter().try_for_each(|path| fs::write(path, &id).map_err(cannot("write", path)))?;
    if unpacking.quiet {
        return print_line(id);
    }
    print_line(format_args!("Successfully built {:.12}", id.trim_start_matches("sha256:")))?;
    names.iter().filter(|it| !it.is_id()).try_for_each(|name| print_line(format_args!("Successfully tagged {name}")))
}

/// `builder prune`.
pub fn prune() -> Result<()> {
    if Buildah::folder()?.exists() {
        let scratch = nabla_image::scratch()?;
        let buildah = Buildah::find(&scratch)?;
        buildah.output("rm", &["--all"]).and_then(|_| buildah.output("rmi", &["--all", "--force"]))?;
    }
    Ok(())
}

fn locate(context: &Path, options: &Dockerfile) -> Result<PathBuf, Error> {
    if !context.is_dir() {
        return Err(Error::Context(context.into()));
    }
    let usual = || USUAL_NAMES.iter().map(|name| context.join(name)).find(|path| path.exists());
    options.file.clone().or_else(usual).ok_or_else(|| Error::NoFile(context.into()))
}

fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path).map_err(cannot("open", path))?),
    };
    match source.take(LARGEST_FILE + 1).read_to_string(&mut text).map_err(cannot("read", path))? as u64 {
        ..=LARGEST_FILE => Ok(text),
        _ => Err(Error::LargeFile(path.into()).into()),
    }
}

fn runtime() -> Result<PathBuf, Error> {
    Ok(Installation::find()?.bin.join("solo5-nabla-oci"))
}

fn stored_or_pulled(word: &str, always_pulls: bool, unpacking: &Unpacking) -> Result<Image> {
    let stored = match Pinned::parse(word.as_ref()) {
        Some(pinned) => Image::open_pinned(&pinned).ok(),
        None => Image::open(Name::require(word.as_ref())?)?,
    };
    if let Some(image) = stored.filter(|_| !always_pulls) {
        return Ok(image);
    }
    let wanted = Pull { name: word.into(), registry: Registry { tls_verify: None }, unpacking: unpacking.clone() };
    Ok(Image::open_stored(pull::fetch(&wanted)?.name)?)
}

/// Returns its name in buildah's store, which no other image ever has.
fn hand_over(image: &Image, buildah: &Buildah, scratch: &Scratch) -> Result<String> {
    const ARCHIVE: &str = "base.tar";
    let _held = nabla_image::layers::hold()?;
    let blobs = with_whole_history(Blobs::of(image)?);
    let id = blobs.config.digest.to_string();
    let last_part = image.name.repository.rsplit('/').next().unwrap_or_default();
    let name = format!("localhost/{last_part}:{id:.32}");
    if buildah.output("tag", &[&id, &name]).is_err() {
        let path = scratch.path.join(ARCHIVE);
        let write = || save::write_archive(&[(blobs, Default::default())], File::create(&path)?);
        write().map_err(cannot("write", &path))?;
        let loaded = buildah.output("pull", &["--quiet", &format!("docker-archive:{ARCHIVE}")])?;
        buildah.output("tag", &[loaded.trim(), &name])?;
        _ = fs::remove_file(path);
    }
    Ok(name)
}

/// An image needs no history, but buildah adds no layer unless each of the others has an entry.
fn with_whole_history(blobs: Blobs) -> Blobs {
    let mut config: Map<_, _> = serde_json::from_slice(&blobs.config.text).unwrap_or_default();
    let history = config.get("history").and_then(Value::as_array).into_iter().flatten();
    if history.filter(|entry| entry["empty_layer"] != true).count() == blobs.layers.len() {
        return blobs;
    }
    config.insert("history".into(), vec![json!({"created": "1970-01-01T00:00:00Z"}); blobs.layers.len()].into());
    Blobs::new(Value::from(config).to_string().into(), blobs.layers)
}

/// Returns its ID, and the names that it has in our store.
fn take_over(
    id: &str,
    names: &[Name],
    buildah: &Buildah,
    scratch: &Scratch,
    options: &Unpacking,
) -> Result<(String, Vec<Name>)> {
    buildah.output("push", &["--quiet", id.trim_start_matches("sha256:"), "dir:built"])?;
    let (archive, root) = (Archive::Folder(scratch.path.join("built")), scratch.path.join("root"));
    let failed = |cause| crate::Error::Archive { name: "the image that buildah made".into(), cause };
    let _held = nabla_image::layers::hold()?;
    let image = archive::find(&archive).map_err(failed)?.remove(0);
    let config = archive::pack(&archive, image, &root, &mut Allowance::new(options), options).map_err(failed)?;
    Ok((format!("sha256:{}", config.id), naming::store(names, &root, config)?))
}

/// The options that buildah shares with Docker.
fn passed_on(path: &Path, options: &Dockerfile) -> Vec<OsString> {
    let lists = [
        ("build-arg", &options.arguments[..]),
        ("build-context", &options.contexts),
        ("label", &options.labels),
        ("secret", &options.secrets),
        ("add-host", &options.hosts),
        ("target", options.target.as_slice()),
        ("memory", options.memory.as_slice()),
    ];
    let valued = lists.iter().flat_map(|(flag, values)| values.iter().map(move |value| format!("--{flag}={value}")));
    let switches = [
        ("--no-cache", options.no_cache),
        // The guest then calls out through the network server, as under `run`.
        ("--network=host", options.network != Network::None),
        ("--network=none", options.network == Network::None),
        ("--runtime-flag=deny-host", options.network == Network::Default),
    ];
    let switches = switches.into_iter().filter(|(_, is_on)| *is_on).map(|(flag, _)| flag.into());
    let mut words: Vec<_> = valued.chain(switches).map(OsString::from).collect();
    // buildah would look beside the copy that it gets.
    let ignored = path.with_added_extension("dockerignore");
    words.extend(ignored.exists().then(|| ["--ignorefile".into(), ignored.into()]).into_iter().flatten());
    words
}
