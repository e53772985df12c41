"""The filter alone is safe: these guests have no keys against them, and are told the secret."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from framework.guest import BIN, image
from framework.process import descriptors, mappings, read_memory, status
from framework.puppet import BLOCK_READ, BLOCK_WRITE, CONTROL, ENTROPY, INVALID, NET_READ, OK, STORAGE, Died

READ, WRITE, PREAD, PWRITE, FDATASYNC, CLOCK_GETTIME, PPOLL = 0, 1, 17, 18, 75, 228, 271
NET, KICK, WAKE = 3, 4, 5
DISK = 4


def policy(name, *options):
    command = [BIN / "solo5-nabla", "policy", "--json", *options, image(name)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def assert_refused(hostile, *call, **how):
    with pytest.raises(Died) as death:
        hostile.system_call(*call, **how)
    assert death.value.status == 159


def test_nothing_is_left_but_the_guest_the_core_and_the_rings(guest, disk):
    with open(__file__) as leaked:
        process = guest.start(
            "tour-disk",
            "idle",
            options=[f"--block:storage={disk()}"],
            env={"PASSWORD": "hunter2"},
            pass_fds=[leaked.fileno()],
        )
    process.expect("ready")
    areas = [it for it in mappings(process.pid) if not it.name.startswith("[v")]
    names = {Path(it.name).name for it in areas if "memfd" not in it.name}
    assert names == {"", "[stack]", "tour-disk.nabla", "solo5-nabla-core"}
    assert not [it for it in areas if "w" in it.rights and "x" in it.rights]
    for area in areas:
        assert b"hunter2" not in read_memory(process.pid, area.start, min(area.end - area.start, 1 << 20))
    kinds = {number: target.partition(":")[0] for number, target in descriptors(process.pid).items()}
    assert kinds == {1: "pipe", 2: "pipe", 3: "anon_inode", 4: "socket"}


def test_guest_has_no_privilege(guest):
    process = guest.start("tour", "idle")
    process.expect("ready")
    facts = status(process.pid)
    assert (facts["Seccomp"], facts["NoNewPrivs"], facts["Threads"]) == ("2", "1", "1")
    assert {int(facts[kind], 16) for kind in ("CapInh", "CapPrm", "CapEff", "CapAmb")} == {0}
    if Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]:
        assert set(f"{facts['Uid']} {facts['Gid']} {facts['Groups']}".split()) == {str(0x70000000 + process.pid)}


def test_core_and_its_secret_differ_each_time(puppet):
    hostiles = [puppet("--mpk=off") for _ in range(3)]
    assert len({it.core_base for it in hostiles}) == len({it.secret() for it in hostiles}) == 3


def test_policy_has_five_calls_and_fewer_without_devices():
    plain = ["clock_gettime", "exit_group", "ppoll", "write"]
    assert policy("tour")["calls"] == plain
    for name in ("tour-disk", "tour-disk.spt", "tour-disk.hvt"):
        assert policy(name, "--block:storage=absent.img")["calls"] == sorted([*plain, "read"])


def test_policy_names_the_descriptors_that_the_guest_has(puppet):
    rules = policy("puppet", "--net:control=tap0", "--block:storage=absent.img")["rules"]
    named = {int(rule["conditions"][0].split()[-1]) for rule in rules if rule["call"] in ("read", "write")}
    assert named == set(descriptors(puppet().pid))
    assert all(rule["why"] for rule in rules)


def test_policy_as_text_has_the_same_rules():
    options = ["--net:control=tap0", "--block:storage=absent.img"]
    text = subprocess.check_output([BIN / "solo5-nabla", "policy", *options, image("puppet")], text=True)
    heading, *lines = text.splitlines()
    assert heading == "policy nabla: 5 system calls"
    shown = [re.split(" {2,}", line.strip()) for line in lines if line.startswith(" ")]
    rules = policy("puppet", *options)["rules"]
    assert sorted(shown) == sorted([it["call"], ", ".join(it["conditions"]) or "any", it["why"]] for it in rules)
    assert ["read", f"arg0 == {NET}", "control: receives a frame"] in shown


def test_entropy_is_chacha20_and_no_block_is_used_twice(puppet):
    def key(hostile):
        # The key follows nine words of the plan.
        return read_memory(hostile.pid, hostile.core("STORE") + 72, 32)

    hostile = puppet()
    cipher = ["openssl", "enc", "-chacha20", "-K", key(hostile).hex(), "-iv", "0" * 32]
    stream = subprocess.check_output(cipher, input=bytes(8192))
    # The bindings have drawn the first block, for their stack protector.
    for block, length in [(1, 64), (2, 1), (3, 65), (5, 4096)]:
        assert hostile.hypercall(ENTROPY, hostile.heap, length)[0] == OK
        assert read_memory(hostile.pid, hostile.heap, length) == stream[64 * block :][:length]
    assert key(puppet()) != key(hostile)


def test_allowed_call_works_only_with_the_whole_secret(puppet):
    hostile = puppet("--mpk=off")
    assert hostile.system_call(CLOCK_GETTIME, 1, hostile.heap) == 0
    for wrong_bit in (0, 31, 32, 63):
        hostile = puppet("--mpk=off")
        assert_refused(hostile, CLOCK_GETTIME, 1, hostile.heap, secret=hostile.secret() ^ 1 << wrong_bit)


def test_secret_works_only_at_the_cores_instruction(puppet):
    hostile = puppet("--mpk=off", "--x-exec-heap")
    hostile.store(hostile.heap, 0xC3050F)
    with pytest.raises(Died, match="refused system call: clock_gettime"):
        hostile.jump(hostile.heap, rax=CLOCK_GETTIME, rdi=1, rsi=hostile.heap + 64, r8=hostile.secret())


@pytest.mark.parametrize(
    "call",
    [
        (READ, 1),
        (READ, KICK),
        (READ, 0),
        (WRITE, WAKE),
        (WRITE, 6),
        (WRITE, 2**32 + 1),
        (PREAD, NET),
        (PWRITE, 1),
        (CLOCK_GETTIME, 2),
        (CLOCK_GETTIME, -5),
        (PPOLL, 0, 0, 0, 1),
        (PPOLL, 0, 8),
        (PPOLL, 0, 2**32 + 1),
        (0x40000000 + WRITE, 1),
        (9,),
        (10,),
        (15,),
        (56,),
        (59,),
        (62,),
        (257,),
        (329,),
    ],
    ids=str,
)
def test_filter_refuses_other_calls_and_arguments(puppet, call):
    assert_refused(puppet("--mpk=off"), *call)


@pytest.mark.parametrize("call", [PREAD, PWRITE])
def test_direct_mode_allows_only_its_disks_range(puppet, disk, call):
    size, span = 5 << 30, 256 << 10

    def direct(*options):
        storage = disk(size, f"{os.urandom(4).hex()}.img")
        return puppet("--mpk=off", "--block-mode:storage=direct", *options, storage=storage)

    hostile = direct()
    for length, offset in [(512, 0), (512, size - 512), (span - 1, size - span), (4096, 2**32 - 512)]:
        assert hostile.system_call(call, DISK, hostile.heap + 0x10000, length, offset) == length
    for descriptor, length, offset in [
        (DISK, 512, size - 511),
        (DISK, 513, size - 512),
        (DISK, 1024, size - span + 1),
        (DISK, span, 0),
        (DISK, 2**32 + 512, 0),
        (DISK, 512, 2**33),
        (DISK, 512, -512),
        (NET, 512, 0),
    ]:
        assert_refused(direct(), call, descriptor, 0, length, offset)
    assert_refused(direct(), WRITE, DISK)
    assert_refused(direct("--block-read-only:storage"), PWRITE, DISK, 0, 512, 0)


@pytest.mark.parametrize("mode", ["ring", "direct"])
def test_hypercalls_check_handles_and_ranges(puppet, mode):
    hostile, size = puppet(f"--block-mode:storage={mode}"), 4 << 20
    assert hostile.hypercall(BLOCK_WRITE, STORAGE, size - 1024, hostile.heap + 1, 1024)[0] == OK
    assert hostile.hypercall(BLOCK_READ, STORAGE, 0, hostile.heap + 1, size)[0] == OK
    for call in (BLOCK_READ, BLOCK_WRITE):
        for handle, offset, length in [
            (0, 0, 512),
            (CONTROL, 0, 512),
            (3, 0, 512),
            (2**32 + STORAGE, 0, 512),
            (STORAGE, 0, 0),
            (STORAGE, 0, 511),
            (STORAGE, 1, 512),
            (STORAGE, size, 512),
            (STORAGE, size - 512, 1024),
            (STORAGE, -512, 1024),
        ]:
            assert hostile.hypercall(call, handle, offset, hostile.heap, length)[0] == INVALID
    assert hostile.hypercall(NET_READ, STORAGE, hostile.heap, 512)[0] == INVALID
    # The library OS's calls, and none at all.
    assert {hostile.hypercall(number, 0x10000, 4096, 3)[0] for number in (13, 32, 33, 34, 35, 38, 39, 63, -1)} == {
        INVALID
    }
