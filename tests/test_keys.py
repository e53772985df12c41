"""Protection keys keep the guest off the tender. Where a test turns them off, the same move gets through."""

import re
import struct
import subprocess

import pytest
from framework.guest import image
from framework.process import figures, mappings
from framework.puppet import (
    BLOCK_COLLECT,
    BLOCK_READ,
    BLOCK_SUBMIT,
    BLOCK_WRITE,
    CLOCK,
    CONSOLE_WRITE,
    CONTROL,
    CORE,
    ENTROPY,
    INVALID,
    NET_READ,
    NET_WRITE,
    OK,
    STORAGE,
    Died,
    core_symbols,
)

pytestmark = pytest.mark.keys

WRPKRU, XRSTOR = b"\x0f\x01\xef", b"\x48\x0f\xae\x29"
KEY_INSTRUCTION = re.compile(rb"\x0f\x01\xef|\x0f\xae[\x28-\x2f\x68-\x6f\xa8-\xaf]")


def tender_memory(hostile):
    areas = mappings(hostile.pid)
    ring = next(it for it in areas if "memfd" in it.name)
    return {
        "tender data": hostile.core("STORE") + 65536,
        "tender stack": hostile.words(hostile.core("CORE_STACK"), 1)[0],
        "tender's storage rings": ring.start + 8192,
    }


def assert_key_is_closed(hostile):
    with pytest.raises(Died, match="protection key violation"):
        hostile.load(hostile.core("SECRET"))


def test_all_that_is_writable_is_the_guests_or_under_the_key(puppet):
    hostile = puppet("--mpk=require")
    open_areas = [it for it in mappings(hostile.pid) if "w" in it.rights and it.details["ProtectionKey"] == 0]
    # A hypercall takes only the guest's own memory.
    assert {hostile.hypercall(NET_WRITE, CONTROL, it.start, 1)[0] for it in open_areas} == {OK}
    keyed = [it for it in mappings(hostile.pid) if it.details["ProtectionKey"] == 1]
    assert all(any(it.start <= address < it.end for it in keyed) for address in tender_memory(hostile).values())


@pytest.mark.parametrize("owner", ["tender data", "tender stack", "tender's storage rings"])
def test_guest_cant_touch_the_tender(puppet, owner):
    for touch in (lambda it, address: it.load(address), lambda it, address: it.store(address, 0)):
        hostile = puppet("--mpk=off")
        touch(hostile, tender_memory(hostile)[owner])

        hostile = puppet("--mpk=require")
        address = tender_memory(hostile)[owner]
        with pytest.raises(Died) as death:
            touch(hostile, address)
        assert death.value.status == 139
        assert f"protection key violation\n  address:     {address:#x} ({owner})" in death.value.report


@pytest.mark.parametrize("mode", ["ring", "direct"])
def test_hypercalls_refuse_memory_that_isnt_the_guests(puppet, mode):
    hostile = puppet("--mpk=require", f"--block-mode:storage={mode}")
    keyed = [it.start for it in mappings(hostile.pid) if it.details["ProtectionKey"] == 1]
    request = hostile.heap + 4096
    for address in [*keyed, hostile.core_base, 0, -256, hostile.heap - 256, hostile.heap + hostile.heap_size - 8]:
        calls = [
            (CONSOLE_WRITE, address, 512),
            (ENTROPY, address, 512),
            (NET_READ, CONTROL, address, 512),
            (NET_WRITE, CONTROL, address, 512),
            (BLOCK_READ, STORAGE, 0, address, 512),
            (BLOCK_WRITE, STORAGE, 0, address, 512),
            (BLOCK_SUBMIT, STORAGE, address, 1),
            (BLOCK_COLLECT, STORAGE, address, 1),
        ]
        assert [hostile.hypercall(*call)[0] for call in calls] == [INVALID] * len(calls)
        for operation in (0, 1):
            hostile.store(request, 0, 0, address, 512, operation)
            assert hostile.hypercall(BLOCK_SUBMIT, STORAGE, request, 1) == (INVALID, 0)
    assert hostile.hypercall(ENTROPY, hostile.heap, -hostile.heap)[0] == INVALID
    assert hostile.hypercall(BLOCK_COLLECT, STORAGE, hostile.heap, 2**60)[0] == INVALID
    assert hostile.hypercall(ENTROPY, hostile.landing, 8)[0] == INVALID
    assert hostile.hypercall(ENTROPY, hostile.heap, 8)[0] == OK


def test_gate_leaves_no_register_behind(puppet):
    hostile = puppet("--mpk=require")
    junk = dict.fromkeys(["r8", "r9", "r10", "rcx"], 0x5555)
    assert hostile.jump(hostile.gate, rdi=ENTROPY, rsi=hostile.heap, rdx=256, **junk) == OK
    rax, _, rcx, rdx, rsi, rdi, _, r8, r9, r10, _, _, _, _, *vectors = hostile.words(hostile.leftovers, 46)
    assert {rax, rcx, rdx, rsi, rdi, r8, r9, r10, *vectors} == {0}


def test_jump_to_the_gates_opening_is_just_a_hypercall(puppet):
    hostile = puppet("--mpk=require")
    assert hostile.jump(hostile.find_in_core("gate_keyed", WRPKRU), rdi=CLOCK, rsi=1) == OK
    assert_key_is_closed(hostile)


