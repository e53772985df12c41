"""The system calls and kernel functions that servers use under load. It runs in the lab; see docs/isolation.md."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import nginx
import redis
import web
from harness import OURS, Absent, Bench, each
from harness.clients import Page
from harness.servers import Server, with_image
from isolation import lab
from isolation.load import HELPERS, Job, Workload

THIRD = "at most 0.333 times native"
# Emulated, node takes minutes to start under runsc.
PATIENCE = 600


def serving(page: Page, make_server: Callable[[Path], Server], folder: Path) -> Workload:
    request = f"GET {page.path} HTTP/1.1\r\nHost: server\r\n\r\n".encode()
    return Workload(make_server(folder), request, (b"HTTP/1.1 200", b"\r\n\r\n" + page.content))


def storing(folder: Path, *, durably: bool) -> Workload:
    server = redis.make_server(folder, *(["appendonly yes", "appendfsync always"] if durably else []))
    options = ["-v", f"redis:{folder / 'data'}:size=32M"] if durably else []
    return Workload(replace(server, options=options), b"SET key value\r\nGET key\r\n", (b"+OK\r\n", b"$5\r\nvalue\r\n"))


WORKLOADS: dict[str, tuple[Callable[[Path], Workload], str]] = {
    "nginx": (partial(serving, nginx.page(612), nginx.make_server), THIRD),
    "redis": (partial(storing, durably=False), THIRD),
    "redis with appendfsync always": (partial(storing, durably=True), ""),
    **{title: (partial(serving, web.PAGE, make_server), "") for title, (make_server, _) in web.SERVERS.items()},
}


def run(bench: Bench) -> None:
    workloads = {}
    for title in list(filter(bench.wants, WORKLOADS))[: bench.size(len(WORKLOADS), 1)]:
        workload = WORKLOADS[title][0](bench.scratch / title.replace(" ", "-"))
        workloads[title] = replace(workload, server=replace(with_image(workload.server), patience=PATIENCE))
    if not workloads:
        return
    ways = [OURS, "native", *([] if bench.quick else ["runc", "runsc"])]
    job = Job(workloads, ways, requests=bench.size(400, 8), rounds=min(bench.rounds, 3))
    for title, results in lab.in_lab("load", bench.scratch, job).items():
        samples = {way: Absent(it) if isinstance(it := results[way], str) else it for way in [*ways, HELPERS]}
        bench.record(f"{title}: system calls", "calls", each(samples, lambda it: len(it["calls"])), ratios=False)
        print(f"  ours are: {' '.join(sorted({call for it in results[OURS] for call in it['calls']}))}")
        functions, reached = each(samples, lambda it: it["functions"]), each(samples, lambda it: it["reached"])
        bench.record(f"{title}: kernel functions", "functions", functions, target=WORKLOADS[title][1], details=reached)
        bench.record(f"{title}: with soft interrupts", "functions", each(samples, lambda it: it["with_soft"]))
