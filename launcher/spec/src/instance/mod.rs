//! What a user may ask of an instance, beside its guest.

pub mod log;
pub mod restart;
pub mod signal;

/// The digits of an id that listings show.
pub const SHORT_ID: usize = 12;

/// Such a name is safe in a path and on a terminal.
pub fn is_name(name: &str) -> bool {
    name.len() <= 255
        && name.starts_with(|it: char| it.is_ascii_alphanumeric())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
}
