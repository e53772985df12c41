//! `system df`: what images, instances and volumes take of the disk.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

use clap::Subcommand;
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
        let rows = [("Images", of_images(store)?), ("Containers", instances), ("Local Volumes", volumes)];
        print(&format.render(&rows.map(|(kind, all)| row(kind, &all)), TABLE, HEADINGS)?)
    }
}

/// Names that share a file count once.
fn of_images(store: &Store) -> Result<Vec<Usage>, Error> {
    let (used, mut files, mut by_id) = (image::in_use(store)?, HashSet::new(), HashMap::<String, u64>::new());
    for image in image::stored()?.filter(|it| it.file.metadata().is_ok_and(|file| files.insert(file.ino()))) {
        *by_id.entry(image.config.id.clone()).or_default() += images::size(&image);
    }
    Ok(by_id.into_iter().map(|(id, bytes)| Usage { bytes, is_active: used.contains(&id) }).collect())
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
