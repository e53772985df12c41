"""What a call accepted on a volume or a host folder survives the guest. libos/ext4 has more, on a simulated disk."""

import os
import random
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import pytest
from framework.guest import BUILD, wait_until
from framework.images import assert_volume_is_clean, output_of, read_from_volume
from framework.process import descriptors, forks, is_alive, status

CHANGES = BUILD / "tests/linux/guest/changes"
DATA = ["-v", "data:/data:size=64M"]
KEEP = ["busybox", "sh", "-c", "echo kept >/data/f; echo ready; read _"]


@pytest.fixture
def image(linux):
    return linux.build(shutil.which("busybox"), CHANGES)


def assert_needs_no_replay(volume):
    assert "needs_recovery" not in output_of("dumpe2fs", "-h", volume)
    assert_volume_is_clean(volume)


def flusher_of(guest):
    """It is the one that has the guest's memory open."""
    [number] = (number for number, name in descriptors(guest.pid).items() if name.startswith("/memfd:guest"))
    memory = f"/proc/{guest.pid}/fd/{number}"

    def find():
        for link in Path("/proc").glob("[0-9]*/fd/3"):
            with suppress(OSError):
                found = status(pid := int(link.parts[2]))
                if (found["Name"], found["Seccomp"]) == ("flusher", "2") and link.samefile(memory):
                    return pid

    return wait_until(find, "the flusher")


def start_keeping(linux, image, options=DATA):
    guest = linux.start(image, *KEEP, options=options, stdin=subprocess.PIPE)
    guest.expect("ready")
    return guest


def test_write_survives_kill(linux, image, either_way):
    guest = start_keeping(linux, image, [*DATA, *either_way])
    guest.kill()
    assert guest.finish().stderr == ""
    assert_needs_no_replay(linux.volume("data"))
    assert read_from_volume(linux.volume("data"), "f") == b"kept\n"


@pytest.mark.parametrize("command", [["kill"], ["rm", "-f"], ["stop", "-t", "0", "-s", "WINCH"]], ids=lambda it: it[0])
def test_volume_is_whole_when_the_command_returns(linux, docker, image, command):
    docker("run", "-di", "--name=it", *DATA, image, *KEEP)
    docker.await_log("it", "ready")
    docker(*command, "it")
    assert read_from_volume(linux.volume("data"), "f") == b"kept\n"
    assert_needs_no_replay(linux.volume("data"))


def test_write_survives_running_out_of_memory(linux, image):
    script = "echo kept >/data/f; exec busybox awk 'BEGIN { for (;;) all[n++] = n }'"
    assert linux.run(image, "busybox", "sh", "-c", script, options=[*DATA, "--mem=24"]).status != 0
    assert read_from_volume(linux.volume("data"), "f") == b"kept\n"


@pytest.fixture(params=["private", "shared"])
def server(request, blkserver):
    return blkserver(size="128M") if request.param == "shared" else None


def on(server):
    return [*DATA, *([f"--socket={server.socket}"] if server else [])]


def test_next_guest_waits_for_a_slow_flusher(linux, image, server):
    guest = start_keeping(linux, image, on(server))
    flusher = flusher_of(guest)
    os.kill(flusher, signal.SIGSTOP)
    try:
        guest.kill()
        guest.wait()
        reader = linux.start(image, "busybox", "cat", "/data/f", options=on(server))
        with pytest.raises(subprocess.TimeoutExpired):
            reader.wait(0.5)
    finally:
        os.kill(flusher, signal.SIGCONT)
    assert reader.finish().stdout == "kept\n"


def test_flusher_is_confined_and_ends_with_its_guest(linux, image):
    guest = start_keeping(linux, image)
    found = status(flusher := flusher_of(guest))
    assert (int(found["CapPrm"], 16), found["NoNewPrivs"]) == (0, "1") and "0" not in found["Uid"].split()
    limits = Path(f"/proc/{flusher}/limits").read_text()
    assert not re.search(r"(cpu time|data size) +unlimited", limits)
    guest.finish()
    wait_until(lambda: not is_alive(flusher), "the flusher's end")


def kill_and_wait(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid), "its end")


def supervisor_of(flusher):
    return int(status(flusher)["PPid"])


