"""Anonymous volumes, and what an empty volume gets from its image."""

import hashlib
import json
import os
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
from framework.archives import Layout, base, entry, tar
from framework.guest import wait_until
from framework.images import assert_volume_is_clean
from framework.instances import Commands

SH = ("busybox", "sh", "-c")


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    own = {"uid": 70, "gid": 3_000_000, "mode": 0o4640, "mtime": 86400}
    files = tar(
        entry("var/db", type=tarfile.DIRTYPE, uid=70, gid=71, mode=0o2750),
        entry("var/db/deep/seed", b"seed\n" * 2000, **own),
        entry("var/db/twin", type=tarfile.LNKTYPE, linkname="var/db/deep/seed", **own),
        entry("var/db/link", type=tarfile.SYMTYPE, linkname="deep/seed"),
        entry("db", type=tarfile.SYMTYPE, linkname="var/db"),
        entry("large/first", b"1"),
        entry("large/second", bytes(20 << 20)),
    )
    layout = Layout(tmp_path_factory.mktemp("app") / "layout")
    return layout.finish(layout.image(base(), files, Volumes={"/db/": {}}))


@pytest.fixture
def docker(guest, layout, tmp_path):
    """It has the image `app`, whose VOLUME is /db."""
    commands = Commands(guest, tmp_path / "home")
    assert commands.attempt("load", layout).status == 0
    yield commands
    commands.remove_all()


def volumes(docker, *options):
    return docker("volume", "ls", "-q", *options).split()


def test_anonymous_volumes_last_until_rm_v(docker):
    docker("run", "--name=a", "-v", "/more", "app", *SH, "echo x >>/db/f; echo y >>/more/f; cat /db/f /more/f")
    assert docker("start", "-a", "a").split() == ["x", "x", "y", "y"]
    names = {it["Destination"]: it["Name"] for it in docker.inspect("a")["Mounts"]}
    assert sorted(names.values()) == volumes(docker, "-f", "label=com.docker.volume.anonymous")
    assert json.loads(docker("volume", "inspect", names["/db"]))[0]["Labels"] == {"com.docker.volume.anonymous": ""}
    assert docker("volume", "prune", "-f") == ""
    docker("create", "--name=b", "-v", f"{names['/db']}:/db", "app", "none")
    docker("rm", "-v", "a")
    docker("rm", "-v", "b")
    assert volumes(docker) == [names["/db"]] == docker("volume", "prune", "-f").split()


def test_images_volume_never_hides_data_that_is_mounted_above_it(docker, tmp_path):
    layout = Layout(tmp_path / "deep")
    docker.attempt(
        "load",
        layout.finish(layout.image(base(), tar(entry("app/db/f", b"image")), Volumes={"/app/db": {}}), "deep:latest"),
    )
    docker("run", "-v", "old:/app", "app", *SH, "busybox mkdir /app/db; echo volume >/app/db/f")
    assert docker("run", "-v", "old:/app", "deep", "busybox", "cat", "/app/db/f") == "volume"
    (tmp_path / "folder/db").mkdir(parents=True)
    show = ("run", "-v", f"{tmp_path}/folder:/app", "deep", "busybox", "cat", "/app/db/f")
    assert docker(*show) == "image"
    (tmp_path / "folder/db/f").write_text("folder")
    assert docker(*show) == "folder"


def test_only_rm_without_v_leaves_an_anonymous_volume(docker):
    docker("create", "--name=a", "app", "none")
    kept = volumes(docker)
    docker.refuse("create", "--name=a", "app", "none", cause="already in use")
    docker("run", "--rm", "-t", "app", "busybox", "true")
    docker("rm", "a")
    assert volumes(docker) == kept and len(kept) == 1


def test_guest_that_is_no_instance_leaves_no_volume(docker):
    plain = docker.start("run", "app", *SH, "grep -c ' ext4 ' /proc/mounts; cat /db/link; cat", stdin=subprocess.PIPE)
    plain.expect("1\nseed")
    assert "exit_group" in docker("policy", "app", "none")
    plain.kill()
    plain.wait()
    assert [it for it in (docker.home / "volumes").rglob("*") if it.is_file()] == []


