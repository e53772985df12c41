"""Whatever a program asks of the library OS, it gets an answer or its own end."""

import re

import pytest
from framework.guest import BUILD

CHAOS, HOARD = (BUILD / "tests/linux/guest" / name for name in ("chaos", "hoard"))
KINDS = "sockets full_pipes full_sockets datagrams interests timers mappings holes events reports high_descriptor"
KINDS += " depth depth_by_moves groups tables long_lines"
# The capability lets it raise its limits, so that only memory stops it.
TIGHT = ["--mem=12", "--cap-add=SYS_RESOURCE"]


@pytest.mark.parametrize("kind", KINDS.split())
def test_hoarding_meets_the_limit_as_an_error(linux, kind):
    result = linux.run(linux.build(HOARD), HOARD, kind, options=TIGHT)
    assert (result.status, result.stderr) == (0, "")
    assert re.fullmatch(
        r"\d+: (Cannot allocate memory|No buffer space available|No space left on device)\n", result.stdout
    )


@pytest.mark.parametrize("kind", ["signals", "mapped_pages"])
def test_hoarding_that_nothing_refuses_ends_the_guest_with_a_message(linux, kind):
    result = linux.run(linux.build(HOARD), HOARD, kind, options=TIGHT)
    assert (result.status, "raise its memory limit" in result.stderr) == (137, True), result.stderr


# Whatever fuzzes system calls runs only in the lab, in case one of them should reach the host.
@pytest.mark.lab
@pytest.mark.parametrize("seeds", [10, pytest.param(100, marks=pytest.mark.full)])
@pytest.mark.parametrize("place", ["memory", "volume", "folder"])
def test_random_calls_harm_only_their_maker(linux, tmp_path, place, seeds):
    mounts = {"memory": [], "volume": ["-v", "data:/empty:size=32M"], "folder": ["-v", f"{tmp_path}:/empty"]}[place]
    options = ["--network=none", "--mem=64", "-w", "/empty", *mounts]
    result = linux.run(linux.build(CHAOS), CHAOS, len(mounts) * 1000, seeds, options=options)
    assert result.status == 0, result.stdout[-20:] + result.stderr[-300:]
    assert "has ended" not in result.stderr
    assert int(result.stdout.split()[-2]) > 100 * seeds
