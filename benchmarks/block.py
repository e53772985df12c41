"""Block I/O over the ring. Set TMPDIR to choose the file system under test; it must take O_DIRECT."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from harness import OURS, Absent, Bench, Command, Contender, disks
from harness.disks import Load, Server, figures, our_guest, rate
from harness.processes import processor_seconds, running

RATE = "k/s"


class Rig:
    """Makes each thing when a row first needs it, so that one row alone is quick."""

    def __init__(self, bench: Bench, stack: ExitStack) -> None:
        self.bench, self.stack = bench, stack
        self.milliseconds = bench.size(300, 10)

    @cached_property
    def disk(self) -> Path:
        path = self.bench.scratch / "disk.img"
        disks.make_disk(path, self.bench.size(256, 4) << 20)
        return path

    @cached_property
    def pread(self) -> Path:
        return disks.build_pread(self.bench.scratch)

    @cached_property
    def spt(self) -> tuple[Path, Path] | Absent:
        return disks.build_spt(self.bench.scratch)

    @cached_property
    def ram_server(self) -> Server:
        return self.stack.enter_context(disks.server(self.disk, "ram", in_memory=True))

    @cached_property
    def file_server(self) -> Server:
        return self.stack.enter_context(disks.server(self.disk, "file", in_memory=False))

    @cached_property
    def crowded_server(self) -> Server:
        server = self.stack.enter_context(disks.server(self.disk, "crowded", in_memory=True))
        for number in range(self.bench.size(256, 3)):
            server.do("volume", "create", f"idle{number}", "--size", "1M", "--ram")
            self.stack.enter_context(running([*server.guest(f"idle{number}"), "idle"], "ready"))
        return server

    def cached_rate(self, command: Command) -> float:
        disks.cache(self.disk)
        return rate(command)

    def ours_cached(self, load: Load, *options: str, prefix: Command = ()) -> float:
        return self.cached_rate([*prefix, *our_guest(self.disk, *options), *load.words()])

    def by_pread(self, load: Load, prefix: Command = ()) -> float:
        return self.cached_rate([*prefix, self.pread, self.disk, " ".join(load.words())])

    def by_spt(self, load: Load) -> Contender:
        if isinstance(self.spt, Absent):
            return self.spt
        tender, image = self.spt
        sector = f"--block-sector-size:storage={load.size}"
        return lambda: self.cached_rate([tender, f"--block:storage={self.disk}", sector, image, *load.words()])

    def uncached(self, load: Load) -> dict[str, Contender]:
        def on_disk(measure: Callable[[Load, Path], float], *tools: str) -> Contender:
            def sample() -> float:
                disks.uncache(self.disk)
                return measure(load, self.disk)

            missing = [tool for tool in tools if not shutil.which(tool)]
            return Absent(f"{missing[0]} isn't installed") if missing else sample

        return {
            OURS: on_disk(lambda load, disk: rate([*our_guest(disk, "--block-cache:storage=off"), *load.words()])),
            "fio, libaio": on_disk(disks.fio_on_file, "fio"),
            "qemu-storage-daemon, NBD": on_disk(disks.fio_over_nbd, "fio", "qemu-storage-daemon"),
        }


def microseconds(measure_rate: Callable[[], float]) -> Callable[[], float]:
    return lambda: 1000 / measure_rate()


def cached_file(rig: Rig) -> None:
    sequential = Load("read", 512, 0, rig.milliseconds, "sequential")
    for title, load, target in [
        ("cached file, sequential 512 B reads", sequential, "at least 4 times solo5-spt"),
        (
            "cached file, random 4 KiB reads, one at a time",
            Load("read", 4096, 0, rig.milliseconds),
            "at least 0.5 times solo5-spt",
        ),
    ]:
        if rig.bench.wants(title):
            contenders = {
                OURS: partial(rig.ours_cached, load),
                "solo5-spt": rig.by_spt(load),
                "pread": partial(rig.by_pread, load),
                "--block-mode=direct": partial(rig.ours_cached, load, "--block-mode:storage=direct"),
            }
            rig.bench.compare(title, RATE, contenders, target=target)


def latency(rig: Rig) -> None:
    ping, read = Load("ping", 512, 1, rig.milliseconds), Load("read", 4096, 0, rig.milliseconds)
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    rig.bench.compare(
        "null request, two cores", "µs", {OURS: microseconds(lambda: rig.ours_cached(ping))}, target="under 0.5 µs"
    )
    rig.bench.compare(
        "null request, one core",
        "µs",
        {OURS: microseconds(lambda: rig.ours_cached(ping, prefix=one_core))},
        target="under 10 µs",
    )
    rig.bench.compare(
        "cached file, random 4 KiB reads, one core",
        "µs",
        {
            OURS: microseconds(lambda: rig.ours_cached(read, prefix=one_core)),
            "pread": microseconds(lambda: rig.by_pread(read, one_core)),
        },
        target="under 10 µs more than pread",
    )


def ram_volume(rig: Rig) -> None:
    def compare(label: str, size: int, target: str) -> None:
        queued, waiting = (Load("read", size, depth, rig.milliseconds) for depth in (32, 0))
        contenders = {
            OURS: lambda: rate([*rig.ram_server.guest(), *queued.words()]),
            "pread, cached file": lambda: rig.by_pread(waiting),
        }
        rig.bench.compare(f"RAM volume, random {label} reads, depth 32", RATE, contenders, target=target)

    compare("4 KiB", 4096, "at least 2 times pread, cached file")
    compare("512 B", 512, "at least 5 times pread, cached file")


def direct_file(rig: Rig, operation: str) -> None:
    near_fio = "at least 0.9 times fio, libaio"
    for depth, target in (1, near_fio), (32, f"{near_fio} and at least 3 times qemu-storage-daemon, NBD"):
        load = Load(operation, 4096, depth, rig.milliseconds)
        rig.bench.compare(
            f"O_DIRECT, random 4 KiB {operation}s, depth {depth}", RATE, rig.uncached(load), target=target
        )


def busy_core(rig: Rig) -> None:
    for depth in 1, 32:
        title = f"another process keeps a core busy, O_DIRECT reads, depth {depth}"
        if rig.bench.wants(title):
            contenders = rig.uncached(Load("read", 4096, depth, rig.milliseconds))
            del contenders["qemu-storage-daemon, NBD"]
            with running(["sh", "-c", "echo ready; while :; do :; done"], "ready"):
                rig.bench.compare(title, RATE, contenders, target="at least 0.6 times fio, libaio")


@contextmanager
def killing_workers(server: Server, period: float) -> Iterator[None]:
    """Kills one in the middle of each period."""
    stop = threading.Event()

    def kill() -> None:
        due = time.monotonic() + period / 2
        while not stop.wait(due - time.monotonic()):
            if worker := server.pids()[1]:
                with suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGKILL)
            due += period

    with ThreadPoolExecutor() as pool:
        killer = pool.submit(kill)
        try:
            yield
        finally:
            stop.set()
    # Had it failed unseen, the row would show no loss at all.
    killer.result()


def worker_kills(rig: Rig, where: str, server: Callable[[], Server], target: str) -> None:
    period = rig.bench.size(1000, 50)

    def command(operation: str) -> Command:
        return [*server().guest(), *Load(operation, 4096, 32, 2 * period).words()]

    def under_kills(measure: Callable[[Command], float], operation: str) -> float:
        with killing_workers(server(), period / 1000):
            return measure(command(operation))

    def undisturbed(measure: Callable[[Command], float], operation: str) -> float:
        return measure(command(operation))

    def longest_pause(command: Command) -> float:
        return figures(command)["longest-gap"] / 1e6

    for what, unit, measure, operation, goal in [
        ("reads", RATE, rate, "read", target),
        ("writes", RATE, rate, "write", target),
        ("longest pause", "ms", longest_pause, "write", "under 100 ms"),
    ]:
        contenders = {
            OURS: partial(under_kills, measure, operation),
            "no kills": partial(undisturbed, measure, operation),
        }
        rig.bench.compare(f"a worker killed every second, {where}, {what}", unit, contenders, target=goal)


def idle_guests(rig: Rig) -> None:
    load = Load("read", 4096, 32, rig.milliseconds).words()

    def server_time() -> float:
        pids, seconds = rig.crowded_server.pids(), rig.milliseconds / 1000
        time.sleep(seconds)
        before = sum(map(processor_seconds, pids))
        time.sleep(seconds)
        return (sum(map(processor_seconds, pids)) - before) / seconds * 1e6

    contenders = {
        OURS: lambda: rate([*rig.crowded_server.guest(), *load]),
        "alone on its server": lambda: rate([*rig.ram_server.guest(), *load]),
    }
    rig.bench.compare(
        "256 idle guests attached, a busy one's reads",
        RATE,
        contenders,
        target="at least 0.9 times alone on its server",
    )
    rig.bench.compare(
        "256 idle guests attached, the server's processor time", "µs/s", {OURS: server_time}, target="at most 0 µs/s"
    )


def run(bench: Bench) -> None:
    with ExitStack() as stack:
        rig = Rig(bench, stack)
        cached_file(rig)
        latency(rig)
        ram_volume(rig)
        worker_kills(rig, "RAM volume", lambda: rig.ram_server, "at least 0.98 times no kills")
        worker_kills(rig, "O_DIRECT file", lambda: rig.file_server, "at least 0.9 times no kills")
        idle_guests(rig)
        direct_file(rig, "read")
        busy_core(rig)
        # Last, because fio overwrites what the reads check.
        direct_file(rig, "write")
