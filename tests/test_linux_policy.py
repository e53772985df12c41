"""The tender's calls for the library OS, and the `linux` policy. A hostile guest stands in for the library OS."""

import errno
import os
import random
import signal
import struct

import pytest
from framework.guest import wait_until
from framework.process import descendants, descriptors, forks, init_of, is_alive, is_asleep, mappings, status
from framework.puppet import AGAIN, FAILED, INVALID, OK, POLL, SPIN, TRAP_HANDLER, Died

MAP, PROTECT, STREAM_READ, STREAM_WRITE, STREAM_OFFER = 32, 33, 34, 35, 37
READ, WRITE, EXECUTE, ROOT, SHARED = 1, 2, 4, 1 << 8, 2 << 8
PAGE, LOW, TIB = 4096, 0x400000, 1 << 40
CODE_END, SHARED_START, END, REACH = 96 * TIB, 96 * TIB, 104 * TIB, 106 * TIB
HIGH, HIGH_END = 0x7000 << 32, 0x7C80 << 32
# Without a network, the writable layer has the first handle.
INPUT, SIGNALS = 2, 3
# The handles that are ready while stdout and stderr have room.
ROOM = 1 << 4 | 1 << 6
MMAP, MPROTECT = 9, 10
FORK, LEAVE, WAKE, CLEAR_WAKE, WAKE_INIT = 48, 49, 51, 52, 54
CLONE, FORK_FLAGS = 56, 0x100_0011
KEYS = ["auto", "off", pytest.param("require", marks=pytest.mark.keys)]


def rights_at(hostile, address):
    return next(it.rights for it in mappings(hostile.pid) if it.start <= address < it.end)


def test_each_source_can_be_mapped(libos):
    hostile = libos()
    assert hostile.hypercall(MAP, LOW, PAGE, READ | ROOT, 0)[0] == OK
    assert hostile.load(LOW + 1024) & 0xFFFFFFFF == 0xE0F5E1E2, "EROFS's magic number"
    for address in (SHARED_START, END - PAGE):
        assert hostile.hypercall(MAP, address, PAGE, WRITE | SHARED, 1 << 20)[0] == OK
    hostile.store(SHARED_START, 77)
    assert hostile.load(END - PAGE) == 77
    assert hostile.hypercall(MAP, SHARED_START, PAGE, READ, 0)[0] == OK
    assert (hostile.load(SHARED_START), hostile.load(END - PAGE)) == (0, 77)
    assert hostile.hypercall(PROTECT, LOW + PAGE, PAGE, READ) == (FAILED, 12)


def test_core_refuses_what_lies_outside_the_arena_and_writable_code(libos):
    hostile = libos()
    for address, length, how in [
        (0, PAGE, READ),
        (LOW + 1, PAGE, READ),
        (LOW, 0, READ),
        (LOW, -LOW, READ),
        (END - PAGE, 2 * PAGE, READ),
        (hostile.heap, PAGE, READ),
        (hostile.core_base, PAGE, READ),
        (LOW, PAGE, WRITE | EXECUTE),
        (CODE_END, PAGE, EXECUTE),
        (LOW, TIB + PAGE, READ),
        (LOW, PAGE, EXECUTE | SHARED),
        (SHARED_START, PAGE, EXECUTE | SHARED),
        (LOW, PAGE, 8),
    ]:
        assert {hostile.hypercall(call, address, length, how, 0)[0] for call in (MAP, PROTECT)} == {INVALID}
    assert hostile.hypercall(STREAM_WRITE, 3, hostile.heap, 1)[0] == INVALID
    assert hostile.hypercall(STREAM_OFFER, 3, hostile.heap, 1)[0] == INVALID

    hostile = libos("--x-exec-heap")
    assert hostile.hypercall(MAP, LOW, PAGE, WRITE | EXECUTE, 0)[0] == OK
    assert rights_at(hostile, LOW) == "rwxp"


def host_mmap(hostile, address, length, rights, flags, descriptor, wrong=0):
    secret = hostile.secret() ^ wrong
    rights |= secret << 32 & 2**64 - 1
    return hostile.system_call(MMAP, address, length, rights, flags, secret=secret >> 32 << 32 | descriptor)


