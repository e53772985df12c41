//! `--volumes-from`, which gives a guest the volumes and host folders of other instances.

use nabla_flags::{Options, Shell};
use nabla_spec::{HostPath, Mount, MountSource};

use crate::Error;
use crate::store::Store;

/// As in Docker, a mount that the command line gives wins, and then the last instance's.
pub fn inherit(options: &mut Options, shell: &Shell) -> Result<(), Error> {
    if options.volumes_from.is_empty() {
        return Ok(());
    }
    let (store, server) = (Store::new()?, options.chosen_storage_server(shell)?);
    for (name, read_only) in std::mem::take(&mut options.volumes_from).into_iter().rev() {
        let other = store.find(&name)?;
        let guest = other.spec()?;
        let has_same_server =
            guest.storage_server.as_ref().map(HostPath::absolute) == server.as_ref().map(HostPath::absolute);
        for mount in guest.mounts() {
            match mount.source {
                MountSource::Volume { .. } if !has_same_server => return Err(Error::OtherServer(other.name.clone())),
                MountSource::Volume { .. } | MountSource::Anonymous { .. } | MountSource::Bind(_) => {
                    options.inherit(Mount {
                        read_only: mount.read_only || read_only,
                        copies_image: false,
                        ..mount.clone()
                    });
                }
                _ => {}
            }
        }
    }
    Ok(())
}
