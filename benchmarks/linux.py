"""What the library OS costs a Linux program: a call, plain computing, starting, and idle memory."""

import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import BIN, OURS, ROOT, Bench, Command, Contender, absence, output_of
from harness.fleet import Nginxes, prepare_nginx
from harness.runtimes import container
from harness.servers import on_server_core

NABLA = BIN / "solo5-nabla"
PYTHON = "/usr/bin/python3"
PYTHON_WORK = """
import sys, time
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
start = time.perf_counter()
for _ in range(int(sys.argv[1])):
    words = {str(n * 7919 % 10007): n for n in range(20000)}
    assert (fibonacci(23), len(sorted(words))) == (28657, 10007)
print((time.perf_counter() - start) * 1000)
"""
START = "start to nginx's first reply"
MEMORY = "memory for each of 50 idle nginx servers"


def compare_output(
    bench: Bench, title: str, unit: str, target: str, command: Callable[[int], Command], size: int, *extras: str
) -> None:
    """The command does that much work, and prints its own figure."""
    if not bench.wants(title):
        return
    output_of([NABLA, "build", "-t", "work", f"--program={command(size)[0]}", *extras])

    def measure(words: Command) -> float:
        return float(output_of(on_server_core(words)))

    def under_runsc(size: int) -> float:
        with container("runsc", command(size), bench.scratch / "work") as words:
            return measure(words)

    contenders = {
        OURS: partial(measure, [NABLA, "run", "work", *command(size)]),
        "native": partial(measure, command(size)),
        # A figure for each call needs fewer of runsc's, which are slow.
        "runsc": absence(partial(under_runsc, 1)) or partial(under_runsc, size // 20 if unit == "ns" else size),
    }
    bench.compare(title, unit, contenders, target=target)


def start_time(way: str, folder: Path, count: int) -> float:
    with Nginxes(way, folder) as fleet:
        return statistics.median(fleet.add() for _ in range(count)) * 1000


def idle_memory(way: str, folder: Path, count: int) -> float:
    with Nginxes(way, folder) as fleet:
        for _ in range(count):
            fleet.add()
        cost = fleet.cost()
        return cost.mapped + cost.page_tables


def idle_servers(bench: Bench) -> None:
    prepare_nginx(folder := bench.scratch / "nginx")
    absent = {way: absence(partial(start_time, way, folder, 1)) for way in ("crun", "runsc")}

    def every_way(measure: Callable[[str, Path, int], float], count: int) -> dict[str, Contender]:
        return {way: absent.get(way) or partial(measure, way, folder, count) for way in (OURS, "native", *absent)}

    bench.compare(START, "ms", every_way(start_time, bench.size(9, 1)), target="at most 2 times native")
    if bench.wants(MEMORY):
        sizes = bench.take_turns(every_way(idle_memory, bench.size(50, 1)), rounds=2)
        bench.record(MEMORY, "kB", sizes, target="at most 1.5 times native")


def run(bench: Bench) -> None:
    os.environ["SOLO5_NABLA_HOME"] = str(bench.scratch / "home")
    (bench.scratch / "work").mkdir()
    null_call = bench.scratch / "work" / "null_call"
    output_of(["cc", "-O2", "-o", null_call, ROOT / "benchmarks/guests/null_call.c"])
    calls = bench.size(1_000_000, 1000)
    compare_output(bench, "a null system call", "ns", "under 50 ns", lambda size: [null_call, str(size)], calls)

    def python(size: int) -> Command:
        return [PYTHON, "-I", "-S", "-c", PYTHON_WORK, str(size)]

    library = Path(output_of([PYTHON, "-c", "import os; print(os.__file__, end='')"])).parent
    parts = [f"--copy={library / part}:{library / part}" for part in ("os.py", "encodings")]
    compare_output(bench, "python, CPU-bound", "ms", "at most 1.03 times native", python, bench.size(30, 1), *parts)

    if bench.wants(START) or bench.wants(MEMORY):
        idle_servers(bench)
