//! Builds a message for stderr, without `core::fmt`, which is larger than the rest of the core.

use crate::host;

pub struct Text {
    bytes: [u8; 1024],
    length: usize,
}

impl Text {
    pub fn new() -> Self {
        Self { bytes: [0; 1024], length: 0 }
    }

    #[inline(never)]
    fn add_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        for byte in bytes {
            if self.length >= self.bytes.len() {
                self.print();
            }
            self.bytes[self.length] = *byte;
            self.length += 1;
        }
        self
    }

    pub fn add(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.add_bytes(text.as_ref())
    }

    #[inline(never)]
    fn number(&mut self, value: u64, base: u64, width: u32) -> &mut Self {
        if value >= base || width > 1 {
            self.number(value / base, base, width.saturating_sub(1));
        }
        self.add([b"0123456789abcdef"[host::index(value % base)]])
    }

    pub fn decimal(&mut self, value: u64) -> &mut Self {
        self.number(value, 10, 1)
    }

    pub fn address(&mut self, value: u64) -> &mut Self {
        self.add("0x").number(value, 16, 1)
    }

    pub fn word(&mut self, value: u64) -> &mut Self {
        self.number(value, 16, 16)
    }

    pub fn print(&mut self) {
        _ = host::write_all(host::STDERR, &self.bytes[..self.length]);
        self.length = 0;
    }
}
