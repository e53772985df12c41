//! Every flag of `run`, `create` and `policy`, and of Solo5's tenders.
//!
//! An entry gives a flag its parsing, its line of `--help`, its man page and its completion. To add one, add its entry,
//! a field of [`Options`] for it to set, the line of `resolve` that puts that in the spec, and its row in
//! `docs/reference.md`.

use nabla_spec::instance::restart::Policy;
use nabla_spec::instance::{self, signal};
use nabla_spec::{Keys, cpus, environment, limits, size};

use self::Form::{Attached, Boolean, Device, DeviceSwitch, Switch, Value};
use self::Scope::{AnyGuest, Instance, Linux};
use crate::scan::Given;
use crate::{Options, Problem, Pull, mounts, values};

pub struct Flag {
    /// Without its dashes.
    pub long: &'static str,
    pub short: Option<u8>,
    pub form: Form,
    pub scope: Scope,
    /// Empty for one that `--help` leaves out.
    pub help: &'static str,
    pub(crate) set: Setter,
}

type Setter = fn(&mut Options, &Given) -> Result<(), Problem>;

/// How a flag takes its value, with what `--help` calls that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Switch,
    /// Docker's switch, which takes `=true` and `=false`.
    Boolean,
    /// Docker's: after `=`, in the next word, or right after the letter.
    Value(&'static str),
    /// Solo5's: only after `=`.
    Attached(&'static str),
    /// `--FLAG:NAME=VALUE`, for the device of that name.
    Device(&'static str),
    DeviceSwitch,
}

/// What a flag is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    AnyGuest,
    /// A unikernel refuses it.
    Linux,
    /// Solo5's tenders refuse it.
    Instance,
}

/// `names` is `"long"` or `"s long"`.
const fn flag(scope: Scope, names: &'static str, form: Form, help: &'static str, set: Setter) -> Flag {
    match names.as_bytes() {
        [short, b' ', ..] => Flag { long: names.split_at(2).1, short: Some(*short), form, scope, help, set },
        _ => Flag { long: names, short: None, form, scope, help, set },
    }
}

fn set<T>(field: &mut T, value: T) -> Result<(), Problem> {
    *field = value;
    Ok(())
}

fn add<T>(list: &mut Vec<T>, value: T) -> Result<(), Problem> {
    list.push(value);
    Ok(())
}

const SIZE: &str = "a size from 1 MiB to 8 TiB, such as 512 (MiB) or 2G";
const CPUS: &str = "0 for no limit, or a number of CPUs from 0.01 up, with at most nine decimal places";
const TAP: &str = "a tap's name, or @ and a descriptor";
const CAPABILITY: &str = "a capability such as NET_ADMIN, or ALL";

#[rustfmt::skip]
pub static FLAGS: &[Flag] = &[
    flag(AnyGuest, "mem", Attached("SIZE"), "the guest's memory: MiB, or with M, G or T (default: half of the host's, or 512 for a unikernel)",
        |o, given| set(&mut o.memory, Some(Some(given.read(SIZE, size::mebibytes)?)))),
    flag(AnyGuest, "m memory", Value("SIZE"), "the same, as Docker writes it: 512m or 1.5g, and 0 for no limit",
        |o, given| set(&mut o.memory, Some(values::memory_limit(given)?))),
    flag(AnyGuest, "cpus", Value("N"), "the most CPUs' worth of time, such as 2 or 0.5 (default: all that the host gives)",
        |o, given| set(&mut o.cpus.limit, given.read(CPUS, cpus::parse_limit)?)),
    flag(AnyGuest, "cpuset-cpus", Value("LIST"), "the host's CPUs to run on, such as 0-3,8",
        |o, given| set(&mut o.cpus.list, values::cpu_list(given)?)),
    flag(AnyGuest, "stack", Attached("SIZE"), "how much of that is stack (default an eighth, at most 8 MiB)",
        |o, given| set(&mut o.stack, Some(given.read(SIZE, size::mebibytes)?))),
    flag(AnyGuest, "p publish", Value("[[IP:]HOST:]GUEST"),
        "publish a TCP port or a range of them on the host; add /udp for UDP",
        |o, given| o.network.publish(given)),
    flag(AnyGuest, "P publish-all", Boolean, "publish the ports that the image exposes, on free ones",
        |o, given| set(&mut o.network.publishes_all, given.boolean()?)),
    flag(AnyGuest, "expose", Value("PORT[-PORT][/udp]"), "add to the ports that -P publishes",
        |o, given| o.network.expose(given)),
    flag(AnyGuest, "network", Value("MODE|NETWORK"),
        "bridge (the default), server, tap, none, a network's name or container:INSTANCE",
        |o, given| o.network.set_mode(given)),
    flag(AnyGuest, "network-alias", Value("NAME"), "another name for the guest on that network",
        |o, given| o.network.add_alias(given)),
    flag(AnyGuest, "allow-out", Value("NAME|CIDR[:PORT]"), "let the guest call this, and nothing that isn't listed",
        |o, given| o.network.allow_out(given)),
    flag(AnyGuest, "allow-host", Switch, "let the guest call the host's own addresses",
        |o, _| set(&mut o.network.allows_host, true)),
    flag(AnyGuest, "dns", Value("ADDRESS"), "a name server, in place of the host's",
        |o, given| add(&mut o.network.name_servers, given.read("an address", |text| text.parse().ok())?)),
    flag(AnyGuest, "ip", Value("ADDRESS[/PREFIX]"),
        "the guest's address on a network; with a prefix, for --tap or -p, and once for each family",
        |o, given| o.network.set_address(given)),
    flag(AnyGuest, "gateway", Value("ADDRESS"), "the default route; likewise",
        |o, given| o.network.set_gateway(given)),
    flag(AnyGuest, "net", Device("TAP|@FD"), "attach a tap that exists, or an inherited descriptor",
        |o, given| set(&mut o.net(given).source, given.read(TAP, values::tap)?)),
    flag(AnyGuest, "net-mac", Device("MAC"), "its address (default random)",
        |o, given| set(&mut o.net(given).mac, Some(given.read("an address such as 02:00:00:00:00:01", values::mac)?))),
    flag(AnyGuest, "block", Device("FILE|volume:VOL"),
        "attach a file, a block device, or a volume of the shared server",
        |o, given| set(&mut o.block(given).source, values::block_source(given)?)),
    flag(AnyGuest, "block-sector-size", Device("N"), "a power of two from 512 to 32768 (default the disk's smallest)",
        |o, given| set(&mut o.block(given).sector_size, Some(values::sector_size(given)?))),
    flag(AnyGuest, "block-read-only", DeviceSwitch, "refuse writes, so that several guests can share the disk",
        |o, given| set(&mut o.block(given).read_only, true)),
    flag(AnyGuest, "block-mode", Device("ring|direct"),
        "direct does the I/O in the tender, without a server (default ring)",
        |o, given| set(&mut o.block(given).direct, given.choice(&[("ring", false), ("direct", true)])?)),
    flag(AnyGuest, "block-cache", Device("on|off"), "off bypasses the host's page cache (default on for a file)",
        |o, given| set(&mut o.block(given).uncached, given.choice(&[("on", false), ("off", true)])?)),
    flag(AnyGuest, "socket", Attached("PATH"), "the shared server's socket (default $SOLO5_BLKSERVER)",
        |o, given| set(&mut o.storage_server, Some(given.path()?))),
    flag(AnyGuest, "mpk", Attached("auto|require|off"), "protection keys around the tender (default auto)",
        |o, given| {
            let choices = [("auto", Keys::Auto), ("require", Keys::Require), ("off", Keys::Off)];
            set(&mut o.keys, given.choice(&choices)?)
        }),
    flag(AnyGuest, "x-exec-heap", Switch, "make the heap and stack executable, for a JIT",
        |o, _| set(&mut o.executable_heap, true)),
    flag(AnyGuest, "dumpcore", Attached("DIR"), "dump core in DIR after a fault",
        |o, given| set(&mut o.dump_folder, Some(given.path()?))),
    flag(AnyGuest, "platform", Value("linux/amd64"), "refuse to run if this names another platform",
        |_, given| given.read("linux/amd64, the only platform that a guest can have", values::platform)),
    flag(AnyGuest, "gdb", Boolean, "", |_, _| Err(Problem::Gdb)),
    flag(AnyGuest, "gdb-port", Attached("PORT"), "", |_, _| Err(Problem::Gdb)),

    flag(Linux, "e env", Value("NAME[=VALUE]"), "set a variable; without a value, pass on this shell's",
        |o, given| {
            let change = environment::change(given.value()?.as_encoded_bytes(), given.shell.variable);
            add(&mut o.variables, change.ok_or(Problem::Expected("NAME=VALUE, or NAME"))?)
        }),
    flag(Linux, "env-file", Value("FILE"), "read such lines from a file",
        |o, given| add(&mut o.env_files, given.path()?)),
    flag(Linux, "w workdir", Value("DIR"), "the working folder",
        |o, given| set(&mut o.working_folder, Some(values::absolute_path(given)?))),
    flag(Linux, "u user", Value("USER[:GROUP]"), "by name or number",
        |o, given| set(&mut o.user, values::user(given)?)),
    flag(Linux, "group-add", Value("GROUP"), "a further group, by name or number",
        |o, given| add(&mut o.added_groups, given.read("a group's name or number", Some)?.into())),
    flag(Linux, "h hostname", Value("NAME"), "the guest's host name",
        |o, given| set(&mut o.host_name, Some(given.read("up to 64 letters, digits and . _ -", values::host_name)?))),
    flag(Linux, "entrypoint", Value("PROGRAM"), "run this, with the words after the image as its arguments",
        |o, given| set(&mut o.entrypoint, Some(given.value_or_empty()?.into()))),
    flag(Linux, "v volume", Value("[VOL|/HOST:]/PATH[:ro]"),
        "mount an ext4 volume, made on first use (:size=SIZE chooses its size), or a folder or file of the host",
        mounts::add_volume),
    flag(Linux, "mount", Value("KEY=VALUE,..."), "the same in full: type=volume|bind|tmpfs, source, target and readonly",
        mounts::add_mount),
    flag(Linux, "volumes-from", Value("INSTANCE[:ro]"), "mount the volumes and host folders that an instance has",
        |o, given| add(&mut o.volumes_from, given.read("INSTANCE, INSTANCE:ro or INSTANCE:rw", mounts::volumes_from)?)),
    flag(Linux, "shm-size", Value("SIZE"), "the most that /dev/shm holds, such as 256m",
        |o, given| set(&mut o.shared_memory, Some(given.read("a size such as 256m", size::bytes)?).filter(|it| *it != 0))),
    flag(Linux, "tmpfs", Value("/PATH[:OPTION,...]"), "mount a folder in memory; size=SIZE limits it",
        |o, given| add(&mut o.mounts, mounts::tmpfs(given)?)),
    flag(Linux, "read-only", Boolean, "make the image's own files read-only",
        |o, given| set(&mut o.read_only_root, given.boolean()?)),
    flag(Linux, "storage-opt", Value("size=SIZE"), "the most that the writable layer takes of the disk, such as 10g",
        |o, given| {
            let read = |text: &str| size::of_layer(text.strip_prefix("size=")?);
            set(&mut o.layer_size, Some(given.read("size=SIZE, from 16m to 8t", read)?))
        }),
    flag(Linux, "cap-add", Value("NAME|ALL"), "add a capability to Docker's default set",
        |o, given| given.read(CAPABILITY, |name| o.capabilities.added.add(name))),
    flag(Linux, "cap-drop", Value("NAME|ALL"), "take one out",
        |o, given| given.read(CAPABILITY, |name| o.capabilities.dropped.add(name))),
    flag(Linux, "privileged", Boolean, "give every capability, inside the guest",
        |o, given| set(&mut o.capabilities.is_privileged, given.boolean()?)),
    flag(Linux, "security-opt", Value("OPTION"), "no-new-privileges, or seccomp=FILE for a profile of system calls",
        values::set_security_option),
    flag(Linux, "ulimit", Value("NAME=SOFT[:HARD]"), "set a resource limit, such as nofile=1024",
        |o, given| {
            let expected = "NAME=SOFT[:HARD] such as nofile=1024:4096, with SOFT at most HARD";
            add(&mut o.limits, given.read(expected, limits::parse)?)
        }),
    flag(Linux, "add-host", Value("NAME:ADDRESS"), "add a line to /etc/hosts",
        |o, given| add(&mut o.hosts, given.read("NAME:ADDRESS", values::host_entry)?)),
    flag(Linux, "tap", Value("TAP|@FD"), "attach a tap that exists; --ip gives the guest's address on it",
        |o, given| o.network.set_tap(given.read(TAP, values::tap)?)),
    flag(Linux, "pids-limit", Value("N"), "the most processes at once (default 512)",
        |o, given| set(&mut o.pids_limit, values::pids_limit(given)?)),
    flag(Linux, "no-fork", Switch, "one process, under the smaller `linux` policy",
        |o, _| set(&mut o.no_fork, true)),
    flag(Linux, "trace", Switch, "print each system call on stderr",
        |o, _| set(&mut o.trace, true)),

    flag(Instance, "d detach", Boolean, "run in the background, and print the instance's id",
        |o, given| set(&mut o.instance.detach, given.boolean()?)),
    flag(Instance, "t tty", Boolean, "give the guest a terminal",
        |o, given| set(&mut o.instance.terminal, given.boolean()?)),
    flag(Instance, "i interactive", Boolean, "keep its input open",
        |o, given| set(&mut o.instance.interactive, given.boolean()?)),
    flag(Instance, "name", Value("NAME"), "the instance's name (default two random words)",
        |o, given| {
            let expected = "up to 255 letters, digits and . _ -, the first a letter or digit";
            set(&mut o.instance.name, Some(given.read(expected, |name| instance::is_name(name).then(|| name.into()))?))
        }),
    flag(Instance, "rm", Boolean, "remove the instance when it ends",
        |o, given| set(&mut o.instance.auto_remove, given.boolean()?)),
    flag(Instance, "restart", Value("POLICY"), "no, on-failure[:TIMES], always or unless-stopped",
        |o, given| {
            let expected = "no, on-failure[:TIMES], always or unless-stopped";
            set(&mut o.instance.restart, Some(given.read(expected, Policy::parse)?))
        }),
    flag(Instance, "l label", Value("KEY[=VALUE]"), "a label, for `ps --filter` and `inspect`",
        |o, given| add(&mut o.instance.labels, given.read("KEY=VALUE or KEY, in UTF-8", values::label)?)),
    flag(Instance, "log-opt", Value("KEY=VALUE"),
        "max-size=SIZE of each file of the log (default 10m), and max-file=N (default 3)",
        |o, given| values::set_log_option(o.instance.log.get_or_insert_default(), given)),
    flag(Instance, "stop-signal", Value("SIGNAL"), "what `stop` sends first (default the image's, or SIGTERM)",
        |o, given| set(&mut o.instance.stop_signal, Some(given.read(signal::EXPECTED, signal::parse)?))),
    flag(Instance, "stop-timeout", Value("SECONDS"), "how long it then waits before SIGKILL (default 10)",
        |o, given| {
            let seconds = given.read("seconds, or -1 for no limit", |text| text.parse().ok())?;
            set(&mut o.instance.stop_timeout, Some(seconds))
        }),
    flag(Instance, "pull", Value("always|missing|never"), "when to pull the image first (default missing)",
        |o, given| {
            let choices = [("always", Pull::Always), ("missing", Pull::Missing), ("never", Pull::Never)];
            set(&mut o.pull, Some(given.choice(&choices)?))
        }),
    flag(Instance, "cidfile", Value("FILE"), "write the id to this new file",
        |o, given| set(&mut o.instance.id_file, Some(given.path()?))),
    flag(Instance, "health-cmd", Value("SCRIPT"), "check its health with this, in the guest's /bin/sh",
        |o, given| set(&mut o.health_check().test, Some(["CMD-SHELL", given.read("UTF-8", Some)?].map(Into::into).into()))),
    flag(Instance, "health-interval", Value("TIME"), "the pause between checks (default 30s)",
        |o, given| set(&mut o.health_check().interval, values::duration(given)?)),
    flag(Instance, "health-timeout", Value("TIME"), "a check that takes longer fails (default 30s)",
        |o, given| set(&mut o.health_check().timeout, values::duration(given)?)),
    flag(Instance, "health-retries", Value("N"), "so many failures in a row make it unhealthy (default 3)",
        |o, given| set(&mut o.health_check().retries, given.read("a number", |text| text.parse().ok())?)),
    flag(Instance, "health-start-period", Value("TIME"), "failures don't count for so long after a start",
        |o, given| set(&mut o.health_check().start_period, values::duration(given)?)),
    flag(Instance, "health-start-interval", Value("TIME"), "the pause between checks meanwhile (default 5s)",
        |o, given| set(&mut o.health_check().start_interval, values::duration(given)?)),
    flag(Instance, "no-healthcheck", Boolean, "leave out the image's health check",
        |o, given| set(&mut o.instance.no_health_check, given.boolean()?)),
    // A guest's first process needs no init to reap its orphans or to get its signals.
    flag(Instance, "init", Boolean, "", |_, given| given.boolean().map(drop)),
];
