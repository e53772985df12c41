"""A process's threads run at once, and see what they would on Linux. The races are tests/linux/parallel_*.c."""

import os
import re
import subprocess

import pytest
from framework.guest import BUILD, PATIENCE, ROOT
from framework.lab import in_lab

NAMES = sorted(source.stem for source in (ROOT / "tests/linux").glob("parallel_*.c"))
RACER = BUILD / "tests/linux/guest/racer"

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="threads can't run at once on one core")


def compare(linux, tmp_path, name, options):
    program = BUILD / "tests/linux" / name
    # With all of its rounds, parallel_io takes the lab more than two minutes.
    command = [program, "2000"] if in_lab() and name == "parallel_io" else [program]
    native = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=PATIENCE)
    if in_lab():
        # There the native run now and then goes on with code that another thread has changed. The right count is 0.
        native = re.sub(r"(?<=change_versions\(\) = )\d+", "0", native)
    inside = linux.run(linux.build(program), *command, options=["-w", "/empty", *options])
    assert (inside.status, inside.stdout.splitlines()) == (0, native.splitlines()), inside.stderr


@pytest.mark.parametrize("name", NAMES)
def test_racing_threads_agree_with_linux(linux, tmp_path, name, keys):
    compare(linux, tmp_path, name, [f"--mpk={keys}"])


def test_racing_threads_agree_with_linux_on_a_volume(linux, tmp_path):
    compare(linux, tmp_path, "parallel_memory", ["-v", "data:/empty"])


@pytest.mark.parametrize("thread", ["first", "second"])
@pytest.mark.parametrize(("what", "status"), [("exit", 42), ("exec", 42), ("abort", 134), ("segv", 139)])
def test_either_thread_ends_the_guest_while_the_other_computes(linux, keys, thread, what, status):
    result = linux.run(linux.build(RACER), RACER, what, thread, options=[f"--mpk={keys}"])
    assert result.status == status, result.stderr


def test_fault_is_fatal_though_another_thread_mends_it(linux, keys):
    result = linux.run(linux.build(RACER), RACER, "mended", "first", options=[f"--mpk={keys}"])
    assert result.status == 139, result.stderr


def test_hot_site_is_patched_while_another_thread_computes(linux, keys):
    """The program ends once it sees the jump."""
    assert linux.run(linux.build(RACER), RACER, "hot", "first", options=[f"--mpk={keys}"]).status == 42
