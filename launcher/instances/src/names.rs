//! Instances' names and ids.

use std::io;

use nabla_spec::VolumeName;
use rustix::rand::{GetRandomFlags, getrandom};

const MOODS: [&str; 16] = [
    "bold", "brave", "brisk", "calm", "clever", "eager", "gentle", "happy", "jolly", "keen", "lucid", "merry",
    "nimble", "quiet", "swift", "witty",
];
const BIRDS: [&str; 16] = [
    "avocet", "crane", "dipper", "egret", "finch", "gannet", "heron", "ibis", "kestrel", "linnet", "merlin", "osprey",
    "plover", "robin", "tern", "wren",
];

pub fn new_id() -> io::Result<String> {
    let mut bytes = [0; 32];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

pub fn new_volume_name() -> io::Result<VolumeName> {
    let mut words = [[0; _]; _];
    getrandom(words.as_flattened_mut(), GetRandomFlags::empty())?;
    Ok(VolumeName::anonymous(words.map(u64::from_le_bytes)))
}

pub fn invent(id: &str, is_free: impl Fn(&str) -> bool) -> String {
    let digit = |at| id.chars().nth(at).and_then(|it| it.to_digit(16)).unwrap_or(0) as usize;
    let plain = format!("{}_{}", MOODS[digit(0)], BIRDS[digit(1)]);
    let numbered = (2_u64..).map(|number| format!("{plain}{number}"));
    [plain.clone()].into_iter().chain(numbered).find(|name| is_free(name)).unwrap_or_default()
}
