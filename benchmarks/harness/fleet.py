"""Starts many idle instances of one thing, and finds what each costs."""

import ctypes
import os
import re
import select
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness import BIN, OURS, BenchmarkError, Command, output_of
from harness.namespace import CLONE_NEWNET
from harness.runtimes import container, program
from harness.servers import PATIENCE

NGINX_CONFIGURATION = """
daemon off;
master_process off;
user root;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path scratch;
    proxy_temp_path scratch;
    fastcgi_temp_path scratch;
    uwsgi_temp_path scratch;
    scgi_temp_path scratch;
    server { listen 8080; return 200; }
}
"""
# Links are deleted together: each deletion waits for the kernel, for tens of milliseconds.
LINK_GROUP = 7
# Kernel stacks and compiled filters are in the last.
KERNEL_MEMORY = "SUnreclaim|PageTables|Percpu|VmallocUsed"


@dataclass(frozen=True)
class Cost:
    """For each instance, in kB."""

    # Each process's share of what it has mapped.
    mapped: float
    page_tables: float
    # How much the whole kernel grew, page tables included.
    kernel: float


def kilobytes(text: str, names: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{names}):\s+(\d+)", text, re.MULTILINE)))


def kernel_kilobytes() -> int:
    return kilobytes(Path("/proc/meminfo").read_text(), KERNEL_MEMORY)


def settled_kernel_kilobytes() -> int:
    """The kernel frees what an earlier fleet had in the background, and that would count in this one's favour."""
    before, deadline = kernel_kilobytes(), time.monotonic() + 15
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if (now := kernel_kilobytes()) >= before - 64:
            return now
        before = now
    return before


def one_for_each_memory(pids: list[int]) -> list[int]:
    """A guest's further cores are processes to the host, with the same memory."""
    syscall, kcmp, of_memory = ctypes.CDLL(None).syscall, 312, 1
    kept: list[int] = []
    for pid in pids:
        if all(syscall(kcmp, pid, other, of_memory, 0, 0) != 0 for other in kept):
            kept.append(pid)
    return kept


def with_descendants(roots: list[int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            children.setdefault(int(path.read_bytes().rpartition(b")")[2].split()[1]), []).append(int(path.parent.name))
    family = list(roots)
    for pid in family:
        family += children.get(pid, [])
    return family


class Fleet(ExitStack):
    """Leaving it ends every instance."""

    def __init__(self, *, settle: bool = False) -> None:
        super().__init__()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.kernel_before = settled_kernel_kilobytes() if settle else kernel_kilobytes()

    def __exit__(self, *failure: object) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()
        super().__exit__(None, None, None)

    def spawn(self, command: Command, output: int) -> "subprocess.Popen[bytes]":
        self.processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output))
        return self.processes[-1]

    def cost(self) -> Cost:
        # Before /proc is read, which itself takes memory.
        kernel = kernel_kilobytes() - self.kernel_before
        if any(process.poll() is not None for process in self.processes):
            raise BenchmarkError("an instance ended while it should have been idle")
        family = one_for_each_memory(with_descendants([process.pid for process in self.processes]))
        text = "".join(Path(f"/proc/{pid}/{file}").read_text() for pid in family for file in ("smaps_rollup", "status"))
        return Cost(*(it / len(self.processes) for it in (kilobytes(text, "Pss"), kilobytes(text, "VmPTE"), kernel)))


class Greeters(Fleet):
    """Programs that print `ready`, and then wait."""

    def __init__(self, command: Command, *, settle: bool = False) -> None:
        super().__init__(settle=settle)
        self.command = command
        self.output, self.their_end = os.pipe()
        self.callback(os.close, self.output)
        self.callback(os.close, self.their_end)

    def add(self) -> float:
        """Returns the seconds to its first output."""
        start, said = time.perf_counter(), b""
        self.spawn(self.command, self.their_end)
        while not said.endswith(b"ready\n"):
            if not select.select([self.output], [], [], PATIENCE)[0]:
                raise BenchmarkError(f"{self.command[0]} never became ready: {said[-300:]!r}")
            said += os.read(self.output, 4096)
        return time.perf_counter() - start


