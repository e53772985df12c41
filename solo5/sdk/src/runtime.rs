//! What [`entry!`](crate::entry) expands to: start-up, the allocator and the panic handler.

use alloc::boxed::Box;
use alloc::string::String;
use core::alloc::{GlobalAlloc, Layout};
use core::ffi::CStr;
use core::fmt::Display;
use core::panic::PanicInfo;

use talc::TalcCell;
use talc::source::Manual;

use crate::println;
pub use crate::sys::StartInfo;

/// What the main function is given.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    /// The arguments, joined by spaces. Bytes that aren't UTF-8 are replaced.
    pub command_line: &'static str,
    /// How many bytes the allocator has.
    pub heap_size: usize,
}

/// What a main function may return.
pub trait Outcome {
    fn status(self) -> u8;
}

impl Outcome for () {
    fn status(self) -> u8 {
        0
    }
}

impl Outcome for u8 {
    fn status(self) -> u8 {
        self
    }
}

impl<T: Outcome, E: Display> Outcome for Result<T, E> {
    fn status(self) -> u8 {
        self.map(T::status).unwrap_or_else(|error| {
            println!("{error}");
            1
        })
    }
}

/// Allocates from memory that it is [given](Self::add).
pub struct Heap(TalcCell<Manual>);

// SAFETY: a guest has one thread, and nothing interrupts it.
unsafe impl Sync for Heap {}

impl Heap {
    /// # Safety
    /// Only for use inside a guest.
    pub const unsafe fn empty() -> Self {
        Self(TalcCell::new(Manual))
    }

    /// # Safety
    /// The memory is writable, and from now on nothing else uses it.
    pub unsafe fn add(&self, start: *mut u8, size: usize) {
        // SAFETY: as the caller promised. A heap too small to claim makes the first allocation fail, which says so.
        unsafe { self.0.claim(start, size) };
    }
}

// SAFETY: each call goes unchanged to an allocator.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the same contract.
        unsafe { self.0.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the same contract.
        unsafe { self.0.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the same contract.
        unsafe { self.0.realloc(pointer, layout, size) }
    }
}

/// The global allocator: the main program's heap, or that of the domain which is running.
#[cfg(feature = "domains")]
pub use crate::domain::heap::Heaps as Allocator;
#[cfg(not(feature = "domains"))]
pub use Heap as Allocator;

/// # Safety
/// Called once, with what the bindings passed to `solo5_app_main`.
pub unsafe fn start<T: Outcome>(heap: &Heap, info: &StartInfo, main: fn(Start) -> T) -> i32 {
    // SAFETY: the heap is the application's, and the command line is a C string.
    let command_line = unsafe {
        heap.add(info.heap_start, info.heap_size);
        CStr::from_ptr(info.cmdline)
    };
    let command_line = Box::leak(String::from_utf8_lossy(command_line.to_bytes()).into());
    main(Start { command_line, heap_size: info.heap_size }).status().into()
}

pub fn panic(info: &PanicInfo) -> ! {
    println!("Solo5: ABORT: {info}");
    crate::exit(255)
}

/// Makes a `fn(Start) -> T` the guest's main function, and supplies the allocator and the panic handler.
///
/// `T` is `()`, a `u8` exit status, or a `Result` of either, whose error is printed and gives status 1.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        #[cfg(not(test))]
        const _: () = {
            #[global_allocator]
            // SAFETY: this macro makes the program a guest.
            static HEAP: $crate::runtime::Allocator = unsafe { $crate::runtime::Allocator::empty() };

            #[unsafe(no_mangle)]
            unsafe extern "C" fn solo5_app_main(info: &$crate::runtime::StartInfo) -> i32 {
                // SAFETY: the bindings call this once.
                unsafe { $crate::runtime::start(&HEAP, info, $main) }
            }

            $crate::panic_handler!();
        };

        // Keeps the guest's code in use when its unit tests run on the host.
        #[cfg(test)]
        const _: fn($crate::Start) = |start| _ = $main(start);
    };
}

/// The part of [`entry!`] that a static library inside a C guest needs: a panic is printed, and ends the guest.
#[macro_export]
macro_rules! panic_handler {
    () => {
        #[panic_handler]
        fn panic(info: &::core::panic::PanicInfo) -> ! {
            $crate::runtime::panic(info)
        }

        // The prebuilt `core` and `alloc` refer to these two, though nothing ever unwinds.
        #[unsafe(no_mangle)]
        extern "C" fn rust_eh_personality() {}

        #[unsafe(no_mangle)]
        extern "C" fn _Unwind_Resume() -> ! {
            $crate::exit(255)
        }
    };
}
