//! The context: how a function reaches the kernel, and its proof that it may block.

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::cell::Cell;
use core::ptr::NonNull;

use solo5_abi::cores::MOST_CORES;

use super::vcpu::{ForkHandoff, LockState, Vcpu};
use super::{State, Thread};
use crate::platform::{Machine, Platform, arch};

/// The running thread's access to the scheduler and the platform. Each layer above wraps it in a context of its own.
///
/// There is one for each stack, and it can't be copied. `&Context` lets a function take [locks](super::Lock), and
/// `&mut Context` lets it block.
#[repr(transparent)]
pub struct Context(KernelRef);

/// What an object keeps if its destructor, or a callback from another crate, needs a context.
#[derive(Clone, Copy)]
pub struct KernelRef(NonNull<State>);

/// The kernel as far up as one layer. A pointer to the whole is a pointer to each lower part too.
#[repr(C)]
pub struct Layered<Below, Own> {
    pub below: Below,
    pub own: Own,
}

/// The context of a layer. [`layer!`] makes one.
///
/// # Safety
/// It is a transparent wrapper of [`Context`].
pub unsafe trait Layer: Sized {
    /// The state of this layer and of all below it.
    type Kernel: 'static;

    #[inline]
    fn base(&self) -> &Context {
        // SAFETY: the trait's promise.
        unsafe { &*core::ptr::from_ref(self).cast() }
    }

    #[inline]
    fn base_mut(&mut self) -> &mut Context {
        // SAFETY: the trait's promise.
        unsafe { &mut *core::ptr::from_mut(self).cast() }
    }

    #[inline]
    fn from_base(cx: &Context) -> &Self {
        // SAFETY: the trait's promise. Every context leads to a kernel that has all layers: see `Context::start`.
        unsafe { &*core::ptr::from_ref(cx).cast() }
    }

    #[inline]
    fn from_base_mut(cx: &mut Context) -> &mut Self {
        // SAFETY: as above.
        unsafe { &mut *core::ptr::from_mut(cx).cast() }
    }
}

// SAFETY: it is the same type.
unsafe impl Layer for Context {
    type Kernel = State;
}

