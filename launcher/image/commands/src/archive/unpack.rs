//! Takes an image's layers into the store, and verifies them on the way.

use std::io::{self, BufRead, BufReader};
use std::path::Path;

use nabla_image::Config;
use nabla_image_cli::Unpacking;
use sha2::{Digest as _, Sha256};

use super::Archive;
use super::compression::Compression;
use super::digest::Digest;
use super::error::{Error, Result};
use super::manifest::{Found, Layer};
use super::transfer::{Allowance, Progress, Watched};
use crate::layers::{self, LayerFile, NewLayer};

/// Writes the image's own file to `path`, in a scratch folder. The caller holds the layers.
pub fn pack(
    archive: &Archive,
    image: Found,
    path: &Path,
    allowance: &mut Allowance,
    options: &Unpacking,
) -> Result<Config> {
    let total = image.layers.iter().map(|layer| Ok(archive.open(&layer.file)?.limit())).sum::<Result<u64>>()?;
    let (mut progress, mut pages) = (Progress::new("unpacked", Some(total), options), Allowance::new(options));
    let mut take = |layer: &Layer| match LayerFile::find(&layer.unpacked) {
        Some(stored) if layer.is_omitted => Ok(stored),
        Some(stored) => read_layer(archive, layer, allowance, &mut progress, |_| Ok(())).map(|()| stored),
        None => {
            let mut new = NewLayer::beside(path)?;
            read_layer(archive, layer, allowance, &mut progress, |stream| new.fill(stream, &mut pages))?;
            new.store(&layer.unpacked)
        }
    };
    let numbered = |(layer, number)| take(layer).map_err(|cause| Error::Layer { number, cause: cause.into() });
    let stored = image.layers.iter().zip(1..).map(numbered).collect::<Result<Vec<_>>>()?;
    let config = layers::assemble(&image.configuration, &stored, path)?;
    Ok(Config { digests: image.digests.iter().map(Digest::to_string).collect(), ..config })
}

/// Hands over the layer's tar stream, and then verifies it.
fn read_layer(
    archive: &Archive,
    layer: &Layer,
    allowance: &mut Allowance,
    progress: &mut Progress,
    unpack: impl FnOnce(&mut dyn io::Read) -> Result<()>,
) -> Result<()> {
    let compression = Compression::of(BufReader::new(archive.open(&layer.file)?).fill_buf()?);
    let (mut stored, mut unpacked) = (Sha256::new(), Sha256::new());
    let is_hashed_twice = compression != Compression::None && layer.stored.is_some();
    let watch_stored = |piece: &[u8]| {
        progress.advance(piece.len());
        stored.update(if is_hashed_twice { piece } else { &[] });
        Ok(())
    };
    let mut source = BufReader::with_capacity(1 << 17, Watched(archive.open(&layer.file)?, watch_stored));
    let watch_unpacked = |piece: &[u8]| {
        unpacked.update(piece);
        allowance.spend(piece.len() as u64)
    };
    let mut stream = BufReader::with_capacity(1 << 17, Watched(compression.undo(&mut source)?, watch_unpacked));
    let outcome = unpack(&mut stream).and_then(|()| Ok(io::copy(&mut stream, &mut io::sink())?));
    drop(stream);
    // Damage shows first as bad compressed data, and the digest says it better.
    if is_hashed_twice && !matches!(outcome, Err(Error::TooLarge(_))) {
        io::copy(&mut source, &mut io::sink())?;
        layer.stored.iter().try_for_each(|digest| digest.check(&stored.clone().into()))?;
    }
    outcome?;
    let unpacked = Digest::from(unpacked);
    layer.stored.iter().filter(|_| !is_hashed_twice).chain([&layer.unpacked]).try_for_each(|it| it.check(&unpacked))
}
