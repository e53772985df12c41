//! Images' names, which are Docker's.

use std::ffi::{OsStr, OsString};
use std::fmt;

use nabla_host::text::Shown;

const MAX_LENGTH: usize = 240;
const ID: &str = "sha256";
const SUFFIX: &str = ".image";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub repository: String,
    pub tag: String,
}

#[derive(Debug, thiserror::Error)]
#[error("'{}' is no name for an image; use NAME[:TAG], with up to {MAX_LENGTH} small letters, digits and . _ - /", Shown(.0))]
pub struct BadName(OsString);

impl Name {
    pub fn parse(word: &OsStr) -> Option<Self> {
        let text = word.to_str()?;
        let (repository, tag) = text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((text, "latest"));
        let is_word = |part: &str| {
            part.starts_with(|it: char| it.is_ascii_alphanumeric())
                && part.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
        };
        let is_registry = |part: &str| {
            let (host, port) = part.rsplit_once(':').filter(|_| !part.ends_with(']')).unwrap_or((part, "0"));
            let address = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            address
                .map_or(is_word(host), |it| !it.is_empty() && it.chars().all(|it| it.is_ascii_hexdigit() || it == ':'))
                && port.parse::<u16>().is_ok_and(|_| is_word(port))
        };
        // Only a registry's name, which comes first, has a port or capitals.
        let (registry, path) = repository.split_once('/').map_or((None, repository), |(host, path)| (Some(host), path));
        let valid = registry.is_none_or(is_registry)
            && path.split('/').all(is_word)
            && !path.contains(|it: char| it.is_ascii_uppercase())
            && is_word(&tag.replace('_', "0"));
        (valid && repository.len() + 1 + tag.len() <= MAX_LENGTH)
            .then(|| Self { repository: repository.into(), tag: tag.into() })
    }

    pub fn require(word: &OsStr) -> Result<Self, BadName> {
        Self::parse(word).ok_or_else(|| BadName(word.into()))
    }

    /// An image without a name is stored under this.
    pub fn of_id(id: &str) -> Self {
        Self { repository: ID.into(), tag: id.into() }
    }

    pub fn is_id(&self) -> bool {
        self.repository == ID && self.tag.len() == 64
    }

    /// Without what Docker leaves out for its own registry.
    pub fn familiar(&self) -> Self {
        let path = ["docker.io/", "index.docker.io/"].iter().find_map(|host| self.repository.strip_prefix(host));
        let path = path.unwrap_or(&self.repository);
        let repository = path.strip_prefix("library/").filter(|rest| !rest.contains('/')).unwrap_or(path).into();
        Self { repository, tag: self.tag.clone() }
    }

    /// What it may be stored as, the likeliest first. podman calls what it builds `localhost/NAME`.
    pub fn forms(&self) -> [Self; 3] {
        [self.familiar(), self.clone(), Self { repository: format!("localhost/{}", self.repository), ..self.clone() }]
    }

    /// As other tools need it: with its registry, and with `library/` for Docker's own images.
    pub fn qualified(&self) -> Self {
        let Self { repository, tag } = self.familiar();
        let repository = match repository.split_once('/') {
            Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => repository,
            Some(_) => format!("docker.io/{repository}"),
            None => format!("docker.io/library/{repository}"),
        };
        Self { repository, tag }
    }

    /// Whether `word`, of which this is the parsed form, gives the tag.
    pub fn has_tag_in(&self, word: &OsStr) -> bool {
        word.as_encoded_bytes().ends_with(format!(":{}", self.tag).as_bytes())
    }

    pub fn file_name(&self) -> String {
        format!("{self}{SUFFIX}").replace('/', "+")
    }

    pub fn of_file(name: &OsStr) -> Option<Self> {
        Self::parse(name.to_str()?.strip_suffix(SUFFIX)?.replace('+', "/").as_ref())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.repository, self.tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_dockers_and_come_back_from_their_files() {
        let plain = [("redis", "redis:latest"), ("a/b.c:V1", "a/b.c:V1"), ("host:5000/a", "host:5000/a:latest")];
        let rare = ["a:_x", "a:_", "Example.ORG/a__b:1", "[::1]:5000/a:1", "[fd00::1]/a:1"].map(|text| (text, text));
        for (text, whole) in plain.into_iter().chain(rare) {
            let name = Name::parse(text.as_ref()).unwrap();
            assert_eq!(name.to_string(), whole);
            assert_eq!(Name::of_file(name.file_name().as_ref()), Some(name));
        }
    }

    #[test]
    fn a_path_is_no_name() {
        for text in [
            "",
            "./a",
            "/a",
            "../a",
            "a/../b",
            "a//b",
            "a/",
            "A",
            "a/B",
            "a:.",
            "[/a",
            "a:",
            "a:b:c",
            "a+b",
            "-a",
            "a\n",
            &"a".repeat(234),
        ] {
            assert_eq!(Name::parse(text.as_ref()), None, "{text}");
        }
    }
}
