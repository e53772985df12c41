//! Turns `USER[:GROUP]` into numbers, as Docker does.

use nabla_host::text::Shown;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub id: u32,
    pub group: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
    pub home: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the guest's {file} has no '{}'; give a number", Shown(name))]
pub struct UserError {
    name: String,
    file: &'static str,
}

fn rows(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.trim().split(':').collect())
}

/// Each group's name, number and members.
fn group_rows(file: &str) -> impl Iterator<Item = (&str, u32, &str)> {
    rows(file).filter_map(|row| Some((row[0], number(row.get(2)?)?, row.get(3).copied().unwrap_or(""))))
}

/// The largest means "unchanged" to Linux.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|number| *number != u32::MAX)
}

impl User {
    /// `passwd` and `groups` are the texts of those files.
    pub fn find(wanted: &str, passwd: &str, groups: &str) -> Result<Self, UserError> {
        let missing = |name: &str, file| UserError { name: name.into(), file };
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if user.is_empty() { "0" } else { user };
        let account = rows(passwd).find_map(|row| match row[..] {
            // A number is never a name, even where an account has one for its name.
            [name, _, id, group, ..] if number(user).map_or(name == user, |it| number(id) == Some(it)) => Some((
                name,
                number(id)?,
                number(group)?,
                row.get(5).copied().filter(|it| !it.is_empty()).unwrap_or("/"),
            )),
            _ => None,
        });
        let nameless = || number(user).map(|id| ("", id, 0, "/"));
        let (name, id, own_group, home) = account.or_else(nameless).ok_or_else(|| missing(user, "/etc/passwd"))?;
        let (group, others): (_, Vec<_>) = if group.is_empty() {
            let is_member = |members: &str| !name.is_empty() && members.split(',').any(|member| member == name);
            (own_group, group_rows(groups).filter(|it| it.1 != own_group && is_member(it.2)).map(|it| it.1).collect())
        } else {
            (Self::find_group(group, groups)?, Vec::new())
        };
        Ok(Self { id, group, groups: [vec![group], others].concat(), home: home.into() })
    }

    /// `groups` is the text of `/etc/group`.
    pub fn find_group(wanted: &str, groups: &str) -> Result<u32, UserError> {
        let found = number(wanted).or_else(|| group_rows(groups).find(|it| it.0 == wanted).map(|it| it.1));
        found.ok_or_else(|| UserError { name: wanted.into(), file: "/etc/group" })
    }

    pub fn join(&mut self, groups: &[u32]) {
        for group in groups {
            if !self.groups.contains(group) {
                self.groups.push(*group);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_and_groups_go_by_name_or_number() {
        let find =
            |wanted| User::find(wanted, "junk\r\nann:x:7:8::/home/ann:/bin/sh\r\n", "own:x:8:\nweb:x:33:bo,ann\r\n");
        let user = |id, groups: &[u32], home: &str| {
            Ok(User { id, group: groups[0], groups: groups.into(), home: home.into() })
        };
        assert_eq!(find("ann"), user(7, &[8, 33], "/home/ann"));
        assert_eq!(find("7"), find("ann"));
        assert_eq!(find("ann:web"), user(7, &[33], "/home/ann"));
        assert_eq!(find(":5"), user(0, &[5], "/"));
        assert_eq!(find("ann:"), find("ann"));
        assert_eq!(User::find("7:g", "7:x:1:1\nb:x:7:2::\n", "g:x:3"), user(7, &[3], "/"));
        assert_eq!(find("1000"), user(1000, &[0], "/"));
        assert_eq!(find("1000:50"), user(1000, &[50], "/"));
        for wanted in ["bo", "ann:staff", "-1", "4294967295"] {
            assert!(find(wanted).is_err(), "{wanted}");
        }
    }
}
