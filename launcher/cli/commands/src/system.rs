//! `system df`: what images, instances and volumes take of the disk.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

use clap::Subcommand;
use nabla_image::layers;
use nabla_instances::store::Store;
use nabla_volume::files::{self, Use};
use serde_json::{Value, json};

use crate::output::print;
use crate::show::format::{Format, Headings};
use crate::show::images;
use crate::show::stats::decimal;
use crate::{Error, image};

const TABLE: &str = "table {{.Type}}\t{{.TotalCount}}\t{{.Active}}\t{{.Size}}\t{{.Reclaimable}}";
const HEADINGS: &Headings = &[
    ("Type", "TYPE"),
    ("TotalCount", "TOTAL"),
    ("Active", "ACTIVE"),
    ("Size", "SIZE"),
    ("Reclaimable", "RECLAIMABLE"),
];

#[derive(Subcommand)]
pub enum Command {
    /// Show what images, instances and volumes take of the disk
    Df(Format),
}

struct Usage {
    bytes: u64,
    is_active: bool,
}

impl Command {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        let Self::Df(format) = self;
        let (mut instances, mut attached) = (Vec::new(), HashSet::new());
        for (instance, state) in store.all()? {
            attached.extend(instance.record.volume_files().cloned());
            instances.push(Usage { bytes: instance.own_bytes(), is_active: state.phase.is_active() });
        }
        let mut volumes = Vec::new();
        for name in files::names()? {
            let Ok(file) = fs::metadata(files::path(&name)?) else { continue };
            let is_active = attached.contains(&name) || !matches!(files::current_use(&name), Ok(Use::Free));
            volumes.push(Usage { bytes: file.blocks() * 512, is_active });
        }
        let rows = [of_images(store)?, row("Containers", &instances), row("Local Volumes", &volumes)];
        print(&format.render(&rows, TABLE, HEADINGS)?)
    }
}

/// A file counts once, however many names and images have it. It can be reclaimed unless an instance needs it.
fn of_images(store: &Store) -> Result<Value, Error> {
    let (mut used, mut needed) = (HashSet::new(), HashSet::new());
    for image in store.all()?.filter_map(|(instance, _)| instance.image().ok()?) {
        needed.extend(images::files(&image).iter().map(MetadataExt::ino));
        used.insert(image.config.id);
    }
    let (mut ids, mut files) = (HashSet::new(), HashMap::new());
    let own = image::stored()?.filter_map(|image| {
        ids.insert(image.config.id);
        image.file.metadata().ok()
    });
    for file in own.chain(layers::all()?.into_iter().map(|(_, file)| file)) {
        files.insert(file.ino(), Usage { bytes: layers::room(&file), is_active: needed.contains(&file.ino()) });
    }
    let mut row = row("Images", &files.into_values().collect::<Vec<_>>());
    row["TotalCount"] = ids.len().to_string().into();
    row["Active"] = ids.intersection(&used).count().to_string().into();
    Ok(row)
}

fn row(kind: &str, all: &[Usage]) -> Value {
    let size: u64 = all.iter().map(|it| it.bytes).sum();
    let idle: u64 = all.iter().filter(|it| !it.is_active).map(|it| it.bytes).sum();
    let share = (idle * 100).checked_div(size).map(|percent| format!(" ({percent}%)"));
    json!({
        "Type": kind,
        "TotalCount": all.len().to_string(),
        "Active": all.iter().filter(|it| it.is_active).count().to_string(),
        "Size": decimal(size),
        "Reclaimable": decimal(idle) + &share.unwrap_or_default(),
    })
}
