//! Go templates, with Docker's functions.

use std::collections::BTreeMap;

use gotmpl::{MissingKey, Template, TemplateError, Value};
use nabla_host::text::is_hidden;
use serde_json::Value as Json;

use super::format::{escape, json};

/// Inside a template, a value's control characters stand this much higher, in a private plane, so that they can be
/// told from the template's own.
const RAISED: u32 = 0x10_0000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no field {0}")]
    NoField(String),
    #[error(transparent)]
    Template(#[from] TemplateError),
}

pub fn render(text: &str, rows: &[Json]) -> Result<String, Error> {
    let lenient = FUNCTIONS.into_iter().fold(Template::new("format"), |template, (name, function)| {
        let misused = move || TemplateError::Exec(format!("{name} can't take those arguments"));
        template.func(name, move |arguments| function(arguments).ok_or_else(misused))
    });
    let lenient = lenient.parse(text)?;
    let strict = lenient.clone().missing_key(MissingKey::Error);
    let render_row = |row| {
        let row = to_template(row);
        match strict.execute_to_string(&row) {
            // A field that is missing is an error, and a missing key of the user's is not.
            Err(TemplateError::MissingKey { key }) if key.starts_with(char::is_uppercase) => Err(Error::NoField(key)),
            Err(TemplateError::MissingKey { .. }) => Ok(lenient.execute_to_string(&row)?),
            outcome => Ok(outcome?),
        }
    };
    let text: String = rows.iter().map(render_row).collect::<Result<_, _>>()?;
    Ok(escape(&text, |it| Some(lowered(it)?.escape_default().to_string())))
}

fn raise(text: &str) -> String {
    escape(text, |it| char::from_u32(RAISED + u32::from(it)).filter(|_| is_hidden(it)).map(Into::into))
}

fn lowered(letter: char) -> Option<char> {
    char::from_u32(u32::from(letter).checked_sub(RAISED)?).filter(|it| is_hidden(*it))
}

fn to_template(value: &Json) -> Value {
    match value {
        Json::Null => Value::Nil,
        Json::Bool(it) => Value::Bool(*it),
        Json::Number(it) => Value::Int(it.as_i64().unwrap_or(i64::MAX)),
        Json::String(it) => raise(it).into(),
        Json::Array(items) => Value::List(items.iter().map(to_template).collect()),
        Json::Object(fields) => {
            fields.iter().map(|(key, value)| (raise(key), to_template(value))).collect::<BTreeMap<_, _>>().into()
        }
    }
}

fn from_template(value: &Value) -> Json {
    let lower = |text: &str| escape(text, |it| lowered(it).map(Into::into));
    match value {
        Value::Bool(it) => (*it).into(),
        Value::Int(it) => (*it).into(),
        Value::String(it) => lower(it).into(),
        Value::List(items) => items.iter().map(from_template).collect(),
        Value::Map(fields) => fields.iter().map(|(key, value)| (lower(key), from_template(value))).collect(),
        _ => Json::Null,
    }
}

/// None for arguments of the wrong number or kind.
type Function = fn(&[Value]) -> Option<Value>;

const FUNCTIONS: [(&str, Function); 9] = [
    ("index", index),
    ("json", |it| if let [value] = it { Some(json(&from_template(value), false).trim_end().into()) } else { None }),
    ("join", |it| {
        let [Value::List(items), Value::String(between)] = it else { return None };
        Some(items.iter().map(ToString::to_string).collect::<Vec<_>>().join(between).into())
    }),
    ("split", |it| {
        let [Value::String(text), Value::String(between)] = it else { return None };
        Some(Value::List(text.split(&**between).map(Into::into).collect()))
    }),
    ("lower", |it| if let [Value::String(text)] = it { Some(text.to_lowercase().into()) } else { None }),
    ("upper", |it| if let [Value::String(text)] = it { Some(text.to_uppercase().into()) } else { None }),
    ("title", |it| {
        let [Value::String(text)] = it else { return None };
        let words = text.split_inclusive(|it: char| !it.is_alphanumeric() && it != '_').map(str::chars);
        let capital =
            |mut word: std::str::Chars| word.next().into_iter().flat_map(char::to_uppercase).chain(word).collect();
        Some(words.map(capital).collect::<Vec<String>>().concat().into())
    }),
    ("truncate", |it| {
        let [Value::String(text), Value::Int(length)] = it else { return None };
        Some(text.chars().take(usize::try_from(*length).ok()?).collect::<String>().into())
    }),
    ("pad", |it| {
        let [Value::String(text), Value::Int(before), Value::Int(after)] = it else { return None };
        let spaces = |count: i64| Some(" ".repeat(u16::try_from(count).ok()?.into()));
        Some(if text.is_empty() { String::new() } else { spaces(*before)? + text + &spaces(*after)? }.into())
    }),
];

/// As in Go, a key that a map of strings lacks gives the empty string. Scripts test labels so.
fn index(arguments: &[Value]) -> Option<Value> {
    let (whole, keys) = arguments.split_first()?;
    keys.iter().try_fold(whole.clone(), |whole, key| match (whole.index(key).ok()?, &whole) {
        (Value::Nil, Value::Map(fields)) if fields.values().all(|it| it.as_str().is_some()) => Some("".into()),
        (found, _) => Some(found),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_printed_as_go_prints_them() {
        let row = serde_json::json!({"Cmd": ["sleep", "99"], "None": [], "Labels": {"b": "2", "a": "x y", "c": "3"}});
        for (template, text) in [
            ("{{.Cmd}} {{.None}} {{.Labels}}", "[sleep 99] [] map[a:x y b:2 c:3]"),
            (r#"{{printf "%v" .Cmd}} {{print .Cmd}}"#, "[sleep 99] [sleep 99]"),
            ("{{range $key, $_ := .Labels}}{{$key}}{{end}}", "abc"),
            (r#"[{{index .Labels "z"}}] {{.Labels.z}} {{index .Cmd 1}}"#, "[] <no value> 99"),
            (r#"{{split .Labels.a " "}} {{title .Labels.a}} {{upper "a"}}{{lower "B"}}"#, "[x y] X Y Ab"),
            (r#"{{pad (truncate "abc" 2) 1 2}}|{{json .Cmd}}"#, r#" ab  |["sleep","99"]"#),
        ] {
            assert_eq!(render(template, std::slice::from_ref(&row)).unwrap(), text);
        }
    }
}
