"""Nothing that is done to an image's file changes what a running guest sees of it, or ends it."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from framework.guest import BUILD, image, wait_until
from framework.images import nabla, opens_for_writing_at_once
from framework.process import forks, is_alive, status


@pytest.fixture
def copies(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / f"tmp/solo5-nabla-{os.geteuid()}"


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\xcc" * path.stat().st_size)


@pytest.mark.parametrize(
    "act",
    [lambda path: subprocess.run(["touch", path], check=True), overwrite, lambda path: os.truncate(path, 0)],
    ids=["touch", "overwrite", "truncate"],
)
def test_guest_runs_on_whatever_is_done_to_its_file(puppet, either_way, copies, tmp_path, act):
    path = Path(shutil.copy(image("puppet"), tmp_path))
    hostile = puppet(*either_way, file=path)
    before = hostile.load(hostile.landing)
    act(path)
    assert hostile.load(hostile.landing) == before


def test_instances_share_one_copy(puppet, copies):
    (copy,) = {puppet().code_file() for _ in range(2)}
    assert Path(copy).parents[1] == copies and copies.stat().st_mode & 0o777 == 0o700


def test_next_start_runs_the_file_as_it_is_then(guest, copies, tmp_path):
    path = Path(shutil.copy(image("hello"), tmp_path))
    greeting = guest.run(path).stdout
    assert "world" in greeting
    path.write_bytes(path.read_bytes().replace(b"orld", b"orms"))
    assert guest.run(path).stdout == greeting.replace("orld", "orms")


def test_copy_of_a_file_that_has_just_changed_is_compared_with_it(guest, copies, tmp_path):
    """A second change within one step of the file system's clock would leave the times as they were."""
    path = Path(shutil.copy(image("hello"), tmp_path))
    greeting = guest.run(path).stdout
    (copy,) = copies.glob("*/*")
    copy.chmod(0o600)
    copy.write_bytes(path.read_bytes().replace(b"orld", b"orms"))
    os.utime(copy, ns=(path.stat().st_ctime_ns,) * 2)
    assert guest.run(path).stdout == greeting


def test_old_copies_are_removed(guest, copies):
    copies.mkdir(0o700)
    for age in range(70):
        (copies / str(age)).mkdir()
        os.utime(copies / str(age), (1000 - age,) * 2)
    assert guest.run("hello").status == 0
    assert {it.name for it in copies.iterdir() if it.name.isdigit()} == {str(age) for age in range(63)}


@pytest.mark.parametrize(
    "plant", [lambda it: it.symlink_to(it.parent), lambda it: (it.mkdir(), it.chmod(0o777))], ids=["link", "open"]
)
def test_folder_that_others_could_write_is_not_used(puppet, copies, plant):
    plant(copies)
    assert puppet().code_file().startswith("/memfd:image")
    assert not list(copies.glob("*/*.nabla"))


def change_constants(path):
    with path.open("r+b") as file:
        changed = path.read_bytes().replace(bytes.fromhex("11 22 33 44"), bytes.fromhex("55 66 77 00"))
        file.write(changed)


def start_constant(guest, tmp_path, options):
    """Returns a running guest, and its image's file."""
    home = {**os.environ, "SOLO5_NABLA_HOME": str(tmp_path)}
    assert nabla("build", "-t", "own", "--program", BUILD / "tests/linux/guest/constant", env=home).returncode == 0
    process = guest.launch([BUILD / "bin/solo5-nabla", "run", *options, "own"], env=home, stdin=subprocess.PIPE)
    process.expect("ready")
    (root,) = (tmp_path / "images").glob("own*")
    root.chmod(0o644)
    return process, root


@pytest.mark.parametrize("act", [change_constants, lambda path: os.truncate(path, 0)], ids=["change", "truncate"])
@pytest.mark.parametrize("forking", ["fork", "no-fork"])
def test_linux_guest_goes_on_seeing_the_image_that_it_started_with(guest, either_way, tmp_path, forking, act):
    process, root = start_constant(guest, tmp_path, [*either_way, *["--no-fork"] * (forking == "no-fork")])
    assert root.read_bytes().count(bytes.fromhex("11 22 33 44")) >= 3
    act(root)
    result = process.finish()
    lines = [",".join(["44332211"] * 5)] * (5 if forking == "fork" else 1)
    assert (result.status, result.stdout.split()) == (0, lines), result.stderr


@pytest.mark.parametrize("command", ["echo ready; read line", "(echo ready; read line); true"], ids=["alone", "forked"])
def test_linux_guest_lets_the_lease_go_before_linux_takes_it(guest, tmp_path, command):
    home = {**os.environ, "SOLO5_NABLA_HOME": str(tmp_path)}
    assert nabla("build", "-t", "own", "--program", "/usr/bin/dash", env=home).returncode == 0
    run = [BUILD / "bin/solo5-nabla", "run", "own", "dash", "-c", command]
    process = guest.launch(run, env=home, stdin=subprocess.PIPE)
    process.expect("ready")
    (root,) = (tmp_path / "images").glob("own*")
    root.chmod(0o644)
    start = time.monotonic()
    wait_until(lambda: opens_for_writing_at_once(root), "the lease's end")
    assert time.monotonic() - start < int(Path("/proc/sys/fs/lease-break-time").read_text()) - 1
    assert is_alive(process.pid)


@pytest.mark.full
def test_no_child_sees_a_written_image_while_the_first_process_is_stopped(guest, tmp_path):
    process, root = start_constant(guest, tmp_path, [])
    children = wait_until(lambda: len(found := forks(process.pid)) == 2 and found, "both children")
    os.kill(process.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: status(process.pid)["State"][0] == "T", "its stop")
        change_constants(root)
        assert not any(map(is_alive, children))
    finally:
        os.kill(process.pid, signal.SIGCONT)
    result = process.finish()
    assert (result.status, "couldn't be kept as it was" in result.stderr) == (137, True), result.stderr
