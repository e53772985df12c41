//! Makes an ext4 volume on the shared storage server. It attaches as a guest would.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use blk_client::control::{self, Attach, Reply, Request, Settings};
use blk_client::ring::Ends;
use blk_client::{Attachment, Session};
use nabla_host::progress::Meter;
use nabla_spec::size::MIN_VOLUME;
use rustix::fs::{SeekFrom, seek};

use crate::ext4::{self, BLOCK};
use crate::{Error, NewVolume, files};

/// The server sets a volume's whole size aside.
const DEFAULT_SIZE: u64 = 1 << 30;
const CHUNK: usize = 1 << 20;

pub fn make_if_new(socket: &Path, name: &str, new: &NewVolume) -> Result<(), Error> {
    let failed = |cause: io::Error| Error::Prepare { name: name.into(), cause };
    if !exists(socket, name)? {
        create(socket, name, new.size.unwrap_or(DEFAULT_SIZE))?;
    }
    if ext4::starts(&Disk::attach(socket, name, true)?.first_block().map_err(failed)?) {
        return Ok(());
    }
    let mut disk = Disk::attach(socket, name, false)?;
    let first = disk.first_block().map_err(failed)?;
    if ext4::starts(&first) {
        return Ok(());
    }
    if disk.size < MIN_VOLUME {
        return Err(Error::TooSmall(name.into()));
    }
    if first != ext4::unfinished() && !disk.is_blank().map_err(failed)? {
        return Err(Error::OtherData(name.into()));
    }
    let file = files::unnamed()?;
    ext4::make(&file, disk.size, new, name, false)?;
    disk.fill_from(&file).map_err(failed)
}

pub fn exists(socket: &Path, name: &str) -> Result<bool, Error> {
    let server = control::ask(socket, &Request::Status, &[])?;
    let mut found = false;
    while let Reply::Volume(volume) = control::reply(&server)? {
        found |= volume.name == name;
    }
    Ok(found)
}

fn create(socket: &Path, name: &str, size: u64) -> Result<(), Error> {
    let request = Request::Create { volume: name.into(), size, ram: false, settings: Settings::default() };
    let server = control::ask(socket, &request, &[])?;
    server.set_timeout(None).map_err(blk_client::Error::Conversation)?;
    let mut meter = Meter::new("cleared");
    while let Reply::Progress { done, total } = control::reply(&server)? {
        meter.show(done, total);
    }
    Ok(())
}

struct Disk {
    session: Session,
    size: u64,
}

impl Disk {
    fn attach(socket: &Path, name: &str, read_only: bool) -> Result<Self, blk_client::Error> {
        let (ends, wake) = Ends::create().map_err(blk_client::Error::Ring)?;
        let (_, grant) = control::attach(socket, &Attach::new(name, read_only, None), &ends)?;
        let (capacity, sector_size) = (grant.capacity, grant.sector_size);
        let session = Session::new(Attachment { ring: ends.ring, kick: ends.kick, wake, capacity, sector_size });
        Ok(Self { session: session.map_err(blk_client::Error::Ring)?, size: capacity })
    }

    fn first_block(&mut self) -> io::Result<[u8; BLOCK]> {
        let mut block = [0; BLOCK];
        self.session.read(0, &mut block).map(|()| block)
    }

    fn is_blank(&mut self) -> io::Result<bool> {
        let (mut meter, mut buffer, zeroes) = (Meter::new("checked"), vec![0; CHUNK], vec![0; CHUNK]);
        for offset in (0..self.size).step_by(CHUNK) {
            meter.show(offset, self.size);
            self.session.read(offset, chunk(&mut buffer, self.size - offset))?;
            if buffer != zeroes {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Copies all but the holes of `source`, its first block last.
    fn fill_from(&mut self, source: &File) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK];
        self.session.write(0, &ext4::unfinished())?;
        self.session.flush()?;
        let (mut meter, mut offset) = (Meter::new("formatted"), BLOCK as u64);
        while offset < self.size {
            let start = match seek(source, SeekFrom::Data(offset)) {
                Err(rustix::io::Errno::NXIO) => break,
                start => start?,
            };
            let end = seek(source, SeekFrom::Hole(start))?.next_multiple_of(BLOCK as u64).min(self.size);
            let start = start - start % BLOCK as u64;
            let data = chunk(&mut buffer, end - start);
            source.read_exact_at(data, start)?;
            self.session.write(start, data)?;
            offset = start + data.len() as u64;
            meter.show(offset, self.size);
        }
        self.session.flush()?;
        source.read_exact_at(&mut buffer[..BLOCK], 0)?;
        self.session.write(0, &buffer[..BLOCK])?;
        self.session.flush()
    }
}

fn chunk(buffer: &mut [u8], most: u64) -> &mut [u8] {
    let length = buffer.len().min(usize::try_from(most).unwrap_or(usize::MAX));
    &mut buffer[..length]
}
