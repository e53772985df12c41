//! Builds the report without `core::fmt`, which is larger than the whole core.

use tender_plan::report::LONGEST_NAME;

pub struct Text {
    bytes: [u8; LONGEST_NAME + 2048],
    length: usize,
}

impl Text {
    pub const EMPTY: Self = Self { bytes: [0; _], length: 0 };

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    #[inline(never)]
    fn add_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        for (place, byte) in self.bytes.iter_mut().skip(self.length).zip(bytes) {
            *place = *byte;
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
        self.add([b"0123456789abcdef"[((value % base) & 0xf) as usize]])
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
}
