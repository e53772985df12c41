//! Redis's protocol, RESP 2: requests as arrays or as inline text, and replies.

use alloc::borrow::Cow;
use alloc::format;
use alloc::vec::Vec;
use core::fmt::Display;

/// The longest key or value.
pub const MAX_STRING: usize = 1 << 20;
pub const MAX_REQUEST: usize = MAX_STRING + MAX_LINE;
const MAX_LINE: usize = 64 << 10;
const MAX_WORDS: usize = 1 << 16;

pub type Word<'a> = Cow<'a, [u8]>;

#[derive(Debug, PartialEq)]
pub enum Stop {
    /// More bytes may complete the request.
    Incomplete,
    Invalid(&'static str),
}

/// The words of the first request, and its length. A blank line is a request without words.
pub fn parse(input: &[u8]) -> Result<(Vec<Word<'_>>, usize), Stop> {
    let window = &input[..input.len().min(MAX_REQUEST)];
    let mut rest = window;
    let words = if input.first() == Some(&b'*') { array(&mut rest) } else { line(&mut rest).and_then(inline) };
    match words {
        Err(Stop::Incomplete) if window.len() == MAX_REQUEST => Err(Stop::Invalid("a request is limited to 1088 KiB")),
        words => Ok((words?, window.len() - rest.len())),
    }
}

fn line<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Stop> {
    let Some(end) = input.iter().take(MAX_LINE).position(|&byte| byte == b'\n') else {
        return Err(if input.len() < MAX_LINE {
            Stop::Incomplete
        } else {
            Stop::Invalid("a line is limited to 64 KiB")
        });
    };
    let line = &input[..end];
    *input = &input[end + 1..];
    Ok(line.strip_suffix(b"\r").unwrap_or(line))
}

fn length(input: &mut &[u8], marker: &[u8]) -> Result<usize, Stop> {
    let digits = line(input)?.strip_prefix(marker).and_then(|digits| str::from_utf8(digits).ok());
    digits.and_then(|digits| digits.parse().ok()).ok_or(Stop::Invalid("expected a length"))
}

fn array<'a>(input: &mut &'a [u8]) -> Result<Vec<Word<'a>>, Stop> {
    let count = length(input, b"*")?;
    if count > MAX_WORDS {
        return Err(Stop::Invalid("a request is limited to 65536 words"));
    }
    (0..count).map(|_| bulk_string(input).map(Cow::Borrowed)).collect()
}

fn bulk_string<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Stop> {
    let length = length(input, b"$")?;
    if length > MAX_STRING {
        return Err(Stop::Invalid("a key or value is limited to 1 MiB"));
    }
    let string = input.split_off(..length + 2).ok_or(Stop::Incomplete)?;
    string.strip_suffix(b"\r\n").ok_or(Stop::Invalid("a string is longer than its length says"))
}

/// Splits at spaces, except inside quotes.
fn inline(mut line: &[u8]) -> Result<Vec<Word<'_>>, Stop> {
    let mut words = Vec::new();
    loop {
        line = line.trim_ascii_start();
        words.push(match line.first() {
            None => return Ok(words),
            Some(b'"' | b'\'') => Cow::Owned(quoted(&mut line).ok_or(Stop::Invalid("unbalanced quotes"))?),
            Some(_) => {
                let end = line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len());
                Cow::Borrowed(line.split_off(..end).unwrap_or_default())
            }
        });
    }
}

fn quoted(line: &mut &[u8]) -> Option<Vec<u8>> {
    let quote = *line.split_off_first()?;
    let mut word = Vec::new();
    loop {
        word.push(match *line.split_off_first()? {
            byte if byte == quote => return line.first().is_none_or(u8::is_ascii_whitespace).then_some(word),
            b'\\' if quote == b'"' || line.first() == Some(&quote) => escaped(line)?,
            byte => byte,
        });
    }
}

fn escaped(line: &mut &[u8]) -> Option<u8> {
    if let [b'x', high, low, rest @ ..] = *line
        && let (Some(high), Some(low)) = (char::from(*high).to_digit(16), char::from(*low).to_digit(16))
    {
        *line = rest;
        return u8::try_from(high * 16 + low).ok();
    }
    Some(match *line.split_off_first()? {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'a' => 0x07,
        b'b' => 0x08,
        other => other,
    })
}

/// Appends replies to a client's output.
pub struct Replies<'a>(pub &'a mut Vec<u8>);

impl Replies<'_> {
    fn line(&mut self, marker: u8, text: &[u8]) {
        self.0.push(marker);
        self.0.extend_from_slice(text);
        self.0.extend_from_slice(b"\r\n");
    }

    fn number(&mut self, marker: u8, number: impl Display) {
        self.line(marker, format!("{number}").as_bytes());
    }

    pub fn status(&mut self, text: &str) {
        self.line(b'+', text.as_bytes());
    }

    /// The text has no line break.
    pub fn error(&mut self, text: &str) {
        self.line(b'-', text.as_bytes());
    }

    pub fn integer(&mut self, number: impl Display) {
        self.number(b':', number);
    }

    pub fn array(&mut self, length: usize) {
        self.number(b'*', length);
    }

    pub fn string(&mut self, string: Option<&[u8]>) {
        let Some(string) = string else { return self.line(b'$', b"-1") };
        self.number(b'$', string.len());
        self.0.reserve(string.len() + 2);
        self.0.extend_from_slice(string);
        self.0.extend_from_slice(b"\r\n");
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn inline_words_may_be_quoted() {
        let (words, _) = parse(b" SET  \"a b\\n\\x41\\\"\" 'it\\'s \\n' \"\"\r\n").unwrap();
        assert_eq!(words, [&b"SET"[..], b"a b\nA\"", b"it's \\n", b""]);
        assert_eq!(parse(b"GET \"a\n"), Err(Stop::Invalid("unbalanced quotes")));
    }

    #[test]
    fn a_request_that_never_ends_is_refused_at_the_limit() {
        let endless = [&b"*65536\r\n"[..], &[&b"$100\r\n"[..], &[0; 100], b"\r\n"].concat().repeat(20_000)].concat();
        assert_eq!(parse(&endless[..MAX_REQUEST - 1]), Err(Stop::Incomplete));
        assert!(matches!(parse(&endless[..MAX_REQUEST]), Err(Stop::Invalid(_))));
        assert!(matches!(parse(&[b'x'; MAX_LINE]), Err(Stop::Invalid(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_array_reads_back_once_it_is_whole(words in prop::collection::vec(any::<Vec<u8>>(), 0..5), next: Vec<u8>) {
            let mut input = Vec::new();
            Replies(&mut input).array(words.len());
            words.iter().for_each(|word| Replies(&mut input).string(Some(word)));
            let length = input.len();
            input.extend(next);
            for cut in 0..length {
                prop_assert_eq!(parse(&input[..cut]), Err(Stop::Incomplete));
            }
            prop_assert_eq!(parse(&input), Ok((words.iter().map(Cow::from).collect(), length)));
        }

        #[test]
        fn later_bytes_never_change_a_verdict(text in "([*$][-0-9]{0,2}|[ab \"'\\\\x]{0,4}|\r?\n){0,16}") {
            let input = text.as_bytes();
            for early in (0..input.len()).map(|cut| parse(&input[..cut])) {
                prop_assert!(early == Err(Stop::Incomplete) || early == parse(input));
            }
        }
    }
}
