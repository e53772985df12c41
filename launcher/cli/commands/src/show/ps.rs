//! `ps`.

use std::cmp::Reverse;

use clap::Args;
use serde_json::{Value, json};

use super::filter::{self, Filter};
use super::format::{Format, Headings};
use super::stats::decimal;
use super::{images, mounts};
use nabla_instances::health;
use nabla_instances::instance::Instance;
use nabla_instances::state::{Phase, State};
use nabla_instances::store::Store;

use crate::Error;
use crate::output::print;

const TABLE: &str = "table {{.ID}}\t{{.Image}}\t{{.Command}}\t{{.RunningFor}}\t{{.Status}}\t{{.Ports}}\t{{.Names}}";
const HEADINGS: &Headings = &[
    ("ID", "CONTAINER ID"),
    ("Image", "IMAGE"),
    ("Command", "COMMAND"),
    ("CreatedAt", "CREATED AT"),
    ("RunningFor", "CREATED"),
    ("State", "STATE"),
    ("Status", "STATUS"),
    ("Ports", "PORTS"),
    ("Names", "NAMES"),
    ("Labels", "LABELS"),
    ("Mounts", "MOUNTS"),
    ("Size", "SIZE"),
];
const COMMAND_WIDTH: usize = 20;

#[derive(Args)]
pub struct Ps {
    /// Also those that are not running
    #[arg(short, long)]
    all: bool,
    /// Only their ids
    #[arg(short, long)]
    quiet: bool,
    /// Only those that match: id, name, label, status, health, exited, ancestor or volume
    #[arg(short, long, value_name = "KEY=VALUE")]
    filter: Vec<Filter>,
    /// The N that were made last, running or not
    #[arg(short = 'n', long, value_name = "N")]
    last: Option<usize>,
    /// The one that was made last
    #[arg(short, long)]
    latest: bool,
    /// Add what each writable layer takes of the disk
    #[arg(short, long)]
    size: bool,
    /// Whole ids and commands
    #[arg(long)]
    no_trunc: bool,
    #[command(flatten)]
    format: Format,
}

impl Ps {
    pub fn run(self, store: &Store) -> Result<u8, Error> {
        let last = if self.latest { Some(1) } else { self.last };
        let all = self.all || last.is_some() || self.filter.iter().any(|it| matches!(it, Filter::Status(_)));
        let listed = store
            .all()?
            .filter(|(it, state)| (all || state.phase.is_active()) && filter::pass(&self.filter, it, state));
        let mut rows: Vec<_> = listed.map(|(it, state)| (Reverse(it.record.created), self.row(&it, &state))).collect();
        rows.sort_by_key(|(created, _)| *created);
        let rows: Vec<_> = rows.into_iter().map(|(_, row)| row).take(last.unwrap_or(usize::MAX)).collect();
        let table = [TABLE, if self.size { "\t{{.Size}}" } else { "" }].concat();
        print(&self.format.render(&rows, if self.quiet { "{{.ID}}" } else { &table }, HEADINGS)?)
    }

    /// As in Docker, the image is opened only on request.
    fn size_of(&self, instance: &Instance) -> String {
        let whole = self.size.then(|| format!(" (virtual {})", decimal(images::size_of_root(instance))));
        decimal(instance.layer_bytes()) + &whole.unwrap_or_default()
    }

    fn row(&self, instance: &Instance, state: &State) -> Value {
        let record = &instance.record;
        let mut command = record.command().join(" ");
        if !self.no_trunc && command.chars().count() > COMMAND_WIDTH {
            command = command.chars().take(COMMAND_WIDTH - 1).chain(['…']).collect();
        }
        let ports = state.network.ports.iter().map(|port| format!("{}->{}", port.host, port.guest));
        let labels = record.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let created = record.created.to_string();
        json!({
            "ID": instance.shown_id(self.no_trunc),
            "Image": record.image,
            "Command": format!("\"{}\"", command.replace('"', "\\\"")),
            "CreatedAt": format!("{} {} +0000 UTC", &created[..10], &created[11..19]),
            "RunningFor": if instance.damage.is_some() { String::new() } else { format!("{} ago", record.created.age()) },
            "State": state.name(),
            "Status": status(instance, state),
            "Ports": ports.collect::<Vec<_>>().join(", "),
            "Names": instance.name,
            "Size": self.size_of(instance),
            "Labels": labels.collect::<Vec<_>>().join(","),
            "Mounts": mounts::listed(record).map(|(source, _)| source).collect::<Vec<_>>().join(","),
        })
    }
}

fn status(instance: &Instance, state: &State) -> String {
    match state.phase {
        Phase::Created => "Created".into(),
        Phase::Running if state.is_paused() => format!("Up {} (Paused)", state.started.age()),
        Phase::Running => match health::of(instance, state).map(|it| it.status) {
            None => format!("Up {}", state.started.age()),
            Some(health::Status::Starting) => format!("Up {} (health: starting)", state.started.age()),
            Some(health) => format!("Up {} ({})", state.started.age(), health.name()),
        },
        Phase::Restarting => format!("Restarting ({}) {} ago", state.status, state.finished.age()),
        Phase::Exited => format!("Exited ({}) {} ago", state.status, state.finished.age()),
        Phase::Dead => "Dead".into(),
    }
}
