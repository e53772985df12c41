//! A stored image in the form of the OCI image specification. The same image always gives the same bytes.

use std::time::{Duration, UNIX_EPOCH};

use nabla_image::Image;
use serde_json::{Value, json};

use super::layer::Layer;
use crate::archive::Digest;
use crate::{Error, Result};

/// The end of the year 9999, after which RFC 3339 has no dates.
const LATEST: u64 = 253_402_300_799;
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

pub struct Blobs {
    /// The store keeps only the sum of an image's layers.
    pub layer: Layer,
    pub config: Document,
    pub manifest: Document,
}

pub struct Document {
    media_type: &'static str,
    pub text: String,
    pub digest: Digest,
}

fn descriptor(media_type: &str, digest: &Digest, size: u64) -> Value {
    json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": size})
}

impl Document {
    fn new(media_type: &'static str, value: &Value) -> Self {
        let text = value.to_string();
        Self { media_type, digest: Digest::of(text.as_bytes()), text }
    }

    pub fn descriptor(&self) -> Value {
        descriptor(self.media_type, &self.digest, self.text.len() as u64)
    }
}

impl Blobs {
    pub fn of(Image { name, file, config }: &Image) -> Result<Self> {
        let layer = Layer::of(file).map_err(|cause| Error::Root { name: name.clone(), cause })?;
        let created =
            humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(config.created.min(LATEST))).to_string();
        let settings = json!({
            "architecture": "amd64",
            "os": "linux",
            "created": created,
            "config": config.for_docker(),
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", layer.digest)]},
            "history": [{"created": created, "created_by": "solo5-nabla"}],
        });
        let config = Document::new("application/vnd.oci.image.config.v1+json", &settings);
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": config.descriptor(),
            "layers": [descriptor("application/vnd.oci.image.layer.v1.tar", &layer.digest, layer.size)],
        });
        Ok(Self { layer, config, manifest: Document::new(MANIFEST_TYPE, &manifest) })
    }
}
