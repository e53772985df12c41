//! Where our programs are installed.

use std::path::PathBuf;

use crate::Error;

const PARTS: &str = "lib/solo5-nabla";

/// Our programs find each other relative to their own real path.
pub struct Installation {
    pub bin: PathBuf,
}

impl Installation {
    pub fn find() -> Result<Self, Error> {
        let mut bin = std::env::current_exe().map_err(Error::Installation)?;
        bin.pop();
        if bin.ends_with(PARTS) {
            bin.pop();
            bin.pop();
            bin.push("bin");
        }
        Ok(Self { bin })
    }

    /// A program that isn't a command.
    pub fn part(&self, name: &str) -> PathBuf {
        self.bin.with_file_name(PARTS).join(name)
    }
}
