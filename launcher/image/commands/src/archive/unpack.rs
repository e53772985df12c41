//! Turns an image's layers into one root, and verifies them on the way.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::path::Path;

use nabla_image::{Config, Unikernel};
use nabla_image_cli::Unpacking;
use nabla_pack::{Extent, Tree, Writer};
use nabla_spec::environment::DEFAULT_PATH;
use sha2::{Digest as _, Sha256};

use super::Archive;
use super::compression::Compression;
use super::digest::Digest;
use super::error::{Error, Result};
use super::layer::Root;
use super::manifest::{Found, Layer};
use super::transfer::{Allowance, Progress, Watched};
use crate::accounts;

/// Writes the image's root to `path`.
pub fn pack(
    archive: &Archive,
    image: Found,
    path: &Path,
    allowance: &mut Allowance,
    options: &Unpacking,
) -> Result<Config> {
    let file = File::options().read(true).write(true).create_new(true).open(path)?;
    let (mut writer, mut root) = (Writer::new(&file)?, Root::default());
    let total = image.layers.iter().map(|layer| Ok(archive.open(&layer.file)?.limit())).sum::<Result<u64>>()?;
    let mut progress = Progress::new("unpacked", Some(total), options);
    for (layer, number) in image.layers.iter().zip(1..) {
        // Each file takes whole pages, so the image can be larger than its layers.
        let check_length = |length| Allowance::new(options).check(length);
        let unpack = |mut stream: &mut dyn io::Read| root.add_layer(&mut stream, &mut writer, check_length);
        read_layer(archive, layer, allowance, &mut progress, unpack)
            .map_err(|cause| Error::Layer { number, cause: cause.into() })?;
    }

    let mut config = image.config.for_store(&image.id)?;
    config.digests = image.digests.iter().map(Digest::to_string).collect();
    finish(&root, writer, &file, config)
}

/// The same for a plain tar file of a root, which has no digest to verify.
pub fn pack_root(mut tar: File, config: Config, path: &Path, options: &Unpacking) -> Result<Config> {
    let length = tar.metadata()?.len();
    if length == 0 {
        return Err(Error::Empty);
    }
    tar.rewind()?;
    let file = File::options().read(true).write(true).create_new(true).open(path)?;
    let (mut writer, mut root) = (Writer::new(&file)?, Root::default());
    let mut progress = Progress::new("unpacked", Some(length), options);
    let watch = |piece: &[u8]| {
        progress.advance(piece.len());
        Ok(())
    };
    let mut stream = BufReader::with_capacity(1 << 17, Watched(tar, watch));
    root.add_layer(&mut stream, &mut writer, |length| Allowance::new(options).check(length))?;
    finish(&root, writer, &file, config)
}

/// Writes the tree, and adds to the settings what depends on it.
fn finish(root: &Root, mut writer: Writer, file: &File, mut config: Config) -> Result<Config> {
    accounts::record(&mut config, &root.tree, &mut writer)?;
    writer.finish(&root.tree)?;
    config.unikernel = find_unikernel(&root.tree, &config, file);
    Ok(config)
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

fn find_unikernel(tree: &Tree, config: &Config, image: &File) -> Option<Unikernel> {
    let program = config.entrypoint.iter().chain(&config.command).next()?;
    let path = config.variable("PATH").unwrap_or(DEFAULT_PATH);
    let here = if program.starts_with('/') { "" } else { config.working_folder.as_deref().unwrap_or_default() };
    let mut folders = path.split(':').filter(|_| !program.contains('/')).chain([here]);
    let Extent { offset, size } = folders.find_map(|folder| tree.file(format!("{folder}/{program}")))?;
    let unikernel = Unikernel { program: program.clone(), offset, size };
    let has_notes = solo5_image::Notes::read(&unikernel.within(image)).is_ok();
    has_notes.then_some(unikernel)
}
