//! Import and export. They attach as a guest would, so they take their turn and keep to the volume's limits, and the
//! server never opens a user's file.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use blk_client::backing::Backing;
use blk_client::control::{self, Attach, Grant, Request, Settings};
use blk_client::ring::Ends;
use blk_client::{Attachment, Session};
use nabla_host::descriptors;
use nabla_host::progress::Meter;
use nabla_host::text::Size;
use rustix::fs::{AtFlags, CWD, linkat};

use super::status::Status;
use super::volume::change;
use crate::store::format::sync_folder_of;
use crate::to_usize;

const CHUNK: usize = 1 << 20;
/// A new volume's size is rounded up to this, which suits every disk.
const ROUNDING: u64 = 4096;

pub fn import(socket: &Path, volume: &str, path: &Path) -> Result<()> {
    let source = Backing::open(path, true, false)?;
    source.use_page_cache()?;
    ensure!(source.capacity != 0, "{} is empty; there is nothing to import", path.display());
    let is_new = !Status::fetch(socket)?.volumes.iter().any(|known| known.name == volume);
    if is_new {
        let size = source.capacity.next_multiple_of(ROUNDING);
        change(
            socket,
            &Request::Create { volume: volume.to_owned(), size, ram: false, settings: Settings::default() },
        )?;
    }
    let result = copy_in(socket, volume, &source, is_new).with_context(|| format!("can't import {}", path.display()));
    if is_new && result.is_err() {
        // The first error is the one to show.
        let _ = change(socket, &Request::Remove { volume: volume.to_owned() });
    }
    result
}

fn copy_in(socket: &Path, volume: &str, source: &Backing, is_blank: bool) -> Result<()> {
    let (mut session, grant) = attach(socket, volume, false)?;
    let (size, room) = (source.capacity, grant.capacity);
    ensure!(size <= room, "it has {}, and volume '{volume}' only {}; resize the volume", Size(size), Size(room));
    in_chunks("imported", size, |offset, length, buffer| {
        let sectors = &mut buffer[..length.next_multiple_of(grant.sector_size as usize)];
        if sectors.len() > length {
            session.read(offset, sectors).context("can't read the volume")?;
        }
        source.file.read_exact_at(&mut sectors[..length], offset)?;
        if is_blank && is_zero(sectors) {
            Ok(())
        } else {
            session.write(offset, sectors).context("can't write the volume")
        }
    })?;
    session.flush().context("can't flush the volume")
}

pub fn export(socket: &Path, volume: &str, path: &Path, force: bool) -> Result<()> {
    let shown = path.display();
    // The lock keeps a store, or a disk that a guest is using, from being replaced.
    let _replaced = match fs::symlink_metadata(path) {
        Ok(found) => {
            ensure!(found.is_file(), "{shown} exists, and is no plain file; choose another name");
            ensure!(force, "{shown} exists; add --force to replace it");
            Some(Backing::open(path, false, false)?)
        }
        Err(_) => None,
    };
    let (mut session, grant) = attach(socket, volume, true)?;
    write_whole(path, |file| {
        file.set_len(grant.capacity)?;
        in_chunks("exported", grant.capacity, |offset, length, buffer| {
            let chunk = &mut buffer[..length];
            session.read(offset, chunk).context("can't read the volume")?;
            Ok(if is_zero(chunk) { Ok(()) } else { file.write_all_at(chunk, offset) }?)
        })
    })
    .with_context(|| format!("can't export to {shown}"))
}

/// `path` gets all of what `fill` writes, or stays as it was.
fn write_whole(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let path = std::path::absolute(path)?;
    let temporary = path.with_file_name(format!(".export-{}", std::process::id()));
    let mut options = File::options();
    options.write(true).mode(0o600);
    // A file without a name leaves nothing behind if this is killed, but not every file system has them.
    let nameless = options.clone().custom_flags(libc::O_TMPFILE).open(path.with_file_name("."));
    let is_nameless = nameless.is_ok();
    let file = nameless.or_else(|_| options.create_new(true).open(&temporary))?;
    let finish = || -> Result<()> {
        fill(&file)?;
        file.sync_all()?;
        if is_nameless {
            linkat(CWD, descriptors::path(&file), CWD, &temporary, AtFlags::SYMLINK_FOLLOW)?;
        }
        fs::rename(&temporary, &path)?;
        sync_folder_of(&path)
    };
    finish().inspect_err(|_| drop(fs::remove_file(&temporary)))
}

fn attach(socket: &Path, volume: &str, read_only: bool) -> Result<(Session, Grant)> {
    let (ends, wake) = Ends::create()?;
    let (_, grant) = control::attach(socket, &Attach::new(volume, read_only, None), &ends)?;
    let Grant { capacity, sector_size, .. } = grant;
    Ok((Session::new(Attachment { ring: ends.ring, kick: ends.kick, wake, capacity, sector_size })?, grant))
}

/// Calls `copy` with each chunk's offset and length, and a buffer.
fn in_chunks(verb: &'static str, size: u64, mut copy: impl FnMut(u64, usize, &mut [u8]) -> Result<()>) -> Result<()> {
    let (mut meter, mut buffer) = (Meter::new(verb), vec![0; CHUNK]);
    (0..size).step_by(CHUNK).try_for_each(|offset| {
        meter.show(offset, size);
        copy(offset, CHUNK.min(to_usize(size - offset)), &mut buffer)
    })
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(512).all(|sector| sector.iter().fold(0, |seen, byte| seen | byte) == 0)
}
