"""ext4 volumes in a real guest. The driver itself is tested in libos/ext4, under simulated power cuts."""

import hashlib
import json
import os
import random
import shutil
import subprocess

import pytest
from framework.blkserver import MIB, assert_refused
from framework.guest import BUILD, wait_until
from framework.images import assert_volume_is_clean, nabla, output_of, read_from_volume, run

DATA = ["-v", "data:/data"]


@pytest.fixture
def busybox(linux):
    """Runs one of busybox's commands, which must succeed, and returns its output."""
    image = linux.build(shutil.which("busybox"))

    def run_command(*command, options=DATA, **how):
        result = linux.run(image, "busybox", *command, options=options, **how)
        assert result.status == 0, result.stderr
        return result.stdout

    run_command.image = image
    return run_command


@pytest.fixture
def python(linux):
    """Starts a script in /data."""

    def start(script, *args, options=DATA):
        return linux.start(
            linux.from_recipe("python"), "python3", "-c", script, *args, options=["-w", "/data", *options]
        )

    return start


def test_volume_is_made_on_first_use_and_keeps_its_files(linux, busybox):
    busybox("sh", "-c", "echo kept >/data/note", options=[*DATA, "-u", "1000:100"])
    assert busybox("stat", "-c", "%u:%g %s", "/other/note", options=["-v", "data:/other"]) == "1000:100 5\n"
    volume = linux.volume("data")
    assert volume.stat().st_mode & 0o777 == 0o600
    assert volume.stat().st_blocks * 512 < 16 * MIB
    assert "needs_recovery" not in output_of("dumpe2fs", "-h", volume)
    assert read_from_volume(volume, "note") == b"kept\n"
    assert_volume_is_clean(volume)


def test_lost_and_found_is_listed_only_when_it_holds_something(busybox):
    volume = ["-v", "data:/data"]
    assert busybox("ls", "-A", "/data", options=volume) == ""
    busybox("touch", "/data/lost+found/orphan", options=volume)
    assert busybox("ls", "-A", "/data", options=volume) == "lost+found\n"


def test_read_only_volume_refuses_writes_and_can_be_shared(linux, busybox):
    busybox("touch", "/data/note")
    options = ["-v", "data:/data:ro"]
    holder = linux.start(
        busybox.image, "busybox", "sh", "-c", "echo up; read _", options=options, stdin=subprocess.PIPE
    )
    holder.expect("up")
    assert "Read-only" in linux.run(busybox.image, "busybox", "rm", "/data/note", options=options).stderr
    busybox("rm", "/data/note")


def test_volumes_nest(linux, busybox):
    busybox("sh", "-c", "echo inner >/a/b/note", options=["-v", "inner:/a/b:size=16M", "-v", "outer:/a:size=16M"])
    assert [read_from_volume(linux.volume(name), path) for name, path in (("inner", "note"), ("outer", "b/note"))] == [
        b"inner\n",
        b"",
    ]


def test_full_volume_is_enospc_until_room_is_freed(linux, busybox):
    options = ["-v", "data:/data:size=16M"]
    result = linux.run(busybox.image, "busybox", "dd", "if=/dev/zero", "of=/data/big", "bs=1M", options=options)
    assert "No space left on device" in result.stderr
    assert_volume_is_clean(linux.volume("data"))
    busybox("dd", "if=/dev/zero", "of=/data/big", "bs=1M", "count=10")


def test_file_larger_than_memory_is_written_and_read_within_it(linux, busybox, tmp_path):
    contents, options = random.Random(1).randbytes(96 * MIB), [*DATA, "--mem=24"]
    (tmp_path / "big").write_bytes(contents)
    with (tmp_path / "big").open() as source:
        busybox("dd", "of=/data/big", "bs=1M", options=options, stdin=source)
    assert busybox("md5sum", "/data/big", options=options).split()[0] == hashlib.md5(contents).hexdigest()
    assert read_from_volume(linux.volume("data"), "big") == contents


def test_cache_gives_way_to_the_program(python):
    script = """
with open("big", "wb") as file:
    for _ in range(100): file.write(bytes(1 << 20))
print(len(b"x" * (90 << 20)) >> 20)
"""
    result = python(script, options=[*DATA, "--mem=128"]).finish()
    assert result.stdout == "90\n", result.stderr


def test_shared_mapping_agrees_with_read_and_write_and_reaches_the_disk(linux, python):
    script = """
import mmap, os, time
file = os.open("mapped", os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 9000)
synced, unmapped = (mmap.mmap(file, 9000) for _ in range(2))
synced[4090:4100] = b"0123456789"
os.pwrite(file, b"write", 100)
assert (os.pread(file, 14, 4088), unmapped[100:105]) == (b"\\0\\0" b"0123456789\\0\\0", b"write")
synced.close()
unmapped[8995:] = b"close"
unmapped.close()
with mmap.mmap(file, 9000) as again:
    again[:5] = b"msync"
    again.flush()
    print("flushed")
    time.sleep(1000)
"""
    process = python(script)
    process.expect("flushed")
    process.kill()
    assert_volume_is_clean(linux.volume("data"))
    found = read_from_volume(linux.volume("data"), "mapped")
    assert (len(found), found.replace(b"\0", b"")) == (9000, b"msyncwrite0123456789close")


