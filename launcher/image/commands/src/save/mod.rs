//! `solo5-nabla save`. As Docker's, the archive is an OCI layout that also has Docker's `manifest.json`.

mod blobs;
mod layer;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;

pub use blobs::Blobs;
pub use layer::BadRoot;
use nabla_home::cannot;
use nabla_host::descriptors;
use nabla_image::{Catalog, Image, Name};
use nabla_image_cli::Save;
use oci_spec::image::ANNOTATION_REF_NAME;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::archive::{Digest, IMAGE_NAME};
use crate::{Error, Result};

/// An image, with the names that it gets in the archive.
type Saved = (Blobs, BTreeSet<Name>);

pub fn save(Save { output, images }: &Save) -> Result<()> {
    let output = output.as_deref().filter(|path| path.as_os_str() != "-");
    if output.is_none() && io::stdout().is_terminal() {
        return Err(Error::ArchiveToTerminal);
    }
    let images = gather(images)?;
    match output {
        Some(path) => Ok(write_file(&images, path).map_err(cannot("write", path))?),
        None => write_archive(&images, io::stdout().lock()).map_err(Error::Output),
    }
}

fn gather(words: &[OsString]) -> Result<Vec<Saved>> {
    let (catalog, stored) = (Catalog::read()?, nabla_image::names()?);
    let (mut saved, mut places) = (Vec::<Saved>::new(), BTreeMap::new());
    for word in words {
        let tagged = with_tags(word, &stored);
        // As in Docker, an image that is given by its ID or its digest is saved without a name.
        let is_named = !tagged.is_empty();
        for name in if is_named { tagged } else { catalog.find(word)? } {
            let image = Image::open_stored(name)?;
            let place = *places.entry(image.config.id.clone()).or_insert(saved.len());
            if place == saved.len() {
                saved.push((Blobs::of(&image)?, BTreeSet::new()));
            }
            saved[place].1.extend(is_named.then_some(image.name));
        }
    }
    Ok(saved)
}

/// The stored name that `word` gives, or all of its repository if it has no tag.
fn with_tags(word: &OsStr, stored: &[Name]) -> Vec<Name> {
    let Some(name) = Name::parse(word).filter(|it| !it.is_id()) else {
        return Vec::new();
    };
    if name.has_tag_in(word) {
        return nabla_image::stored_name(&name).into_iter().collect();
    }
    let of = |form: Name| stored.iter().filter(|it| it.repository == form.repository).cloned().collect::<Vec<_>>();
    name.forms().into_iter().map(of).find(|names| !names.is_empty()).unwrap_or_default()
}

/// The file has no name until it is whole, so a failure or a kill leaves an old one as it was. Only its owner may read
/// it, as with Docker's, since an image can hold secrets.
fn write_file(images: &[Saved], path: &Path) -> io::Result<()> {
    if path.metadata().is_ok_and(|it| !it.is_file()) {
        return write_archive(images, File::create(path)?);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let (folder, mode) = (path.with_file_name("."), Mode::RUSR | Mode::WUSR);
    let partial = folder.join(format!(".solo5-nabla-{:.12}", nabla_image::new_id()?));
    let write = |file: &File| write_archive(images, file).and_then(|()| file.sync_all());
    let written = match rustix::fs::open(&folder, OFlags::TMPFILE | OFlags::WRONLY, mode).map(File::from) {
        Ok(file) => write(&file).and_then(|()| {
            Ok(rustix::fs::linkat(CWD, descriptors::path(&file), CWD, &partial, AtFlags::SYMLINK_FOLLOW)?)
        }),
        // NFS and FAT have no files without a name.
        Err(_) => write(&rustix::fs::open(&partial, OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY, mode)?.into()),
    };
    written.and_then(|()| fs::rename(&partial, &path)).inspect_err(|_| _ = fs::remove_file(&partial))
}

fn blob_path(digest: &Digest) -> String {
    format!("blobs/sha256/{digest}")
}

fn header(path: &str, kind: EntryType, size: u64) -> io::Result<Header> {
    let mut header = Header::new_ustar();
    header.set_path(path)?;
    header.set_entry_type(kind);
    header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_cksum();
    Ok(header)
}

fn write_archive(images: &[Saved], out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 18, out);
    for folder in ["blobs/", "blobs/sha256/"] {
        layer::append(&mut out, &header(folder, EntryType::Directory, 0)?, &[])?;
    }
    let mut documents = BTreeMap::from(listings(images).map(|(name, value)| (name.to_owned(), value.to_string())));
    let mut layers = BTreeSet::new();
    for (Blobs { layer, config, manifest }, _) in images {
        if layers.insert(layer.digest.to_string()) {
            out.write_all(header(&blob_path(&layer.digest), EntryType::Regular, layer.size)?.as_bytes())?;
            layer.write(&mut out)?;
        }
        documents.extend([config, manifest].map(|it| (blob_path(&it.digest), it.text.clone())));
    }
    for (path, text) in documents {
        layer::append(&mut out, &header(&path, EntryType::Regular, text.len() as u64)?, &[text.as_bytes()])?;
    }
    out.write_all(&layer::END)?;
    out.flush()
}

/// The files that say which images an archive holds.
fn listings(images: &[Saved]) -> [(&'static str, Value); 3] {
    let (mut for_docker, mut for_oci) = (Vec::new(), Vec::new());
    for (blobs, names) in images {
        for_docker.push(json!({
            "Config": blob_path(&blobs.config.digest),
            "RepoTags": names.iter().map(Name::to_string).collect::<Value>(),
            "Layers": [blob_path(&blobs.layer.digest)],
        }));
        for_oci.extend(names.is_empty().then(|| blobs.manifest.descriptor()));
        for name in names {
            let mut entry = blobs.manifest.descriptor();
            entry["annotations"] = json!({IMAGE_NAME: name.qualified().to_string(), ANNOTATION_REF_NAME: name.tag});
            for_oci.push(entry);
        }
    }
    let index_type = "application/vnd.oci.image.index.v1+json";
    [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "mediaType": index_type, "manifests": for_oci})),
        ("manifest.json", for_docker.into()),
    ]
}