def test_filter_alone_keeps_mappings_in_the_arena(libos):
    assert host_mmap(libos("--mpk=off"), LOW, PAGE, READ, 0x4012, 3) == LOW
    for call in [
        (LOW, PAGE, READ, 0x4012, 3, 1),
        (LOW, PAGE, READ, 0x4012, 3, 1 << 63),
        (END, PAGE, READ, 0x4032, 3),
        (HIGH - PAGE, PAGE, READ, 0x4032, 3),
        (HIGH_END, PAGE, READ, 0x4032, 3),
        (HIGH, PAGE, READ, 0x4012, 3),
        (HIGH, PAGE, READ, 0x11, 4),
        (END - PAGE, REACH - END, READ, 0x4032, 3),
        (LOW, PAGE, READ | EXECUTE, 0x4032, 3),
        (LOW, PAGE, READ, 0x22, 3),
        (LOW, PAGE, READ, 0x4012, 5),
        (SHARED_START, PAGE, READ, 0x11, 3),
        (END, PAGE, READ, 0x11, 4),
    ]:
        with pytest.raises(Died, match="refused system call: mmap"):
            host_mmap(libos("--mpk=off"), *call)
    code = [(LOW, PAGE, 7), (CODE_END, PAGE, 5), (LOW, 2 * TIB, 5), (HIGH, PAGE, 5)]
    for call in [(END, PAGE, READ), (LOW, 2 * TIB, 0), (HIGH_END, PAGE, READ), *code]:
        with pytest.raises(Died, match="refused system call: mprotect"):
            libos("--mpk=off").system_call(MPROTECT, *call)
    # The one page within reach has no rights, and only keeps the lease on the root image.
    within_reach = [(it.start, it.end, it.rights) for it in mappings(libos().pid) if it.start < REACH]
    assert within_reach == [(END, END + PAGE, "---p")]


def test_core_makes_no_page_code_while_it_is_shared(libos):
    hostile, pages, shared = libos(), 24, set()
    assert hostile.hypercall(MAP, LOW, pages * PAGE, READ, 0)[0] == OK
    chance = random.Random(1)
    for _ in range(40):
        first, source = chance.randrange(pages), chance.choice([0, SHARED])
        mapped = range(first, min(first + chance.randint(1, 8), pages))
        assert hostile.hypercall(MAP, LOW + first * PAGE, len(mapped) * PAGE, READ | source, 1 << 20)[0] == OK
        shared = shared | set(mapped) if source else shared - set(mapped)
        answers = [hostile.hypercall(PROTECT, LOW + page * PAGE, PAGE, EXECUTE)[0] for page in range(pages)]
        assert answers == [INVALID if page in shared else OK for page in range(pages)]


def test_core_with_a_full_table_of_shared_ranges_refuses_more_and_forgets_none(libos):
    hostile, most = libos(), 4096
    for index in range(most):
        assert hostile.hypercall(MAP, LOW + 4 * index * PAGE, 3 * PAGE, READ | SHARED, 0)[0] == OK
    assert hostile.hypercall(MAP, LOW + 4 * most * PAGE, PAGE, READ | SHARED, 0) == (FAILED, errno.ENOMEM)
    assert hostile.hypercall(MAP, LOW + PAGE, PAGE, READ, 0)[0] == OK
    assert [hostile.hypercall(PROTECT, LOW + page * PAGE, PAGE, EXECUTE)[0] for page in (0, 2)] == [INVALID] * 2


def test_child_knows_what_its_parent_had_shared(libos):
    hostile = libos()
    assert hostile.hypercall(MAP, LOW, PAGE, READ | SHARED, 0)[0] == OK
    assert fork_by(hostile, lambda: hostile.hypercall(FORK)[0] == OK)
    hostile.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: status(hostile.pid)["State"].startswith("T"), "the parent's stop")
    assert hostile.hypercall(PROTECT, LOW, PAGE, EXECUTE)[0] == INVALID


