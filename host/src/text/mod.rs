//! Text for people: messages, sizes, and names that are safe to print.

mod size;

use std::ffi::OsStr;
use std::fmt::{self, Display, Write as _};
use std::io::{self, Write as _};

pub use size::Size;

/// Prints one line on stderr, in a single write. A program goes on when nobody reads its messages.
pub fn say(message: impl Display) {
    _ = io::stderr().write_all(format!("solo5-nabla: {message}\n").as_bytes());
}

/// Whether a terminal would obey it or not show it: the controls, and those that reorder or silently split text.
pub fn is_hidden(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
}

/// Shows a user's text with such characters escaped.
pub struct Shown<T>(pub T);

impl<T: AsRef<OsStr>> Display for Shown<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.0.as_ref().to_string_lossy();
        text.chars().try_for_each(|c| if is_hidden(c) { write!(f, "{}", c.escape_default()) } else { f.write_char(c) })
    }
}
