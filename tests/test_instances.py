"""Instances are started, stopped and removed as Docker's containers are."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from framework.guest import KERNEL, image, wait_until
from framework.process import status

SLEEP = ("busybox", "sleep", "1000")
SPIN = ("dash", "-c", "echo ready; while :; do :; done")
# With -i, it waits for signals.
TRAPS = "trap 'echo usr1' USR1; trap 'echo bye; exit 3' TERM; echo ready; while :; do read line; done"


@pytest.fixture(params=["image", "tour.nabla", "tour.spt", "tour.hvt"])
def kind(request, tools):
    """The words that make a guest of each kind idle, and those that make it end with status 7."""
    if request.param == "image":
        return (tools, "dash", "-c", f"echo ready; exec {' '.join(SLEEP)}"), (tools, "dash", "-c", "exit 7")
    return (image(request.param), "idle"), (image(request.param), "exit 7")


def test_life_of_an_instance(docker, kind):
    idle, failing = kind
    identity = docker("run", "-d", "--name", "one", *idle)
    assert re.fullmatch("[0-9a-f]{64}", identity)
    docker.await_log("one", "ready")
    heading, row = (re.split("   +", line) for line in docker("ps").splitlines())
    assert heading == ["CONTAINER ID", "IMAGE", "COMMAND", "CREATED", "STATUS", "PORTS", "NAMES"]
    assert (row[0], row[1], row[4][:3], row[-1]) == (identity[:12], str(idle[0]), "Up ", "one")
    assert status(docker.state("one")["Pid"])["Seccomp"] == "2"
    docker.refuse("rm", "one", cause="one is running")
    docker.refuse("run", "-d", "--name", "one", *idle, cause="already in use", status=125 if "dash" in idle else 1)

    assert docker("stop", identity[:5]) == identity[:5]
    assert docker.names() == []
    assert docker("ps", "-a", "--format", "{{.Status}}").startswith("Exited (143) ")
    assert [docker(command, "one") for command in ("stop", "start", "start")] == ["one"] * 3
    docker.await_log("one", "ready", 2)
    first = docker.state("one")["Pid"]
    assert docker("restart", "one") == "one"
    assert docker.state("one")["Pid"] not in (0, first)
    assert docker("kill", "one") == "one"
    docker.refuse("kill", "one", cause="not running")

    docker("run", "-d", "--name=two", *failing)
    assert docker("wait", "one", "two") == "137\n7"
    assert docker.attempt("start", "-a", "two").status == 7
    result = docker.attempt("rm", "one", "absent", "two")
    assert (result.status, result.stdout) == (1, "one\ntwo\n")
    assert "No such container: absent" in result.stderr
    assert (docker("rm", "-f", "one"), os.listdir(docker.home / "instances")) == ("", [])


def test_stop_asks_first_and_kill_sends_any_signal(docker, tools):
    docker("run", "-di", "--name=a", tools, "dash", "-c", TRAPS)
    docker.await_log("a", "ready")
    docker("kill", "-s", "usr1", "a")
    docker.await_log("a", "usr1")
    docker("stop", "-t", "-1", "a")
    assert (docker("logs", "a"), docker("wait", "a")) == ("ready\nusr1\nbye", "3")


def test_guest_that_spins_is_stopped(docker, tools):
    deaf = (*SPIN[:2], f"trap '' TERM; {SPIN[2]}")
    for name, options, command in [
        ("plain", [], SPIN),
        ("deaf", ["--stop-timeout=1"], deaf),
        ("other", ["--stop-signal", "SIGHUP"], deaf),
    ]:
        docker("run", "-d", "--name", name, *options, tools, *command)
        docker.await_log(name, "ready")
    began = time.monotonic()
    assert docker("stop", "plain", "deaf", "other") == "plain\ndeaf\nother"
    assert time.monotonic() - began >= 1
    assert docker("wait", "plain", "deaf", "other") == "143\n137\n129"


def test_background_guest_holds_nothing_of_its_callers(docker, tools):
    reader, writer = os.pipe()
    caller = docker.start("run", "-d", "--name=a", tools, *SPIN, pass_fds=[writer], before=["nohup", "setsid"])
    os.close(writer)
    assert (caller.finish().status, os.read(reader, 1)) == (0, b"")
    os.close(reader)
    docker.await_log("a", "ready")
    assert os.getsid(docker.state("a")["Pid"]) not in (caller.pid, os.getsid(0))
    docker("kill", "--signal=HUP", "a")
    assert docker("wait", "a") == "129"


def test_relaying_command_passes_on_signals_but_not_one_that_nohup_ignores(docker, tools):
    script = "trap 'echo usr1' USR1; echo ready; while :; do busybox sleep 0.02; done"
    process = docker.start("run", "-t", "--init", tools, "dash", "-c", script, before=["nohup"])
    process.expect("ready")
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGUSR1)
    process.expect("usr1")
    process.terminate()
    assert process.finish().status == 143


def test_in_the_foreground_the_callers_process_is_the_guest(docker, tools, tmp_path):
    script = "echo ready; read line; echo $line >&2; exit 7"
    process = docker.start("run", "--name=a", tools, "dash", "-c", script, stdin=subprocess.PIPE)
    process.expect("ready\n")
    assert (docker.state("a")["Pid"], status(process.pid)["Seccomp"]) == (process.pid, "2")
    process.stdin.write(b"typed\n")
    process.stdin.flush()
    # Before Linux 6.15 the status can be seen only until the caller has waited.
    assert docker("wait", "a") == "7"
    result, logs = process.finish(), docker.attempt("logs", "a")
    assert (result.status, result.stderr, logs.stdout, logs.stderr) == (7, "typed\n", "ready\n", "typed\n")

    with open(tmp_path / "output", "w") as output:
        docker.start("run", "--name=b", tools, "busybox", "seq", "100000", stdout=output).wait()
        assert (tmp_path / "output").read_text().endswith("\n100000\n")


@pytest.mark.skipif(KERNEL < (6, 15), reason="Linux keeps no status this long")
def test_status_is_kept_after_the_caller_has_waited(docker, tools):
    process = docker.start("run", "--name=a", tools, "dash", "-c", "echo ready; read l; exit 7", stdin=subprocess.PIPE)
    process.expect("ready")
    monitor = docker.state("a")["MonitorPid"]
    os.kill(monitor, signal.SIGSTOP)
    process.stdin.close()
    process.wait()
    os.kill(monitor, signal.SIGCONT)
    assert docker("wait", "a") == "7"


def test_run_without_a_name_or_with_rm_leaves_nothing(docker, tools):
    assert docker("run", "--rm", "-i", tools, "busybox", "echo", "plain") == "plain"
    assert not (docker.home / "instances").exists()
    for _ in range(3):
        assert docker("run", "--rm", "--name=a", tools, "busybox", "echo", "named") == "named"
    docker("run", "-d", "--rm", "--name=a", tools, *SLEEP)
    docker("restart", "a")
    waiting = docker.start("wait", "a")
    wait_until(lambda: "unix_stream" in open(f"/proc/{waiting.pid}/wchan").read(), "wait to connect")  # noqa: SIM115
    docker("stop", "a")
    assert (waiting.finish().stdout, os.listdir(docker.home / "instances")) == ("143\n", [])


def test_input_and_output_pass_whole(docker, tools, tmp_path):
    data = os.urandom(3 << 20)
    (tmp_path / "data").write_bytes(data)
    docker("create", "-i", "--name=a", "--mpk=off", tools, "busybox", "cat")
    assert docker.state("a")["Status"] == "created"
    with open(tmp_path / "data") as source:
        assert docker.start("start", "-ai", "a", stdin=source).communicate() == (data, b"")
    assert docker.start("logs", "a").communicate() == (data, b"")


def test_attach_joins_and_leaves_a_background_guest(docker, tools):
    docker("run", "-di", "--name=a", tools, "busybox", "cat")
    for line, options in [("first\n", ["--sig-proxy=false"]), ("second\n", [])]:
        attached = docker.start("attach", *options, "a", stdin=subprocess.PIPE)
        attached.stdin.write(line.encode())
        attached.stdin.close()
        assert attached.expect(line).endswith(line)
        attached.terminate()
        assert attached.wait() == (0 if options else 143)
    docker.refuse("attach", "a", cause="not running")


def test_restart_policies(docker, tools):
    for name, policy, code in [("twice", "on-failure:2", 5), ("fine", "on-failure", 0), ("loop", "always", 0)]:
        docker("run", "-d", "--name", name, "--restart", policy, tools, "dash", "-c", f"echo ran; exit {code}")
    docker.await_log("loop", "ran", 3)
    wait_until(lambda: docker.names() == ["loop"], "the others to end")
    wait_until(lambda: docker("ps", "--format={{.Status}}").startswith("Restarting (0)"), "a pause")
    docker("stop", "loop")
    assert [(docker("logs", it), docker.inspect(it)["RestartCount"]) for it in ("twice", "fine")] == [
        ("ran\nran\nran", 2),
        ("ran", 0),
    ]
    assert (docker.names(), docker.processes()) == ([], set())


def test_only_the_user_keeps_a_guest_from_restarting(docker, tools):
    for policy in "always", "unless-stopped":
        docker("run", "-d", "--name", policy, "--restart", policy, tools, *SLEEP)
        os.kill(first := docker.state(policy)["Pid"], signal.SIGKILL)
        wait_until(lambda: docker.state(policy)["Pid"] not in (0, first), "a restart")  # noqa: B023
        # As when the host shuts down.
        os.kill(docker.state(policy)["MonitorPid"], signal.SIGTERM)
    wait_until(lambda: docker.names() == [], "their end")
    assert sorted(docker("start", "--boot").split()) == ["always", "unless-stopped"]
    docker("kill", "always", "unless-stopped")
    assert (docker.names(), docker("start", "--boot")) == ([], "always")


def test_start_runs_what_run_was_given(docker, tools, tmp_path):
    settings = tmp_path / "env"
    settings.write_bytes("\ufeffSPACED=a b \r\nQUOTED=\"é\"='='\r\n".encode())
    shutil.copy(docker.home / "images" / f"{tools}:latest.image", docker.home / "images" / "doomed:latest.image")
    options = ["--env-file=env", "-e", "PASSED", "-e", b"RAW=\xff", "-eUNSET", "-h", "box", "-w/srv", "-u", "nobody"]
    script = 'printf "%s|" "$SPACED" "$QUOTED" "$PASSED" "$RAW" "${UNSET-no}" "$HOSTNAME" "$PWD" "$1"; busybox id -un'
    environment = docker.popen["env"]
    words = ["create", "--name=a", *options, "--entrypoint", "dash", "doomed", "-c", script, "-", b"-d \xfe"]
    docker(*words, cwd=tmp_path, env={**environment, "PASSED": "then"})
    settings.unlink()
    docker("rmi", "doomed")
    later = docker.start("start", "-a", "a", env={**environment, "PASSED": "now", "UNSET": "now"})
    assert later.communicate()[0] == "a b |\"é\"='='|then|".encode() + b"\xff|no|box|/srv|-d \xfe|nobody\n"


def test_relative_paths_are_those_of_run(docker, disk, tmp_path):
    storage = disk(512)
    shutil.copy(image("tour-disk"), tmp_path / "guest")
    docker("run", "-d", "--name=a", "--block:storage=disk.img", "./guest", "increment", cwd=tmp_path)
    assert docker("wait", "a") == "0"
    docker("start", "-a", "a")
    assert storage.read_bytes() == b"\2" * 512
    storage.unlink()
    docker.refuse("start", "a", cause="disk.img")
    assert "disk.img" in docker.state("a")["Error"]


def test_relative_paths_name_nothing_once_the_folder_of_run_has_moved(docker, tools, tmp_path):
    (project := tmp_path / "project").mkdir()
    (tmp_path / "file").touch()
    listing = (tools, "busybox", "ls", "/app")
    docker("create", "--name=relative", "-v", ".:/app:ro", *listing, cwd=project)
    docker("create", "--name=absolute", "-v", f"{tmp_path}:/app:ro", "-v", "new:/data", *listing, cwd=project)
    project.rename(tmp_path / "moved")
    docker.refuse("start", "-a", "relative", cause="the working folder is gone")
    assert "file" in docker("start", "-a", "absolute").split()
    (tmp_path / "moved").rename(project)
    assert docker("start", "-a", "relative") == ""


def test_start_needs_neither_the_folder_nor_the_variables_of_run(docker, tools, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "variables").write_text("A=file\nB\n")
    environment = {**docker.popen["env"], "B": "then", "C": "then"}
    words = ("--env-file=variables", "-eC", "-eD", tools, "dash", "-c", "echo $A $B $C ${D-unset}")
    docker("create", "--name=a", "--mpk=off", *words, cwd=project, env=environment)
    shutil.rmtree(project)
    later = {**environment, "B": "now", "C": "now", "D": "now", "SOLO5_NABLA_HOME": docker.home.name}
    assert docker("start", "-a", "a", cwd=docker.home.parent, env=later) == "file then then unset"


def test_inherited_network_device_reaches_a_background_guest(docker, wire):
    docker("run", "-d", "--name=a", f"--net:service=@{wire[1]}", image("tour-net"), "idle", pass_fds=[wire[1]])
    docker.await_log("a", "ready")
    assert os.stat(f"/proc/{docker.state('a')['Pid']}/fd/3").st_ino == os.fstat(wire[1]).st_ino


def test_memory_limit_of_0_means_none(docker, tools):
    total = docker("run", "--name=a", "-m", "0", tools, "busybox", "grep", "MemTotal", "/proc/meminfo")
    assert int(total.split()[1]) << 10 >= os.sysconf("SC_PHYS_PAGES") * 4096
    assert docker.inspect("a")["HostConfig"]["Memory"] == 0
    for name in "tour.nabla", "tour.spt", "tour.hvt":
        assert docker("run", "--memory=0", image(name), "say", "fine") == "fine"


@pytest.mark.parametrize("mode", ["-d", "-t", "--label=in-place"])
def test_failed_set_up_fails_the_command_and_leaves_nothing(docker, mode, tmp_path):
    words = ["run", mode, "--name=a", f"--cidfile={tmp_path}/id", image("tour-disk")]
    docker.refuse(*words, cause="needs a block device named 'storage'", status=1)
    assert (docker.names("-a"), os.listdir(tmp_path)) == ([], [])


@pytest.mark.parametrize("mode", ["--rm", "-d"])
def test_status_tells_a_failed_set_up_from_a_bad_command(docker, tools, mode, tmp_path):
    docker.refuse("run", mode, "-u", "absent", tools, *SLEEP, cause="no 'absent'", status=125)
    docker.refuse("run", mode, "-m", "1", image("hello"), cause="from 6m", status=1)
    docker.refuse("run", mode, "--gpus", "2", image("hello"), cause="no such option", status=1)
    docker.refuse("run", mode, "--frob", tools, "/bin/dash", cause="no such option", status=125)
    docker.refuse("run", mode, "absent.nabla", cause="can't open", status=1)
    shared = ("run", mode, "-v", f"{tmp_path}:/shared", "-w", "/shared", tools)
    (tmp_path / "script").write_text("#!/bin/dash\n")
    for command, wanted in ("absent", 127), ("./absent", 127), ("/etc/passwd", 126), ("./script", 126):
        docker.refuse(*shared, command, cause=command, status=wanted)
    assert docker.names("-a") == []
    (tmp_path / "script").chmod(0o755)
    docker(*shared, "./script")


def test_failure_inside_the_guest_fails_a_start_in_the_background(docker, tools):
    docker("run", "-v", "v:/v", tools, "dash", "-c", "echo text >/v/text; busybox chmod 700 /v/text")
    detached = ("run", "-d", "--restart=always", "-v", "v:/v", "-v", "/anonymous")
    docker.refuse(*detached, tools, "/v/absent", cause="/v/absent, or its interpreter", status=127)
    docker.refuse(*detached, "--no-fork", tools, "absent", cause="absent, or its interpreter", status=127)
    docker.refuse(*detached, tools, "/v/text", cause="no x86-64 Linux program", status=126)
    docker.refuse(*detached, "-u", "1", tools, "/v/text", cause="may not be executed", status=126)
    docker.refuse(*detached, "-w", "/v/text", tools, *SLEEP, cause="/v/text", status=125)
    assert (docker.names("-a"), docker("volume", "ls", "-q")) == ([], "v")
    docker("create", "--name=a", tools, "absent")
    docker.refuse("start", "a", cause="absent, or its interpreter")
    docker("run", "-d", "--name=b", tools, "dash", "-c", "exit 127")
    assert docker("wait", "a", "b").split() == ["127", "127"]


def test_bad_command_line_is_refused(docker, tools):
    for options, cause in [
        (["--name", "../a"], "letters, digits"),
        (["--name", "a\x1b[2J"], "letters, digits"),
        (["--name", "a" * 256], "up to 255"),
        (["--restart=sometimes"], "on-failure"),
        (["--rm", "--restart=always"], "conflict"),
        (["-l", "=x"], "KEY=VALUE"),
        (["--log-opt", "max-size=0"], "from 1k"),
        (["--stop-signal=SIGFROB"], "a signal"),
        (["-d", "-m", "5m"], "from 6m"),
        (["-dx"], "no such option"),
        (["-it"], "not a TTY"),
        (["--cidfile=/"], "can't make /"),
    ]:
        docker.refuse("run", *options, tools, *SLEEP, cause=cause)
    docker.refuse("run", "-d", "--pull=never", "absent", cause="no image has that name")
    for words, cause in [
        (["stop"], "<INSTANCE>"),
        (["ps", "--\x1b[2J"], "unexpected argument"),
        (["ps", "-f", "colour=red"], "expected id, name"),
        (["ps", "--format", "{{.Names"], "--format"),
        (["logs", "--tail=x", "a"], "a number"),
        (["logs", ".."], "No such container"),
        (["kill", "-s", "0", "a"], "a signal"),
        (["start", ""], "No such container"),
    ]:
        docker.refuse(*words, cause=cause)
    assert json.loads(docker("ps", "-a", "--json")) == []


def test_dockers_flags_reach_the_guest(docker, tools, tmp_path):
    (tmp_path / "a,b").write_text("shared\n")
    flags = ["--net", "none", "--platform=linux/amd64", "--group-add=44", "--shm-size=1m"]
    flags += ["--mount", f'type=bind,"src={tmp_path}/a,b",dst=/file,readonly']
    flags += ["--mount=type=tmpfs,target=/small,tmpfs-size=8k,tmpfs-mode=700", "--mount=target=/own"]
    docker("run", "-d", "--name=a", *flags, tools, *SLEEP)
    look = "id -G; cat /file; stat -fc%b /dev/shm /small; stat -c%a /dev/shm /small; ls /sys/class/net"
    shown = docker("exec", "-u", "7:8", "a", "busybox", "sh", "-c", look)
    assert shown.split() == ["8", "44", "shared", "256", "2", "1777", "700", "lo"]
    assert [(it["Type"], it["RW"]) for it in docker.inspect("a")["Mounts"]] == [("bind", False), ("volume", True)]
    docker.refuse("run", f"--mount=type=bind,src={tmp_path}/absent,dst=/a", tools, cause="absent doesn't exist")
