"""Seccomp filters as classic BPF: podman's, a sealed process's made harmless, and what any of them lets through."""

import ctypes
import errno
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import BenchmarkError

LOAD, AND, JUMP, IF_EQUAL, IF_ABOVE, IF_AT_LEAST, RETURN = 0x20, 0x54, 0x05, 0x15, 0x25, 0x35, 0x06
ALLOW, ERRNO = 0x7FFF0000, 0x00050000
X86_64 = 0xC000003E
ALL_BITS = 0xFFFFFFFF
# Of struct seccomp_data, in words of 32 bits.
NUMBER, ARCHITECTURE, FIRST_ARGUMENT, WORDS = 0, 1, 4, 16

PODMAN_PROFILE = Path("/usr/share/containers/seccomp.json")
# Those of podman's default capabilities that its profile asks about.
PODMAN_CAPABILITIES = {"CAP_SYS_CHROOT"}
COMPARISONS = [f"SCMP_CMP_{name}" for name in ("NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ")]


class Instruction(NamedTuple):
    code: int
    if_true: int
    if_false: int
    operand: int


class Word(NamedTuple):
    """What a filter demands of 32 bits."""

    mask: int = 0
    bits: int = 0
    least: int = 0
    most: int = ALL_BITS


class Aim(NamedTuple):
    """One way through a filter."""

    number: int
    # Each argument's low word, then its high one.
    words: tuple[Word, ...]


Program = list[Instruction]
LAYOUT = struct.Struct("HBBI")

ALLOW_ALL = [Instruction(RETURN, 0, 0, ALLOW)]
# Not ENOSYS, after which trinity stops trying a call.
DENY_ALL = [Instruction(RETURN, 0, 0, ERRNO | errno.EPERM)]


def decode(raw: bytes) -> Program:
    return [Instruction(*fields) for fields in LAYOUT.iter_unpack(raw)]


def encode(program: Program) -> bytes:
    return b"".join(LAYOUT.pack(*instruction) for instruction in program)


def rules_alone(installed: Program) -> Program:
    """Drops the address and secret checks, which come before libseccomp's first instruction. A refusal is an error."""
    start = installed.index(Instruction(LOAD, 0, 0, 4 * ARCHITECTURE))
    return [DENY_ALL[0] if it.code == RETURN and it.operand != ALLOW else it for it in installed[start:]]


def outcomes(step: Instruction, word: Word, mask: int) -> tuple[Word | None, Word | None]:
    """What is known of a word if a jump's test holds, and if it fails. None where that can't be."""
    if step.code == IF_EQUAL:
        clash = (word.bits ^ step.operand) & word.mask & mask or step.operand & ~mask
        fixed = word._replace(mask=word.mask | mask, bits=word.bits | step.operand)
        return None if clash else fixed, None if fixed == word and not clash else word
    if step.code not in (IF_ABOVE, IF_AT_LEAST) or mask != ALL_BITS:
        raise BenchmarkError(f"can't follow a filter's {step}")
    edge = step.operand + (step.code == IF_ABOVE)
    return word._replace(least=max(word.least, edge)), word._replace(most=min(word.most, edge - 1))


def is_possible(word: Word) -> bool:
    return word.least <= word.most and (word.mask != ALL_BITS or word.least <= word.bits <= word.most)


def ways_through(program: Program) -> Iterator[tuple[Word, ...]]:
    start = tuple(Word(ALL_BITS, X86_64) if index == ARCHITECTURE else Word() for index in range(WORDS))
    pending, visited = [(0, 0, ALL_BITS, start)], set()
    while pending:
        if (state := pending.pop()) in visited:
            continue
        visited.add(state)
        at, loaded, mask, words = state
        step = program[at]
        if step.code == RETURN:
            if step.operand == ALLOW:
                yield words
        elif step.code == LOAD:
            pending.append((at + 1, step.operand // 4, ALL_BITS, words))
        elif step.code == AND:
            pending.append((at + 1, loaded, mask & step.operand, words))
        elif step.code == JUMP:
            pending.append((at + 1 + step.operand, loaded, mask, words))
        else:
            for skip, word in zip((step.if_true, step.if_false), outcomes(step, words[loaded], mask), strict=True):
                if word and is_possible(word):
                    pending.append((at + 1 + skip, loaded, mask, (*words[:loaded], word, *words[loaded + 1 :])))


def aims(program: Program) -> list[Aim]:
    """For a filter that lists what it allows."""
    found = {(words[NUMBER], words[FIRST_ARGUMENT:]) for words in ways_through(program)}
    return sorted({Aim(number.bits, words) for number, words in found if number.mask == ALL_BITS})


def libseccomp() -> ctypes.CDLL:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def call_number(name: str) -> int:
    """Negative if x86-64 has no such call."""
    return int(libseccomp().seccomp_syscall_resolve_name(name.encode()))


def call_name(number: int) -> str:
    resolve = libseccomp().seccomp_syscall_resolve_num_arch
    resolve.restype = ctypes.c_char_p
    return str(resolve(X86_64, number).decode())


def podman_default() -> Program:
    profile, library = json.loads(PODMAN_PROFILE.read_text()), libseccomp()
    default = ERRNO | profile["defaultErrnoRet"]
    context = ctypes.c_void_p(library.seccomp_init(default))
    for rule in profile["syscalls"]:
        needs, bars = rule.get("includes") or {}, rule.get("excludes") or {}
        if "amd64" not in needs.get("arches", ["amd64"]) or not PODMAN_CAPABILITIES.issuperset(needs.get("caps", [])):
            continue
        if PODMAN_CAPABILITIES.intersection(bars.get("caps", [])):
            continue
        action = ALLOW if rule["action"] == "SCMP_ACT_ALLOW" else ERRNO | rule["errnoRet"]
        tests = [
            struct.pack("IIQQ", it["index"], 1 + COMPARISONS.index(it["op"]), it["value"], it["valueTwo"])
            for it in rule.get("args") or []
        ]
        for number in (number for number in map(call_number, rule["names"]) if number >= 0):
            if library.seccomp_rule_add_array(context, action, number, len(tests), b"".join(tests)) not in (
                0,
                -errno.EEXIST,
            ):
                raise BenchmarkError(f"libseccomp refuses a rule of {PODMAN_PROFILE}: {rule}")
    with open(os.memfd_create("filter"), "r+b") as file:
        library.seccomp_export_bpf(context, file.fileno())
        library.seccomp_release(context)
        file.seek(0)
        return decode(file.read())
