//! The text of `--help`, from which the man pages and completions are made too.

pub const SUMMARY: &str = "Runs unikernels, and Linux programs as unikernels, in confined Linux processes";
const USAGE: &str = include_str!("usage.txt");
pub(crate) const RUN_OPTIONS: &str = include_str!("run_options.txt");
const IMAGE_OPTIONS: &str = include_str!("linux/options.txt");
const INSTANCE_OPTIONS: &str = include_str!("instance_options.txt");

/// One command's part of the text.
pub struct Page {
    pub command: &'static str,
    pub arguments: &'static str,
    pub purpose: &'static str,
    /// Each has a heading, and then an indented line for each option.
    pub options: &'static [&'static str],
}

pub(crate) fn text() -> String {
    [&format!("{SUMMARY}.\n"), USAGE, RUN_OPTIONS, IMAGE_OPTIONS, INSTANCE_OPTIONS].join("\n")
}

pub fn pages() -> impl Iterator<Item = Page> {
    USAGE.lines().filter_map(|line| {
        let (form, purpose) = line.split_once(" solo5-nabla ")?.1.split_once("  ")?;
        let (command, arguments) = form.split_once(' ').unwrap_or((form, ""));
        let options: &[_] = match command {
            "run" | "create" => &[RUN_OPTIONS, IMAGE_OPTIONS, INSTANCE_OPTIONS],
            "policy" => &[RUN_OPTIONS, IMAGE_OPTIONS],
            _ => &[],
        };
        Some(Page { command, arguments, purpose: purpose.trim(), options })
    })
}
