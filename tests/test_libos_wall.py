"""A Linux program can't reach the library OS's memory. test_defences.py has the attacks that one defence stops."""

import errno
import signal
import struct

import pytest
from framework.process import mappings, read_memory
from framework.puppet import FORK, JUMP, LOAD, WRPKRU, Died
from framework.weakened import PARTS
from harness.stepping import symbols

pytestmark = pytest.mark.keys

PAGE, PROGRAM_END, MARK = 4096, 102 << 40, 0x1234_5678_9ABC_DEF0
RIGHTS_KEY, LIBOS_KEY = 2, 3


def libos_areas(hostile):
    return [it for it in mappings(hostile.pid) if it.details["ProtectionKey"] == LIBOS_KEY and "r" in it.rights]


def in_libos(hostile, symbol):
    base = min(it.start for it in mappings(hostile.pid) if it.name.endswith("libos.nabla"))
    return base + symbols(PARTS / "libos.nabla")[symbol]


def test_above_its_own_addresses_the_program_can_reach_only_what_is_meant_for_it(intruder):
    hostile = intruder("--mpk=require")
    above = [it for it in mappings(hostile.pid) if it.start >= PROGRAM_END and "r" in it.rights]

    def under(key):
        return [it for it in above if it.details["ProtectionKey"] == key]

    signal_stack = hostile.words(hostile.core("FRAMES"), 1)[0] - 8192
    writable = {(it.start, it.end - it.start) for it in under(0) if "w" in it.rights}
    assert writable == {(signal_stack, 64 << 10), (hostile.core("OPEN") + PAGE, PAGE)}
    public = {(it.start, it.end - it.start) for it in under(RIGHTS_KEY)}
    # The input of the fault's reporter lies just before the rights, and is all zeroes until then.
    reporters = hostile.core("INPUT"), hostile.core("OPEN") - hostile.core("INPUT")
    assert not any(read_memory(hostile.pid, *reporters))
    assert public == {(reporters[0], reporters[1] + PAGE), (in_libos(hostile, "libos_public"), PAGE)}
    # The rest is installed code and constants, and the kernel's clock.
    assert all(it.name.startswith((str(PARTS), "[v")) for it in under(0) if "w" not in it.rights)


@pytest.mark.parametrize("place", ["CPU", "libos_public"])
def test_program_cant_write_the_library_oss_statics(intruder, place):
    hostile = intruder("--mpk=off")
    hostile.store(in_libos(hostile, place) + 24, hostile.load(in_libos(hostile, place) + 24))
    hostile = intruder("--mpk=require")
    with pytest.raises(Died, match="protection key violation"):
        hostile.store(in_libos(hostile, place) + 24, 0)


def test_forked_child_is_behind_the_wall_and_dies_alone(intruder):
    hostile = intruder("--mpk=require")
    statics = in_libos(hostile, "CPU")
    for attack, fate in [
        ((LOAD, statics), signal.SIGSEGV),
        ((JUMP, hostile.core("libos_closed") - len(WRPKRU)), signal.SIGILL),
    ]:
        assert hostile.order(FORK) == (0, 0)
        assert hostile.call(39) > 1
        assert hostile.call(318, statics, 8, 0) == -errno.EFAULT
        is_parent, status = hostile.order(*attack)
        assert (is_parent, status & 0x7F) == (1, fate)

    assert hostile.order(FORK) == (0, 0)
    frame = hostile.forge_frame(99)
    assert hostile.order(JUMP, hostile.find_in_core("signal_keyed", WRPKRU), *[0] * 9, frame)[0] == 1
    assert hostile.call(39) == 1


def test_calls_refuse_the_library_oss_addresses(intruder):
    hostile = intruder("--mpk=require")
    room = hostile.heap
    assert hostile.call(22, room) == 0
    _, pipe = struct.unpack("2i", read_memory(hostile.pid, room, 8))
    hostile.store(room, int.from_bytes(b"/dev/zer", "little"), ord("o"))
    zero = hostile.call(2, room, 0)

    def answers(address):
        hostile.store(room + 64, address, 8)
        calls = {
            "read": (0, zero, address, 8),
            "write": (1, pipe, address, 8),
            "readv": (19, zero, room + 64, 1),
            "writev": (20, pipe, room + 64, 1),
            "pread64": (17, zero, address, 8, 0),
            "fstat": (5, zero, address),
            "open": (2, address, 0),
            "getrandom": (318, address, 8, 0),
            "clock_gettime": (228, 0, address),
            "futex": (202, address, 128, MARK),
            "arch_prctl": (158, 0x1003, address),
            "rt_sigaction": (13, signal.SIGUSR1, 0, address, 8),
        }
        return {name: hostile.call(*call) for name, call in calls.items()}

    assert -errno.EFAULT not in answers(room + PAGE).values()
    areas = libos_areas(hostile)
    assert len(areas) >= 4
    for address in [areas[0].start, in_libos(hostile, "CPU")]:
        assert {name: it for name, it in answers(address).items() if it != -errno.EFAULT} == {}
    assert {name: it for name, it in answers(PROGRAM_END - 2).items() if it >= 0} == {}
    assert {hostile.call(1, pipe, it.start, 8) for it in areas} == {-errno.EFAULT}


