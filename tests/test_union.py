"""The root, as a program sees it. libos/linux/src/fs/union has a model test, on a simulated disk."""

import os
import random
import signal
import struct
import subprocess
import tarfile

import pytest
from framework.archives import BUSYBOX, Layout, base, entry, tar
from framework.guest import BUILD, wait_until
from framework.images import assert_volume_is_clean
from framework.instances import Commands

SH = ("busybox", "sh", "-ec")
FOLDERS = 300
CAP_CHOWN = struct.pack("<5I", 0x02000001, 1, 0, 0, 0).decode()
# Each is one call, and acts on what only the image has had so far.
STEPS = ["echo new >>file", "mv sub moved", "rm twin", "mv moved/leaf file", "rmdir moved", "mkdir sub"]
SHOW = """for it in * */*; do
    [ -f $it ] && while read -r line; do echo -n "$it=$line "; done <$it
    [ ! -d $it ] || echo -n "$it/ "
done; echo"""


def numbered_folders():
    for number in range(FOLDERS):
        yield entry(f"many/{number}/file", b"old\n")
        yield entry(f"many/{number}/twin", type=tarfile.LNKTYPE, linkname=f"many/{number}/file")
        yield entry(f"many/{number}/sub/leaf", b"leaf\n")


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    files = tar(
        entry("app/data", b"i" * 3 * 4096),
        entry("app/twin", type=tarfile.LNKTYPE, linkname="app/data"),
        entry("app/deep/leaf", b"leaf\n", uid=7, mode=0o640),
        entry("app/busybox", BUSYBOX.read_bytes(), pax_headers={"SCHILY.xattr.security.capability": CAP_CHOWN}),
        entry("etc/hostname", type=tarfile.SYMTYPE, linkname="/run/absent"),
        *numbered_folders(),
    )
    layout = Layout(tmp_path_factory.mktemp("app") / "layout")
    return layout.finish(layout.image(base(), files))


@pytest.fixture
def docker(guest, layout, tmp_path):
    """It has the image `app`."""
    commands = Commands(guest, tmp_path / "home")
    assert commands.attempt("load", layout).status == 0
    yield commands
    commands.remove_all()


def start_box(docker, *options):
    """Returns what runs a script in it, and gives the words of the output."""
    docker("run", "-d", "--name=box", *options, "app", "busybox", "sleep", "1000")
    return lambda script, *how: docker("exec", *how, "box", *SH, script).split()


def layer_of(docker):
    return docker.home / "instances/box/layer.ext4"


def test_every_kind_of_change_outlasts_a_restart_with_its_inode_numbers(docker):
    shell = start_box(docker)
    shell("""
        cd /app; echo changed >data; mv deep /moved; mkdir deep; rm -r /many/1; ln /moved/leaf /link; chmod 600 /link
        mkfifo /fifo; mknod /null c 1 3; ln -s moved /symlink; cp /usr/bin/busybox /busybox""")
    show = "stat -c %i /app/data /app/twin /moved /moved/leaf /link /fifo /busybox"
    numbers = shell(show)
    assert numbers[0] == numbers[1] and numbers[3] == numbers[4] and len(set(numbers)) == 5
    docker("restart", "-t0", "box")
    assert shell(show) == numbers
    assert shell("cat /app/twin /symlink/leaf /null; ls /app/deep; test ! -e /many/1") == ["changed", "leaf"]
    assert shell("stat -c '%a %u %h' /moved/leaf; echo piped >/fifo & /busybox cat /fifo") == ["600", "7", "2", "piped"]
    docker("kill", "box")
    assert_volume_is_clean(layer_of(docker))


def test_descriptors_and_mappings_follow_a_file_into_the_layer(linux, tmp_path, either_way):
    program, folder = BUILD / "tests/linux/guest/copy_up", tmp_path / "folder"
    folder.mkdir()
    (folder / "data").write_bytes(b"i" * 3 * 4096)
    image = linux.build(program, copy={"/folder": folder})
    assert linux.run(image, program, "/folder/data", options=either_way).stdout == "iiii\nwsww pw si\n1 1\n"


