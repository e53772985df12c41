"""How many CPUs a guest gets, what holds it to them, and what it and the host's tools are told."""

import errno
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from framework.guest import BUILD, KERNEL, ROOT, host_has_keys, image, wait_until
from framework.oci import Runtime
from framework.process import descendants, forks

BUSY = BUILD / "tests/linux/guest/busy"
SLEEP = ("busybox", "sleep", "1000")
ALLOWED = sorted(os.sched_getaffinity(0))
TWO = ALLOWED[:2]
KEYS_ALLOW_CORES = not host_has_keys() or KERNEL >= (6, 12)

needs_two = pytest.mark.skipif(len(ALLOWED) < 2, reason="the host gives us one CPU")
needs_cores = pytest.mark.skipif(len(ALLOWED) < 2 or not KEYS_ALLOW_CORES, reason="threads get one core on this host")


def on(cpus):
    """For `Popen`."""
    return {"preexec_fn": lambda: os.sched_setaffinity(0, cpus)}


@needs_two
@pytest.mark.parametrize(
    ("host", "options", "count"),
    [
        (2, [], 2),
        (1, [], 1),
        (2, ["--cpus=0", "--cpuset-cpus="], 2),
        (2, ["--cpus=1"], 1),
        (2, ["--cpus", "0.5"], 1),
        (2, ["--cpus=1.01"], 2),
        (2, ["--cpus=2", f"--cpuset-cpus={TWO[-1]}"], 1),
        (2, ["--no-fork"], 1),
    ],
)
def test_guest_has_the_cpus_that_the_host_and_the_flags_leave(docker, tools, host, options, count):
    assert docker("run", *options, tools, "busybox", "nproc", **on(ALLOWED[:host])) == str(count)


@needs_two
def test_guest_that_the_host_keeps_from_forking_has_one_cpu(docker, tools):
    forbidding = [sys.executable, ROOT / "tests/framework/_failing_call.py", 272, errno.EPERM]
    assert docker("run", tools, "busybox", "nproc", before=forbidding) == "1"
    assert "needs user namespaces" in finding(docker, before=forbidding)["detail"]


@needs_two
def test_every_source_names_the_same_cpus(docker, linux):
    files = {
        "devices/system/cpu/online": "0-1",
        "devices/system/cpu/possible": "0-1",
        "devices/system/cpu/present": "0-1",
        "devices/system/cpu/cpu1/topology/core_id": "1",
        "devices/system/cpu/cpu1/topology/thread_siblings": "2",
        "devices/system/cpu/cpu1/topology/core_siblings": "3",
        "devices/system/node/node0/cpu1/topology/core_cpus_list": "1",
        "devices/system/node/node0/cpulist": "0-1",
        "devices/system/node/node0/cpumap": "3",
        "fs/cgroup/cpuset.cpus.effective": "0-1",
        "fs/cgroup/cpu.max": "150000 100000",
    }
    name = linux.build("busybox", "lscpu")

    def run(*command):
        return docker("run", "--cpus=1.5", name, *command)

    assert run("busybox", "cat", *(f"/sys/{it}" for it in files)).splitlines() == [*files.values()]
    assert re.findall(r"cpu\d+", run("busybox", "ls", "/sys/devices/system/cpu")) == ["cpu0", "cpu1"]
    assert docker.attempt("run", "--cpus=2", name, "busybox", "ls", "/sys/devices/system/cpu/cpu2").status == 1
    assert run("lscpu", "--parse=cpu,core,socket,node").splitlines()[-3:] == [
        "# CPU,Core,Socket,Node",
        "0,0,0,0",
        "1,1,0,0",
    ]
    assert re.findall(r"processor\t: (\d+)", run("busybox", "cat", "/proc/cpuinfo")) == ["0", "1"]
    assert "Cpus_allowed:\t3\nCpus_allowed_list:\t0-1\n" in run("busybox", "cat", "/proc/self/status")
    assert " SMP " in run("busybox", "uname", "-v")

    table = run("busybox", "sh", "-c", "busybox sleep 0.1; busybox grep ^cpu /proc/stat")
    names, *columns = zip(*map(str.split, table.splitlines()), strict=True)
    assert names == ("cpu", "cpu0", "cpu1") and int(columns[3][0]) >= 10
    assert all(int(whole) == int(first) + int(second) for whole, first, second in columns)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--cpus=two", "from 0.01 up"),
        ("--cpus=-1", "from 0.01 up"),
        ("--cpus=0.001", "from 0.01 up"),
        (f"--cpus={len(ALLOWED)}.5", f"only {len(ALLOWED)} CPUs available"),
        ("--cpuset-cpus=1-0", "such as 0-3,8"),
        (f"--cpuset-cpus={ALLOWED[-1] + 1}", "not all available"),
        (f"--cpuset-cpus={ALLOWED[0]}-18446744073709551615", "not all available"),
    ],
)
def test_bad_limit_is_refused_and_makes_no_instance(docker, tools, flag, cause):
    docker.refuse("run", flag, tools, *SLEEP, cause=cause)
    docker.refuse("create", flag, tools, *SLEEP, cause=cause)
    assert docker.names("--all") == []


