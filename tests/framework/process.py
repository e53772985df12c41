"""What /proc says of a guest's process."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from framework.guest import wait_until


@dataclass
class Mapping:
    start: int
    end: int
    rights: str
    offset: int
    name: str
    details: dict = field(default_factory=dict)


def mappings(pid):
    found = []
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        if match := re.match(r"(\w+)-(\w+) (\S{4}) (\w+) \S+ \d+ *(.*)", line):
            start, end, rights, offset, name = match.groups()
            found.append(Mapping(int(start, 16), int(end, 16), rights, int(offset, 16), name))
        elif match := re.match(r"(\w+): +(\d+)", line):
            found[-1].details[match[1]] = int(match[2])
    return found


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def descriptors(pid):
    return {int(path.name): str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir()}


def read_memory(pid, address, size):
    """As a debugger does, which no key stops."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(address)
        return memory.read(size)


def figures(output):
    """The lines that a test guest's `report` prints."""
    return {label: int(value) for label, value in re.findall(r"^(\w+) (\d+)$", output, re.MULTILINE)}


def descendants(pid):
    """Maps the id of each living descendant to its name."""
    found = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for child in filter(is_alive, map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())):
            with suppress(FileNotFoundError, ProcessLookupError):
                found |= {child: status(child)["Name"], **descendants(child)}
    return found


def forks(pid):
    """The host's ids of a guest's processes, but for the first."""
    return sorted(child for child, name in descendants(pid).items() if name == "solo5-nabla" and is_fork(child, pid))


def is_fork(child, parent):
    """Process 1 of the namespace is the guest's init, which has the guest's name until the host first runs it."""
    try:
        ids = status(child)["NSpid"].split()
        return len(ids) > len(status(parent)["NSpid"].split()) and ids[-1] != "1"
    except (FileNotFoundError, ProcessLookupError):
        return False


def init_of(pid):
    """The host's id of a guest's init process, once that has taken its name."""
    (init,) = wait_until(lambda: [it for it, name in descendants(pid).items() if name == "solo5-init"], "init")
    return init


def is_asleep(pid):
    """Whether it has slept, unwoken, for a little while."""
    before = status(pid)
    time.sleep(0.05)
    after = status(pid)
    return after["State"][0] == "S" and before["voluntary_ctxt_switches"] == after["voluntary_ctxt_switches"]


def is_alive(pid):
    try:
        return status(pid)["State"][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def memory_of_host():
    """In bytes: what the host has, or less if a cgroup of this process says so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * 4096]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for cgroup in Path(path), *Path(path).parents:
            files = Path(f"/sys/fs/cgroup/{controllers}{cgroup}").glob("memory.*")
            texts = [it.read_text() for it in files if it.name in ("memory.max", "memory.limit_in_bytes")]
            limits += [int(text) for text in texts if text != "max\n"]
    return min(limits)
