"""Puts a web server under wrk, and records what any client saw."""

import http.client
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from harness import Absent, Bench, BenchmarkError, Command, each, output_of
from harness.servers import on_client_core, program

# Only `done`: a `response` function would slow wrk down until it was what we measured.
REPORT = """
function done(all, latency)
    local errors = all.errors
    local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
    io.write(string.format("\\n%d %d %d %d ", all.requests, all.bytes, all.duration, failed))
    io.write(string.format("%d %d", latency:percentile(50), latency:percentile(99)))
end
"""
# Ends at the first wrong reply, or after enough right ones.
CHECK = """
function init(words) expected, left = io.open(words[1], "rb"):read("*a"), 256 end
function response(status, _, body)
    left = left - 1
    if status ~= 200 or body ~= expected then io.write("wrong") os.exit(0) end
    if left == 0 then io.write("right") os.exit(0) end
end
"""
RANDOM_PAGE = 'function request() return wrk.format("GET", "/" .. math.random(%d)) end'


@dataclass(frozen=True)
class Service:
    """Requests a second, and milliseconds for a request."""

    rate: float
    median: float
    slowest_percent: float


@dataclass(frozen=True)
class Page:
    port: int
    path: str
    content: bytes


def check_reply(address: str, page: Page) -> None:
    with closing(http.client.HTTPConnection(address, page.port, timeout=30)) as connection:
        connection.request("GET", page.path)
        if connection.getresponse().read() != page.content:
            raise BenchmarkError(f"the server at {address} sent the wrong bytes")


def report_script(scratch: Path) -> Path:
    (scratch / "report.lua").write_text(REPORT)
    return scratch / "report.lua"


def wrk_command(page: Page, seconds: int, script: Path, options: Command, address: str) -> Command:
    client = [program("wrk"), "-t1", f"-d{seconds}", "--timeout=30", f"--script={script}", *options]
    return on_client_core([*client, f"http://{address}:{page.port}{page.path}"])


def check_under_load(page: Page, options: Command, address: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "check.lua")).write_text(CHECK)
        (content := Path(folder, "content")).write_bytes(page.content)
        report = output_of([*wrk_command(page, 60, script, options, address), "--", content])
    if not report.endswith("right"):
        raise BenchmarkError(f"the server at {address} sent the wrong bytes under load, or too few: {report[-300:]}")


def wrk(page: Page, seconds: int, script: Path, options: Command, address: str) -> Service:
    report = output_of(wrk_command(page, seconds, script, options, address), seconds + 120)
    requests, received, microseconds, failed, median, slow = map(int, report.splitlines()[-1].split())
    if failed or not requests or received < requests * len(page.content):
        raise BenchmarkError(f"the server at {address} failed: {report}")
    check_under_load(page, options, address)
    return Service(requests / microseconds * 1e6, median / 1000, slow / 1000)


def record_service(
    bench: Bench, title: str, samples: Mapping[str, list[Service] | Absent], target: str, *, latency: bool = True
) -> None:
    bench.record(title, "requests/s", each(samples, lambda it: it.rate), target=target)
    if latency:
        bench.record(f"{title}: median latency", "ms", each(samples, lambda it: it.median))
        bench.record(f"{title}: 99th percentile", "ms", each(samples, lambda it: it.slowest_percent))
