//! Work that is finished even if the command is interrupted, as what Docker's daemon was asked for is.

use std::os::unix::net::UnixStream;

use launcher::Error;

use crate::instance::Instance;
use crate::message::Message;
use crate::process;

pub struct Errand {
    name: String,
    answer: UnixStream,
}

/// On which the worker answers. A process that it forks must drop its copy, or the command may wait for that one too.
pub type Line = Option<UnixStream>;

impl Errand {
    /// Does `work` in a process of its own. This one must have one thread.
    pub fn start(instance: &Instance, work: impl FnOnce(&mut Line) -> Result<(), Error>) -> Result<Self, Error> {
        let (answer, theirs) = UnixStream::pair().map_err(instance.cannot("stop"))?;
        let mut line = Some(theirs);
        let serve = || {
            let outcome = process::close_streams().map_err(instance.cannot("stop")).and_then(|()| work(&mut line));
            let message = outcome.map_or_else(|error| Message::Failed(error.to_string()), |()| Message::Ended(0));
            _ = line.as_ref().map(|line| message.send(line));
        };
        process::fork_orphan(serve).map_err(instance.cannot("stop"))?;
        Ok(Self { name: instance.name.clone(), answer })
    }

    pub fn finish(self) -> Result<(), Error> {
        match Message::read(&self.answer) {
            Ok(Message::Ended(_)) => Ok(()),
            Ok(Message::Failed(why)) => Err(why.into()),
            _ => Err(format!("the process that was stopping {} was killed; try again", self.name).into()),
        }
    }
}
