//! The sandbox that an image puts a program's children in.

use std::path::Path;

use libos_launch::{CallSet, ImageSandbox};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::flag::Flag;

const SHARED: &str = "shared";
const ENVIRONMENT: &str = "environment";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    /// Lists of calls and groups, in order.
    denied: Vec<String>,
    /// [`SHARED`], [`ENVIRONMENT`], or the path of a file.
    withheld: Vec<String>,
    /// The paths of programs. With none, it is for the first process's children.
    children_of: Vec<String>,
}

impl Sandbox {
    /// False if the option is not one of these.
    pub fn add(&mut self, flag: &Flag) -> Result<bool, String> {
        let text = |expected, is_valid: fn(&str) -> bool| flag.read(expected, |it| is_valid(it).then(|| it.to_owned()));
        match flag.option {
            "--sandbox-deny" => {
                let list = text("a list of system calls", |_| true)?;
                CallSet::default().apply(&list).map_err(|unknown| flag.bad(&unknown.to_string()))?;
                self.denied.push(list);
            }
            "--sandbox-withhold" => {
                let is_valid = |it: &str| [SHARED, ENVIRONMENT].contains(&it) || it.starts_with('/');
                self.withheld.push(text("shared, environment or a file's absolute path", is_valid)?);
            }
            "--sandbox-children-of" => self.children_of.push(text("an absolute path", |it| it.starts_with('/'))?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Gives its paths as the library OS will know them, since one that matched nothing would confine nothing.
    /// `find` returns a path of the image without links, and whether a file is there.
    pub fn resolve(mut self, find: impl Fn(&Path) -> Result<(String, bool), Error>) -> Result<Option<Self>, Error> {
        for program in &mut self.children_of {
            *program = match find(program.as_ref())? {
                (path, true) => path,
                _ => return Err(format!("--sandbox-children-of names {program:?}, which the image lacks").into()),
            };
        }
        for file in self.withheld.iter_mut().filter(|it| it.starts_with('/')) {
            *file = find(file.as_ref())?.0;
        }
        Ok((self != Self::default()).then_some(self))
    }

    pub fn for_launch(&self) -> Result<ImageSandbox, Error> {
        let mut denied = CallSet::default();
        for list in &self.denied {
            denied.apply(list).map_err(|unknown| format!("in the image's sandbox, {unknown}"))?;
        }
        let paths = |all: &[String]| all.iter().filter(|it| it.starts_with('/')).map(|it| it.clone().into()).collect();
        Ok(ImageSandbox {
            parents: paths(&self.children_of),
            denied,
            withholds_shared: self.withheld.iter().any(|it| it == SHARED),
            withholds_environment: self.withheld.iter().any(|it| it == ENVIRONMENT),
            withheld_files: paths(&self.withheld),
        })
    }
}
