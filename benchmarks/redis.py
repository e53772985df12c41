"""Debian's redis under redis-benchmark, with its default of 50 clients."""

import csv
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import Absent, Bench, BenchmarkError, Command, output_of
from harness.clients import Service, record_service
from harness.servers import Server, contenders, every_way, on_client_core, program

PORT = 6379
# What redis-benchmark reads and writes.
KEY = "key:__rand_int__"
ROWS = {
    f"redis {command}" + (f", pipelines of {depth}" if depth > 1 else ""): (command, depth)
    for depth in (1, 16)
    for command in ("GET", "SET")
}

# Gives the words that run a client's command.
Place = Callable[[Command], Command]


def ask(address: str, *words: str, place: Place = on_client_core) -> str:
    return output_of(place([program("redis-cli"), "-h", address, *words])).strip()


def service(
    command: str, depth: int, requests: int, address: str, clients: int = 50, place: Place = on_client_core
) -> Service:
    ask(address, "SET", KEY, "old", place=place)
    ask(address, "CONFIG", "RESETSTAT", place=place)
    client = [program("redis-benchmark"), "-h", address, "-t", command, "-P", str(depth), "-n", str(requests), "--csv"]
    report = output_of(place([*client, "-c", str(clients)]))

    statistics = ask(address, "INFO", "commandstats", place=place)
    served = re.search(rf"cmdstat_{command.lower()}:calls=(\d+),.*rejected_calls=0,failed_calls=0", statistics)
    changed = ask(address, "GET", KEY, place=place) != "old"
    if not served or int(served[1]) < requests or changed != (command == "SET"):
        raise BenchmarkError(f"redis at {address} didn't serve {requests} of {command}: {statistics}")
    *_, figures = csv.DictReader(report.splitlines()[-2:])
    return Service(*(float(figures[name]) for name in ("rps", "p50_latency_ms", "p99_latency_ms")))


def requests_per_second(command: str, depth: int, requests: int, address: str, clients: int = 50) -> float:
    return service(command, depth, requests, address, clients).rate


def make_server(folder: Path, *settings: str) -> Server:
    (folder / "data").mkdir(parents=True)
    lines = [f"port {PORT}", "protected-mode no", 'save ""', f'dir "{folder / "data"}"', *settings]
    (folder / "redis.conf").write_text("\n".join(lines) + "\n")
    return Server([program("redis-server"), str(folder / "redis.conf")], folder, PORT)


def run(bench: Bench) -> None:
    rows = {title: load for title, load in ROWS.items() if bench.wants(title)}
    if not rows:
        return
    with every_way(make_server(bench.scratch / "redis")) as addresses:
        for title, (command, depth) in rows.items():
            requests = bench.size(100_000 if depth == 1 else 800_000, 1600)
            all_ways = contenders(addresses, partial(service, command, depth, requests))
            # runsc would take most of the run's time.
            if not isinstance(slow := addresses["runsc"], Absent):
                all_ways["runsc"] = partial(service, command, depth, requests // 10, slow)
            target = "at least 1.3 times native" if depth == 1 else "at least native"
            record_service(bench, title, bench.take_turns(all_ways), target, latency=depth == 1)
