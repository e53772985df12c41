//! The instructions of a Dockerfile that only change an image's settings.

use nabla_image::{Config, Sandbox};
use nabla_spec::Port;
use nabla_spec::instance::signal;

#[derive(Debug, thiserror::Error)]
pub enum BadChange {
    #[error("expected CMD, ENTRYPOINT, ENV, EXPOSE, LABEL, STOPSIGNAL, USER, VOLUME or WORKDIR, and then a value")]
    Instruction,
    #[error("a quote is not closed")]
    Quote,
    #[error("variables aren't expanded here; write the value out")]
    Variable,
    #[error("expected KEY=VALUE")]
    Pair,
    #[error("the label {} is solo5-nabla's own; use `build --sandbox-deny`", Sandbox::LABEL)]
    SandboxLabel,
    #[error("expected ports such as 80, 53/udp or 8000-8009")]
    Port,
    #[error("expected {}", signal::EXPECTED)]
    Signal,
}

pub fn apply(line: &str, config: &mut Config) -> Result<(), BadChange> {
    let (instruction, value) = line.trim().split_once(char::is_whitespace).ok_or(BadChange::Instruction)?;
    let value = value.trim_start();
    let list = serde_json::from_str::<Vec<String>>(value).ok();
    let in_shell = || ["/bin/sh", "-c", value].map(String::from).into();
    match instruction.to_ascii_uppercase().as_str() {
        "CMD" => config.command = list.unwrap_or_else(in_shell),
        "ENTRYPOINT" => config.entrypoint = list.unwrap_or_else(in_shell),
        "ENV" => {
            for (name, value) in pairs(value)? {
                config.environment.retain(|entry| entry.split('=').next() != Some(&name));
                config.environment.push(format!("{name}={value}"));
            }
        }
        "LABEL" => config.labels.extend(pairs(value)?),
        "EXPOSE" => words(value)?.iter().try_for_each(|word| expose(word, &mut config.exposed_ports))?,
        "VOLUME" => config.volumes.extend(list.map_or_else(|| words(value), Ok)?),
        "USER" => config.user = Some(words(value)?.join(" ")),
        "STOPSIGNAL" => config.stop_signal = Some(signal::parse(value).map(|_| value.into()).ok_or(BadChange::Signal)?),
        "WORKDIR" => {
            let from = std::path::Path::new(config.working_folder.as_deref().unwrap_or("/"));
            config.working_folder = Some(from.join(words(value)?.join(" ")).to_string_lossy().into());
        }
        _ => return Err(BadChange::Instruction),
    }
    for keys in [&mut config.exposed_ports, &mut config.volumes] {
        keys.sort();
        keys.dedup();
    }
    if config.labels.contains_key(Sandbox::LABEL) { Err(BadChange::SandboxLabel) } else { Ok(()) }
}

fn words(text: &str) -> Result<Vec<String>, BadChange> {
    if text.contains('$') {
        return Err(BadChange::Variable);
    }
    shlex::split(text).ok_or(BadChange::Quote)
}

/// `KEY=VALUE...`, or the older `KEY VALUE`.
fn pairs(text: &str) -> Result<Vec<(String, String)>, BadChange> {
    let pair = |word: &String| {
        let (key, value) = word.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or(BadChange::Pair)?;
        Ok((key.into(), value.into()))
    };
    match &words(text)?[..] {
        [key, rest @ ..] if !key.is_empty() && !key.contains('=') && !rest.is_empty() => {
            Ok(vec![(key.clone(), rest.join(" "))])
        }
        words => words.iter().map(pair).collect(),
    }
}

fn expose(word: &str, exposed: &mut Vec<String>) -> Result<(), BadChange> {
    let ports = Port::parse(word).ok().filter(|_| !word.contains(':')).ok_or(BadChange::Port)?;
    let protocol = word.split_once('/').map_or("tcp", |(_, protocol)| protocol).to_ascii_lowercase();
    exposed.extend(ports.iter().map(|port| format!("{}/{protocol}", port.guest)));
    Ok(())
}
