//! Copies a root's users and groups into its image's settings.

use std::io;

use nabla_image::Config;
use nabla_pack::{Tree, Writer};

const LONGEST_LIST: u64 = 8 << 20;

pub fn record(config: &mut Config, tree: &Tree, writer: &mut Writer) -> io::Result<()> {
    for (path, text) in [("/etc/passwd", &mut config.passwd), ("/etc/group", &mut config.group)] {
        *text = String::from_utf8_lossy(&writer.read(tree.file(path).unwrap_or_default(), LONGEST_LIST)?).into();
    }
    Ok(())
}
