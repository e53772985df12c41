"""The contenders of the block benchmark: our guest, the same source on other runtimes, fio and qemu-storage-daemon."""

import array
import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import BIN, ROOT, Absent, BenchmarkError, Command, built, output_of, upstream
from harness.processes import running

GUESTS = ROOT / "benchmarks" / "guests"
SECTOR_WORDS = 64


@dataclass(frozen=True)
class Load:
    operation: str
    size: int
    # 0 for the calls that wait.
    depth: int
    milliseconds: int
    order: str = "random"

    def words(self) -> list[str]:
        return [self.operation, self.order, str(self.size), str(self.depth), str(self.milliseconds)]


def make_disk(path: Path, size: int) -> None:
    """Writes what guests/block.c expects, a page at a time: a file written in larger pieces is slower to overwrite."""
    page = array.array("Q", os.urandom(4096))
    with path.open("wb", buffering=0) as file:
        for start in range(0, size, 4096):
            page[::SECTOR_WORDS] = page[SECTOR_WORDS - 1 :: SECTOR_WORDS] = array.array(
                "Q", range(start, start + 4096, 512)
            )
            file.write(page)
        os.fsync(file.fileno())


def cache(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def uncache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def figures(command: Command) -> dict[str, int]:
    """What guests/block.c prints. It fails, and so does this, on any wrong data."""
    lines = (line.split() for line in output_of(command).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) == 2 and words[1].isdigit()}


def rate(command: Command) -> float:
    """Thousands of requests a second."""
    result = figures(command)
    return result["requests"] / result["nanoseconds"] * 1e6


def our_guest(source: str | Path, *options: str) -> list[str | Path]:
    image = built("tests/bench_block.nabla")
    return [BIN / "solo5-nabla", "run", "--mem=16", f"--block:storage={source}", *options, image]


def build_pread(scratch: Path) -> Path:
    sources = [GUESTS / "block.c", GUESTS / "block_pread.c"]
    output_of(["cc", "-O2", "-DPLAIN_SOLO5", "-I", built("include/solo5"), "-o", scratch / "pread", *sources])
    return scratch / "pread"


def build_spt(scratch: Path) -> tuple[Path, Path] | Absent:
    """Upstream's tender, and the guest with upstream's bindings."""
    tender, compiler = upstream("tenders/spt/solo5-spt"), upstream("toolchain/bin/x86_64-solo5-none-static-cc")
    if isinstance(tender, Absent):
        return tender
    if isinstance(compiler, Absent):
        return compiler
    sources = [GUESTS / "block.c", built("manifests/benchmarks/guests/block.c")]
    output_of([compiler, "-O2", "-DPLAIN_SOLO5", "-z", "solo5-abi=spt", "-o", scratch / "block.spt", *sources])
    return tender, scratch / "block.spt"


def fio(load: Load, size: int, *target: str) -> float:
    """Thousands of requests a second."""
    shape = [f"--rw=rand{load.operation}", f"--bs={load.size}", f"--iodepth={max(load.depth, 1)}", f"--size={size}"]
    timing = ["--time_based", f"--runtime={load.milliseconds}ms", "--norandommap", "--randrepeat=0", "--gtod_reduce=1"]
    output = output_of(["fio", "--name=peer", "--output-format=json", *shape, *timing, *target])
    return float(json.loads(output[output.index("{") :])["jobs"][0][load.operation]["iops"]) / 1000


def fio_on_file(load: Load, disk: Path) -> float:
    name = str(disk).replace(":", "\\:")
    return fio(load, disk.stat().st_size, "--ioengine=libaio", "--direct=1", f"--filename={name}")


def fio_over_nbd(load: Load, disk: Path) -> float:
    socket, pid_file = disk.with_name("nbd"), disk.with_name("nbd.pid")
    pid_file.unlink(missing_ok=True)
    file = {"driver": "file", "node-name": "disk", "filename": str(disk), "aio": "native", "cache": {"direct": True}}
    command = [
        *("qemu-storage-daemon", "--pidfile", str(pid_file), "--blockdev", json.dumps(file)),
        *("--nbd-server", f"addr.type=unix,addr.path={socket}"),
        *("--export", "type=nbd,id=disk,node-name=disk,writable=on"),
    ]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as daemon:
        try:
            # It writes the file once its exports are up.
            while not pid_file.exists():
                if daemon.poll() is not None:
                    raise BenchmarkError("qemu-storage-daemon didn't start")
                time.sleep(0.01)
            return fio(load, disk.stat().st_size, "--ioengine=nbd", f"--uri=nbd+unix:///disk?socket={socket}")
        finally:
            daemon.kill()


@dataclass
class Server:
    socket: Path

    def do(self, *words: str | Path) -> str:
        return output_of([BIN / "solo5-blkserver", "--socket", self.socket, *words])

    def pids(self) -> tuple[int, int]:
        """The supervisor's and the worker's."""
        status = json.loads(self.do("status", "--json"))
        return status["pid"], status["worker_pid"]

    def guest(self, volume: str = "disk") -> list[str | Path]:
        return our_guest(f"volume:{volume}", f"--socket={self.socket}")


@contextmanager
def server(disk: Path, name: str, *, in_memory: bool) -> Iterator[Server]:
    """A shared server whose volume `disk` is a copy of that file: in memory, or in a store opened with O_DIRECT."""
    started, store, size = Server(disk.with_name(f"{name}.sock")), disk.with_name(f"{name}.store"), disk.stat().st_size
    if not in_memory:
        started.do("format", store, "--size", str(size + (64 << 20)))
    options: Command = [] if in_memory else ["--store", store, "--direct"]
    with running([BIN / "solo5-blkserver", "serve", "--socket", started.socket, *options], "listening"):
        started.do("volume", "create", "disk", "--size", str(size), *(["--ram"] if in_memory else []))
        started.do("volume", "import", "disk", disk)
        yield started
    store.unlink(missing_ok=True)
