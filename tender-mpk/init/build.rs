include!("../bare/link.rs");

fn main() {
    link_without_libc();
}
