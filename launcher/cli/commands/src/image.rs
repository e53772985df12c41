//! Those commands of `image` that need no archives. `solo5-nabla` hands the others to `solo5-nabla-image`.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use clap::{Args, Subcommand};
use nabla_host::text::say;
use nabla_image::{Catalog, Image, layers};
use nabla_instances::store::Store;
use nabla_instances::time::Moment;
use serde_json::{Value, json};

use crate::Error;
use crate::output::{for_each, is_confirmed, print_line};
use crate::show::image_filter::{self, ImageFilter};
use crate::show::images::{Images, size};
use crate::show::inspect::Inspect;
use crate::show::stats::decimal;

pub const OTHERS: &str =
    "`image rm` is `rmi`, and build, import, load, pull, push, save and tag may follow `image` too.";

#[derive(Subcommand)]
pub enum Command {
    /// List images
    #[command(alias = "list")]
    Ls(Images),
    /// Print all about images, as JSON
    Inspect(Inspect),
    /// Remove the images that have no name, and that no instance has
    Prune(Prune),
}

#[derive(Args)]
pub struct Prune {
    /// Also those that have a name
    #[arg(short, long)]
    all: bool,
    /// Don't ask first
    #[arg(short, long)]
    force: bool,
    /// Only those that match, as for `images`
    #[arg(long, value_name = "KEY=VALUE")]
    filter: Vec<ImageFilter>,
}

impl Command {
    pub fn run(self) -> Result<u8, Error> {
        match self {
            Self::Ls(it) => it.run(),
            Self::Inspect(it) => {
                let catalog = Catalog::read()?;
                it.print(|word| describe(word, &catalog))
            }
            Self::Prune(it) => it.run(&Store::new()?),
        }
    }
}

/// Each name's image, opened when its turn comes. One that is damaged is reported and passed over.
pub fn stored() -> Result<impl Iterator<Item = Image>, Error> {
    Ok(nabla_image::names()?.into_iter().filter_map(|name| Image::open_stored(name).map_err(say).ok()))
}

/// The IDs of the images that instances have, whether or not they run.
pub fn in_use(store: &Store) -> Result<HashSet<String>, Error> {
    Ok(store.all()?.filter_map(|(instance, _)| Some(instance.image().ok()??.config.id)).collect())
}

pub fn describe(word: &str, catalog: &Catalog) -> Result<Value, Error> {
    let image = Image::open_stored(catalog.find(word.as_ref())?.remove(0))?;
    let config = &image.config;
    let mut names = catalog.with_id(config.id.as_ref())?;
    names.retain(|name| !name.is_id());
    let mut repositories: Vec<_> = names.iter().map(|name| &name.repository).collect();
    repositories.dedup();
    let pinned = |repository| config.digests.iter().map(move |digest| format!("{repository}@sha256:{digest}"));
    let digest = |layer: &layers::Layer| format!("sha256:{:.64}", layer.name);
    let whole = image.configuration().map_err(nabla_home::cannot("read", word))?;
    let whole: Value = whole.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
    Ok(json!({
        "Id": format!("sha256:{}", config.id),
        "RepoTags": names.iter().map(ToString::to_string).collect::<Value>(),
        "RepoDigests": repositories.into_iter().flat_map(pinned).collect::<Value>(),
        "Created": Moment(config.created.saturating_mul(1_000_000_000)).to_string(),
        "Author": whole["author"].as_str().unwrap_or_default(),
        "Comment": whole["comment"].as_str().unwrap_or_default(),
        "Architecture": "amd64",
        "Os": "linux",
        "Size": size(&image),
        "Config": config.for_docker(),
        "RootFS": {"Type": "layers", "Layers": image.layers().iter().map(digest).collect::<Value>()},
    }))
}

impl Prune {
    fn run(self, store: &Store) -> Result<u8, Error> {
        let which = if self.all { "all images" } else { "the images without a name" };
        if !self.force && !is_confirmed(&format!("This will remove {which} that no instance has."))? {
            return Ok(0);
        }
        let (used, mut catalog) = (in_use(store)?, Catalog::read()?);
        let unused = stored()?.filter(|it| (self.all || it.name.is_id()) && !used.contains(&it.config.id));
        let unused = unused.filter(|image| image_filter::pass(&self.filter, image));
        let (mut is_first, mut reclaimed) = (true, 0);
        let status = for_each(unused, |image| {
            nabla_image::remove(&image.name)?;
            catalog.forget(&image);
            reclaimed += image.file.metadata().ok().filter(|it| it.nlink() == 0).map_or(0, |it| layers::room(&it));
            if std::mem::take(&mut is_first) {
                print_line("Deleted Images:")?;
            }
            if !image.name.is_id() {
                print_line(format_args!("untagged: {}", image.name))?;
            }
            if catalog.with_id(image.config.id.as_ref())?.is_empty() {
                print_line(format_args!("deleted: sha256:{}", image.config.id))?;
            }
            Ok(())
        });
        reclaimed += store.remove_unused_layers();
        let gap = if is_first { "" } else { "\n" };
        print_line(format_args!("{gap}Total reclaimed space: {}", decimal(reclaimed))).map(|()| status)
    }
}
