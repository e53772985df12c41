"""Whatever is killed, and whatever runs at once, `ps` and `rm` handle what is left."""

import json
import os
import re
import signal
from collections import Counter
from pathlib import Path

import pytest
from framework.guest import image, wait_until

IDLE = (image("tour"), "idle")
# The calls that change what is stored, or start or join a process.
STEPS = "mkdir,openat,write,rename,linkat,unlink,unlinkat,flock,clone,bind,sendto,pidfd_send_signal"


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def assert_all_can_be_removed(docker):
    docker.remove_all()
    assert docker.names("-a") == []
    wait_until(lambda: not docker.processes(), "the monitors' end")
    docker("rm", docker("create", "--name=a", *IDLE))
    assert os.listdir(docker.home / "instances") == []


def test_fifty_at_once(docker, tools):
    starting = [docker.start("run", "-d", tools, "busybox", "sleep", "1000") for _ in range(50)]
    starting += [docker.start("run", "-d", "--name=same", *IDLE) for _ in range(10)]
    docker("ps")
    results = [process.finish() for process in starting]
    assert [result.status for result in results[:50]] == [0] * 50
    assert sorted(result.status for result in results[50:]) == [0] + [1] * 9
    ids = docker("ps", "-q", "--no-trunc").split()
    assert sorted(ids) == sorted(result.stdout.strip() for result in results if result.status == 0)
    guests = {it["State"]["Pid"] for it in json.loads(docker("inspect", *ids))}
    assert len(guests) == 51
    for process in [docker.start(*words, *ids) for words in (["rm", "-f"], ["rm", "-f"])]:
        assert (process.finish().stderr, process.returncode) == ("", 0)
    assert all(map(is_gone, guests))
    assert_all_can_be_removed(docker)


def test_many_starts_make_one_guest(docker):
    docker("create", "--name=a", *IDLE)
    assert [process.finish().status for process in [docker.start("start", "a") for _ in range(8)]] == [0] * 8
    docker.await_log("a", "ready")
    docker("stop", "a")
    assert docker("logs", "a") == "ready"


def each_killing(docker, tmp_path, words, prepare=lambda: None, follow=()):
    """Runs the command once for each of its steps, and has it killed there. strace counts each process's by itself."""
    trace = ["strace", *follow, "-o", tmp_path / "trace", f"--trace={STEPS}"]
    prepare()
    docker.start(*words, before=trace).finish()
    docker.remove_all()
    counts = Counter(re.findall(r"^(\d* *)(\w+)\(", (tmp_path / "trace").read_text(), re.MULTILINE))
    steps = sorted({(call, number + 1) for (_, call), count in counts.items() for number in range(count)})
    assert len(steps) > 10
    for call, number in steps:
        prepare()
        docker.start(*words, before=[*trace, f"--inject={call}:signal=KILL:when={number}"]).finish()
        yield


def test_run_killed_at_any_step(docker, tmp_path):
    for _ in each_killing(docker, tmp_path, ["run", "-d", "--name=a", *IDLE]):
        assert_all_can_be_removed(docker)


def test_rm_killed_at_any_step(docker, tmp_path):
    for _ in each_killing(docker, tmp_path, ["rm", "-f", "a"], lambda: docker("run", "-d", "--name=a", *IDLE)):
        assert_all_can_be_removed(docker)


@pytest.mark.parametrize("mode", ["-d", pytest.param("--rm", marks=pytest.mark.full)])
def test_monitor_killed_at_any_step(docker, tmp_path, mode):
    for _ in each_killing(docker, tmp_path, ["run", mode, "--name=a", image("hello")], follow=["-f"]):
        assert docker.names() == []
        if docker.names("-a"):
            assert docker("start", "-a", "a") == "Hello, world!"
        assert_all_can_be_removed(docker)


def test_guest_dies_with_its_monitor(docker, tools):
    for name, options in ("kept", []), ("temporary", ["--rm"]):
        docker("run", "-d", "--name", name, *options, tools, "dash", "-c", "echo ready; busybox sleep 1000 & wait")
        docker.await_log(name, "ready")
        state = docker.state(name)
        os.kill(state["MonitorPid"], signal.SIGKILL)
        wait_until(lambda: is_gone(state["Pid"]), "the guest's end")  # noqa: B023
    assert docker("ps", "-a", "--format={{.Names}} {{.Status}}").startswith("kept Exited (137) ")
    assert os.listdir(docker.home / "instances") == ["kept"]
    docker("start", "kept")
    docker.await_log("kept", "ready", 2)


def test_foreground_guest_dies_with_its_command(docker):
    process = docker.start("run", "-t", "--name=a", "--restart=always", *IDLE)
    process.expect("ready")
    process.kill()
    wait_until(lambda: docker.state("a")["Status"] == "exited", "the guest's end")


def test_guest_that_is_the_callers_process_is_stopped_without_its_monitor(docker):
    process = docker.start("run", "--name=a", *IDLE)
    process.expect("ready")
    os.kill(docker.state("a")["MonitorPid"], signal.SIGKILL)
    wait_until(lambda: docker.state("a")["MonitorPid"] == 0, "the monitor's end")
    docker("start", "a")
    assert docker.state("a")["Pid"] == process.pid
    docker("rm", "-f", "a")
    assert process.finish().status == 137


def test_files_that_are_damaged_or_newer_are_listed_and_removed(docker):
    for name in "cut", "newer", "rebooted":
        docker("create", "--name", name, *IDLE)
    folder = docker.home / "instances"
    (folder / "cut/record.json").write_text('{"vers')
    (folder / "newer/record.json").write_text('{"version": 3}')
    start = int(Path("/proc/self/stat").read_text().rpartition(") ")[2].split()[19])
    guest = {"pid": os.getpid(), "start": start, "boot": "an earlier one"}
    (folder / "rebooted/state.json").write_text(json.dumps({"version": 1, "phase": "running", "guest": guest}))
    assert sorted(docker.names("-f", "status=dead")) == ["cut", "newer"]
    assert docker("wait", "rebooted") == "255"
    docker.refuse("start", "newer", cause="format version 3")
    docker("rm", "-f", *docker("ps", "-aq").split())
    assert os.listdir(folder) == []


def test_record_of_version_1_still_starts(docker):
    folder = docker.home / "instances/old"
    folder.mkdir(parents=True)
    words = ["--name", "old", str(image("tour")), "say", list("é".encode())]
    record = {"version": 1, "id": "ab" * 32, "words": words, "folder": "/", "restart": {"on-failure": 1}}
    (folder / "record.json").write_text(json.dumps(record))
    (folder / "log.4").write_bytes(b"\1" + (5).to_bytes(8, "little") + b"\4\0\0\0old\n")
    assert docker("start", "-a", "abab") == "é"
    assert docker("logs", "-t", "old").startswith("1970-01-01T00:00:00.000000005Z old\n")
