"""What a Linux program meets only in a guest: its limits, and its end."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from framework.guest import BUILD, ROOT

PROGRAMS = BUILD / "tests/linux/guest"
FATE = PROGRAMS / "fate"


@pytest.fixture
def fate(linux):
    return lambda what, *options, **how: linux.start(linux.build(FATE), FATE, what, options=options, **how)


@pytest.mark.parametrize(("what", "status"), [("exit", 42), ("abort", 134), ("divide", 136), ("segv", 139)])
def test_status_is_the_programs(fate, what, status):
    assert fate(what).finish().status == status


def test_unhandled_fault_is_reported_with_file_and_offset(fate):
    stderr = fate("segv").finish().stderr
    assert re.search(r"fate was killed by SIGSEGV at \S+/fate, offset 0x[0-9a-f]+\n", stderr)
    assert "guest fault: write to unmapped memory" in stderr


@pytest.mark.parametrize(("what", "status"), [("catch", 15), ("catch-spinning", 15), ("wait", 143)])
def test_signal_from_outside_reaches_the_program(fate, what, status):
    running = fate(what)
    running.expect("0 = 0")
    running.send_signal(signal.SIGTERM)
    assert running.finish().status == status


def test_absent_call_fails_and_is_named_once_unless_programs_only_try_it(fate):
    result = fate("absent").finish()
    assert result.stdout.count("-1 Function not implemented") == 4
    assert result.stderr == "solo5-nabla: the system call bpf is not supported; the program gets ENOSYS\n"


def test_trace_shows_calls_with_strings_and_errors(fate):
    stderr = fate("absent", "--trace").finish().stderr
    assert re.search(r'^openat\(-100, "\S+/libc.so.6", .*\) = 3$', stderr, re.MULTILINE)
    assert re.search(r"^io_uring_setup\(0, 0, .*\) = -1 ENOSYS$", stderr, re.MULTILINE)
    assert stderr.endswith("exit_group(0) = ?\n")


def test_only_hot_sites_are_patched(fate):
    assert fate("hot").finish().stdout == "0 20\n2 2000\n"


def test_reading_the_clock_is_seldom_a_call(fate):
    stderr = fate("clock", "--trace").finish().stderr
    assert "exit_group(0)" in stderr
    assert stderr.count("clock_gettime") < 50


@pytest.mark.parametrize("way", ["allocate", "touch"])
def test_touching_more_than_the_limit_ends_with_a_message(fate, way):
    result = fate(way, "--mem=64").finish()
    assert result.status == 137
    assert "64 MiB of memory are used up; raise its memory limit" in result.stderr


def test_discarded_memory_goes_back_to_the_host(fate):
    running = fate("give-back", "--mem=64", stdin=subprocess.PIPE)
    running.expect("200\n")
    resident = re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{running.pid}/status").read_text())
    assert int(resident[1]) < 4096


def test_root_can_be_given_up_for_good(fate):
    values = [line.rpartition(" = ")[2] for line in fate("user").finish().stdout.splitlines()]
    assert values == ["0", "7", "-1 Operation not permitted", "9", "-1 Operation not permitted"]


def test_missing_program_is_named(linux):
    result = linux.run(linux.build(FATE), "nothing")
    assert result.status == 127
    assert "nothing, or its interpreter, is not in the image" in result.stderr


@pytest.mark.full
def test_go_program_runs(linux, tmp_path):
    program = tmp_path / "runtime"
    environment = {"GOCACHE": str(tmp_path / "cache"), **os.environ, "CGO_ENABLED": "0"}
    subprocess.run(["go", "build", "-o", program, ROOT / "tests/linux/guest/runtime.go"], env=environment, check=True)
    result = linux.run(linux.build(program))
    assert (result.stdout, result.status) == ("recovered true\n1048576 <nil>\n", 0), result.stderr
