//! The messages with which the guest dies. They need no heap.

use core::fmt::{self, Display, Write};

use solo5_abi::{linux, nabla};

use crate::tender::{exit, hypercall};

struct Stderr;

impl Write for Stderr {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let (address, length) = (text.as_ptr() as u64, text.len() as u64);
        hypercall(linux::call::STREAM_WRITE, [2, address, length, 0])
            .or_else(|_| hypercall(nabla::call::CONSOLE_WRITE, [address, length, 0, 0]))
            .map_or(Err(fmt::Error), |_| Ok(()))
    }
}

pub fn die(why: impl Display, status: u8) -> ! {
    _ = writeln!(Stderr, "solo5-nabla: {why}");
    exit(status)
}

#[cfg(not(test))]
const _: () = {
    #[panic_handler]
    fn panic(info: &core::panic::PanicInfo) -> ! {
        if crate::heap::is_exhausted() {
            die("the guest was killed: its memory is used up; raise its memory limit", 137);
        }
        die(format_args!("the library OS has a bug: {info}"), 255)
    }

    // The prebuilt `core` and `alloc` refer to these two, though nothing ever unwinds.
    #[unsafe(no_mangle)]
    extern "C" fn rust_eh_personality() {}

    #[unsafe(export_name = "_Unwind_Resume")]
    extern "C" fn resume_unwinding() {}
};
