//! The limits that count for all processes of a real user together.

use alloc::collections::BTreeMap;

use super::{Context, Process};
use crate::sched::Lock;

/// What is in use, by user and `RLIMIT_*`.
#[derive(Default)]
pub(super) struct Quotas(Lock<BTreeMap<(u32, u32), u64>>);

/// A part of a user's quota, until it is dropped.
pub struct Charge {
    quotas: &'static Quotas,
    account: (u32, u32),
    amount: u64,
}

impl Charge {
    /// None if the process's user would have more than the process's limit allows.
    pub fn new(process: &Process, resource: u32, amount: u64, cx: &Context) -> Option<Self> {
        let (mut quotas, account) = (cx.tasks().quotas.0.write(cx), (process.credentials(cx).user.real, resource));
        let sum = amount.checked_add(quotas.get(&account).copied().unwrap_or(0))?;
        (sum <= process.limits.current(resource)).then(|| {
            quotas.insert(account, sum);
            Self { quotas: &cx.tasks().quotas, account, amount }
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let Self { quotas, account, amount } = *self;
        quotas.0.update(move |quotas| {
            if let Some(rest @ 1..) = quotas.remove(&account).map(|sum| sum - amount) {
                quotas.insert(account, rest);
            }
        });
    }
}
