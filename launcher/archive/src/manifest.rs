//! Finds the images for this machine in an archive of Docker's, an OCI layout, or a folder of skopeo's.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};

use nabla_host::text::Shown;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::archive::Archive;
use crate::digest::Digest;
use crate::invalid;
use crate::settings::Settings;

const LONGEST_DOCUMENT: u64 = 16 << 20;
const MOST_DOCUMENTS: usize = 4096;
const MOST_LAYERS: usize = 1024;
const DEEPEST_INDEX: usize = 8;
const IMAGE_NAME: &str = "io.containerd.image.name";
const REFERENCE: &str = "org.opencontainers.image.ref.name";
/// What a descriptor may point to. The specification says to pass over any other type.
const DOCUMENT_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
const SETTINGS_TYPES: [&str; 3] = [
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
    pub settings: Settings,
    pub layers: Vec<Layer>,
}

pub struct Layer {
    pub file: String,
    /// Of the file. Docker's archives don't give it.
    pub stored: Option<Digest>,
    pub unpacked: Digest,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerEntry {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// An index or a manifest.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: Option<String>,
    /// Another platform's may be of a kind that we can't check.
    digest: String,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    fn digest(&self) -> io::Result<Digest> {
        Digest::try_from(self.digest.clone()).map_err(invalid)
    }

    fn may_be(&self, types: &[&str]) -> bool {
        self.media_type.as_deref().is_none_or(|it| it.is_empty() || types.contains(&it))
    }

    /// A reference is a tag, unless it has the marks of a whole name.
    fn name(&self) -> Option<Given> {
        let annotation = |key| self.annotations.as_ref()?.get(key).cloned();
        let reference = |text: String| if text.contains(['/', ':']) { Given::Name(text) } else { Given::Tag(text) };
        annotation(IMAGE_NAME).map(Given::Name).or_else(|| annotation(REFERENCE).map(reference))
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

struct Search<'a> {
    archive: &'a Archive,
    documents: usize,
    /// The platforms that were passed over.
    others: Vec<String>,
}

pub fn find(archive: &Archive) -> io::Result<Vec<Found>> {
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
    let others = search.others.into_iter().take(16).collect::<Vec<_>>().join(", ");
    Err(invalid(match () {
        () if !found.is_empty() => return Ok(found),
        () if !others.is_empty() => format!("it has images for {}, and none for linux/amd64", Shown(others)),
        () if has_manifest || has_index => "it holds no image".into(),
        () => "it has neither manifest.json nor index.json; give what `docker save`, `podman save` or `skopeo copy` writes, or build a plain root with `solo5-nabla build --rootfs`".into(),
    }))
}

fn json(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

fn parse<T: DeserializeOwned>(bytes: &[u8], name: &str) -> io::Result<T> {
    serde_json::from_slice(json(bytes)).map_err(|cause| {
        invalid(format!("{} can't be read: {:.200}", Shown(name), Shown(cause.to_string()).to_string()))
    })
}

impl Search<'_> {
    fn read(&mut self, name: &str) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (self.archive.open(name)?, Vec::new());
        self.documents += 1;
        if file.limit() > LONGEST_DOCUMENT || self.documents > MOST_DOCUMENTS {
            return Err(invalid(format!("it has more than {MOST_DOCUMENTS} manifests, or one longer than 16 MiB")));
        }
        file.read_to_end(&mut bytes).map(|_| bytes)
    }

    fn blob(&self, digest: &Digest) -> String {
        let bare = digest.to_string();
        if self.archive.has(&bare) { bare } else { format!("blobs/sha256/{digest}") }
    }

    fn is_ours(&mut self, Platform { os, architecture, .. }: &Platform) -> bool {
        let is_ours = matches!(&os[..], "linux" | "") && matches!(&architecture[..], "amd64" | "x86_64" | "");
        // That marks an attestation.
        if !is_ours && os != "unknown" {
            self.others.push(format!("{os:.20}/{architecture:.20}"));
        }
        is_ours
    }

    fn docker(&mut self, entries: Vec<DockerEntry>) -> io::Result<Vec<Found>> {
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
    fn layout(&mut self) -> io::Result<Vec<Found>> {
        let index: Document = parse(&self.read("index.json")?, "index.json")?;
        let (mut found, mut lacking) = (Vec::<Found>::new(), Vec::new());
        let has = |found: &[Found], name: &Option<Given>| {
            found.iter().any(|it| name.as_ref().is_none_or(|name| it.names.contains(name)))
        };
        for entry in plainest_first(index.manifests) {
            let name = entry.name();
            if name.is_some() && has(&found, &name) {
                continue;
            }
            let mut image = match self.follow(&entry, 0) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => {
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

    fn follow(&mut self, entry: &Descriptor, depth: usize) -> io::Result<Option<Found>> {
        if !entry.may_be(&DOCUMENT_TYPES) || entry.platform.as_ref().is_some_and(|platform| !self.is_ours(platform)) {
            return Ok(None);
        }
        if depth > DEEPEST_INDEX {
            return Err(invalid(format!("its indexes lie more than {DEEPEST_INDEX} deep")));
        }
        let digest = entry.digest()?;
        let name = self.blob(&digest);
        let bytes = self.read(&name)?;
        digest.check(&Digest::of(&bytes))?;
        self.choose(&bytes, &name, depth)
    }

    fn choose(&mut self, bytes: &[u8], name: &str, depth: usize) -> io::Result<Option<Found>> {
        let Document { manifests, config, layers } = parse(bytes, name)?;
        let mut image = match config {
            Some(config) if config.may_be(&SETTINGS_TYPES) => self.of_manifest(&config, layers.unwrap_or_default())?,
            Some(_) => None,
            None => self.first_of(manifests, depth + 1)?,
        };
        image.iter_mut().for_each(|image| image.digests.push(Digest::of(bytes)));
        Ok(image)
    }

    /// The first image for this machine that has all its blobs.
    fn first_of(&mut self, entries: Option<Vec<Descriptor>>, depth: usize) -> io::Result<Option<Found>> {
        let mut lack = None;
        for entry in plainest_first(entries) {
            match self.follow(&entry, depth) {
                Ok(None) => {}
                Err(cause) if cause.kind() == ErrorKind::NotFound => _ = lack.get_or_insert(cause),
                outcome => return outcome,
            }
        }
        lack.map_or(Ok(None), Err)
    }

    fn of_manifest(&mut self, config: &Descriptor, layers: Vec<Descriptor>) -> io::Result<Option<Found>> {
        let digests = layers.iter().take(MOST_LAYERS + 1).map(Descriptor::digest).collect::<io::Result<Vec<_>>>()?;
        let (files, digest) = (digests.into_iter().map(|it| (self.blob(&it), Some(it))).collect(), config.digest()?);
        let image = self.image(&self.blob(&digest), Some(&digest), files)?;
        image.iter().flat_map(|it| &it.layers).try_for_each(|layer| self.archive.open(&layer.file).map(drop))?;
        Ok(image)
    }

    fn image(
        &mut self,
        name: &str,
        digest: Option<&Digest>,
        files: Vec<(String, Option<Digest>)>,
    ) -> io::Result<Option<Found>> {
        let bytes = self.read(name)?;
        let id = Digest::of(&bytes);
        digest.map_or(Ok(()), |digest| digest.check(&id))?;
        let settings: Settings = parse(&bytes, name)?;
        // Without a root it is a signature or the like.
        let Some(root) = settings.rootfs.as_ref().filter(|_| self.is_ours(&settings.platform)) else { return Ok(None) };
        let unpacked = root.diff_ids.clone().unwrap_or_default();
        if files.len() > MOST_LAYERS {
            return Err(invalid(format!("an image has more than {MOST_LAYERS} layers")));
        }
        if files.len() != unpacked.len() {
            return Err(invalid("an image's manifest and its settings disagree on the number of layers"));
        }
        let layers = files.into_iter().zip(unpacked).map(|((file, stored), unpacked)| Layer { file, stored, unpacked });
        Ok(Some(Found { names: Vec::new(), digests: Vec::new(), id, layers: layers.collect(), settings }))
    }
}

/// A variant, such as `v3`, needs more of the processor.
fn plainest_first(entries: Option<Vec<Descriptor>>) -> Vec<Descriptor> {
    let mut entries = entries.unwrap_or_default();
    entries.sort_by_key(|entry| entry.platform.as_ref().and_then(|platform| platform.variant.clone()));
    entries
}
