"""Traces servers under load, in the lab."""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness import OURS, Absent, BenchmarkError, output_of
from harness.servers import Server, as_guest, natively, under

from isolation import lab
from isolation.ftrace import Trace, Tracer, name_functions

HELPERS = "our other processes"
CONNECTIONS = 8
REQUESTS_PER_CONNECTION = 25
KERNEL_THREAD = 0x00200000


@dataclass(frozen=True)
class Workload:
    server: Server
    request: bytes
    # How a right reply starts and ends.
    reply: tuple[bytes, bytes]


@dataclass(frozen=True)
class Job:
    workloads: dict[str, Workload]
    ways: list[str]
    requests: int
    rounds: int


def ask(workload: Workload, address: str, requests: int) -> None:
    """A count and not a time, so that the load doesn't depend on how fast the lab is."""
    start, end = workload.reply
    server = (address, workload.server.port)
    for _ in range(max(1, requests // (CONNECTIONS * REQUESTS_PER_CONNECTION))):
        with ExitStack() as stack:
            clients = [stack.enter_context(socket.create_connection(server, 300)) for _ in range(CONNECTIONS)]
            for _ in range(min(REQUESTS_PER_CONNECTION, requests // CONNECTIONS)):
                for client in clients:
                    client.sendall(workload.request)
                for client in clients:
                    reply = b""
                    while not reply.endswith(end):
                        if not (more := client.recv(4096)) or not (reply := reply + more).startswith(
                            start[: len(reply)]
                        ):
                            raise BenchmarkError(f"a wrong reply from {address}: {reply[:300]!r}")


def warm_up(workload: Workload, address: str, requests: int) -> None:
    """What is done once isn't load: reading in the program, or patching the calls that each connection makes."""
    for _ in range(requests // (CONNECTIONS * 5)):
        ask(workload, address, CONNECTIONS)
    ask(workload, address, requests)


def user_processes() -> set[int]:
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if not int(path.read_bytes().rpartition(b")")[2].split()[6]) & KERNEL_THREAD:
                found.add(int(path.parent.name))
    return found


def threads(processes: set[int]) -> list[int]:
    return [int(task.name) for pid in processes for task in Path(f"/proc/{pid}/task").glob("*")]


def is_guest(pid: int) -> bool:
    with suppress(FileNotFoundError):
        return os.readlink(f"/proc/{pid}/exe").endswith("/solo5-nabla-core")
    return False


@contextmanager
def as_guest_behind_a_link(server: Server) -> Iterator[str]:
    """A veth pair leaves the client's TCP to a soft interrupt. A tap would run it in the guest's own write."""
    with as_guest(server) as address:
        Path("/sys/class/net", server.tap, "queues/rx-0/rps_cpus").write_text("1")
        yield address


def summarise(trace: Trace, group: int, tracer: Tracer) -> dict[str, Any]:
    functions = [it for it in trace.functions if it.group == group]
    own = {it.address: it.hits for it in functions if not it.in_soft_interrupt}
    calls = sorted(name for address, name in tracer.system_calls.items() if address in own)
    return {"calls": calls, "functions": len(own), "reached": own, "with_soft": len({it.address for it in functions})}


def measure(workload: Workload, job: Job, tracer: Tracer) -> dict[str, Any]:
    starters: dict[str, Callable[[Server], AbstractContextManager[str | Absent]]] = {
        way: {OURS: as_guest_behind_a_link, "native": natively}.get(way) or partial(under, way) for way in job.ways
    }
    results: dict[str, Any] = {OURS: [], HELPERS: []}
    with ExitStack() as stack:
        running = {}
        for way, start in starters.items():
            # redis stays in the folder that it started in, so each gets an empty one of its own.
            if (data := workload.server.folder / "data").exists():
                data.rename(data.with_name(f"before-{way}"))
                data.mkdir()
            before = user_processes()
            address = stack.enter_context(start(workload.server))
            if isinstance(address, Absent):
                results[way] = address.why
                continue
            warm_up(workload, address, job.requests)
            running[way], results[way] = (address, user_processes() - before), []
        with tracer.hooked():
            for _ in range(job.rounds):
                for way, (address, processes) in running.items():
                    helpers = threads({pid for pid in processes if way == OURS and not is_guest(pid)})
                    with tracer.tracing(threads(processes), "tasks", *helpers) as trace:
                        ask(workload, address, job.requests)
                    results[way].append(summarise(trace, 0, tracer))
                    if way == OURS:
                        results[HELPERS].append(summarise(trace, 1, tracer))
                    lab.progress(f"  {way}: {results[way][-1]['functions']} functions")
    return results


def move_onto_a_disk(scratch: Path) -> None:
    """Files on the share would bring in the 9p client's functions, and can't be written."""
    disk = tempfile.mkdtemp()
    output_of(["mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0,nodiscard", "-N", "4096", "/dev/nvme0n1"], 600)
    output_of(["mount", "/dev/nvme0n1", disk], 600)
    output_of(["cp", "-a", f"{scratch}/.", disk], 1800)
    output_of(["mount", "--bind", disk, scratch])
    os.chdir(scratch)
    os.sync()


def work(job: Job) -> dict[str, Any]:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    move_onto_a_disk(scratch := Path.cwd())
    tracer, results = Tracer(scratch / "trace_reader"), {}
    for number, (title, workload) in enumerate(job.workloads.items(), start=1):
        lab.progress(f"{number} of {len(job.workloads)}: {title}")
        results[title] = measure(workload, job, tracer)
    name_functions([it for ways in results.values() for way in ways.values() if not isinstance(way, str) for it in way])
    return results


def main() -> None:
    lab.serve(work)
