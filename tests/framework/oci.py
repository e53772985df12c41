"""The `oci` fixture, which calls solo5-nabla-oci as an engine would, and `engine_host`, a place for real engines."""

import itertools
import json
import os
import select
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness.archives import add_file, add_nginx, busybox_root, write_archive
from harness.enclosure import enclosure, why_not_here

from framework.guest import BIN, BUILD, PATIENCE, Guests, image

NAMESPACES = [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")]
# Those that podman gives.
CAPABILITIES = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"


def capabilities(names, sets=("bounding", "effective", "permitted")):
    return {which: [f"CAP_{name}" for name in names.split()] for which in sets}


def merged(base, changes):
    both = {key: merged(base[key], it) for key, it in changes.items() if isinstance(base.get(key), dict)}
    return {**base, **changes, **both}


def read_until(descriptor, text):
    seen = b""
    while text.encode() not in seen:
        assert select.select([descriptor], [], [], PATIENCE)[0], f"no {text!r} after {seen!r}"
        seen += (chunk := os.read(descriptor, 4096))
        assert chunk, f"ended before {text!r}: {seen!r}"
    return seen.decode()


@contextmanager
def console_socket(path):
    """Yields a function that returns the master that the runtime has sent."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        listener.settimeout(PATIENCE)
        masters = []

        def receive():
            with listener.accept()[0] as connection:
                masters.extend(socket.recv_fds(connection, 4096, 1)[1])
            return masters[-1]

        yield receive
        for master in masters:
            os.close(master)


class Runtime:
    def __init__(self, folder, root, cache, inside=()):
        self.folder, self.root, self.cache, self.inside = folder, root, cache, inside
        self.program = BIN / "solo5-nabla-oci"
        self.log = folder / "log.json"
        self.guests = Guests()
        self.numbers = itertools.count()

    def launch(self, *words, **popen):
        """Starts the runtime with these words, as `guest.launch` does."""
        flags = [f"--root={self.folder / 'state'}", "--cache", self.cache, "--log", self.log, "--log-format=json"]
        return self.guests.launch([*self.inside, self.program, *flags, *words], **popen)

    def __call__(self, *words, **popen):
        return self.launch(*words, **popen).finish()

    def must(self, *words, **popen):
        result = self(*words, **popen)
        assert result.status == 0, result.stderr
        return result.stdout

    def bundle(self, *command, **changes):
        """Returns the words that name a new bundle and an ID. `changes` go into its configuration."""
        bundle = self.folder / f"c{next(self.numbers)}"
        bundle.mkdir()
        process = {"args": command, "cwd": "/", "env": ["PATH=/bin:/usr/sbin"], "user": {"uid": 0, "gid": 0}}
        process["capabilities"] = capabilities(CAPABILITIES)
        config = {"ociVersion": "1.0.2", "root": {"path": str(self.root)}, "process": process}
        (bundle / "config.json").write_text(
            json.dumps(merged({**config, "linux": {"namespaces": NAMESPACES}}, changes))
        )
        return ["--bundle", bundle, bundle.name]

    def run(self, *command, **changes):
        return self("run", *self.bundle(*command, **changes))

    def shell(self, script, **changes):
        """Returns the output of a script that must succeed."""
        return self.must("run", *self.bundle("sh", "-c", script, **changes))

    def create(self, *command, options=(), **changes):
        """Returns the ID. The container's output goes to the file `output` of its bundle."""
        *words, name = self.bundle(*command, **changes)
        with (output := self.folder / name / "output").open("w") as file:
            assert self("create", *words, *options, name, stdout=file, stderr=file).status == 0, output.read_text()
        return name

    def start(self, *command, **changes):
        self.must("start", name := self.create(*command, **changes))
        return name

    def output(self, name):
        return (self.folder / name / "output").read_text()

    def state(self, name):
        return json.loads(self.must("state", name))

    def refusal(self, *command, options=(), **changes):
        """Returns why `create` fails, which must be in the log and on stderr, and leave nothing behind."""
        *words, name = self.bundle(*command, **changes)
        with (output := self.folder / name / "output").open("w") as file:
            assert self("create", *words, *options, name, stdout=file, stderr=file).status == 1
        entry = json.loads(self.log.read_text().splitlines()[-1])
        assert entry["level"] == "error" and output.read_text() == f"solo5-nabla-oci: {entry['msg']}\n"
        assert name not in self.must("list", "--quiet").split()
        return entry["msg"]

    def close(self):
        for name in self.must("list", "--quiet").split():
            self.must("delete", "--force", name)
        for process in self.guests.started:
            with process:
                process.kill()


@pytest.fixture(scope="session")
def container_root(tmp_path_factory):
    """busybox, and the example unikernels in /guests."""
    root = busybox_root(tmp_path_factory.mktemp("container") / "root")
    for name in ("hello", "kv"):
        add_file(root, image(name), f"/guests/{name}.nabla")
    (root / "pause").write_text("#!/bin/sh\nexec sleep 1000\n")
    (root / "pause").chmod(0o755)
    return root


@pytest.fixture
def oci(tmp_path, container_root):
    """Its containers write to a root of the test's own."""
    subprocess.run(["cp", "-a", container_root, tmp_path / "root"], check=True)
    runtime = Runtime(tmp_path, tmp_path / "root", container_root.with_name("cache"))
    yield runtime
    runtime.close()


@pytest.fixture
def public_oci(container_root):
    """As `oci`, with all of its files, and a copy of the programs, where any user can reach them."""
    if why := why_not_here():
        pytest.skip(why)
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o777)
        runtime = Runtime(folder, shutil.copytree(container_root, folder / "root", symlinks=True), folder / "cache")
        parts = "solo5-nabla-core", "solo5-nabla-init", "libos.nabla", "fileserver"
        for part in "bin/solo5-nabla-oci", *(f"lib/solo5-nabla/{it}" for it in parts):
            add_file(folder, BUILD / part, part)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        runtime.program = folder / "bin/solo5-nabla-oci"
        yield runtime
        runtime.close()


@pytest.fixture(scope="session")
def container_archive(container_root):
    """localhost/box:latest, whose layers are `container_root` and nginx."""
    layers = [container_root, add_nginx(container_root.with_name("nginx"))]
    return write_archive(container_root.with_name("box.tar"), "localhost/box:latest", layers, ["sleep", "1000"])


@pytest.fixture(scope="module")
def engine_host(tmp_path_factory):
    if why := why_not_here():
        pytest.skip(why)
    with enclosure(tmp_path_factory.mktemp("host")) as host:
        yield host
