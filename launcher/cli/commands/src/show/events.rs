//! `events`.

use std::thread;
use std::time::Duration;

use clap::Args;
use nabla_host::text::Shown;
use nabla_instances::events::{Event, Reader};
use nabla_instances::time::Moment;
use serde_json::json;

use super::filter::has_label;
use super::format;
use crate::Error;
use crate::output::print;

const LOOK_EVERY: Duration = Duration::from_millis(50);
const KEYS: [&str; 5] = ["container", "event", "image", "label", "type"];

#[derive(Args)]
pub struct Events {
    /// Also those from this time on: such as 2025-01-02T13:23:37Z, or 42m for so long ago
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// End at this time
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
    /// Only those that match: container, event, image, label or type
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = filter)]
    filter: Vec<(String, String)>,
    /// A Go template, such as '{{.Action}}'; or `json`, for an object a line
    #[arg(long)]
    format: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum BadFilter {
    #[error("only containers have events")]
    Type,
    #[error("expected container, event, image, label or type, and then = and a value")]
    Key,
}

fn filter(text: &str) -> Result<(String, String), BadFilter> {
    match text.split_once('=') {
        Some(("type", kind)) if kind != "container" => Err(BadFilter::Type),
        Some((key, value)) if KEYS.contains(&key) => Ok((key.into(), value.into())),
        _ => Err(BadFilter::Key),
    }
}

fn matches(Event { action, id, attributes, .. }: &Event, key: &str, value: &str) -> bool {
    let has = |key: &str, value: &str| attributes.get(key).is_some_and(|it| it == value);
    match key {
        "container" => has("name", value) || id.starts_with(value),
        "event" => action == value || action.split(':').next() == Some(value),
        "image" => {
            attributes.get("image").is_some_and(|it| it == value || it.rsplit_once(':').is_some_and(|it| it.0 == value))
        }
        "label" => has_label(attributes, value),
        _ => true,
    }
}

impl Events {
    pub fn run(self) -> Result<u8, Error> {
        let first = self.since.unwrap_or_else(|| if self.until.is_some() { Moment::default() } else { Moment::now() });
        let (times, mut reader) = (first..=self.until.unwrap_or(Moment(u64::MAX)), Reader::open()?);
        loop {
            let is_last = Moment::now() > *times.end();
            for event in reader.take()?.iter().filter(|event| times.contains(&event.time) && self.wants(event)) {
                print(&self.line(event)?)?;
            }
            if is_last {
                return Ok(0);
            }
            thread::sleep(LOOK_EVERY);
        }
    }

    /// As in Docker, one filter of each key must match, and all those of labels.
    fn wants(&self, event: &Event) -> bool {
        self.filter.iter().all(|(key, value)| match key.as_str() {
            "label" => matches(event, key, value),
            _ => self.filter.iter().any(|(other, value)| other == key && matches(event, key, value)),
        })
    }

    fn line(&self, Event { time, action, id, attributes }: &Event) -> Result<String, Error> {
        let Some(template) = &self.format else {
            let pairs: Vec<_> = attributes.iter().map(|(key, value)| format!("{key}={value}")).collect();
            return Ok(format!("{}\n", Shown(format!("{time} container {action} {id} ({})", pairs.join(", ")))));
        };
        let row = json!({
            "Type": "container", "Action": action, "Actor": {"ID": id, "Attributes": attributes}, "scope": "local",
            "time": time.0 / 1_000_000_000, "timeNano": time.0,
        });
        format::each(template, &[row])
    }
}
