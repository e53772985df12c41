//! Network devices: a tap that exists, or a descriptor from the caller.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use rustix::fs::{FileType, OFlags, fcntl_getfl, fcntl_setfl, fstat};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::sockopt::socket_type;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use solo5_abi::linux::OFFLOAD_HEADER;

use crate::plan::random;
use crate::{Error, NetOptions, NetSource, Options, Wire};

const PATIENCE: Duration = Duration::from_millis(500);
const DEFAULT_MTU: u16 = 1500;

pub struct Net {
    pub descriptor: OwnedFd,
    pub mac: [u8; 6],
    pub mtu: u16,
    pub wire: Wire,
    pub held: Option<OwnedFd>,
}

pub fn borrow(descriptor: RawFd) -> BorrowedFd<'static> {
    // SAFETY: nothing in this process closes it, and if it isn't open the calls on it fail.
    unsafe { BorrowedFd::borrow_raw(descriptor) }
}

/// Checks each `@FD` before we open anything that could take its number, and keeps it from the programs that we start.
pub fn claim_inherited(options: &Options) -> Result<(), Error> {
    for net in &options.nets {
        let NetSource::Inherited(descriptor) = net.source else { continue };
        let refuse = |problem| Err(Error::Descriptor { name: net.name.clone(), descriptor, problem });
        match fstat(borrow(descriptor)).map(|status| FileType::from_raw_mode(status.st_mode)) {
            Err(_) => return refuse("it isn't open"),
            Ok(_) if descriptor == 1 || descriptor == 2 => return refuse("it is the console"),
            Ok(FileType::Socket) if socket_type(borrow(descriptor))? == SocketType::STREAM => {
                return refuse("a stream socket runs frames together; pass a SOCK_SEQPACKET or SOCK_DGRAM one");
            }
            Ok(FileType::Socket) => {}
            Ok(FileType::CharacterDevice) if is_tap(borrow(descriptor)) => {}
            Ok(_) => return refuse("it is neither a tap nor a socket"),
        }
        fcntl_setfd(borrow(descriptor), FdFlags::CLOEXEC)?;
    }
    Ok(())
}

/// A macvtap answers too.
fn is_tap(descriptor: BorrowedFd) -> bool {
    interface_request(descriptor, libc::TUNGETIFF, "", 0).is_ok_and(|flags| flags & libc::IFF_TAP != 0)
}

impl Net {
    /// Only a tap can have `offloads`.
    pub fn attach(options: &NetOptions, offloads: bool) -> Result<Self, Error> {
        let ((descriptor, mtu), wire) = match &options.source {
            NetSource::Tap(name) => {
                (open_tap(name, offloads)?, if offloads { Wire::TapWithOffloads } else { Wire::Tap })
            }
            NetSource::Prepared { descriptor, mtu, wire, .. } => {
                ((borrow(*descriptor).try_clone_to_owned()?, *mtu), *wire)
            }
            NetSource::Inherited(number) => {
                let descriptor = borrow(*number).try_clone_to_owned()?;
                fcntl_setfl(&descriptor, fcntl_getfl(&descriptor)? | OFlags::NONBLOCK)?;
                ((descriptor, DEFAULT_MTU), Wire::Tap)
            }
        };
        let mac = match options.mac {
            Some(mac) if mac != [0; 6] => mac,
            _ => {
                let mut mac = random::<6>()?;
                // Unicast, and locally administered.
                mac[0] = mac[0] & !1 | 2;
                mac
            }
        };
        let held = if let NetSource::Prepared { held, .. } = options.source { held } else { None };
        let held = held.map(|held| borrow(held).try_clone_to_owned()).transpose()?;
        Ok(Self { descriptor, mac, mtu, wire, held })
    }
}

/// Also returns its MTU.
pub fn open_tap(name: &str, offloads: bool) -> Result<(OwnedFd, u16), Error> {
    let failed = |cause: io::Error| match cause.raw_os_error() {
        Some(libc::ENODEV) => Error::NoTap(name.into()),
        Some(libc::EBUSY) => Error::TapBusy(name.into()),
        Some(libc::EINVAL) => Error::NotATap(name.into()),
        _ => Error::Tap { name: name.into(), cause },
    };
    // Asking first keeps TUNSETIFF from making a tap out of a mistyped name.
    let socket = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let flags = interface_request(&socket, libc::SIOCGIFFLAGS, name, 0).map_err(failed)?;
    if flags & libc::IFF_UP == 0 {
        return Err(Error::TapDown(name.into()));
    }
    let mtu = interface_request(&socket, libc::SIOCGIFMTU, name, 0).map_err(failed)?;
    // The last guest's network server takes a moment to notice that guest's end.
    let (start, is_busy) = (Instant::now(), |cause: &io::Error| cause.raw_os_error() == Some(libc::EBUSY));
    let tap = loop {
        match make_tap(name, offloads) {
            Err(cause) if is_busy(&cause) && start.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(5)),
            outcome => break outcome.map_err(failed)?,
        }
    };
    Ok((tap, u16::try_from(mtu).unwrap_or(u16::MAX)))
}

/// Opens the tap of that name. If there is none, it makes one that lasts as long as the descriptor.
pub fn make_tap(name: &str, offloads: bool) -> io::Result<OwnedFd> {
    let tap = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | if offloads { libc::IFF_VNET_HDR } else { 0 };
    interface_request(&tap, libc::TUNSETIFF, name, flags)?;
    // Both settings outlive whoever had the tap before.
    let features = if offloads { libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 } else { 0 };
    let header = OFFLOAD_HEADER;
    // SAFETY: the first takes a number, and the second reads an int.
    if unsafe {
        libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(features)) != 0
            || offloads && libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const header) != 0
    } {
        return Err(io::Error::last_os_error());
    }
    Ok(tap.into())
}

/// Makes a request whose `struct ifreq` holds a name and a number, and returns the number.
fn interface_request(on: impl AsFd, request: libc::c_ulong, name: &str, value: i32) -> io::Result<i32> {
    #[repr(C, align(8))]
    struct Request([u8; libc::IFNAMSIZ], i32, [u8; 20]);
    const { assert!(size_of::<Request>() == size_of::<libc::ifreq>()) };

    let mut argument = Request([0; libc::IFNAMSIZ], value, [0; 20]);
    let room = argument.0[..libc::IFNAMSIZ - 1].get_mut(..name.len());
    room.ok_or(io::Error::from_raw_os_error(libc::ENODEV))?.copy_from_slice(name.as_bytes());
    // SAFETY: each of our requests uses just that structure.
    match unsafe { libc::ioctl(on.as_fd().as_raw_fd(), request, &raw mut argument) } {
        0 => Ok(argument.1),
        _ => Err(io::Error::last_os_error()),
    }
}
