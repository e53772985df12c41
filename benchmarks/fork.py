"""What several processes cost a Linux program: making one, starting a program, and talking through pipes."""

import os
from dataclasses import replace
from functools import partial

import nginx
from harness import OURS, ROOT, Bench, Command, output_of
from harness.clients import report_script
from harness.servers import as_guest, launcher, on_server_core

ROWS = [
    ("fork, exit and wait", "fork", 2000, "at most 1.5 times native"),
    ("posix_spawn, exit and wait", "spawn", 500, ""),
    ("a pipe round trip between two processes", "pipe", 30_000, "at most 1.5 times native"),
]


def microseconds(command: Command) -> float:
    return float(output_of(command))


def unused(bench: Bench) -> None:
    if not bench.wants(title := "nginx that could fork and doesn't, 612 B"):
        return
    server = nginx.make_server(bench.scratch / "nginx")
    rate = partial(nginx.requests_per_second, nginx.LOADS[0], bench.size(2, 1), report_script(bench.scratch))
    second = replace(server, tap="single", network="10.79.0")
    with as_guest(server) as able, as_guest(second, ["--no-fork"]) as unable:
        ways = {OURS: partial(rate, able), "--no-fork": partial(rate, unable)}
        bench.compare(title, "requests/s", ways, target="at least 0.98 times --no-fork")


def run(bench: Bench) -> None:
    program, nabla = bench.scratch / "fork", launcher(bench.scratch)
    output_of(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", program, ROOT / "benchmarks/guests/fork.c"])
    output_of([*nabla, "build", "-t", "fork", f"--program={program}"])
    for title, what, count, target in ROWS:
        work: Command = [program, what, str(bench.size(count, 10))]
        commands: dict[str, Command] = {OURS: [*nabla, "run", "fork", *work], "native": work}
        pinned = {name: partial(microseconds, on_server_core(words)) for name, words in commands.items()}
        bench.compare(f"{title}, on one core", "µs", pinned, target=target)
        if len(os.sched_getaffinity(0)) > 1:
            free = {name: partial(microseconds, words) for name, words in commands.items()}
            bench.compare(f"{title}, on any core", "µs", free, target=target)
    unused(bench)
