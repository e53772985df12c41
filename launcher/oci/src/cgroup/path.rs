//! Where a configuration's `cgroupsPath` lies in a hierarchy.

use std::path::{Component, Path, PathBuf};

use super::Error;

#[derive(Debug, PartialEq)]
pub enum Place {
    FromRoot(PathBuf),
    /// Under the user's own systemd if the runtime is, and else from the root.
    InSystemd(PathBuf),
    NearRuntime(PathBuf),
}

impl Place {
    pub fn parse(text: &str, is_systemd: bool) -> Result<Self, Error> {
        let refuse = |expected| Error::Path { text: text.into(), expected };
        let place = match text.split(':').collect::<Vec<_>>()[..] {
            // ctr sends this spelling without the flag.
            [slice, prefix, name] if is_systemd || slice.ends_with(".slice") => {
                Self::InSystemd(unit(slice, prefix, name).ok_or_else(|| refuse("a unit in a slice of systemd's"))?)
            }
            _ if is_systemd && !text.starts_with('/') => {
                return Err(refuse("SLICE:PREFIX:NAME, as --systemd-cgroup says"));
            }
            _ if text.starts_with('/') => Self::FromRoot(text.trim_start_matches('/').into()),
            _ => Self::NearRuntime(text.into()),
        };
        let (Self::FromRoot(path) | Self::InSystemd(path) | Self::NearRuntime(path)) = &place;
        let is_plain = path.file_name().is_some() && path.components().all(|it| matches!(it, Component::Normal(_)));
        if is_plain { Ok(place) } else { Err(refuse("a path below the root, without '..'")) }
    }

    /// `own` is the runtime's cgroup. In version 2 a cgroup with processes can give its children no controllers.
    pub fn resolve(&self, own: &Path, is_unified: bool) -> PathBuf {
        let is_users = |path: &&Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("user@"));
        match self {
            Self::FromRoot(path) => Path::new("/").join(path),
            Self::InSystemd(path) => {
                let users = own.ancestors().find(is_users).filter(|_| !crate::namespaces::is_hosts_root());
                users.unwrap_or("/".as_ref()).join(path)
            }
            Self::NearRuntime(path) => own.parent().filter(|_| is_unified).unwrap_or(own).join(path),
        }
    }
}

fn unit(slice: &str, prefix: &str, name: &str) -> Option<PathBuf> {
    let stem = if slice.is_empty() { "system" } else { slice.strip_suffix(".slice")? };
    if [slice, prefix, name].iter().any(|part| part.contains('/')) || name.is_empty() {
        return None;
    }
    let mut path = PathBuf::new();
    if stem != "-" {
        stem.split('-').all(|part| !part.is_empty()).then_some(())?;
        let ends = stem.match_indices('-').map(|(at, _)| at).chain([stem.len()]);
        path.extend(ends.map(|end| format!("{}.slice", &stem[..end])));
    }
    Some(path.join(match prefix {
        _ if name.ends_with(".slice") => name.into(),
        "" => format!("{name}.scope"),
        _ => format!("{prefix}-{name}.scope"),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_lies_inside_those_that_its_dashes_name() {
        let expanded = |text| Place::parse(text, true).map(|place| place.resolve("/own".as_ref(), true)).ok();
        assert_eq!(expanded("a-b.slice:cri:7"), Some("/a.slice/a-b.slice/cri-7.scope".into()));
        assert_eq!(expanded(":libpod:7"), Some("/system.slice/libpod-7.scope".into()));
        assert_eq!(expanded("-.slice::7"), Some("/7.scope".into()));
        for text in ["a--b.slice:c:d", "a:b:c", "a.slice:b:../c", "a.slice:b:", "plain"] {
            assert!(expanded(text).is_none(), "{text}");
        }
    }

    #[test]
    fn no_path_leaves_the_hierarchy_or_is_its_root() {
        for text in ["/", "//", "/a/../..", "../a", "."] {
            assert!(Place::parse(text, false).is_err(), "{text}");
        }
    }
}
