"""Runs trinity under each filter. This is the only module that starts trinity, and it does so only in the lab."""

import ctypes
import os
import re
import resource
import select
import shutil
import signal
import struct
import tempfile
from collections import ChainMap, Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from harness import BenchmarkError, output_of
from harness.namespace import CLONE_NEWNET
from harness.servers import program

from isolation import filters, lab
from isolation.ftrace import TRACEFS, Trace, Tracer, name_functions
from isolation.scene import Cast, Scene
from isolation.sealed import Sandbox

USER = 60000
CLONE_NEWIPC = 0x08000000
CGROUP = Path("/sys/fs/cgroup/trinity")
# fanotify_mark taints the kernel, at which trinity stops. Debian gives perf events to no user, and trinity is slow to
# give up on them.
RANDOM = ["-x", "fanotify_mark", "--disable-fds=perf"]
# Calls that trinity avoids, and that the shim can make in its place.
STAND_INS = {"clone", "setitimer", "arch_prctl"}
# What the shim calls first; where a call enters the filter; where it ends; what starts a signal handler.
MARKS = ["__x64_sys_getpgrp", "__secure_computing", "exit_to_user_mode_prepare", "signal_setup_done"]
# As in trinity_shim.c.
NUMBER, DESCRIPTOR, POINTER, ADDRESS, LENGTH = range(5)
MOST, MOST_FILTERS = 1024, 32
# Seconds for one start of trinity, which now and then gets stuck.
PATIENCE = 180
STARTS = 20


@dataclass(frozen=True)
class Job:
    cast: Cast
    # Filters that come from no process of the scene.
    others: dict[str, filters.Program]
    # Filters that get the same calls, and whether to aim, which takes just one.
    runs: list[tuple[list[str], bool]]
    seeds: list[int]
    calls: int


def argument_kinds(call: str) -> list[int]:
    """By the names and types that the kernel gives them."""
    description = (TRACEFS / f"events/syscalls/sys_enter_{call}/format").read_text()
    fields = re.findall(r"field:(.*?)(\w+);", description.partition("__syscall_nr;")[2])

    def kind(of_type: str, name: str) -> int:
        if "*" in of_type:
            return POINTER
        return (
            DESCRIPTOR if name.endswith("fd") else {"addr": ADDRESS, "start": ADDRESS, "len": LENGTH}.get(name, NUMBER)
        )

    return [*(kind(*field) for field in fields), *[NUMBER] * (6 - len(fields))]


def descriptors_of(sandboxes: list[Sandbox]) -> dict[int, int]:
    """Where several have one number, the first's."""
    return dict(ChainMap(*(sandbox.descriptors for sandbox in sandboxes)))


