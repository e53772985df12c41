//! Work that is finished even if the command is interrupted, as what Docker's daemon was asked for is.

use std::os::unix::net::UnixStream;

use nabla_host::descriptors::release_streams;
use nabla_host::process;

use crate::Error;
use crate::instance::Instance;
use crate::message::Message;

pub struct DetachedTask {
    name: String,
    answer: UnixStream,
}

/// The socket on which the task answers. A process that it forks must drop its copy, or the command may wait for that one too.
pub type ReplySocket = Option<UnixStream>;

impl DetachedTask {
    /// Does `work` in a process of its own. This one must have one thread.
    pub fn start(instance: &Instance, work: impl FnOnce(&mut ReplySocket) -> Result<(), Error>) -> Result<Self, Error> {
        let (answer, theirs) = UnixStream::pair().map_err(instance.cannot("stop"))?;
        let mut reply = Some(theirs);
        let serve = || {
            let outcome = release_streams().map_err(instance.cannot("stop")).and_then(|()| work(&mut reply));
            let message = outcome.map_or_else(|error| Message::Failed(error.to_string()), |()| Message::Ended(0));
            _ = reply.as_ref().map(|reply| message.send(reply));
        };
        process::fork_orphan(serve).map_err(instance.cannot("stop"))?;
        Ok(Self { name: instance.name.clone(), answer })
    }

    pub fn finish(self) -> Result<(), Error> {
        match Message::read(&self.answer) {
            Ok(Message::Ended(_)) => Ok(()),
            Ok(Message::Failed(message)) => Err(Error::Remote { message }),
            _ => Err(Error::TaskKilled(self.name)),
        }
    }
}
