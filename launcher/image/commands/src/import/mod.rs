//! `solo5-nabla import`.

mod changes;

use std::fs::File;
use std::io::{self, IsTerminal, Seek};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::SystemTime;

pub use changes::BadChange;
use changes::Changes;
use nabla_image::Config;
use nabla_image_cli::{Import, Unpacking};
use serde_json::Map;

use crate::archive::{self, Allowance, Progress, Watched};
use crate::layers::configuration::{self, Step};
use crate::layers::{self, LayerFile, NewLayer};
use crate::{Error, Result, naming, print_line};

pub fn import(Import { changes, message, file, name, unpacking }: &Import) -> Result<()> {
    let name = name.as_deref().map(naming::new_name).transpose()?;
    let mut config = Config::default();
    change(&mut config, changes)?;
    let (source, opened) = match file.as_os_str() == "-" {
        true if io::stdin().is_terminal() => return Err(Error::NoArchive),
        true => (Path::new("the standard input"), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        false => (file.as_path(), File::open(file)),
    };
    let failed = |cause| Error::Import { name: source.into(), cause };
    let (opened, scratch) = (opened.map_err(|cause| failed(cause.into()))?, nabla_image::scratch()?);
    let (tar, root) = (archive::uncompressed(opened, &scratch, unpacking).map_err(failed)?, scratch.path.join("root"));
    let _held = nabla_image::layers::hold()?;
    let layer = store_layer(tar, &root, unpacking).map_err(failed)?;
    let step = Step {
        created: SystemTime::now(),
        created_by: "solo5-nabla import",
        author: None,
        comment: message.as_deref(),
    };
    let configuration = configuration::extend(Map::new(), &config, &layer.digest, &step);
    let config = layers::assemble(&configuration, &[layer], &root).map_err(failed)?;
    let id = config.id.clone();
    naming::store(name.as_slice(), &root, config)?;
    print_line(format_args!("sha256:{id}"))
}

/// Applies each `--change`.
pub fn change(config: &mut Config, texts: &[String]) -> Result<()> {
    let mut changes = Changes::new(config);
    let mut lines = texts.iter().flat_map(|text| changes::instructions(text));
    lines.try_for_each(|line| changes.apply(&line).map_err(|cause| Error::Change { line, cause }))
}

fn store_layer(mut tar: File, beside: &Path, options: &Unpacking) -> archive::Result<LayerFile> {
    let length = Some(tar.metadata()?.len()).filter(|length| *length != 0).ok_or(archive::Error::Empty)?;
    tar.rewind()?;
    let mut progress = Progress::new("unpacked", Some(length), options);
    let watch = |piece: &[u8]| {
        progress.advance(piece.len());
        Ok(())
    };
    NewLayer::store_stream(beside, Watched(tar, watch), &mut Allowance::new(options))
}
