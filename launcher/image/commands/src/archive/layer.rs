//! Lays one layer after another over a tree. No name in a layer ever reaches the host's file system.

use std::collections::{BTreeMap, BTreeSet};

use nabla_pack::{Content, Extent, Id, LONGEST_NAME, Node, Tree};

use super::components;
use super::error::{BadMember, Result};
use super::tar::{Kind, Member};

pub const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// As in Linux.
const MOST_LINKS: usize = 40;
/// For names and attributes: about four million files.
const MOST_MEMORY: usize = 1 << 30;
const NODE_COST: usize = 200;

#[derive(Default)]
pub struct Root {
    pub tree: Tree,
    /// The names that the present layer has written or passed through. Its whiteouts spare them, in any order.
    written: BTreeMap<Id, BTreeSet<Vec<u8>>>,
    /// The folders in which nothing of an earlier layer is left.
    cleared: BTreeSet<Id>,
    memory: usize,
}

/// Follows a path, with links kept inside the root. `step` finds a name in a folder.
fn walk<T: AsRef<Tree>, E: From<BadMember>>(
    state: &mut T,
    names: &[&[u8]],
    mut step: impl FnMut(&mut T, Id, &[u8]) -> Result<Id, E>,
) -> Result<Id, E> {
    let mut ahead: Vec<Vec<u8>> = names.iter().rev().map(|name| name.to_vec()).collect();
    let (mut trail, mut links) = (Vec::new(), 0);
    while let Some(name) = ahead.pop() {
        match &name[..] {
            b"" | b"." => {}
            b".." => _ = trail.pop(),
            name => {
                let id = step(state, trail.last().copied().unwrap_or(Tree::ROOT), name)?;
                let Content::Link(target) = &state.as_ref()[id].content else {
                    trail.push(id);
                    continue;
                };
                links += 1;
                if links > MOST_LINKS {
                    return Err(BadMember::LinkLoop.into());
                }
                trail.truncate(if target.starts_with(b"/") { 0 } else { trail.len() });
                ahead.extend(target.rsplit(|byte| *byte == b'/').map(Into::into));
            }
        }
    }
    Ok(trail.last().copied().unwrap_or(Tree::ROOT))
}

impl AsRef<Tree> for Root {
    fn as_ref(&self) -> &Tree {
        &self.tree
    }
}

impl Root {
    pub fn start_layer(&mut self) {
        self.written.clear();
        self.cleared.clear();
    }

    pub fn add(&mut self, Member { path, kind, attributes, .. }: Member, extent: Extent) -> Result<(), BadMember> {
        let names = components(&path).ok_or(BadMember::OutsideRoot)?;
        let Some((&name, parents)) = names.split_last() else {
            if kind == Kind::Folder {
                self.tree[Tree::ROOT].attributes = attributes;
            }
            return Ok(());
        };
        if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            self.white_out(parents, (name != OPAQUE).then_some(hidden));
            return Ok(());
        }
        self.charge(attributes.extended.iter().map(|(key, value)| 64 + key.len() + value.len()).sum())?;
        let folder = walk(self, parents, Self::pass_through)?;
        let content = match kind {
            Kind::Folder => match self.tree.child(folder, name).filter(|id| self.tree.entries(*id).is_some()) {
                Some(id) => {
                    self.tree[id].attributes = attributes;
                    return self.mark(folder, name);
                }
                None => Content::Folder(BTreeMap::new()),
            },
            Kind::HardLink(target) => {
                let id = self.original(&target).ok_or(BadMember::HardLink(target))?;
                self.tree.link(folder, name, id);
                return self.mark(folder, name);
            }
            Kind::File => Content::File(extent),
            Kind::Link(target) => self.charge(target.len()).map(|()| Content::Link(target))?,
            Kind::CharacterDevice(major, minor) => Content::CharacterDevice(major, minor),
            Kind::BlockDevice(major, minor) => Content::BlockDevice(major, minor),
            Kind::Pipe => Content::Pipe,
        };
        self.create(folder, name, Node { attributes, content }).map(drop)
    }

    fn locate(&self, names: &[&[u8]]) -> Option<Id> {
        walk(&mut &*self, names, |root, folder, name| root.tree.child(folder, name).ok_or(None)).ok()
    }

    fn original(&self, target: &[u8]) -> Option<Id> {
        let names = components(target)?;
        let (name, parents) = names.split_last()?;
        self.tree.child(self.locate(parents)?, name).filter(|id| self.tree.entries(*id).is_none())
    }

    fn charge(&mut self, bytes: usize) -> Result<(), BadMember> {
        self.memory += bytes;
        if self.memory <= MOST_MEMORY { Ok(()) } else { Err(BadMember::TooManyNames) }
    }

    fn mark(&mut self, folder: Id, name: &[u8]) -> Result<(), BadMember> {
        if name.len() > LONGEST_NAME {
            return Err(BadMember::LongName);
        }
        let is_new = self.written.entry(folder).or_default().insert(name.into());
        self.charge(if is_new { 32 + name.len() } else { 0 })
    }

    fn create(&mut self, folder: Id, name: &[u8], node: Node) -> Result<Id, BadMember> {
        self.mark(folder, name)?;
        self.charge(NODE_COST)?;
        Ok(self.tree.add(folder, name, node))
    }

    /// A layer needn't list the folders above its files.
    fn pass_through(&mut self, folder: Id, name: &[u8]) -> Result<Id, BadMember> {
        let leads_on = |id: &Id| matches!(self.tree[*id].content, Content::Folder(_) | Content::Link(_));
        match self.tree.child(folder, name).filter(leads_on) {
            Some(id) => self.mark(folder, name).map(|()| id),
            None => self.create(folder, name, Node::folder(0o755)),
        }
    }

    /// Hides one name of the earlier layers, or all in a folder. It follows no link: where a layer has replaced a folder
    /// by one, some tools still list what the folder held.
    fn white_out(&mut self, parents: &[&[u8]], name: Option<&[u8]>) {
        let Some(folder) = parents.iter().try_fold(Tree::ROOT, |folder, name| self.tree.child(folder, name)) else {
            return;
        };
        let mut to_clear = match name {
            None => vec![folder],
            Some(name) if self.written.get(&folder).is_some_and(|names| names.contains(name)) => {
                self.tree.child(folder, name).into_iter().collect()
            }
            Some(name) => {
                self.tree.entries_mut(folder).and_then(|entries| entries.remove(name));
                return;
            }
        };
        while let Some(folder) = to_clear.pop() {
            if let Some(entries) = self.tree.entries_mut(folder)
                && self.cleared.insert(folder)
            {
                entries.retain(|name, _| self.written.get(&folder).is_some_and(|names| names.contains(name)));
                to_clear.extend(entries.values());
            }
        }
    }
}

#[cfg(test)]
mod tests;
