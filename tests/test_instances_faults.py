"""Instances on a disk that is full, with files that are damaged or gone, and in their thousands."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from framework.guest import ROOT, Guests, image, wait_until
from framework.instances import Commands

SLEEP = ("busybox", "sleep", "1000")
QUIET = ("--mpk=off", "--network=none")
LOST = "solo5-nabla: the log has lost output here"


class SmallHome(Commands):
    """Its instances, images and volumes each have a small file system, in a mount namespace of the test's own."""

    def __init__(self, guests, home):
        super().__init__(guests, home)
        mounts = "for it in instances images volumes; do mkdir $it; mount -t tmpfs -o size=24m,nr_inodes=64 x $it; done"
        words = ["unshare", "--mount", "sh", "-ec", f"{mounts}; echo ready; read _"]
        self.holder = guests.launch(words, cwd=home, stdin=subprocess.PIPE)
        self.holder.expect("ready")
        self.inside = Path(f"/proc/{self.holder.pid}/root{home}")
        self("build", "-t", "tools", "--program=/bin/dash", "--program=busybox")

    def start(self, *words, before=(), **popen):
        return super().start(*words, before=["nsenter", f"--target={self.holder.pid}", "--mount", *before], **popen)

    def fill(self):
        """Takes all of the instances' room and inodes."""
        (filler := self.inside / "instances/.filler").mkdir()
        with pytest.raises(OSError, match="No space"):
            (filler / "large").write_bytes(bytes(24 << 20))
        with pytest.raises(OSError, match="No space"):
            for number in range(64):
                (filler / str(number)).touch()

    def free(self):
        shutil.rmtree(self.inside / "instances/.filler")


@pytest.fixture
def small(guest, tmp_path):
    commands = SmallHome(guest, tmp_path)
    yield commands
    commands.remove_all()


def status_of(docker, name):
    return docker("ps", "-a", "--filter", f"name=^{name}$", "--format={{.Status}}")


def test_full_disk_costs_no_status_and_stops_no_command(small):
    on_signal = "trap 'exit 0' USR1; echo ready; while :; do busybox sleep 0.02; done"
    for name, options in ("fine", []), ("again", ["--restart=always"]), ("stopped", ["--restart=always"]):
        small("run", "-d", "--name", name, *QUIET, *options, "tools", "dash", "-c", on_signal)
        small.await_log(name, "ready")
    small("create", "--name=unused", "tools", *SLEEP)
    small.fill()
    small.refuse("create", "tools", *SLEEP, cause="No space left")
    small("kill", "-s", "USR1", "again")
    small.await_log("again", "ready", 2)
    assert small.inspect("again")["RestartCount"] == 1
    small("kill", "-s", "USR1", "fine")
    assert small("wait", "fine") == "0"
    small("stop", "stopped")
    assert [status_of(small, it).split(")")[0] for it in ("fine", "stopped")] == ["Exited (0", "Exited (143"]
    assert small("rm", "unused") == "unused"


def test_log_says_where_a_full_disk_cost_it_lines(small):
    script = "echo ready; read _; busybox seq 5000; read _; echo after; read _; busybox seq 5000"
    small("create", "-i", "--name=a", *QUIET, "tools", "dash", "-c", script)
    process = small.start("start", "-i", "a", stdin=subprocess.PIPE, bufsize=0)

    def step(last_words):
        process.stdin.write(b"\n")
        process.expect(last_words)
        return small.attempt("logs", "a", stderr=subprocess.STDOUT).stdout

    process.expect("ready")
    follower = small.start("logs", "-f", "a", stderr=subprocess.STDOUT)
    follower.expect("ready\n")
    small.fill()
    kept, marker = re.fullmatch(rf"ready\n([\d\n]+)({LOST}, from \S+ on: No space .*\n)", step("5000\n")).groups()
    assert kept == "".join(f"{number + 1}\n" for number in range(kept.count("\n")))
    small.free()
    assert step("after\n") == f"ready\n{kept}{marker}after\n"
    assert follower.expect("after\n") == f"{kept}{marker}after\n"
    small.fill()
    step("5000\n")
    assert process.finish().status == 0
    assert small.attempt("logs", "a").stderr.count(LOST) == follower.finish().stdout.count(LOST) + 1 == 2


def test_images_and_volumes_may_have_file_systems_of_their_own(small):
    small("tag", "tools", "other")
    small("run", "--name=a", "-v", "v:/d:size=16m", "other", "dash", "-c", "echo more >>/d/f; busybox cat /d/f")
    small("rmi", "tools", "other")
    assert small("start", "-a", "a") == "more\nmore"
    small("rm", "a")
    assert [it for it in (small.inside / "images").rglob("*") if it.is_file()] == []


def test_damaged_byte_in_a_log_costs_one_line(docker, tools):
    docker("run", "--name=a", *QUIET, tools, "busybox", "seq", "100", "999")
    docker("wait", "a")
    [log] = (docker.home / "instances/a").glob("log.*")
    log.write_bytes(log.read_bytes().replace(b"500\n", b"5x0\n"))
    docker("start", "-a", "a")
    result, lines = docker.attempt("logs", "a"), [str(number) for number in range(100, 1000)]
    assert result.stdout.split() == [line for line in lines if line != "500"] + lines
    assert result.stderr == f"{LOST}: its file is damaged\n"
    assert docker("logs", "--tail=1", "a") == "999"


