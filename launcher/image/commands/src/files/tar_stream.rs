//! A guest's files as a tar stream.

use std::io::{self, Cursor, Read};

use libos_launch::files::Change;

use super::{Members, split};
use crate::archive::tar::{Kind, Member};
use crate::archive::{Error, WHITEOUT, shown, writing};

pub struct TarStream<R> {
    members: Members<R>,
    /// What the top is called. With none, the top is left out.
    name: Vec<u8>,
    /// A file that was deleted gets a whiteout, so no other may look like one.
    is_layer: bool,
    /// What comes before the present member's data.
    headers: Cursor<Vec<u8>>,
    size: u64,
    has_ended: bool,
}

impl<R: Read> TarStream<R> {
    /// `top` has been taken from `members`.
    pub fn named(name: &[u8], top: Member, members: Members<R>) -> io::Result<Self> {
        let mut stream = Self { name: name.into(), is_layer: false, ..Self::layer(members) };
        stream.add(top, Change::Added).map(|()| stream)
    }

    pub fn layer(members: Members<R>) -> Self {
        Self { members, name: Vec::new(), is_layer: true, headers: Cursor::default(), size: 0, has_ended: false }
    }

    fn whole(&self, path: &[u8]) -> Vec<u8> {
        let slash = if self.name.is_empty() || path.is_empty() { &b""[..] } else { b"/" };
        [&self.name, slash, path].concat()
    }

    fn add(&mut self, mut member: Member, change: Change) -> io::Result<()> {
        let name = split(&member.path).1;
        if self.is_layer && name.starts_with(WHITEOUT) {
            return Err(Error::Whiteout(member.path).into());
        }
        if member.attributes.extended.keys().any(|name| name.contains(&b'=')) {
            let path = shown(&member.path);
            return Err(io::Error::other(format!("tar has no form for an attribute of {path}, whose name has a =")));
        }
        if self.is_layer && change == Change::Deleted {
            member.path = [&member.path[..member.path.len() - name.len()], WHITEOUT, name].concat();
        }
        if let Kind::HardLink(target) = &mut member.kind {
            *target = self.whole(target);
        }
        (member.path, self.size) = (self.whole(&member.path), member.size);
        match member.kind {
            Kind::Folder if member.path.is_empty() && !self.is_layer => Ok(()),
            Kind::Folder => writing::headers(self.headers.get_mut(), &member),
            _ if member.path.is_empty() => Err(io::Error::other("it is no folder")),
            _ => writing::headers(self.headers.get_mut(), &member),
        }
    }
}

impl<R: Read> Read for TarStream<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match (&mut self.headers).chain(&mut self.members).read(buffer)? {
                0 if !self.has_ended && !buffer.is_empty() => {}
                count => return Ok(count),
            }
            self.headers = Cursor::new(writing::padding(self.size).into());
            if let Some((member, change)) = self.members.next()? {
                self.add(member, change)?;
            } else {
                self.headers.get_mut().extend(writing::END);
                self.has_ended = true;
            }
        }
    }
}
