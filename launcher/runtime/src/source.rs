//! Gives the loader a path for each of a guest's files.

use std::fs::File;
use std::path::{Path, PathBuf};

use nabla_host::descriptors;
use nabla_image::{Image, Name};
use nabla_spec::OpenFile;
use tender_loader::Layer;

use crate::{Error, LoaderError};

/// The files whose paths would mean nothing to the user.
#[derive(Default)]
pub struct Files {
    open: Vec<File>,
    names: Vec<(PathBuf, String)>,
}

/// `open` is that image, if the caller has it.
pub fn image(name: &str, open: Option<Image>) -> Result<Image, nabla_image::Error> {
    open.map_or_else(
        || {
            let name = Name::require(name.as_ref())?;
            Image::open(name.clone())?.ok_or(nabla_image::Error::NoSuchName(name))
        },
        Ok,
    )
}

impl Files {
    pub fn call(&mut self, path: PathBuf, name: String) -> PathBuf {
        self.names.push((path.clone(), name));
        path
    }

    /// The file stays open until the guest starts.
    pub fn hold(&mut self, file: File, image: &Name) -> PathBuf {
        let path = self.call(descriptors::path(&file), format!("the image {image}"));
        self.open.push(file);
        path
    }

    /// Those in which its root has data. They stay open too, since the image may be removed before the guest starts.
    pub fn layers(&mut self, image: &Image) -> Result<Vec<Layer>, nabla_image::Error> {
        let mut layers = Vec::new();
        for (name, place) in image.layers().iter().filter_map(|it| Some((&it.name, it.place.clone()?))) {
            let called = format!("a layer of the image {} (load or pull it again)", image.name);
            let file = image.open_layer(name)?;
            layers.push(Layer { path: self.call(descriptors::path(&file), called), place });
            self.open.push(file);
        }
        Ok(layers)
    }

    pub fn borrow(&mut self, OpenFile { descriptor, name }: &OpenFile) -> PathBuf {
        self.call(Path::new(descriptors::FOLDER).join(descriptor.to_string()), name.clone())
    }

    pub fn explain(&self, cause: tender_loader::Error) -> Error {
        LoaderError { cause: cause.into(), names: self.names.clone() }.into()
    }
}