@pytest.fixture
def released(docker, tools):
    """An instance as the first release left it."""
    shutil.copytree(ROOT / "tests/released/instance-1", folder := docker.home / "instances/old")
    shutil.copy(docker.home / f"images/{tools}:latest.image", folder / "image")
    docker("volume", "create", "-osize=16m", "data")
    return folder


def test_instance_of_the_first_release_opens_whole(docker, released):
    state = docker.state("bcb81e")
    assert (state["ExitCode"], state["FinishedAt"]) == (3, "2026-12-31T06:28:08.077446093Z")
    assert docker.attempt("start", "-a", "old").status == 3
    logs = docker.attempt("logs", "old")
    assert (logs.stdout, logs.stderr) == ("one\nthree\n" * 2, "two\n" * 2)
    assert docker.attempt("logs", "--until=2026-12-31T06:28:08", "old").stdout.startswith("one\n")


def test_damaged_log_of_the_first_release_keeps_its_later_lines(docker, released):
    (released / "log.1").write_bytes(b"x" + (released / "log.1").read_bytes()[1:])
    assert docker.attempt("start", "-a", "old").status == 3
    logs = docker.attempt("logs", "old")
    assert (logs.stdout, logs.stderr) == ("three\none\nthree\n", f"{LOST}: its file is damaged\ntwo\ntwo\n")


@pytest.mark.parametrize("damage", ["emptied", "removed", "changed"])
def test_damaged_state_of_a_running_instance_is_mended(docker, tools, damage):
    docker("run", "-d", "--name=a", *QUIET, tools, *SLEEP)
    before, path = docker.state("a"), docker.home / "instances/a/state.json"

    def spoil():
        path.write_text(path.read_text().replace('"status": 0', '"status": 8') if damage == "changed" else "")
        if damage == "removed":
            path.unlink()

    spoil()
    assert docker.state("a") == before
    assert json.loads(path.read_text())["guest"]["pid"] == before["Pid"]
    spoil()
    docker("stop", "a")
    assert docker("wait", "a") == "143"


@pytest.mark.parametrize("command", ["stop", "restart"])
def test_interrupted_command_is_seen_through(docker, tools, command):
    deaf = "trap 'echo asked' TERM; echo ready; while :; do read line; done"
    docker("run", "-di", "--name=a", "--restart=always", *QUIET, tools, "dash", "-c", deaf)
    docker.await_log("a", "ready")
    interrupted = docker.start(command, "-t2", "a", start_new_session=True)
    docker.await_log("a", "asked")
    os.killpg(interrupted.pid, signal.SIGINT)
    interrupted.finish()
    if command == "restart":
        docker.await_log("a", "ready", 2)
    wait_until(lambda: docker.names() == (["a"] if command == "restart" else []), "the command's effect")


@pytest.mark.parametrize("command", ["create", "run"])
def test_start_refuses_a_volume_that_has_gone(docker, linux, tools, command):
    docker(command, "--name=a", "-v", "v:/d:size=16m", tools, "busybox", "true")
    docker("wait", "a")
    linux.volume("v").rename(docker.home / "away")
    for _ in range(2):
        docker.refuse("start", "a", cause="the volume 'v' has gone")
    assert docker("volume", "ls", "-q") == ""
    (docker.home / "away").rename(linux.volume("v"))
    docker("start", "-a", "a")


def test_busy_volume_is_named_as_it_was_typed(linux, docker, tools):
    docker("volume", "create", "-o", "size=16m", "v")
    message = f"solo5-nabla: the volume 'v' is in use by process {os.getpid()}, which can't share it; stop that first\n"
    with linux.volume("v").open("r+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        for options in [], ["-d"]:
            docker.refuse("run", *options, "-v", "v:/d", tools, "busybox", "true", cause=message)


def test_output_that_is_lost_fails_the_command(docker, tools):
    with open("/dev/full", "w") as full:
        for words in (tools, "dash", "-c", "echo lost; true"), (image("hello"),):
            docker.refuse("run", "--label=any", *words, stdout=full, cause="can't write the output: No space", status=1)
        docker("run", "-d", "--name=a", tools, *SLEEP)
        docker.refuse("exec", "a", "dash", "-c", "echo lost", stdout=full, cause="can't write the output: No space")


def test_output_to_a_file_is_logged_too(docker, tools, tmp_path):
    (tmp_path / "in").write_text("passed\n")
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as out:
        assert (
            docker.attempt(
                "run", "--name=a", tools, "dash", "-c", "busybox cat; exit 7", stdin=source, stdout=out
            ).status
            == 7
        )
    assert ((tmp_path / "out").read_text(), docker.attempt("logs", "a").stdout) == ("passed\n", "passed\n")


@pytest.mark.parametrize("command", ["inspect", "wait", "rm", "volume rm", "rmi"])
def test_work_grows_no_faster_than_the_names_given(images, tools, tmp_path, command):
    def files_opened(count):
        docker = Commands(Guests(), home := tmp_path / str(count))
        names = [f"{number:03}abc" for number in range(count)]
        for folder in "volumes", "images":
            (home / folder).mkdir(parents=True)
        for name in names:
            (home / f"instances/x{name}").mkdir(parents=True)
            record = {"version": 1, "id": name, "words": ["/a.nabla"]}
            (home / f"instances/x{name}/record.json").write_text(json.dumps(record))
            (home / f"volumes/{name}.ext4").touch()
            os.link(images.folder / f"images/{tools}:latest.image", home / f"images/{name}:latest.image")
        docker(*command.split(), *names, before=["strace", "-f", "-o", home / "trace", "--trace=%file"])
        return (home / "trace").read_text().count("\n")

    assert files_opened(60) <= 4 * files_opened(15)