@pytest.mark.parametrize("exists", [False, True])
def test_empty_volume_gets_the_images_files_owner_and_mode(docker, exists):
    if exists:
        docker("volume", "create", "v")
    look = "cd /db; stat -c '%u:%g %a' .; stat -c '%u:%g %a %h %s %Y' twin; readlink link; uniq twin; rm link"
    shown = docker("run", "-v", "v:/db", "app", *SH, look)
    assert shown == "70:71 2750\n70:3000000 4640 2 10000 86400\ndeep/seed\nseed"
    assert docker("run", "-v", "v:/db", "app", "busybox", "ls", "/db/") == "deep\ntwin"
    assert_volume_is_clean(docker.home / "volumes/v.ext4")


def test_volume_stays_empty_with_nocopy_and_at_a_restart(docker):
    assert docker("run", "-v", "v:/db:nocopy", "app", "busybox", "ls", "/db/") == ""
    assert docker("run", "--name=a", "-v", "v:/db", "app", *SH, "ls /db/; rm -rf /db/*") == "deep\nlink\ntwin"
    assert docker("start", "-a", "a") == ""


def test_files_that_dont_fit_leave_the_volume_empty(docker):
    docker("volume", "create", "-osize=16M", "v")
    docker.refuse("run", "-v", "v:/large", "app", "none", cause="to the volume 'v': they don't fit")
    assert docker("run", "-v", "v:/db:nocopy", "app", "busybox", "ls", "/db/") == ""
    assert_volume_is_clean(docker.home / "volumes/v.ext4")


def test_filling_goes_on_when_its_command_is_killed(docker, tmp_path):
    docker("volume", "create", "v")
    traced = ("strace", "-ffo", tmp_path / "trace", "-e", "prctl,seccomp", "-e", "inject=seccomp:signal=STOP:when=1")
    docker.start("create", "-v", "v:/db", "app", "none", before=traced)

    def stopped():
        return [int(it.suffix[1:]) for it in tmp_path.glob("trace.*") if "stopped by SIGSTOP" in it.read_text()]

    wait_until(stopped, "the filler's stop")
    [filler] = stopped()
    command = int(Path(f"/proc/{filler}/stat").read_text().split()[3])
    os.kill(command, signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{command}").exists(), "the command's end")
    os.kill(filler, signal.SIGTERM)
    os.kill(filler, signal.SIGCONT)
    assert docker("run", "-v", "v:/db:nocopy", "app", "busybox", "ls", "/db/") == "deep\nlink\ntwin"


def test_volume_whose_filling_was_cut_off_is_filled_again(docker, tmp_path):
    docker("volume", "create", "-osize=64M", "v")
    killed = ("strace", "-fo", tmp_path / "trace", "-e", "pwrite64", "-e", "inject=pwrite64:signal=KILL:when=40")
    docker.refuse("create", "-v", "v:/large", "app", "none", before=killed, cause="the helper died")
    assert docker("run", "-v", "v:/large", "app", *SH, "cd /large; cat first second | wc -c") == str((20 << 20) + 1)
    assert (docker.home / "volumes/v.ext4").stat().st_size == 64 << 20
    assert_volume_is_clean(docker.home / "volumes/v.ext4")


def test_prune_spares_a_volume_whose_name_only_looks_random(docker):
    names = [hashlib.new(kind, b"lock file").hexdigest()[:length] for kind, length in [("sha256", 64), ("sha512", 48)]]
    anonymous, *_ = (docker("volume", "create", *name) for name in [[], names[:1], names[1:]])
    assert docker("volume", "prune", "-f") == anonymous and len(anonymous) == 64
    assert volumes(docker) == sorted(names)


def test_volume_is_read_only_under_a_filter(docker, tmp_path):
    docker("volume", "create", "v")
    traced = ("strace", "-ffo", tmp_path / "trace", "-e", "prctl,seccomp,pread64")
    docker("create", "-v", "v:/db", "app", "none", before=traced)
    [trace] = (text for it in tmp_path.glob("trace.*") if "nabla-filler" in (text := it.read_text()))
    assert trace.rindex("SECCOMP_") < trace.index("pread64")