class Fuzzer:
    def __init__(self, folder: Path, tracer: Tracer) -> None:
        self.folder, self.tracer, self.log = folder, tracer, folder / "trinity.log"
        self.trinity = program("trinity")
        CGROUP.mkdir()
        self.write_job([], [], 0)
        os.waitpid(self.start({}, ["-L"]), 0)
        table = re.findall(r"entrypoint (\d+) (\w+) : \[64-bit\] \w+( AVOID)?", self.log.read_text())
        self.names = {int(number): name for number, name, _ in table}
        self.avoided = {int(number) for number, _, avoided in table if avoided}
        if self.names.get(1) != "write":
            raise BenchmarkError(f"can't read trinity's list of calls: {self.log.read_text()[-500:]}")

    def kernel_name(self, number: int) -> str:
        """Trinity and libseccomp each call a few by another name than the kernel does."""
        for name in (self.names[number], filters.call_name(number)):
            if (TRACEFS / f"events/syscalls/sys_enter_{name}").exists():
                return name
        raise BenchmarkError(f"the kernel doesn't describe {self.names[number]}")

    def write_job(self, sandboxes: list[Sandbox], aims: list[filters.Aim], seed: int) -> None:
        numbers = list(descriptors_of(sandboxes))
        job = struct.pack("4I", len(sandboxes), len(numbers), len(aims), seed)
        for code in [it.program for it in sandboxes] + [[]] * (MOST_FILTERS - len(sandboxes)):
            job += struct.pack(f"Q{MOST * filters.LAYOUT.size}s", len(code), filters.encode(code))
        job += struct.pack(f"{MOST}i", *numbers, *[0] * (MOST - len(numbers)))
        kinds = {number: argument_kinds(self.kernel_name(number)) for number in {aim.number for aim in aims}}
        for aim in aims:
            words = [part for word in aim.words for part in word]
            job += struct.pack("56I", aim.number, aim.number in self.avoided, *kinds[aim.number], *words)
        (self.folder / "job").write_bytes(job)

    def start(self, descriptors: dict[int, int], options: list[str]) -> int:
        work = Path(tempfile.mkdtemp(prefix="work", dir=self.folder))
        (work / "victims").mkdir()
        # Trinity overruns a buffer when it prints a large size that is not a round one.
        for size in (0, 100, 64 << 10):
            (work / "victims" / str(size)).write_bytes(bytes(size))
        for path in (work, *work.rglob("*")):
            os.chown(path, USER, USER)
        if pid := os.fork():
            return pid
        try:
            self.become_trinity(descriptors, work, options)
        except BaseException as error:
            os.write(2, f"{error!r}\n".encode())
        os._exit(1)

    def become_trinity(self, descriptors: dict[int, int], work: Path, options: list[str]) -> NoReturn:
        log = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for number, copy in ({1: log, 2: log} | descriptors).items():
            os.dup2(copy, number)
        lab.require_lab()
        (CGROUP / "cgroup.procs").write_text("0")
        if ctypes.CDLL(None).unshare(CLONE_NEWNET | CLONE_NEWIPC) != 0:
            raise BenchmarkError("can't leave the network")
        os.setsid()
        os.chdir(work)
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))
        os.setgroups([])
        os.setresgid(USER, USER, USER)
        os.setresuid(USER, USER, USER)
        words = ["trinity", "-q", "-q", "-l", "off", "-a", "64", "-V", str(work / "victims"), *options]
        os.execve(self.trinity, words, {"LD_PRELOAD": str(self.folder / "trinity_shim.so")})

    def trace(self, sandboxes: list[Sandbox], options: list[str], calls: int) -> Trace | None:
        """Until that many calls have been made, or trinity gives up."""
        pid = self.start(descriptors_of(sandboxes), options)
        if not os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
            # It crashed while it set up, which another seed may avoid.
            return None
        marks = [self.tracer.addresses[name] for name in MARKS]
        with self.tracer.tracing([pid], "calls", calls, len(sandboxes), *marks) as trace:
            os.kill(pid, signal.SIGCONT)
            with open(os.pidfd_open(pid), "rb", buffering=0) as ended:
                select.select([ended, trace.reader.stdout or ended], [], [], PATIENCE)
            (CGROUP / "cgroup.kill").write_text("1")
        os.waitpid(pid, 0)
        for work in self.folder.glob("work*"):
            shutil.rmtree(work, ignore_errors=True)
        return trace

    def plan(self, sandboxes: list[Sandbox], *, aimed: bool) -> tuple[list[filters.Aim], list[str]]:
        """Returns what the shim aims at, and trinity's options."""
        if not aimed:
            # Trinity forks for each exec, which is slow, and of no use to a filter that refuses it.
            if all(sandbox.descriptors or sandbox.program == filters.DENY_ALL for sandbox in sandboxes):
                allowed = {self.names.get(aim.number) for it in sandboxes for aim in filters.aims(it.program)}
                return [], [*RANDOM, "-C1", *(f"-x{name}" for name in ("execve", "execveat") if name not in allowed)]
            return [], [*RANDOM, "-C2"]
        known = [aim for aim in filters.aims(sandboxes[0].program) if aim.number in self.names]
        aims = [aim for aim in known if aim.number not in self.avoided or self.names[aim.number] in STAND_INS]
        numbers = sorted({aim.number for aim in aims} - self.avoided)
        return aims, ["--enable-fds=pipes", "-C1", *(f"-c{self.names[number]},64" for number in numbers)]

    def run(self, sandboxes: list[Sandbox], seed: int, calls: int, *, aimed: bool) -> list[dict[str, Any]]:
        """For each sandbox: how many calls passed, and the call in which each function was first reached."""
        aims, options = self.plan(sandboxes, aimed=aimed)
        made, reached, first_calls = 0, [Counter[int]() for _ in sandboxes], [dict[int, int]() for _ in sandboxes]
        # Far apart, because trinity counts up from its seed for each new child.
        for own_seed in ((seed * STARTS + start) * 1_000_000 for start in range(STARTS)):
            self.write_job(sandboxes, aims, own_seed)
            if (trace := self.trace(sandboxes, [f"-s{own_seed}", *options], calls - made)) is None:
                continue
            for function in trace.functions:
                first_calls[function.group].setdefault(function.address, made + function.first_call)
                reached[function.group][function.address] += function.hits
            if (made := made + trace.calls) == calls:
                entry = self.tracer.addresses["x64_sys_call"]
                return [
                    {"passed": hits[entry], "reached": hits, "first_calls": sorted(it.values())}
                    for hits, it in zip(reached, first_calls, strict=True)
                ]
        raise BenchmarkError(f"trinity made only {made} calls in {STARTS} starts: {self.log.read_bytes()[-500:]!r}")


def work(job: Job) -> list[dict[str, Any]]:
    folder = Path(shutil.copytree(Path.cwd(), Path(tempfile.gettempdir(), "trinity"), symlinks=True))
    folder.chmod(0o755)
    scene = Scene(folder)
    sandboxes = {name: Sandbox(it) for name, it in job.others.items()} | scene.sandboxes(job.cast)
    tracer = Tracer(folder / "trace_reader")
    # Each attempt to load a module for some rare protocol would take most of a second.
    Path("/proc/sys/kernel/modprobe").write_text("\n")
    # Trinity would read this after each call. An oops ends the lab anyway.
    (folder / "unreadable").touch(0o600)
    output_of(["mount", "--bind", folder / "unreadable", "/proc/sys/kernel/tainted"])
    fuzzer, results = Fuzzer(folder, tracer), []
    runs = [([name for name in names if name in sandboxes], aimed) for names, aimed in job.runs]
    seeded = [(names, aimed, seed) for seed in job.seeds for names, aimed in runs if names]
    with tracer.hooked():
        for number, (names, aimed, seed) in enumerate(seeded, start=1):
            scene.send_frames()
            outcomes = fuzzer.run([sandboxes[name] for name in names], seed, job.calls, aimed=aimed)
            for name, outcome in zip(names, outcomes, strict=True):
                results.append({"filter": name, "aimed": aimed, **outcome})
                counts = f"{len(outcome['first_calls'])} functions; {outcome['passed']} calls passed"
                lab.progress(
                    f"{number} of {len(seeded)}: {name}, {'aimed' if aimed else 'random'}, seed {seed}: {counts}"
                )
    name_functions(results)
    return results


def main() -> None:
    lab.serve(work)
