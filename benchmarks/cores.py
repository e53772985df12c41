"""What a second core gives: computing, independent calls, a lock that is passed around, and threaded servers."""

import os
import random
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from harness import OURS, ROOT, Absent, Bench, BenchmarkError, Command, absence, each, output_of
from harness.clients import record_service, report_script, wrk
from harness.runtimes import container
from harness.servers import (
    Addresses,
    Server,
    as_guest,
    contenders,
    launcher,
    natively,
    on_client_core,
    on_server_core,
    program,
    under,
)
from programs import IMAGE, Debian
from web import PAGE

GUESTS = ROOT / "benchmarks/guests"
ONE_CPU = "--cpus=1"
NEAR_NATIVE = "at least 0.9 times native"
JAVA, MAKE = "CPU-bound threads in Java", "make -j2"
# In the Debian root. A container sees only a few of its folders.
SOURCES = "/usr/src/cores"
MAKEFILE = """
CFLAGS = -O2
.PHONY: all
all: $(addsuffix .o,$(shell seq $(COUNT)))
%.o: ; $(CC) $(CFLAGS) -c -o $@ $(SOURCE)
"""
# "." is the root of a guest or a container, and natively a folder on the same disk.
CHANNELS = {
    "files in the writable layer": ".",
    "files in tmpfs": "/dev/shm",
    "pipes": "pipe",
    "unix sockets": "unix",
    "loopback TCP": "tcp",
    "appends in tmpfs": "append",
    "stat and access": "stat",
    "readlink and fstat": "readlink",
    "open and close": "open",
    "poll and epoll_wait": "poll",
    "futex and sigprocmask": "futex",
}
MEMCACHED_PORT = 11211

T = TypeVar("T")


@cache
def runsc() -> str:
    """Its name with its version, since releases differ severalfold."""
    version = re.search(r"20\d{6}", output_of(["runsc", "--version"])) if shutil.which("runsc") else None
    return f"runsc {version[0]}" if version else "runsc"


@dataclass(frozen=True)
class Programs:
    """The same programs in an image, and on the host or in the Debian root."""

    scratch: Path
    image: str
    debian: Debian | None = None

    def in_guest(self, options: Command, command: Command) -> str:
        return output_on_two_cores([*launcher(self.scratch), "run", *options, self.image, *command])

    def natively(self, command: Command) -> str:
        if self.debian:
            return output_on_two_cores(self.debian.natively(*map(str, command)))
        return output_on_two_cores(["env", "-i", f"--chdir={self.scratch}", "PATH=/usr/bin", *command])

    def under_runsc(self, command: Command) -> str:
        root = self.scratch / "root" if self.debian else Path("/")
        with container("runsc", command, self.scratch / "work", root) as words:
            return output_on_two_cores(words)

    def every_way(self, command: Command, read: Callable[[str], T]) -> dict[str, Callable[[], T] | Absent]:
        """`read` makes a sample of the command's output."""
        return {
            OURS: lambda: read(self.in_guest([], command)),
            "native": lambda: read(self.natively(command)),
            runsc(): absence(partial(self.under_runsc, ["true"])) or (lambda: read(self.under_runsc(command))),
            ONE_CPU: lambda: read(self.in_guest([ONE_CPU], command)),
        }


def output_on_two_cores(command: Command) -> str:
    return output_of(on_server_core(command, cores=2))


