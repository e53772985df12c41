//! Reads and writes the guest's files for the host, as [`libos_launch::files`] describes.
//!
//! A thread of the library OS's own does the work, as root. So it needs no process, and no program in the image.

mod channel;
mod reading;
mod writing;

use alloc::rc::Rc;
use alloc::vec::Vec;

use libos_launch::exec::FromGuest;
use libos_launch::files::{Failure, Job, Request};
use linux_raw_sys::general::{MS_NOATIME, MS_RDONLY};

use self::channel::Channel;
use super::Session;
use crate::fs::dentry::Dentry;
use crate::fs::mounts::Mount;
use crate::fs::walk::{Caller, Links, Path};
use crate::tty::Context;
use crate::{Errno, Result, fs, sched, task};

/// A guest that is ending closes its disks, so neither a failure nor a success then says anything about the files.
const CUT_OFF: FromGuest = FromGuest::Ended(1);

impl Session {
    /// `root` is that of the image's file system, wherever the programs may have moved it.
    pub fn transfer(self: &Rc<Self>, root: Rc<Dentry>, cx: &Context) {
        let session = self.clone();
        let started = Request::decode(&self.request.take())
            .or(Err(Errno::EPROTO))
            .and_then(|request| sched::spawn(cx, move |cx| serve(&session, &request, root, cx)));
        if let Err(error) = started {
            self.send(FromGuest::Refused(&Failure { error: error.0.into(), path: b"/".into() }.encode()));
        }
    }
}

fn serve(session: &Session, request: &Request, root: Rc<Dentry>, cx: &mut Context) {
    if task::is_shutting_down(cx) {
        return session.send(CUT_OFF);
    }
    if request.pauses {
        task::pause::begin(cx);
    }
    let (mut channel, mut path) = (Channel::new(session), Vec::new());
    let outcome = work(request, root, &mut channel, &mut path, cx).and_then(|()| channel.flush(cx));
    if request.pauses {
        task::pause::end(cx);
    }
    _ = match outcome {
        _ if task::is_shutting_down(cx) => channel.send(CUT_OFF, cx),
        Ok(()) => channel.send(FromGuest::Ended(0), cx),
        Err(error) => {
            let slash = if path.is_empty() || request.path.ends_with(b"/") { &b""[..] } else { b"/" };
            let path = [&request.path[..], slash, &path].concat();
            channel.send(FromGuest::Refused(&Failure { error: error.0.into(), path }.encode()), cx)
        }
    };
}

/// After a failure, `path` leads from the request's to the file that failed.
fn work(
    request: &Request,
    root: Rc<Dentry>,
    channel: &mut Channel,
    path: &mut Vec<u8>,
    cx: &mut Context,
) -> Result<()> {
    fs::invalidate_host_cache(cx);
    let top = if matches!(request.job, Job::Describe | Job::Read | Job::Write) {
        let links = if request.follows_link { Links::Follow } else { Links::Keep };
        Caller::system(cx).resolve(&Path::new(&request.path, cx)?, links, cx)?
    } else {
        // Nothing is mounted on a new mount.
        Mount::new(root, MS_RDONLY | MS_NOATIME, cx).root_entry()
    };
    match request.job {
        Job::Write => writing::write(top, channel, path, cx),
        job => reading::read(top, job, channel, path, cx),
    }
}
