//! `--filter KEY=VALUE`, for images.

use std::ffi::CString;
use std::str::FromStr;

use nabla_image::Image;
use nabla_instances::time::Moment;

use super::filter::has_label;

#[derive(Clone)]
pub enum ImageFilter {
    Dangling(bool),
    /// With whether an image must have it, or lack it.
    Label(String, bool),
    Reference(CString),
    Until(Moment),
}

#[derive(Debug, thiserror::Error)]
#[error("expected dangling=true|false, label[!]=KEY[=VALUE], reference=PATTERN or until=TIME")]
pub struct BadFilter;

impl FromStr for ImageFilter {
    type Err = BadFilter;

    fn from_str(text: &str) -> Result<Self, BadFilter> {
        Ok(match text.split_once('=').ok_or(BadFilter)? {
            ("dangling", value @ ("true" | "1" | "false" | "0")) => Self::Dangling(matches!(value, "true" | "1")),
            (key @ ("label" | "label!"), label) => Self::Label(label.into(), key == "label"),
            ("reference", pattern) => Self::Reference(CString::new(pattern).or(Err(BadFilter))?),
            ("until", time) => Self::Until(time.parse().or(Err(BadFilter))?),
            _ => return Err(BadFilter),
        })
    }
}

fn fits(pattern: &CString, text: &str) -> bool {
    // SAFETY: both end with a NUL.
    CString::new(text).is_ok_and(|it| unsafe { libc::fnmatch(pattern.as_ptr(), it.as_ptr(), libc::FNM_PATHNAME) } == 0)
}

impl ImageFilter {
    fn matches(&self, Image { name, config, .. }: &Image) -> bool {
        match self {
            Self::Dangling(wanted) => name.is_id() == *wanted,
            Self::Label(label, wanted) => has_label(&config.labels, label) == *wanted,
            Self::Reference(it) => !name.is_id() && (fits(it, &name.repository) || fits(it, &name.to_string())),
            Self::Until(time) => config.created.saturating_mul(1_000_000_000) < time.0,
        }
    }
}

/// As in Docker, one of the references must match, and all of the others.
pub fn pass(filters: &[ImageFilter], image: &Image) -> bool {
    let is_reference = |filter: &ImageFilter| matches!(filter, ImageFilter::Reference(_));
    let has_reference = filters.iter().any(|it| is_reference(it) && it.matches(image));
    filters.iter().all(|it| if is_reference(it) { has_reference } else { it.matches(image) })
}
