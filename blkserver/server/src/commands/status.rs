//! What the server says of itself: for people, as JSON, and for Prometheus.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use blk_client::control::{self, Principal, Reply, Request, ServerStatus, VolumeStatus};
use nabla_host::text::{Shown, Size};
use serde::Serialize;

#[derive(Serialize)]
pub struct Status {
    #[serde(flatten)]
    server: ServerStatus,
    pub volumes: Vec<VolumeStatus>,
}

type Column = (&'static str, fn(&VolumeStatus) -> String);

const LISTING: &[Column] = &[
    ("VOLUME", |it| it.name.clone()),
    ("SIZE", |it| Size(it.size).to_string()),
    ("IN", |it| if it.ram { "ram" } else { "store" }.to_owned()),
    ("BPS", |it| joined((it.limits.bytes_per_second != 0).then_some(Size(it.limits.bytes_per_second)))),
    ("IOPS", |it| joined(Some(it.limits.operations_per_second).filter(|limit| *limit != 0))),
    ("WRITERS", |it| joined(it.writers.iter().map(principal))),
    ("READERS", |it| joined(it.readers.iter().map(principal))),
    ("GUESTS", |it| joined(&it.guests)),
];

const ACTIVITY: &[Column] = &[
    ("VOLUME", |it| it.name.clone()),
    ("GUESTS", |it| it.guests.len().to_string()),
    ("READS", |it| it.counts.reads.to_string()),
    ("WRITES", |it| it.counts.writes.to_string()),
    ("FLUSHES", |it| it.counts.flushes.to_string()),
    ("DISCARDS", |it| it.counts.discards.to_string()),
    ("ERRORS", |it| it.counts.errors.to_string()),
    ("READ", |it| Size(it.counts.bytes_read).to_string()),
    ("WRITTEN", |it| Size(it.counts.bytes_written).to_string()),
    ("P50", |it| latency(it.counts.latency_ns.p50)),
    ("P99", |it| latency(it.counts.latency_ns.p99)),
    ("P99.9", |it| latency(it.counts.latency_ns.p999)),
    ("RESTARTS", |it| it.counts.restarts.to_string()),
];

/// A metric's name, what it means, and its value. A name that ends in `_total` is a counter's.
type Metric = (&'static str, &'static str, fn(&VolumeStatus) -> u64);

const METRICS: &[Metric] = &[
    ("size_bytes", "The volume's size.", |it| it.size),
    ("guests", "Guests that have it attached.", |it| it.guests.len() as u64),
    ("reads_total", "Completed reads.", |it| it.counts.reads),
    ("writes_total", "Completed writes.", |it| it.counts.writes),
    ("flushes_total", "Completed flushes.", |it| it.counts.flushes),
    ("discards_total", "Completed discards.", |it| it.counts.discards),
    ("errors_total", "Requests that failed or were invalid.", |it| it.counts.errors),
    ("read_bytes_total", "Bytes read.", |it| it.counts.bytes_read),
    ("written_bytes_total", "Bytes written.", |it| it.counts.bytes_written),
    ("restarts_total", "Worker restarts while it was attached.", |it| it.counts.restarts),
];

impl Status {
    pub fn fetch(socket: &Path) -> Result<Self> {
        let connection = control::ask(socket, &Request::Status, &[])?;
        let mut volumes = Vec::new();
        loop {
            match control::reply(&connection)? {
                Reply::Volume(volume) => volumes.push(*volume),
                Reply::Status(server) => return Ok(Self { server, volumes }),
                _ => bail!("the storage server's answer is no status"),
            }
        }
    }

    pub fn listing(&self) -> String {
        self.table(LISTING)
    }

    pub fn text(&self) -> String {
        let ServerStatus { pid, worker_pid, restarts, store } = &self.server;
        let store = store.as_ref().map_or("none".to_owned(), |store| {
            let cache = if store.direct { "direct I/O" } else { "page cache" };
            let warning = if store.flush_failed { "; A FLUSH HAS FAILED" } else { "" };
            format!("{}, {} of {} free, {cache}{warning}", Shown(&store.path), Size(store.free), Size(store.size))
        });
        let (worker_pid, table) = (joined(worker_pid), self.table(ACTIVITY));
        format!("pid         {pid}\nworker_pid  {worker_pid}\nrestarts    {restarts}\nstore       {store}\n\n{table}")
    }

    pub fn prometheus(&self) -> String {
        let mut page = Page::default();
        page.single("restarts_total", "Workers that have been replaced.", self.server.restarts);
        if let Some(store) = &self.server.store {
            page.single("store_size_bytes", "The store's room for volumes.", store.size);
            page.single("store_free_bytes", "What is left of it.", store.free);
            page.single("store_flush_failed", "1 once a flush has failed.", store.flush_failed.into());
        }
        let label = |volume: &VolumeStatus| format!("volume=\"{}\"", volume.name.escape_default());
        for (name, meaning, value) in METRICS {
            page.family(&format!("volume_{name}"), meaning);
            self.volumes.iter().for_each(|it| page.sample(&format!("volume_{name}{{{}}}", label(it)), value(it)));
        }
        page.family("volume_latency_seconds", "From taking a request to answering it, since the server started.");
        for volume in &self.volumes {
            let (latency, label) = (&volume.counts.latency_ns, label(volume));
            let seconds = |nanoseconds| Duration::from_nanos(nanoseconds).as_secs_f64();
            for (quantile, value) in [("0.5", latency.p50), ("0.99", latency.p99), ("0.999", latency.p999)] {
                let value = if latency.count == 0 { f64::NAN } else { seconds(value) };
                page.sample(&format!("volume_latency_seconds{{{label},quantile=\"{quantile}\"}}"), value);
            }
            page.sample(&format!("volume_latency_seconds_sum{{{label}}}"), seconds(latency.sum));
            page.sample(&format!("volume_latency_seconds_count{{{label}}}"), latency.count);
        }
        page.0
    }

    fn table(&self, columns: &[Column]) -> String {
        let mut lines = vec![String::new(); self.volumes.len() + 1];
        for (heading, cell) in columns {
            let cells = self.volumes.iter().map(|volume| Shown(cell(volume)).to_string());
            let cells: Vec<_> = std::iter::once((*heading).to_owned()).chain(cells).collect();
            let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
            lines.iter_mut().zip(cells).for_each(|(line, cell)| *line += &format!("{cell:<width$}  "));
        }
        lines.iter().map(|line| line.trim_end().to_owned() + "\n").collect()
    }
}

/// Text in Prometheus's exposition format.
#[derive(Default)]
struct Page(String);

impl Page {
    fn family(&mut self, name: &str, meaning: &str) {
        let kind = match name.rsplit('_').next() {
            Some("total") => "counter",
            Some("seconds") => "summary",
            _ => "gauge",
        };
        self.0 += &format!("# HELP solo5_blkserver_{name} {meaning}\n# TYPE solo5_blkserver_{name} {kind}\n");
    }

    fn sample(&mut self, series: &str, value: impl std::fmt::Display) {
        self.0 += &format!("solo5_blkserver_{series} {value}\n");
    }

    fn single(&mut self, name: &str, meaning: &str, value: u64) {
        self.family(name, meaning);
        self.sample(name, value);
    }
}

pub fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

fn joined(items: impl IntoIterator<Item: ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "-".to_owned() } else { items.join(",") }
}

fn principal(principal: &Principal) -> String {
    match principal {
        Principal::User(user) => user.to_string(),
        Principal::Group(group) => format!("@{group}"),
    }
}

fn latency(nanoseconds: u64) -> String {
    joined((nanoseconds != 0).then(|| format!("{:.1?}", Duration::from_nanos(nanoseconds))))
}
