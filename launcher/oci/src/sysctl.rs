//! The sysctls that a guest has, which are given or else come from its network namespace.

use std::fs;

use nabla_spec::Restrictions;

use crate::config::Config;
use crate::{Error, Result, cannot};

const FIRST_PORT: &str = "net.ipv4.ip_unprivileged_port_start";
const BACKLOG: &str = "net.core.somaxconn";
/// Engines set it by default. It says who may open ICMP sockets, and a guest has none.
const PING_GROUPS: &str = "net.ipv4.ping_group_range";

/// For the container's process, once it is in its namespaces. A unikernel has no `restrictions`.
pub fn apply(config: &Config, has_own_network: bool, restrictions: Option<&mut Restrictions>) -> Result<()> {
    let given: Vec<_> = config.linux.sysctl.iter().map(|(name, value)| (name.replace('/', "."), value)).collect();
    if let Some((name, _)) = given.iter().find(|(name, _)| ![FIRST_PORT, BACKLOG, PING_GROUPS].contains(&&**name)) {
        return Err(Error::UnknownSysctl(name.clone()));
    }
    let number = |name: &'static str, most: u32| -> Result<u32> {
        let file = format!("/proc/sys/{}", name.replace('.', "/"));
        let given = given.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        // In a pod, the sandbox has the sysctls, and leaves them in the network namespace for the container that follows.
        let is_for_the_pod = given.is_some() && has_own_network && config.is_sandbox();
        let text = given.map_or_else(|| fs::read_to_string(&file).map_err(cannot("read", &file)), Ok)?;
        let number = text.trim().parse().ok().filter(|number| *number <= most);
        let number = number.ok_or_else(|| Error::SysctlValue { name, value: text.clone(), most })?;
        if is_for_the_pod {
            fs::write(&file, text).map_err(cannot("write", &file))?;
        }
        Ok(number)
    };
    let (port, backlog) = (number(FIRST_PORT, u16::MAX.into())?, number(BACKLOG, i32::MAX.cast_unsigned())?);
    if let Some(restrictions) = restrictions {
        (restrictions.first_unprivileged_port, restrictions.longest_backlog) = (port, Some(backlog));
    }
    Ok(())
}
