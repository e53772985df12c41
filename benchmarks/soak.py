"""nginx and redis on volumes, under load for 20 minutes, while the storage worker is killed again and again.

Any error, wrong reply or lost write fails the run, and so does growth in memory or descriptors.
"""

import json
import os
import random
import socket
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import nginx
import redis
from block import killing_workers
from harness import BIN, BUILD, OURS, Bench, BenchmarkError, Plot, disks, output_of
from harness.clients import RANDOM_PAGE, REPORT, Page, check_reply, wrk
from harness.fleet import kilobytes
from harness.processes import running
from harness.servers import Server, as_guest, program, with_image

KEYS = 1000
BATCH = 20
BATCHES_PER_SECOND = 50
PAGE_SIZE = 256 << 10
# The site and redis's log outgrow this, so both guests' caches are full early on, and reads go to the server.
MEMORY = "--mem=48"
NO_REWRITE = "auto-aof-rewrite-percentage 0"
SAMPLES = 60

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Usage:
    seconds: float
    # Of each process, by name.
    kilobytes: dict[str, int]
    descriptors: dict[str, int]


def value(serial: int) -> bytes:
    return (b"%d," % serial).ljust(256, b".")


@contextmanager
def connection(address: str) -> Iterator[tuple[socket.socket, BinaryIO]]:
    with socket.create_connection((address, redis.PORT), timeout=60) as client, client.makefile("rb") as replies:
        yield client, replies


def expect(replies: BinaryIO, wanted: bytes, what: str) -> None:
    for line in wanted.splitlines(keepends=True):
        if (reply := replies.readline()) != line:
            raise BenchmarkError(f"{what}: redis said {reply[:80]!r}, not {line[:80]!r}")


def bulk(content: bytes) -> bytes:
    return b"$%d\r\n%s\r\n" % (len(content), content)


def write_until(stop: threading.Event, address: str) -> int:
    """Returns how many writes were acknowledged. redis counts them too, so losing an overwritten one shows."""
    done = 0
    with connection(address) as (client, replies):
        while not stop.wait(1 / BATCHES_PER_SECOND):
            serials = range(done, done := done + BATCH)
            client.sendall(
                b"".join(b"SET %d %s\r\nINCR writes\r\nGET %d\r\n" % (n % KEYS, value(n), n % KEYS) for n in serials)
            )
            expect(replies, b"".join(b"+OK\r\n:%d\r\n%s" % (n + 1, bulk(value(n))) for n in serials), "a write failed")
    return done


def check_writes(address: str, done: int) -> None:
    deadline = time.monotonic() + 600
    while redis.ask(address, "PING") != "PONG" and time.monotonic() < deadline:
        time.sleep(0.1)
    with connection(address) as (client, replies):
        latest = {b"%d" % (n % KEYS): value(n) for n in range(max(0, done - KEYS), done)}
        for key, content in {b"writes": b"%d" % done, **latest}.items():
            client.sendall(b"GET %s\r\n" % key)
            expect(replies, bulk(content), "a write was lost")


def page(number: int) -> Page:
    return Page(nginx.PORT, f"/{number}", random.Random(number).randbytes(PAGE_SIZE))


def read_until(stop: threading.Event, address: str, pages: int, seconds: int, script: Path) -> int:
    """Returns about how many pages were served. wrk checks status and size; the bytes are checked in between."""
    script.write_text(REPORT + RANDOM_PAGE % pages)
    served = 0.0
    while not stop.is_set():
        served += wrk(page(1), seconds, script, ["-c32"], address).rate * seconds
        for number in range(1, pages + 1):
            check_reply(address, page(number))
    return round(served)


def site_server(scratch: Path, store: disks.Server, pages: int) -> Server:
    server = nginx.make_server(scratch / "nginx")
    (site := scratch / "site").mkdir()
    for number in range(1, pages + 1):
        (site / str(number)).write_bytes(page(number).content)
    size = pages * PAGE_SIZE + (32 << 20)
    output_of(
        [program("mke2fs"), "-q", "-t", "ext4", "-b", "4096", "-d", site, scratch / "site.ext4", f"{size >> 10}K"]
    )
    store.do("volume", "create", "site", "--size", str(size))
    store.do("volume", "import", "site", scratch / "site.ext4")
    return replace(server, options=[MEMORY, f"--socket={store.socket}", "-v", f"site:{server.folder / 'pages'}:ro"])


def lasting_processes(store: disks.Server) -> list[Path]:
    """Ours in this network: the guests, their reconnectors and the server. A worker never lives long enough to grow."""
    found, network = [], os.readlink("/proc/self/ns/net")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "ns/net") == network and (process / "exe").readlink().is_relative_to(
                BUILD.resolve()
            ):
                found.append(process)
    worker = store.pids()[1]
    return [process for process in found if int(process.name) != worker]