def compiled(source: str, folder: Path) -> Path:
    path = folder / source.replace(".", "_")
    if source.endswith(".go"):
        output_of(["env", "CGO_ENABLED=0", program("go"), "build", "-o", path, GUESTS / source], timeout=600)
    else:
        output_of(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", path, GUESTS / source])
    return path


def packed(bench: Bench, *programs: str | Path) -> Programs:
    """With all that is in the folder `work`."""
    contents = [f"--copy={bench.scratch / 'work'}:{bench.scratch / 'work'}", *(f"--program={it}" for it in programs)]
    output_of([*launcher(bench.scratch), "build", "-t", "work", *contents])
    return Programs(bench.scratch, "work")


def timed(script: str) -> Command:
    """Prints its seconds after its output. A runtime's start is no part of them."""
    elapsed = "$((${EPOCHREALTIME/./} - start))e-6"
    return ["bash", "-eo", "pipefail", "-c", f"start=${{EPOCHREALTIME/./}}; {script}; echo {elapsed}"]


def compare_work(bench: Bench, title: str, programs: Programs, command: Command, amount: float, unit: str) -> None:
    """The command does that amount of work. It prints an answer, which must be the same each time, and its seconds."""
    answers = set()

    def rate(output: str) -> float:
        answer, _, seconds = output.strip().rpartition("\n")
        answers.add(answer)
        if len(answers) > 1 or not answer:
            raise BenchmarkError(f"{title} gave the answers {sorted(answers)}")
        return amount / float(seconds)

    bench.compare(title, f"{unit}/s", programs.every_way(command, rate), target=NEAR_NATIVE)


def sorts(bench: Bench) -> None:
    for language, source in ("C", "sorts.c"), ("Go", "sorts.go"):
        if bench.wants(title := f"CPU-bound threads in {language}"):
            path, arrays = compiled(source, bench.scratch / "work"), bench.size(1500, 10)
            compare_work(bench, title, packed(bench, path), [path, str(arrays)], 2 * arrays, "sorts")


def xz(bench: Bench) -> None:
    if not bench.wants(title := "xz -T2"):
        return
    chance, size = random.Random(1), bench.size(8 << 20, 1 << 16)
    words = [chance.randbytes(chance.randint(1, 5)).hex() for _ in range(5000)]
    (text := bench.scratch / "work/text").write_text(" ".join(chance.choices(words, k=size // 4))[:size])
    # The default blocks are so large that this text would be one, for one thread.
    command = timed(f"xz -T2 -3 --block-size={size // 16} <{text} | cksum")
    compare_work(bench, title, packed(bench, *map(program, ["bash", "xz", "cksum"])), command, size / 1e6, "MB")


def java_and_make(bench: Bench) -> None:
    if not bench.wants(JAVA) and not bench.wants(MAKE):
        return
    debian = Debian(bench.scratch)
    root = debian.unpack("./usr/share/nodejs", "./usr/lib/postgresql", "./usr/bin/maria*")
    (sources := root / SOURCES.lstrip("/")).mkdir()
    (sources / "Makefile").write_text(MAKEFILE)
    for name in "Sorts.java", "parallel_calls.c":
        shutil.copy(GUESTS / name, sources)
    output_of(debian.natively("javac", f"{SOURCES}/Sorts.java"))
    debian.pack()
    programs, arrays, files = Programs(bench.scratch, IMAGE, debian), bench.size(2500, 10), bench.size(12, 2)
    if bench.wants(JAVA):
        compare_work(bench, JAVA, programs, ["java", "-cp", SOURCES, "Sorts", str(arrays)], 2 * arrays, "sorts")
    if bench.wants(MAKE):
        make = f"make -s -j2 -f {SOURCES}/Makefile COUNT={files} SOURCE={SOURCES}/parallel_calls.c"
        compare_work(bench, MAKE, programs, timed(f"cd $(mktemp -d); {make}; cat *.o | cksum"), files, "files")


def independent_calls(bench: Bench) -> None:
    rows = {f"{name}, two {way}": (way, it) for name, it in CHANNELS.items() for way in ("threads", "processes")}
    if not any(map(bench.wants, rows)):
        return
    path = compiled("parallel_calls.c", bench.scratch / "work")
    programs, seconds = packed(bench, path), str(bench.size(150, 30) / 1000)
    for title in filter(bench.wants, rows):
        way, channel = rows[title]
        rates = programs.every_way([path, way, seconds, channel], lambda output: tuple(map(float, output.split())))
        samples = bench.take_turns(rates)
        # On a busy host, the one worker may get no turn in a quick run.
        gains = each(samples, lambda it: it[1] / max(it[0], 1))
        bench.record(title, "times one", gains, target="at least 1.6 times one", ratios=False)
        bench.record(f"{title}: calls", "k/s", each(samples, lambda it: it[1] / 1000))


def handover(bench: Bench) -> None:
    if bench.wants(title := "a mutex and condition variable between two threads"):
        path = compiled("handover.c", bench.scratch / "work")
        ways = packed(bench, path).every_way([path, str(bench.size(300, 10) / 1000)], float)
        bench.compare(title, "passes/s", ways, target="at least native")


@contextmanager
def serving_every_way(server: Server) -> Iterator[Addresses]:
    with (
        as_guest(server) as guest,
        natively(server) as native,
        under("runsc", server) as gvisor,
        as_guest(replace(server, tap="single", network="10.79.0", cores=1), [ONE_CPU]) as single,
    ):
        yield {OURS: guest, "native": native, runsc(): gvisor, ONE_CPU: single}


def memcached_rate(seconds: int, address: str) -> float:
    """memcaslap sets one value for every nine that it gets, and compares a tenth of those with what it had set."""
    load = ["--threads=1", "--concurrency=32", "--win_size=1k", "--fixed_size=100", "--verify=0.1"]
    client = [program("memcaslap"), f"--servers={address}:{MEMCACHED_PORT}", f"--time={seconds}s", *load]
    report = output_of(on_client_core(client))
    figures: Mapping[str, str] = dict(re.findall(r"(\w+): (\d+)", report))
    failed = [figures.get(name) for name in ("get_misses", "verify_misses", "verify_failed")]
    if failed != ["0"] * 3 or figures["cmd_get"] == "0":
        raise BenchmarkError(f"memcached at {address} failed: {report[-500:]}")
    return float(figures["TPS"])


def memcached(bench: Bench) -> None:
    if not bench.wants(title := "memcached with two threads"):
        return
    (folder := bench.scratch / "memcached").mkdir()
    command = [program("memcached"), "--threads=2", "--user=root", "--listen=0.0.0.0", f"--port={MEMCACHED_PORT}"]
    with serving_every_way(Server(command, folder, MEMCACHED_PORT, cores=2)) as addresses:
        ways = contenders(addresses, partial(memcached_rate, bench.size(2, 1)))
        bench.compare(title, "requests/s", ways, target="at least 1.2 times native")


def go_server(bench: Bench) -> None:
    if not bench.wants(title := "Go's HTTP server"):
        return
    (folder := bench.scratch / "go").mkdir()
    command = [str(compiled("page.go", folder)), PAGE.content.decode()]
    load = partial(wrk, PAGE, bench.size(2, 1), report_script(bench.scratch), ["-c32"])
    with serving_every_way(Server(command, folder, PAGE.port, cores=2)) as addresses:
        record_service(bench, title, bench.take_turns(contenders(addresses, load)), "at least 1.2 times native")


def run(bench: Bench) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        bench.record("two cores", "", {OURS: Absent("this host has one")})
        return
    (bench.scratch / "work").mkdir()
    for rows in sorts, java_and_make, xz, independent_calls, handover, memcached, go_server:
        rows(bench)
