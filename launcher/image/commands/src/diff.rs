//! `solo5-nabla diff`.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use libos_launch::files::{Change, Job, Request};
use nabla_host::text::Shown;
use nabla_image_cli::Diff;
use nabla_instances::files::{OnEnd, Scope};
use nabla_instances::store::Store;

use crate::{Result, files};

/// Each line is printed as it comes, since the guest decides how many there are.
pub fn diff(Diff { instance }: &Diff) -> Result<()> {
    files::reach(&Store::new()?.find(instance)?, Scope::Root, OnEnd::Fail, "list the changes of", |guest| {
        let mut members = files::read(guest, &Request::new(Job::ListChanges, b"/"))?;
        let mut out = io::BufWriter::new(io::stdout().lock());
        while let Some((member, change)) = members.next()? {
            let letter = match change {
                _ if member.path.is_empty() => continue,
                Change::Added => 'A',
                Change::Changed => 'C',
                Change::Deleted => 'D',
            };
            writeln!(out, "{letter} /{}", Shown(OsStr::from_bytes(&member.path)))?;
        }
        out.flush()
    })
}