@needs_two
def test_instance_keeps_its_limits_for_every_process_and_start(docker, tools):
    script = "busybox sleep 1000 & echo up; wait"
    docker("create", "--name=a", "--cpus=0.75", f"--cpuset-cpus={TWO[1]}", tools, "dash", "-c", script)
    limits = docker.inspect("a")["HostConfig"]
    assert (limits["NanoCpus"], limits["CpusetCpus"]) == (750_000_000, str(TWO[1]))
    for count, command in enumerate([["start"], ["restart", "-t0"]], 1):
        docker(*command, "a")
        docker.await_log("a", "up", count)
        everyone = [pid := docker.state("a")["Pid"], *descendants(pid)]
        assert len(everyone) > 2 and all(os.sched_getaffinity(it) == {TWO[1]} for it in everyone)
        assert docker("exec", "a", "busybox", "cat", "/sys/fs/cgroup/cpu.max") == "75000 100000"

    docker("kill", "a")
    assert "not all available" in docker.attempt("start", "a", **on(TWO[:1])).stderr
    docker("diff", "a", **on(TWO[:1]))


@needs_two
def test_guests_take_the_cpus_that_fewest_others_have(docker, tools):
    def place(name):
        docker("run", "-d", f"--name={name}", "--cpus=1", tools, *SLEEP, **on(TWO))
        [cpu] = os.sched_getaffinity(docker.state(name)["Pid"])
        return cpu

    places = [place(name) for name in ("aa", "bb", "cc", "dd", "ee", "ff")]
    assert [sorted(places[at : at + 2]) for at in (0, 2, 4)] == [TWO] * 3
    docker("rm", "--force", "aa")
    assert place("gg") == places[0]


@needs_two
def test_unikernel_is_held_to_whole_cpus_only(docker, disk, tap):
    docker.refuse("run", "--cpus=0.5", image("hello"), cause="whole number", status=1)
    devices = f"--net:service={tap().name}", f"--block:storage={disk()}"
    docker("run", "-d", "--name=a", "--cpus=1", *devices, image("kv"))
    assert len(os.sched_getaffinity(docker.state("a")["Pid"])) == 1


@needs_cores
def test_one_cpu_keeps_the_smaller_policy(docker, tools):
    def policy(*options):
        return json.loads(docker("policy", "--json", *options, tools, *SLEEP))["policy"]

    assert [policy(), policy("--cpus=1.5")] == ["linux-cores"] * 2
    assert [policy("--cpus=1"), policy(f"--cpuset-cpus={TWO[0]}")] == ["linux-fork"] * 2
    assert policy("--no-fork") == "linux"


