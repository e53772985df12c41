"""Start-up time, and what an idle guest costs."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import BIN, OURS, Absent, Bench, Command, Contender, built, output_of, upstream
from harness.processes import private_kilobytes, processor_seconds, running, start_time

NATIVE = """
#include <unistd.h>
int main(int count, char **words) {
    if (write(1, "ready\\n", 6) != 6) return 1;
    return count > 1 && words[1] ? pause() : 0;
}
"""


def build_native(scratch: Path) -> Path:
    source, program = scratch / "native.c", scratch / "native"
    source.write_text(NATIVE)
    output_of(["cc", "-O2", "-static", "-o", program, source])
    return program


def idle_memory(command: Command) -> float:
    # Beside a twin, so that the pages that instances share aren't counted as private.
    with running(command, "ready"), running(command, "ready") as guest:
        time.sleep(0.05)
        return private_kilobytes(guest.pid)


def idle_processor(command: Command, seconds: float) -> float:
    with running(command, "ready") as guest:
        time.sleep(0.05)
        before = processor_seconds(guest.pid)
        time.sleep(seconds)
        return (processor_seconds(guest.pid) - before) / seconds * 1e6


def run(bench: Bench) -> None:
    native = build_native(bench.scratch)
    nabla: Command = [BIN / "solo5-nabla", "run"]
    spt, spt_hello = upstream("tenders/spt/solo5-spt"), upstream("tests/test_hello/test_hello.spt")

    def beside_peers(measure: Callable[[Command], float], *commands: Command) -> dict[str, Contender]:
        ours, theirs, plain = commands
        peer = spt if isinstance(spt, Absent) else partial(measure, [spt, *theirs])
        return {
            OURS: partial(measure, [*nabla, *ours]),
            "solo5-spt": peer,
            "static native program": partial(measure, [native, *plain]),
        }

    runs = bench.size(10, 3)
    hello: list[Command] = [[built("unikernels/hello.nabla")], [str(spt_hello), "--solo5:quiet", "Hello_Solo5"], []]
    bench.compare_closely(
        "hello, start to exit",
        "µs",
        beside_peers(lambda command: start_time(command, runs), *hello),
        target="at most solo5-spt and at most 1.4 times static native program",
    )

    idle: list[Command] = [[built("tests/tour.nabla"), "idle"], [built("tests/tour.spt"), "idle"], ["idle"]]
    bench.compare(
        "an idle guest's private memory",
        "kB",
        beside_peers(lambda command: idle_memory(command), *idle),
        target="at most 100 kB",
    )
    seconds = bench.size(300, 10) / 1000
    bench.compare(
        "an idle guest's processor time",
        "µs/s",
        beside_peers(lambda command: idle_processor(command, seconds), *idle),
        target="at most 0 µs/s",
    )
