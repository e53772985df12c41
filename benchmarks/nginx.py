"""Debian's nginx, in one process, under wrk."""

import http.client
import random
import resource
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import Bench, BenchmarkError, output_of
from harness.servers import Server, contenders, on_client_core, program, three_ways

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
    server { listen %d backlog=4096; root pages; }
}
"""
# Only `done`: a `response` function would slow wrk down until it was what we measured.
REPORT = """
function done(all)
    local errors = all.errors
    local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
    io.write(string.format("\\n%d %d %d %d", all.requests, all.bytes, all.duration, failed))
end
"""


@dataclass(frozen=True)
class Load:
    title: str
    size: int
    target: str
    connections: int = 32
    keep_alive: bool = True


LOADS = [
    Load("nginx, 612 B, keep-alive", 612, "at least native"),
    Load("nginx, 1 MiB, keep-alive", 1 << 20, "at least native"),
    Load("nginx, 612 B, a new connection for each request", 612, "at least 0.8 times native", keep_alive=False),
    Load("nginx, 612 B, 4,000 connections", 612, "", connections=4000),
]


def page(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def make_server(folder: Path) -> Server:
    (folder / "pages").mkdir(parents=True)
    for load in LOADS:
        (folder / "pages" / str(load.size)).write_bytes(page(load.size))
    (folder / "nginx.conf").write_text(CONFIGURATION % PORT)
    return Server([program("nginx"), "-e", "stderr", "-p", str(folder), "-c", "nginx.conf"], folder, PORT)


def check_reply(address: str, size: int) -> None:
    with closing(http.client.HTTPConnection(address, PORT, timeout=30)) as connection:
        connection.request("GET", f"/{size}")
        if connection.getresponse().read() != page(size):
            raise BenchmarkError(f"nginx at {address} sent the wrong bytes")


def requests_per_second(load: Load, seconds: int, script: Path, address: str) -> float:
    wrk = [program("wrk"), "-t1", f"-c{load.connections}", f"-d{seconds}", "--timeout=30", f"--script={script}"]
    wrk += [] if load.keep_alive else ["--header=Connection: close"]
    report = output_of(on_client_core([*wrk, f"http://{address}:{PORT}/{load.size}"]))
    requests, received, microseconds, failed = map(int, report.splitlines()[-1].split())
    if failed or not requests or received < requests * load.size:
        raise BenchmarkError(f"nginx at {address} failed: {report}")
    check_reply(address, load.size)
    return requests / microseconds * 1e6


def run(bench: Bench) -> None:
    loads = [load for load in LOADS if bench.wants(load.title)]
    if not loads:
        return
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    script = bench.scratch / "report.lua"
    script.write_text(REPORT)
    with three_ways(make_server(bench.scratch / "nginx")) as addresses:
        for load in loads[: bench.size(len(loads), 3)]:
            measure = partial(requests_per_second, load, bench.size(2, 1), script)
            bench.compare(load.title, "requests/s", contenders(addresses, measure), target=load.target)
