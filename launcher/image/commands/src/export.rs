//! `solo5-nabla export`.

use std::io::{self, BufWriter, Seek, Write};

use libos_launch::files::{Job, Request};
use nabla_image_cli::Export;
use nabla_instances::events;
use nabla_instances::files::{OnEnd, Scope};
use nabla_instances::store::Store;

use crate::Result;
use crate::files::{self, TarStream};
use crate::output::Destination;

pub fn export(Export { output, instance }: &Export) -> Result<()> {
    let (destination, instance) = (Destination::new(output.as_deref())?, Store::new()?.find(instance)?);
    destination.write(|mut file| {
        let on_end = if destination.is_stream { OnEnd::Fail } else { OnEnd::Repeat };
        files::reach(&instance, Scope::Root, on_end, "export", |guest| {
            if on_end == OnEnd::Repeat {
                file.set_len(0).and_then(|()| file.rewind())?;
            }
            let mut members = files::read(guest, &Request::new(Job::ReadRoot, b"/"))?;
            let mut out = BufWriter::with_capacity(1 << 17, file);
            io::copy(&mut TarStream::named(b"", members.top()?, members)?, &mut out)?;
            out.flush()
        })
    })?;
    events::note(&instance, "export", &[]);
    Ok(())
}
