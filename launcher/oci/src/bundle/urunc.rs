//! Images that were made for urunc, which describe their unikernel in annotations or in `/urunc.json`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nabla_home::cannot;
use solo5_image::Notes;

use super::error::{Error, Result};
use super::program::UnikernelFile;
use super::view::View;
use crate::config::{self, Annotations, Config};

pub const PREFIX: &str = "com.urunc.unikernel.";
const FILE: &str = "/urunc.json";

struct Description {
    all: Annotations,
    is_encoded: bool,
}

fn decode(text: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(text.trim()).ok()?).ok()
}

impl Description {
    /// All of the values are in base64 or none is, and no hypervisor's name is the code of another word.
    fn new(all: Annotations) -> Option<Self> {
        let hypervisor = all.get(&format!("{PREFIX}hypervisor"))?;
        let is_encoded = decode(hypervisor).is_some_and(|word| word.trim().bytes().all(|byte| byte.is_ascii_graphic()));
        Some(Self { all, is_encoded })
    }

    /// Empty if it is absent.
    fn get(&self, name: &'static str) -> Result<String> {
        let value = self.all.get(&format!("{PREFIX}{name}")).map_or("", String::as_str);
        let value = if self.is_encoded { decode(value) } else { Some(value.into()) };
        Ok(value.ok_or(Error::NotBase64(name))?.trim().into())
    }
}

/// None if the container doesn't describe one.
pub fn unikernel(config: &Config, view: &View) -> Result<Option<UnikernelFile>> {
    let description = match Description::new(config.annotations.clone()) {
        // A pod's annotations reach its sandbox too.
        _ if config.is_sandbox() => None,
        None => view
            .open(FILE)
            .ok()
            .map(|file| config::parse_json(file, FILE.as_ref()))
            .transpose()?
            .and_then(Description::new),
        annotated => annotated,
    };
    let Some(description) = description else { return Ok(None) };
    let (name, hypervisor) = (description.get("binary")?, description.get("hypervisor")?);
    if description.get("unikernelType")? == "rumprun" {
        return Err(Error::Rumprun(name));
    }
    if !["spt", "hvt"].contains(&hypervisor.as_str()) {
        return Err(Error::Hypervisor(hypervisor));
    }
    if name.is_empty() {
        return Err(Error::NoBinary);
    }
    let from_root = |path: &str| format!("/{}", path.trim_start_matches('/'));
    let file = view.open(from_root(&name)).map_err(cannot("open the unikernel", &name))?;
    let notes = Notes::read(&file).map_err(|cause| Error::NotUnikernel { name: name.clone(), cause })?;
    let arguments = match description.get("cmdline")? {
        line if line.is_empty() => config.process.args.iter().skip_while(|word| **word == name).cloned().collect(),
        line => vec![line],
    };
    let disk = Some(description.get("block")?).filter(|path| !path.is_empty()).map(|path| from_root(&path));
    Ok(Some(UnikernelFile { name, file, notes, arguments, disk }))
}
