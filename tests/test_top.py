"""`top` lists an instance's processes, as Docker's does."""

import re

from framework.guest import wait_until


def rows(docker, *words):
    return [re.split(r" {3,}", line) for line in docker("top", *words).splitlines()]


def test_processes_are_listed_in_the_columns_of_ps(docker, tools):
    script = "busybox sleep 1000 & echo up; wait"
    docker("run", "-d", "--name=a", tools, "dash", "-c", script)
    docker.await_log("a", "up")
    docker("exec", "-d", "--user=nobody", "a", "busybox", "sleep", "999")
    wait_until(lambda: "busybox sleep 1000\n" in docker("top", "a"), "the child")

    headings, *listed = rows(docker, "a")
    assert headings == ["UID", "PID", "PPID", "C", "STIME", "TTY", "TIME", "CMD"]
    assert [(it[0], it[2], it[-1]) for it in listed] == [
        ("root", "0", f"dash -c {script}"),
        ("root", "1", "busybox sleep 1000"),
        ("nobody", "0", "busybox sleep 999"),
    ]
    assert re.fullmatch(r"\d\d:\d\d", listed[0][4]) and re.fullmatch(r"00:00:\d\d", listed[0][6])
    assert rows(docker, "a", "-eo", "pid,comm")[:2] == [["PID", "COMMAND"], ["1", "dash"]]
    assert int(dict(zip(*rows(docker, "a", "aux")[:2], strict=True))["RSS"]) > 0

    docker.refuse("top", "a", "-o", "colour", cause="expected some of user, uid, pid")
    docker.refuse("top", "a", "--forest", cause="no option of ps")
    docker("pause", "a")
    docker.refuse("top", "a", cause="paused")
    docker("kill", "a")
    docker.refuse("top", "a", cause="not running")


def test_guest_without_fork_is_its_one_process_on_the_host(docker, tools):
    docker("run", "-d", "--name=a", "--no-fork", "--user=7", tools, "busybox", "sleep", "1000")
    pid = str(docker.state("a")["Pid"])
    assert rows(docker, "a", "-o", "uid,pid,args")[1:] == [["7", pid, "busybox sleep 1000"]]
