"""The `lab` fixture, which boots ci/lab from the host, and `nvme` and `nvme_4k`, the disks inside it."""

import subprocess
from pathlib import Path

import pytest

from framework.guest import host_has_keys

LAB = Path(__file__).resolve().parents[2] / "ci" / "lab"


def pytest_itemcollected(item):
    """A test that needs only protection keys runs in the lab, and on a host that has them too."""
    if item.get_closest_marker("keys") and (in_lab() or not host_has_keys()):
        item.add_marker("lab")


def pytest_collection_modifyitems(config, items):
    """Without -m, runs what suits the place: a bare `pytest` on a host leaves the lab's tests out."""
    if not config.option.markexpr and not in_lab():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("lab")])
        items[:] = [item for item in items if not item.get_closest_marker("lab")]


def in_lab():
    return Path("/run/lab/job").exists()


def pytest_runtest_setup(item):
    # These tests overwrite /dev/nvme0n1, which on a real machine is somebody's disk.
    if item.get_closest_marker("lab") and not in_lab():
        pytest.fail("this test runs only in the lab: ci/lab -- /usr/bin/python3 -m pytest -m lab", pytrace=False)


def blank(device):
    assert in_lab(), f"{device} is ours only in the lab; mark the test `lab`"
    subprocess.run(["blkdiscard", "--force", device], check=True, capture_output=True)
    return Path(device)


@pytest.fixture
def nvme():
    """The lab's disk of 512-byte sectors, all zeroes."""
    return blank("/dev/nvme0n1")


@pytest.fixture
def nvme_4k():
    """The lab's disk of 4096-byte sectors, all zeroes."""
    return blank("/dev/nvme1n1")


@pytest.fixture(scope="session")
def lab():
    """Runs `ci/lab OPTIONS -- COMMAND` to its end. A boot takes seconds: prefer the `lab` marker."""

    def run(*command, options=(), **popen):
        return subprocess.run([LAB, "--timeout=600", *options, "--", *command], capture_output=True, **popen)

    return run
