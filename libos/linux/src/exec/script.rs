//! The `#!` line.

use crate::{Errno, Result};

/// Linux reads this much of a file to learn what it is.
pub const HEAD: usize = 256;

/// The interpreter, and its one argument.
pub type Line<'a> = (&'a [u8], Option<&'a [u8]>);

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn trim(text: &[u8]) -> &[u8] {
    let start = text.iter().position(|byte| !is_blank(byte)).unwrap_or(text.len());
    &text[start..text.iter().rposition(|byte| !is_blank(byte)).map_or(start, |last| last + 1)]
}

pub fn parse(head: &[u8]) -> Result<Option<Line<'_>>> {
    let Some(rest) = head.strip_prefix(b"#!") else { return Ok(None) };
    let end = rest.iter().position(|byte| matches!(byte, b'\n' | 0));
    let line = trim(&rest[..end.unwrap_or(rest.len())]);
    match line.iter().position(is_blank) {
        Some(blank) => Ok(Some((&line[..blank], Some(trim(&line[blank..]))))),
        // A name that was cut short would be another program's.
        None if line.is_empty() || (end.is_none() && head.len() == HEAD) => Err(Errno::ENOEXEC),
        None => Ok(Some((line, None))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_after_the_interpreter_is_one_argument() {
        assert_eq!(parse(b"#! /bin/sh  -e -u \necho"), Ok(Some((&b"/bin/sh"[..], Some(&b"-e -u"[..])))));
        assert_eq!(parse(b"#!/bin/sh"), Ok(Some((&b"/bin/sh"[..], None))));
        assert_eq!(parse(b"#! \n"), Err(Errno::ENOEXEC));
        assert_eq!(parse(&[&b"#!"[..], &[b'a'; HEAD - 2]].concat()), Err(Errno::ENOEXEC));
    }
}
