"""A sealed host for an engine's daemons, and the runtimes that a test of one runs under."""

import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest
from harness.enclosure import cap, enclosure, seal, why_not_here

from framework.guest import PATIENCE
from framework.images import run

OURS = "solo5-nabla"
# runc shows whether a failure is the test's or ours.
RUNTIMES = ["runc", OURS]


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is missing; run `ci/setup test-full`")


class Machine:
    def __init__(self, host):
        self.host, self.folder, self.inside = host, host.folder, [str(word) for word in host.inside]

    def start(self, name, *command):
        """It ends with the machine, and its output is in NAME.log."""
        with (self.folder / f"{name}.log").open("w") as log:
            words = [*self.inside, "setsid", "--fork", *map(str, command)]
            subprocess.run(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)

    def run(self, *command, **how):
        return run([*self.inside, *map(str, command)], **how)

    def output_of(self, *command, **how):
        result = self.run(*command, **how)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def eventually(self, *command, saying=""):
        """Repeats a command until it succeeds with that in its output."""
        deadline = time.monotonic() + PATIENCE
        while (result := self.run(*command)).returncode != 0 or saying not in result.stdout:
            assert time.monotonic() < deadline, f"{result.stdout}{result.stderr}; the logs are in {self.folder}"
            time.sleep(0.25)
        return result.stdout

    def expect_page(self, url, text):
        self.eventually("curl", "-sSfm5", url, saying=text)


@contextmanager
def new_machine(folder, *, sealed=True):
    """An engine without root goes unsealed, since a user can't mount /proc while parts of it are covered."""
    if why := why_not_here():
        pytest.skip(why)
    with enclosure(folder) as host:
        cap(host)
        yield Machine(seal(host) if sealed else host)
