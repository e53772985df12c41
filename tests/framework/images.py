"""The `images` fixture: builds images of Linux programs, and runs them."""

import hashlib
import os
import re
import socket
import subprocess

import pytest

from framework.blkserver import holders
from framework.guest import BIN, PATIENCE, ROOT, wait_until


def run(argv, **how):
    return subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=5 * PATIENCE, **how)


def output_of(*argv, **how):
    """Runs a program of the host, which must succeed."""
    result = run([str(word) for word in argv], **how)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def curl(*words):
    return output_of("curl", "--silent", "--show-error", "--fail", "--noproxy", "*", *words)


def wrk(url, *options):
    """Keeps 20 connections busy for a second, or for longer on a slow machine. No request may fail."""
    for seconds in 1, 8, 64:
        report = output_of("wrk", "-t1", "-c20", f"-d{seconds}", f"--timeout={PATIENCE}", *options, url)
        assert "Socket errors" not in report and "Non-2xx" not in report, report
        if int(re.search(r"(\d+) requests in", report)[1]) >= 40:
            return
    pytest.fail(report)


def nabla(*words, **how):
    """Runs a `solo5-nabla` command that is no guest."""
    return run([BIN / "solo5-nabla", *words], **how)


def assert_volume_is_clean(path):
    """Once its journal has been replayed, as after any crash, `e2fsck` has nothing to ask."""
    wait_until(lambda: not holders(path), "the storage server's end")
    routine = ("recovering journal", "Clearing orphaned", ": clean,")
    replay = output_of("e2fsck", "-p", path)
    assert all(any(text in line for text in routine) for line in replay.splitlines()), replay
    check = output_of("e2fsck", "-fn", path)
    assert "? no" not in check.replace("Optimize? no", ""), check


def read_from_volume(path, file):
    return subprocess.run(["debugfs", "-R", f"cat {file}", path], capture_output=True, check=True).stdout


def wait_for_port(process, address, port):
    def accepts():
        assert process.poll() is None, process.finish()
        with socket.socket() as probe:
            probe.settimeout(0.2)
            return probe.connect_ex((address, port)) == 0

    wait_until(accepts, f"port {port}")


def on_tap(tap):
    """The options of `run` that put an image on a tap of the `tap` fixture."""
    return [f"--tap={tap.name}", f"--ip={tap.guest}/24", f"--gateway={tap.host}"]


class Images:
    """Builds into one store for the whole run. Usable from fixtures of any scope."""

    def __init__(self, folder):
        self.folder = folder
        self.built = set()

    def build(self, *programs, copy=None, options=(), command=()):
        """Returns the name of an image of `programs`, and of `copy`, which maps the image's paths to the host's.

        The same arguments give the same image, built once.
        """
        words = [f"--program={program}" for program in programs]
        words += [f"--copy={source}:{path}" for path, source in (copy or {}).items()]
        return self.once([BIN / "solo5-nabla", "build", "-t"], [*words, *options, "--", *command])

    def from_recipe(self, recipe, *options):
        """Returns the name of the image that unikernels/RECIPE/build makes, with more options of `build`."""
        return self.once([ROOT / "unikernels" / recipe / "build"], options)

    def once(self, before_name, after_name):
        name = "test-" + hashlib.sha256(repr((before_name, after_name)).encode()).hexdigest()[:12]
        if name not in self.built:
            result = run([*before_name, name, *map(str, after_name)], env=self.environment())
            assert result.returncode == 0, result.stderr
            self.built.add(name)
        return name

    def environment(self):
        return {**os.environ, "SOLO5_NABLA_HOME": str(self.folder)}


def opens_for_writing_at_once(path):
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    except BlockingIOError:
        return False
    return True


class Linux:
    """Runs the images of `Images`, in a home whose volumes are this test's own."""

    def __init__(self, images, guests, home):
        self.build = images.build
        self.from_recipe = images.from_recipe
        self.guests = guests
        self.home = home
        self.environment = {**os.environ, "SOLO5_NABLA_HOME": str(home)}
        self.environment.pop("SOLO5_BLKSERVER", None)
        (home / "images").symlink_to(images.folder / "images")

    def start(self, image, *args, options=(), **popen):
        """Starts `solo5-nabla run OPTIONS IMAGE ARGS`, as `guest.start` does. ARGS replace the image's command."""
        argv = (BIN / "solo5-nabla", "run", *options, image, *args)
        return self.guests.launch(argv, **{"env": self.environment, **popen})

    def run(self, image, *args, **how):
        """Runs an image to its end. The result has `status`, `stdout` and `stderr`."""
        return self.start(image, *args, **how).finish()

    def volume(self, name):
        return self.home / "volumes" / f"{name}.ext4"


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return Images(tmp_path_factory.mktemp("images"))


@pytest.fixture
def linux(images, guest, tmp_path_factory):
    """For example: `linux.run(linux.build("/bin/echo"), "echo", "hello", options=["--trace"])`."""
    return Linux(images, guest, tmp_path_factory.mktemp("home"))


@pytest.fixture(params=["host", pytest.param("keys", marks=[pytest.mark.lab, pytest.mark.full])])
def either_way(request):
    """Options of `run`, for a test that runs on the host, and again in the lab with protection keys."""
    return ["--mpk=require"] if request.param == "keys" else []


@pytest.fixture(params=["off", pytest.param("require", marks=pytest.mark.keys)])
def keys(request):
    """Each value of `--mpk` that decides something."""
    return request.param
