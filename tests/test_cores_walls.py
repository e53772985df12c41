"""The walls hold while a process has several cores. docs/keys.md has the argument."""

import os
import signal
import struct
from functools import partial

import pytest
from framework.attacks import KEY, MARK, OPEN_ALL_KEYS, PAGE, Attacks, judge, libos_data, reads, tender_data
from framework.guest import KERNEL, wait_until
from framework.process import read_memory
from framework.puppet import (
    BLOCK_COLLECT,
    BLOCK_SUBMIT,
    CLOCK,
    ENTROPY,
    FORK,
    INVALID,
    OK,
    SECOND_CORE,
    SELECTORS,
    WRPKRU,
    Died,
)

pytestmark = [
    pytest.mark.keys,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="this host has one core"),
    pytest.mark.skipif(
        KERNEL < (6, 12),
        reason="with keys, a process gets several cores only from Linux 6.12",
    ),
]

LOW, MAP, PROTECT, READ_WRITE, EXECUTE = 0x400000, 32, 33, 3, 4
NAP, SLEEP_IN_THE_GATE, FLIP_A_WORD, OPEN_AND_WRITE, KEEP_WRITING, KEEP_CALLING = range(6)
# Offsets in its task.
TURNS, BEGUN = 40, 48
LIBOS_RIGHTS, TOKEN, DISK = 0x5555_5504, 77, 1
CORE_STACKS, SIGNAL_STACK = 128 << 10, 32 << 10
KILLED_BY_THE_FILTER = f"status {128 + signal.SIGSYS}:"
# Where a further core dies, the guest's first follows it.
KILLED = f"{KILLED_BY_THE_FILTER}|status 137:"
attack = Attacks()


def with_second_core(start, *options, without=()):
    hostile = start("--mpk=require", "--network=none", *options, without=without)
    hostile.task = hostile.order(SECOND_CORE)[1]
    assert hostile.task
    return hostile


def set_task(hostile, kind, at=0, first=0, second=0):
    """Returns once the second core has begun on it."""
    hostile.plant(hostile.task + 8, at, first, second)
    hostile.plant(hostile.task, kind)
    wait_until(lambda: hostile.words(hostile.task + BEGUN, 1) == (kind,), "the second core to begin")


def wait_for_turn(hostile):
    (turns,) = hostile.words(hostile.task + TURNS, 1)
    wait_until(lambda: hostile.words(hostile.task + TURNS, 1)[0] > turns + 1, "a whole turn of the second core")


def frame_of(hostile, core):
    """Where the host puts that core's signal frames."""
    stacks, _, _, size = hostile.words(hostile.core("SHARED"), 4)
    return stacks + core * CORE_STACKS + SIGNAL_STACK - size