def test_changes_reach_the_disk_without_fsync(linux, busybox):
    script = "echo unasked >/data/note; read _"
    process = linux.start(busybox.image, "busybox", "sh", "-c", script, options=DATA, stdin=subprocess.PIPE)

    volume = linux.volume("data")
    wait_until(
        lambda: volume.exists() and "(commit block)" in run(["debugfs", "-R", "logdump", volume]).stdout, "a commit"
    )
    process.kill()
    assert_volume_is_clean(volume)
    assert read_from_volume(volume, "note") == b"unasked\n"


CHURN = """
import os, random, sys, threading
def churn(name, chance):
    os.makedirs(name, exist_ok=True)
    deleted = open(f"{name}/deleted", "wb", 0)
    os.unlink(f"{name}/deleted")
    for number in range(int(sys.argv[1]), 1 << 30):
        deleted.write(bytes(5000))
        with open(f"{name}/new", "wb") as file:
            file.write(b"%d " % number * chance.choice([1, 1000, 100_000]))
            file.flush()
            os.fsync(file.fileno())
        os.rename(f"{name}/new", f"{name}/current")
        os.fsync(os.open(name, os.O_RDONLY))
        os.write(1, b"%s %d\\n" % (name.encode(), number))
for name in "abc":
    threading.Thread(target=churn, args=(name, random.Random(name + sys.argv[1]))).start()
"""


@pytest.mark.parametrize("rounds", [4, pytest.param(30, marks=pytest.mark.full)])
def test_killed_guest_leaves_a_clean_volume_with_all_that_was_synced(linux, python, rounds):
    for number in range(rounds):
        process = python(CHURN, number * 1000, options=["-v", "data:/data:size=256M"])
        seen = process.expect(f"c {number * 1000 + 3 + number % 7}\n")
        process.kill()
        acknowledged = dict(line.split() for line in (seen + process.finish().stdout).splitlines())
        # On the other rounds, it is the next guest that replays the journal.
        if number % 2:
            assert_volume_is_clean(linux.volume("data"))
            for name, least in acknowledged.items():
                [found] = set(read_from_volume(linux.volume("data"), f"{name}/current").split())
                assert int(found) >= int(least)


def test_file_that_is_not_ext4_is_left_alone(linux, busybox):
    linux.volume("data").parent.mkdir()
    linux.volume("data").write_bytes(b"precious")
    assert_refused(
        nabla("run", *DATA, busybox.image, env=linux.environment), "data.ext4 is not an ext4 volume", status=125
    )
    assert linux.volume("data").read_bytes() == b"precious"


def test_damaged_volume_is_named(linux, busybox):
    busybox("true")
    with linux.volume("data").open("r+b") as file:
        os.pwrite(file.fileno(), b"junk", 4096 + 12)
    result = linux.run(busybox.image, options=DATA)
    assert (result.status, result.stderr.count("\n")) == (125, 1) and "e2fsck" in result.stderr, result.stderr


def test_shared_server_holds_the_volume(linux, busybox, blkserver, tmp_path):
    server = blkserver(size="128M")
    server.create("blank", "32M")
    options = [f"--socket={server.socket}", "-v", "made:/made:size=32M", "-v", "blank:/blank"]
    busybox("sh", "-c", "echo one >/made/note; echo two >/blank/note", options=options)
    environment = {**linux.environment, "SOLO5_BLKSERVER": str(server.socket)}
    assert busybox("cat", "/made/note", "/blank/note", options=options[1:], env=environment) == "one\ntwo\n"
    assert [it["size"] for it in json.loads(server.do("volume", "ls", "--json"))] == [32 * MIB] * 2
    server.do("volume", "export", "made", tmp_path / "made")
    assert_volume_is_clean(tmp_path / "made")
    assert not linux.volume("made").exists()


def test_shared_volume_is_formatted_only_if_it_holds_nothing(linux, busybox, blkserver, tmp_path):
    server = blkserver(size="128M")
    unfinished = b"solo5-nabla has not finished formatting this volume\n".ljust(16 * MIB, b"\0")
    for name, contents in ("used", b"precious".rjust(16 * MIB, b"\0")), ("unfinished", unfinished):
        (tmp_path / name).write_bytes(contents)
        server.do("volume", "import", name, tmp_path / name)
    result = nabla("run", f"--socket={server.socket}", "-v", "used:/data", busybox.image, env=linux.environment)
    assert_refused(result, "'used' holds data that is not ext4", status=125)
    assert server.contents("used") == (tmp_path / "used").read_bytes()
    assert busybox("ls", "/data", options=[f"--socket={server.socket}", "-v", "unfinished:/data"]) == ""


@pytest.mark.lab
def test_volume_on_the_nvme(linux, busybox, blkserver, nvme_4k, tmp_path):
    output_of(BUILD / "bin/solo5-blkserver", "format", nvme_4k)
    server = blkserver(store=nvme_4k)
    options = ["--mpk=require", f"--socket={server.socket}", "-v", "data:/data:size=16M"]
    busybox("cp", shutil.which("busybox"), "/data/copy", options=options)
    server.do("volume", "export", "data", tmp_path / "data")
    assert_volume_is_clean(tmp_path / "data")
    with open(shutil.which("busybox"), "rb") as original:
        assert read_from_volume(tmp_path / "data", "copy") == original.read()
