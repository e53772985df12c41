"""Images that have layers in common, which the store keeps once."""

import fcntl
import json
import os
import random
import re
import subprocess
import tarfile
from pathlib import Path

import pytest
from framework.archives import BUSYBOX, Layout, base, digest, entry, skopeo, succeed, tar
from framework.guest import BIN, wait_until
from framework.images import nabla
from framework.process import descriptors

LARGE = random.Random(1).randbytes(3 << 20)
BASE = tar(entry("large", LARGE))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SOLO5_NABLA_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def layout(name, *layers):
    made = Layout(name)
    return made.finish(made.image(*layers, pack=bytes, Entrypoint=["busybox"]), name=f"{name}:latest")


def load(name, *layers):
    succeed("load", layout(name, *layers))


def own(name):
    return tar(entry("name", name.encode()))


def stored_bytes(home):
    files = [path.stat() for path in (home / "images").rglob("*") if path.is_file()]
    return sum({it.st_ino: min(it.st_size, it.st_blocks * 512) for it in files}.values())


def layer_files(home):
    return sorted(os.listdir(home / "images/.layers"))


def saved(path):
    """The configuration and the layers of the one image in an archive."""
    with tarfile.open(path) as archive:
        [image] = json.load(archive.extractfile("manifest.json"))
        return [archive.extractfile(name).read() for name in [image["Config"], *image["Layers"]]]


def test_a_common_base_is_stored_once_and_outlasts_either_image(home):
    load("first", base(), BASE, own("first"))
    alone = stored_bytes(home)
    load("second", base(), BASE, own("second"))
    assert stored_bytes(home) < alone + (100 << 10)
    assert succeed("system", "df", "--format={{.Size}}").split()[0] == f"{stored_bytes(home) / 1e6:.3g}MB"
    succeed("rmi", "first")
    assert stored_bytes(home) == pytest.approx(alone, abs=100)
    assert succeed("run", "second", "cat", "/name") == "second"
    assert succeed("run", "second", "sha256sum", "/large").split()[0] == digest(LARGE)[7:]
    succeed("rmi", "second")
    assert layer_files(home) == []


def test_an_instance_keeps_the_layers_of_an_image_that_is_removed(home):
    load("app", base(), own("app"))
    succeed("create", "--name=user", "app", "cat", "/name")
    succeed("rmi", "app")
    assert succeed("start", "-a", "user") == "app"
    succeed("rm", "user")
    assert layer_files(home) == []


