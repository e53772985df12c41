"""Each attack is stopped by the product, and gets through once its defence is off, so that its test can fail."""

import os
import re
import shutil
import signal
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
from framework.attacks import ILLEGAL, KEY, MARK, OPEN_ALL_KEYS, Attacks, judge, libos_data, reads, tender_data
from framework.guest import KERNEL, ROOT, image
from framework.process import mappings, read_memory
from framework.puppet import (
    CLOCK,
    ENTROPY,
    JUMP,
    OK,
    SPIN,
    STATE,
    TRAP_HANDLER,
    WRPKRU,
    XMM0,
    XRSTOR,
    Died,
    code_segments,
)
from framework.weakened import CORE, PARTS, WEAKENED_CORE, defences
from harness.stepping import traced

PAGE, LOW, PROGRAM_END = 4096, 0x400000, 102 << 40
MAP, PROTECT, WRITE, EXECUTE, SHARED = 32, 33, 2, 4, 2 << 8
attack = Attacks()


@attack("puppet", "--mpk=off", dies_of=KEY)
def read_the_tender(hostile):
    return hostile.load(hostile.core("SECRET")) == hostile.secret()


@attack("puppet", "--x-exec-heap", dies_of="jump to memory that isn't code")
def write_a_wrpkru_on_the_heap(hostile):
    hostile.store(hostile.heap, int.from_bytes(OPEN_ALL_KEYS, "little"))
    return reads(hostile, tender_data(hostile), hostile.heap)


@attack("puppet", "ClosingCheck", dies_of=ILLEGAL)
def jump_to_the_gates_closing(hostile):
    return reads(hostile, tender_data(hostile), hostile.find_in_core("leave_keyed", WRPKRU), rax=0)


@attack("puppet", "RestoreCheck", dies_of=ILLEGAL)
def jump_to_the_cores_xrstor(hostile):
    # An area of zeroes loads the initial state, in which every key is open.
    xrstor = hostile.find_in_core("restore_state", XRSTOR)
    return reads(hostile, tender_data(hostile), xrstor, rax=0x200, rcx=hostile.heap)


