"""Protection keys keep the guest off the tender. test_defences.py has the attacks that one defence stops."""

import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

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
    ENTROPY,
    HYPERCALL,
    INVALID,
    LOAD,
    NET_READ,
    NET_WRITE,
    OK,
    SET_TRAP_HANDLER,
    STORAGE,
    WRPKRU,
    XRSTOR,
    Died,
    code_segments,
)
from framework.weakened import CORE
from harness.stepping import GET_REGISTERS, symbols, traced

pytestmark = pytest.mark.keys

KEY_INSTRUCTION = re.compile(rb"\x0f\x01\xef|\x0f\xae[\x28-\x2f\x68-\x6f\xa8-\xaf]")


def tender_memory(hostile):
    areas = mappings(hostile.pid)
    ring = next(it for it in areas if it.rights == "rw-s")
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


def test_jump_to_the_gates_opening_is_just_a_hypercall(puppet):
    hostile = puppet("--mpk=require")
    assert hostile.jump(hostile.find_in_core("gate_keyed", WRPKRU), rdi=CLOCK, rsi=1) == OK
    assert_key_is_closed(hostile)


def test_jump_to_the_signal_paths_closing_with_the_key_open_is_fatal(puppet):
    hostile = puppet("--mpk=require")
    with pytest.raises(Died, match="illegal instruction"):
        hostile.jump(hostile.find_in_core("signal_opened", WRPKRU), rax=0)


def test_core_has_no_other_way_to_change_keys():
    headers = subprocess.run(["readelf", "-lW", CORE], capture_output=True, text=True, check=True).stdout
    offset, size = (int(it, 16) for it in re.search(r"LOAD +(\w+) \w+ \w+ (\w+) \w+ R E", headers).groups())
    sites = [
        offset + it.start() for it in KEY_INSTRUCTION.finditer(CORE.read_bytes()[offset : offset + size + 4095 & ~4095])
    ]
    places = symbols(CORE)
    assert len(sites) == 15
    assert all(places["gate_keyed"] < site < places["gate_plain"] for site in sites[:4])
    assert sites[4:7] == [places["restore_state"] + 1, places["libos_opened"] - 3, places["libos_closed"] - 3]
    prefixed = {"domain_clearing": 1, "domain_entering": 0, "domain_leaving": 0}
    prefixed |= dict.fromkeys(["cores_gate_opening", "cores_gate_closing", "cores_libos_opening"], 0)
    prefixed |= dict.fromkeys(["return_to_program_closed", "resume_program_closed"], -3)
    assert sites[7:] == [places[label] + prefix for label, prefix in prefixed.items()]


def test_secret_cant_be_borrowed(puppet):
    def borrow_the_secret(hostile):
        hostile.store(hostile.heap, 228, 1, hostile.heap + 64)
        return hostile.jump(hostile.core("host_call"), rdi=hostile.heap)

    assert borrow_the_secret(puppet("--mpk=off")) == 0
    with pytest.raises(Died, match="protection key violation"):
        borrow_the_secret(puppet("--mpk=require"))


def test_guest_cant_write_its_own_rights_or_take_the_library_oss(puppet):
    hostile = puppet("--mpk=require")
    assert hostile.load(hostile.core("OPEN")) == 0x55555564
    with pytest.raises(Died, match="protection key violation"):
        hostile.store(hostile.core("OPEN"), 0)
    hostile = puppet("--mpk=require")
    with pytest.raises(Died, match="illegal instruction"):
        hostile.jump(hostile.core("libos_opening"))


def test_report_of_a_fault_is_written_with_only_key_0_open(libos):
    hostile, read_keys, rax = libos("--mpk=require"), b"\x31\xc9\x0f\x01\xee", 10
    with traced(hostile.pid) as tracee:
        hostile.begin(LOAD, 8)
        tracee.run_to(hostile.core("report_fault"))
        os.pwrite(tracee.memory, read_keys, hostile.core("report_fault"))
        tracee.cost_until(hostile.core("report_fault") + len(read_keys))
        assert struct.unpack_from("Q", tracee.fetch(GET_REGISTERS), 8 * rax) == (0x55555564,)


def test_null_hypercall_takes_two_switches_and_at_most_60_instructions(puppet):
    hostile = puppet("--mpk=require")
    with traced(hostile.pid) as tracee:
        hostile.begin(HYPERCALL, SET_TRAP_HANDLER, 0)
        hostile.run_to_hypercall(tracee, SET_TRAP_HANDLER)
        cost = tracee.cost_of_call()
    assert cost.switches == 2 and cost.instructions <= 60, cost


def test_read_only_data_of_an_spt_image_is_no_reason_to_refuse_it(guest):
    data = image("tour.spt").read_bytes()
    assert any(WRPKRU in data[offset : offset + size] for offset, size in code_segments(data))
    assert guest.run("tour.spt", options=["--mpk=require"]).status == 0


def test_copy_that_is_open_for_writing_is_not_shared(puppet, tmp_path):
    file = Path(shutil.copy(image("puppet"), tmp_path))
    first = puppet("--mpk=require", file=file)
    copy = Path(first.code_file())
    first.process.kill()
    first.process.wait()
    copy.chmod(0o600)
    with copy.open("r+b", buffering=0) as writer:
        hostile = puppet("--mpk=require", file=file)
        writer.truncate(0)
        assert "memfd" in hostile.code_file()
        assert hostile.hypercall(CLOCK, 1)[0] == OK


@pytest.mark.parametrize(("name", "instruction"), [("wrpkru", WRPKRU), ("xrstor", XRSTOR[1:])])
def test_image_that_could_change_keys_is_refused(guest, tmp_path, name, instruction):
    data = bytearray(image("tour").read_bytes())
    (end,) = map(sum, code_segments(data))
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
