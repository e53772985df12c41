//! The C file that defines a guest's manifest note. It includes no header, so any toolchain's compiler takes it.

use std::mem::offset_of;

use solo5_abi::manifest::{self, Entry, Header};
use solo5_abi::note;

use crate::manifest::{Kind, Manifest};

pub fn render(manifest: &Manifest) -> String {
    let devices = manifest.devices.iter().map(|device| match device.kind {
        Kind::Block => (device.name.as_str(), manifest::KIND_BLOCK),
        Kind::Net => (device.name.as_str(), manifest::KIND_NET),
    });
    let entries: Vec<String> = std::iter::once(("", manifest::KIND_RESERVED))
        .chain(devices)
        .map(|(name, kind)| format!("        {{\"{name}\", {kind:#x}, {{0}}}},"))
        .collect();
    let count = entries.len();
    format!(
        r#"/* Made by solo5-elftool gen-manifest. Edit the manifest.json, not this file. */

struct solo5_manifest_note {{
    unsigned owner_size, content_size, type;
    char owner[8];
    unsigned padding, version, count;
    struct {{
        char name[{name_size}];
        unsigned kind;
        char filled_in_by_the_tender[{rest_size}];
    }} entries[{count}];
}};

extern const struct solo5_manifest_note __solo5_mft1_note;

__attribute__((used, aligned(4), section(".note.solo5.manifest")))
const struct solo5_manifest_note __solo5_mft1_note = {{
    {owner_size}, {content_size}, {note_type:#x}, "Solo5", 0, {version}, {count},
    {{
{entries}
    }}
}};
"#,
        name_size = offset_of!(Entry, kind),
        rest_size = size_of::<Entry>() - offset_of!(Entry, properties),
        owner_size = note::OWNER_SIZE,
        content_size = note::MANIFEST_PADDING + size_of::<Header>() + count * size_of::<Entry>(),
        note_type = note::MANIFEST_TYPE,
        version = manifest::VERSION,
        entries = entries.join("\n"),
    )
}
