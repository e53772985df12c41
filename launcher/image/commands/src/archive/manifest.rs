//! Finds the images for this machine in an archive of Docker's, an OCI layout, or a folder of skopeo's.

use std::io::Read;

use oci_spec::image::{ANNOTATION_REF_NAME, Arch, Descriptor, Os};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Archive;
use super::config::ImageConfig;
use super::digest::Digest;
use super::error::{Error, Result};

const LONGEST_DOCUMENT: u64 = 16 << 20;
pub const MOST_DOCUMENTS: usize = 4096;
pub const MOST_LAYERS: usize = 1024;
pub const DEEPEST_INDEX: usize = 8;
pub const IMAGE_NAME: &str = "io.containerd.image.name";
/// What a descriptor may point to. The specification says to pass over any other type.
const DOCUMENT_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
const CONFIG_TYPES: [&str; 3] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    // Some early releases of Docker pushed this.
    "application/octet-stream",
];

/// What an archive calls an image.
#[derive(Clone, PartialEq, Eq)]
pub enum Given {
    Name(String),
    Tag(String),
}

pub struct Found {
    pub names: Vec<Given>,
    /// Of the manifest, and of the indexes that lead to it.
    pub digests: Vec<Digest>,
    pub id: Digest,
    /// The bytes of which `id` is the digest.
    pub configuration: Vec<u8>,
    pub layers: Vec<Layer>,
}

pub struct Layer {
    pub file: String,
    /// Of the file. Docker's archives don't give it.
    pub stored: Option<Digest>,
    pub unpacked: Digest,
    /// The store has it, and so the file is only a placeholder.
    pub is_omitted: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerEntry {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// An index or a manifest. Go writes an empty list as `null`, which oci-spec's types for those would refuse.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

fn has_type(entry: &Descriptor, types: &[&str]) -> bool {
    let media_type: &str = entry.media_type().as_ref();
    media_type.is_empty() || types.contains(&media_type)
}

/// A reference is a tag, unless it has the marks of a whole name.
fn name_of(entry: &Descriptor) -> Option<Given> {
    let annotation = |key| entry.annotations().as_ref()?.get(key).cloned();
    let reference = |text: String| if text.contains(['/', ':']) { Given::Name(text) } else { Given::Tag(text) };
    annotation(IMAGE_NAME).map(Given::Name).or_else(|| annotation(ANNOTATION_REF_NAME).map(reference))
}

struct Search<'a> {
    archive: &'a Archive,
    documents: usize,
    /// The platforms that were passed over.
    others: Vec<String>,
}

pub fn find(archive: &Archive) -> Result<Vec<Found>> {
    let mut search = Search { archive, documents: 0, others: Vec::new() };
    let mut found = Vec::new();
    let (has_manifest, has_index) = (archive.has("manifest.json"), archive.has("index.json"));
    if has_manifest {
        let bytes = search.read("manifest.json")?;
        found = match json(&bytes).trim_ascii_start() {
            [b'[', ..] => search.docker(parse(&bytes, "manifest.json")?)?,
            _ => search.choose(&bytes, "manifest.json", 0)?.into_iter().collect(),
        };
    }
    if has_index && found.is_empty() {
        found = search.layout()?;
    } else if has_index {
        // Docker writes both, and only the index has digests.
        for indexed in search.layout().unwrap_or_default() {
            found.iter_mut().filter(|it| it.id == indexed.id).for_each(|it| it.digests.clone_from(&indexed.digests));
        }
    }
    search.others.sort();
    search.others.dedup();
    search.others.truncate(16);
    match () {
        () if !found.is_empty() => Ok(found),
        () if !search.others.is_empty() => Err(Error::OtherPlatforms(search.others)),
        () if has_manifest || has_index => Err(Error::NoImage),
        () => Err(Error::NoManifest),
    }
}

fn json(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], name: &str) -> Result<T> {
    serde_json::from_slice(json(bytes)).map_err(|cause| Error::Json { name: name.into(), cause })
}

