// The build scripts of the core, the shim and the init process include this.

fn link_without_libc() {
    let script = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../bare/link.ld");
    println!("cargo::rerun-if-changed={}", script.display());
    for argument in ["-nostartfiles", "-nostdlib", "-Wl,-z,norelro", &format!("-T{}", script.display())] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
