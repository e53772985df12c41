//! `solo5-nabla cp`, with Docker's rules for where a copy goes.

mod extract;
mod send;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libos_launch::exec::PIECE;
use libos_launch::files::{Job, Request};
use nabla_host::text::Size;
use nabla_image_cli::{Cp, Unpacking};
use nabla_instances::events;
use nabla_instances::files::{OnEnd, Scope};
use nabla_instances::instance::Instance;
use nabla_instances::store::Store;
use nabla_streams::exec::Transfer;
use rustix::io::Errno;

use crate::archive::tar::Kind;
use crate::archive::{self, shown};
use crate::files::{self, TarStream};
use crate::{Error, Result};

/// As in Linux.
const MOST_LINKS: usize = 40;
/// That `-` may unpack to.
const LARGEST_ARCHIVE: Size = Size(64 << 30);

pub fn copy(options: &Cp) -> Result<()> {
    let (source, destination) = (options.source.as_bytes(), options.destination.as_bytes());
    let find = |name: &[u8]| Store::new()?.find(&String::from_utf8_lossy(name));
    let (instance, action, path) = match (in_instance(source), in_instance(destination)) {
        (Some(_), Some(_)) => return Err(Error::BetweenInstances),
        _ if [source, destination].iter().any(|word| word.is_empty()) => return Err(Error::NoInstance),
        (Some((name, path)), None) => {
            let instance = find(name)?;
            copy_out(&instance, &path, destination, options).map(|()| (instance, "archive-path", path))?
        }
        (None, Some((name, path))) => {
            let instance = find(name)?;
            if source == b"-" { unpack_input(&instance, &path) } else { copy_in(source, &instance, &path, options) }?;
            (instance, "extract-to-dir", path)
        }
        (None, None) => return Err(Error::NoInstance),
    };
    events::note(&instance, action, &[("path", &String::from_utf8_lossy(&path))]);
    Ok(())
}

/// The two halves of `INSTANCE:PATH`, where the path counts from the root. A host's path may start with `/` or `.`.
fn in_instance(word: &[u8]) -> Option<(&[u8], Vec<u8>)> {
    let colon = word.iter().position(|byte| *byte == b':').filter(|_| !matches!(word, [b'/' | b'.', ..]))?;
    let path = &word[colon + 1..];
    (!path.is_empty()).then(|| (&word[..colon], [if path.starts_with(b"/") { &b""[..] } else { b"/" }, path].concat()))
}

fn host_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

/// For `map_err`: "PATH: cause".
fn at<E: Into<io::Error>>(path: &[u8]) -> impl Fn(E) -> io::Error {
    move |cause| io::Error::other(format!("{}: {}", shown(path), cause.into()))
}

fn refusal(path: &[u8], why: &str) -> io::Error {
    io::Error::other(format!("{} {why}", shown(path)))
}

/// The folder, with a slash at its end unless it is empty, and the last name.
fn split_last(path: &[u8]) -> (&[u8], &[u8]) {
    let path = &path[..path.iter().rposition(|byte| *byte != b'/').map_or(path.len(), |last| last + 1)];
    path.split_at(path.len() - files::split(path).1.len())
}

/// What a copy of the absolute path is called in a folder. It is empty if only the contents are meant.
fn name_of(source: &[u8]) -> &[u8] {
    let names = archive::components(source).filter(|_| split_last(source).1 != b".");
    names.and_then(|names| names.last().copied()).unwrap_or_default()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Nothing,
    File,
    Folder,
    Other,
}

/// The folder that gets the copy, and the name that it has there.
fn place<'a>(name: &'a [u8], is_folder: bool, destination: &'a [u8], found: Found) -> io::Result<(&'a [u8], &'a [u8])> {
    let (folder, last) = split_last(destination);
    match found {
        Found::Folder => Ok((destination, name)),
        Found::Other => Err(refusal(destination, "is neither a file nor a folder; choose another destination")),
        Found::File if is_folder => Err(refusal(destination, "is a file, and a folder can't be copied onto one")),
        Found::Nothing if matches!(last, b"." | b"..") || !is_folder && destination.ends_with(b"/") => {
            Err(refusal(destination, "names a folder that doesn't exist; make it first"))
        }
        Found::File | Found::Nothing => Ok((if folder.is_empty() { b"." } else { folder }, last)),
    }
}

