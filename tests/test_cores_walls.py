"""The walls hold while a process has several cores. docs/keys.md has the argument."""

import os
import select
import signal
import struct
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from framework.attacks import KEY, MARK, OPEN_ALL_KEYS, PAGE, Attacks, judge, libos_data, reads, tender_data
from framework.guest import KERNEL, PATIENCE, wait_until
from framework.images import opens_for_writing_at_once
from framework.process import forks, init_of, mappings, read_memory
from framework.puppet import (
    BLOCK_COLLECT,
    BLOCK_SUBMIT,
    CLOCK,
    ENTROPY,
    FORK,
    HYPERCALL,
    INVALID,
    OK,
    SECOND_CORE,
    SELECTORS,
    WRPKRU,
    Died,
)
from harness.stepping import traced

pytestmark = [
    pytest.mark.keys,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="this host has one core"),
    pytest.mark.skipif(
        KERNEL < (6, 12),
        reason="with keys, a process gets several cores only from Linux 6.12",
    ),
]

LOW, MAP, PROTECT, START, READ_WRITE, EXECUTE = 0x400000, 32, 33, 56, 3, 4
FROM_THE_IMAGE, BEYOND_THE_IMAGE = 1 << 8, 1 << 30
MMAP, PRIVATE_ZEROES_AT_ONCE = 9, 0x8022
NAP, SLEEP_IN_THE_GATE, FLIP_A_WORD, OPEN_AND_WRITE, KEEP_WRITING, KEEP_CALLING, END = range(7)
# Offsets in its task.
TURNS, BEGUN, TAKES_OVER_REPORT, SECOND_CORES_CODE = 40, 48, 56, 64
# What the intruder's threads do.
SLEEPS, COMPUTES, CALLS_WITH_THE_LOCK, CALLS_IN_PARALLEL = range(4)
LIBOS_RIGHTS, TOKEN, DISK = 0x5555_5504, 77, 1
CORE_STACKS, SIGNAL_STACK = 128 << 10, 32 << 10
KILLED_BY_THE_FILTER = f"status {128 + signal.SIGSYS}:"
# Where a further core dies, the guest's first follows it.
KILLED = f"{KILLED_BY_THE_FILTER}|status 137:"
IMAGE_LOST = "status 137: .* couldn't be kept as it was"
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


def second_cores_id(hostile):
    """0 unless a task has its stacks, or is about to."""
    return hostile.words(hostile.core("CORES") + 64, 1)[0] >> 32


def end_second_core(hostile):
    set_task(hostile, END)
    wait_until(lambda: not second_cores_id(hostile), "the second core's end")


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


def assert_child_dies_alone(hostile, calls):
    is_parent, status = hostile.order(SELECTORS, calls)
    # A task that finds its record taken runs an illegal instruction. If the record is free by then, that is all.
    assert is_parent and status & 0x7F in (signal.SIGKILL, signal.SIGILL)
    assert hostile.call(39) == 1


@pytest.mark.parametrize(
    ("other", "calls"),
    [
        pytest.param(SLEEPS, CALLS_WITH_THE_LOCK, id="sleeps"),
        pytest.param(CALLS_WITH_THE_LOCK, CALLS_WITH_THE_LOCK, id="makes calls"),
        pytest.param(COMPUTES, CALLS_WITH_THE_LOCK, id="computes, and seems to die with the lock"),
        pytest.param(COMPUTES, CALLS_IN_PARALLEL, id="computes, and seems to die in its seat"),
    ],
)
def test_program_that_passes_for_another_core_ends_its_own_process_alone(intruder, other, calls):
    hostile = with_second_core(intruder)
    for _ in range(5):
        assert hostile.order(FORK) == (0, 0)
        assert hostile.order(SECOND_CORE, other)[1]
        assert_child_dies_alone(hostile, calls)


def test_child_cant_pass_for_a_thread_that_its_parent_was_running(intruder):
    hostile = with_second_core(intruder)
    assert hostile.order(SECOND_CORE, COMPUTES)[1]
    assert hostile.order(FORK) == (0, 0)
    assert_child_dies_alone(hostile, CALLS_WITH_THE_LOCK)