def watch(processes: list[Path], seconds: float, clients: list[Future[int]]) -> list[Usage]:
    def memory(process: Path) -> int:
        text = "".join((process / file).read_text() for file in ("smaps_rollup", "status"))
        # Not its share of files, which goes with what else runs on the host.
        return kilobytes(text, "Pss_Anon|RssShmem|VmPTE")

    start, usages = time.monotonic(), []
    names = {f"{(it / 'comm').read_text().strip()} {it.name}": it for it in processes}
    for number in range(1, SAMPLES + 1):
        # A client ends early only if it has failed.
        for client in wait(clients, start + seconds * number / SAMPLES - time.monotonic(), FIRST_COMPLETED).done:
            client.result()
        descriptors = {name: len(os.listdir(it / "fd")) for name, it in names.items()}
        usages.append(Usage(time.monotonic() - start, {name: memory(it) for name, it in names.items()}, descriptors))
    return usages


def quarters(points: Points) -> tuple[list[float], list[float]]:
    """The second and the last. In the first, the caches fill."""
    values, quarter = [value for _, value in points], len(points) // 4
    return values[quarter : 2 * quarter], values[-quarter:]


def record_growth(
    bench: Bench, title: str, unit: str, samples: list[tuple[float, dict[str, int]]], allowed: float
) -> None:
    """Each process is judged alone, or a large one would hide a small one's growth."""
    lines = {name: [(seconds, float(it[name])) for seconds, it in samples] for name in samples[0][1]}
    before, after = quarters([(seconds, sum(it.values())) for seconds, it in samples])
    bench.record(
        f"soak, {title} in the last quarter",
        unit,
        {OURS: after, "second quarter": before},
        target=f"at most {allowed:g} times second quarter",
        plot=Plot("seconds", {name: [points] for name, points in lines.items()}),
    )
    for name, points in lines.items():
        first, last = map(statistics.median, quarters(points))
        # The quick size ends while the caches are still filling.
        if last > first * allowed and not bench.quick:
            raise BenchmarkError(f"the {title} of {name} grew from {first:,.0f} to {last:,.0f} {unit}")


def run(bench: Bench) -> None:
    if not bench.wants("soak"):
        return
    seconds, pages = float(os.environ.get("SOAK_SECONDS") or bench.size(1200, 1)), bench.size(256, 4)
    store, stop = disks.Server(bench.scratch / "store.sock"), threading.Event()
    store.do("format", bench.scratch / "store", "--size", f"{bench.size(2048, 128)}M")
    serve = [str(BIN / "solo5-blkserver"), "serve", f"--socket={store.socket}", f"--store={bench.scratch / 'store'}"]
    database = redis.make_server(bench.scratch / "redis", "appendonly yes", "appendfsync always", NO_REWRITE)
    volume = ["-v", f"redis:{database.folder / 'data'}:size={bench.size(1024, 32)}M"]
    database = replace(database, tap="redis", network="10.80.1", options=[MEMORY, f"--socket={store.socket}", *volume])
    database = with_image(database)

    with running(serve, "listening") as server:
        # It has a line for each kill.
        threading.Thread(target=list, args=[server.stdout], daemon=True).start()
        nginx_server = site_server(bench.scratch, store, pages)
        with as_guest(nginx_server) as site, as_guest(database) as address, ThreadPoolExecutor() as pool:
            processes = lasting_processes(store)
            reader = pool.submit(read_until, stop, site, pages, bench.size(10, 1), bench.scratch / "random.lua")
            writer = pool.submit(write_until, stop, address)
            try:
                with killing_workers(store, bench.size(1000, 200) / 1000):
                    usages = watch(processes, seconds, [reader, writer])
            finally:
                stop.set()
            served, written = reader.result(), writer.result()
        # That was `kill -9`, so what redis has now came from the disk.
        with as_guest(database) as address:
            check_writes(address, written)
        if not (kills := json.loads(store.do("status", "--json"))["restarts"]):
            raise BenchmarkError("no worker was killed")

    bench.record(f"soak, workers killed in {seconds:,.0f} s", "workers", {OURS: [kills]})
    bench.record("soak, pages served, with no error", "pages", {OURS: [served]})
    bench.record("soak, writes acknowledged, and found after kill -9", "writes", {OURS: [written]})
    record_growth(bench, "memory", "kB", [(it.seconds, it.kilobytes) for it in usages], 1.02)
    record_growth(bench, "descriptors", "descriptors", [(it.seconds, it.descriptors) for it in usages], 1)
