"""The `puppet` fixture: a hostile guest that does what the test says. tests/guests/puppet.c is the other end."""

import functools
import os
import select
import socket
import struct
import subprocess

import pytest

from framework.guest import BUILD, PATIENCE
from framework.process import mappings, read_memory

CORE = BUILD / "lib/solo5-nabla/solo5-nabla-core"
INFO, LOAD, STORE, HYPERCALL, JUMP, TRAP_HANDLER, SPIN = range(7)
CONSOLE_WRITE, CLOCK, POLL, NET_READ, NET_WRITE, BLOCK_READ, BLOCK_WRITE, BLOCK_FLUSH, ENTROPY = range(1, 10)
BLOCK_SUBMIT, BLOCK_COLLECT = 10, 11
OK, AGAIN, INVALID, FAILED = range(4)
CONTROL, STORAGE = 1, 2


class Died(Exception):
    def __init__(self, result):
        super().__init__(f"status {result.status}: {result.stderr}")
        self.status, self.report = result.status, result.stderr


@functools.cache
def core_symbols():
    lines = subprocess.run(["nm", "--demangle", CORE], capture_output=True, text=True, check=True).stdout.splitlines()
    return {line[19:].split("::")[-1]: int(line[:16], 16) for line in lines if line[0] != " "}


class Puppet:
    def __init__(self, process, send):
        self.process, self.send, self.pid = process, send, process.pid
        self.leftovers, self.boot_info = self.order(INFO)
        (self.landing,) = self.words(self.leftovers, 1)
        self.gate, self.vdso_clock, _, _, self.heap, self.heap_size = self.words(self.boot_info, 6)
        self.core_base = min(it.start for it in mappings(self.pid) if it.name.endswith("solo5-nabla-core"))

    def order(self, *words):
        self.send(struct.pack("12Q", *(word % 2**64 for word in words), *[0] * (12 - len(words))))
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the puppet hangs"
        if reply := os.read(self.process.stdout.fileno(), 16):
            return struct.unpack("2Q", reply)
        raise Died(self.process.finish())

    def load(self, address):
        return self.order(LOAD, address)[1]

    def store(self, address, *values):
        for at, value in enumerate(values):
            self.order(STORE, address + 8 * at, value)

    def hypercall(self, *words):
        return self.order(HYPERCALL, *words)

    def jump(self, target, rax=0, rcx=0, rdx=0, rsi=0, rdi=0, r8=0, r9=0, r10=0, rbx=0, rsp=0):
        """Returns rax, if the target returns."""
        return self.order(JUMP, target, rax, rcx, rdx, rsi, rdi, r8, r9, r10, rbx, rsp)[1]

    def words(self, address, count):
        """Read from outside, as are the next three."""
        return struct.unpack(f"{count}Q", read_memory(self.pid, address, 8 * count))

    def core(self, symbol):
        return self.core_base + core_symbols()[symbol]

    def secret(self):
        return self.words(self.core("SECRET"), 1)[0]

    def find_in_core(self, start, pattern):
        """The address of the first such bytes from a symbol on."""
        return self.core(start) + read_memory(self.pid, self.core(start), 512).index(pattern)

    def system_call(self, number, a=0, b=0, c=0, d=0, secret=None, r9=0):
        """Makes a call from the core's own instruction, as a guest that has learnt the secret could."""
        secret = self.secret() if secret is None else secret
        # The routine pops one word before it returns.
        stack = self.heap + 0x8000
        self.store(stack, 0, self.landing)
        result = self.jump(
            self.core("after_host_call") - 2, rax=number, rdi=a, rsi=b, rdx=c, r10=d, r8=secret, r9=r9, rsp=stack
        )
        return result - 2**64 if result >= 2**63 else result


@pytest.fixture
def puppet(guest, disk):
    """Starts a puppet with a network device and a disk."""
    ends = []

    def start(*options, storage=None):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ends.append(ours)
        with theirs:
            storage = storage or disk(name=f"puppet{len(ends)}.img")
            devices = [f"--net:control=@{theirs.fileno()}", f"--block:storage={storage}"]
            return Puppet(guest.start("puppet", options=[*devices, *options], pass_fds=[theirs.fileno()]), ours.send)

    yield start
    for end in ends:
        end.close()