@pytest.mark.parametrize(
    ("cpus", "way"),
    [
        *((0.25, way) for way in ("alone", "threads", "processes", "signals", "forks")),
        pytest.param(1.1, "threads", marks=needs_two),
    ],
)
def test_fraction_of_a_cpu_is_kept(docker, linux, cpus, way):
    """A slow host only helps. The guest may be ahead by what it saved up in 100 ms, and by a few ticks."""
    used, passed = map(int, docker("run", f"--cpus={cpus}", linux.build(BUSY), BUSY, way).split())
    assert 400 <= used <= cpus * (passed + 100) + 30


def test_guest_that_sleeps_off_its_debt_still_ends_at_a_signal(linux):
    process = linux.start(linux.build(BUSY), BUSY, "forever", options=["--cpus=0.1"])
    process.expect("ready")
    process.terminate()
    assert process.finish().status == 128 + signal.SIGTERM


@needs_cores
def test_further_cores_are_paused_and_killed_but_not_counted(docker, linux):
    docker("run", "-d", "--name=a", linux.build(BUSY), BUSY, "forever")
    pid = docker.state("a")["Pid"]
    wait_until(lambda: forks(pid), "a second core")
    assert len(docker("top", "a").splitlines()) == 2

    def states():
        return {Path(f"/proc/{it}/stat").read_text().split()[2] for it in tasks}

    docker("pause", "a")
    tasks = [pid, *forks(pid)]
    assert len(tasks) > 1 and states() == {"T"}
    [row] = json.loads(docker("stats", "--no-stream", "--json"))
    assert row["PIDs"] == "1" and 64 < float(row["MemUsage"].split("MiB")[0]) < 100
    docker("unpause", "a")
    assert "T" not in states()
    docker("kill", "a")
    wait_until(lambda: not any(Path(f"/proc/{it}").exists() for it in tasks), "the cores' end")


def finding(docker, **how):
    return next(it for it in json.loads(docker("doctor", "--json", **how)) if it["check"] == "threads")


@needs_cores
def test_doctor_says_whether_threads_get_several_cores(docker):
    assert finding(docker, **on(TWO))["detail"].endswith("up to 2 cores")
    lacking = finding(docker, **on(TWO[:1]))
    assert lacking["state"] == "lacking" and "one CPU" in lacking["detail"]
    if host_has_keys():
        assert "before Linux 6.12" in finding(docker, before=["setarch", "--uname-2.6"])["detail"]


@pytest.fixture
def engine(engine_host, tmp_path, container_root):
    """The OCI runtime, among cgroups of the test's own."""
    runtime = Runtime(tmp_path, container_root, container_root.with_name("cache"), engine_host.inside)
    yield runtime
    runtime.close()


@needs_two
def test_container_has_the_cpus_of_its_cgroup(engine):
    def count(path, **cpu):
        namespaces = [{"type": kind} for kind in ("pid", "network", "mount", "cgroup")]
        return int(
            engine.shell("nproc", linux={"cgroupsPath": path, "resources": {"cpu": cpu}, "namespaces": namespaces})
        )

    assert count("/a", quota=110_000) == 2
    assert count("/a", quota=50_000, period=50_000) == 1
    assert count("/a", cpus=str(TWO[1])) == 1
    engine.create("true", linux={"cgroupsPath": "/pod", "resources": {"cpu": {"quota": 90_000}}})
    assert count("/pod/a") == 1


@needs_cores
def test_runtime_lists_no_further_cores(oci):
    shutil.copy(f"{BUSY}.static", oci.root / "busy")
    name = oci.start("/busy", "forever")
    pid = oci.state(name)["pid"]
    wait_until(lambda: forks(pid), "a second core")
    oci.must("pause", name)
    tasks = [pid, *forks(pid)]
    assert len(tasks) > 1 and set(json.loads(oci.must("ps", "--format=json", name))) & set(tasks) == {pid}
