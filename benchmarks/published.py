"""nginx behind `run -p` and redis between two guests, without root, and what the default network adds to a start."""

import shutil
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import nginx
import redis
from harness import OURS, Absent, Bench, Command, output_of
from harness.archives import add_program, busybox_root, write_archive
from harness.clients import Service, record_service, report_script
from harness.enclosure import enclosure, why_not_here
from harness.podman import LIMITS
from harness.processes import wait_until_quiet
from harness.servers import Server, across_veth, contenders, launcher, on_server_core, program, serving, with_image
from harness.user import HOME, PODMAN, User, add_user

PEER = "rootless podman"
TAP = "-p by tap"
IMAGE = "localhost/box:latest"
# For each, the words before its command, and the options of its `run`.
ENGINES: Mapping[str, tuple[Command, Command]] = {OURS: ([OURS], []), PEER: ([*PODMAN, "--runtime=crun"], LIMITS)}
TARGETS = [f"at least 0.8 times native and at least {PEER}", "at least 0.6 times native", "at least 0.6 times native"]
LOADS = {f"Published port: {it.title}": (it, target) for it, target in zip(nginx.LOADS, TARGETS, strict=False)}
BETWEEN = {f"Between two guests: redis {command}": command for command in ("GET", "SET")}
BRIDGE = "crun on a bridge"
START = "Start to exit of an image's true, by --network"


def load_image(scratch: Path, user: User) -> None:
    """Every engine gets the same. nginx's files have one path, in it and for the user."""
    root = busybox_root(scratch / "root")
    for name in ("nginx", "redis-server", "redis-cli", "redis-benchmark"):
        add_program(root, program(name))
    site = nginx.make_server(root / "site").folder
    shutil.chown(shutil.copytree(site, user.home / "site"), user.home.stat().st_uid)
    write_archive(user.home / "box.tar", IMAGE, [root], ["true"])
    for engine, _ in ENGINES.values():
        output_of([*user.inside, *engine, "load", "--input", "box.tar"])


def ways_to_publish(server: Server, user: User) -> dict[str, Command]:
    def command(site: Path) -> Command:
        return [site if word == str(server.folder) else word for word in server.command]

    port = f"-p{server.port}:{server.port}"
    ways: dict[str, Command] = {
        name: [*engine, "run", *options, port, IMAGE, *command(Path("/site"))]
        for name, (engine, options) in ENGINES.items()
    }
    # Joining the enclosure's cpuset may undo an earlier choice of core.
    return {
        name: [*user.inside, *on_server_core(it)] for name, it in (ways | {"native": command(HOME / "site")}).items()
    }


def compare_published(bench: Bench, user: User) -> None:
    loads = {title: load for title, load in LOADS.items() if bench.wants(title)}
    if not loads:
        return
    server = with_image(nginx.make_server(bench.scratch / "nginx"))
    by_tap = [*launcher(bench.scratch), "run", "--network=tap", f"-p{server.port}:{server.port}", server.guest[-1]]
    with ExitStack() as stack:
        addresses = {}
        # Each has a host of its own, and the client is another machine to it.
        for number, (name, command) in enumerate((ways_to_publish(server, user) | {TAP: by_tap}).items()):
            inside = stack.enter_context(across_veth(f"10.60.{number}"))
            addresses[name] = stack.enter_context(serving([*inside, *command], server, f"10.60.{number}.2"))
        for title, (load, target) in list(loads.items())[: bench.size(len(loads), 1)]:
            measure = partial(nginx.service, load, bench.size(2, 1), report_script(bench.scratch))
            samples = bench.take_turns(contenders(addresses, measure))
            by_root = {TAP: samples.pop(TAP), "native": samples["native"]}
            record_service(bench, title, samples, target, latency=False)
            record_service(bench, f"{title}, as root", by_root, "", latency=False)


class Pair:
    """redis-server on a new network of an engine. It, its clients and all helpers share the same two cores."""

    ADDRESS = "10.61.0.9"

    def __init__(self, user: User, engine: Command, options: Command) -> None:
        start = [*user.inside, *on_server_core(engine, cores=2)]
        output_of([*start, "network", "create", "--subnet=10.61.0.0/24", "app"])
        self.run = [*start, "run", *options, "--network=app"]
        server = [program("redis-server"), "--protected-mode", "no", "--save", ""]
        output_of([*self.run, "--detach", f"--ip={self.ADDRESS}", IMAGE, *server])
        output_of(self.beside(["sh", "-c", f"until redis-cli -h {self.ADDRESS} PING; do sleep 0.1; done"]))

    def beside(self, command: Command) -> Command:
        return [*self.run, "--rm", IMAGE, *command]

    def service(self, command: str, requests: int) -> Service:
        wait_until_quiet()
        return redis.service(command, 1, requests, self.ADDRESS, place=self.beside)


def compare_pairs(bench: Bench, user: User) -> None:
    rows = {title: command for title, command in BETWEEN.items() if bench.wants(title)}
    if not rows:
        return
    pairs = {OURS: Pair(user, *ENGINES[OURS]), BRIDGE: Pair(user, *ENGINES[PEER])}
    for title, command in list(rows.items())[: bench.size(len(rows), 1)]:
        turns = {name: partial(pair.service, command, bench.size(300_000, 1600)) for name, pair in pairs.items()}
        record_service(bench, title, bench.take_turns(turns), f"at least 1.5 times {BRIDGE}", latency=False)


def milliseconds(command: Command) -> float:
    start = time.perf_counter()
    for _ in range(20):
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return (time.perf_counter() - start) * 1000 / 20


def compare_starts(bench: Bench) -> None:
    if bench.wants(START):
        output_of([*launcher(bench.scratch), "build", "-t", "true", "--program=/bin/true"])
        start = [*launcher(bench.scratch), "run"]
        starts = {name: partial(milliseconds, [*start, f"--network={name}", "true"]) for name in ("bridge", "none")}
        bench.compare(START, "ms", starts)


def run(bench: Bench) -> None:
    titles = [title for title in (*LOADS, *BETWEEN) if bench.wants(title)]
    if why := why_not_here():
        for title in titles:
            bench.record(title, "requests/s", {OURS: Absent(why)})
    elif titles:
        (folder := bench.scratch / "host").mkdir()
        with enclosure(folder, hybrid=False, own_network=False) as host:
            user = add_user(host)
            load_image(bench.scratch, user)
            compare_published(bench, user)
            compare_pairs(bench, user)
    compare_starts(bench)
