//! The sandbox that an image puts a program's children in.

use libos_launch::{CallSet, ImageSandbox};
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    /// Lists of calls and groups, in order.
    pub denied: Vec<String>,
    /// [`Self::SHARED`], [`Self::ENVIRONMENT`], or the path of a file.
    pub withheld: Vec<String>,
    /// The paths of programs. With none, it is for the first process's children.
    pub children_of: Vec<String>,
}

impl Sandbox {
    /// Outside the store it travels as JSON in this label, which other tools keep.
    pub const LABEL: &str = "solo5-nabla.sandbox";
    pub const SHARED: &str = "shared";
    pub const ENVIRONMENT: &str = "environment";

    pub fn for_launch(&self) -> Result<ImageSandbox, Error> {
        let mut denied = CallSet::default();
        for list in &self.denied {
            denied.apply(list).map_err(|unknown| Error::UnknownCall(unknown.0.into()))?;
        }
        let paths = |all: &[String]| all.iter().filter(|it| it.starts_with('/')).map(|it| it.clone().into()).collect();
        Ok(ImageSandbox {
            parents: paths(&self.children_of),
            denied,
            withholds_shared: self.withheld.iter().any(|it| it == Self::SHARED),
            withholds_environment: self.withheld.iter().any(|it| it == Self::ENVIRONMENT),
            withheld_files: paths(&self.withheld),
        })
    }
}
