//! A stored image in the form of the OCI image specification. The same image always gives the same bytes.

use nabla_image::Image;
use serde_json::{Value, json};

use crate::archive::Digest;
use crate::layers::{self, LayerFile};
use crate::{Error, Result};

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

pub struct Blobs {
    pub layers: Vec<LayerFile>,
    pub config: Document,
    pub manifest: Document,
}

pub struct Document {
    media_type: &'static str,
    pub text: Vec<u8>,
    pub digest: Digest,
}

fn descriptor(media_type: &str, digest: &Digest, size: u64) -> Value {
    json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": size})
}

impl Document {
    fn new(media_type: &'static str, text: Vec<u8>) -> Self {
        Self { media_type, digest: Digest::of(&text), text }
    }

    pub fn descriptor(&self) -> Value {
        descriptor(self.media_type, &self.digest, self.text.len() as u64)
    }
}

impl Blobs {
    pub fn of(image: &Image) -> Result<Self> {
        let (config, layers) =
            layers::of_image(image).map_err(|cause| Error::Root { name: image.name.clone(), cause })?;
        Ok(Self::new(config, layers))
    }

    pub fn new(config: Vec<u8>, layers: Vec<LayerFile>) -> Self {
        let config = Document::new("application/vnd.oci.image.config.v1+json", config);
        let layer = |it: &LayerFile| descriptor("application/vnd.oci.image.layer.v1.tar", &it.digest, it.size);
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": config.descriptor(),
            "layers": layers.iter().map(layer).collect::<Value>(),
        });
        Self { layers, config, manifest: Document::new(MANIFEST_TYPE, manifest.to_string().into()) }
    }
}
