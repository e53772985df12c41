//! The instructions of a Dockerfile that only change an image's settings.

use nabla_image::{Config, Sandbox};
use nabla_spec::Port;
use nabla_spec::environment::DEFAULT_PATH;
use nabla_spec::instance::signal;

use crate::words::{BadWords, split};

#[derive(Debug, thiserror::Error)]
pub enum BadChange {
    #[error("expected CMD, ENTRYPOINT, ENV, EXPOSE, LABEL, STOPSIGNAL, USER, VOLUME or WORKDIR, and then a value")]
    Instruction,
    #[error(transparent)]
    Words(#[from] BadWords),
    #[error("expected KEY=VALUE")]
    Pair,
    #[error("the label {} is solo5-nabla's own; use `build --sandbox-deny`", Sandbox::LABEL)]
    SandboxLabel,
    #[error("expected ports such as 80, 53/udp or 8000-8009")]
    Port,
    #[error("expected {}", signal::EXPECTED)]
    Signal,
}

/// Those of a text that may have several lines, with comments, and with `\` to continue one.
pub fn instructions(text: &str) -> Vec<String> {
    let (mut all, mut next) = (Vec::new(), String::new());
    for line in text.lines().map(str::trim_end).filter(|it| !it.is_empty() && !it.trim_start().starts_with('#')) {
        match line.strip_suffix('\\') {
            Some(start) => next += start,
            None => all.push(std::mem::take(&mut next) + line),
        }
    }
    all.extend(Some(next).filter(|it| !it.is_empty()));
    all
}

pub struct Changes<'a> {
    config: &'a mut Config,
    has_command: bool,
}

impl<'a> Changes<'a> {
    pub fn new(config: &'a mut Config) -> Self {
        Self { config, has_command: false }
    }

    pub fn apply(&mut self, line: &str) -> Result<(), BadChange> {
        let (instruction, value) = line.trim().split_once(char::is_whitespace).ok_or(BadChange::Instruction)?;
        let (value, config) = (value.trim_start(), &mut *self.config);
        let list = serde_json::from_str::<Vec<String>>(value).ok();
        let in_shell = || ["/bin/sh", "-c", value].map(String::from).into();
        let words =
            |text: &str| split(text, &|name| config.variable(name).or((name == "PATH").then_some(DEFAULT_PATH)));
        match instruction.to_ascii_uppercase().as_str() {
            "CMD" => (config.command, self.has_command) = (list.unwrap_or_else(in_shell), true),
            "ENTRYPOINT" => {
                config.entrypoint = list.unwrap_or_else(in_shell);
                // The old command was not meant as its arguments.
                if !self.has_command && config.entrypoint.iter().any(|word| !word.is_empty()) {
                    config.command.clear();
                }
            }
            "ENV" => {
                for (name, value) in pairs(&words(value)?)? {
                    config.environment.retain(|entry| entry.split('=').next() != Some(&name));
                    config.environment.push(format!("{name}={value}"));
                }
            }
            "LABEL" => {
                let labels = pairs(&words(value)?)?;
                config.labels.extend(labels);
            }
            "EXPOSE" => {
                let ports = words(value)?.join(" ");
                ports.split_whitespace().try_for_each(|word| expose(word, &mut config.exposed_ports))?;
            }
            "VOLUME" => {
                let each = |list: Vec<String>| list.iter().map(|it| Ok(words(it)?.join(" "))).collect();
                let folders: Vec<_> = list.map_or_else(|| words(value), each)?;
                config.volumes.extend(folders);
            }
            "USER" => config.user = Some(words(value)?.join(" ")),
            "STOPSIGNAL" => {
                let name = Some(words(value)?.join(" ")).filter(|name| signal::parse(name).is_some());
                config.stop_signal = Some(name.ok_or(BadChange::Signal)?);
            }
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
}

/// `KEY=VALUE...`, or the older `KEY VALUE`.
fn pairs(words: &[String]) -> Result<Vec<(String, String)>, BadChange> {
    let pair = |word: &String| {
        let (key, value) = word.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or(BadChange::Pair)?;
        Ok((key.into(), value.into()))
    };
    match words {
        [key, rest @ ..] if !key.is_empty() && !key.contains('=') && !rest.is_empty() => {
            Ok(vec![(key.clone(), rest.join(" "))])
        }
        words => words.iter().map(pair).collect(),
    }
}

fn expose(word: &str, exposed: &mut Vec<String>) -> Result<(), BadChange> {
    let ports = Port::parse(word).ok().filter(|_| !word.contains(':')).ok_or(BadChange::Port)?;
    exposed.extend(ports.iter().map(Port::in_guest));
    Ok(())
}
