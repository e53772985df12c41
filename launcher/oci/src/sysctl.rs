//! The sysctls that a guest has, which are given or else come from its network namespace.

use std::fs;

use nabla_spec::Restrictions;

use crate::config::Config;
use crate::{Error, Result, cannot};

const FIRST_PORT: &str = "net.ipv4.ip_unprivileged_port_start";
const BACKLOG: &str = "net.core.somaxconn";
const PING_GROUPS: &str = "net.ipv4.ping_group_range";

/// For the container's process, once it is in its namespaces. A unikernel has no `restrictions`.
pub fn apply(config: &Config, has_own_network: bool, restrictions: Option<&mut Restrictions>) -> Result<()> {
    let given: Vec<_> = config.linux.sysctl.iter().map(|(name, value)| (name.replace('/', "."), value)).collect();
    if let Some((name, _)) = given.iter().find(|(name, _)| ![FIRST_PORT, BACKLOG, PING_GROUPS].contains(&&**name)) {
        return Err(Error::UnknownSysctl(name.clone()));
    }
    let numbers = |name: &'static str, count: usize, most: u32| -> Result<Vec<u32>> {
        let file = format!("/proc/sys/{}", name.replace('.', "/"));
        let given = given.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        // In a pod, the sandbox has the sysctls, and leaves them in the network namespace for the container that follows.
        let is_for_the_pod = given.is_some() && has_own_network && config.is_sandbox();
        let text = given.map_or_else(|| fs::read_to_string(&file).map_err(cannot("read", &file)), Ok)?;
        let numbers: Option<Vec<u32>> = text.split_whitespace().map(|word| word.parse().ok()).collect();
        let numbers = numbers.filter(|all| all.len() == count && all.iter().all(|number| *number <= most));
        let numbers = numbers.ok_or_else(|| Error::SysctlValue { name, value: text.clone(), count, most })?;
        if is_for_the_pod {
            fs::write(&file, text).map_err(cannot("write", &file))?;
        }
        Ok(numbers)
    };
    let port = numbers(FIRST_PORT, 1, u16::MAX.into())?[0];
    let backlog = numbers(BACKLOG, 1, i32::MAX.cast_unsigned())?[0];
    let groups = numbers(PING_GROUPS, 2, u32::MAX - 1)?;
    if let Some(restrictions) = restrictions {
        (restrictions.first_unprivileged_port, restrictions.longest_backlog) = (port, Some(backlog));
        restrictions.ping_groups = Some([groups[0], groups[1]]);
    }
    Ok(())
}
