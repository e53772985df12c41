//! Process, user and group ids.

use linux_raw_sys::general::{CAP_SETGID, CAP_SETUID, NGROUPS_MAX};

use super::Task;
use crate::memory::user::UserPtr;
use crate::platform::convert::Integer;
use crate::security::{Credentials, Ids};
use crate::{Errno, Result, memory, task};

fn write_ids(ids: Ids, to: [UserPtr<u32>; 3], task: &Task) -> Result<()> {
    to.iter().zip([ids.real, ids.effective, ids.saved]).try_for_each(|(to, id)| to.write(id, task))
}

/// `edit` is told whether the caller has the capability.
fn change(capability: u32, task: &Task, edit: impl FnOnce(&mut Credentials, bool) -> Result<()>) -> Result<()> {
    let mut credentials = Credentials::clone(&task.credentials());
    edit(&mut credentials, task.credentials().can(capability))?;
    task.thread().change_credentials(|old| *old = credentials);
    Ok(())
}

fn set_user(task: &Task, new: impl FnOnce(Ids, bool) -> Result<Ids>) -> Result<()> {
    let before = task.credentials().user.real;
    change(CAP_SETUID, task, |credentials, is_root| {
        let ids = new(credentials.user, is_root)?;
        (credentials.user, credentials.capabilities) =
            (ids, credentials.capabilities.after_change(credentials.user, ids));
        Ok(())
    })?;
    if task.credentials().user.real != before {
        task::note_new_user(task);
    }
    Ok(())
}

fn set_group(task: &Task, new: impl FnOnce(Ids, bool) -> Result<Ids>) -> Result<()> {
    change(CAP_SETGID, task, |credentials, is_root| new(credentials.group, is_root).map(|ids| credentials.group = ids))
}

/// -1 leaves an id as it is.
fn given(id: i32) -> Option<u32> {
    (id != -1).then_some(id.cast_unsigned())
}

/// `setfsuid` reports no failure.
fn for_files(id: i32) -> impl FnOnce(Ids, bool) -> Result<Ids> {
    move |ids, is_root| Ok(Ids { files: given(id).filter(|&id| is_root || ids.has(id)).unwrap_or(ids.files), ..ids })
}

impl Task {
    fn setfsuid(&mut self, id: i32) -> Result<u32> {
        let old = self.credentials().user.files;
        set_user(self, for_files(id)).map(|()| old)
    }

    fn setfsgid(&mut self, id: i32) -> Result<u32> {
        let old = self.credentials().group.files;
        set_group(self, for_files(id)).map(|()| old)
    }

    fn getgroups(&mut self, room: i32, list: UserPtr<u32>) -> Result<usize> {
        let groups = &self.credentials().groups;
        match room {
            0 => {}
            _ if room < groups.len().saturate::<i32>() => return Err(Errno::EINVAL),
            _ => list.write_slice(groups, self)?,
        }
        Ok(groups.len())
    }

    fn setgroups(&mut self, count: i32, list: UserPtr<u32>) -> Result<()> {
        change(CAP_SETGID, self, |credentials, is_root| {
            if !is_root {
                return Err(Errno::EPERM);
            } else if count.cast_unsigned() > NGROUPS_MAX {
                return Err(Errno::EINVAL);
            }
            let mut groups = list.read_vec(count.saturate::<usize>(), self)?;
            memory::ensure_room_for_records(0, self)?;
            groups.sort_unstable();
            credentials.groups = groups.into();
            Ok(())
        })
    }
}

calls! {
    __NR_getpid => |task| Ok(task.process_id()),
    __NR_getppid => |task| Ok(task.process().parent_id()),
    __NR_gettid => |task| Ok(task.thread().id.get()),
    __NR_getpgid => |task, process| Ok(task::find_process(process, task)?.group()),
    __NR_getpgrp => |task| Ok(task.process().group()),
    __NR_getsid => |task, process| Ok(task::find_process(process, task)?.session()),
    __NR_setpgid => |task, process, group: i32| {
        if group < 0 { Err(Errno::EINVAL) } else { task::set_group(process, group, task) }
    },
    __NR_setsid => |task| task::start_session(task),
    __NR_getuid => |task| Ok(task.credentials().user.real),
    __NR_geteuid => |task| Ok(task.credentials().user.effective),
    __NR_getgid => |task| Ok(task.credentials().group.real),
    __NR_getegid => |task| Ok(task.credentials().group.effective),
    __NR_getresuid => |task, real, effective, saved| write_ids(task.credentials().user, [real, effective, saved], task),
    __NR_getresgid => |task, real, effective, saved| {
        write_ids(task.credentials().group, [real, effective, saved], task)
    },
    __NR_setuid => |task, id| set_user( task,|ids, is_root| ids.with_one(given(id), is_root)),
    __NR_setgid => |task, id| set_group( task,|ids, is_root| ids.with_one(given(id), is_root)),
    __NR_setreuid => |task, real, effective| {
        set_user( task,|ids, is_root| ids.with_two(given(real), given(effective), is_root))
    },
    __NR_setregid => |task, real, effective| {
        set_group( task,|ids, is_root| ids.with_two(given(real), given(effective), is_root))
    },
    __NR_setresuid => |task, a, b, c| set_user( task,|ids, is_root| ids.with_each([a, b, c].map(given), is_root)),
    __NR_setresgid => |task, a, b, c| set_group( task,|ids, is_root| ids.with_each([a, b, c].map(given), is_root)),
    __NR_setfsuid => Task::setfsuid,
    __NR_setfsgid => Task::setfsgid,
    __NR_getgroups => Task::getgroups,
    __NR_setgroups => Task::setgroups,
}
