"""Runs one Linux server three ways, each behind a link of its own: as a guest, natively, and under runsc."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import BIN, OURS, Absent, BenchmarkError, Command, Contender, output_of

PATIENCE = 30

Addresses = Mapping[str, str | Absent]


@dataclass(frozen=True)
class Server:
    command: list[str]
    # Its files. They have the same path in the guest.
    folder: Path
    port: int


def program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise BenchmarkError(f"{name} is missing; run `ci/setup test`")
    return path


def on_server_core(command: Command) -> Command:
    return ["taskset", "-c", str(min(os.sched_getaffinity(0))), *command]


def on_client_core(command: Command) -> Command:
    return ["taskset", "-c", str(max(os.sched_getaffinity(0))), *command]


def ip(words: str, inside: Command = ()) -> None:
    output_of([*inside, "ip", *words.split()])


@contextmanager
def serving(command: Command, server: Server, address: str) -> Iterator[str]:
    """Yields the address once the server accepts connections."""
    log = server.folder.parent / f"{address}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(on_server_core(command), stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not accepts(address, server.port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError(f"{server.command[0]} didn't start: {log.read_text()[-300:].strip()}")
                time.sleep(0.02)
            yield address
        finally:
            process.kill()


def accepts(address: str, port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(0.2)
        return probe.connect_ex((address, port)) == 0


def launcher(scratch: Path) -> Command:
    """`solo5-nabla`, with its images and volumes in the scratch folder."""
    return ["env", "-u", "SOLO5_BLKSERVER", f"SOLO5_NABLA_HOME={scratch / 'home'}", BIN / "solo5-nabla"]


def volume_path(scratch: Path, name: str) -> Path:
    return scratch / "home" / "volumes" / f"{name}.ext4"


@contextmanager
def as_guest(server: Server, options: Command = ()) -> Iterator[str]:
    nabla = launcher(server.folder.parent)
    files = f"--copy={server.folder}:{server.folder}"
    output_of([*nabla, "build", "-t", "server", f"--program={server.command[0]}", files, "--", *server.command])
    ip(f"tuntap add dev guest mode tap user {os.getuid()}")
    try:
        ip("address add 10.80.0.1/24 dev guest")
        ip("link set guest up")
        run = [*nabla, "run", "--tap=guest", "--ip=10.80.0.2/24", *options, "server"]
        with serving(run, server, "10.80.0.2") as address:
            yield address
    finally:
        ip("link delete guest")


@contextmanager
def across_veth(network: str) -> Iterator[Command]:
    """Yields the words that run a command in a new network namespace, whose address is NETWORK.2."""
    holder = ["unshare", "--net", "sh", "-c", "echo; read _"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout or not process.stdout.readline():
            raise BenchmarkError("can't make a network namespace")
        inside, link = ["nsenter", f"--net=/proc/{process.pid}/ns/net"], f"to{network}"
        ip(f"link add {link} type veth peer name eth0 netns {process.pid}")
        try:
            for device, host, where in ((link, 1, []), ("eth0", 2, inside)):
                ip(f"address add {network}.{host}/24 dev {device}", where)
                ip(f"link set {device} up", where)
            yield inside
        finally:
            ip(f"link delete {link}")


@contextmanager
def natively(server: Server) -> Iterator[str]:
    with across_veth("10.81.0") as inside, serving([*inside, *server.command], server, "10.81.0.2") as address:
        yield address


@contextmanager
def under_runsc(server: Server) -> Iterator[str]:
    """With the host's network stack, since runsc's own doesn't start in a nested namespace."""
    bundle = server.folder.parent / "bundle"
    bundle.mkdir(exist_ok=True)
    specification = {
        "ociVersion": "1.0.0",
        "process": {"args": server.command, "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "root": {"path": "/", "readonly": True},
        "mounts": [{"type": "bind", "source": str(server.folder), "destination": str(server.folder)}],
        "linux": {"namespaces": [{"type": "pid"}, {"type": "mount"}]},
    }
    (bundle / "config.json").write_text(json.dumps(specification))
    runsc = [program("runsc"), f"--root={bundle / 'state'}", "--ignore-cgroups", "--network=host"]
    try:
        with (
            across_veth("10.82.0") as inside,
            serving([*inside, *runsc, "run", f"--bundle={bundle}", "server"], server, "10.82.0.2") as address,
        ):
            yield address
    finally:
        subprocess.run([*runsc, "delete", "--force", "server"], capture_output=True, timeout=PATIENCE, check=False)


@contextmanager
def three_ways(server: Server) -> Iterator[Addresses]:
    """Yields each contender's address."""
    with ExitStack() as stack:
        addresses: dict[str, str | Absent] = {
            OURS: stack.enter_context(as_guest(server)),
            "native": stack.enter_context(natively(server)),
        }
        try:
            addresses["runsc"] = stack.enter_context(under_runsc(server))
        except BenchmarkError as error:
            addresses["runsc"] = Absent(" ".join(str(error).split()))
        yield addresses


def contenders(addresses: Addresses, measure: Callable[[str], float]) -> dict[str, Contender]:
    return {name: it if isinstance(it, Absent) else partial(measure, it) for name, it in addresses.items()}
