//! Makes images out of the store's layers, which hold their files' data.
//!
//! An image's own file has only names and attributes, and points into its layers as into EROFS's further devices.

pub mod configuration;
mod file;
mod flat;

use std::cmp::Reverse;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

pub use file::{LayerFile, NewLayer};
use nabla_image::layers::{Layer, Layered};
use nabla_image::{Config, Image, Unikernel};
use nabla_pack::{Content, Device, Extent, Tree, Writer};
use nabla_spec::environment::DEFAULT_PATH;
use tender_loader::MOST_LAYERS;

use crate::accounts;
use crate::archive::{self, Allowance, Digest, Error, ImageConfig, Result, Root};

/// An image's OCI configuration and its layers. One that was built here has none, and gives its root as one.
pub fn of_image(image: &Image) -> Result<(Vec<u8>, Vec<LayerFile>)> {
    let Some(configuration) = image.configuration()? else {
        let layer = LayerFile::of_flat_image(&image.file)?;
        return Ok((configuration::of_flat_image(&image.config, &layer.digest), vec![layer]));
    };
    Ok((configuration, image.layers().iter().map(|layer| LayerFile::open(&layer.name)).collect::<Result<_>>()?))
}

/// The same, for another image to have: all of the layers are in the store. `beside` is in a scratch folder.
pub fn for_sharing(image: &Image, beside: &Path) -> Result<(Vec<u8>, Vec<LayerFile>)> {
    let (configuration, layers) = of_image(image)?;
    let stored = |layer: LayerFile| {
        if let Some(found) = LayerFile::find(&layer.digest) {
            return Ok(found);
        }
        let mut tar = File::options().read(true).write(true).create_new(true).open(beside.with_file_name("base"))?;
        layer.write(&mut tar, "read")?;
        tar.rewind()?;
        NewLayer::store_stream(beside, tar, &mut Allowance::unlimited())
    };
    Ok((configuration, layers.into_iter().map(stored).collect::<Result<_>>()?))
}

/// Writes to `path` the file of the image that has this OCI configuration, all but the settings that it returns.
pub fn assemble(configuration: &[u8], layers: &[LayerFile], path: &Path) -> Result<Config> {
    let settings: ImageConfig = archive::parse(configuration, "its configuration")?;
    let (mut config, mut tree) = (settings.for_store(&Digest::of(configuration))?, merge(layers)?);
    config.unikernel = find_unikernel(&tree, &config, layers);

    let file = File::options().read(true).write(true).create_new(true).open(path)?;
    let mapped = choose_mapped(&tree, layers.len());
    let device = |&index: &usize| {
        let LayerFile { digest, file, data_size, .. } = &layers[index];
        Device { tag: digest.to_string(), file, size: *data_size }
    };
    let mut writer = Writer::with_devices(&file, mapped.iter().map(device).collect())?;
    for (id, extent) in tree.extents().collect::<Vec<_>>() {
        let Some(index) = extent.device else { continue };
        tree[id].content = Content::File(match mapped.binary_search(&index) {
            Ok(device) => Extent { device: Some(device), ..extent },
            Err(_) => writer.add(layers[index].data(extent)?, extent.size)?,
        });
    }
    accounts::record(&mut config, &tree, &mut writer)?;
    let places = writer.finish(&tree)?;

    let start = (&file).seek(SeekFrom::End(0))?;
    (&file).write_all(configuration)?;
    let place = |index| mapped.binary_search(&index).ok().map(|device| places[device].clone());
    let layers = layers.iter().enumerate().map(|(index, it)| Layer { name: it.name(), place: place(index) }).collect();
    config.layered = Some(Layered { configuration: start..start + configuration.len() as u64, layers });
    Ok(config)
}

/// Each file's device is the index of its layer.
fn merge(layers: &[LayerFile]) -> Result<Tree> {
    let mut root = Root::default();
    for (index, layer) in layers.iter().enumerate() {
        root.start_layer();
        let added = layer.members(|member, offset| {
            let (path, size) = (member.path.clone(), member.size);
            let extent = if size == 0 { Extent::default() } else { Extent { device: Some(index), offset, size } };
            root.add(member, extent).map_err(|cause| Error::Member { path, cause })
        });
        added.map_err(|cause| Error::Layer { number: index + 1, cause: cause.into() })?;
    }
    Ok(root.tree)
}

/// The indices of the layers that a guest gets, in order. Of too many, those that give the least are copied instead.
fn choose_mapped(tree: &Tree, count: usize) -> Vec<usize> {
    let mut used = vec![0; count];
    tree.extents().for_each(|(_, extent)| extent.device.into_iter().for_each(|index| used[index] += extent.size));
    let mut mapped: Vec<_> = (0..count).filter(|index| used[*index] != 0).collect();
    mapped.sort_by_key(|index| Reverse(used[*index]));
    mapped.truncate(MOST_LAYERS);
    mapped.sort_unstable();
    mapped
}

fn find_unikernel(tree: &Tree, config: &Config, layers: &[LayerFile]) -> Option<Unikernel> {
    let program = config.entrypoint.iter().chain(&config.command).next()?;
    let path = config.variable("PATH").unwrap_or(DEFAULT_PATH);
    let here = if program.starts_with('/') { "" } else { config.working_folder.as_deref().unwrap_or_default() };
    let mut folders = path.split(':').filter(|_| !program.contains('/')).chain([here]);
    let Extent { device, offset, size } = folders.find_map(|folder| tree.file(format!("{folder}/{program}")))?;
    let layer = &layers[device?];
    let unikernel = Unikernel { program: program.clone(), layer: Some(layer.name()), offset, size };
    let has_notes = solo5_image::Notes::read(&unikernel.within(&layer.file)).is_ok();
    has_notes.then_some(unikernel)
}