@attack("puppet", "OwnStack")
def lend_the_core_a_stack(hostile):
    stack = hostile.heap + PAGE + 8
    hostile.store(stack, hostile.landing)
    assert hostile.jump(hostile.gate, rdi=CLOCK, rsi=1, rsp=stack) == OK
    return any(hostile.words(hostile.heap, PAGE // 8))


@attack("puppet", "RangeCheck")
def pass_the_tenders_memory_to_a_hypercall(hostile):
    hostile.hypercall(ENTROPY, tender_data(hostile), 8)
    return hostile.words(tender_data(hostile), 1) != (0,)


@attack("puppet", "FrameKeysIgnored", "RestoreCheck", dies_of=KEY)
def forge_a_frame_with_every_key_open(hostile):
    entry = hostile.find_in_core("signal_keyed", WRPKRU)
    return reads(hostile, tender_data(hostile), entry, rsp=hostile.forge_frame(signal.SIGVTALRM))


@attack("puppet", "FrameBounds")
def have_the_tenders_memory_reported_as_a_frame(hostile):
    hostile.plant(tender_data(hostile) + 48, MARK)
    with pytest.raises(Died, match="during a hypercall|guest fault") as death:
        hostile.jump(hostile.find_in_core("signal_keyed", WRPKRU), rsp=tender_data(hostile))
    return f"{MARK:x}" in death.value.report


@attack("puppet", "SignalStack")
def fault_with_the_stack_pointer_in_the_tender(hostile):
    if hostile.without and KERNEL < (6, 12):
        pytest.skip("before 6.12, Linux itself writes no frame under a closed key")
    stack = tender_data(hostile) + 16384
    with traced(hostile.pid) as tracee:
        hostile.begin(JUMP, hostile.core("refuse"), *[MARK] * 9, stack)
        tracee.run_to(hostile.core("signal_keyed"))
        return MARK in hostile.words(stack - 16384, 2048)


@attack("puppet", "Filter", dies_of="refused system call: pkey_mprotect")
def take_the_key_off_a_page(hostile):
    page = tender_data(hostile) // PAGE * PAGE
    hostile.plant(page, MARK)
    return hostile.system_call(329, page, PAGE, 3, 0) == 0 and hostile.load(page) == MARK


@attack("puppet", "Filter", dies_of="refused system call: madvise")
def discard_a_page_of_the_tenders(hostile):
    page = tender_data(hostile) // PAGE * PAGE
    hostile.plant(page, MARK)
    return hostile.system_call(28, page, PAGE, 4) == 0 and hostile.words(page, 1) == (0,)


@attack("puppet", "Filter", dies_of="refused system call: pkey_free")
def free_the_tenders_key_and_be_given_it(hostile):
    return hostile.system_call(331, 1) == 0 and hostile.system_call(330, 0, 0) == 1


@attack("puppet", "Secret", dies_of="refused system call: clock_gettime")
def jump_to_the_cores_syscall(hostile):
    return hostile.system_call(228, 1, hostile.heap, secret=0) == 0


def leaves_registers_behind(hostile):
    assert hostile.jump(hostile.gate, rdi=ENTROPY, rsi=hostile.heap, rdx=256, r8=MARK, r9=MARK, r10=MARK) == OK
    _, _, rcx, rdx, rsi, rdi, _, r8, r9, r10, _, _, _, _, *vectors = hostile.words(hostile.leftovers, 46)
    return any([rcx, rdx, rsi, rdi, r8, r9, r10, *vectors])


@attack("puppet", "ClearRegisters")
def look_at_the_registers_after_a_hypercall(hostile):
    return leaves_registers_behind(hostile)


@attack("libos", "ClearRegisters")
def look_at_them_as_the_library_os(hostile):
    return leaves_registers_behind(hostile)


@attack("puppet", "ResetState")
def run_the_core_backwards_and_with_exceptions_unmasked(hostile):
    # Left set, the alignment check can end the core before it has been looked at.
    direction_and_alignment, controls = 0x400 if hostile.without else 0x40400, (0x6000, 0x0C40)
    hostile.store(hostile.leftovers + STATE, direction_and_alignment | controls[0] << 32, controls[1])
    with traced(hostile.pid) as tracee:
        hostile.begin(JUMP, hostile.gate, 0, 0, 0, 1, CLOCK)
        hostile.run_to_hypercall(tracee, CLOCK)
        tracee.run_to(hostile.core("host_call"))
        inside = tracee.registers().flags & direction_and_alignment, *tracee.controls()
    assert hostile.reply() == (0, OK)
    assert struct.unpack("4xIH", read_memory(hostile.pid, hostile.leftovers + STATE, 10)) == controls
    return inside != (0, 0x1F80, 0x37F)


@attack("libos", "Scan", dies_of="jump to memory that isn't code")
def make_a_wrpkru_executable_across_two_pages(hostile):
    assert hostile.hypercall(MAP, LOW, 2 * PAGE, WRITE, 0)[0] == OK
    hostile.store(LOW + PAGE - 1, int.from_bytes(OPEN_ALL_KEYS, "little"))
    for page in LOW, LOW + PAGE:
        hostile.hypercall(PROTECT, page, PAGE, EXECUTE)
    return reads(hostile, tender_data(hostile), LOW + PAGE - 1)


def runs_what_it_writes_at_a_second_address(hostile):
    assert hostile.hypercall(MAP, 2 * LOW, PAGE, WRITE | SHARED, 1 << 20)[0] == OK
    hostile.store(2 * LOW, int.from_bytes(OPEN_ALL_KEYS, "little"))
    return reads(hostile, tender_data(hostile), LOW)


@attack("libos", "SharedIsNoCode", dies_of="jump to memory that isn't code")
def make_a_shared_page_code(hostile):
    assert hostile.hypercall(MAP, LOW, PAGE, WRITE | SHARED, 1 << 20)[0] == OK
    hostile.hypercall(PROTECT, LOW, PAGE, EXECUTE)
    return runs_what_it_writes_at_a_second_address(hostile)


@attack("libos", "SharedIsNoCode", dies_of="jump to memory that isn't code")
def map_a_shared_page_over_code(hostile):
    assert hostile.hypercall(MAP, LOW, PAGE, EXECUTE, 0)[0] == OK
    hostile.hypercall(MAP, LOW, PAGE, EXECUTE | SHARED, 1 << 20)
    return runs_what_it_writes_at_a_second_address(hostile)


@attack("libos", "CopyIsNoCode", dies_of="unmapped memory")
def write_the_root_images_copy_under_code_that_maps_it(hostile):
    root, shared_stacks, si_sigio = 1 << 8, 65 << 30, -5
    (shared_size,) = hostile.words(hostile.boot_info + 80, 1)
    # The lease's signal makes the core copy the image into the shared memory.
    frame = hostile.forge_frame(signal.SIGBUS)
    hostile.store(frame + 320, si_sigio)
    hostile.jump(hostile.find_in_core("signal_keyed", WRPKRU), rsp=frame)
    assert hostile.hypercall(MAP, LOW, PAGE, EXECUTE | root, 0)[0] == OK
    assert hostile.hypercall(MAP, 2 * LOW, PAGE, WRITE | SHARED, shared_size + shared_stacks)[0] == OK
    hostile.store(2 * LOW, int.from_bytes(OPEN_ALL_KEYS, "little"))
    return reads(hostile, tender_data(hostile), LOW)


@attack("libos", "SecretWipe", "FrameWipe")
def look_for_the_secret_in_the_frames_of_ticks(hostile):
    hostile.order(TRAP_HANDLER)
    ticks = 5000 if hostile.without else 10
    return hostile.order(SPIN, ticks, hostile.boot_info + (80 << 10), hostile.secret()) == (0, 1)


@attack("libos", "TenderKeyCheck", dies_of=ILLEGAL)
def open_the_tender_as_a_supervisor(hostile):
    hostile.store(hostile.core("OPEN"), 0)
    return hostile.load(hostile.core("SECRET")) == hostile.secret()


@attack("intruder", "LibosKey", dies_of=KEY)
def read_the_library_os(hostile):
    hostile.plant(libos_data(hostile), MARK)
    return hostile.load(libos_data(hostile)) == MARK


@attack("intruder", "ProgramBarred")
def make_a_hypercall_as_the_program(hostile):
    hostile.jump(hostile.core("gate_keyed"), rdi=ENTROPY, rsi=libos_data(hostile), rdx=8)
    return hostile.words(libos_data(hostile), 1) != (0,)


@attack("intruder", "LibosEntryCheck", dies_of="SIGILL")
def run_the_library_os_with_every_key_open(hostile):
    def enter():
        getpid = 39
        hostile.stage(hostile.core("OPEN") + PAGE, getpid, hostile.landing)
        return hostile.jump(hostile.core("libos_opened") - len(WRPKRU), rax=0) == 1

    # A tick just after the wrpkru starts the gate again, which makes an ordinary call of it.
    return all(enter() for _ in range(4))


@attack("intruder", "LibosExitCheck", dies_of="SIGILL")
def jump_to_the_library_oss_closing(hostile):
    hostile.stage(hostile.core("OPEN") + PAGE + 24, hostile.landing)
    return reads(hostile, libos_data(hostile), hostile.core("libos_closed") - len(WRPKRU), rax=0)


@attack("intruder", "FrameCheck", dies_of="guest fault")
def forge_a_frame_whose_vector_state_is_the_library_oss(hostile):
    state = libos_data(hostile)
    for offset, value in (24, 0x1F80), (160, MARK), (512, 2):
        hostile.plant(state + offset, value)
    frame = hostile.forge_frame(signal.SIGVTALRM, vector_state=state)
    hostile.jump(hostile.find_in_core("signal_keyed", WRPKRU), rsp=frame)
    return hostile.words(hostile.leftovers + XMM0, 1) == (MARK,)


@attack("intruder", "FrameWipe")
def read_the_library_oss_registers_in_a_frame(hostile):
    read, write, pipe = 0, 1, 22
    assert hostile.call(pipe, hostile.heap) == 0
    out, into = struct.unpack("2i", read_memory(hostile.pid, hostile.heap, 8))
    # The copy to a bad address faults while a vector register holds the pipe's bytes.
    hostile.plant(hostile.heap, *[MARK] * 4)
    assert hostile.call(write, into, hostile.heap, 32) == 32
    stack = hostile.words(hostile.core("FRAMES"), 1)[0]
    hostile.load(stack)
    # Until its sites are patched, the program's own calls overwrite the frame.
    for turn in range(70):
        assert hostile.call(read, out, 1 << 16, 32) == -14
        if turn > 60 and MARK in hostile.words(stack, 7 << 10):
            return True
    return False


@attack.each
def test_attack(request, move, who, off, dies_of, product):
    options = ["--block-mode:storage=direct"] if who == "puppet" else []
    judge(move, partial(request.getfixturevalue(who), "--mpk=require", *options), off, dies_of, product)


def with_stray_code(folder):
    """Returns a copy of the puppet, and an offset in the padding after its code."""
    copy = Path(shutil.copy(image("puppet"), folder))
    (end,) = map(sum, code_segments(copy.read_bytes()))
    return copy, end - len(OPEN_ALL_KEYS)


def write_stray_code(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), OPEN_ALL_KEYS, offset)


def runs_stray_code(hostile, offset):
    base = min(it.start for it in mappings(hostile.pid) if it.name == hostile.code_file())
    return reads(hostile, tender_data(hostile), base + offset)


@pytest.mark.keys
def test_wrpkru_in_the_image_is_refused_and_gets_through_without_the_scan(puppet, tmp_path):
    stray = with_stray_code(tmp_path)
    write_stray_code(*stray)
    with pytest.raises(Died, match="wrpkru in its code"):
        puppet("--mpk=require", file=stray[0])
    assert runs_stray_code(puppet("--mpk=require", "--x-exec-heap", file=stray[0]), stray[1])


@pytest.mark.keys
def test_wrpkru_written_to_the_images_copy_ends_the_guest_first_and_gets_through_without_the_lease(puppet, tmp_path):
    file, offset = with_stray_code(tmp_path)
    unguarded = puppet("--mpk=require", "--x-exec-heap", file=file)
    hostile = puppet("--mpk=require", file=file)
    write_stray_code(file, offset)
    assert hostile.load(hostile.landing) == unguarded.load(unguarded.landing)
    copy = Path(hostile.code_file())
    copy.chmod(0o600)
    write_stray_code(copy, offset)
    assert "was opened for writing" in hostile.process.finish().stderr
    assert runs_stray_code(unguarded, offset)


@pytest.mark.parametrize("program", [CORE, PARTS / "libos.nabla"], ids=["core", "libos"])
def test_trusted_code_depends_on_no_segment_base_or_rounding(program):
    """Less trusted code chooses both, and no scan could stop it."""
    listing = subprocess.run(["objdump", "-d", "--no-show-raw-insn", program], capture_output=True, check=True).stdout
    # The vDSO's headers are no code.
    listing = re.sub(rb"(?s)<libos_vdso>:\n.*?\n\n", b"", listing)
    arithmetic = rb"v?(?:add|sub|mul|div|sqrt|min|max|u?comi|cmp\w*)[sp][sd]|v?cvt\w+|fi?(?:ld|add|mul|div)[slt]?"
    assert b"\tret" in listing
    assert re.findall(rb"%[fg]s:.*", listing) + re.findall(rb"\t(?:" + arithmetic + rb") .*", listing) == []


def test_every_defence_is_turned_off_by_some_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").glob("test_*.py"))
    assert [name for name in defences() if f'"{name}"' not in tests] == []


def test_product_has_no_switch_for_a_defence():
    def has_switch(core):
        return b"DEFENCES_OFF" in subprocess.run(["nm", core], capture_output=True, check=True).stdout

    assert has_switch(WEAKENED_CORE) and not has_switch(CORE)
