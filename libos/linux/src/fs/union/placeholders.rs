//! The empty folders and files that the library OS makes at the start, such as mount points. They stay in memory, so
//! that they don't count as writes, until a program changes one. It then becomes an ordinary file of the layer.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;

use super::FIRST_PLACEHOLDER;
use crate::Result;
use crate::fs::Context;
use crate::fs::attributes::Kind;
use crate::fs::filesystem::{FileSystem, Ino, Name, NewNode};
use crate::fs::tmpfs::MemoryFs;
use crate::sched::{Lock, Parallel};

pub struct Placeholder {
    pub ino: Ino,
    pub kind: Kind,
    /// Where it was made.
    pub directory: Ino,
    pub name: Box<[u8]>,
}

pub struct Placeholders {
    /// Has their attributes, under their numbers less [`FIRST_PLACEHOLDER`].
    pub nodes: MemoryFs,
    /// There are few. Those that have gone to the layer stay here, so that each keeps its place in a listing.
    all: Lock<Vec<Rc<Placeholder>>>,
}

impl Placeholders {
    pub fn new(cx: &Context) -> Self {
        Self { nodes: MemoryFs::empty(0, cx), all: Lock::default() }
    }

    pub fn add(&self, Name { directory, name }: Name, node: &NewNode, cx: &mut Context) -> Result<Ino> {
        let unique = self.all.read(cx).len().to_le_bytes();
        let ino =
            FIRST_PLACEHOLDER + self.nodes.create(Name { directory: self.nodes.root(), name: &unique }, node, cx)?;
        self.all.write(cx).push(Rc::new(Placeholder { ino, kind: node.kind, directory, name: name.into() }));
        Ok(ino)
    }

    pub fn get(&self, ino: Ino) -> Option<Rc<Placeholder>> {
        self.all.inspect(move |all| all.iter().find(|it| it.ino == ino).cloned())
    }

    pub fn peek_within<'a>(&'a self, directory: Ino, cx: &'a Parallel) -> impl Iterator<Item = &'a Placeholder> {
        self.all.peek(cx).iter().map(|it| &**it).filter(move |it| it.directory == directory)
    }

    pub fn within(&self, directory: Ino) -> Vec<Rc<Placeholder>> {
        self.all.inspect(move |all| all.iter().filter(|it| it.directory == directory).cloned().collect())
    }
}