/// `layer!(Context over fs::Context, with net: State)` defines a layer's context, which dereferences to the one below,
/// and has a method `net()` for the layer's state.
macro_rules! layer {
    ($(#[$doc:meta])* $name:ident over $below:ty, with $accessor:ident: $state:ty) => {
        $(#[$doc])*
        #[repr(transparent)]
        pub struct $name($below);

        // SAFETY: it is a transparent wrapper of a layer.
        unsafe impl $crate::sched::Layer for $name {
            type Kernel = $crate::sched::Layered<<$below as $crate::sched::Layer>::Kernel, $state>;
        }

        impl core::ops::Deref for $name {
            type Target = $below;

            #[inline]
            fn deref(&self) -> &$below {
                &self.0
            }
        }

        impl core::ops::DerefMut for $name {
            #[inline]
            fn deref_mut(&mut self) -> &mut $below {
                &mut self.0
            }
        }

        impl $name {
            #[inline]
            pub fn $accessor(&self) -> &'static $state {
                &$crate::sched::Context::state_of(self).own
            }

            /// For a method of this layer that a lower one calls through a trait.
            #[inline]
            #[allow(dead_code, reason = "not every layer is called from below")]
            pub(super) fn of(cx: &$crate::sched::Context) -> &Self {
                $crate::sched::Layer::from_base(cx)
            }

            #[inline]
            #[allow(dead_code, reason = "not every layer is called from below")]
            pub(super) fn of_mut(cx: &mut $crate::sched::Context) -> &mut Self {
                $crate::sched::Layer::from_base_mut(cx)
            }
        }
    };
}
pub(crate) use layer;

/// A `&'static` value of which each host process has its own at the same address, as has each unit test. It holds
/// nothing counted, since a fork copies it and a kill loses it. The type has a `const fn new`.
macro_rules! process_local {
    ($type:ty) => {{
        #[cfg(not(test))]
        {
            struct Locked($type);
            // SAFETY: only the kernel lock's holder changes it, and the handler of a signal doesn't come here.
            unsafe impl Sync for Locked {}
            static VALUE: Locked = Locked(<$type>::new());
            &VALUE.0
        }
        #[cfg(test)]
        {
            thread_local!(static VALUE: &'static $type = Box::leak(Box::new(<$type>::new())));
            VALUE.with(|value| *value)
        }
    }};
}
pub(crate) use process_local;

/// What each host process has for itself.
pub(super) struct Local {
    kernel: Cell<Option<KernelRef>>,
    /// That of its virtual processors which holds the kernel lock, or did last.
    pub vcpu: Cell<Option<&'static Vcpu>>,
    pub lock_state: LockState,
    pub fork_handoff: ForkHandoff,
    /// By number. Each is set before that one starts.
    pub vcpus: [Cell<Option<&'static Vcpu>>; MOST_CORES as usize],
}

impl Local {
    const fn new() -> Self {
        Self {
            kernel: Cell::new(None),
            vcpu: Cell::new(None),
            lock_state: LockState::new(),
            fork_handoff: ForkHandoff::new(),
            vcpus: [const { Cell::new(None) }; _],
        }
    }

    #[inline]
    pub fn get() -> &'static Self {
        process_local!(Local)
    }
}

impl Context {
    /// Moves the kernel to the heap, which all of a guest's processes share, and returns the first stack's context.
    ///
    /// # Safety
    /// `Top` is the highest layer, and this is called once.
    pub(crate) unsafe fn start<Top: Layer>(kernel: Top::Kernel) -> Self {
        let kernel = KernelRef(NonNull::from(Box::leak(Box::new(kernel))).cast());
        Local::get().kernel.set(Some(kernel));
        let cx = Self(kernel);
        super::vcpu::start_first(&cx);
        cx
    }

    /// For an entry point from assembly.
    ///
    /// # Safety
    /// No other context of this stack is in use, so no guard of a lock lives on it.
    #[inline]
    pub(crate) unsafe fn at_entry() -> Self {
        Self(Local::get().kernel.get().expect("the kernel is made first"))
    }

    #[inline]
    pub(crate) fn state_of<C: Layer>(cx: &C) -> &'static C::Kernel {
        // SAFETY: `start` leaked a kernel of the highest layer, which begins with that of each lower one.
        unsafe { cx.base().0.0.cast().as_ref() }
    }

    #[inline]
    pub(crate) fn sched(&self) -> &'static State {
        Self::state_of(self)
    }

    #[inline]
    pub fn platform(&self) -> &'static dyn Platform {
        self.sched().platform
    }

    #[inline]
    pub fn machine(&self) -> &'static Machine {
        &self.sched().machine
    }

    #[inline]
    pub fn kernel_ref(&self) -> KernelRef {
        self.0
    }

    #[inline]
    pub(super) fn local(&self) -> &'static Local {
        Local::get()
    }

    /// The one that this thread runs on, until it blocks.
    #[inline]
    pub(crate) fn vcpu(&self) -> &Vcpu {
        self.local().vcpu.get().expect("the kernel is made first")
    }

    /// The same, for a caller that doesn't hold the kernel lock.
    #[inline]
    pub(crate) fn own_vcpu(&self) -> &'static Vcpu {
        self.local().vcpus[arch::core_number()].get().expect("it has been started")
    }

    /// The thread that runs. For a driver or a timer, it is whichever ran last.
    #[inline]
    pub(crate) fn current(&self) -> Rc<Thread> {
        self.vcpu().current.get().expect("a thread is running")
    }

    /// Whether this host process holds the current thread's memory. If not, its addresses are somebody else's.
    #[inline]
    pub fn has_memory(&self) -> bool {
        !self.vcpu().lacks_memory.get()
    }

    /// For a process that ends.
    pub(crate) fn note_memory_gone(&self) {
        self.vcpu().lacks_memory.set(true);
    }
}

impl KernelRef {
    /// Gives `action` a context that can't block. Being `'static`, it can't have captured one that can.
    #[inline]
    pub fn enter<C: Layer, T: ?Sized + 'static, R>(self, object: &T, action: impl FnOnce(&T, &C) -> R + 'static) -> R {
        action(object, C::from_base(&Context(self)))
    }

    /// For a callback from another crate that has to block.
    ///
    /// # Safety
    /// A caller further up this stack has given up its `&mut Context` for the length of the call.
    pub(crate) unsafe fn enter_blocking<R>(self, action: impl FnOnce(&mut Context) -> R) -> R {
        action(&mut Context(self))
    }
}
