//! Finds the images for this machine in an archive of Docker's, an OCI layout, or a folder of skopeo's.

use std::collections::BTreeMap;
use std::io::{self, Read};

use blk_client::Shown;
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
const NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

pub struct Found {
    /// As the archive writes them.
    pub names: Vec<String>,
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
struct Descriptor {
    digest: Digest,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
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
            _ => search.choose(parse(&bytes, "manifest.json")?, 0)?.into_iter().collect(),
        };
    }
    if has_index && found.is_empty() {
        found = search.layout()?;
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
            found.extend(image.map(|image| Found { names: repo_tags.unwrap_or_default(), ..image }));
        }
        Ok(found)
    }

    /// Entries of one name, or of none, are one image for several platforms, or several images without a name.
    fn layout(&mut self) -> io::Result<Vec<Found>> {
        let index: Document = parse(&self.read("index.json")?, "index.json")?;
        let mut found: Vec<Found> = Vec::new();
        for entry in plainest_first(index.manifests) {
            let name = NAMES.iter().find_map(|key| entry.annotations.as_ref()?.get(*key)).cloned();
            if name.as_ref().is_some_and(|name| found.iter().any(|it| it.names.contains(name))) {
                continue;
            }
            let Some(mut image) = self.follow(&entry, 0)? else { continue };
            match found.iter_mut().find(|it| it.id == image.id) {
                Some(same) => same.names.extend(name),
                None => {
                    image.names.extend(name);
                    found.push(image);
                }
            }
        }
        Ok(found)
    }

    fn follow(&mut self, entry: &Descriptor, depth: usize) -> io::Result<Option<Found>> {
        if entry.platform.as_ref().is_some_and(|platform| !self.is_ours(platform)) {
            return Ok(None);
        }
        if depth > DEEPEST_INDEX {
            return Err(invalid(format!("its indexes lie more than {DEEPEST_INDEX} deep")));
        }
        let name = self.blob(&entry.digest);
        let bytes = self.read(&name)?;
        entry.digest.check(&Digest::of(&bytes))?;
        self.choose(parse(&bytes, &name)?, depth)
    }

    fn choose(&mut self, document: Document, depth: usize) -> io::Result<Option<Found>> {
        let Some(config) = document.config else {
            let mut images = plainest_first(document.manifests).into_iter().map(|entry| self.follow(&entry, depth + 1));
            return images.find_map(Result::transpose).transpose();
        };
        let layers = document.layers.into_iter().flatten().take(MOST_LAYERS + 1);
        let layers = layers.map(|it| (self.blob(&it.digest), Some(it.digest))).collect();
        self.image(&self.blob(&config.digest), Some(&config.digest), layers)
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
        Ok(Some(Found { names: Vec::new(), id, layers: layers.collect(), settings }))
    }
}

/// A variant, such as `v3`, needs more of the processor.
fn plainest_first(entries: Option<Vec<Descriptor>>) -> Vec<Descriptor> {
    let mut entries = entries.unwrap_or_default();
    entries.sort_by_key(|entry| entry.platform.as_ref().and_then(|platform| platform.variant.clone()));
    entries
}
