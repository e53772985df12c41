//! The limits that count for all processes of a real user together.

use alloc::collections::BTreeMap;
use core::cell::RefCell;

use super::Process;
use crate::kernel;

/// What is in use, by user and `RLIMIT_*`.
#[derive(Default)]
pub(super) struct Quotas(RefCell<BTreeMap<(u32, u32), u64>>);

/// A part of a user's quota, until it is dropped.
pub struct Charge {
    account: (u32, u32),
    amount: u64,
}

impl Charge {
    /// None if the process's user would have more than the process's limit allows.
    pub fn new(process: &Process, resource: u32, amount: u64) -> Option<Self> {
        let (mut quotas, account) = (kernel().tasks.quotas.0.borrow_mut(), (process.credentials().user.real, resource));
        let sum = amount.checked_add(quotas.get(&account).copied().unwrap_or(0))?;
        (sum <= process.limits.current(resource)).then(|| {
            quotas.insert(account, sum);
            Self { account, amount }
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut quotas = kernel().tasks.quotas.0.borrow_mut();
        if let Some(rest @ 1..) = quotas.remove(&self.account).map(|sum| sum - self.amount) {
            quotas.insert(self.account, rest);
        }
    }
}
