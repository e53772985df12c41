//! Finds the images that a Dockerfile names, in `FROM`, `COPY --from` and `RUN --mount=from=`.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use nabla_host::text::Shown;
use nabla_image_cli::Dockerfile;
use parse_dockerfile::{Instruction, Stage};

use crate::words::{self, BadWords};

/// In bytes. No image's name is as long.
const LONGEST_VALUE: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Syntax(#[from] parse_dockerfile::Error),
    #[error("it has no stage '{0}'; give --target the name after an AS")]
    NoTarget(String),
    #[error("in '{}': {cause}", Shown(name))]
    Name { name: String, cause: BadWords },
}

pub struct Base {
    /// With its variables expanded.
    pub name: String,
    /// Where the file has it.
    place: Range<usize>,
}

type Variables = HashMap<String, String>;

/// Those that the last stage needs, or the target, in the file's order.
pub fn find(text: &str, options: &Dockerfile) -> Result<Vec<Base>, Error> {
    let file = parse_dockerfile::parse(text)?;
    let variables = variables(file.global_args().map(|it| &*it.arguments.value), &options.arguments);
    let stages: Vec<_> = file.stages().collect();
    let named =
        stages.iter().enumerate().filter_map(|(at, it)| Some((it.from.as_.as_ref()?.1.value.to_lowercase(), at)));
    let named: HashMap<_, _> = named.collect();
    let stage_of = |name: &str| named.get(&name.to_lowercase()).copied();
    let last = match &options.target {
        Some(target) => stage_of(target).ok_or_else(|| Error::NoTarget(target.clone()))?,
        None => stages.len() - 1,
    };
    let is_context = |name: &str| options.contexts.iter().any(|it| it.split('=').next() == Some(name));
    let (mut needed, mut bases) = (BTreeSet::from([last]), Vec::new());
    while let Some(at) = needed.pop_last() {
        for place in references(text, &stages[at]) {
            let name = &text[place.clone()];
            let name = expand(name, &variables).map_err(|cause| Error::Name { name: name.into(), cause })?;
            match stage_of(&name).or_else(|| name.parse().ok()).filter(|earlier| *earlier < at) {
                Some(earlier) => _ = needed.insert(earlier),
                // buildah says what is wrong with an empty one.
                None if name == "scratch" || name.is_empty() || is_context(&name) => {}
                None => bases.push(Base { name, place }),
            }
        }
    }
    bases.sort_by_key(|base| base.place.start);
    Ok(bases)
}

/// The file with another name for each of those, which are in its order.
pub fn replace(text: &str, replacements: &[(&Base, String)]) -> String {
    let (mut new, mut done) = (String::new(), 0);
    for (Base { place, .. }, name) in replacements {
        new.extend([&text[done..place.start], name]);
        done = place.end;
    }
    new + &text[done..]
}

/// The places where it names an image or a stage.
fn references(text: &str, stage: &Stage) -> Vec<Range<usize>> {
    let flags = stage.instructions.iter().flat_map(|instruction| match instruction {
        Instruction::Copy(copy) => &copy.options[..],
        Instruction::Run(run) => &run.options,
        _ => &[],
    });
    let in_mount = |value: Range<usize>| {
        let fields = text[value.clone()].split(',');
        let mut fields = fields.scan(value.start, |next, it| Some((std::mem::replace(next, *next + it.len() + 1), it)));
        let (start, field) = fields.find(|(_, field)| field.starts_with("from="))?;
        Some(start + "from=".len()..start + field.len())
    };
    let in_flags = flags.filter_map(|flag| match (&*flag.name.value, flag.value.as_ref()?.span.clone()) {
        ("from", value) => Some(value),
        ("mount", value) => in_mount(value),
        _ => None,
    });
    [stage.from.image.span.clone()].into_iter().chain(in_flags).collect()
}

/// `declarations` are the words of the `ARG`s before the first `FROM`.
fn variables<'a>(declarations: impl Iterator<Item = &'a str>, arguments: &[String]) -> Variables {
    let platform = [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64")];
    let of_side = |side| platform.map(|(name, value)| (format!("{side}{name}"), value.into()));
    let mut variables: Variables = ["BUILD", "TARGET"].into_iter().flat_map(of_side).collect();
    let given = |argument: &String| match argument.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((argument.clone(), std::env::var(argument).ok()?)),
    };
    let given: Variables = arguments.iter().filter_map(given).collect();
    for word in declarations.flat_map(|words| shlex::split(words).unwrap_or_default()) {
        let (name, default) = word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
        // One that is beyond us may well have nothing to do with an image.
        let default = || expand(default?, &variables).ok().filter(|value| value.len() <= LONGEST_VALUE);
        let value = given.get(name).cloned().or_else(default);
        variables.extend(value.map(|value| (name.into(), value)));
    }
    variables
}

fn expand(text: &str, variables: &Variables) -> Result<String, BadWords> {
    Ok(words::split(text, &|name| variables.get(name).map(String::as_str))?.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_dockers() {
        let declarations = ["A=one B=\"${A}-$C\"", "C=late", "D", "E=default"].into_iter();
        let variables = variables(declarations, &["E=given".into(), "F=undeclared".into()]);
        let text = "$A ${B} ${D:-${C}} ${A:-no} ${A:+$A/}${D:+no} $E$F \"$TARGETARCH\"";
        assert_eq!(expand(text, &variables).unwrap(), "one one- late one one/ given amd64");
    }
}
