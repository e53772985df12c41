//! The defences that tests turn off one by one, to show that each attack gets through without its defence.
//!
//! Only `--cfg weakened` compiles the switches, and only `make test-guests` passes it, in a target folder of its own.
//! Even that core has every defence until a test edits [`DEFENCES_OFF`] in a copy of the file.

/// Each is a bit of [`DEFENCES_OFF`]. `tests/framework/weakened.py` reads this list.
#[derive(Clone, Copy)]
pub enum Defence {
    ClosingCheck,
    CallerToken,
    ClosingToken,
    StackClaim,
    OwnFrame,
    FreshFrame,
    TenderKeyCheck,
    RestoreCheck,
    OwnStack,
    RangeCheck,
    FrameBounds,
    FrameKeysIgnored,
    FrameCheck,
    FrameWipe,
    SignalStack,
    Filter,
    Secret,
    SecretWipe,
    Scan,
    SharedIsNoCode,
    CopyIsNoCode,
    ClearRegisters,
    ResetState,
    LibosKey,
    LibosEntryCheck,
    LibosExitCheck,
    ProgramBarred,
    DeclaredEntries,
    DomainCalls,
    DomainRanges,
    DomainsHaveNoHandler,
    MappingsLock,
    StacksKey,
    ReportWipe,
}

#[cfg(weakened)]
#[unsafe(no_mangle)]
#[used]
static DEFENCES_OFF: u64 = 0;

impl Defence {
    #[cfg(not(weakened))]
    pub const fn is_on(self) -> bool {
        true
    }

    #[cfg(weakened)]
    pub fn is_on(self) -> bool {
        // SAFETY: it is a static.
        unsafe { (&raw const DEFENCES_OFF).read_volatile() >> self as u32 & 1 == 0 }
    }
}
