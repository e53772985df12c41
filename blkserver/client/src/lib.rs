//! Attaches a guest's block devices: files to a private server, volumes to the shared one.
//!
//! The modules also hold what the server, the reconnector and their clients have to agree on.

pub mod backing;
pub mod board;
pub mod control;
mod error;
pub mod flusher;
pub mod handover;
pub mod lock;
pub mod memory;
mod on_demand;
pub mod ring;
mod session;
mod sparse;

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use backing::Backing;
use board::Board;
use control::{Attach, Keep, PrivateDisk};
pub use error::Error;
use nabla_host::channel::Channel;
use nabla_host::process;
use nabla_host::text::Shown;
pub use on_demand::OnDemand;
use ring::Ends;
pub use session::Session;
pub use sparse::SparseFile;

/// How long a reconnector looks for a new server, unless [`PATIENCE_VARIABLE`] gives another number of seconds.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE_VARIABLE: &str = "SOLO5_BLKSERVER_TIMEOUT";
/// The arguments of a private server.
const PRIVATE: &[&str] = &["private"];
/// What a [`Source::Service`] claims, in sectors of one byte: enough for the longest request at any offset in use.
pub const SERVICE_CAPACITY: u64 = 1 << 32;

#[derive(Clone, Debug)]
pub enum Source {
    /// A file or a block device.
    File(PathBuf),
    Sparse(Arc<SparseFile>),
    /// A volume's file, on which Linux guests take turns. A [`Source::Keeper`] must follow.
    Shared(PathBuf),
    /// No disk, but the helper that takes the turns on the devices before it.
    Keeper,
    Volume(String),
    /// No disk, but a program that takes messages of any length over the ring, and ends with the guest.
    Service {
        program: PathBuf,
        arguments: Vec<OsString>,
    },
}

/// A block device as the command line asks for it.
#[derive(Clone, Debug)]
pub struct Device {
    /// Its name in the manifest, for messages.
    pub name: String,
    pub source: Source,
    /// By default, the smallest that the disk allows.
    pub sector_size: Option<u32>,
    pub read_only: bool,
    /// Bypasses the page cache for a file, as is always done for a block device.
    pub uncached: bool,
}

#[derive(Clone, Debug)]
pub struct Options {
    /// The folder that holds `solo5-blkserver`. The reconnector is in `../lib/solo5-nabla`.
    pub bin_dir: PathBuf,
    /// The shared server's socket; by default, [`control::default_socket`].
    pub socket: Option<PathBuf>,
}

impl Options {
    fn server(&self) -> PathBuf {
        self.bin_dir.join("solo5-blkserver")
    }
}

/// The guest's end of a device. All descriptors close on exec. The device is released when `wake` is closed.
#[derive(Debug)]
pub struct Attachment {
    /// A memfd of [`blk_ring::RING_SIZE`] bytes, which may be closed once it is mapped.
    pub ring: OwnedFd,
    pub kick: OwnedFd,
    pub wake: OwnedFd,
    pub capacity: u64,
    pub sector_size: u32,
}

impl Attachment {
    fn new(ends: &Ends, wake: OwnedFd, capacity: u64, sector_size: u32) -> Result<Self, Error> {
        let (ring, kick) = (ends.ring.try_clone().map_err(Error::Ring)?, ends.kick.try_clone().map_err(Error::Ring)?);
        Ok(Self { ring, kick, wake, capacity, sector_size })
    }
}

/// Attaches all of a guest's devices, in order. The calling process is taken to be the guest.
///
/// What this starts is no child of the caller, and ends when the attachments are closed. A service's comes with its
/// channel: it starts to serve once that has brought it the [guest's memory](memory::GuestMemory), or is dropped.
pub fn attach(devices: &[Device], options: &Options) -> Result<Vec<(Attachment, Option<Channel>)>, Error> {
    let (mut attachments, mut files, mut volumes) = (Vec::new(), Vec::new(), Vec::new());
    let mut boards = Vec::new();
    for device in devices {
        boards.push(join(device)?);
        let (ends, wake) = Ends::create().map_err(Error::Ring)?;
        let attachment = Attachment::new(&ends, wake, 0, 0)?;
        let mut service = None;
        let (capacity, sector_size) = match &device.source {
            Source::File(path) | Source::Shared(path) => {
                let Opened { backing: Backing { file, capacity, .. }, sector_size } =
                    open(device, path, boards.last().and_then(Option::as_ref))?;
                let label = Shown(path).to_string();
                files.push((
                    PrivateDisk { label, capacity, sector_size, read_only: device.read_only, is_temporary: false },
                    file.into(),
                    ends,
                ));
                (capacity, sector_size)
            }
            Source::Sparse(sparse) => {
                let (disk @ PrivateDisk { capacity, sector_size, .. }, file) = sparse.for_server(device.read_only)?;
                files.push((disk, file, ends));
                (capacity, sector_size)
            }
            Source::Service { program, arguments } => {
                let failed = |cause| Error::Start { program: program.clone(), cause };
                let channel = service.insert(process::spawn(program, arguments).map_err(failed)?);
                channel.send(&(), &ends.as_fds()).map_err(failed)?;
                (SERVICE_CAPACITY, 1)
            }
            Source::Keeper => {
                let program = options.bin_dir.join("../lib/solo5-nabla/keeper");
                start_keeper(&program, &ends, &boards).map_err(|cause| Error::Start { program, cause })?;
                (SERVICE_CAPACITY, 1)
            }
            Source::Volume(_) if device.uncached => return Err(Error::VolumeCache(device.name.clone())),
            Source::Volume(volume) => {
                let socket = control::socket_path(options.socket.as_deref());
                let request = Attach::new(volume, device.read_only, device.sector_size);
                let (server, granted) = control::attach(&socket, &request, &ends)?;
                let request = Attach { sector_size: Some(granted.sector_size), resume: Some(granted), ..request };
                volumes.push((Keep { socket: socket.into(), request, patience: patience()? }, server.into(), ends));
                (granted.capacity, granted.sector_size)
            }
        };
        attachments.push((Attachment { capacity, sector_size, ..attachment }, service));
    }
    hand_over(&options.server(), PRIVATE, &files)?;
    hand_over(&options.bin_dir.join("../lib/solo5-nabla/reconnector"), &[], &volumes)?;
    Ok(attachments)
}

