//! Splits the value of a Dockerfile's instruction into words, and expands its variables.

use std::str::Chars;

/// In bytes, as much as Linux takes for one variable. Those that repeat each other would otherwise grow without end.
const LONGEST: usize = 128 << 10;
const DEEPEST: u32 = 32;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadWords {
    #[error("a quote is not closed")]
    Quote,
    #[error("expected $NAME, ${{NAME}}, ${{NAME:-WORD}} or ${{NAME:+WORD}}")]
    Variable,
    #[error("its variables are nested too deeply, or stand for more than 128 KiB")]
    TooMuch,
}

/// The words come without their quotes. `lookup` gives the value of a variable that is set.
pub fn split<'a>(text: &'a str, lookup: &dyn Fn(&str) -> Option<&'a str>) -> Result<Vec<String>, BadWords> {
    Reader { rest: text.chars(), lookup, room: LONGEST }.words(0)
}

struct Reader<'a, 'b> {
    rest: Chars<'a>,
    lookup: &'b dyn Fn(&str) -> Option<&'a str>,
    /// What further variables may stand for.
    room: usize,
}

impl Reader<'_, '_> {
    /// Up to the end of the text, or of the innermost of `depth` braces.
    fn words(&mut self, depth: u32) -> Result<Vec<String>, BadWords> {
        let (mut words, mut last, mut quote) = (Vec::new(), None::<String>, None);
        loop {
            let letter = match (self.rest.next(), quote) {
                (None, Some(_)) => return Err(BadWords::Quote),
                (None, None) if depth != 0 => return Err(BadWords::Variable),
                (None, None) => break,
                (Some('}'), None) if depth != 0 => break,
                (Some(letter), None) if letter.is_whitespace() => {
                    words.extend(last.take());
                    continue;
                }
                (Some(letter), _) => letter,
            };
            let word = last.get_or_insert_default();
            match (letter, quote) {
                ('"' | '\'', None) => quote = Some(letter),
                _ if quote == Some(letter) => quote = None,
                (_, Some('\'')) => word.push(letter),
                ('\\', _) if quote.is_none() || self.rest.as_str().starts_with(['"', '$', '\\']) => {
                    word.extend(self.rest.next());
                }
                ('$', _) => *word += &self.variable(depth)?,
                _ => word.push(letter),
            }
        }
        words.extend(last);
        Ok(words)
    }

    fn skip(&mut self, letter: char) -> bool {
        self.rest.as_str().strip_prefix(letter).map(|rest| self.rest = rest.chars()).is_some()
    }

    /// What follows a `$`.
    fn variable(&mut self, depth: u32) -> Result<String, BadWords> {
        let (has_brace, text) = (self.skip('{'), self.rest.as_str());
        let (name, rest) =
            text.split_at(text.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(text.len()));
        self.rest = rest.chars();
        if name.is_empty() {
            return if has_brace { Err(BadWords::Variable) } else { Ok("$".into()) };
        }
        let found = (self.lookup)(name);
        let value = found.unwrap_or_default();
        self.room = self.room.checked_sub(value.len()).filter(|_| depth < DEEPEST).ok_or(BadWords::TooMuch)?;
        if !has_brace || self.skip('}') {
            return Ok(value.into());
        }
        let is_set = if self.skip(':') { !value.is_empty() } else { found.is_some() };
        let form = self.rest.next().filter(|it| matches!(it, '-' | '+')).ok_or(BadWords::Variable)?;
        let word = self.words(depth + 1)?.join(" ");
        Ok(if is_set == (form == '+') { word } else { value.into() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn an_expansion_is_bounded(text in "(\\$A|[$A{}:+é\"-]){0,40}") {
            let long = "a".repeat(LONGEST / 3);
            let words = split(&text, &|name| (name == "A").then_some(&long)).unwrap_or_default();
            prop_assert!(words.concat().len() <= LONGEST + text.len());
        }
    }

    #[test]
    fn a_colon_counts_an_empty_variable_as_unset() {
        let lookup = |name: &str| (name == "EMPTY").then_some("");
        let words = split("${EMPTY:-a}${EMPTY-b}${NONE-c} ${EMPTY:+d}${EMPTY+'}'}${NONE+f} $", &lookup);
        assert_eq!(words.unwrap(), ["ac", "}", "$"]);
    }

    #[test]
    fn braces_must_close_and_nest_only_so_far() {
        let refusals = ["${A:-b".into(), "${A:-".repeat(100_000)].map(|text: String| split(&text, &|_| None).err());
        assert_eq!(refusals, [Some(BadWords::Variable), Some(BadWords::TooMuch)]);
    }
}
