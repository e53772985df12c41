"""What the library OS costs a Linux program: a call, plain computing, starting, and idle memory."""

import os
import re
import select
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from harness import BIN, OURS, ROOT, Bench, BenchmarkError, Command, output_of
from harness.servers import PATIENCE, ip, on_server_core, program

NABLA = BIN / "solo5-nabla"
PYTHON = "/usr/bin/python3"
PYTHON_WORK = """
import sys, time
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
start = time.perf_counter()
for _ in range(int(sys.argv[1])):
    words = {str(n * 7919 % 10007): n for n in range(20000)}
    assert (fibonacci(23), len(sorted(words))) == (28657, 10007)
print((time.perf_counter() - start) * 1000)
"""
NGINX_CONFIGURATION = """
daemon off;
master_process off;
user root;
pid %(port)d.pid;
events {}
http {
    access_log off;
    client_body_temp_path scratch;
    proxy_temp_path scratch;
    fastcgi_temp_path scratch;
    uwsgi_temp_path scratch;
    scgi_temp_path scratch;
    server { listen %(port)d; return 200; }
}
"""
START = "start to nginx's first reply"
MEMORY = "memory for each of 50 idle nginx servers"


def compare_output(bench: Bench, title: str, unit: str, target: str, command: Command, *extras: str) -> None:
    """The command prints its own figure."""
    if not bench.wants(title):
        return
    output_of([NABLA, "build", "-t", "work", f"--program={command[0]}", *extras])
    ways: dict[str, Command] = {OURS: [NABLA, "run", "work", *command], "native": command}

    def measure(words: Command) -> float:
        return float(output_of(on_server_core(words)))

    bench.compare(title, unit, {name: partial(measure, words) for name, words in ways.items()}, target=target)


class Servers:
    """Instances of nginx, by number: guests on a tap each, or native ones on loopback."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder = folder
        folder.mkdir()
        for index in range(count):
            (folder / f"{index}.conf").write_text(NGINX_CONFIGURATION % {"port": 8000 + index})
            ip(f"tuntap add dev idle{index} mode tap user {os.getuid()}")
            ip(f"address add 10.90.{index}.1/24 dev idle{index}")
            ip(f"link set idle{index} up")
        output_of([NABLA, "build", "-t", "nginx", f"--program={program('nginx')}", f"--copy={folder}:{folder}"])

    @contextmanager
    def serving(self, index: int, *, as_guest: bool) -> Iterator[int]:
        """Yields the process id once it has answered a request."""
        command: Command = [program("nginx"), "-e", "stderr", "-p", self.folder, "-c", f"{index}.conf"]
        address = f"10.90.{index}.2" if as_guest else "127.0.0.1"
        if as_guest:
            command = [NABLA, "run", f"--tap=idle{index}", f"--ip={address}/24", "nginx", *command]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                deadline = time.monotonic() + PATIENCE
                while not answers(address, 8000 + index):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise BenchmarkError(f"nginx didn't answer at {address}")
                    time.sleep(0.0001)
                yield process.pid
            finally:
                process.kill()

    def start_time(self, count: int, *, as_guest: bool) -> float:
        times = []
        for index in range(count):
            start = time.perf_counter()
            with self.serving(index, as_guest=as_guest):
                times.append(time.perf_counter() - start)
        return statistics.median(times) * 1000

    def idle_memory(self, count: int, *, as_guest: bool) -> float:
        with ExitStack() as stack:
            servers = [stack.enter_context(self.serving(index, as_guest=as_guest)) for index in range(count)]
            return statistics.mean(map(kilobytes, servers))


def answers(address: str, port: int) -> bool:
    """Gives a connection little time: a SYN that came too early is sent again only after a second."""
    with socket.socket() as client:
        client.setblocking(False)
        client.connect_ex((address, port))
        if not select.select([], [client], [], 0.0003)[1] or client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return False
        client.settimeout(PATIENCE)
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return client.recv(100).startswith(b"HTTP/1.1 200")


def kilobytes(pid: int) -> int:
    """Its share of what it has mapped, and its page tables. Such a guest has no other process."""
    text = Path(f"/proc/{pid}/smaps_rollup").read_text() + Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"^(?:Pss|VmPTE):\s+(\d+)", text, re.MULTILINE)))


def run(bench: Bench) -> None:
    os.environ["SOLO5_NABLA_HOME"] = str(bench.scratch / "home")
    null_call = bench.scratch / "null_call"
    output_of(["cc", "-O2", "-o", null_call, ROOT / "benchmarks/guests/null_call.c"])
    compare_output(bench, "a null system call", "ns", "under 50 ns", [null_call, str(bench.size(1_000_000, 1000))])

    python = [PYTHON, "-I", "-S", "-c", PYTHON_WORK, str(bench.size(30, 1))]
    library = Path(output_of([PYTHON, "-c", "import os; print(os.__file__, end='')"])).parent
    parts = [f"--copy={library / part}:{library / part}" for part in ("os.py", "encodings")]
    compare_output(bench, "python, CPU-bound", "ms", "within 3% of native", python, *parts)

    if bench.wants(START) or bench.wants(MEMORY):
        count = bench.size(50, 2)
        servers = Servers(bench.scratch / "nginx", count)
        ways = {OURS: True, "native": False}
        starts = {name: partial(servers.start_time, min(count, 15), as_guest=it) for name, it in ways.items()}
        bench.compare(START, "ms", starts, target="at most 2 times native")
        sizes = {name: partial(servers.idle_memory, count, as_guest=it) for name, it in ways.items()}
        bench.compare(MEMORY, "kB", sizes, target="at most 1.5 times native")
