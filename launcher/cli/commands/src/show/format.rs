//! Tables, JSON and Go templates. No control character of a value gets through any of them.

use std::fmt::Write;

use clap::Args;
use nabla_host::text::is_hidden;
use serde_json::Value;

use super::template;
use crate::Error;

#[derive(Args)]
pub struct Format {
    /// A Go template for each row, such as '{{.ID}}'; `table TEMPLATE` to align them; or `json`, for an object a line
    #[arg(long)]
    format: Option<String>,
    /// Print one JSON array
    #[arg(long, conflicts_with = "format")]
    pub json: bool,
}

/// Each field of a row that has a heading, with that heading.
pub type Headings = [(&'static str, &'static str)];

impl Format {
    pub fn is_table(&self) -> bool {
        !self.json && self.format.as_ref().is_none_or(|format| format.starts_with("table"))
    }

    /// `default` is the format when none is given; after `table`, it also gives the columns for a bare `table`.
    pub fn render(&self, rows: &[Value], default: &str, headings: &Headings) -> Result<String, Error> {
        if self.json {
            return Ok(json(&rows.into(), true));
        }
        let format = self.format.as_deref().filter(|format| *format != "table").unwrap_or(default);
        let Some(columns) = format.strip_prefix("table") else { return each(format, rows) };
        let head = headings.iter().map(|(field, heading)| (*field, *heading)).collect();
        Ok(align(&each(columns.trim_start_matches(' '), &[&[head], rows].concat())?))
    }
}

/// JSON leaves DEL, the C1 controls and those that turn text around as they are, and terminals obey them.
pub fn json(value: &Value, pretty: bool) -> String {
    let text = if pretty { format!("{value:#}\n") } else { format!("{value}\n") };
    escape(&text, |it| (is_hidden(it) && it != '\n').then(|| format!("\\u{:04x}", u32::from(it))))
}

/// A line for each row.
pub fn each(format: &str, rows: &[Value]) -> Result<String, Error> {
    if format == "json" {
        return Ok(rows.iter().map(|row| json(row, false)).collect());
    }
    let text = template::render(&(format.replace("\\t", "\t").replace("\\n", "\n") + "\n"), rows);
    text.map_err(|cause| Error::Format { format: format.into(), cause })
}

pub fn escape(text: &str, escaped: impl Fn(char) -> Option<String>) -> String {
    text.chars().map(|it| escaped(it).unwrap_or_else(|| it.into())).collect()
}

/// Turns tabs into columns, each at least 10 wide and 3 apart.
pub fn align(text: &str) -> String {
    let rows: Vec<Vec<&str>> = text.lines().map(|line| line.split('\t').collect()).collect();
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count() + 3).fold(10, usize::max)
    };
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let mut table = String::new();
    for row in &rows {
        for (cell, width) in row.iter().zip(&widths) {
            _ = write!(table, "{cell}{}", " ".repeat(width - cell.chars().count()));
        }
        table.truncate(table.trim_end_matches(' ').len());
        table.push('\n');
    }
    table
}
