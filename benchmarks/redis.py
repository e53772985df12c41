"""Debian's redis under redis-benchmark, with its default of 50 clients."""

import re
from functools import partial

from harness import Absent, Bench, BenchmarkError, output_of
from harness.servers import Server, contenders, on_client_core, program, three_ways

PORT = 6379
# What redis-benchmark reads and writes.
KEY = "key:__rand_int__"
ROWS = {
    f"redis {command}" + (f", pipelines of {depth}" if depth > 1 else ""): (command, depth)
    for depth in (1, 16)
    for command in ("GET", "SET")
}


def ask(address: str, *words: str) -> str:
    return output_of([program("redis-cli"), "-h", address, *words]).strip()


def requests_per_second(command: str, depth: int, requests: int, address: str, clients: int = 50) -> float:
    ask(address, "SET", KEY, "old")
    ask(address, "CONFIG", "RESETSTAT")
    client = [program("redis-benchmark"), "-h", address, "-t", command, "-P", str(depth), "-n", str(requests), "--csv"]
    report = output_of(on_client_core([*client, "-c", str(clients)]))

    statistics = ask(address, "INFO", "commandstats")
    served = re.search(rf"cmdstat_{command.lower()}:calls=(\d+),.*rejected_calls=0,failed_calls=0", statistics)
    changed = ask(address, "GET", KEY) != "old"
    if not served or int(served[1]) < requests or changed != (command == "SET"):
        raise BenchmarkError(f"redis at {address} didn't serve {requests} of {command}: {statistics}")
    return float(report.splitlines()[-1].split(",")[1].strip('"'))


def run(bench: Bench) -> None:
    if not any(map(bench.wants, ROWS)):
        return
    folder = bench.scratch / "redis"
    folder.mkdir()
    (folder / "redis.conf").write_text(f'port {PORT}\nprotected-mode no\nsave ""\ndir {folder}\n')
    with three_ways(Server([program("redis-server"), str(folder / "redis.conf")], folder, PORT)) as addresses:
        for title, (command, depth) in ROWS.items():
            requests = bench.size(100_000 if depth == 1 else 800_000, 1600)
            all_ways = contenders(addresses, partial(requests_per_second, command, depth, requests))
            # runsc would take most of the run's time.
            if not isinstance(slow := addresses["runsc"], Absent):
                all_ways["runsc"] = partial(requests_per_second, command, depth, requests // 10, slow)
            bench.compare(title, "requests/s", all_ways, target="at least native")
