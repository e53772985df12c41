"""The `tap` fixture: tap devices in the test run's own network namespace."""

import itertools
import os
import socket
import subprocess
from dataclasses import dataclass

import pytest

from framework.guest import PATIENCE


@dataclass
class Tap:
    name: str
    host: str
    # The address that a guest on this tap is expected to take.
    guest: str


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


@pytest.fixture
def tap():
    """Makes a tap that is up. A test's first has the host at 10.0.0.1/24, its second at 10.1.0.1/24, and so on."""
    made = []
    numbers = itertools.count()

    def make(mtu=1500):
        number = next(numbers)
        device = Tap(f"tap{number}", f"10.{number}.0.1", f"10.{number}.0.2")
        ip("tuntap", "add", "dev", device.name, "mode", "tap", "user", os.getuid())
        made.append(device)
        # Without an IPv6 address the host sends no frames of its own accord, so an idle guest stays asleep.
        if os.path.exists("/proc/sys/net/ipv6"):
            with open(f"/proc/sys/net/ipv6/conf/{device.name}/disable_ipv6", "w") as setting:
                setting.write("1")
        ip("address", "add", f"{device.host}/24", "dev", device.name)
        ip("link", "set", device.name, "mtu", mtu, "up")
        return device

    yield make
    for device in made:
        ip("link", "delete", device.name)


@pytest.fixture
def wire():
    """A pair of sockets in a tap's place: the test's end, and the descriptor to pass as --net:NAME=@FD."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        ours.settimeout(PATIENCE)
        yield ours, theirs.fileno()