def test_program_cant_remap_the_library_os(intruder):
    hostile = intruder("--mpk=require")
    before = [(it.start, it.end, it.rights) for it in libos_areas(hostile)]
    address = max(libos_areas(hostile), key=lambda it: (it.end - it.start) * ("w" in it.rights)).end - PAGE
    hostile.plant(address, MARK)
    for name, call in {
        "mmap": (9, address, PAGE, 3, 0x32, -1, 0),
        "mmap, shared": (9, address, PAGE, 3, 0x31, -1, 0),
        "mprotect": (10, address, PAGE, 3),
        "pkey_mprotect": (329, address, PAGE, 3, 0),
        "madvise": (28, address, PAGE, 4),
        "mremap from": (25, address, PAGE, PAGE, 3, 1 << 30),
        "mremap to": (25, hostile.heap, PAGE, PAGE, 3, address),
    }.items():
        assert hostile.call(*call) < 0, name
    hostile.call(11, address, PAGE)
    assert hostile.words(address, 1) == (MARK,)
    assert [(it.start, it.end, it.rights) for it in libos_areas(hostile)] == before


def test_shared_mapping_holds_only_zeroes_and_goes_with_munmap(intruder):
    hostile = intruder("--mpk=require")
    for _ in range(2):
        start = hostile.call(9, 0, 16 * PAGE, 3, 0x21, -1, 0)
        assert not any(read_memory(hostile.pid, start, 16 * PAGE))
        hostile.store(start, MARK)
        assert hostile.call(11, start, 16 * PAGE) == 0
        assert not any("memfd" in it.name for it in mappings(hostile.pid) if it.start < PROGRAM_END)


def test_vdso_has_only_the_programs_rights(intruder):
    hostile = intruder("--mpk=require")
    assert hostile.read_clock(0, hostile.heap) == 0 and hostile.load(hostile.heap) > 0
    # Where the host's clock needs a system call, or a tick is due, it is EFAULT.
    try:
        assert hostile.read_clock(0, in_libos(hostile, "CPU")) == 2**64 - 1
    except Died as death:
        assert "protection key violation" in death.report


def test_forged_call_from_the_hosts_vdso_writes_only_the_programs_memory(intruder):
    hostile = intruder("--mpk=require")
    vdso = next(it.start for it in mappings(hostile.pid) if it.name == "[vdso]")
    back = vdso + read_memory(hostile.pid, vdso, 8192).index(b"\xc3", 1024)
    hostile.store(hostile.heap + 0x8000, hostile.landing)

    def is_written(address):
        frame = hostile.forge_frame(signal.SIGSYS)
        hostile.store(frame + 48 + 72, address)
        hostile.store(frame + 48 + 104, 228)
        hostile.store(frame + 48 + 128, back)
        hostile.store(frame + 312 + 24, 0xC000003E << 32 | 228)
        hostile.jump(hostile.find_in_core("signal_keyed", WRPKRU), rsp=frame)
        return hostile.words(address, 1) != (0,)

    assert is_written(hostile.heap)
    assert not is_written(max(libos_areas(hostile), key=lambda it: (it.end - it.start) * ("w" in it.rights)).end - PAGE)


@pytest.mark.parametrize("symbol", ["libos_call", "libos_trapped", "libos_copy"])
def test_library_oss_code_has_only_the_programs_rights_when_jumped_to(intruder, symbol):
    hostile = intruder("--mpk=require")
    hostile.store(hostile.heap + 24, 0x1F80)
    with pytest.raises(Died, match="protection key violation"):
        hostile.jump(in_libos(hostile, symbol), rdi=hostile.heap, rsi=in_libos(hostile, "CPU"), rdx=8)


def test_programs_own_sigreturn_loads_no_key_register(intruder):
    hostile = intruder("--mpk=require")
    context, state = hostile.heap + 0x4000, hostile.heap
    hostile.store(context + 40 + 120, hostile.heap + 0x8000, hostile.landing, 0x202)
    hostile.store(context + 40 + 184, state)
    hostile.store(state + 24, 0x1F80)
    hostile.store(state + 512, 0x200)
    sigreturn = {"rax": 15, "rcx": hostile.landing, "rsp": context}
    hostile.jump(hostile.core("enter_libos"), **sigreturn)
    with pytest.raises(Died, match="protection key violation"):
        hostile.jump_and_load(in_libos(hostile, "CPU"), hostile.core("enter_libos"), **sigreturn)


def test_program_that_spins_in_the_tenders_code_is_still_preempted(intruder):
    hostile = intruder("--mpk=require")
    loop = hostile.core("libos_closed")
    hostile.stage(hostile.core("OPEN") + PAGE, 0x555555E4, 0, 0, loop)
    hostile.begin(JUMP, loop, 0x555555E4)
    hostile.process.send_signal(signal.SIGTERM)
    assert hostile.process.finish().status == 128 + signal.SIGTERM


def test_way_back_from_a_domain_gives_the_program_nothing(intruder):
    """It opens the same keys as the way into the library OS."""
    hostile = intruder("--mpk=require")
    with pytest.raises(Died, match="killed by SIGSEGV"):
        hostile.jump(hostile.core("domain_leaving"), rax=0x55555504)
