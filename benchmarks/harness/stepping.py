"""Runs a child process to an address, or one instruction at a time, with ptrace."""

import ctypes
import functools
import os
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import BenchmarkError, output_of

SET_WORD, CONTINUE, SINGLE_STEP, GET_REGISTERS, GET_VECTOR_STATE, DETACH = 6, 7, 9, 12, 14, 17
SEIZE, INTERRUPT = 0x4206, 0x4207
# Words of Linux's `struct user`.
RIP_WORD, FLAGS_WORD = 16, 18
TRAP_FLAG = 0x100
WRPKRU, PUSHF, INT3 = b"\x0f\x01\xef", b"\x9c", b"\xcc"

libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


@functools.cache
def symbols(program: Path) -> dict[str, int]:
    """By the last part of each name."""
    lines = output_of(["nm", "--demangle", program]).splitlines()
    return {line[19:].split("::")[-1].split(".")[0]: int(line[:16], 16) for line in lines if line[0] != " "}


@dataclass(frozen=True)
class Registers:
    rip: int
    rsp: int
    rdi: int
    flags: int


@dataclass(frozen=True)
class Cost:
    instructions: int
    switches: int


class Tracee:
    def __init__(self, pid: int, memory: int) -> None:
        self.pid, self.memory = pid, memory
        # The signal that stopped it, which it gets with its next step.
        self.pending = 0

    def request(self, request: int, data: int = 0, word: int = 0) -> None:
        if libc.ptrace(request, self.pid, 8 * word, data) != 0:
            raise BenchmarkError(f"can't trace process {self.pid}: {os.strerror(ctypes.get_errno())}")

    def wait(self) -> None:
        stop = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if stop is None or stop.si_code != os.CLD_TRAPPED:
            raise BenchmarkError(f"process {self.pid} ended while it was traced")
        number = stop.si_status & 0x7F
        # The library OS's ticks are dropped: they can come faster than a tracer steps through their handler.
        self.pending = 0 if number in (signal.SIGTRAP, signal.SIGVTALRM) else number

    def step(self) -> None:
        before = self.registers()
        while (now := self.registers()) == before:
            self.request(SINGLE_STEP, self.pending)
            self.wait()
        if now.rip == before.rip + 1 and os.pread(self.memory, 1, before.rip) == PUSHF:
            # Code that saw our trap flag would take another path.
            os.pwrite(self.memory, struct.pack("Q", before.flags & ~TRAP_FLAG), now.rsp)

    def fetch(self, request: int) -> bytes:
        buffer = ctypes.create_string_buffer(512)
        self.request(request, ctypes.addressof(buffer))
        return buffer.raw

    def registers(self) -> Registers:
        words = struct.unpack_from("27Q", self.fetch(GET_REGISTERS))
        return Registers(rip=words[RIP_WORD], rsp=words[19], rdi=words[14], flags=words[FLAGS_WORD])

    def controls(self) -> tuple[int, int]:
        """Those of SSE and of the x87 unit."""
        x87, sse = struct.unpack_from("H22xI", self.fetch(GET_VECTOR_STATE))
        return sse, x87

    def run_to(self, address: int) -> None:
        """Runs at least one instruction, and stops at the next arrival at the address."""
        self.step()
        if self.registers().rip == address:
            return
        # Not a hardware breakpoint: for one, Linux patches its own code, which can crash it in the lab.
        original = os.pread(self.memory, 1, address)
        os.pwrite(self.memory, INT3, address)
        self.forget_trap_flag()
        while True:
            self.request(CONTINUE, self.pending)
            self.wait()
            if self.registers().rip == address + 1:
                break
        os.pwrite(self.memory, original, address)
        self.request(SET_WORD, address, RIP_WORD)

    def forget_trap_flag(self) -> None:
        """After a step over `popf`, Linux takes the flag for the program's own, and would leave it set."""
        self.request(SET_WORD, self.registers().flags & ~TRAP_FLAG, FLAGS_WORD)

    def cost_until(self, address: int) -> Cost:
        """Of at least one instruction, and all up to the next arrival at the address."""
        instructions = switches = 0
        while (rip := self.registers().rip) != address or not instructions:
            instructions += 1
            switches += os.pread(self.memory, 3, rip) == WRPKRU
            self.step()
        return Cost(instructions, switches)

    def cost_of_call(self) -> Cost:
        """From a function's first instruction, which is the next, up to and with its return."""
        (back,) = struct.unpack("Q", os.pread(self.memory, 8, self.registers().rsp))
        return self.cost_until(back)


@contextmanager
def traced(pid: int) -> Iterator[Tracee]:
    """Stops the process wherever it is, and lets it go on afterwards."""
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        tracee = Tracee(pid, memory.fileno())
        tracee.request(SEIZE)
        tracee.request(INTERRUPT)
        tracee.wait()
        try:
            yield tracee
            tracee.forget_trap_flag()
        finally:
            libc.ptrace(DETACH, pid, None, tracee.pending)
