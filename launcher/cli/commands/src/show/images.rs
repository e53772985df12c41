//! `images`.

use std::cmp::Reverse;
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use clap::Args;
use nabla_host::text::say;
use nabla_image::{Catalog, Image, Name, Pinned, layers};
use nabla_instances::instance::Instance;
use serde_json::{Value, json};

use super::format::{Format, Headings};
use super::image_filter::{self, ImageFilter};
use super::stats::decimal;
use nabla_instances::time::Moment;

use crate::Error;
use crate::output::print;

const TABLE: &str = "table {{.Repository}}\t{{.Tag}}\t{{.ID}}\t{{.CreatedSince}}\t{{.Size}}";
const HEADINGS: &Headings =
    &[("Repository", "REPOSITORY"), ("Tag", "TAG"), ("ID", "IMAGE ID"), ("CreatedSince", "CREATED"), ("Size", "SIZE")];

#[derive(Args)]
pub struct Images {
    /// Changes nothing, since no image is hidden
    #[arg(short, long)]
    all: bool,
    /// Only their ids
    #[arg(short, long)]
    quiet: bool,
    /// Only those that match: dangling, label, label!, reference or until
    #[arg(short, long, value_name = "KEY=VALUE")]
    filter: Vec<ImageFilter>,
    /// Whole ids
    #[arg(long)]
    no_trunc: bool,
    #[command(flatten)]
    format: Format,
    /// Only those of this name
    #[arg(value_name = "NAME[:TAG]")]
    name: Option<OsString>,
}

impl Images {
    pub fn run(self) -> Result<u8, Error> {
        let mut names = nabla_image::names()?;
        self.name.as_deref().map(|word| keep_named(&mut names, word)).transpose()?;
        let mut found: Vec<_> = names.into_iter().filter_map(|name| Image::open(name).map_err(say).ok()?).collect();
        found.retain(|image| image_filter::pass(&self.filter, image));
        let rows: Vec<_> = if self.format.json {
            found.iter().map(settings).collect()
        } else {
            found.sort_by_key(|image| Reverse(image.config.created));
            found.iter().map(|image| self.row(image)).collect()
        };
        print(&self.format.render(&rows, if self.quiet { "{{.ID}}" } else { TABLE }, HEADINGS)?)
    }

    fn row(&self, image @ Image { name, config, .. }: &Image) -> Value {
        let [repository, tag] = shown(name);
        json!({
            "Repository": repository,
            "Tag": tag,
            "ID": if self.no_trunc { format!("sha256:{}", config.id) } else { format!("{:.12}", config.id) },
            "CreatedSince": format!("{} ago", Moment(config.created.saturating_mul(1_000_000_000)).age()),
            "Size": decimal(size(image)),
        })
    }
}

fn keep_named(names: &mut Vec<Name>, word: &OsStr) -> Result<(), Error> {
    if let Some(pinned) = Pinned::parse(word) {
        *names = pinned.find(&Catalog::read()?).unwrap_or_default();
        return Ok(());
    }
    let wanted = Name::require(word).map_err(nabla_image::Error::from)?;
    let has_tag = wanted.has_tag_in(word);
    let forms = wanted.forms();
    names.retain(|it| forms.iter().any(|form| form.repository == it.repository && (!has_tag || form.tag == it.tag)));
    Ok(())
}

fn shown(name: &Name) -> [&str; 2] {
    if name.is_id() { ["<none>"; 2] } else { [&name.repository, &name.tag] }
}

/// The image's own, and its layers', each once.
pub fn files(image: &Image) -> Vec<Metadata> {
    let layers = image.layers().iter().filter_map(|layer| layers::path(&layer.name).ok()?.metadata().ok());
    let mut files: Vec<_> = image.file.metadata().into_iter().chain(layers).collect();
    files.sort_by_key(Metadata::ino);
    files.dedup_by_key(|file| file.ino());
    files
}

/// With the layers that it shares, as in Docker.
pub fn size(image: &Image) -> u64 {
    files(image).iter().map(layers::room).sum()
}

/// An instance's writable layer and its image together.
pub fn size_of_root(instance: &Instance) -> u64 {
    instance.layer_bytes() + instance.image().ok().flatten().as_ref().map_or(0, size)
}

fn settings(image @ Image { name, config, .. }: &Image) -> Value {
    let [repository, tag] = shown(name);
    json!({
        "repository": repository, "tag": tag, "id": format!("sha256:{}", config.id), "created": config.created,
        "digests": config.digests.iter().map(|digest| format!("sha256:{digest}")).collect::<Vec<_>>(),
        "size": size(image), "entrypoint": config.entrypoint, "command": config.command,
        "environment": config.environment, "working_folder": config.working_folder, "user": config.user,
        "labels": config.labels, "stop_signal": config.stop_signal, "exposed_ports": config.exposed_ports,
    })
}
