"""The lab kernel's function tracer."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import BenchmarkError, output_of

from isolation.lab import require_lab

TRACEFS = Path("/sys/kernel/tracing")
BUFFER_KILOBYTES = 128 << 10
# One that does next to nothing, for when there is nothing to trace: an empty list would mean every task.
KTHREADD = 2


@dataclass(frozen=True)
class Function:
    address: int
    group: int
    in_soft_interrupt: bool
    hits: int
    first_call: int


@dataclass
class Trace:
    reader: "subprocess.Popen[str]"
    calls: int = 0
    functions: list[Function] = field(default_factory=list)


def set_to(name: str, value: object) -> None:
    (TRACEFS / name).write_text(str(value))


def symbols(*search: str) -> list[tuple[int, str]]:
    """There are a hundred thousand, too many for an emulated Python."""
    lines = output_of(["env", "LC_ALL=C", "grep", *search, "/proc/kallsyms"], 600).splitlines()
    return [(int(address, 16), name) for address, _, name, *_ in map(str.split, lines)]


def name_functions(samples: list[dict[str, Any]]) -> None:
    """Each sample's "reached" holds how often each address ran. This puts names for the addresses."""
    with tempfile.NamedTemporaryFile("w") as wanted:
        wanted.write("".join(f"{address:x}\n" for address in {it for sample in samples for it in sample["reached"]}))
        wanted.flush()
        names = dict(symbols("-F", "-f", wanted.name))
    for sample in samples:
        by_name = Counter[str]()
        for address, hits in sample["reached"].items():
            by_name[names.get(address, hex(address))] += hits
        sample["reached"] = dict(by_name.most_common())


class Tracer:
    def __init__(self, reader: Path) -> None:
        require_lab()
        self.reader = reader
        output_of(["mount", "-t", "tracefs", "tracefs", TRACEFS])
        # A counter is cheaper than an emulated clock.
        settings = {"tracing_on": 0, "buffer_size_kb": BUFFER_KILOBYTES, "trace_clock": "counter"}
        for name, value in {**settings, "options/function-fork": 1, "set_ftrace_pid": KTHREADD}.items():
            set_to(name, value)
        wanted = r" (__x64_sys_\w+|x64_sys_call|__secure_computing|exit_to_user_mode_prepare|signal_setup_done)$"
        self.addresses = {name: address for address, name in symbols("-E", wanted)}
        self.system_calls = {
            address: name.removeprefix("__x64_sys_") for name, address in self.addresses.items() if "__x64" in name
        }

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Rewrites every function's first instruction, which is slow, and slows all that runs meanwhile."""
        set_to("current_tracer", "function")
        try:
            yield
        finally:
            set_to("current_tracer", "nop")

    @contextmanager
    def tracing(self, tasks: Iterable[int], *reader_options: object) -> Iterator[Trace]:
        """Follows the tasks and their new children. The trace is filled in afterwards."""
        set_to("trace", "")
        set_to("set_ftrace_pid", " ".join(map(str, tasks)))
        command = list(map(str, [self.reader, TRACEFS / "per_cpu/cpu0/trace_pipe_raw", *reader_options]))
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
            os.setpriority(os.PRIO_PROCESS, reader.pid, -20)
            set_to("tracing_on", 1)
            try:
                yield (trace := Trace(reader))
            finally:
                set_to("tracing_on", 0)
                set_to("set_ftrace_pid", KTHREADD)
            lines = reader.communicate()[0].splitlines()
        statistics = (TRACEFS / "per_cpu/cpu0/stats").read_text()
        if reader.returncode != 0 or re.search(r"(overrun|dropped events): [1-9]", statistics):
            raise BenchmarkError(f"the trace is incomplete: {statistics}")
        trace.calls = int(lines[0])
        for group, soft, address, hits, first_call in (map(int, line.split()) for line in lines[1:]):
            trace.functions.append(Function(address, group, bool(soft), hits, first_call))
