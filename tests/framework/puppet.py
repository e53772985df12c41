"""Hostile guests that do what the test says: tests/guests/puppet.c, and tests/linux/guest/intruder.c."""

import contextlib
import os
import select
import socket
import struct
import subprocess
from contextlib import suppress

import pytest
from harness.stepping import symbols

from framework.guest import BUILD, PATIENCE, image
from framework.process import mappings, read_memory
from framework.weakened import CORE, WEAKENED_CORE

INFO, LOAD, STORE, HYPERCALL, JUMP, TRAP_HANDLER, SPIN, SECOND_CORE = range(8)
READ_CLOCK, FORK, SELECTORS = 5, 6, 8
CONSOLE_WRITE, CLOCK, POLL, NET_READ, NET_WRITE, BLOCK_READ, BLOCK_WRITE, BLOCK_FLUSH, ENTROPY = range(1, 10)
BLOCK_SUBMIT, BLOCK_COLLECT, SET_TRAP_HANDLER = 10, 11, 12
OK, AGAIN, INVALID, FAILED = range(4)
CONTROL, STORAGE = 1, 2
WRPKRU, XRSTOR = b"\x0f\x01\xef", b"\x48\x0f\xae\x29"
# Offsets in `leftovers`.
XMM0, PROBE, PROBED, STATE, STAGED = 112, 368, 376, 384, 400
INTRUDER = BUILD / "tests/linux/guest/intruder"


class Died(Exception):
    def __init__(self, result):
        super().__init__(f"status {result.status}: {result.stderr}")
        self.status, self.report = result.status, result.stderr


def code_segments(data):
    """The offset and size of each in an ELF file."""
    segments = [struct.unpack_from("<IIQQQQ", data, 64 + 56 * at) for at in range(data[56])]
    return [(offset, size) for kind, flags, offset, _, _, size in segments if (kind, flags) == (1, 5)]


class Puppet:
    def __init__(self, process, send, without=()):
        self.process, self.send, self.pid = process, send, process.pid
        self.without, self.symbols = without, symbols(WEAKENED_CORE if without else CORE)
        self.leftovers, place = self.order(INFO)
        (self.landing,) = self.words(self.leftovers, 1)
        self.core_base = min(it.start for it in mappings(self.pid) if CORE.name in it.name)
        self.look_around(place)

    def look_around(self, boot_info):
        self.boot_info = boot_info
        self.gate, self.vdso_clock, _, _, self.heap, self.heap_size = self.words(boot_info, 6)

    def order(self, *words):
        self.begin(*words)
        return self.reply()

    def begin(self, *words):
        # If it has died, its reply will say so.
        with contextlib.suppress(ConnectionError):
            self.send(struct.pack("12Q", *(word % 2**64 for word in words), *[0] * (12 - len(words))))

    def reply(self):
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

    def jump_and_load(self, address, target, **registers):
        """Reads the address as soon as the jump is back, before a hypercall could close a key again."""
        self.store(self.leftovers + PROBE, address)
        self.jump(target, **registers)
        return self.words(self.leftovers + PROBED, 1)[0]

    def run_to_hypercall(self, tracee, number):
        tracee.run_to(self.gate)
        while tracee.registers().rdi != number:
            tracee.run_to(self.gate)

    def stage(self, address, *values):
        """These are stored just before the next jump."""
        for at, value in enumerate(values):
            self.store(self.leftovers + STAGED + 16 * at, address + 8 * at, value)

    def forge_frame(self, signal, vector_state=None):
        """Puts a frame on the signal stack that resumes in the puppet with every key open. Returns its address."""
        frame = self.words(self.core("FRAMES"), 1)[0] + 8192
        self.store(frame + 48 + 120, self.heap + 0x8000, self.landing, 0x202)
        self.store(frame + 48 + 184, vector_state or frame + 4096)
        self.store(frame + 4096 + 24, 0x1F80)
        self.store(frame + 312, signal, 1)
        return frame

    def plant(self, address, *values):
        """Writes from outside, where the puppet can't."""
        with open(f"/proc/{self.pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), struct.pack(f"{len(values)}Q", *values), address)

    def words(self, address, count):
        """Read from outside, as are the next three."""
        return struct.unpack(f"{count}Q", read_memory(self.pid, address, 8 * count))

    def code_file(self):
        """The file from which the guest's code is mapped."""
        return next(it.name for it in mappings(self.pid) if it.start <= self.landing < it.end)

    def core(self, symbol):
        return self.core_base + self.symbols[symbol]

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


class Intruder(Puppet):
    """A Linux program on the real library OS."""

    def look_around(self, room):
        self.heap = room

    def call(self, *words):
        """Makes a Linux system call. An error is its negative number."""
        errno, result = self.order(HYPERCALL, *words)
        return -errno or result

    def read_clock(self, clock, address):
        return self.order(READ_CLOCK, clock, address)[1]


def gets_through(move, start):
    """A tick may undo what an attack has staged, or find keys open and end the guest. An attacker would try again."""
    for _ in range(9):
        with suppress(Died):
            if move(start()):
                return True
    return move(start())


@pytest.fixture
def puppet(guest, disk, installed):
    """Starts a puppet with a network device and a disk."""
    ends = []

    def start(*options, storage=None, without=(), file="puppet"):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ends.append(ours)
        with theirs:
            storage = storage or disk(name=f"puppet{len(ends)}.img")
            devices = [f"--net:control=@{theirs.fileno()}", f"--block:storage={storage}"]
            how = {"command": (installed(without), "run"), "pass_fds": [theirs.fileno()]}
            return Puppet(guest.start(file, options=[*devices, *options], **how), ours.send, without)

    yield start
    for end in ends:
        end.close()


def on_streams(kind, linux, command, without):
    process = linux.guests.launch(command, env=linux.environment, stdin=subprocess.PIPE)
    return kind(process, lambda order: os.write(process.stdin.fileno(), order), without)


@pytest.fixture
def libos(installed, linux):
    """Starts a puppet that stands in for the library OS."""

    def start(*options, without=()):
        command = [installed(without, libos=image("puppet")), "run", *options, linux.build(INTRUDER)]
        return on_streams(Puppet, linux, command, without)

    return start


@pytest.fixture
def intruder(installed, linux):
    def start(*options, without=()):
        return on_streams(Intruder, linux, [installed(without), "run", *options, linux.build(INTRUDER)], without)

    return start
