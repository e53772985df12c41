//! `--filter KEY=VALUE`.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::str::FromStr;

use nabla_image::Name;

use nabla_instances::health;
use nabla_instances::instance::Instance;
use nabla_instances::state::{PAUSED, Phase, State};

use super::mounts;

#[derive(Clone)]
pub enum Filter {
    Id(String),
    Name(String),
    Label(String),
    Status(String),
    Health(Option<health::Status>),
    Exited(i32),
    Ancestor(String),
    Volume(String),
}

#[derive(Debug, thiserror::Error)]
pub enum BadFilter {
    #[error("expected KEY=VALUE")]
    Form,
    #[error("expected created, running, paused, restarting, exited or dead")]
    Status,
    #[error("expected starting, healthy, unhealthy or none")]
    Health,
    #[error("expected an exit status")]
    Exited,
    #[error("expected id, name, label, status, health, exited, ancestor or volume")]
    Key,
}

impl FromStr for Filter {
    type Err = BadFilter;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text.split_once('=').ok_or(BadFilter::Form)?;
        Ok(match key {
            "id" => Self::Id(value.into()),
            "name" => Self::Name(value.into()),
            "label" => Self::Label(value.into()),
            "status" if value == PAUSED || Phase::ALL.map(Phase::name).contains(&value) => Self::Status(value.into()),
            "status" => return Err(BadFilter::Status),
            "health" if value == "none" => Self::Health(None),
            "health" => Self::Health(Some(
                (health::Status::ALL.into_iter().find(|status| status.name() == value)).ok_or(BadFilter::Health)?,
            )),
            "exited" => Self::Exited(value.parse().map_err(|_| BadFilter::Exited)?),
            "ancestor" => Self::Ancestor(value.into()),
            "volume" => Self::Volume(value.into()),
            _ => return Err(BadFilter::Key),
        })
    }
}

/// A part of the name, which `^` and `$` tie to its ends.
pub fn name_matches(pattern: &str, name: &str) -> bool {
    let (from_start, pattern) = pattern.strip_prefix('^').map_or((false, pattern), |rest| (true, rest));
    let pattern = pattern.trim_start_matches(['/', '?']);
    match (from_start, pattern.strip_suffix('$')) {
        (true, Some(whole)) => name == whole,
        (true, None) => name.starts_with(pattern),
        (false, Some(end)) => name.ends_with(end),
        (false, None) => name.contains(pattern),
    }
}

/// `wanted` is `KEY` or `KEY=VALUE`.
pub fn has_label(labels: &BTreeMap<String, String>, wanted: &str) -> bool {
    match wanted.split_once('=') {
        Some((key, value)) => labels.get(key).is_some_and(|it| it == value),
        None => labels.contains_key(wanted),
    }
}

impl Filter {
    fn matches(&self, instance @ Instance { name, record, .. }: &Instance, state: &State) -> bool {
        match self {
            Self::Id(start) => record.id.starts_with(start),
            Self::Name(pattern) => name_matches(pattern, name),
            Self::Label(label) => has_label(&record.labels, label),
            Self::Status(word) => state.name() == word,
            Self::Health(status) => health::of(instance, state).map(|it| it.status) == *status,
            Self::Exited(status) => state.phase == Phase::Exited && state.status == *status,
            Self::Ancestor(image) => {
                let whole = Name::parse(image.as_ref()).map(|name| name.to_string());
                record.image == *image || (whole.is_some() && record.image_name() == whole.as_deref())
            }
            Self::Volume(it) => {
                mounts::listed(record).any(|(source, mount)| source == *it || mount.target.0 == it.as_bytes())
            }
        }
    }
}

/// As in Docker, one filter of each key must match, and all those of labels.
pub fn pass(filters: &[Filter], instance: &Instance, state: &State) -> bool {
    filters.iter().all(|filter| match filter {
        Filter::Label(_) => filter.matches(instance, state),
        _ => filters.iter().any(|other| discriminant(other) == discriminant(filter) && other.matches(instance, state)),
    })
}
