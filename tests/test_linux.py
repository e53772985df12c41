"""Linux itself is the specification: each program in tests/linux must print the same natively and in a guest."""

import subprocess

import pytest
from framework.guest import BUILD, PATIENCE, ROOT

NAMES = sorted(source.stem for source in (ROOT / "tests/linux").glob("*.c"))
# The C libraries differ most in how they start, and use memory, threads and signals.
PROGRAMS = NAMES + [f"{name}.{way}" for name in NAMES if name.startswith("kernel_") for way in ("static", "musl")]


def compare(linux, tmp_path, name, options=()):
    program = BUILD / "tests/linux" / name
    how = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace", "umask": 0o022}
    native = subprocess.run([program], cwd=tmp_path, timeout=PATIENCE, **how)
    assert (native.returncode, bool(native.stdout)) == (0, True), native.stdout + native.stderr

    inside = linux.run(linux.build(program), options=["-w", "/empty", *options])
    assert inside.stdout.splitlines() == native.stdout.splitlines(), inside.stderr
    assert inside.status == 0, inside.stderr


@pytest.mark.parametrize("name", PROGRAMS)
def test_guest_agrees_with_linux(linux, tmp_path, name):
    compare(linux, tmp_path, name)


@pytest.mark.lab
@pytest.mark.parametrize("name", ["kernel_signals", "kernel_threads.static", "kernel_registers"])
def test_guest_agrees_with_linux_under_keys(linux, tmp_path, name):
    compare(linux, tmp_path, name, ["--mpk=require"])
