//! Signals by name, for `--stop-signal` and `kill`.

const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP \
                     TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
/// As glibc and Docker count them.
const FIRST_REAL_TIME: i32 = 34;
const LAST: i32 = 64;
pub const EXPECTED: &str = "a signal such as SIGHUP, HUP or 1";

pub fn parse(text: &str) -> Option<i32> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = |base: &str, number: i32| {
        let offset = name.strip_prefix(base)?;
        let number = number + if offset.is_empty() { 0 } else { i32::from(offset.parse::<i8>().ok()?) };
        (number >= FIRST_REAL_TIME).then_some(number)
    };
    let named = (1..).zip(NAMES.split(' ')).find_map(|(number, known)| (known == name).then_some(number));
    let number = named.or(text.parse().ok()).or(real_time("RTMIN", FIRST_REAL_TIME)).or(real_time("RTMAX", LAST));
    number.filter(|number| (1..=LAST).contains(number))
}

pub fn name(signal: i32) -> String {
    let known = (1..).zip(NAMES.split(' ')).find(|(number, _)| *number == signal);
    known.map_or_else(|| signal.to_string(), |(_, name)| format!("SIG{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_goes_by_name_or_number() {
        let known = [("hup", libc::SIGHUP), ("SIGWINCH", libc::SIGWINCH), ("SYS", libc::SIGSYS), ("9", 9)];
        for (text, number) in known.into_iter().chain([("SIGRTMIN+3", 37), ("RTMAX", 64)]) {
            assert_eq!(parse(text), Some(number), "{text}");
        }
        for text in ["", "0", "65", "-9", "SIG", "SIG9", "RTMIN-1", "RTMAX+1"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
