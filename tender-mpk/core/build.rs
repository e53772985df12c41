//! Links without libc, and takes the names of the system calls from libseccomp.

use std::path::Path;
use std::{env, fs};

use libseccomp::ScmpSyscall;

include!("../bare/link.rs");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    link_without_libc();
    println!("cargo::rustc-check-cfg=cfg(weakened)");
    let names: Vec<_> = (0..512).map(|number| ScmpSyscall::from(number).get_name().unwrap_or_default()).collect();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("call_names"), names.join(" "))?)
}
