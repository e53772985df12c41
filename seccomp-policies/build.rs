//! Turns each `NAME.toml` of this folder into the static `NAME`, so that no process parses a policy as it starts.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Policy {
    description: String,
    /// Another policy, all of whose rules this one has too.
    extends: Option<String>,
    rule: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    #[serde(rename = "for")]
    subject: Option<String>,
    call: String,
    #[serde(default)]
    args: Vec<Argument>,
    why: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Argument {
    index: u32,
    eq: Option<Value>,
    ge: Option<Value>,
    le: Option<Value>,
    below: Option<Value>,
    mask: Option<u64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Value {
    Number(u64),
    Named(String),
}

fn condition(argument: &Argument) -> Result<String, String> {
    let (test, value) = match (&argument.eq, &argument.ge, &argument.le, &argument.below, argument.mask) {
        (Some(value), None, None, None, None) => ("Equal".to_owned(), value),
        (Some(value), None, None, None, Some(mask)) => (format!("MaskedEqual({mask})"), value),
        (None, Some(value), None, None, None) => ("AtLeast".to_owned(), value),
        (None, None, Some(value), None, None) => ("AtMost".to_owned(), value),
        (None, None, None, Some(value), None) => ("Below".to_owned(), value),
        _ => return Err(format!("argument {} needs one of: eq, ge, le, below, mask with eq", argument.index)),
    };
    let value = match value {
        Value::Number(number) => format!("Number({number})"),
        Value::Named(name) => format!("Named({name:?})"),
    };
    Ok(format!("Condition {{ index: {}, test: Test::{test}, value: Value::{value} }}", argument.index))
}

fn read(name: &str) -> Result<Policy, Box<dyn Error>> {
    let text = fs::read_to_string(format!("{name}.toml"))?;
    let mut policy: Policy = toml::from_str(&text).map_err(|error| format!("{name}.toml: {error}"))?;
    if let Some(base) = &policy.extends {
        policy.rule.splice(..0, read(base)?.rule);
    }
    Ok(policy)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=.");
    let mut code = String::new();
    let mut paths = fs::read_dir(".")?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, std::io::Error>>()?;
    paths.sort();
    for path in paths {
        let file = path.file_name().and_then(|name| name.to_str());
        let Some(name) = file.and_then(|name| name.strip_suffix(".toml")).filter(|name| *name != "Cargo") else {
            continue;
        };
        let policy = read(name)?;
        let (constant, description) = (name.to_uppercase().replace('-', "_"), policy.description);
        writeln!(code, "#[doc = {description:?}]")?;
        writeln!(code, "pub static {constant}: Policy = Policy {{ name: {name:?}, rules: &[")?;
        for Rule { subject, call, args, why } in policy.rule {
            let is_exact = |argument: &&Argument| argument.eq.is_some();
            if args.iter().filter(is_exact).any(|it| args.iter().filter(|other| other.index == it.index).count() > 1) {
                return Err(
                    format!("{name}.toml: in a rule for {call}, an argument with `eq` has a second test").into()
                );
            }
            let conditions = args.iter().map(condition).collect::<Result<Vec<_>, _>>()?.join(", ");
            writeln!(
                code,
                "Template {{ subject: {subject:?}, call: {call:?}, number: libc::SYS_{call}, conditions: &[{conditions}], why: {why:?} }},"
            )?;
        }
        writeln!(code, "] }};")?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("policies.rs"), code)?)
}
