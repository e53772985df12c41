//! The settings that `build` gives an image.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use libos_launch::CallSet;
use nabla_home::cannot;
use nabla_image::{Config, Sandbox};
use nabla_image_cli::Build;
use nabla_spec::environment::{self, Changes, Lookup};

use super::error::{Error, Result};
use super::root::Root;

const OWN_VARIABLE: Lookup = |name| std::env::var_os(name);

/// All that doesn't depend on the root.
pub fn read(options: &Build, programs: &[PathBuf]) -> Result<Config> {
    let text = |word: OsString| word.into_string().map_err(Error::NotUtf8);
    let mut command = options.command.clone();
    if command.is_empty() {
        command.extend(programs.iter().find(|program| program.is_file()).map(Into::into));
    }
    Ok(Config {
        id: nabla_image::new_id().map_err(cannot("choose an ID for", "the image"))?,
        created: nabla_image::now(),
        command: command.into_iter().map(text).collect::<Result<_>>()?,
        environment: variables(options)?.into_iter().map(OsString::from_vec).map(text).collect::<Result<_>>()?,
        working_folder: options.workdir.clone(),
        user: options.user.clone().filter(|user| !user.is_empty()),
        sandbox: sandbox(options)?,
        ..Config::default()
    })
}

/// `-e` wins over `--env-file`, in whichever order they stand.
fn variables(options: &Build) -> Result<Vec<Vec<u8>>> {
    let (mut variables, mut changes) = (Vec::new(), Changes::new());
    for path in &options.env_file {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(environment::MAX_FILE + 1).read_to_end(&mut bytes));
        read.map_err(cannot("read", path))?;
        let parsed = environment::parse_file(&bytes, OWN_VARIABLE);
        changes.extend(parsed.map_err(|cause| Error::EnvironmentFile { path: path.clone(), cause })?);
    }
    for word in &options.env {
        changes.push(environment::change(word.as_bytes(), OWN_VARIABLE).ok_or_else(|| Error::Variable(word.clone()))?);
    }
    environment::apply(&mut variables, changes);
    Ok(variables)
}

fn sandbox(options: &Build) -> Result<Option<Sandbox>> {
    for list in &options.sandbox_deny {
        CallSet::default().apply(list).map_err(|unknown| Error::UnknownCall(unknown.0.into()))?;
    }
    let is_known = |it: &str| [Sandbox::SHARED, Sandbox::ENVIRONMENT].contains(&it) || it.starts_with('/');
    if let Some(unknown) = options.sandbox_withhold.iter().find(|it| !is_known(it)) {
        return Err(Error::Withheld(unknown.clone()));
    }
    let sandbox = Sandbox {
        denied: options.sandbox_deny.clone(),
        withheld: options.sandbox_withhold.clone(),
        children_of: options.sandbox_children_of.clone(),
    };
    Ok((sandbox != Sandbox::default()).then_some(sandbox))
}

/// Gives its paths as the library OS will know them, since one that matched nothing would confine nothing.
pub fn resolve_paths(sandbox: &mut Sandbox, root: &Root) -> Result<()> {
    if let Some(lacking) = sandbox.children_of.iter().find(|program| !root.has_file(program)) {
        return Err(Error::NoSandboxParent(lacking.clone()));
    }
    for path in sandbox.children_of.iter_mut().chain(&mut sandbox.withheld).filter(|it| it.starts_with('/')) {
        *path = root.real_path(Path::new(path))?.to_string_lossy().into();
    }
    Ok(())
}