fn copy_out(instance: &Instance, source: &[u8], destination: &[u8], options: &Cp) -> Result<()> {
    if destination == b"-" && io::stdout().is_terminal() {
        return Err(Error::CopyToTerminal);
    }
    // What an attempt has made there must not move the next.
    let (on_end, mut first_look) = (if destination == b"-" { OnEnd::Fail } else { OnEnd::Repeat }, None);
    files::reach(instance, Scope::WithMounts, on_end, "copy from", |guest| {
        let request = Request { follows_link: options.follow_link, ..Request::new(Job::Read, source) };
        let mut members = files::read(guest, &request)?;
        let (top, name) = (members.top()?, name_of(source));
        if destination == b"-" {
            let mut out = BufWriter::with_capacity(1 << 17, File::from(io::stdout().as_fd().try_clone_to_owned()?));
            io::copy(&mut TarStream::named(if name.is_empty() { b"." } else { name }, top, members)?, &mut out)?;
            return out.flush();
        }
        let found = first_look.map_or_else(|| find_on_host(destination), Ok)?;
        first_look = Some(found);
        let (folder, name) = place(name, top.kind == Kind::Folder, destination, found)?;
        extract::extract(folder, name, top, &mut members, options.archive)
    })
}

fn find_on_host(path: &[u8]) -> io::Result<Found> {
    match fs::symlink_metadata(host_path(path)) {
        Ok(it) if it.is_dir() => Ok(Found::Folder),
        Ok(it) if it.is_file() => Ok(Found::File),
        // An earlier copy from a guest may have made it.
        Ok(it) if it.is_symlink() => {
            Err(refusal(path, "is a symbolic link; remove it, or add a / to copy into its folder"))
        }
        Ok(_) => Ok(Found::Other),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Found::Nothing),
        Err(cause) => Err(at(path)(cause)),
    }
}

/// Also returns where its links lead, which may be to nothing.
fn find_in_guest(guest: &Path, path: &[u8]) -> io::Result<(Found, Vec<u8>)> {
    let mut path = path.to_vec();
    for _ in 0..MOST_LINKS {
        let found = match files::read(guest, &Request::new(Job::Describe, &path))?.top().map(|top| top.kind) {
            Ok(Kind::Link(target)) => {
                path = if target.starts_with(b"/") { target } else { [split_last(&path).0, &target].concat() };
                continue;
            }
            Ok(Kind::Folder) => Found::Folder,
            Ok(Kind::File) => Found::File,
            Ok(_) => Found::Other,
            Err(cause) if cause.kind() == ErrorKind::NotFound => Found::Nothing,
            Err(cause) => return Err(cause),
        };
        return Ok((found, path));
    }
    Err(at(&path)(Errno::LOOP))
}

fn write(guest: &Path, folder: &[u8], send: impl FnOnce(&mut BufWriter<Transfer>) -> io::Result<()>) -> io::Result<()> {
    let transfer = Transfer::start(guest, &Request { follows_link: true, ..Request::new(Job::Write, folder) })?;
    let mut out = BufWriter::with_capacity(4 * PIECE, transfer);
    let (sent, flushed) = (send(&mut out), out.flush());
    sent.and(flushed).and(out.into_parts().0.finish())
}

fn copy_in(source: &[u8], instance: &Instance, destination: &[u8], options: &Cp) -> Result<()> {
    let failed = |cause| nabla_home::cannot("copy", host_path(source))(cause);
    let top = send::Top::open(source, options.follow_link).map_err(failed)?;
    let here = if source.starts_with(b"/") { Ok(Default::default()) } else { std::env::current_dir() };
    let whole = here.map_err(failed)?.join(host_path(source));
    // What an attempt has made there must not move the next.
    let mut first_look = None;
    files::reach(instance, Scope::WithMounts, OnEnd::Repeat, "copy to", |guest| {
        let look = first_look.take().map_or_else(|| find_in_guest(guest, destination), Ok)?;
        let (found, destination) = first_look.insert(look);
        let (folder, name) = place(name_of(whole.as_os_str().as_bytes()), top.is_folder(), destination, *found)?;
        write(guest, folder, |out| top.send(name, options.archive, out))
    })
}

/// The input is stored first, since it may come from a `cp` that has the same instance's layer.
fn unpack_input(instance: &Instance, folder: &[u8]) -> Result<()> {
    if io::stdin().is_terminal() {
        return Err(Error::NoArchive);
    }
    let failed = |cause: io::Error| Error::Files { action: "copy to", name: instance.name.clone(), cause };
    let in_input = |cause: archive::Error| failed(at(b"the standard input")(cause));
    let (input, scratch) = (io::stdin().as_fd().try_clone_to_owned().map_err(failed)?, nabla_image::scratch()?);
    let mut tar =
        archive::uncompressed(input.into(), &scratch, &Unpacking::quiet(LARGEST_ARCHIVE)).map_err(in_input)?;
    if tar.metadata().map_err(failed)?.len() == 0 {
        return Err(in_input(archive::Error::Empty));
    }
    files::reach(instance, Scope::WithMounts, OnEnd::Repeat, "copy to", |guest| {
        tar.rewind()?;
        write(guest, folder, |out| send::archive(&tar, out))
    })
}
