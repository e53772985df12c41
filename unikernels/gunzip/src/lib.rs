//! A web server that unpacks gzip data with a buggy C library, beside a secret. docs/domains.md shows it at work.

#![no_std]

extern crate alloc;

mod http;

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::hint::black_box;

use solo5::domain::Domain;
use solo5::{Net, Start, println};
use solo5_tcp::{Config, Server};

use http::{Request, Response};

const MAX_UNPACKED: usize = 1 << 20;

#[solo5::domain(stack = 64 << 10, heap = 4 << 20)]
static ZLIB: Domain;

unsafe extern "C" {
    fn unpack(input: *const u8, size: u32, output: *mut u8) -> isize;
}

/// `aim` plays an attacker who has already won inside zlib, and can choose where it writes.
#[solo5::inside(ZLIB, retries = 0)]
fn gunzip(packed: &[u8], aim: Option<usize>) -> Option<Vec<u8>> {
    let mut output = vec![0; MAX_UNPACKED];
    let target = aim.map_or(output.as_mut_ptr(), |address| address as *mut u8);
    // SAFETY: it isn't safe. That is what the domain is for.
    let length = unsafe { unpack(packed.as_ptr(), packed.len().try_into().ok()?, target) };
    output.truncate(length.try_into().ok()?);
    Some(output)
}

solo5::entry!(main);

fn main(start: Start) -> Result<(), String> {
    let mut config = Config::new(80);
    for option in start.command_line.split_whitespace() {
        config.apply(option).map_err(|expected| format!("gunzip: bad option {option:?}: {expected}"))?;
    }
    config.max_connections = config.max_connections.min(start.heap_size / http::MEMORY_PER_CLIENT).max(1);
    let net = Net::acquire("service").map_err(|error| format!("gunzip: service: {error}"))?;

    let mut secret = vec![0; 4096];
    solo5::entropy(&mut secret);
    let original = secret.clone();
    let answer = |Request { method, path, body }: Request| match (method, path) {
        ("POST", "/") => unpacked(body, None),
        ("POST", "/attack") => unpacked(body, Some(secret.as_mut_ptr() as usize)),
        ("GET", "/secret") if *black_box(&secret) == original => Response::text("200 OK", "the secret is intact"),
        ("GET", "/secret") => Response::text("200 OK", "the secret has been overwritten"),
        _ => Response::text("404 Not Found", "POST gzip data to / or /attack, or GET /secret"),
    };
    let network = Server::new(net, config);
    println!("gunzip: ready on {}", config.address());
    let Err(error) = http::serve(network, answer);
    Err(format!("gunzip: the network device has failed: {error}"))
}

fn unpacked(packed: &[u8], aim: Option<usize>) -> Response {
    match gunzip(packed, aim) {
        Ok(Some(body)) => Response { status: "200 OK", body },
        Ok(None) => Response::text("400 Bad Request", "that isn't gzip data"),
        Err(error) => Response::text("500 Internal Server Error", &format!("zlib: {error}")),
    }
}
