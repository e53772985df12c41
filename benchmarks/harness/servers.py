"""Runs one Linux server in several ways, each behind a link of its own: as a guest, natively, and in containers."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from harness import BIN, OURS, Absent, BenchmarkError, Command, output_of
from harness.processes import wait_until_quiet
from harness.runtimes import container
from harness.runtimes import program as program

PATIENCE = 30
NETWORKS = {"native": "10.81.0", "runsc": "10.82.0", "crun": "10.83.0", "runc": "10.84.0"}

Addresses = Mapping[str, str | Absent]
T = TypeVar("T")


@dataclass(frozen=True)
class Server:
    command: list[str]
    # Its files. They have the same path in the guest.
    folder: Path
    port: int
    # Where its programs are.
    root: Path = Path("/")
    # More options for `solo5-nabla build`, and for `run`.
    contents: Command = ()
    options: Command = ()
    # A guest's link. Its address ends in 2.
    tap: str = "guest"
    network: str = "10.80.0"
    # What follows `solo5-nabla run`, once there is an image.
    guest: Command = ()
    # Seconds for it to start.
    patience: float = PATIENCE
    # The first so many. On a small host, the client's is among them.
    cores: int = 1
    # One that ends its workers too.
    stop: signal.Signals = signal.SIGKILL


def on_server_core(command: Command, cores: int = 1) -> Command:
    return ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores])), *command]


def on_client_core(command: Command) -> Command:
    return ["taskset", "-c", str(max(os.sched_getaffinity(0))), *command]


def ip(words: str, inside: Command = ()) -> None:
    output_of([*inside, "ip", *words.split()])


@contextmanager
def serving(command: Command, server: Server, address: str) -> Iterator[str]:
    """Yields the address once the server accepts connections."""
    log = server.folder.parent / f"{address}.log"
    pinned = on_server_core(command, server.cores)
    with (
        log.open("w") as output,
        subprocess.Popen(pinned, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + server.patience
            while not accepts(address, server.port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError(f"{server.command[0]} didn't start: {log.read_text()[-300:].strip()}")
                time.sleep(0.02)
            yield address
        finally:
            process.send_signal(server.stop)
            with suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE)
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


def with_image(server: Server) -> Server:
    if server.guest:
        return server
    name, files = server.folder.name.lower(), f"--copy={server.folder}:{server.folder}"
    programs = f"--program={server.command[0]}" if server.root == Path("/") else f"--rootfs={server.root}"
    build = [*launcher(server.folder.parent), "build", "-t", name, programs, files, *server.contents]
    output_of([*build, "--", *server.command])
    return replace(server, guest=[f"--tap={server.tap}", f"--ip={server.network}.2/24", *server.options, name])


@contextmanager
def as_guest(server: Server, options: Command = ()) -> Iterator[str]:
    run = [*launcher(server.folder.parent), "run", *options, *with_image(server).guest]
    ip(f"tuntap add dev {server.tap} mode tap user {os.getuid()}")
    try:
        ip(f"address add {server.network}.1/24 dev {server.tap}")
        # As long as on the taps that the launcher makes. The default drops frames of 4,000 connections.
        ip(f"link set {server.tap} txqueuelen 4096 up")
        with serving(run, server, f"{server.network}.2") as address:
            yield address
    finally:
        ip(f"link delete {server.tap}")


@contextmanager
def new_network() -> Iterator[tuple[int, Command]]:
    """Yields a process in a new network namespace, and the words that run a command there."""
    holder = ["unshare", "--net", "sh", "-c", "echo; read _"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout or not process.stdout.readline():
            raise BenchmarkError("can't make a network namespace")
        yield process.pid, ["nsenter", f"--net=/proc/{process.pid}/ns/net"]


@contextmanager
def across_veth(network: str) -> Iterator[Command]:
    """Yields the words that run a command in a new network namespace, whose address is NETWORK.2."""
    with new_network() as (holder, inside):
        link = f"to{network}"
        ip(f"link add {link} type veth peer name eth0 netns {holder}")
        try:
            for device, host, where in ((link, 1, []), ("eth0", 2, inside)):
                ip(f"address add {network}.{host}/24 dev {device}", where)
                ip(f"link set {device} up", where)
            yield inside
        finally:
            ip(f"link delete {link}")


@contextmanager
def behind_veth(way: str, command: Command, server: Server) -> Iterator[str]:
    network = NETWORKS[way]
    with across_veth(network) as inside, serving([*inside, *command], server, f"{network}.2") as address:
        yield address


def natively(server: Server) -> AbstractContextManager[str]:
    if server.root == Path("/"):
        return behind_veth("native", server.command, server)
    return behind_veth("native", ["chroot", server.root, *server.command], server)


@contextmanager
def under(runtime: str, server: Server) -> Iterator[str | Absent]:
    with ExitStack() as stack:
        try:
            command = stack.enter_context(container(runtime, server.command, server.folder, server.root))
            address: str | Absent = stack.enter_context(behind_veth(runtime, command, server))
        except BenchmarkError as error:
            address = Absent(" ".join(str(error).split()))
        yield address


@contextmanager
def every_way(server: Server) -> Iterator[Addresses]:
    """Yields each contender's address."""
    with (
        as_guest(server) as guest,
        natively(server) as native,
        under("crun", server) as crun,
        under("runsc", server) as runsc,
    ):
        yield {OURS: guest, "native": native, "crun": crun, "runsc": runsc}


def contenders(addresses: Addresses, measure: Callable[[str], T]) -> dict[str, Callable[[], T] | Absent]:
    def turn(address: str) -> T:
        # They share a core, and a slow one works through its backlog for seconds after its client has gone.
        wait_until_quiet()
        return measure(address)

    return {name: it if isinstance(it, Absent) else partial(turn, it) for name, it in addresses.items()}
