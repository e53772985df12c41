"""`rename`, `pause`, health checks and `events`."""

import json

from framework.archives import Layout, base
from framework.guest import wait_until
from framework.instances import Commands
from framework.process import forks, status

SLEEP = ("busybox", "sleep", "1000")
QUICKLY = "--health-interval=10ms"


def health(docker, name, wanted):
    return wait_until(lambda: (it := docker.state(name)["Health"])["Status"] == wanted and it, wanted)


def test_renamed_instance_is_still_removed_at_its_end(docker, tools):
    docker("run", "-d", "--rm", "--name=a", tools, *SLEEP)
    docker("rename", "a", "b")
    docker("create", "--name=a", tools, *SLEEP)
    docker.refuse("rename", "b", "a", cause="already in use")
    docker.refuse("rename", "b", "../c", cause="is no name")
    assert docker.names() == ["b"]
    docker("kill", "b")
    wait_until(lambda: [it.name for it in (docker.home / "instances").iterdir()] == ["a"], "the removal of b")


def test_pause_stops_every_process_until_unpause_or_stop(docker, tools):
    docker("run", "-d", "--name=a", tools, "dash", "-c", "(busybox sleep 1000 &); (echo up; busybox sleep 1000) & wait")
    docker.await_log("a", "up")
    first = docker.state("a")["Pid"]

    def are_stopped():
        assert len(forks(first)) >= 2
        return {status(pid)["State"][0] == "T" for pid in [first, *forks(first)]}

    docker("pause", "a")
    assert are_stopped() == {True}
    assert docker.state("a")["Paused"] and docker("ps", "-f", "status=paused", "--format={{.Status}}").endswith(
        "(Paused)"
    )
    docker.refuse("exec", "a", "dash", cause="a is paused")
    docker.refuse("pause", "a", cause="a is paused")
    docker("unpause", "a")
    assert are_stopped() == {False} and docker("exec", "a", "busybox", "echo", "on") == "on"
    docker.refuse("unpause", "a", cause="not paused")
    docker("pause", "a")
    docker("stop", "-t-1", "a")
    assert docker.state("a")["ExitCode"] == 143


def test_health_follows_the_images_check_and_the_flags(guest, tmp_path):
    docker, layout = Commands(guest, tmp_path / "home"), Layout(tmp_path / "layout")
    check = {"Test": ["CMD", "busybox", "cat", "/well"], "Interval": 10**7, "Retries": 2}
    docker.attempt("load", layout.finish(layout.image(base(), Cmd=SLEEP, Healthcheck=check)))
    try:
        docker("run", "-d", "--name=a", "app")
        sick = health(docker, "a", "unhealthy")
        assert sick["FailingStreak"] >= 2 and sick["Log"][-1]["ExitCode"] == 1 and "/well" in sick["Log"][-1]["Output"]
        docker("exec", "a", "busybox", "sh", "-c", "echo fine >/new; busybox mv /new /well")
        assert health(docker, "a", "healthy")["Log"][-1]["Output"] == "fine\n"
        assert docker("ps", "-f", "health=healthy", "--format={{.Status}}").endswith("(healthy)")

        docker("run", "-d", "--name=b", "--health-start-period=1h", "--health-start-interval=1ms", "app")
        wait_until(lambda: len(docker.state("b")["Health"]["Log"]) > 2, "three checks")
        assert health(docker, "b", "starting")["FailingStreak"] == 0
        docker("run", "-d", "--name=c", "--no-healthcheck", "app")
        assert docker.names("-f", "health=none") == ["c"]
    finally:
        docker.remove_all()
    wait_until(lambda: not docker.processes(), "the checkers' end")


def test_only_the_start_of_a_checks_output_is_kept(docker, linux):
    image = linux.build("busybox", "/bin/dash", copy={"/bin/sh": "/bin/dash"})
    docker("run", "-d", "--name=a", "--health-cmd=busybox yes | busybox head -c 100000", QUICKLY, image, *SLEEP)
    wait_until(lambda: len(docker.state("a")["Health"]["Log"]) > 1, "two checks")
    assert {(it["ExitCode"], it["Output"]) for it in docker.state("a")["Health"]["Log"]} == {(0, "y\n" * 2048)}


def test_check_that_takes_too_long_fails(docker, linux):
    image = linux.build("busybox", "/bin/dash", copy={"/bin/sh": "/bin/dash"})
    slow = ["--health-cmd=busybox sleep 1000", "--health-timeout=50ms", "--health-retries=1", QUICKLY]
    docker("run", "-d", "--name=a", *slow, image, *SLEEP)
    assert health(docker, "a", "unhealthy")["Log"][-1]["Output"] == "Health check exceeded timeout (50ms)"
    docker.refuse("run", QUICKLY, image, *SLEEP, cause="add --health-cmd")
    docker.refuse("run", *slow, "--no-fork", image, *SLEEP, cause="can't fork")


def test_events_tell_an_instances_life(docker, tools):
    docker("create", "--name=other", tools, *SLEEP)
    watcher = docker.start("events", "--since=1h", "-f", "label=mine")
    identity = docker("run", "-d", "--name=a", "-l", "mine=\x1b", tools, *SLEEP)
    watcher.expect(f"container start {identity} (image={tools}, mine=")
    # A full file is put aside at the next event.
    with (docker.home / "events.v1").open("a") as file:
        file.write("x" * (1 << 20))
    docker("rename", "a", "b")
    docker("stop", "b")
    docker("rm", "b")
    watcher.expect("container destroy")
    events = list(
        map(json.loads, docker("events", "--until=0s", "-f", f"container={identity}", "--format=json").split("\n"))
    )
    assert [it["Action"] for it in events] == ["create", "start", "rename", "kill", "die", "stop", "destroy"]
    assert events[4]["Actor"]["Attributes"] == {"exitCode": "143", "image": tools, "mine": "\x1b", "name": "b"}
    assert (docker.home / "events.v1").stat().st_size < 1 << 20
