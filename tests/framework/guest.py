"""The `guest` fixture: runs unikernels under the built commands."""

import os
import re
import select
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
BIN = BUILD / "bin"
# Only there to end a hang: the lab is slow.
PATIENCE = 120
# The first two numbers of the release.
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def image(name):
    """The path of an example or a test guest, by name; a Path stands for itself."""
    if isinstance(name, Path):
        return name
    file = name if "." in name else f"{name}.nabla"
    example = BUILD / "unikernels" / file
    return example if example.exists() else BUILD / "tests" / file


def host_has_keys():
    return "ospke" in Path("/proc/cpuinfo").read_text().split()


def without_key_notice(stderr):
    """Hosts without protection keys add one line, which most tests have no interest in."""
    return "".join(line for line in stderr.splitlines(keepends=True) if "running without protection keys" not in line)


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


class Running(subprocess.Popen):
    """A guest in the background. Its pid is the guest's."""

    seen = b""

    def expect(self, text):
        """Waits for `text` on the console, and returns what was printed since the last call, up to its end."""
        wanted = text.encode()
        while wanted not in self.seen:
            assert select.select([self.stdout], [], [], PATIENCE)[0], f"no {text!r} after {self.seen!r}"
            chunk = os.read(self.stdout.fileno(), 65536)
            assert chunk, f"ended before {text!r}: {self.seen!r} {self.stderr.read()!r}"
            self.seen += chunk
        before, _, self.seen = self.seen.partition(wanted)
        return (before + wanted).decode(errors="replace")

    def finish(self):
        """Waits for the end, and returns what `Guests.run` does."""
        stdout, stderr = self.communicate(timeout=PATIENCE)
        result = subprocess.CompletedProcess(
            self.args,
            self.returncode,
            (self.seen + (stdout or b"")).decode(errors="replace"),
            without_key_notice((stderr or b"").decode(errors="replace")),
        )
        # As a shell shows it; `returncode` is negative for a death by signal.
        result.status = 128 - self.returncode if self.returncode < 0 else self.returncode
        return result


class Guests:
    def __init__(self):
        self.started = []

    def start(self, name, *args, options=(), command=(BIN / "solo5-nabla", "run"), **popen):
        """Starts `solo5-nabla run OPTIONS IMAGE ARGS`. It is killed when the test ends."""
        return self.launch((*command, *options, image(name), *args), **popen)

    def launch(self, words, **popen):
        argv = [word if isinstance(word, bytes) else str(word) for word in words]
        popen = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **popen}
        self.started.append(Running(argv, **popen))
        return self.started[-1]

    def run(self, name, *args, **how):
        """Runs a guest to its end. The result has `status`, `stdout` and `stderr`."""
        return self.start(name, *args, **how).finish()


@pytest.fixture
def guest():
    guests = Guests()
    yield guests
    for process in guests.started:
        with process:
            process.kill()


@pytest.fixture
def disk(tmp_path):
    """Makes a sparse file to attach as a block device."""

    def make(size=4 << 20, name="disk.img"):
        path = tmp_path / name
        path.touch()
        os.truncate(path, size)
        return path

    return make