def prepare_nginx(folder: Path) -> None:
    folder.mkdir()
    (folder / "nginx.conf").write_text(NGINX_CONFIGURATION)
    os.environ["SOLO5_NABLA_HOME"] = str(folder.parent / "home")
    files = f"--copy={folder}:{folder}"
    output_of([BIN / "solo5-nabla", "build", "-t", "idle", f"--program={program('nginx')}", files])


def configure(*lines: str, inside: Command = ()) -> None:
    command = [*inside, "ip", "-batch", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise BenchmarkError(f"can't make a link: {result.stderr.strip()}")


@contextmanager
def new_network() -> Iterator[str]:
    """Moves this thread into a new network for a while, so that no `nsenter` is timed. Yields the old one's path."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/self/ns/net").open("rb") as home:
        if libc.unshare(CLONE_NEWNET) != 0:
            raise BenchmarkError(f"can't make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            yield f"/proc/{os.getpid()}/fd/{home.fileno()}"
        finally:
            if libc.setns(home.fileno(), CLONE_NEWNET) != 0:
                raise BenchmarkError(f"can't leave a network namespace: {os.strerror(ctypes.get_errno())}")


class Nginxes(Fleet):
    """Each has a link of its own: a guest a tap, and any other a veth pair into its own network namespace."""

    def __init__(self, way: str, folder: Path, *, settle: bool = False) -> None:
        super().__init__(settle=settle)
        self.way, self.folder = way, folder
        # Linux walks all IPv6 routes when a link comes up, which a tap does in the timed start, and a veth before it.
        if (setting := Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")).exists():
            setting.write_text("1")
        self.log = self.enter_context((folder.parent / "idle.log").open("w+"))
        self.callback(subprocess.run, ["ip", "link", "delete", "group", str(LINK_GROUP)], capture_output=True)

    def add(self) -> float:
        """Returns the seconds to its first reply. Making its link isn't timed."""
        number = len(self.processes)
        link, network = f"idle{number}", f"10.{100 + number // 256}.{number % 256}"
        our_end = [f"address add {network}.1/24 dev {link}", f"link set {link} group {LINK_GROUP} up"]
        command: Command = [program("nginx"), "-e", "stderr", "-p", self.folder, "-c", "nginx.conf"]
        if self.way == OURS:
            configure(f"tuntap add dev {link} mode tap user {os.getuid()}", *our_end)
            command = [BIN / "solo5-nabla", "run", f"--tap={link}", f"--ip={network}.2/24", "idle", *command]
            start = time.perf_counter()
            process = self.spawn(command, self.log.fileno())
        else:
            if self.way != "native":
                command = self.enter_context(container(self.way, command, self.folder))
            with new_network() as home:
                pair = f"link add eth0 type veth peer name {link} netns {home}"
                configure(pair, f"address add {network}.2/24 dev eth0", "link set eth0 up")
                configure(*our_end, inside=["nsenter", f"--net={home}"])
                start = time.perf_counter()
                process = self.spawn(command, self.log.fileno())
        while not answers(f"{network}.2"):
            if process.poll() is not None or time.perf_counter() > start + PATIENCE:
                said = " ".join(Path(self.log.name).read_text()[-300:].split())
                raise BenchmarkError(f"nginx didn't answer under {self.way}: {said}")
            time.sleep(0.0001)
        return time.perf_counter() - start


def answers(address: str) -> bool:
    """Gives a connection little time: a SYN that came too early is sent again only after a second."""
    with socket.socket() as client:
        client.setblocking(False)
        client.connect_ex((address, 8080))
        if not select.select([], [client], [], 0.0003)[1] or client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return False
        client.settimeout(PATIENCE)
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return client.recv(100).startswith(b"HTTP/1.1 200")
