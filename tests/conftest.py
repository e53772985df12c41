"""Loads the fixtures, and moves the whole run into a network namespace of its own."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("framework")
pytest_plugins = [f"framework.{path.stem}" for path in sorted(Path(__file__).parent.glob("framework/[a-z]*.py"))]

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000


def pytest_configure():
    user, group = os.getuid(), os.getgid()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(CLONE_NEWNET | (CLONE_NEWUSER if user else 0)) != 0:
        cause = os.strerror(ctypes.get_errno())
        raise pytest.UsageError(f"can't make a network namespace for the tests: {cause}; run them as root")
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
