//! Process, user and group ids.

use crate::user::UserPtr;
use crate::{Result, task};

fn getpid() -> Result<i32> {
    Ok(task::process().id)
}

fn getresuid(real: UserPtr<u32>, effective: UserPtr<u32>, saved: UserPtr<u32>) -> Result<()> {
    let user = task::credentials().user;
    real.write(user.real)?;
    effective.write(user.effective)?;
    saved.write(user.saved)
}

calls! {
    __NR_getpid => getpid,
    __NR_getresuid => getresuid,
}
