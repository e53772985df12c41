//! Process, user and group ids.

use linux_raw_sys::general::{CAP_SETGID, CAP_SETUID, NGROUPS_MAX};

use crate::task::{self, Credentials, Ids};
use crate::user::UserPtr;
use crate::{Errno, Result};

fn write_ids(ids: Ids, to: [UserPtr<u32>; 3]) -> Result<()> {
    to.iter().zip([ids.real, ids.effective, ids.saved]).try_for_each(|(to, id)| to.write(id))
}

/// `edit` is told whether the caller has the capability.
fn change(capability: u32, edit: impl FnOnce(&mut Credentials, bool) -> Result<()>) -> Result<()> {
    let mut credentials = Credentials::clone(&task::credentials());
    edit(&mut credentials, task::credentials().can(capability))?;
    task::thread().change_credentials(|old| *old = credentials);
    Ok(())
}

fn set_user(new: impl FnOnce(Ids, bool) -> Result<Ids>) -> Result<()> {
    change(CAP_SETUID, |credentials, is_root| {
        let ids = new(credentials.user, is_root)?;
        (credentials.user, credentials.capabilities) =
            (ids, credentials.capabilities.after_change(credentials.user, ids));
        Ok(())
    })
}

fn set_group(new: impl FnOnce(Ids, bool) -> Result<Ids>) -> Result<()> {
    change(CAP_SETGID, |credentials, is_root| new(credentials.group, is_root).map(|ids| credentials.group = ids))
}

/// -1 leaves an id as it is.
fn given(id: i32) -> Option<u32> {
    (id != -1).then_some(id as u32)
}

/// `setfsuid` reports no failure.
fn for_files(id: i32) -> impl FnOnce(Ids, bool) -> Result<Ids> {
    move |ids, is_root| Ok(Ids { files: given(id).filter(|&id| is_root || ids.has(id)).unwrap_or(ids.files), ..ids })
}

fn setfsuid(id: i32) -> Result<u32> {
    let old = task::credentials().user.files;
    set_user(for_files(id)).map(|()| old)
}

fn setfsgid(id: i32) -> Result<u32> {
    let old = task::credentials().group.files;
    set_group(for_files(id)).map(|()| old)
}

fn getgroups(room: i32, list: UserPtr<u32>) -> Result<usize> {
    let groups = &task::credentials().groups;
    match room {
        0 => {}
        _ if room < groups.len() as i32 => return Err(Errno::EINVAL),
        _ => list.write_slice(groups)?,
    }
    Ok(groups.len())
}

fn setgroups(count: i32, list: UserPtr<u32>) -> Result<()> {
    change(CAP_SETGID, |credentials, is_root| {
        if !is_root {
            return Err(Errno::EPERM);
        } else if count as u32 > NGROUPS_MAX {
            return Err(Errno::EINVAL);
        }
        credentials.groups = list.read_vec(count as usize)?;
        credentials.groups.sort_unstable();
        Ok(())
    })
}

calls! {
    __NR_getpid => || Ok(task::process().id),
    __NR_getppid => || Ok(task::process().parent_id()),
    __NR_gettid => || Ok(task::thread().id.get()),
    __NR_getpgid => |process| Ok(task::find_process(process)?.group()),
    __NR_getpgrp => || Ok(task::process().group()),
    __NR_getsid => |process| Ok(task::find_process(process)?.session()),
    __NR_setpgid => |process, group: i32| if group < 0 { Err(Errno::EINVAL) } else { task::set_group(process, group) },
    __NR_setsid => task::start_session,
    __NR_getuid => || Ok(task::credentials().user.real),
    __NR_geteuid => || Ok(task::credentials().user.effective),
    __NR_getgid => || Ok(task::credentials().group.real),
    __NR_getegid => || Ok(task::credentials().group.effective),
    __NR_getresuid => |real, effective, saved| write_ids(task::credentials().user, [real, effective, saved]),
    __NR_getresgid => |real, effective, saved| write_ids(task::credentials().group, [real, effective, saved]),
    __NR_setuid => |id| set_user(|ids, is_root| ids.with_one(given(id), is_root)),
    __NR_setgid => |id| set_group(|ids, is_root| ids.with_one(given(id), is_root)),
    __NR_setreuid => |real, effective| set_user(|ids, is_root| ids.with_two(given(real), given(effective), is_root)),
    __NR_setregid => |real, effective| set_group(|ids, is_root| ids.with_two(given(real), given(effective), is_root)),
    __NR_setresuid => |a, b, c| set_user(|ids, is_root| ids.with_each([a, b, c].map(given), is_root)),
    __NR_setresgid => |a, b, c| set_group(|ids, is_root| ids.with_each([a, b, c].map(given), is_root)),
    __NR_setfsuid => setfsuid,
    __NR_setfsgid => setfsgid,
    __NR_getgroups => getgroups,
    __NR_setgroups => setgroups,
}
