"""A fault or a refused system call is reported, and ends the guest by its signal."""

import re
import signal

import pytest

KEYS = [pytest.param("auto"), pytest.param("off"), pytest.param("require", marks=pytest.mark.lab)]


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize(
    ("line", "what", "owner"),
    [
        ("write 8", "write to unmapped memory", "0x8 (nobody's)"),
        ("read 17179869184", "read of unmapped memory", "0x400000000 (nobody's)"),
        ("odd-flags", "write to unmapped memory", "0x8 (nobody's)"),
        ("write-past-heap", "write to unmapped memory", "(nobody's)"),
        ("write-code", "write to read-only memory", "(guest code)"),
        ("write-constant", "write to read-only memory", "(guest read-only data)"),
        ("run-constant", "jump to memory that isn't code", "(guest read-only data)"),
        ("run-data", "jump to memory that isn't code", "(guest data)"),
        ("run-heap", "jump to memory that isn't code", "(guest heap)"),
        ("recurse 99999999 16", "stack overflow", "(guard below the guest stack)"),
        ("recurse 1 900000000", "stack overflow", "(guard below the guest stack)"),
        ("no-stack", "write to unmapped memory", "0xfffffffffffffff8 (nobody's)"),
        ("illegal", "illegal instruction", None),
        ("divide", "arithmetic error", None),
        ("breakpoint", "breakpoint", None),
        ("privileged", "privileged instruction", None),
    ],
)
def test_fault_is_reported(guest, keys, line, what, owner):
    result = guest.run("fault", line, options=[f"--mpk={keys}"])
    assert (result.returncode, result.stdout) == (-signal.SIGSEGV, "")
    assert result.stderr.startswith(f"solo5-nabla: guest fault: {what}")
    assert not owner or re.search(r"address: .*", result.stderr)[0].endswith(owner)
    instruction = re.search(r"instruction: 0x(\w+) ", result.stderr)[1]
    assert f"rip={instruction:0>16}" in result.stderr


def test_report_has_the_guests_registers(guest):
    report = guest.run("fault", "privileged").stderr
    assert "r13=000000001234abcd" in report
    assert len(re.findall(r"\w+=[0-9a-f]{16}", report)) == 18


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize(
    ("number", "name"),
    [(1, "write"), (231, "exit_group"), (228, "clock_gettime"), (15, "rt_sigreturn"), (257, "openat"), (999, "unknown")]
    + [(0x40000001, "unknown")],
)
def test_any_system_call_of_the_guests_own_is_refused(guest, keys, number, name):
    result = guest.run("fault", "syscall", number, options=[f"--mpk={keys}"])
    assert (result.returncode, result.stdout) == (-signal.SIGSYS, "")
    assert result.stderr.startswith(f"solo5-nabla: refused system call: {name} ({number})\n")


def test_32_bit_system_call_is_refused(guest):
    result = guest.run("fault", "int80")
    # A kernel without 32-bit support takes the instruction for a privileged one.
    assert (result.status, result.stderr.split(": ")[2].split("\n")[0]) in [
        (159, "a 32-bit call (1)"),
        (139, "privileged instruction or impossible address"),
    ]


def test_stack_overflow_of_a_solo5_image_is_reported(guest):
    result = guest.run("fault.spt", "recurse 99999999 16", options=["--mem=2"])
    assert result.status == 139
    assert "guest fault: stack overflow" in result.stderr


def test_faults_are_reported_though_the_caller_blocked_or_ignored_them(guest):
    def obstruct():
        signal.signal(signal.SIGSEGV, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGSEGV, signal.SIGSYS])

    assert "guest fault" in guest.run("fault", "write 8", preexec_fn=obstruct).stderr


def test_fault_signal_from_outside_is_named_as_such(guest):
    process = guest.start("tour.hvt", "idle")
    process.expect("ready")
    process.send_signal(signal.SIGSEGV)
    result = process.finish()
    assert result.status == 139
    assert "a signal from another process" in result.stderr


def test_executable_heap_is_the_users_choice_and_says_what_it_costs(guest):
    for name in ("fault", "fault.spt"):
        assert guest.run(name, "run-heap").status == 139
        result = guest.run(name, "run-heap", options=["--x-exec-heap"])
        assert (result.status, result.stdout) == (0, "survived\n")
        assert "catch its bugs but not attacks" in result.stderr