def test_signals_arrive_as_a_stream_and_nothing_else_is_open(libos):
    hostile = libos("--no-fork", "--network=none")
    held = descriptors(hostile.pid)
    assert sorted(held) == [1, 2, 3, 4, 5, 6, 7, 8]
    assert sum(it.startswith(("anon_inode:[eventfd]", "socket:")) for it in held.values()) == 2, "the layer's ring"
    assert hostile.hypercall(STREAM_READ, SIGNALS, hostile.heap, 128)[0] == AGAIN
    hostile.process.send_signal(signal.SIGTERM)
    assert hostile.hypercall(POLL, 0, ROOM | 1 << SIGNALS) == (OK, 0)
    assert hostile.hypercall(POLL, 0, 0) == (OK, ROOM | 1 << SIGNALS)
    assert hostile.hypercall(STREAM_READ, SIGNALS, hostile.heap, 128) == (OK, 128)
    assert hostile.load(hostile.heap) == signal.SIGTERM


@pytest.mark.parametrize("keys", KEYS)
def test_ticks_interrupt_hypercalls_without_harm_or_a_trace_of_the_secret(libos, keys):
    hostile = libos(f"--mpk={keys}")
    hostile.order(TRAP_HANDLER)
    top = hostile.boot_info + (80 << 10)
    assert hostile.order(SPIN, 40, top, hostile.secret()) == (0, 0)
    # The search would have found it.
    hostile.store(top - 8000, hostile.secret())
    assert hostile.order(SPIN, 40, top, hostile.secret()) == (0, 1)


@pytest.mark.keys
@pytest.mark.parametrize("instruction", [b"\x0f\x01\xef", b"\x0f\xae\x6c"], ids=["wrpkru", "xrstor"])
def test_code_is_scanned_whichever_page_comes_first(libos, instruction):
    for keys, outcome in [("off", lambda _: (OK, 0)), ("require", lambda address: (AGAIN, address))]:
        hostile = libos(f"--mpk={keys}")
        for address in (LOW + 100, LOW + PAGE - 3, LOW + PAGE - 2, LOW + PAGE - 1):
            for page in (LOW, LOW + PAGE)[: 1 + (address > LOW + PAGE - 3)]:
                assert hostile.hypercall(MAP, LOW, 2 * PAGE, WRITE, 0)[0] == OK
                hostile.store(address, *struct.unpack("Q", instruction + bytes(5)))
                assert hostile.hypercall(PROTECT, page, PAGE, EXECUTE) == outcome(address)
                assert rights_at(hostile, page) == ("r-xp" if keys == "off" else "r--p")
        assert hostile.hypercall(MAP, 2 * LOW, PAGE, EXECUTE, 0)[0] == OK


def fork_by(hostile, attempt):
    """Returns whether there is a new puppet. From then on, any of them may take an order."""
    has_forked = attempt()
    if has_forked:
        assert len(os.read(hostile.process.stdout.fileno(), 16)) == 16, "the other's reply"
    return has_forked


@pytest.mark.parametrize("keys", KEYS)
def test_limit_on_processes_holds_against_a_hostile_guest_and_all_end_with_the_first(libos, keys):
    hostile = libos(f"--mpk={keys}", "--pids-limit=6")

    def attempt():
        if keys == "off":
            return hostile.system_call(CLONE, FORK_FLAGS, d=hostile.heap) != -errno.EAGAIN
        return hostile.hypercall(FORK) != (FAILED, errno.EAGAIN)

    assert [fork_by(hostile, attempt) for _ in range(8)] == [True] * 5 + [False] * 3
    everyone = descendants(hostile.pid)
    assert len(forks(hostile.pid)) == 5
    init = init_of(hostile.pid)
    # Only this call wakes it, and until then it reads nothing of the guest's.
    assert hostile.hypercall(FORK) == (FAILED, errno.EAGAIN)
    wait_until(lambda: status(init)["Seccomp"] == "2", "the init process's filter")
    for process in hostile.pid, *forks(hostile.pid), init:
        facts = status(process)
        assert (facts["Seccomp"], int(facts["CapPrm"], 16), facts["NoNewPrivs"]) == ("2", 0, "1")
    hostile.process.kill()
    wait_until(lambda: not any(map(is_alive, everyone)), "the end of them all")


