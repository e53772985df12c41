"""The same Solo5 image under our tender and under Solo5's."""

import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness import BIN, OURS, Absent, Bench, BenchmarkError, Command, Contender, built, output_of, upstream
from harness.processes import running, start_time

SECTOR = 512


def timed_in_guest(command: Command, operations: int, expected: str = "") -> float:
    """Nanoseconds for each operation, by the guest's own clock."""
    output = output_of(command)
    took = re.search(r"nanoseconds (\d+)", output)
    if not took or expected not in output:
        raise BenchmarkError(f"a wrong answer from {command[0]}: {output}")
    return int(took[1]) / operations


@contextmanager
def tap(name: str) -> Iterator[None]:
    output_of(["ip", "tuntap", "add", name, "mode", "tap"])
    try:
        output_of(["ip", "address", "add", "10.0.0.1/24", "dev", name])
        output_of(["ip", "link", "set", name, "up"])
        yield
    finally:
        output_of(["ip", "link", "delete", name])


def flood_ping(tender: Command, count: int) -> float:
    with tap("flood"), running([*tender, "--net:service=flood", built("tests/ping.spt")], "ready"):
        subprocess.run(["ping", "-qc1", "-i0.01", "-w5", "10.0.0.2"], capture_output=True, check=False)
        summary = output_of(["ping", "-fq", "-c", str(count), "10.0.0.2"])
    took = re.search(rf"{count} received, 0% packet loss, time (\d+)ms", summary)
    if not took:
        raise BenchmarkError(f"pings were lost: {summary}")
    return int(took[1]) * 1000 / count


def run(bench: Bench) -> None:
    theirs = upstream("tenders/spt/solo5-spt")

    def under_both(measure: Callable[[Command], float]) -> dict[str, Contender]:
        peer = theirs if isinstance(theirs, Absent) else lambda: measure([theirs])
        return {OURS: lambda: measure([BIN / "solo5-spt"]), "solo5-spt": peer}

    sectors, passes = bench.size(1 << 17, 64), 2
    disk = bench.scratch / "disk.img"
    disk.write_bytes((b"\3" + bytes(SECTOR - 1)) * sectors)
    reader: Command = [f"--block:storage={disk}", built("tests/tour-disk.spt"), "sum", str(passes)]
    total = sectors * passes
    bench.compare(
        "spt: sequential 512-byte reads of a cached file",
        "reads/µs",
        under_both(lambda tender: 1000 / timed_in_guest([*tender, *reader], total, f"sum {3 * total}\n")),
        target="at least 4 times solo5-spt",
    )

    tour, runs = built("tests/tour.spt"), bench.size(400, 3)
    start = under_both(lambda tender: start_time([*tender, tour, "say", "hello"], runs))
    bench.compare("spt: start to exit", "µs", start, target="at most solo5-spt")

    pings = bench.size(30_000, 100)
    ping = under_both(lambda tender: flood_ping(tender, pings))
    bench.compare("spt: flood ping, each", "µs", ping, target="at most solo5-spt")

    calls = bench.size(300_000, 100)
    clock = under_both(lambda tender: timed_in_guest([*tender, tour, "repeat-clock", str(calls)], calls))
    bench.compare("spt: solo5_clock_monotonic", "ns", clock, target="at most solo5-spt")

    def hypercall(image: str) -> Contender:
        command: Command = [BIN / "solo5-nabla", "run", built(image), "repeat-hypercall", str(calls)]
        return lambda: timed_in_guest(command, calls)

    for how, image in [("as Solo5's bindings make it", "tour.hvt"), ("that has to trap", "tour-unrecognised.hvt")]:
        kinds = {"an hvt image": hypercall(f"tests/{image}"), "a nabla image": hypercall("tests/tour.nabla")}
        bench.compare(f"hvt: an empty hypercall {how}", "ns", kinds, target="at most 4,000 ns more than a nabla image")
