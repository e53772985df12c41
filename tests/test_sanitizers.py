"""Programs that were built with a sanitizer run, and it finds their mistakes and no others."""

from pathlib import Path

import pytest
from framework.guest import BUILD

REPORTS = [
    ("address", "overflow", "AddressSanitizer: heap-buffer-overflow"),
    ("address", "leak", "77 byte(s) leaked in 1 allocation(s)"),
    ("leak", "leak", "77 byte(s) leaked in 1 allocation(s)"),
    ("thread", "race", "ThreadSanitizer: data race"),
]


def run(linux, sanitizer, mistake, options):
    vdso = next(line for line in Path("/proc/self/maps").read_text().splitlines() if "[vdso]" in line)
    if sanitizer == "thread" and int(vdso.split("-")[0], 16) < 0x7F00 << 32:
        pytest.skip("this host maps libraries among ThreadSanitizer's addresses, so it doesn't run natively either")
    program = BUILD / f"tests/linux/guest/sanitized.{sanitizer}"
    # Names would take most of the time, and so would ThreadSanitizer's wait at the end.
    settings = [f"--env={name}SAN_OPTIONS=symbolize=0:atexit_sleep_ms=0" for name in "ALT"]
    return linux.run(linux.build(program), program, mistake, options=[*settings, *options])


@pytest.mark.parametrize("sanitizer", ["address", "leak", "thread"])
def test_sound_program_ends_well(linux, sanitizer, either_way):
    result = run(linux, sanitizer, "none", either_way)
    assert (result.status, result.stdout) == (0, "done\n"), result.stderr


@pytest.mark.parametrize(("sanitizer", "mistake", "report"), REPORTS)
def test_mistake_is_reported(linux, sanitizer, mistake, report):
    result = run(linux, sanitizer, mistake, [])
    assert report in result.stderr
    assert result.status != 0