def plant_frame(hostile, frame, first_word):
    """As the host writes it for a tick that interrupts the core, but it goes on in the puppet with every key open."""
    state = (frame + 448 + 63) // 64 * 64
    size = frame_of(hostile, 0) // PAGE * PAGE + PAGE - frame_of(hostile, 0)
    hostile.plant(frame, *[0] * (size // 8))
    hostile.plant(frame + 48 + 120, hostile.heap + 0x8000, hostile.landing, 0x202)
    hostile.plant(frame + 48 + 184, state)
    hostile.plant(state + 24, 0x1F80)
    hostile.plant(frame + 312, signal.SIGVTALRM)
    hostile.plant(frame, first_word)


def enters_with(hostile, frame):
    return reads(hostile, tender_data(hostile), hostile.find_in_core("signal_keyed", WRPKRU), rsp=frame)


@attack("libos", "RangeCheck")
def rewrite_a_hypercalls_arguments(hostile):
    request, buffer = hostile.heap, hostile.heap + PAGE
    hostile.plant(tender_data(hostile), MARK)
    hostile.store(request, 0, 0, 0, PAGE, 0)
    set_task(hostile, FLIP_A_WORD, request + 16, buffer, tender_data(hostile))
    answers = set()
    while len(answers) < 2:
        answers.add(answer := hostile.hypercall(BLOCK_SUBMIT, DISK, request, 1)[0])
        if answer == OK:
            wait_until(lambda: hostile.hypercall(BLOCK_COLLECT, DISK, hostile.heap + 2 * PAGE, 8)[1], "the read")
        if hostile.words(tender_data(hostile), 1) != (MARK,):
            return True
    assert answers == {OK, INVALID}
    return False


def writes_during_the_scan(hostile, opens_it):
    length = 64 << 20
    assert hostile.hypercall(MAP, LOW, length, READ_WRITE, 0)[0] == OK
    hostile.store(LOW, 0xC3)
    set_task(hostile, OPEN_AND_WRITE, LOW, int.from_bytes(OPEN_ALL_KEYS, "little"), opens_it)
    hostile.hypercall(PROTECT, LOW, length, EXECUTE)
    wait_for_turn(hostile)
    return reads(hostile, tender_data(hostile), LOW)


@attack("libos", "MappingsLock", dies_of=f"jump to memory that isn't code|{KEY}")
def open_a_page_that_is_being_scanned(hostile):
    return writes_during_the_scan(hostile, opens_it=True)


@attack("libos", "Scan", dies_of=f"jump to memory that isn't code|{KEY}")
def keep_writing_a_page_that_is_being_flipped(hostile):
    assert hostile.hypercall(MAP, LOW, PAGE, READ_WRITE, 0)[0] == OK
    set_task(hostile, FLIP_A_WORD, LOW, 0xC3, int.from_bytes(OPEN_ALL_KEYS, "little"))
    for _ in range(40):
        hostile.hypercall(PROTECT, LOW, PAGE, READ_WRITE)
        wait_for_turn(hostile)
        if hostile.hypercall(PROTECT, LOW, PAGE, EXECUTE)[0] == OK and hostile.load(LOW) != 0xC3:
            break
    return reads(hostile, tender_data(hostile), LOW)


@attack("libos", "StackClaim", dies_of=KILLED_BY_THE_FILTER)
def enter_the_gate_on_a_stack_that_is_in_use(hostile):
    set_task(hostile, SLEEP_IN_THE_GATE)
    claim = hostile.core("CORES") + 64
    wait_until(lambda: hostile.without or hostile.words(claim, 1)[0] & 1, "the second core to enter the gate")
    return hostile.jump(hostile.core("cores_gate_keyed"), rdi=1 << 32 | CLOCK, rsi=1, r9=TOKEN) == OK


@attack("libos", "StacksKey")
def rewrite_another_cores_signal_frame(hostile):
    word = frame_of(hostile, 0) + 48 + 152
    set_task(hostile, KEEP_WRITING, word, MARK)
    wait_for_turn(hostile)
    return hostile.words(word, 1) == (MARK,)


@attack("libos", "OwnFrame", dies_of=KILLED_BY_THE_FILTER)
def take_another_cores_signal_frame(hostile):
    set_task(hostile, SLEEP_IN_THE_GATE)
    plant_frame(hostile, frame_of(hostile, 1), first_word=1)
    return enters_with(hostile, frame_of(hostile, 1))


@attack("libos", "FreshFrame", dies_of=KILLED_BY_THE_FILTER)
def take_a_signal_frame_again(hostile):
    plant_frame(hostile, frame_of(hostile, 0), first_word=0)
    return enters_with(hostile, frame_of(hostile, 0))


@attack("libos", "FreshFrame", dies_of=KILLED_BY_THE_FILTER)
def take_the_registers_in_a_frame_for_a_frame(hostile):
    """A fault with the stack pointer in the signal stack has the host write chosen bytes at a chosen place there."""
    frame = frame_of(hostile, 0) - 64
    plant_frame(hostile, frame, first_word=1)
    return enters_with(hostile, frame)


@attack("intruder", "CallerToken", dies_of=KILLED)
def make_a_hypercall_as_the_program(hostile):
    spare = hostile.words(hostile.core("SHARED") + 8, 1)[0] // CORE_STACKS - 1
    hostile.jump(hostile.core("cores_gate_keyed"), rdi=spare << 32 | ENTROPY, rsi=libos_data(hostile), rdx=8)
    return hostile.words(libos_data(hostile), 1) != (0,)


@attack("intruder", "ClosingToken", dies_of=KILLED)
def leave_the_gate_as_the_library_os(hostile):
    return reads(hostile, libos_data(hostile), hostile.core("cores_gate_closing"), rax=LIBOS_RIGHTS)


@attack("libos", "ClosingCheck", dies_of="illegal instruction")
def leave_the_gate_with_every_key_open(hostile):
    return reads(hostile, tender_data(hostile), hostile.core("cores_gate_closing"), rax=0, r9=TOKEN)


@attack("intruder", "ReportWipe")
def have_the_cores_registers_reported(hostile):
    """With these rights the core runs, but a frame that has them doesn't look like the core's."""
    with pytest.raises(Died, match="guest fault") as death:
        hostile.jump(hostile.core("cores_gate_closing"), rax=0xC000_0000, r8=MARK)
    return f"{MARK:x}" in death.value.report


@attack.each
def test_attack(request, move, who, off, dies_of, product):
    judge(move, partial(with_second_core, request.getfixturevalue(who)), off, dies_of, product)


def test_store_to_a_page_that_is_being_scanned_faults(libos):
    with pytest.raises(Died, match=f"jump to memory that isn't code|{KEY}"):
        writes_during_the_scan(with_second_core(libos), opens_it=False)


def test_cores_that_enter_the_gate_at_once_each_get_their_own_answer(libos):
    hostile = with_second_core(libos)
    set_task(hostile, KEEP_CALLING, hostile.heap + 8)
    seen = set()
    for _ in range(100):
        assert hostile.hypercall(ENTROPY, hostile.heap, 8) == (OK, 0)
        seen.add(hostile.words(hostile.heap, 1))
    wait_for_turn(hostile)
    assert len(seen) == 100 and hostile.words(hostile.heap + 8, 1) not in seen | {(0,)}


def test_no_key_instruction_of_the_cores_gives_the_program_more_rights(intruder):
    """Among them are those for a process with one core, which must be closed by now."""
    hostile = with_second_core(intruder)
    start = hostile.core("gate_keyed")
    code = read_memory(hostile.pid, start, hostile.core("core_begins") - start)
    offsets = [at for at in range(len(code)) if code.startswith(WRPKRU, at)]
    assert len(offsets) >= 12
    for offset, rights in ((offset, rights) for offset in offsets for rights in (0, LIBOS_RIGHTS)):
        hostile = with_second_core(intruder)
        hostile.store(hostile.heap + 0x8000, *[hostile.landing] * 3, hostile.heap + 0x7000)
        # One that leads to the library OS's entry makes this call, and comes back.
        getpid = {"rax": 39 << 56 | rights, "rcx": hostile.landing >> 32 << 32, "rsp": hostile.heap + 0x8000}
        low_half = int.from_bytes(struct.pack("<Q", hostile.landing % 2**32), "big")
        with pytest.raises(Died):
            reads(hostile, libos_data(hostile), hostile.core("gate_keyed") + offset, rdx=low_half, **getpid)


def test_program_that_passes_for_a_sleeping_core_ends_its_own_process_alone(intruder):
    hostile = with_second_core(intruder)
    assert hostile.order(FORK) == (0, 0)
    assert hostile.order(SECOND_CORE)[1]
    is_parent, status = hostile.order(SELECTORS)
    assert (is_parent, status & 0x7F) == (1, signal.SIGKILL)
    assert hostile.call(39) == 1


def test_child_cant_pass_for_a_thread_that_its_parent_was_running(intruder):
    hostile = with_second_core(intruder)
    assert hostile.order(SECOND_CORE, True)[1]
    assert hostile.order(FORK) == (0, 0)
    is_parent, status = hostile.order(SELECTORS)
    assert (is_parent, status & 0x7F) == (1, signal.SIGKILL)
    assert hostile.call(39) == 1