@pytest.mark.parametrize("options", [[], ["-v", "filled:/app"], ["--tmpfs", "/app:tmpcopyup,exec,suid"]], ids=str)
def test_file_capabilities_and_hard_links_of_the_image_are_kept(docker, options):
    shell = start_box(docker, *options)
    give = "/app/busybox chown 9 /app/data && echo given || echo refused"
    shell("chmod 775 /app/busybox")
    assert shell(f"{give}; stat -c '%u %h' /app/twin", "-u1000") == ["given", "9", "2"]
    # As on Linux, a write takes them away.
    shell("echo >>/app/busybox")
    assert shell(f"exec 2>/dev/null; {give}", "-u1000") == ["refused"]


def test_files_of_the_boot_are_mounts_that_leave_the_layer_blank(docker):
    shell = start_box(docker, "-w", "/new/folder", "--hostname=first")
    assert shell("echo edited >>/etc/hostname; cat /etc/hostname; ls /new") == ["first", "edited", "folder"]
    docker("restart", "-t0", "box")
    assert shell("cat /etc/hostname") == ["first"] and layer_of(docker).stat().st_size == 0
    refused = docker.attempt("run", "--read-only", "app", *SH, "echo edited >>/etc/hostname")
    assert refused.status != 0 and "Read-only file system" in refused.stderr


@pytest.mark.parametrize(("memory", "size"), [(32, 150), pytest.param(128, 2200, marks=pytest.mark.full)])
def test_file_may_be_far_larger_than_memory(docker, memory, size):
    script = f"""
        dd if=/dev/urandom of=/part bs=1000000 count=1 2>/dev/null; cat $(yes /part | head -{size}) >/big
        for at in 0 {size // 2} {size - 1}; do dd if=/big bs=1000000 skip=$at count=1 2>/dev/null | cmp - /part; done
        dd if=/big of=/dev/null bs=1000000 2>&1 | head -1"""
    assert docker("run", "--rm", f"-m{memory}m", "app", *SH, script) == f"{size}+0 records in"


def states(folder):
    """What `SHOW` prints of a numbered folder, before and after each step."""
    (folder / "sub").mkdir(parents=True)
    (folder / "file").write_text("old\n")
    (folder / "sub/leaf").write_text("leaf\n")
    os.link(folder / "file", folder / "twin")
    scripts = [f"{step}; {SHOW}" for step in [":", *STEPS]]
    return [subprocess.check_output([BUSYBOX, "sh", "-ec", it], cwd=folder, text=True).split() for it in scripts]


@pytest.mark.parametrize("seed", [0, *(pytest.param(it, marks=pytest.mark.full) for it in range(1, 12))])
def test_kill_at_a_random_moment_keeps_what_returned_and_half_of_nothing(docker, tmp_path, seed):
    steps = "; ".join(f"{step}; echo" for step in STEPS)
    each = f"for number in $(seq 0 {FOLDERS - 1}); do cd /many/$number; %s; done"
    guest = docker.start("run", "--name=box", "app", *SH, f"[ ! -e /ran ] || exec sleep 1000; >/ran; {each % steps}")
    seen = "".join(guest.expect("\n") for _ in range(random.Random(seed).randrange(1, FOLDERS)))
    os.kill(docker.state("box")["Pid"] or guest.pid, signal.SIGKILL)
    done = len(seen + guest.finish().stdout)
    wait_until(lambda: not docker.state("box")["Running"], "the guest's end")
    assert_volume_is_clean(layer_of(docker))

    docker("start", "box")
    expected = states(tmp_path / "model")
    lines = docker("exec", "box", *SH, each % SHOW).splitlines()
    assert len(lines) == FOLDERS
    for number, line in enumerate(lines):
        allowed = [expected[min(max(count - number * len(STEPS), 0), len(STEPS))] for count in (done, done + 1)]
        assert line.split() in allowed, (number, done)
