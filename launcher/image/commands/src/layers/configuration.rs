//! Writes the OCI configuration of an image that is made here.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nabla_image::Config;
use serde_json::{Map, Value, json};

use crate::archive::Digest;

/// The end of the year 9999, after which RFC 3339 has no dates.
const LATEST: u64 = 253_402_300_799;

/// What the history says of a layer.
pub struct Step<'a> {
    pub created: SystemTime,
    pub created_by: &'a str,
    pub author: Option<&'a str>,
    pub comment: Option<&'a str>,
}

/// The same image always gives the same bytes.
pub fn of_flat_image(config: &Config, layer: &Digest) -> Vec<u8> {
    let created = UNIX_EPOCH + Duration::from_secs(config.created.min(LATEST));
    extend(Map::new(), config, layer, &Step { created, created_by: "solo5-nabla", author: None, comment: None })
}

/// `base`, with these settings and one more layer. It keeps the settings that we have no use for.
pub fn extend(mut base: Map<String, Value>, config: &Config, layer: &Digest, step: &Step) -> Vec<u8> {
    let list = |value: Option<&Value>| value.and_then(Value::as_array).cloned().unwrap_or_default();
    let (mut layers, mut history) =
        (list(base.get("rootfs").and_then(|it| it.get("diff_ids"))), list(base.get("history")));
    let told = history.iter().filter(|entry| entry["empty_layer"] != true).count();
    history.extend((told..layers.len()).map(|_| json!({})));
    layers.push(format!("sha256:{layer}").into());

    let mut entry =
        json!({"created": humantime::format_rfc3339(step.created).to_string(), "created_by": step.created_by});
    for (key, text) in [("author", step.author), ("comment", step.comment)] {
        base.remove(key);
        if let Some(text) = text {
            entry[key] = text.into();
            base.insert(key.into(), text.into());
        }
    }
    let object = |value: Option<Value>| if let Some(Value::Object(fields)) = value { fields } else { Map::new() };
    let mut settings = object(base.remove("config"));
    settings.remove("Healthcheck");
    settings.extend(object(Some(config.for_docker())));
    base.insert("created".into(), entry["created"].clone());
    history.push(entry);
    base.extend(object(Some(json!({
        "architecture": "amd64",
        "os": "linux",
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": layers},
        "history": history,
    }))));
    Value::from(base).to_string().into()
}
