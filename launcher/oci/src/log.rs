//! Errors and warnings. containerd shows the last error of `--log`; podman shows that or stderr.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

#[derive(Default)]
pub struct Log {
    pub file: Option<PathBuf>,
    pub json: bool,
}

impl Log {
    pub fn error(&self, message: impl Display) {
        self.append("error", &message.to_string());
        tell(message);
    }

    /// Under an engine, stderr is the container's, so it is only the second choice.
    pub fn warn(&self, message: impl Display) {
        if !self.append("warning", &message.to_string()) {
            tell(message);
        }
    }

    fn append(&self, level: &str, message: &str) -> bool {
        let line = match self.json {
            true => format!("{}\n", json!({"level": level, "msg": message, "time": now()})),
            false => format!("time=\"{}\" level={level} msg={}\n", now(), Value::from(message)),
        };
        let append = |path| File::options().create(true).append(true).open(path)?.write_all(line.as_bytes());
        self.file.as_ref().is_some_and(|path| append(path).is_ok())
    }
}

fn tell(message: impl Display) {
    _ = io::stderr().write_all(format!("solo5-nabla-oci: {message}\n").as_bytes());
}

/// In the form of RFC 3339.
pub fn now() -> String {
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().cast_signed();
    let mut parts = MaybeUninit::<libc::tm>::zeroed();
    // SAFETY: it only writes `parts`, for which zeroes are valid.
    let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = unsafe {
        libc::gmtime_r(&seconds, parts.as_mut_ptr());
        parts.assume_init()
    };
    format!("{}-{:02}-{tm_mday:02}T{tm_hour:02}:{tm_min:02}:{tm_sec:02}Z", tm_year + 1900, tm_mon + 1)
}
