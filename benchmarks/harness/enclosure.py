"""A private host for a container engine: its own mounts, network, processes and cgroups, all gone afterwards."""

import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness import BIN, BenchmarkError, Command, output_of

CGROUPS = Path("/sys/fs/cgroup")
# The engines keep locks, sockets and leases in these, whatever they are told.
SET_UP = """
set -e
mount -t tmpfs run /run
mount -t tmpfs shm /dev/shm
for folder in lib cache; do mkdir "$1/$folder"; mount --bind "$1/$folder" /var/$folder; done
mount --make-rshared /
ip link set lo up
echo ready
read -r _
"""
# Both versions' names. A cgroup has only some of them.
CAPS = {"memory.limit_in_bytes": 4 << 30, "memory.max": 4 << 30, "pids.max": 4096}
# A daemon writes wherever it likes: in /etc and /var/log, and to settings of the whole kernel. The kubelet and dockerd
# insist on these values, so they see files that have them already.
SEAL = """
mount --bind "$1" "$1"
mkdir /run/sys /run/settings
for folder in log tmp; do mkdir -m 1777 "$1/$folder"; mount --bind "$1/$folder" /var/$folder; done
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \\
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run/settings)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount -t sysfs sysfs /run/sys
for folder in class/net devices/virtual/net; do mount --bind /run/sys/$folder /sys/$folder; done
umount /run/sys
for folder in /etc/docker /sys/kernel/security; do [ ! -d $folder ] || mount -t tmpfs hidden $folder; done
[ -e /sys/fs/cgroup/cgroup.controllers ] || mount -o remount,bind,ro /sys/fs/cgroup
for folder in /proc/sys /sys /; do mount -o remount,bind,ro $folder; done
"""


@dataclass(frozen=True)
class Enclosure:
    folder: Path
    # The host's id of its first process.
    pid: int
    # The words that run a command inside.
    inside: Command

    def path(self, path: str | Path) -> Path:
        """Reaches one of its files from outside."""
        return Path(f"/proc/{self.pid}/root{path}")


def why_not_here() -> str | None:
    if Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"] or os.geteuid() != 0:
        return "container engines need the host's root"
    return None if all(os.access(own, os.W_OK) for own in own_cgroups().values()) else "the cgroups are read-only"


def own_cgroups() -> dict[Path, Path]:
    """For each hierarchy's mount, the folder to make ours in."""
    if (CGROUPS / "cgroup.controllers").exists():
        # Version 2 gives no controller to the children of a cgroup that has processes.
        return {CGROUPS: CGROUPS}
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if (mount := CGROUPS / (controllers.removeprefix("name=") or "unified")).is_dir():
            found[mount] = Path(f"{mount}{own}") if Path(f"{mount}{own}").is_dir() else mount
    return found


def remove_cgroup(top: Path) -> None:
    deadline = time.monotonic() + 60
    while top.exists():
        try:
            for folder, _, _ in os.walk(top, topdown=False):
                os.rmdir(folder)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def make_cgroup(folder: Path) -> None:
    folder.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems"):
        if (folder / "tasks").exists() and (folder / name).exists():
            (folder / name).write_text((folder.parent / name).read_text())


def joining(cgroups: list[Path]) -> list[str]:
    """The words that run a command in these."""
    lists = [folder / ("tasks" if (folder / "tasks").exists() else "cgroup.procs") for folder in cgroups]
    return ["sh", "-ec", "".join(f"echo 0 >{shlex.quote(str(path))}; " for path in lists) + 'exec "$@"', "sh"]


@contextmanager
def enclosure(folder: Path, *, hybrid: bool = True, own_network: bool = True) -> Iterator[Enclosure]:
    """Inside, a new cgroup is the root of each hierarchy. crun needs `hybrid` off, which hides version 2 beside 1.

    Without `own_network` it shares the caller's, which must be a private one.
    """
    kinds = ["--mount", "--uts", "--cgroup", "--pid", *(["--net"] if own_network else [])]
    with ExitStack() as stack:
        tops, script = [], ""
        for mount, own in own_cgroups().items():
            if mount.name == "unified" and not hybrid:
                script += f"umount {mount} && "
                continue
            tops.append(top := own / f"solo5-nabla-{os.urandom(6).hex()}")
            stack.callback(remove_cgroup, top)
            make_cgroup(top)
            make_cgroup(top / "engine")
            # Without the host's mount underneath, no engine takes that for the hierarchy.
            script += f"mount --bind {shlex.quote(str(top))} /mnt && umount -l {mount} && mount --move /mnt {mount} && "
            if (top / "cgroup.controllers").exists():
                script += f"echo 0 >{mount}/engine/cgroup.procs && "
        leaves = [top / "engine" for top in tops]
        unshare = ["unshare", *kinds, "--mount-proc"]
        # The cgroup namespace is rooted where its maker is, and version 2 wants no process left there.
        words = [
            *joining(tops),
            *unshare,
            "--fork",
            "bash",
            "-c",
            f"{script}true || exit\n{SET_UP}",
            "bash",
            str(folder),
        ]
        holder = stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdin and holder.stdout
        stack.callback(holder.stdin.close)
        if not holder.stdout.readline():
            raise BenchmarkError("can't make the namespaces for a container engine")
        for leaf in leaves:
            (leaf / "cgroup.procs").write_text(str(holder.pid))
        pid = int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())
        enter = ["nsenter", f"--target={pid}", *kinds]
        environment = ["env", "-i", f"PATH={BIN}:/usr/sbin:/usr/bin:/sbin:/bin", f"HOME={folder}"]
        yield Enclosure(folder, pid, [*joining(leaves), *enter, *environment])


def cap(host: Enclosure) -> None:
    for mount in own_cgroups():
        for name, most in CAPS.items():
            if (file := host.path(mount / name)).exists():
                file.write_text(str(most))


def seal(host: Enclosure) -> Enclosure:
    """For daemons that take a machine for their own: the host's root and its kernel's settings become read-only."""
    output_of([*host.inside, "sh", "-ec", SEAL, "sh", host.folder])
    return replace(host, inside=[*host.inside, "TMPDIR=/var/tmp"])
