"""A volume or a writable layer is a sparse file, and the host's disk fills up."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from framework.blkserver import MIB
from framework.guest import BIN, ROOT, wait_until
from framework.images import assert_volume_is_clean, read_from_volume


class SmallHost:
    """A home on a tmpfs, in a mount namespace that lasts as long as `holder`."""

    def __init__(self, linux, folder):
        folder.mkdir()
        script = 'mount -t tmpfs -o size=24M none "$0" && echo mounted && read _'
        holder = linux.guests.launch(["unshare", "--mount", "sh", "-c", script, folder], stdin=subprocess.PIPE)
        holder.expect("mounted")
        self.linux, self.image = linux, linux.build(shutil.which("busybox"))
        self.enter = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", "env", f"SOLO5_NABLA_HOME={folder}"]
        self.home = Path(f"/proc/{holder.pid}/root{folder}")
        (self.home / "images").symlink_to(linux.home / "images")
        self.volume = self.home / "volumes/v.ext4"

    def nabla(self, *words, **popen):
        return self.linux.guests.launch([*self.enter, BIN / "solo5-nabla", *words], env=self.linux.environment, **popen)

    def start(self, script, **popen):
        return self.nabla("run", "-v", "v:/d", self.image, "busybox", "sh", "-c", script, **popen)

    def run(self, script):
        return self.start(script).finish()

    def room(self):
        return shutil.disk_usage(self.home).free

    def fill(self):
        with (self.home / "filler").open("ab") as filler:
            os.posix_fallocate(filler.fileno(), filler.tell(), self.room())

    def make_room(self):
        (self.home / "filler").unlink()


@pytest.fixture
def host(linux, tmp_path):
    return SmallHost(linux, tmp_path / "home")


def test_write_on_a_full_host_is_refused_until_there_is_room(host):
    assert host.run("true").status == 0
    host.fill()
    result = host.run("echo data >/d/f")
    assert result.status == 1 and "No space left on device" in result.stderr, result.stderr
    assert_volume_is_clean(host.volume)
    host.make_room()
    assert host.run("echo data >/d/f").status == 0
    assert read_from_volume(host.volume, "f") == b"data\n"


@pytest.mark.full
def test_guest_that_fills_the_host_keeps_what_was_accepted_and_can_free_it(host):
    guest = host.start("busybox yes >/d/big; busybox wc -c </d/big; read _", stdin=subprocess.PIPE)
    accepted = int(guest.expect("\n"))
    guest.kill()
    assert "No space left on device" in guest.finish().stderr
    assert_volume_is_clean(host.volume)
    assert accepted > 8 * MIB and read_from_volume(host.volume, "big") == b"y\n" * (accepted // 2)
    if host.room():
        host.fill()
    assert host.run("busybox rm /d/big").status == 0
    assert host.room() >= accepted - MIB


def test_running_guest_writes_again_once_there_is_room(host):
    script = "echo up; read _; echo one >/d/f || echo refused; read _; echo two >/d/f"
    assert host.run("true").status == 0
    guest = host.start(script, stdin=subprocess.PIPE, bufsize=0)
    guest.expect("up")
    host.fill()
    guest.stdin.write(b"\n")
    guest.expect("refused")
    host.make_room()
    assert guest.finish().status == 0
    assert read_from_volume(host.volume, "f") == b"two\n"


@pytest.mark.parametrize("instance", [[], ["--name=a"]], ids=["plain", "instance"])
def test_layer_on_a_full_host_refuses_writes_and_loses_nothing(host, instance):
    script = """echo up; read _; echo one >/f || echo refused; read _
        echo kept >/f; busybox cat /dev/zero >/big; busybox rm /big && echo more >>/f; busybox cat /f"""
    words = ("run", *instance, host.image, "busybox", "sh", "-c", script)
    guest = host.nabla(*words, stdin=subprocess.PIPE, bufsize=0)
    guest.expect("up")
    host.fill()
    guest.stdin.write(b"\n")
    guest.expect("refused")
    host.make_room()
    result = guest.finish()
    assert (result.status, result.stdout.split()[-2:]) == (0, ["kept", "more"]), result
    assert result.stderr.count("No space left on device") == 2, result
    if instance:
        assert host.nabla("wait", "a").finish().status == 0
        assert_volume_is_clean(host.home / "instances/a/layer.ext4")
    wait_until(lambda: host.room() > 16 * MIB, "the room's return")


def test_room_that_was_taken_counts_where_every_allocation_fails_as_on_a_full_xfs(linux):
    run = [BIN / "solo5-nabla", "run", "-v", "v:/d", linux.build(shutil.which("busybox")), "busybox", "sh", "-c"]
    fallocate = 285
    failing = [sys.executable, ROOT / "tests/framework/_failing_call.py", fallocate, errno.ENOSPC]
    assert linux.guests.launch([*run, "echo one >/d/f; >/d/old"], env=linux.environment).finish().status == 0
    script = "busybox cat /dev/zero >/d/old; busybox rm /d/old && echo two >>/d/f; echo $?; read _"
    guest = linux.guests.launch([*failing, *run, script], env=linux.environment, stdin=subprocess.PIPE)
    assert guest.expect("\n") == "0\n"
    guest.kill()
    [complaint] = guest.finish().stderr.splitlines()
    assert "No space left on device" in complaint
    assert_volume_is_clean(linux.volume("v"))
    assert read_from_volume(linux.volume("v"), "f") == b"one\ntwo\n"


def test_volume_that_does_not_fit_is_not_made(host):
    host.fill()
    result = host.run("true")
    assert result.status == 125 and "the volume 'v': No space left on device" in result.stderr, result.stderr
    assert not host.volume.exists()
    host.make_room()
    assert host.run("echo data >/d/f").status == 0


def test_guest_that_lost_a_write_does_not_exit_0(linux, blkserver):
    server = blkserver()
    server.create("v", "16M", "--ram")
    image, options = linux.build(shutil.which("busybox")), [f"--socket={server.socket}", "-v", "v:/d"]
    script = "echo data >/d/f; echo up; read _; true"
    guest = linux.start(image, "busybox", "sh", "-c", script, options=options, stdin=subprocess.PIPE)
    guest.expect("up")
    server.stop()
    result = guest.finish()
    assert result.status == 1 and "last changes to the volume 'v' are lost" in result.stderr, result.stderr
