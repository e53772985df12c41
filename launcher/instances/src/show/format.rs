//! Tables, JSON and Go templates. No control character of a value gets through any of them.

use std::fmt::Write;

use clap::Args;
use gtmpl::{Context, FuncError, Template};
use launcher::Error;
use serde_json::Value;
use tender_loader::Shown;

/// Inside a template, a value's control characters stand this much higher, in a private plane, so that they can be
/// told from the template's own.
const HIDDEN: u32 = 0x10_ff00;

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

/// JSON leaves DEL and the C1 controls as they are, and terminals obey them.
pub fn json(value: &Value, pretty: bool) -> String {
    let text = if pretty { format!("{value:#}\n") } else { format!("{value}\n") };
    escape(&text, |it| (it.is_control() && it != '\n').then(|| format!("\\u{:04x}", u32::from(it))))
}

fn escape(text: &str, escaped: impl Fn(char) -> Option<String>) -> String {
    text.chars().map(|it| escaped(it).unwrap_or_else(|| it.into())).collect()
}

fn hide(text: &str) -> String {
    escape(text, |it| char::from_u32(HIDDEN + u32::from(it)).filter(|_| it.is_control()).map(Into::into))
}

fn hidden(letter: char) -> Option<char> {
    char::from_u32(u32::from(letter).checked_sub(HIDDEN)?).filter(|it| it.is_control())
}

/// A line for each row.
pub fn each(format: &str, rows: &[Value]) -> Result<String, Error> {
    if format == "json" {
        return Ok(rows.iter().map(|row| json(row, false)).collect());
    }
    let bad = |problem: String| {
        // The library goes on to print the whole row.
        let problem = problem.split(" for {").next().unwrap_or_default();
        format!("--format '{}': {}", Shown(format), Shown(problem))
    };
    let mut template = Template::default();
    template.add_funcs(&[("json", json_function as gtmpl::Func), ("join", join_function)]);
    template.parse(format.replace("\\t", "\t").replace("\\n", "\n") + "\n").map_err(|it| bad(it.to_string()))?;
    let mut text = String::new();
    for row in rows {
        text += &template.render(&Context::from(to_template(row))).map_err(|it| bad(it.to_string()))?;
    }
    Ok(escape(&text, |it| Some(hidden(it)?.escape_default().to_string())))
}

fn to_template(value: &Value) -> gtmpl::Value {
    match value {
        Value::Null => gtmpl::Value::Nil,
        Value::Bool(it) => (*it).into(),
        Value::Number(it) => it.as_i64().unwrap_or(i64::MAX).into(),
        Value::String(it) => hide(it).into(),
        Value::Array(items) => gtmpl::Value::Array(items.iter().map(to_template).collect()),
        Value::Object(fields) => {
            // A field that is missing is an error, and a missing key of the user's is not.
            let is_record = !fields.is_empty() && fields.keys().all(|key| key.starts_with(char::is_uppercase));
            let fields = fields.iter().map(|(key, value)| (hide(key), to_template(value))).collect();
            if is_record { gtmpl::Value::Object(fields) } else { gtmpl::Value::Map(fields) }
        }
    }
}

fn from_template(value: &gtmpl::Value) -> Value {
    let reveal = |text: &str| escape(text, |it| hidden(it).map(Into::into));
    match value {
        gtmpl::Value::Bool(it) => (*it).into(),
        gtmpl::Value::Number(it) => it.as_i64().into(),
        gtmpl::Value::String(it) => reveal(it).into(),
        gtmpl::Value::Array(items) => items.iter().map(from_template).collect(),
        gtmpl::Value::Object(fields) | gtmpl::Value::Map(fields) => {
            fields.iter().map(|(key, value)| (reveal(key), from_template(value))).collect()
        }
        _ => Value::Null,
    }
}

fn json_function(arguments: &[gtmpl::Value]) -> Result<gtmpl::Value, FuncError> {
    let [value] = arguments else { return Err(FuncError::ExactlyXArgs("json".into(), 1)) };
    Ok(json(&from_template(value), false).trim_end().into())
}

fn join_function(arguments: &[gtmpl::Value]) -> Result<gtmpl::Value, FuncError> {
    let [gtmpl::Value::Array(items), gtmpl::Value::String(between)] = arguments else {
        return Err(FuncError::Generic("join takes a list and a string".into()));
    };
    Ok(items.iter().map(ToString::to_string).collect::<Vec<_>>().join(between).into())
}

/// Turns tabs into columns, each at least 10 wide and 3 apart.
fn align(text: &str) -> String {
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
