//! Our own annotations, which stand for the options of `solo5-nabla run` that a configuration has no field for.

use nabla_network::container::Mode;
use nabla_spec::Keys;

use super::error::{Error, Result};
use crate::config::Annotations;

pub const KEYS: &str = "solo5-nabla.mpk";
const EXECUTABLE_HEAP: &str = "solo5-nabla.exec-heap";
pub const WEAKENING: [&str; 2] = [KEYS, EXECUTABLE_HEAP];

/// An image can bring annotations of its own, so none may name anything outside its container.
pub struct Options {
    pub keys: Keys,
    pub executable_heap: bool,
    pub trace: bool,
    pub may_fork: bool,
    pub passes_address: bool,
    pub network: Option<Mode>,
}

impl Options {
    pub fn read(all: &Annotations) -> Result<Self> {
        let switch = |key| choice(all, key, &[("true", true), ("false", false)]);
        let keys = choice(all, KEYS, &[("auto", Keys::Auto), ("require", Keys::Require), ("off", Keys::Off)])?;
        Ok(Self {
            keys: keys.unwrap_or_default(),
            executable_heap: switch(EXECUTABLE_HEAP)?.unwrap_or(false),
            trace: switch("solo5-nabla.trace")?.unwrap_or(false),
            may_fork: switch("solo5-nabla.fork")?.unwrap_or(true),
            passes_address: switch("solo5-nabla.pass-address")?.unwrap_or(true),
            network: choice(all, "solo5-nabla.network", &[("direct", Mode::Direct), ("server", Mode::Server)])?,
        })
    }
}

fn choice<T: Copy>(all: &Annotations, key: &'static str, choices: &[(&'static str, T)]) -> Result<Option<T>> {
    let Some(value) = all.get(key) else { return Ok(None) };
    match choices.iter().find(|(word, _)| word == value) {
        Some((_, meaning)) => Ok(Some(*meaning)),
        None => Err(Error::Annotation { key, value: value.clone(), expected: choices.iter().map(|it| it.0).collect() }),
    }
}
