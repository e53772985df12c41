//! [`solo5_tcp`] for C. `os/tcp_stubs.c` declares these functions.

use alloc::boxed::Box;
use alloc::ffi::CString;
use alloc::format;
use alloc::string::{String, ToString};
use core::ffi::{CStr, c_char};
use core::slice;

use solo5::Net;
use solo5_tcp::{Config, Connection, Server};

/// What a read or a write returns in place of a count.
const WOULD_WAIT: isize = -1;
const RESET: isize = -2;

/// The heap to have for each connection: its buffers, and what the application and its collector need beside them.
const HEAP_PER_CONNECTION: usize = 512 << 10;

fn start(device: &str, port: u16, options: &str) -> Result<(Server, Config), String> {
    let mut config = Config::new(port);
    config.max_connections = config.max_connections.min(crate::heap::size() / HEAP_PER_CONNECTION);
    for option in options.split_whitespace() {
        config.apply(option).map_err(|expected| format!("{option:?}: {expected}"))?;
    }
    let net = Net::acquire(device).map_err(|error| format!("{device:?}: {error}"))?;
    Ok((Server::new(net, config), config))
}

/// Tells `report` the new server's address, or why there is none.
#[unsafe(no_mangle)]
unsafe extern "C" fn native_tcp_start(
    device: *const c_char,
    port: u16,
    options: *const c_char,
    report: &mut *mut c_char,
) -> Option<Box<Server>> {
    // SAFETY: both are C strings.
    let (device, options) = unsafe { (CStr::from_ptr(device), CStr::from_ptr(options)) };
    let (server, text) = match start(&device.to_string_lossy(), port, &options.to_string_lossy()) {
        Ok((server, config)) => (Some(Box::new(server)), config.address().to_string()),
        Err(cause) => (None, cause),
    };
    *report = CString::new(text).unwrap_or_default().into_raw();
    server
}

#[unsafe(no_mangle)]
unsafe extern "C" fn native_tcp_free_report(report: *mut c_char) {
    // SAFETY: it came from `native_tcp_start`.
    drop(unsafe { CString::from_raw(report) });
}

#[unsafe(no_mangle)]
extern "C" fn native_tcp_receive(server: &mut Server) -> bool {
    server.receive().is_ok()
}

/// Returns when it is next due, in nanoseconds, or `u64::MAX`.
#[unsafe(no_mangle)]
extern "C" fn native_tcp_transmit(server: &mut Server) -> u64 {
    server.transmit();
    server.deadline().and_then(|deadline| deadline.as_nanos().try_into().ok()).unwrap_or(u64::MAX)
}

#[unsafe(no_mangle)]
extern "C" fn native_tcp_accept(server: &mut Server) -> Option<Box<Connection>> {
    server.accept().map(Box::new)
}

/// Returns 0 at the end of the stream. `room` isn't 0.
#[unsafe(no_mangle)]
unsafe extern "C" fn native_tcp_read(server: &mut Server, connection: &Connection, to: *mut u8, room: usize) -> isize {
    let count = server.read(connection, |bytes| {
        let count = bytes.len().min(room);
        // SAFETY: the caller's buffer is writable for `room` bytes.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), count) };
        count
    });
    match count {
        0 if server.may_read(connection) => WOULD_WAIT,
        0 if !server.may_write(connection) => RESET,
        _ => count.cast_signed(),
    }
}

/// `size` isn't 0.
#[unsafe(no_mangle)]
unsafe extern "C" fn native_tcp_write(
    server: &mut Server,
    connection: &Connection,
    from: *const u8,
    size: usize,
) -> isize {
    // SAFETY: the caller's buffer is readable for `size` bytes.
    match server.write(connection, unsafe { slice::from_raw_parts(from, size) }) {
        0 if server.may_write(connection) => WOULD_WAIT,
        0 => RESET,
        count => count.cast_signed(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn native_tcp_close(server: &mut Server, connection: Box<Connection>, abort: bool) {
    if abort { server.abort(*connection) } else { server.close(*connection) }
}
