"""What the isolation benchmarks rest on. Trinity itself never starts here."""

import os
import subprocess

import pytest
from framework.guest import ROOT
from isolation import filters, lab, sealed
from isolation.filters import ALL_BITS, Instruction, Word

LAB_MOUNTS = "host / 9p ro,relatime,trans=virtio 0 0\nrun /run tmpfs rw 0 0\n"


@pytest.mark.parametrize(
    ("mounts", "maker", "cards", "why"),
    [
        (LAB_MOUNTS, "QEMU", [], ""),
        (LAB_MOUNTS, "Dell Inc.", [], "isn't the lab"),
        ("/dev/vda / ext4 rw 0 0\n", "QEMU", [], "isn't the lab"),
        (LAB_MOUNTS.replace("ro,", "rw,"), "QEMU", [], "writable"),
        (LAB_MOUNTS + "home /home virtiofs rw 0 0\n", "QEMU", [], "writable"),
        (LAB_MOUNTS, "QEMU", ["eth0"], "network card"),
    ],
)
def test_only_the_lab_is_a_place_to_fuzz(mounts, maker, cards, why):
    verdict = lab.unlike_the_lab(mounts, maker, cards)
    assert why in verdict and bool(verdict) == bool(why)


@pytest.mark.parametrize("module", ["fuzz", "load"])
def test_lab_side_refuses_a_host(tmp_path, module):
    # With no job and no trinity to be found, a broken guard could start nothing.
    command = ["/usr/bin/python3", "-c", f"from isolation import {module}; {module}.main()"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks"), "PATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "this machine isn't the lab" in result.stderr


TRAP = 0x0003_0000
# write to descriptor 5, of at most 512 bytes; exit_group.
RULES = [
    Instruction(filters.LOAD, 0, 0, 4),
    Instruction(filters.IF_EQUAL, 0, 8, filters.X86_64),
    Instruction(filters.LOAD, 0, 0, 0),
    Instruction(filters.IF_EQUAL, 5, 0, 231),
    Instruction(filters.IF_EQUAL, 0, 5, 1),
    Instruction(filters.LOAD, 0, 0, 16),
    Instruction(filters.IF_EQUAL, 0, 3, 5),
    Instruction(filters.LOAD, 0, 0, 32),
    Instruction(filters.IF_ABOVE, 1, 0, 512),
    Instruction(filters.RETURN, 0, 0, filters.ALLOW),
    Instruction(filters.RETURN, 0, 0, TRAP),
]


def test_prologue_is_dropped_and_refusal_becomes_an_error():
    prologue = [Instruction(filters.LOAD, 0, 0, 12), Instruction(filters.RETURN, 0, 0, TRAP)]
    assert filters.rules_alone(prologue + RULES) == RULES[:-1] + filters.DENY_ALL


def test_aims_are_the_ways_through_a_filter():
    write, leave = filters.aims(RULES)
    assert (write.number, write.words[0], write.words[4]) == (1, Word(ALL_BITS, 5), Word(most=512))
    assert leave == filters.Aim(231, (Word(),) * 12)
    assert filters.aims(filters.DENY_ALL) == []


def test_podman_profile_is_that_of_a_container_without_more_capabilities():
    allowed = {aim.number for aim in filters.aims(filters.podman_default())}
    assert allowed >= set(map(filters.call_number, ["openat", "socket", "chroot", "arch_prctl"]))
    assert allowed.isdisjoint(map(filters.call_number, ["bpf", "init_module", "kexec_load", "perf_event_open"]))


def test_every_policy_file_is_found_with_what_it_extends():
    policies = sealed.our_policies()
    assert set(policies) == {path.stem for path in (ROOT / "seccomp-policies").glob("*.toml")} - {"Cargo"}
    assert policies["nabla"].possible < policies["linux"].possible
