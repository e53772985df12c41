"""The host's side of the writable layer: where it lies, how long it lasts, its helpers, and its bounds."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from framework.blkserver import MIB, holders
from framework.guest import wait_until
from framework.images import assert_volume_is_clean, read_from_volume
from framework.process import descendants, descriptors, is_alive, status

SH = ("busybox", "sh", "-c")
SLEEP = ("busybox", "sleep", "1000")


def layer_of(docker, name):
    return Path(docker.inspect(name)["GraphDriver"]["Data"]["UpperFile"])


def helper_on(layer, name):
    """The one that holds the layer's file or, as a flusher holds only its ring, shares that one's standard error."""

    def find():
        errors = {descriptors(pid).get(2) for pid in holders(layer)} - {None, "/dev/null"}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "comm").read_text() == f"{name}\n" and os.readlink(process / "fd/2") in errors:
                    return int(process.name)

    return wait_until(find, name)


def unnamed_files(pid):
    """Those of its storage server."""
    [server] = wait_until(lambda: [it for it, name in descendants(pid).items() if name == "blkworker"], "the worker")
    return {it for it in descriptors(server).values() if it.endswith(" (deleted)") and not it.startswith("/memfd:")}


def test_instance_keeps_its_files_until_rm(anyones_docker):
    docker = anyones_docker
    docker.attempt("build", "-t", "tools", "--program", "busybox")
    docker("run", "-d", "--name=a", "tools", *SLEEP)
    layer, ends = layer_of(docker, "a"), [["restart", "-t0"], ["stop"], ["kill"]]
    for end in ends:
        docker("exec", "a", *SH, f"echo {end[0]} >>/log")
        docker(*end, "a")
        docker("start", "a")
    docker("exec", "a", *SH, "echo monitor >>/log")
    os.kill(docker.state("a")["MonitorPid"], signal.SIGKILL)
    wait_until(lambda: not docker.state("a")["Running"], "the guest's end")
    docker("rename", "a", "b")
    docker("start", "b")
    assert docker("exec", "b", "busybox", "cat", "/log").split() == ["restart", "stop", "kill", "monitor"]
    layer = layer_of(docker, "b")
    docker("kill", "b")
    assert_volume_is_clean(layer)
    docker("rm", "b")
    assert not layer.exists() and docker.attempt("run", "tools", "busybox", "cat", "/log").status == 1


def test_guest_that_writes_nothing_has_an_empty_file_and_one_sleeping_helper(docker, tools):
    docker("run", "-d", "--name=a", "-w", "/new", "--tmpfs", "/other", tools, *SLEEP)
    docker("exec", "a", "busybox", "cat", "/etc/hosts")
    layer = layer_of(docker, "a")
    assert [status(pid)["Name"] for pid in holders(layer)] == ["blkrestarter"]
    docker("restart", "a")
    assert layer.stat().st_size == 0 and docker.inspect("a")["SizeRw"] == 0
    docker("kill", "a")
    wait_until(lambda: not holders(layer), "the helper's end")


def test_layer_is_not_laid_over_an_image_that_is_only_alike(docker, tmp_path):
    def build(name):
        (tmp_path / name).write_text(name)
        docker.attempt("build", "-t", "box", "--program=busybox", f"--copy={tmp_path / name}:/{name}")

    build("one")
    docker("run", "--name=a", "box", *SH, "echo more >>/one")
    # As where the image is another user's, so that the instance finds it by its name.
    (docker.home / "instances/a/image").unlink()
    build("two")
    assert "written over another image" in docker.attempt("start", "-a", "a").stderr


def test_read_only_root_gets_no_layer(docker, tools):
    assert docker.attempt("run", "--name=a", "--read-only", tools, "busybox", "touch", "/f").status == 1
    assert not (docker.home / "instances/a/layer.ext4").exists()


def test_start_waits_for_the_last_runs_flusher(docker, tools):
    docker("run", "-d", "--name=a", tools, *SLEEP)
    docker("exec", "a", "busybox", "touch", "/first")
    os.kill(flusher := helper_on(layer := layer_of(docker, "a"), "flusher"), signal.SIGSTOP)
    try:
        docker("exec", "a", *SH, "echo last >/f")
        os.kill(docker.state("a")["MonitorPid"], signal.SIGKILL)
        wait_until(lambda: not docker.state("a")["Running"], "the guest's end")
        start = docker.start("start", "a")
        waiting = re.compile(rf"-> OFDLCK .*:{layer.stat().st_ino} ")
        wait_until(lambda: waiting.search(Path("/proc/locks").read_text()), "the new guest's wait")
    finally:
        os.kill(flusher, signal.SIGCONT)
    assert start.finish().status == 0
    assert docker("exec", "a", "busybox", "cat", "/f") == "last"


def test_layer_of_a_guest_that_is_no_instance_has_no_name_and_ends_with_it(docker, tools):
    guest = docker.start("run", tools, *SH, "echo data >/f; echo up; read _", stdin=subprocess.PIPE)
    guest.expect("up")
    [file], helpers = unnamed_files(guest.pid), descendants(guest.pid)
    assert file.startswith(f"{docker.home}/")
    guest.kill()
    wait_until(lambda: not any(map(is_alive, helpers)), "the helpers' end")
    assert [it.name for it in docker.home.iterdir()] == ["images"]


def test_guest_of_a_read_only_home_has_its_layer_in_tmpdir(docker, tools, tmp_path):
    def before(folder):
        script = f'mount --bind -o ro {docker.home} {docker.home} && TMPDIR={folder} exec "$@"'
        return ["unshare", "--mount", "sh", "-c", script, "sh"]

    words = ("run", tools, *SH, "echo data >/f; busybox cat /f; read _")
    guest = docker.start(*words, before=before(tmp_path), stdin=subprocess.PIPE)
    guest.expect("data")
    assert [Path(it).parent for it in unnamed_files(guest.pid)] == [tmp_path]
    docker.refuse(*words, before=before(tmp_path / "absent"), cause="set TMPDIR")


def test_storage_opt_bounds_the_layers_file(docker, tools):
    script = "dd if=/dev/zero of=/big bs=1M count=40; rm /big; echo room >/f"
    result = docker.attempt("run", "--name=a", "--storage-opt", "size=20m", tools, *SH, script)
    assert result.status == 0 and "No space left on device" in result.stderr, result
    assert layer_of(docker, "a").stat().st_size == 20 * MIB
    assert_volume_is_clean(layer_of(docker, "a"))
    for bad in "size=1m", "size=9t", "size=", "inodes=20m":
        docker.refuse("run", "--storage-opt", bad, tools, cause="size=SIZE, from 16m to 8t")


def test_sizes_follow_what_is_written_and_freed(docker, tools):
    docker("run", "-d", "--name=a", tools, *SLEEP)
    docker("exec", "a", *SH, "dd if=/dev/zero of=/big bs=1M count=30 conv=fsync 2>/dev/null")
    shown = docker.inspect("a")
    assert 30 * MIB <= shown["SizeRw"] < shown["SizeRootFs"]
    assert re.search(r"SIZE\n.* [34]\d(\.\d)?MB \(virtual [\d.]+MB\)$", docker("ps", "-s"))
    assert re.search(r"Containers +1 +1 +[34]\d(\.\d)?MB", docker("system", "df"))
    docker("exec", "a", *SH, "rm /big; sync")
    wait_until(lambda: docker.inspect("a")["SizeRw"] < 15 * MIB, "the room's return")


@pytest.mark.parametrize("folder", ["/", "/volume"])
def test_default_size_is_no_less_than_the_hosts_disk(docker, tools, folder):
    host = os.statvfs(docker.home)
    script = "echo data >$0/f; sync"
    docker("run", "--name=a", "-v", "v:/volume", tools, *SH, script, folder)
    file = layer_of(docker, "a") if folder == "/" else docker.home / "volumes/v.ext4"
    assert file.stat().st_size > min(host.f_blocks * host.f_frsize, 2 << 40) - MIB
    assert file.stat().st_blocks * 512 < 16 * MIB
    assert_volume_is_clean(file)
    assert folder == "/" or read_from_volume(file, "f") == b"data\n"
