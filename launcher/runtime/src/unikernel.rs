//! Tells the loader about a unikernel and its devices.

use nabla_image::Image;
use nabla_spec::{BlockDevice, BlockSource, Source, Unikernel};
use tender_loader::{BlockOptions, Options};

use crate::source::{self, Files};
use crate::{Error, network};

pub fn describe(spec: &Unikernel, image: Option<Image>, options: &mut Options, files: &mut Files) -> Result<(), Error> {
    options.image = match &spec.source {
        Source::File(path) => path.shortest().into(),
        Source::Open(file) => files.borrow(file),
        Source::Image(name) => {
            let Image { name, file, config } = source::image(name, image)?;
            let Some(unikernel) = config.unikernel else { return Err(Error::NoUnikernel(name)) };
            files.hold(
                unikernel.copy_from(&file).map_err(|cause| Error::ReadImage { name: name.clone(), cause })?,
                &name,
            )
        }
    };
    options.arguments = spec.arguments.iter().map(|word| word.as_os_str().into()).collect();
    options.stack = spec.stack;
    options.fault_status = spec.fault_status;
    options.nets = spec.nets.iter().map(|net| network::tap(&net.name, &net.source, net.mac)).collect();
    options.blocks = spec.blocks.iter().map(|device| block(device, files)).collect();
    Ok(())
}

fn block(device: &BlockDevice, files: &mut Files) -> BlockOptions {
    let &BlockDevice { ref name, ref source, sector_size, read_only, uncached, direct } = device;
    let source = match source {
        BlockSource::File(path) => blk_client::Source::File(path.shortest().into()),
        BlockSource::Open(file) => blk_client::Source::File(files.borrow(file)),
        BlockSource::Volume(name) => blk_client::Source::Volume(name.clone()),
    };
    BlockOptions { device: blk_client::Device { name: name.clone(), source, sector_size, read_only, uncached }, direct }
}
