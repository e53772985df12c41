"""One TCP connection across a long path that loses frames, with our TCP or Linux's at its far end."""

import fcntl
import itertools
import os
import random
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from harness import OURS, ROOT, Absent, Bench, BenchmarkError, Command, output_of
from harness.processes import running
from harness.servers import ip, launcher, new_network

# Of each direction: the chance of a loss, seconds, and bytes a second. The queue before it holds one round trip.
LOSS, DELAY, RATE = 0.01, 0.025, 50e6 / 8
NEAR, FAR, PORT = "10.61.0.1", "10.61.0.2", 5000
LINUX, PATIENCE = "Linux", 30


class Lane:
    """One direction of the path. It does what netem would, which not every kernel has."""

    def __init__(self, source: int, sink: int, seed: int) -> None:
        self.source, self.sink, self.chance = source, sink, random.Random(seed)
        self.frames: deque[tuple[float, bytes]] = deque()
        self.busy_until = 0.0

    def carry(self, is_lossy: bool) -> None:
        now = time.monotonic()
        with suppress(BlockingIOError):
            while frame := os.read(self.source, 2048):
                if not (is_lossy and self.chance.random() < LOSS) and self.busy_until < now + 2 * DELAY:
                    self.busy_until = max(self.busy_until, now) + len(frame) / RATE
                    self.frames.append((self.busy_until + DELAY, frame))
        while self.frames and self.frames[0][0] <= now:
            os.write(self.sink, self.frames.popleft()[1])


@contextmanager
def tap(name: str) -> Iterator[int]:
    """It has no offloads, so each frame is one segment. It goes with its descriptor."""
    set_interface, plain_tap = 0x400454CA, 0x1002
    with open("/dev/net/tun", "r+b", buffering=0) as device:
        fcntl.ioctl(device, set_interface, struct.pack("16sH22x", name.encode(), plain_tap))
        os.set_blocking(device.fileno(), False)
        yield device.fileno()


@contextmanager
def path_to(server: Command, is_guest: bool, seed: int) -> Iterator[list[Lane]]:
    with ExitStack() as stack:
        holder, inside = stack.enter_context(new_network())
        near, far = (stack.enter_context(tap(name)) for name in ("near", "far"))
        for words in f"link set far netns {holder}", f"address add {NEAR}/24 dev near", "link set near up":
            ip(words)
        ip("link add bridge up type bridge", inside)
        ip("link set far master bridge up", inside)
        if is_guest:
            ip("tuntap add dev guest mode tap", inside)
            ip("link set guest master bridge up", inside)
        else:
            ip(f"address add {FAR}/24 dev bridge", inside)
        stack.enter_context(running([*inside, *server], "ready"))
        yield [Lane(near, far, 2 * seed), Lane(far, near, 2 * seed + 1)]


def bytes_moved(connection: socket.socket) -> int:
    """Those that the far end has acknowledged, and those that have come from it in order."""
    return sum(struct.unpack_from("120x2Q", connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)))


def megabits(server: Command, is_guest: bool, sender: str | None, seconds: int, seeds: Iterator[int]) -> float:
    """`sender` is the congestion control with which this end sends. Without one, the far end does."""
    with path_to(server, is_guest, next(seeds)) as lanes, socket.socket() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, (sender or "cubic").encode())
        connection.setblocking(False)
        connection.connect_ex((FAR, PORT))

        def carry_until(end: float, is_lossy: bool) -> Iterator[None]:
            while (now := time.monotonic()) < end:
                due = min((lane.frames[0][0] for lane in lanes if lane.frames), default=now + DELAY)
                select.select([lane.source for lane in lanes], [], [], max(due - now, 0))
                for lane in lanes:
                    lane.carry(is_lossy)
                yield

        for _ in carry_until(time.monotonic() + PATIENCE, is_lossy=False):
            with suppress(BlockingIOError):
                connection.send(b"r" if sender else b"s")
                break
        else:
            raise BenchmarkError("the far end took no connection")
        block = bytearray(256 << 10)
        for _ in carry_until(time.monotonic() + seconds, is_lossy=True):
            with suppress(BlockingIOError):
                if not (connection.send(block) if sender else connection.recv_into(block)):
                    raise BenchmarkError("the far end closed the connection")
        return bytes_moved(connection) * 8 / seconds / 1e6


def lacks(algorithm: str) -> Absent | None:
    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, algorithm.encode())
        except OSError as error:
            return Absent(f"can't choose {algorithm}: {error.strerror}")
    return None


def run(bench: Bench) -> None:
    program, nabla = bench.scratch / "stream", launcher(bench.scratch)
    output_of(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", program, ROOT / "benchmarks/guests/stream.c"])
    output_of([*nabla, "build", "-t", "stream", f"--program={program}"])
    guest: Command = [*nabla, "run", "--tap=guest", f"--ip={FAR}/24", "stream", program, "cubic"]
    linux: Command = [program, "cubic"]

    def contender(server: Command, sender: str | None) -> partial[float]:
        # In each round, all lose the frames of the same ordinals.
        return partial(megabits, server, server is guest, sender, bench.size(20, 1), itertools.count())

    target = f"at least 0.8 times {LINUX}"
    with_bbr = lacks("bbr") or contender([program, "bbr"], None)
    senders = {OURS: contender(guest, None), LINUX: contender(linux, None)}
    bench.compare("sending", "Mbit/s", {**senders, "Linux with BBR": with_bbr}, target=target)
    for name in "CUBIC", "BBR":
        ends = {OURS: guest, LINUX: linux}
        receivers = {who: lacks(name.lower()) or contender(server, name.lower()) for who, server in ends.items()}
        bench.compare(f"receiving from Linux with {name}", "Mbit/s", receivers, target=target)
