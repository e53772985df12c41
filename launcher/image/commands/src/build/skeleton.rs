//! What programs expect of any root. An image keeps those that it has of its own.

use super::error::Result;
use super::root::Root;

const FOLDERS: [(&str, u16); 8] = [
    ("/dev", 0o755),
    ("/proc", 0o555),
    ("/sys", 0o555),
    ("/run", 0o755),
    ("/root", 0o700),
    ("/tmp", 0o1777),
    ("/var/tmp", 0o1777),
    ("/var/log", 0o755),
];

/// The numbers are Debian's.
const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh
daemon:x:1:1:daemon:/usr/sbin:/usr/sbin/nologin
www-data:x:33:33:www-data:/var/www:/usr/sbin/nologin
nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin
";
const GROUP: &str = "root:x:0:\ndaemon:x:1:\nwww-data:x:33:\nnogroup:x:65534:\n";
const NSSWITCH: &str = "passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n";

pub fn add(root: &mut Root) -> Result<()> {
    FOLDERS.iter().try_for_each(|(path, mode)| root.add_folder(path, *mode))?;
    root.add_link("/var/run".as_ref(), "/run".as_ref())?;
    root.add_text("/etc/passwd", PASSWD)?;
    root.add_text("/etc/group", GROUP)?;
    root.add_text("/etc/nsswitch.conf", NSSWITCH)
}
