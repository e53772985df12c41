//! The two ELF notes that make a file a Solo5 unikernel. Each is alone in its own `PT_NOTE`.

/// The owner of both notes, padded as it is in the file.
pub const OWNER: [u8; 8] = *b"Solo5\0\0\0";
/// `n_namesz` of both notes.
pub const OWNER_SIZE: u32 = 6;

/// `n_type` of `.note.solo5.abi`. It holds four `u32`: target, version and two zeroes.
pub const ABI_TYPE: u32 = u32::from_le_bytes(*b"ABI1");
/// `n_descsz` of the ABI note.
pub const ABI_SIZE: usize = 16;

/// `n_type` of `.note.solo5.manifest`. It holds [`MANIFEST_PADDING`] bytes, then the manifest.
pub const MANIFEST_TYPE: u32 = u32::from_le_bytes(*b"MFT1");
/// Aligns the manifest to 8 bytes, and is counted in `n_descsz`.
pub const MANIFEST_PADDING: usize = 4;

/// The tender that an image was linked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Target {
    Hvt = 1,
    Spt = 2,
    Virtio = 3,
    Muen = 4,
    Genode = 5,
    Xen = 6,
    /// Far from Solo5's own numbers, which count up.
    Nabla = 0x4e41,
}

impl Target {
    pub fn from_number(number: u32) -> Option<Self> {
        use Target::{Genode, Hvt, Muen, Nabla, Spt, Virtio, Xen};
        [Hvt, Spt, Virtio, Muen, Genode, Xen, Nabla].into_iter().find(|target| *target as u32 == number)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Hvt => "hvt",
            Self::Spt => "spt",
            Self::Virtio => "virtio",
            Self::Muen => "muen",
            Self::Genode => "genode",
            Self::Xen => "xen",
            Self::Nabla => "nabla",
        }
    }
}
