//! Resource limits by name.

use crate::Limit;

/// From 0 up, each without its `RLIMIT_`.
const RESOURCES: &str =
    "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE RTPRIO RTTIME";

/// Its number. The name may be in either case.
pub fn resource(name: &str) -> Option<u32> {
    RESOURCES.split(' ').zip(0..).find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, number)| number)
}

/// `NAME=SOFT[:HARD]`, as `--ulimit` has it.
pub fn parse(text: &str) -> Option<Limit> {
    let (name, values) = text.split_once('=')?;
    let (soft, hard) = values.split_once(':').unwrap_or((values, values));
    let number = |text: &str| if text == "-1" { Some(u64::MAX) } else { text.parse().ok() };
    let limit = Limit { resource: resource(name)?, current: number(soft)?, maximum: number(hard)? };
    (limit.current <= limit.maximum).then_some(limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_read_as_docker_reads_it() {
        assert_eq!(parse("nofile=5"), Some(Limit { resource: 7, current: 5, maximum: 5 }));
        assert_eq!(parse("cpu=1:-1"), Some(Limit { resource: 0, current: 1, maximum: u64::MAX }));
        for text in ["", "nofile", "nofile=", "files=1", "cpu=2:1", "cpu=-1:1", "cpu=-2", "cpu=1:2:3", "cpu=1k"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
