"""Debian's nginx, in one process and with two workers, under wrk."""

import random
import signal
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness import OURS, Bench
from harness.clients import Page, Service, record_service, report_script, wrk
from harness.servers import Server, as_guest, contenders, every_way, natively, program

PORT = 8080
CONFIGURATION = """
daemon off;
master_process off;
user root;
pid nginx.pid;
events { worker_connections 8192; }
http {
    access_log off;
    sendfile on;
    tcp_nopush on;
    keepalive_requests 1000000000;
    client_body_temp_path scratch;
    proxy_temp_path scratch;
    fastcgi_temp_path scratch;
    uwsgi_temp_path scratch;
    scgi_temp_path scratch;
    server {
        listen %d backlog=4096;
        root pages;
        # One write. As two, each of runsc's replies would wait 40 ms for a delayed acknowledgement.
        location = /612 { sendfile off; }
    }
}
"""


@dataclass(frozen=True)
class Load:
    title: str
    size: int
    target: str
    connections: int = 32
    keep_alive: bool = True


LOADS = [
    Load("nginx, 612 B, keep-alive", 612, "at least 1.3 times native"),
    Load("nginx, 1 MiB, keep-alive", 1 << 20, "at least native"),
    Load("nginx, 612 B, a new connection for each request", 612, "at least 0.8 times native", keep_alive=False),
    Load("nginx, 612 B, 4,000 connections", 612, "", connections=4000),
]
WITH_WORKERS = Load("nginx, two workers, 612 B, keep-alive", 612, "at least 0.9 times native", connections=64)


def page(size: int) -> Page:
    return Page(PORT, f"/{size}", random.Random(size).randbytes(size))


def make_server(folder: Path) -> Server:
    (folder / "pages").mkdir(parents=True)
    for load in LOADS:
        (folder / "pages" / str(load.size)).write_bytes(page(load.size).content)
    (folder / "nginx.conf").write_text(CONFIGURATION % PORT)
    return Server([program("nginx"), "-e", "stderr", "-p", str(folder), "-c", "nginx.conf"], folder, PORT)


def service(load: Load, seconds: int, script: Path, address: str) -> Service:
    options = [f"-c{load.connections}", *([] if load.keep_alive else ["--header=Connection: close"])]
    return wrk(page(load.size), seconds, script, options, address)


def requests_per_second(load: Load, seconds: int, script: Path, address: str) -> float:
    return service(load, seconds, script, address).rate


def with_workers(bench: Bench) -> None:
    server = replace(make_server(bench.scratch / "workers"), cores=2, stop=signal.SIGTERM)
    configuration = CONFIGURATION.replace("master_process off", "worker_processes 2")
    (server.folder / "nginx.conf").write_text(configuration % PORT)
    with as_guest(server) as guest, natively(server) as native:
        measure = partial(service, WITH_WORKERS, bench.size(2, 1), report_script(bench.scratch))
        samples = bench.take_turns(contenders({OURS: guest, "native": native}, measure))
        record_service(bench, WITH_WORKERS.title, samples, WITH_WORKERS.target, latency=False)


def run(bench: Bench) -> None:
    if bench.wants(WITH_WORKERS.title):
        with_workers(bench)
    loads = [load for load in LOADS if bench.wants(load.title)]
    if not loads:
        return
    with every_way(make_server(bench.scratch / "nginx")) as addresses:
        for load in loads[: bench.size(len(loads), 1)]:
            measure = partial(service, load, bench.size(2, 1), report_script(bench.scratch))
            samples = bench.take_turns(contenders(addresses, measure))
            record_service(bench, load.title, samples, load.target, latency=load is LOADS[0])
