"""The `docker` fixture: `solo5-nabla`, used as Docker is, in a home of the test's own."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from framework.guest import BIN, BUILD, PATIENCE, wait_until, without_key_notice

NOBODY = 65534


class Commands:
    def __init__(self, guests, home, program=BIN / "solo5-nabla", **popen):
        self.guests = guests
        self.home = home
        self.program = program
        self.popen = {"env": {**os.environ, "SOLO5_NABLA_HOME": str(home)}, **popen}
        self.popen["env"].pop("SOLO5_BLKSERVER", None)

    def start(self, *words, before=(), **popen):
        """In the background, as `guest.start` does."""
        return self.guests.launch((*before, self.program, *words), **{**self.popen, **popen})

    def attempt(self, *words, **how):
        """The result has `status`, `stdout` and `stderr`."""
        return self.start(*words, **how).finish()

    def __call__(self, *words, **how):
        """It must succeed, with no message. Returns its output, less the last line's end."""
        result = self.attempt(*words, **how)
        assert (result.status, result.stderr) == (0, ""), result
        return result.stdout.removesuffix("\n")

    def refuse(self, *words, cause, status=None, **how):
        """`run` is taken to name an image, unless `status` says otherwise."""
        status = status or (125 if words[0] == "run" else 1)
        result = self.attempt(*words, **how)
        assert (result.status, result.stdout, result.stderr.count("\n")) == (status, "", 1), result
        assert cause in result.stderr and "\x1b" not in result.stderr

    def inspect(self, name):
        return json.loads(self("inspect", name))[0]

    def state(self, name):
        return self.inspect(name)["State"]

    def names(self, *options):
        return self("ps", "--format={{.Names}}", *options).split()

    def await_log(self, name, text, count=1):
        def has_come():
            result = self.attempt("logs", name)
            assert result.status == 0, result
            return (result.stdout + without_key_notice(result.stderr)).count(text) >= count

        wait_until(has_come, f"{text!r} in the log")

    def processes(self):
        """Those that have a file of this home open: the monitors and most of what they start."""
        found = set()
        for descriptor in Path("/proc").glob("[0-9]*/fd"):
            try:
                if any(os.readlink(it).startswith(f"{self.home}/") for it in descriptor.iterdir()):
                    found.add(int(descriptor.parent.name))
            except OSError:
                continue
        return found

    def remove_all(self):
        if names := self.names("--all"):
            self("rm", "--force", *names)


@pytest.fixture
def docker(linux, guest):
    """For example: `docker("run", "-d", linux.build("/bin/sleep"), "sleep", "9")`. Instances end with the test."""
    commands = Commands(guest, linux.home)
    yield commands
    commands.remove_all()


@pytest.fixture(params=["root", "user"])
def anyones_docker(request, guest):
    """The same with no images: once as root, and once as a user who can't reach the checkout."""
    if request.param == "user" and Path("/proc/self/setgroups").read_text() == "deny\n":
        pytest.skip("only the host's root can become another user, and the other case is already not run by it")
    with tempfile.TemporaryDirectory() as folder:
        folder = Path(folder)
        folder.chmod(0o755)
        (folder / "home").mkdir()
        commands = Commands(guest, folder / "home", cwd=folder)
        if request.param == "user":
            copy = ["cp", "-R", BUILD / "bin", BUILD / "lib", folder]
            if subprocess.run([*copy, "--link"], capture_output=True, timeout=PATIENCE).returncode != 0:
                subprocess.run(copy, check=True, timeout=PATIENCE)
            shutil.chown(commands.home, NOBODY, NOBODY)
            as_user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            commands = Commands(guest, commands.home, folder / "bin/solo5-nabla", cwd=folder, **as_user)
        yield commands
        commands.remove_all()


@pytest.fixture(scope="session")
def tools(images):
    """An image with dash and busybox."""
    return images.build("/bin/dash", "busybox")