/// A disk for direct mode, locked for as long as its descriptor is open.
#[derive(Debug)]
pub struct Direct {
    pub file: OwnedFd,
    pub capacity: u64,
    pub sector_size: u32,
}

/// Opens a file or device under the rules of [`attach`]. It goes through the page cache: a guest's buffers may have
/// any alignment.
pub fn open_direct(device: &Device) -> Result<Direct, Error> {
    let Source::File(path) = &device.source else { return Err(Error::DirectVolume(device.name.clone())) };
    if device.uncached {
        return Err(Error::DirectUncached(device.name.clone()));
    }
    let Opened { backing, sector_size } = open(device, path, None)?;
    backing.use_page_cache().map_err(|cause| Error::Open { path: path.clone(), cause })?;
    Ok(Direct { file: backing.file.into(), capacity: backing.capacity, sector_size })
}

struct Opened {
    backing: Backing,
    sector_size: u32,
}

fn naming_device(error: Error, device: &Device) -> Error {
    match error {
        Error::InUse { path, holder } => Error::InUseByGuest { path, holder, device: device.name.clone() },
        other => other,
    }
}

fn join(device: &Device) -> Result<Option<Board>, Error> {
    let Source::Shared(path) = &device.source else { return Ok(None) };
    Board::join(path, device.read_only).map_err(|error| naming_device(error, device))
}

fn start_keeper(program: &Path, ends: &Ends, boards: &[Option<Board>]) -> std::io::Result<()> {
    let channel = process::spawn(program, &[""; 0])?;
    channel.send(&(), &ends.as_fds())?;
    boards.iter().try_for_each(|board| match board {
        Some(board) => channel.send(&board.seat, &board.as_fds()),
        None => channel.send(&(), &[]),
    })
}

/// Without a board, it takes the whole disk.
fn open(device: &Device, path: &Path, board: Option<&Board>) -> Result<Opened, Error> {
    let backing = match board {
        Some(board) => Backing::of(&board.volume).map_err(|cause| Error::Open { path: path.into(), cause }),
        None => Backing::open(path, device.read_only, device.uncached).map_err(|error| naming_device(error, device)),
    }?;
    let sector_size = backing::choose_sector_size(device.sector_size, backing.alignment, backing.capacity)
        .map_err(|problem| Error::Geometry { path: path.into(), problem })?;
    Ok(Opened { backing, sector_size })
}

/// Starts `program`, if there is anything for it, and sends it each message with its descriptor and ring.
fn hand_over<T: serde::Serialize>(program: &Path, words: &[&str], work: &[(T, OwnedFd, Ends)]) -> Result<(), Error> {
    if work.is_empty() {
        return Ok(());
    }
    let failed = |cause| Error::Start { program: program.into(), cause };
    let channel = process::spawn(program, words).map_err(failed)?;
    work.iter().try_for_each(|(message, first, ends)| send_disk(&channel, message, first, ends)).map_err(failed)
}

fn send_disk(channel: &Channel, message: &impl serde::Serialize, first: &OwnedFd, ends: &Ends) -> std::io::Result<()> {
    let [ring, kick, wake] = ends.as_fds();
    channel.send(message, &[first.as_fd(), ring, kick, wake])
}

fn patience() -> Result<Duration, Error> {
    let Some(text) = std::env::var_os(PATIENCE_VARIABLE) else { return Ok(DEFAULT_PATIENCE) };
    let seconds = text.to_str().and_then(|text| text.parse::<u32>().ok());
    seconds.map(|seconds| Duration::from_secs(seconds.into())).ok_or(Error::Patience(text))
}
