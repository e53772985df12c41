"""nginx behind `run -p`, by each path, and what the default network adds to a start."""

import subprocess
import time
from contextlib import ExitStack
from functools import partial

import nginx
from harness import Bench, Command
from harness.clients import record_service, report_script
from harness.servers import across_veth, contenders, launcher, serving, with_image


def milliseconds(command: Command) -> float:
    start = time.perf_counter()
    for _ in range(20):
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return (time.perf_counter() - start) * 1000 / 20


def run(bench: Bench) -> None:
    server = with_image(nginx.make_server(bench.scratch / "nginx"))
    start = [*launcher(bench.scratch), "run"]
    ways = {
        f"-p by {path}": [*start, f"--network={path}", f"-p{server.port}:{server.port}"] for path in ("tap", "server")
    }
    commands = {name: [*words, server.guest[-1]] for name, words in ways.items()} | {"native": [*server.command]}
    with ExitStack() as stack:
        addresses = {}
        # Each has a host of its own, and the client is another machine to it.
        for number, (name, command) in enumerate(commands.items()):
            inside = stack.enter_context(across_veth(f"10.60.{number}"))
            addresses[name] = stack.enter_context(serving([*inside, *command], server, f"10.60.{number}.2"))
        for load in nginx.LOADS[: bench.size(3, 1)]:
            measure = partial(nginx.service, load, bench.size(2, 1), report_script(bench.scratch))
            samples = bench.take_turns(contenders(dict(addresses), measure))
            record_service(bench, f"Published port: {load.title}", samples, "", latency=False)

    subprocess.run([*launcher(bench.scratch), "build", "-t", "true", "--program=/bin/true"], check=True)
    starts = {name: partial(milliseconds, [*start, f"--network={name}", "true"]) for name in ("bridge", "none")}
    bench.record("Start to exit of an image's true, by --network", "ms", bench.take_turns(starts))