@pytest.mark.parametrize("victim", ["flusher", "supervisor", "flusher, after the guest"])
def test_write_survives_kill_of_a_helper_and_of_the_guest(linux, image, server, victim):
    guest = start_keeping(linux, image, on(server))
    flusher = flusher_of(guest)
    if victim == "flusher, after the guest":
        os.kill(flusher, signal.SIGSTOP)
        guest.kill()
        guest.wait()
    kill_and_wait(supervisor_of(flusher) if victim == "supervisor" else flusher)
    guest.kill()
    assert not re.search("flusher|lost", guest.finish().stderr)
    assert linux.run(image, "busybox", "cat", "/data/f", options=on(server)).stdout == "kept\n"


def test_guest_goes_on_without_its_flusher(linux, image):
    guest = start_keeping(linux, image)
    flusher = flusher_of(guest)
    kill_and_wait(supervisor_of(flusher))
    kill_and_wait(flusher)
    guest.finish()
    assert read_from_volume(linux.volume("data"), "f") == b"kept\n"


def tree(folder):
    """A link's target, a file's bytes, or None for a folder, by path."""
    paths = [Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files]
    return {
        path.relative_to(folder): path.readlink() if path.is_symlink() else None if path.is_dir() else path.read_bytes()
        for path in paths
    }


def model(scratch, seed, count):
    """What Linux makes of the first `count` changes."""
    (folder := scratch / f"model-{seed}-{count}").mkdir()
    subprocess.run([CHANGES, str(count), seed], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return tree(folder / seed)


def assert_has_all_acknowledged(found, scratch, seed, count):
    """One more change may have been made, or if it is a write, a part of it."""
    before, after = (model(scratch, seed, it) for it in (count, count + 1))
    if found not in (before, after):
        assert found.keys() == before.keys() == after.keys()
        for path in (path for path in found if found[path] != before[path]):
            versions = zip_longest(found[path], before[path], after[path])
            assert all(byte in (old, new) for byte, old, new in versions), (seed, count, path)


def kill_while_changing(linux, image, options, number):
    """Returns how many changes were acknowledged in each folder of /data."""
    chance, seeds = random.Random(number), [str(number * 10 + it) for it in range(1 + number % 3)]
    guest = linux.start(image, CHANGES, "1000000", *seeds, options=[*options, "-w", "/data", "-e", "SYNC=1"])
    seen, waiting = "", set(seeds)
    while waiting:
        seen += (line := guest.expect("\n"))
        waiting.discard(line.split()[0])
    seen += "".join(guest.expect("\n") for _ in range(chance.randrange(1500)))
    # A child may hold the lock that all of them need.
    for victim in [*chance.sample(children := forks(guest.pid), chance.randint(0, len(children))), guest.pid]:
        with suppress(ProcessLookupError):
            os.kill(victim, signal.SIGKILL)
    result = guest.finish()
    assert "lost" not in result.stderr
    return {seed: int(count) for seed, count in map(str.split, (seen + result.stdout).splitlines())}


@pytest.mark.parametrize("rounds", [6, pytest.param(60, marks=pytest.mark.full)])
def test_kill_at_a_random_moment_loses_nothing_acknowledged(linux, image, server, tmp_path, rounds):
    for number in range(rounds):
        acknowledged, volume = kill_while_changing(linux, image, on(server), number), linux.volume("data")
        if server:
            server.do("volume", "export", "data", volume := tmp_path / "exported", "--force")
        assert_needs_no_replay(volume)
        output_of("debugfs", "-R", f"rdump {' '.join(acknowledged)} {tmp_path}", volume)
        for seed, count in acknowledged.items():
            assert_has_all_acknowledged(tree(tmp_path / seed), tmp_path, seed, count)
        assert linux.run(image, "busybox", "rm", "-r", *acknowledged, options=[*on(server), "-w", "/data"]).status == 0


@pytest.mark.parametrize("rounds", [3, pytest.param(30, marks=pytest.mark.full)])
def test_kill_loses_nothing_acknowledged_in_a_host_folder(linux, image, tmp_path, rounds):
    for number in range(rounds):
        for seed, count in kill_while_changing(linux, image, ["-v", f"{tmp_path}/shared:/data"], number).items():
            assert_has_all_acknowledged(tree(tmp_path / "shared" / seed), tmp_path, seed, count)
