//! The loader's advice names options of `solo5-nabla run`. Here is what the user of an engine can do instead.

use nabla_host::text::Shown;
use tender_loader::Error;

pub fn reword(error: &Error) -> Option<String> {
    Some(match error {
        Error::Block(blk_client::Error::InUseByGuest { path, holder, .. }) => {
            format!("{} is in use by {holder}; stop that, or mount it read-only in both", Shown(path))
        }
        Error::TooLittleMemory { path, needed } => {
            format!("{} needs more memory; give the container {needed} MiB or more", Shown(path))
        }
        Error::HvtMemory(path) => {
            format!("{} is an hvt image; give the container 4 GiB of memory or less", Shown(path))
        }
        Error::NoKeys | Error::KeyInstruction { .. } => {
            error.to_string().replace("--mpk=", "the annotation solo5-nabla.mpk=")
        }
        _ => return None,
    })
}