def test_a_guest_that_is_starting_keeps_the_layers_of_an_image_that_is_removed(home):
    """The lock holds it while it makes its volume."""
    load("app", base(), own("app"))
    (scratch := home / "volumes/.scratch").mkdir(parents=True)
    fcntl.flock(lock := os.open(scratch, os.O_RDONLY), fcntl.LOCK_EX)
    words = [BIN / "solo5-nabla", "run", "-v", "data:/data:size=16M", "app", "cat", "/name"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as guest:
        try:
            wait_until(lambda: re.search(f"->.*:{scratch.stat().st_ino} ", Path("/proc/locks").read_text()), "its wait")
            succeed("rmi", "app")
        finally:
            os.close(lock)
        assert (guest.stdout.read(), layer_files(home)) == ("app", [])


def test_no_instance_is_made_of_an_image_that_has_just_been_replaced():
    """`create` has opened the image when it reads the pipe."""
    succeed("build", "-t", "app", "--program", "/bin/true")
    os.mkfifo("pipe")
    words = [BIN / "solo5-nabla", "create", "--env-file=pipe", "app"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as create:
        with open("pipe", "w"):
            succeed("build", "-t", "app", "--program", "/bin/false")
        assert "removed or replaced" in create.stderr.read()
    assert succeed("ps", "-aq") == ""


def test_save_gives_the_very_layers_and_id():
    odd = tar(entry("zeroes", bytes(200_000) + b"end"), entry("empty"))[:-700] + b"\0trailing bytes"
    layers = [base(), odd, tar(entry("srv/.wh.gone")), odd]
    load("app", *layers)
    succeed("save", "-o", "app.tar", "app")
    configuration, *found = saved("app.tar")
    assert found == layers and digest(configuration) == succeed("images", "-q", "--no-trunc").strip()
    assert succeed("run", "app", "tail", "-c3", "/zeroes") == "end"


def test_an_image_that_was_built_here_is_shared_by_those_made_from_it(home):
    Path("large").write_bytes(LARGE)
    succeed("build", "-t", "built", "--program", BUSYBOX, "--copy", "large:/large")
    alone = stored_bytes(home)
    succeed("save", "-o", "built.tar", "built")
    load("derived", saved("built.tar")[1], own("derived"))
    assert stored_bytes(home) < alone + (100 << 10)
    succeed("rmi", "built")
    assert succeed("run", "derived", "sha256sum", "/large").split()[0] == digest(LARGE)[7:]
    succeed("save", "-o", "derived.tar", "derived")
    assert saved("derived.tar")[1] == saved("built.tar")[1]


def test_a_failed_load_leaves_no_layer(home):
    assert nabla("load", layout("bad", BASE, tar(entry("../a")))).returncode == 1
    assert layer_files(home) == []


def test_a_lost_layer_is_named_and_comes_back_with_the_next_load(home):
    load("app", base(), own("app"))
    (home / "images/.layers" / digest(own("app"))[7:]).unlink()
    for words in ["run", "app", "true"], ["save", "-o", "app.tar", "app"]:
        assert "load or pull" in nabla(*words).stderr
    succeed("load", "app")
    assert succeed("run", "app", "cat", "/name") == "app"


@pytest.mark.full
def test_more_layers_than_a_guest_can_map_still_run():
    load("app", base(), *(tar(entry(f"n/{number:03}", b"%d " % number)) for number in range(140)))
    assert succeed("run", "app", "sh", "-c", "busybox cat /n/*").split() == [str(number) for number in range(140)]


def test_a_guest_keeps_its_code_when_a_layer_is_overwritten(home):
    load("app", base(), own("app"))
    script = "busybox echo ready; read line; busybox cat /name"
    files = [home / "images/.layers" / digest(layer)[7:] for layer in (base(), own("app"))]
    with open(os.devnull) as extra:
        how = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "text": True,
            "pass_fds": [os.dup2(extra.fileno(), 100)],
        }
        guest = subprocess.Popen([BIN / "solo5-nabla", "run", "-i", "app", "sh", "-c", script], **how)
        os.close(100)
    with guest:
        assert guest.stdout.readline() == "ready\n"
        assert 100 not in map(int, descriptors(guest.pid))
        for path in files:
            path.chmod(0o644)
            path.write_bytes(b"\xcc" * path.stat().st_size)
        assert guest.communicate("\n")[0] == "app"
    assert guest.returncode == 0


@pytest.mark.full
@pytest.mark.parametrize("form", ["oci", "v2s2"])
def test_pull_fetches_only_what_is_missing_and_push_keeps_the_id(registry, tmp_path, form):
    name = f"{registry}/app"
    load("first", base(), BASE)
    options = ["--dest-tls-verify=false", f"--format={form}", "--dest-compress"]
    skopeo(*options, f"oci:{layout('second', base(), BASE, own('second'))}", f"docker://{name}")
    for blob in (tmp_path / "registry").rglob("data"):
        if blob.stat().st_size > 100_000:
            blob.rename(blob.with_name("away"))
    succeed("pull", name)
    assert succeed("run", name, "cat", "/name") == "second"
    assert "up to date" in succeed("pull", name)
    whole_id = succeed("images", "-q", name)
    for blob in (tmp_path / "registry").rglob("away"):
        blob.rename(blob.with_name("data"))
    succeed("push", name)
    succeed("rmi", name, "first")
    succeed("pull", name)
    assert succeed("images", "-q", name) == whole_id
