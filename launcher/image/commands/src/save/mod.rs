//! `solo5-nabla save`. As Docker's, the archive is an OCI layout that also has Docker's `manifest.json`.

mod blobs;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, Write};

pub use blobs::Blobs;
use nabla_image::{Catalog, Image, Name};
use nabla_image_cli::Save;
use oci_spec::image::ANNOTATION_REF_NAME;
use serde_json::{Value, json};
use tar::EntryType;

use crate::archive::{Digest, IMAGE_NAME, writing};
use crate::{Result, output};

/// An image, with the names that it gets in the archive.
type Saved = (Blobs, BTreeSet<Name>);

pub fn save(Save { output, images }: &Save) -> Result<()> {
    let destination = output::Destination::new(output.as_deref())?;
    // A store that may not be written has nobody to remove layers either.
    let _held = nabla_image::layers::hold();
    let images = gather(images)?;
    destination.write(|file| write_archive(&images, file).map_err(|cause| destination.failed(cause)))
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

fn blob_path(digest: &Digest) -> String {
    format!("blobs/sha256/{digest}")
}

pub fn write_archive(images: &[Saved], out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 18, out);
    for folder in ["blobs/", "blobs/sha256/"] {
        writing::append(&mut out, folder, EntryType::Directory, &[])?;
    }
    let mut documents = BTreeMap::from(listings(images).map(|(name, it)| (name.to_owned(), it.to_string().into())));
    let mut written = BTreeSet::new();
    for (Blobs { layers, config, manifest }, _) in images {
        for layer in layers.iter().filter(|layer| written.insert(layer.digest.to_string())) {
            writing::plain_header(&mut out, &blob_path(&layer.digest), EntryType::Regular, layer.size)?;
            layer.write(&mut out, "wrote")?;
            out.write_all(writing::padding(layer.size))?;
        }
        documents.extend([config, manifest].map(|it| (blob_path(&it.digest), it.text.clone())));
    }
    for (path, text) in documents {
        writing::append(&mut out, &path, EntryType::Regular, &text)?;
    }
    out.write_all(&writing::END)?;
    out.flush()
}

/// The files that say which images an archive holds.
fn listings(images: &[Saved]) -> [(&'static str, Value); 3] {
    let (mut for_docker, mut for_oci) = (Vec::new(), Vec::new());
    for (blobs, names) in images {
        for_docker.push(json!({
            "Config": blob_path(&blobs.config.digest),
            "RepoTags": names.iter().map(Name::to_string).collect::<Value>(),
            "Layers": blobs.layers.iter().map(|layer| blob_path(&layer.digest)).collect::<Value>(),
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
