include!("../bare/link.rs");

fn main() {
    link_without_libc();
    println!("cargo::rustc-check-cfg=cfg(weakened)");
}