def test_lock_that_stays_with_a_dead_task_still_stops_a_guest_with_several_cores(intruder):
    hostile = with_second_core(intruder)
    earlier = forks(hostile.pid)
    assert hostile.order(FORK) == (0, 0)
    (child,) = set(forks(hostile.pid)) - set(earlier)
    lock = next(it.start for it in mappings(hostile.pid) if "memfd:guest" in it.name and it.offset == 0)
    with traced(child) as tracee:
        mark = int.from_bytes(read_memory(child, hostile.core("SLOT"), 4), "little") + 1
        hostile.begin(HYPERCALL, MMAP, 0, PAGE, READ_WRITE, PRIVATE_ZEROES_AT_ONCE, -1, 0)
        # Only from a breakpoint can it be let go with a signal.
        tracee.run_to(hostile.core("host_call"))
        while hostile.words(lock, 1)[0] & 0xFFFF != mark:
            tracee.run_to(hostile.core("host_call"))
        tracee.pending = signal.SIGKILL
    with pytest.raises(Died, match="status 137: .* killed while it held the lock"):
        hostile.reply()


def ask_to_write_the_image(hostile):
    """Returns whether a writer could go on at once. If not, the guest has been sent the lease's signal."""
    root = next(Path(it.name) for it in mappings(hostile.pid) if "/images/" in it.name)
    mode = root.stat().st_mode
    root.chmod(0o644)
    try:
        return opens_for_writing_at_once(root)
    finally:
        root.chmod(mode)


def assert_ends_before_it_runs_again(hostile):
    assert not ask_to_write_the_image(hostile)
    with pytest.raises(Died, match=IMAGE_LOST):
        hostile.load(hostile.heap)


def test_guest_whose_fault_has_kept_the_lock_ends_when_its_image_is_wanted(libos):
    hostile = with_second_core(libos)
    hostile.plant(hostile.task + TAKES_OVER_REPORT, 1)
    scan_that_faults = MAP, LOW, PAGE, EXECUTE | FROM_THE_IMAGE, BEYOND_THE_IMAGE
    assert struct.pack("2Q", *hostile.hypercall(*scan_that_faults)) == b"I am the report."
    assert_ends_before_it_runs_again(hostile)


def test_guest_that_faults_while_its_pages_leave_the_image_ends(libos):
    hostile = with_second_core(libos)
    hostile.plant(hostile.task + TAKES_OVER_REPORT, 1)
    # The second core must not be the one that faults: the first would wait out the deadline.
    end_second_core(hostile)
    assert hostile.hypercall(MAP, LOW, PAGE, READ_WRITE | FROM_THE_IMAGE, BEYOND_THE_IMAGE)[0] == OK
    assert_ends_before_it_runs_again(hostile)


def test_guest_waits_for_a_killed_cores_lock_no_longer_than_its_image_can_be_kept(libos):
    hostile = with_second_core(libos)
    end_second_core(hostile)
    lock = hostile.core("MAPPINGS_LOCK")
    hostile.plant(lock, hostile.words(lock, 1)[0] | 2)
    assert not ask_to_write_the_image(hostile)
    wait_until(lambda: hostile.words(hostile.core("DEADLINE"), 1) != (0,), "the lease's signal")
    # It must not rely on the init process, which has a deadline of its own.
    os.kill(init := init_of(hostile.pid), signal.SIGSTOP)
    try:
        hostile.plant(hostile.core("DEADLINE"), 1)
        assert select.select([hostile.process.stderr], [], [], PATIENCE)[0], "it is still waiting"
    finally:
        with suppress(ProcessLookupError):
            os.kill(init, signal.SIGCONT)
    with pytest.raises(Died, match=IMAGE_LOST):
        hostile.load(hostile.heap)


def test_image_is_let_go_when_it_is_wanted_during_the_start_of_a_core(libos):
    hostile = with_second_core(libos)
    end_second_core(hostile)
    with traced(hostile.pid) as tracee:
        hostile.begin(HYPERCALL, START, 1, hostile.words(hostile.task + SECOND_CORES_CODE, 1)[0])
        while not second_cores_id(hostile):
            tracee.run_to(hostile.core("host_call"))
        assert not ask_to_write_the_image(hostile)
        hostile.plant(hostile.task, NAP)
    assert hostile.reply()[0] == OK
    wait_for_turn(hostile)
