"""The same Solo5 image under our tender and under Solo5's."""

import os
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness import BIN, OURS, Absent, Bench, BenchmarkError, Command, Contender, built, each, output_of, upstream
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


def round_trips(tender: Command, count: int) -> list[float]:
    """Each ping follows the last one's reply. In microseconds, sorted."""
    with tap("flood"), running([*tender, "--net:service=flood", built("tests/ping.spt")], "ready"):
        subprocess.run(["ping", "-qc1", "-i0.01", "-w5", "10.0.0.2"], capture_output=True, check=False)
        with tempfile.TemporaryFile("w+") as report:
            # A reader of its lines would take a core.
            subprocess.run(["ping", "-nA", "-i0", "-c", str(count), "10.0.0.2"], stdout=report, check=False)
            report.seek(0)
            text = report.read()
    times = re.findall(r"time=([\d.]+) ms$", text, re.MULTILINE)
    if len(times) != count or "wrong data" in text:
        raise BenchmarkError(f"pings were lost or damaged: {text[-300:]}")
    return sorted(float(it) * 1000 for it in times)


def compare_pings(bench: Bench, tenders: Mapping[str, Command | Absent]) -> None:
    if not bench.wants(title := "spt: a ping's round trip"):
        return
    count = bench.size(30_000, 100)
    ways = {name: it if isinstance(it, Absent) else partial(round_trips, it, count) for name, it in tenders.items()}
    samples = bench.take_turns(ways)
    bench.record(f"{title}, mean", "µs", each(samples, statistics.fmean), target="at most solo5-spt")
    bench.record(f"{title}, median", "µs", each(samples, statistics.median))
    bench.record(f"{title}, 99th percentile", "µs", each(samples, lambda it: it[count * 99 // 100]))


def compare_hvt_starts(bench: Bench, runs: int) -> None:
    """Of Solo5's own hello, which its tender is sure to take."""
    hello = upstream("tests/test_hello/test_hello.hvt")

    def starts(tender: Path | Absent) -> Contender:
        if isinstance(hello, Absent):
            return hello
        if isinstance(tender, Absent):
            return tender
        return partial(start_time, [tender, hello, "--solo5:quiet", "Hello_Solo5"], runs)

    has_kvm = os.access("/dev/kvm", os.R_OK | os.W_OK)
    theirs = upstream("tenders/hvt/solo5-hvt") if has_kvm else Absent("it needs /dev/kvm")
    bench.compare_closely("hvt: start to exit", "µs", {OURS: starts(BIN / "solo5-hvt"), "solo5-hvt": starts(theirs)})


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

    tour, runs = built("tests/tour.spt"), bench.size(10, 3)
    start = under_both(lambda tender: start_time([*tender, tour, "say", "hello"], runs))
    bench.compare_closely("spt: start to exit", "µs", start, target="at most solo5-spt")

    compare_pings(bench, {OURS: [BIN / "solo5-spt"], "solo5-spt": theirs if isinstance(theirs, Absent) else [theirs]})

    calls = bench.size(300_000, 100)
    clock = under_both(lambda tender: timed_in_guest([*tender, tour, "repeat-clock", str(calls)], calls))
    bench.compare("spt: solo5_clock_monotonic", "ns", clock, target="at most solo5-spt")

    compare_hvt_starts(bench, runs)

    def hypercall(image: str) -> Contender:
        command: Command = [BIN / "solo5-nabla", "run", built(image), "repeat-hypercall", str(calls)]
        return lambda: timed_in_guest(command, calls)

    for how, image in [("as Solo5's bindings make it", "tour.hvt"), ("that has to trap", "tour-unrecognised.hvt")]:
        kinds = {"an hvt image": hypercall(f"tests/{image}"), "a nabla image": hypercall("tests/tour.nabla")}
        bench.compare(f"hvt: an empty hypercall {how}", "ns", kinds, target="at most 4,000 ns more than a nabla image")
