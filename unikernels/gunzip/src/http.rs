//! Just enough HTTP: one request on each connection, with its length given.

use alloc::format;
use alloc::vec::Vec;
use core::convert::Infallible;

use solo5_tcp::{Connection, Server};

/// With its head.
const MAX_REQUEST: usize = 1 << 20;
pub const MEMORY_PER_CLIENT: usize = 8 << 20;

pub struct Request<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub body: &'a [u8],
}

pub struct Response {
    pub status: &'static str,
    pub body: Vec<u8>,
}

impl Response {
    pub fn text(status: &'static str, line: &str) -> Self {
        Self { status, body: format!("{line}\n").into() }
    }

    fn encode(&self) -> Vec<u8> {
        let (status, length) = (self.status, self.body.len());
        let head = format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
        [head.as_bytes(), &self.body].concat()
    }
}

/// `None` until the request is whole.
fn respond(bytes: &[u8], answer: impl FnOnce(Request) -> Response) -> Option<Response> {
    let too_large = || Response::text("413 Content Too Large", "a request has at most 1 MiB");
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Request::new(&mut headers);
    let start = match head.parse(bytes) {
        Ok(httparse::Status::Complete(start)) => start,
        Ok(httparse::Status::Partial) => return (bytes.len() > MAX_REQUEST).then(too_large),
        Err(error) => return Some(Response::text("400 Bad Request", &format!("{error}"))),
    };
    let header = |name| head.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name)).map(|it| it.value);
    let length = str::from_utf8(header("Content-Length").unwrap_or(b"0")).ok().and_then(|it| it.parse::<usize>().ok());
    let Some(length) = length.filter(|_| header("Transfer-Encoding").is_none()) else {
        return Some(Response::text("411 Length Required", "give a Content-Length"));
    };
    if start.saturating_add(length) > MAX_REQUEST {
        return Some(too_large());
    }
    Some(answer(Request { method: head.method?, path: head.path?, body: bytes.get(start..start + length)? }))
}

struct Client {
    connection: Connection,
    request: Vec<u8>,
    response: Option<Vec<u8>>,
    sent: usize,
}

impl Client {
    /// Returns whether the connection is done with.
    fn advance(&mut self, network: &mut Server, answer: impl FnOnce(Request) -> Response) -> bool {
        if self.response.is_none() && network.has_unread(&self.connection) {
            let mut keep = |bytes: &[u8]| {
                self.request.extend_from_slice(bytes);
                bytes.len()
            };
            while network.read(&self.connection, &mut keep) > 0 {}
            self.response = respond(&self.request, answer).as_ref().map(Response::encode);
        }
        let Some(response) = &self.response else { return !network.may_read(&self.connection) };
        self.sent += network.write(&self.connection, &response[self.sent..]);
        self.sent == response.len() || !network.may_write(&self.connection)
    }
}

pub fn serve(mut network: Server, mut answer: impl FnMut(Request) -> Response) -> solo5::Result<Infallible> {
    let mut clients = Vec::new();
    loop {
        network.receive()?;
        while let Some(connection) = network.accept() {
            clients.push(Client { connection, request: Vec::new(), response: None, sent: 0 });
        }
        let done = clients.extract_if(.., |client| client.advance(&mut network, &mut answer));
        for client in done.collect::<Vec<_>>() {
            network.close(client.connection);
        }
        network.transmit();
        solo5::time::wait(network.deadline());
    }
}