@pytest.mark.parametrize("start", ["leave_keyed", "signal_opened"])
def test_jump_to_a_closing_with_the_key_open_is_fatal(puppet, start):
    hostile = puppet("--mpk=require")
    with pytest.raises(Died, match="illegal instruction"):
        hostile.jump(hostile.find_in_core(start, WRPKRU), rax=0)


def test_core_has_no_other_way_to_change_keys():
    headers = subprocess.run(["readelf", "-lW", CORE], capture_output=True, text=True, check=True).stdout
    offset, size = (int(it, 16) for it in re.search(r"LOAD +(\w+) \w+ \w+ (\w+) \w+ R E", headers).groups())
    sites = [
        offset + it.start() for it in KEY_INSTRUCTION.finditer(CORE.read_bytes()[offset : offset + size + 4095 & ~4095])
    ]
    symbols = core_symbols()
    assert len(sites) == 11
    assert all(symbols["gate_keyed"] < site < symbols["gate_plain"] for site in sites[:4])
    assert sites[4:7] == [symbols["restore_state"] + 1, symbols["libos_opened"] - 3, symbols["libos_closed"] - 3]
    prefixed = {"domain_clearing": 1, "domain_entering": 0, "domain_leaving": 0, "domain_resetting": 1}
    assert sites[7:] == [symbols[label] + prefix for label, prefix in prefixed.items()]


def test_xrstor_cant_load_the_key_register(puppet):
    hostile = puppet("--mpk=require")
    xrstor = hostile.find_in_core("restore_state", XRSTOR)
    # An area of zeroes loads the initial state, in which every key is open.
    hostile.jump(xrstor, rax=1, rcx=hostile.heap)
    with pytest.raises(Died, match="illegal instruction"):
        hostile.jump(xrstor, rax=0x200, rcx=hostile.heap)


def forge_tick(hostile):
    """Puts a frame on the signal stack that resumes in the puppet with every key open. Returns its address."""
    frame = hostile.words(hostile.core("FRAMES"), 1)[0] + 8192
    hostile.store(frame + 48 + 120, hostile.heap + 0x8000, hostile.landing, 0x202)
    vector_state = frame + 4096
    hostile.store(frame + 48 + 184, vector_state)
    hostile.store(vector_state + 24, 0x1F80)
    hostile.store(frame + 312, 26)
    return frame


def test_forged_signal_frame_resumes_with_the_key_closed(puppet):
    hostile = puppet("--mpk=require")
    hostile.jump(hostile.find_in_core("signal_keyed", WRPKRU), rsp=forge_tick(hostile))
    assert_key_is_closed(hostile)


def test_signal_entry_refuses_a_stack_in_the_tender(puppet):
    hostile = puppet("--mpk=require")
    with pytest.raises(Died, match="illegal instruction, during a hypercall"):
        hostile.jump(hostile.find_in_core("signal_keyed", WRPKRU), rsp=hostile.core("STORE") + 65536)


def test_signal_frame_never_lands_where_the_stack_pointer_aims(puppet):
    hostile = puppet("--mpk=require")
    stack = hostile.core("STORE") + 65536
    with pytest.raises(Died, match=f"(?s)illegal instruction\n.*rsp={stack:016x}"):
        hostile.jump(hostile.core("refuse"), rsp=stack)


def test_cores_system_call_is_useless_without_the_secret(puppet):
    hostile = puppet("--mpk=require")
    with pytest.raises(Died, match="refused system call: clock_gettime"):
        hostile.system_call(228, 1, hostile.heap, secret=0)

    def borrow_the_secret(hostile):
        hostile.store(hostile.heap, 228, 1, hostile.heap + 64)
        return hostile.jump(hostile.core("host_call"), rdi=hostile.heap)

    assert borrow_the_secret(puppet("--mpk=off")) == 0
    with pytest.raises(Died, match="protection key violation"):
        borrow_the_secret(puppet("--mpk=require"))


@pytest.mark.parametrize(("name", "instruction"), [("wrpkru", WRPKRU), ("xrstor", XRSTOR[1:])])
def test_image_that_could_change_keys_is_refused(guest, tmp_path, name, instruction):
    data = bytearray(image("tour").read_bytes())
    segments = [struct.unpack_from("<IIQQQQ", data, 64 + 56 * at) for at in range(data[56])]
    (end,) = [offset + size for kind, flags, offset, _, _, size in segments if (kind, flags) == (1, 5)]
    data[end - 3 : end] = instruction
    (tmp_path / "stray").write_bytes(data)
    result = guest.run(tmp_path / "stray", options=["--mpk=require"])
    assert result.status == 1
    assert f"{name} in its code at file offset {end - 3:#x}" in result.stderr
    assert guest.run(tmp_path / "stray", options=["--mpk=off"]).status == 0


@pytest.mark.parametrize("kind", [".nabla", ".spt", "-unrecognised.spt", ".hvt", "-unrecognised.hvt"])
def test_every_kind_of_guest_runs_with_keys(guest, disk, kind):
    storage = disk(1024)
    result = guest.run(
        f"tour-disk{kind}", "tls clocks increment", options=["--mpk=require", f"--block:storage={storage}"]
    )
    assert result.status == 0, result.stdout + result.stderr
    assert figures(result.stdout)["slept"] >= 200_000_000
    assert storage.read_bytes() == b"\1" * 1024
