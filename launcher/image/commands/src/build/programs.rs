//! `--program`: brings a host's file into the image at the same path, with all that it needs to start.

use std::collections::{HashSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use nabla_home::{cannot, find_program};
use nabla_host::links::resolve_links;
use nabla_host::text::say;
use nabla_spec::environment::DEFAULT_PATH;

use super::error::{Error, Result};
use super::executable::{Elf, Executable};
use super::libraries::{self, Libc};
use super::root::{Owner, Root};

/// glibc loads it by itself, to cancel a thread or end one with `pthread_exit`.
const UNWINDER: &str = "libgcc_s.so.1";

pub struct Programs<'a, 'b> {
    root: &'a mut Root<'b>,
    /// The image's `LD_LIBRARY_PATH`.
    library_path: Vec<PathBuf>,
    /// The paths that have been brought in.
    done: HashSet<PathBuf>,
}

/// A bare name that is no file here is looked for as a shell would.
pub fn locate(word: &Path) -> Result<PathBuf> {
    let is_bare = !word.as_os_str().as_bytes().contains(&b'/') && !word.is_file();
    let path = is_bare.then(|| find_program(word)).flatten().unwrap_or(word.into());
    Ok(path.metadata().and_then(|_| path::absolute(&path)).map_err(cannot("find the program", word))?)
}

impl<'a, 'b> Programs<'a, 'b> {
    pub fn new(root: &'a mut Root<'b>, library_path: &[u8]) -> Self {
        Self { root, library_path: libraries::folders(library_path, "/".as_ref()), done: HashSet::new() }
    }

    pub fn add(&mut self, path: &Path) -> Result<()> {
        let Some(real) = self.copy_with_links(path)? else { return Ok(()) };
        if real.is_dir() {
            return self.complete_folder(&real, &real);
        }

        match Executable::read(&real).map_err(cannot("read", path))? {
            Executable::Elf(elf) => self.add_needs(&real, &elf),
            Executable::Script(words) => interpreters(&words, path)?.iter().try_for_each(|it| self.add(it)),
            Executable::Foreign => Err(Error::Foreign(path.into())),
            Executable::Data => Err(Error::NotProgram(path.into())),
        }
    }

    /// Copies `path` and the links on the way to it. Returns its real path, unless it has been copied before.
    fn copy_with_links(&mut self, path: &Path) -> Result<Option<PathBuf>> {
        let mut links = Vec::new();
        let read_link =
            |link: &Path| fs::read_link(link).ok().inspect(|target| links.push((link.to_owned(), target.clone())));
        let real = resolve_links(path, read_link).map_err(cannot("follow", path))?;
        links.iter().try_for_each(|(link, target)| self.root.add_link(link, target))?;
        // A `--rootfs` may have a folder where the host has a link, and then the path leads elsewhere.
        let place = self.root.real_path(path)?;
        if !self.done.insert(place.clone()) {
            return Ok(None);
        }
        self.root.copy(&real, &place, Owner::Root)?;
        // The dynamic linker can't go up from a folder that isn't there.
        for way in path.ancestors().filter(|way| way.ends_with("..")).filter_map(Path::parent) {
            self.root.add_folder(way, 0o755)?;
        }
        Ok(Some(real))
    }

    /// Adds the libraries of a folder's ELF files, and the files outside it that its links lead to.
    fn complete_folder(&mut self, top: &Path, folder: &Path) -> Result<()> {
        for entry in
            fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(cannot("read", folder))?
        {
            let (path, kind) = (entry.path(), entry.file_type().map_err(cannot("read", folder))?);
            let real = match kind {
                _ if kind.is_dir() => self.complete_folder(top, &path).map(|()| None)?,
                _ if kind.is_file() => Some(path),
                _ if fs::canonicalize(&path).is_ok_and(|real| real.is_file() && !real.starts_with(top)) => {
                    self.copy_with_links(&path)?
                }
                _ => None,
            };
            if let Some(real) = real
                && let Executable::Elf(elf) = Executable::read(&real).map_err(cannot("read", &real))?
            {
                match self.add_needs(&real, &elf) {
                    // The program may never load this one.
                    Err(lack @ Error::NoLibrary { .. }) => say(lack),
                    result => result?,
                }
            }
        }
        Ok(())
    }

    /// Adds libraries breadth first, as they are loaded: the first of each name serves all who need it.
    fn add_needs(&mut self, path: &Path, elf: &Elf) -> Result<()> {
        let libc = elf.interpreter.as_deref().map_or(Libc::Glibc, Libc::of_interpreter);
        let mut loaded = HashSet::<OsString>::new();
        if let Some(interpreter) = &elf.interpreter {
            if !interpreter.is_absolute() || !interpreter.is_file() {
                return Err(lacking(path, interpreter.as_ref()));
            }
            loaded.extend(interpreter.file_name().map(Into::into));
            self.copy_with_links(interpreter)?;
            let index = if libc == Libc::Musl { libraries::MUSL_PATH } else { libraries::CACHE };
            if Path::new(index).is_file() && !self.root.has_file(index) {
                self.copy_with_links(index.as_ref())?;
            }
        }
        let mut waiting = VecDeque::from([(path.to_owned(), elf.clone(), Vec::new())]);
        while let Some((path, elf, inherited)) = waiting.pop_front() {
            let origin = path.parent().unwrap_or(&path);
            let own =
                |list: &Option<OsString>| libraries::folders(list.as_deref().unwrap_or_default().as_bytes(), origin);
            let rpath = [own(&elf.rpath), inherited].concat();
            let first = match (libc, &elf.runpath) {
                (Libc::Glibc, Some(_)) => [self.library_path.clone(), own(&elf.runpath)].concat(),
                _ => [rpath.clone(), self.library_path.clone(), own(&elf.runpath)].concat(),
            };
            let unwinder = elf.libraries.iter().any(|name| name == "libc.so.6").then(|| UNWINDER.into());
            let unwinder = unwinder.filter(|name: &OsString| libc.find(name, &first).is_some());
            for name in elf.libraries.iter().chain(&unwinder) {
                if libc.has_built_in(name) || !loaded.insert(name.clone()) {
                    continue;
                }
                let library = libc.find(name, &first).ok_or_else(|| lacking(&path, name))?;
                self.copy_with_links(&library)?;
                if let Executable::Elf(needs) = Executable::read(&library).map_err(cannot("read", &library))? {
                    waiting.push_back((library, needs, rpath.clone()));
                }
            }
        }
        Ok(())
    }
}

fn lacking(program: &Path, library: &OsStr) -> Error {
    Error::NoLibrary { program: program.into(), library: library.into() }
}

/// The program on a script's first line, and the one that it starts if it is `env`.
fn interpreters(words: &[OsString], script: &Path) -> Result<Vec<PathBuf>> {
    if words.last().is_some_and(|word| word.as_bytes().ends_with(b"\r")) {
        return Err(Error::Crlf(script.into()));
    }
    let first = Path::new(words.first().ok_or_else(|| Error::EmptyShebang(script.into()))?);
    let is_program = |word: &&OsString| !word.as_bytes().starts_with(b"-") && !word.as_bytes().contains(&b'=');
    let second = words[1..].iter().find(is_program).filter(|_| first.ends_with("env"));
    // The guest will look in its own PATH, not in the builder's.
    let in_path =
        |name: &OsStr| DEFAULT_PATH.split(':').map(|folder| Path::new(folder).join(name)).find(|it| it.is_file());
    let find =
        |name: &OsStr| in_path(name).ok_or_else(|| Error::NoInterpreter { script: script.into(), name: name.into() });
    [first.as_os_str()].into_iter().chain(second.map(OsString::as_os_str)).map(find).collect()
}
