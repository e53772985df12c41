//! Gives a Linux guest the disk for its writable layer.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use blk_client::{Device, Source};
use nabla_spec::Linux;
use nabla_volume::layer::Layer;
use tender_loader::BlockOptions;

use crate::Error;

const DEVICE: &str = "layer";

#[derive(Clone, Copy)]
pub struct WantedLayer {
    size: Option<u64>,
}

impl WantedLayer {
    /// None if the root is read-only.
    pub fn of(spec: &Linux) -> Option<Self> {
        (!spec.read_only_root).then_some(Self { size: spec.layer_size })
    }

    /// Without a `file`, it ends with the guest.
    pub fn open(self, file: Option<&Path>, image_id: &str) -> Result<(BlockOptions, libos_launch::Layer), Error> {
        let Layer { disk, host_free } =
            file.map_or_else(|| Layer::temporary(self.size), |path| Layer::open(path, self.size))?;
        let (is_blank, is_temporary) = (disk.is_blank, disk.is_temporary);
        let settings =
            libos_launch::Layer { device: DEVICE.into(), image: image_id.into(), is_blank, is_temporary, host_free };
        Ok((block(Source::Sparse(Arc::new(disk))), settings))
    }

    /// Stands for the device in the rules.
    pub fn future_device(self) -> BlockOptions {
        block(Source::File(PathBuf::new()))
    }
}

fn block(source: Source) -> BlockOptions {
    let device = Device { name: DEVICE.into(), source, sector_size: None, read_only: false, uncached: false };
    BlockOptions { device, direct: false }
}
