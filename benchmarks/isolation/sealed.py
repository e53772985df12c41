"""Takes the filter and the descriptors of each sealed process in the lab, and tells which policy it is under."""

import ctypes
import fcntl
import os
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness import ROOT, BenchmarkError

from isolation import filters

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_SECCOMP_GET_FILTER = 17, 0x4206, 0x4207, 0x420C
SYS_PTRACE, SYS_PIDFD_GETFD = 101, 438
ANY_CHILD = 0x40000000
# Above every number that a copy will be moved to.
COPIES_FROM = 600


@dataclass(frozen=True)
class Sandbox:
    program: filters.Program
    # Our copy of each of its descriptors, by the number that it has there.
    descriptors: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Policy:
    # The numbers of the calls that it always allows, and of all that it may.
    always: frozenset[int]
    possible: frozenset[int]


def read_rules(path: Path) -> list[dict[str, str]]:
    policy = tomllib.loads(path.read_text())
    return [*(read_rules(path.with_stem(policy["extends"])) if "extends" in policy else []), *policy["rule"]]


def our_policies() -> dict[str, Policy]:
    """From the narrowest up."""
    policies = {}
    for path in sorted((ROOT / "seccomp-policies").glob("*.toml")):
        if path.stem != "Cargo":
            calls = [(filters.call_number(rule["call"]), "for" in rule) for rule in read_rules(path)]
            always = frozenset(number for number, optional in calls if not optional)
            policies[path.stem] = Policy(always, frozenset(number for number, _ in calls))
    return dict(sorted(policies.items(), key=lambda it: len(it[1].possible)))


def policy_of(sandbox: Sandbox, policies: dict[str, Policy]) -> str:
    calls = {aim.number for aim in filters.aims(sandbox.program)}
    for name, policy in policies.items():
        if policy.always <= calls <= policy.possible:
            return name
    raise BenchmarkError(f"no policy allows just these calls, which a process may make: {sorted(calls)}")


def system_call(*arguments: int) -> int:
    result = int(ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def sealed_processes() -> set[int]:
    found = set()
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if b"Seccomp:\t2" in (text := status.read_bytes()) and b"State:\tZ" not in text:
                found.add(int(status.parent.name))
    return found


def capture(pid: int) -> Sandbox:
    system_call(SYS_PTRACE, PTRACE_SEIZE, pid, 0, 0)
    system_call(SYS_PTRACE, PTRACE_INTERRUPT, pid, 0, 0)
    os.waitpid(pid, ANY_CHILD)
    room = ctypes.create_string_buffer(4096 * filters.LAYOUT.size)
    length = system_call(SYS_PTRACE, PTRACE_SECCOMP_GET_FILTER, pid, 0, ctypes.addressof(room))
    handle, descriptors = os.pidfd_open(pid), {}
    for number in sorted(map(int, os.listdir(f"/proc/{pid}/fd"))):
        copy = system_call(SYS_PIDFD_GETFD, handle, number, 0)
        descriptors[number] = fcntl.fcntl(copy, fcntl.F_DUPFD_CLOEXEC, COPIES_FROM)
        os.close(copy)
    os.close(handle)
    system_call(SYS_PTRACE, PTRACE_DETACH, pid, 0, 0)
    return Sandbox(filters.rules_alone(filters.decode(room.raw)[:length]), descriptors)