def test_filter_alone_allows_only_a_plain_fork(libos):
    new_user, shared_memory, shared_files, parent = 0x1000_0000, 0x100, 0x400, 0x8000
    for flags in (
        signal.SIGCHLD,
        *(FORK_FLAGS | it for it in (new_user, shared_memory, shared_files, parent, 1 << 40)),
    ):
        with pytest.raises(Died, match="refused system call: clone"):
            libos("--mpk=off").system_call(CLONE, flags)
    with pytest.raises(Died, match="refused system call: clone"):
        libos("--mpk=off", "--no-fork").system_call(CLONE, FORK_FLAGS)
    assert libos("--no-fork").hypercall(FORK)[0] == INVALID
    hostile = libos()
    assert [hostile.hypercall(call, 15)[0] for call in (LEAVE, WAKE, CLEAR_WAKE)] == [INVALID] * 3
    others = [target for number, target in sorted(descriptors(hostile.pid).items()) if number > 9]
    assert others[:-1] == ["anon_inode:[eventfd]"] * 16 and "pidfd" in others[-1]


def test_filter_allows_the_eventfds_and_not_the_descriptors_around_them(libos):
    def write(descriptor):
        hostile = libos("--mpk=off", "--network=none")
        return hostile.system_call(1, descriptor, hostile.heap + PAGE, 8)

    assert [write(9), write(24)] == [8, 8]
    for descriptor in 8, 25, 27, 2**32 + 9:
        with pytest.raises(Died, match="refused system call: write"):
            write(descriptor)


def test_init_process_holds_none_of_the_guests_devices_or_streams(libos):
    hostile = libos()
    init = init_of(hostile.pid)
    wait_until(lambda: is_asleep(init), "its sleep")
    assert not [
        it for it in descriptors(init).values() if it.startswith(("pipe", "socket")) or it.endswith("signalfd]")
    ]
    assert not [it for it in mappings(init) if it.start <= hostile.heap < it.end or it.start == END]
    assert fork_by(hostile, lambda: hostile.hypercall(FORK)[0] == OK)
    wait_until(lambda: status(init)["Seccomp"] == "2", "its filter")
    held = descriptors(init)
    # It has the lease on the image, which is a file that the guest can read too.
    assert held.pop(2) == descriptors(hostile.pid)[3]
    assert held.pop(4) == descriptors(hostile.pid)[4], "the shared memory, whose pages it frees"
    assert all("eventfd" in it or "pidfd" in it for it in held.values())


def test_init_process_frees_shared_memory_but_not_the_copy_of_the_image(libos):
    hostile, size = libos("--mem=64"), (4 * 64 + 1) << 20
    request, page, copy = LOW, LOW + PAGE, LOW + 2 * PAGE
    offsets = {request: size - 4 * PAGE, page: 1 << 20, copy: size + (65 << 30)}
    for address, offset in offsets.items():
        assert hostile.hypercall(MAP, address, PAGE, WRITE | SHARED, offset)[0] == OK
        hostile.store(address, 2**32 - 1)
    for index, word in enumerate([offsets[page], PAGE, offsets[copy], PAGE, offsets[copy] - PAGE, 2 * PAGE], start=1):
        hostile.store(request + 8 * index, word)
    assert hostile.hypercall(WAKE_INIT)[0] == OK
    wait_until(lambda: hostile.load(request) == 0, "its answer")
    assert (hostile.load(page), hostile.load(copy)) == (0, 2**32 - 1)


@pytest.mark.parametrize("keys", KEYS)
def test_high_addresses_take_only_zeroes_that_are_never_code_or_a_buffer(libos, keys):
    # A host that spreads programs widely may have put the core there.
    hostile = next(it for it in (libos(f"--mpk={keys}") for _ in range(20)) if it.core_base > HIGH + TIB)
    assert hostile.hypercall(MAP, HIGH, 2 * PAGE, WRITE, 0)[0] == OK
    hostile.store(HIGH, 77)
    assert hostile.hypercall(PROTECT, HIGH, PAGE, READ)[0] == OK and hostile.load(HIGH) == 77
    assert next(it for it in mappings(hostile.pid) if it.start == HIGH).details.get("ProtectionKey", 0) == 0
    for address, how in (HIGH, EXECUTE), (HIGH, ROOT), (HIGH, SHARED), (HIGH - PAGE, READ), (HIGH_END, READ):
        assert hostile.hypercall(MAP, address, PAGE, how, 0)[0] == INVALID
    assert hostile.hypercall(STREAM_WRITE, 2, HIGH, 1)[0] == INVALID