impl Search<'_> {
    fn read(&mut self, name: &str) -> Result<Vec<u8>> {
        let (mut file, mut bytes) = (self.archive.open(name)?, Vec::new());
        self.documents += 1;
        if file.limit() > LONGEST_DOCUMENT || self.documents > MOST_DOCUMENTS {
            return Err(Error::TooManyDocuments);
        }
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn blob(&self, digest: &Digest) -> String {
        let bare = digest.to_string();
        if self.archive.has(&bare) { bare } else { format!("blobs/sha256/{digest}") }
    }

    fn is_ours(&mut self, os: Option<&Os>, architecture: Option<&Arch>) -> bool {
        let (os, architecture) =
            (os.map(Os::to_string).unwrap_or_default(), architecture.map(Arch::to_string).unwrap_or_default());
        let is_ours = matches!(&os[..], "linux" | "") && matches!(&architecture[..], "amd64" | "x86_64" | "");
        // That marks an attestation.
        if !is_ours && os != "unknown" {
            self.others.push(format!("{os:.20}/{architecture:.20}"));
        }
        is_ours
    }

    fn docker(&mut self, entries: Vec<DockerEntry>) -> Result<Vec<Found>> {
        let mut found = Vec::new();
        for DockerEntry { config, repo_tags, layers } in entries {
            let digits = config.trim_end_matches(".json").rsplit(['/', ':']).next().and_then(Digest::of_digits);
            let layers = layers.into_iter().flatten().map(|file| (file, None)).collect();
            let image = self.image(&config, digits.as_ref(), layers)?;
            let names = repo_tags.into_iter().flatten().map(Given::Name).collect();
            found.extend(image.map(|image| Found { names, ..image }));
        }
        Ok(found)
    }

    /// Entries of one name, or of none, are one image for several platforms, or several images without a name.
    fn layout(&mut self) -> Result<Vec<Found>> {
        let index: Document = parse(&self.read("index.json")?, "index.json")?;
        let (mut found, mut lacking) = (Vec::<Found>::new(), Vec::new());
        let has = |found: &[Found], name: &Option<Given>| {
            found.iter().any(|it| name.as_ref().is_none_or(|name| it.names.contains(name)))
        };
        for entry in plainest_first(index.manifests) {
            let name = name_of(&entry);
            if name.is_some() && has(&found, &name) {
                continue;
            }
            let mut image = match self.follow(&entry, 0) {
                Err(cause @ Error::Missing(_)) => {
                    lacking.push((name, cause));
                    continue;
                }
                Ok(None) => continue,
                Ok(Some(image)) => image,
                Err(cause) => return Err(cause),
            };
            image.names.extend(name);
            match found.iter_mut().find(|it| it.id == image.id) {
                Some(same) => {
                    same.names.extend(image.names);
                    same.digests.extend(image.digests);
                }
                None => found.push(image),
            }
        }
        // A layout may leave out blobs. That matters only where it leaves a name without an image.
        lacking.into_iter().find(|(name, _)| !has(&found, name)).map_or(Ok(found), |(_, cause)| Err(cause))
    }

    fn follow(&mut self, entry: &Descriptor, depth: usize) -> Result<Option<Found>> {
        let platform = entry.platform().as_ref();
        if !has_type(entry, &DOCUMENT_TYPES)
            || platform.is_some_and(|it| !self.is_ours(Some(it.os()), Some(it.architecture())))
        {
            return Ok(None);
        }
        if depth > DEEPEST_INDEX {
            return Err(Error::DeepIndex);
        }
        let digest = Digest::try_from(entry.digest())?;
        let name = self.blob(&digest);
        let bytes = self.read(&name)?;
        digest.check(&Digest::of(&bytes))?;
        self.choose(&bytes, &name, depth)
    }

    fn choose(&mut self, bytes: &[u8], name: &str, depth: usize) -> Result<Option<Found>> {
        let Document { manifests, config, layers } = parse(bytes, name)?;
        let mut image = match config {
            Some(config) if has_type(&config, &CONFIG_TYPES) => {
                self.of_manifest(&config, layers.unwrap_or_default())?
            }
            Some(_) => None,
            None => self.first_of(manifests, depth + 1)?,
        };
        image.iter_mut().for_each(|image| image.digests.push(Digest::of(bytes)));
        Ok(image)
    }

    /// The first image for this machine that has all its blobs.
    fn first_of(&mut self, entries: Option<Vec<Descriptor>>, depth: usize) -> Result<Option<Found>> {
        let mut lack = None;
        for entry in plainest_first(entries) {
            match self.follow(&entry, depth) {
                Ok(None) => {}
                Err(cause @ Error::Missing(_)) => _ = lack.get_or_insert(cause),
                outcome => return outcome,
            }
        }
        lack.map_or(Ok(None), Err)
    }

    fn of_manifest(&mut self, config: &Descriptor, layers: Vec<Descriptor>) -> Result<Option<Found>> {
        let digests =
            layers.iter().take(MOST_LAYERS + 1).map(|it| Digest::try_from(it.digest())).collect::<Result<Vec<_>>>()?;
        let (files, digest) =
            (digests.into_iter().map(|it| (self.blob(&it), Some(it))).collect(), Digest::try_from(config.digest())?);
        let image = self.image(&self.blob(&digest), Some(&digest), files)?;
        image.iter().flat_map(|it| &it.layers).try_for_each(|layer| self.archive.open(&layer.file).map(drop))?;
        Ok(image)
    }

    fn image(
        &mut self,
        name: &str,
        digest: Option<&Digest>,
        files: Vec<(String, Option<Digest>)>,
    ) -> Result<Option<Found>> {
        let bytes = self.read(name)?;
        let id = Digest::of(&bytes);
        digest.map_or(Ok(()), |digest| digest.check(&id))?;
        let config: ImageConfig = parse(&bytes, name)?;
        // Without a root it is a signature or the like.
        let root = config.rootfs.as_ref().filter(|_| self.is_ours(config.os.as_ref(), config.architecture.as_ref()));
        let Some(root) = root else { return Ok(None) };
        let unpacked = root.diff_ids.iter().flatten().map(Digest::try_from).collect::<Result<Vec<_>>>()?;
        if files.len() > MOST_LAYERS {
            return Err(Error::TooManyLayers);
        }
        if files.len() != unpacked.len() {
            return Err(Error::LayerCount);
        }
        let layers = files.into_iter().zip(unpacked).map(|((file, stored), unpacked)| Layer {
            file,
            stored,
            unpacked,
            is_omitted: false,
        });
        Ok(Some(Found { names: Vec::new(), digests: Vec::new(), id, layers: layers.collect(), configuration: bytes }))
    }
}

/// A variant, such as `v3`, needs more of the processor.
fn plainest_first(entries: Option<Vec<Descriptor>>) -> Vec<Descriptor> {
    let mut entries = entries.unwrap_or_default();
    entries.sort_by_key(|entry| entry.platform().as_ref().and_then(|platform| platform.variant().clone()));
    entries
}
