//! Puts the loader's errors in the words of whoever asked for the guest.
//!
//! The loader speaks of files, devices and its own options. The user of an image, or of an engine, has named none.

use std::path::PathBuf;

use libos_launch::Mount;
use nabla_host::text::Shown;
use tender_loader::Error as LoaderError;

use crate::Error;

#[derive(Default)]
pub struct Wording {
    /// Paths that the user has never seen, each with what to call it.
    pub names: Vec<(PathBuf, String)>,
    /// Gives a message of its own for those errors whose advice the caller can't follow.
    pub reword: Option<fn(&LoaderError) -> Option<String>>,
}

impl Wording {
    pub(crate) fn apply(&self, error: LoaderError, mounts: &[Mount]) -> Error {
        if let LoaderError::Block(blk_client::Error::InUseByGuest { holder, device, .. }) = &error
            && let Some(Mount { volume, .. }) = mounts.iter().find(|mount| mount.device == *device)
        {
            return format!("the volume '{volume}' is in use by {holder}; stop it, or mount it with :ro in both")
                .into();
        }
        let text = self.reword.and_then(|reword| reword(&error)).unwrap_or_else(|| error.to_string());
        let mut names: Vec<_> = self.names.iter().map(|(path, name)| (Shown(path).to_string(), name)).collect();
        // One may be the start of another, as descriptor 5's is of 51's.
        names.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
        names.iter().fold(text, |text, (path, name)| text.replace(path, name)).into()
    }
}
