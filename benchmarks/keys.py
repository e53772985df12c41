"""What protection keys cost: instructions and switches of the key register, and time with keys on against off.

The counts need keys, real or emulated: on a host without them, run this in ci/lab. The times need real ones.
"""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import nginx
import redis
from harness import BIN, ROOT, Absent, Bench, BenchmarkError, Command, absence, built, describe_host, each, output_of
from harness.clients import report_script
from harness.servers import PATIENCE, Server, as_guest, launcher, natively, on_client_core, on_server_core, program
from harness.stepping import Cost, symbols, traced

CORE = "lib/solo5-nabla/solo5-nabla-core"
ON, OFF = "keys on", "keys off"
MODES = {ON: "--mpk=require", OFF: "--mpk=off"}
# The instruction after a `wrpkru`, and how many switches each arrival there stands for. A signal takes three at most.
SWITCHES = {"gate_opened": 2, "libos_opened": 1, "libos_closed": 1, "signal_opened": 3}
NO_KEYS = Absent("this host has no protection keys; `ci/lab --cpus=1 -- benchmarks/run keys` counts")


def why_not_counted() -> Absent | None:
    return None if describe_host()["keys"] == "keys on" else NO_KEYS


def why_not_timed() -> Absent | None:
    is_emulated = Path("/run/lab/job").exists()
    return Absent("not measured on hardware") if is_emulated or why_not_counted() else None


def core_base(pid: int) -> int | None:
    """Where the core lies, once the process is sealed."""
    with suppress(OSError):
        if Path(f"/proc/{pid}/exe").samefile(built(CORE)) and "Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text():
            lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
            return next(int(line.partition("-")[0], 16) for line in lines if line.endswith(CORE))
    return None


def cost_of(command: Command, entry: str, *, whole_loop: bool) -> Cost:
    """Steps through one of the calls that a guest makes in a loop."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while (base := core_base(process.pid)) is None:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError(f"{command[-2]} didn't start")
                time.sleep(0.01)
            address = base + symbols(built(CORE))[entry]
            with traced(process.pid) as tracee:
                # Past the guest's start-up.
                for _ in range(10):
                    tracee.run_to(address)
                return tracee.cost_until(address) if whole_loop else tracee.cost_of_call()
        finally:
            process.kill()


def nanoseconds_each(command: Command, calls: int) -> float:
    """With the guest's start, which is spread over the calls."""
    start = time.perf_counter()
    output_of(on_server_core([*command, str(calls)]))
    return (time.perf_counter() - start) / calls * 1e9


def null_call(bench: Bench, title: str, run: Command, guest: Command, entry: str, *, is_linux: bool = False) -> None:
    if not bench.wants(title):
        return
    count = partial(cost_of, [*run, MODES[ON], *guest, str(10**15)], entry, whole_loop=is_linux)
    costs = bench.take_turns({ON: why_not_counted() or count}, rounds=1)
    instructions = "" if is_linux else "at most 60 instructions"
    bench.record(f"{title}: length", "instructions", each(costs, lambda it: it.instructions), target=instructions)
    bench.record(f"{title}: key switches", "switches", each(costs, lambda it: it.switches), target="at most 2 switches")
    calls = bench.size(10_000_000, 1000)
    ways = {name: why_not_timed() or partial(nanoseconds_each, [*run, it, *guest], calls) for name, it in MODES.items()}
    bench.compare(f"{title}: time", "ns", ways)


def keyed_guest() -> tuple[int, int]:
    """The process id of our only child that runs with keys, and where its core lies."""
    for pid in map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()):
        if MODES[ON].encode() in Path(f"/proc/{pid}/cmdline").read_bytes() and (base := core_base(pid)):
            return pid, base
    raise BenchmarkError("the guest has gone")


def switches_each(client: Command, requests: int) -> float:
    """Counts with the processor's breakpoints while the client runs."""
    pid, base = keyed_guest()
    events = [f"--event=mem:{base + symbols(built(CORE))[label]:#x}:xu" for label in SWITCHES]
    report = output_of([program("perf"), "stat", "-x,", "--log-fd=1", *events, f"--pid={pid}", "--", *client], 600)
    counts = [int(line.partition(",")[0]) for line in report.splitlines() if ",mem:" in line]
    return sum(count * weight for count, weight in zip(counts, SWITCHES.values(), strict=True)) / requests


def why_no_breakpoints() -> Absent | None:
    return absence(lambda: output_of([program("perf"), "stat", "--event=mem:0x1000:xu", "true"]))


def compare_server(
    bench: Bench, title: str, server: Server, client: Callable[[str, int], Command], rate: Callable[[str], float]
) -> None:
    """`client` makes that many requests, one at a time, so that none shares a wake-up with another."""
    counted, timed = f"{title}: key switches for each request", f"{title}: rate"
    if why_not := why_not_counted():
        bench.compare(counted, "switches", {ON: why_not})
        bench.compare(timed, "requests/s", {ON: why_not_timed() or why_not})
        return
    with as_guest(server, [MODES[ON]]) as keyed:
        # Until the library OS has patched a call's site, the call is a signal.
        output_of(client(keyed, 100))
        requests = bench.size(2000, 50)
        count = partial(switches_each, on_client_core(client(keyed, requests)), requests)
        bench.compare(counted, "switches", {ON: why_no_breakpoints() or count})
        if why_not := why_not_timed():
            bench.compare(timed, "requests/s", {ON: why_not})
            return
        second = replace(server, tap="unkeyed", network="10.79.0")
        with as_guest(second, [MODES[OFF]]) as unkeyed, natively(server) as native:
            ways = {name: partial(rate, it) for name, it in {ON: keyed, OFF: unkeyed, "native": native}.items()}
            bench.compare(timed, "requests/s", ways, target=f"at least 0.99 times {OFF} and at least native")


def nginx_client(address: str, requests: int) -> Command:
    urls = f"http://{address}:{nginx.PORT}/612?[1-{requests}]"
    return [program("curl"), "-sSf", "--noproxy", "*", "--output", os.devnull, urls]


def redis_client(address: str, requests: int) -> Command:
    return [program("redis-cli"), "-e", "-h", address, "-r", str(requests), "GET", redis.KEY]


def run(bench: Bench) -> None:
    nabla: Command = [BIN / "solo5-nabla", "run"]
    null_call(bench, "a null hypercall", nabla, [built("tests/null_hypercall.nabla")], "gate_keyed")
    null_call(bench, "a null domain call", nabla, [built("tests/domain_calls.nabla")], "domain_call_keyed")

    if bench.wants(title := "a null Linux call"):
        loop = bench.scratch / "null_call"
        output_of(["cc", "-O2", "-o", loop, ROOT / "benchmarks/guests/null_call.c"])
        output_of([*launcher(bench.scratch), "build", "-t", "loop", f"--program={loop}"])
        null_call(bench, title, [*launcher(bench.scratch), "run"], ["loop", loop], "enter_libos", is_linux=True)

    if bench.wants(title := "nginx, 612 B"):
        rate = partial(nginx.requests_per_second, nginx.LOADS[0], bench.size(2, 1), report_script(bench.scratch))
        compare_server(bench, title, nginx.make_server(bench.scratch / "nginx"), nginx_client, rate)
    if bench.wants(title := "redis GET"):
        rate = partial(redis.requests_per_second, "GET", 1, bench.size(100_000, 1600))
        compare_server(bench, title, redis.make_server(bench.scratch / "redis"), redis_client, rate)
