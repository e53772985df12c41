"""The `images` fixture: builds images of Linux programs, and runs them."""

import hashlib
import os
import subprocess

import pytest

from framework.guest import BIN, PATIENCE


def nabla(*words, **how):
    """Runs a `solo5-nabla` command that is no guest."""
    argv = [BIN / "solo5-nabla", *map(os.fspath, words)]
    return subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=5 * PATIENCE, **how)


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
        words += [*map(str, options), "--", *map(str, command)]
        name = "test-" + hashlib.sha256(repr(words).encode()).hexdigest()[:12]
        if name not in self.built:
            result = nabla("build", "-t", name, *words, env=self.environment())
            assert result.returncode == 0, result.stderr
            self.built.add(name)
        return name

    def environment(self):
        return {**os.environ, "SOLO5_NABLA_HOME": str(self.folder)}


class Linux:
    """Runs the images of `Images`, in a home whose volumes are this test's own."""

    def __init__(self, images, guests, home):
        self.build = images.build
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
