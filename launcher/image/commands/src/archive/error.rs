//! What is wrong with an archive. Each message is the end of "can't load NAME: ".

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use nabla_host::text::{Shown, Size};
use nabla_pack::LONGEST_NAME;
use ruzstd::decoding::errors::FrameDecoderError;

use super::MOST_MEMBERS;
use super::digest::Digest;
use super::manifest::{DEEPEST_INDEX, MOST_DOCUMENTS, MOST_LAYERS};
use super::tar::LONGEST_PATH;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(io::Error),
    #[error("it unpacks to more than {}; if it should, raise --max-size", Size(*.0))]
    TooLarge(u64),

    #[error("it needs {program}, which can't be run: {cause}")]
    NoDecompressor { program: &'static str, cause: io::Error },
    #[error("{0} can't decompress it")]
    DecompressorFailed(&'static str),
    #[error("it is compressed with {0}, not gzip or zstd")]
    Compression(&'static str),
    #[error("its zstd data is damaged ({0})")]
    Zstd(#[from] FrameDecoderError),

    #[error("it is damaged, or is not a tar file")]
    NotTar,
    #[error("it is empty")]
    Empty,
    #[error("it is cut short; fetch or save it again")]
    CutShort,
    #[error("a file is shorter than it was said to be")]
    ShortFile,
    #[error("a file's name and attributes take more than 1 MiB")]
    LongHeaders,
    #[error("it holds more than {MOST_MEMBERS} files, so it is no archive of images")]
    TooManyMembers,
    #[error("{} {cause}", shown(path))]
    Member { path: Vec<u8>, cause: BadMember },

    #[error("its root {0}; build or load it again")]
    Erofs(#[from] libos_erofs::Error),
    #[error("a layer can't hold /{}, since such a name deletes a file there; rename it", shown(.0))]
    Whiteout(Vec<u8>),
    #[error("it has a path longer than {LONGEST_PATH} bytes, which no tool could unpack")]
    LongPath,
    #[error("its layer {0} is missing from the store, or damaged; load or pull the image again")]
    StoredLayer(String),
    #[error(transparent)]
    Store(#[from] Box<nabla_image::Error>),

    #[error("it lacks the file {}", Shown(.0))]
    Missing(String),
    #[error("{} can't be read: {:.200}", Shown(name), Shown(cause.to_string()).to_string())]
    Json { name: String, cause: serde_json::Error },
    #[error("a digest is not SHA-256")]
    DigestAlgorithm,
    #[error("sha256:{0} doesn't match its digest; fetch or save the image again")]
    DigestMismatch(Digest),
    #[error("it has more than {MOST_DOCUMENTS} manifests, or one longer than 16 MiB")]
    TooManyDocuments,
    #[error("its indexes lie more than {DEEPEST_INDEX} deep")]
    DeepIndex,
    #[error("an image has more than {MOST_LAYERS} layers")]
    TooManyLayers,
    #[error("an image's manifest and its settings disagree on the number of layers")]
    LayerCount,
    #[error("layer {number}: {cause}")]
    Layer { number: usize, cause: Box<Error> },

    #[error("it has images for {}, and none for linux/amd64", Shown(.0.join(", ")))]
    OtherPlatforms(Vec<String>),
    #[error("it holds no image")]
    NoImage,
    #[error(
        "it has neither manifest.json nor index.json; give what `docker save`, `podman save` or `skopeo copy` writes, \
         or build a plain root with `solo5-nabla build --rootfs`"
    )]
    NoManifest,
}

/// Each message is the end of a sentence that starts with the member's path.
#[derive(Debug, thiserror::Error)]
pub enum BadMember {
    #[error("has a path that holds a NUL or is longer than 4095 bytes")]
    Path,
    #[error("has a name longer than {LONGEST_NAME} bytes")]
    LongName,
    #[error("is a sparse file; make the layer without tar's --sparse")]
    Sparse,
    #[error("is of a kind that no file system has")]
    Kind,
    #[error("leads out of the image's root")]
    OutsideRoot,
    #[error("leads out of the destination")]
    OutsideDestination,
    #[error("lies behind a loop of links")]
    LinkLoop,
    #[error("is a hard link to {}, which is no file of the image", shown(.0))]
    HardLink(Vec<u8>),
    #[error("takes the image's names and attributes past 1 GiB")]
    TooManyNames,
}

pub fn shown(path: &[u8]) -> Shown<&OsStr> {
    Shown(OsStr::from_bytes(&path[..path.len().min(300)]))
}

impl From<nabla_image::Error> for Error {
    fn from(error: nabla_image::Error) -> Self {
        Self::Store(error.into())
    }
}

/// A reader can only fail with an `io::Error`, so ours travel inside one.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}
