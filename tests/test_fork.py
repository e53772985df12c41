"""Several processes in one guest: shells, limits, and deaths. test_linux.py compares the calls with Linux."""

import errno
import itertools
import os
import random
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from framework.guest import BIN, BUILD, PATIENCE, ROOT, wait_until
from framework.images import assert_volume_is_clean
from framework.process import forks, init_of, is_alive, is_asleep, status
from harness.processes import run_times

BROOD, STORM, SEATED = (BUILD / "tests/linux/guest" / name for name in ("brood", "storm", "seated"))
LONG_CODE = BUILD / "tests/linux/guest/long_code"
KEYS = ["off", pytest.param("require", marks=pytest.mark.keys)]
LOST_THE_LOCK = (
    "solo5-nabla: the guest has stopped: one of its processes was killed while it held the lock on their shared state\n"
)
TOOLS = [f"/usr/bin/{name}" for name in ("cat", "head", "seq", "sleep", "sort", "tr", "wc", "yes")]
SCRIPT = r"""
set -e
seq 1000 | sort -r | head -n 2 | tr '\n' ' '
echo "$(echo "$(echo inner) outer") $(seq 100000 | wc -c)"
yes | head -c 300000 | wc -l
(exit 3) || echo "subshell $?"
missing-command 2>/dev/null || echo "missing $?"
sleep 1000 & sleeper=$!
(echo background > file) & wait $!
kill -KILL $sleeper
wait $sleeper 2>/dev/null || echo "killed $?"
(while :; do :; done) & kill -KILL $!
wait $! 2>/dev/null || echo "spinner $?"
cat file - <<END
here $((6 * 7))
END
trap 'echo trapped' USR1
(kill -USR1 $$)
for word in one two; do echo $word; done | while read -r word; do echo "got $word"; done
exec "$@"
"""


@pytest.mark.parametrize(
    ("shell", "keys"),
    [
        (["/bin/busybox", "sh"], "auto"),
        (["/bin/dash"], "off"),
        (["/bin/bash"], "auto"),
        pytest.param(["/bin/dash"], "require", marks=pytest.mark.keys),
    ],
    ids=["busybox", "dash", "bash", "dash-keys"],
)
def test_script_runs_as_on_linux(linux, tmp_path, shell, keys):
    command = [*shell, "-c", SCRIPT, "name", "tr", "a", "b"]
    native = subprocess.run(command, cwd=tmp_path, input="tail", capture_output=True, text=True, timeout=PATIENCE)
    assert (native.returncode, native.stdout[-12:]) == (0, "got two\ntbil")
    image = linux.build("/bin/busybox", "/bin/dash", "/bin/bash", *TOOLS)
    process = linux.start(image, *command, options=[f"--mpk={keys}", "-w", "/work"], stdin=subprocess.PIPE)
    process.stdin.write(b"tail")
    result = process.finish()
    assert (result.status, result.stdout) == (0, native.stdout), result.stderr


def brood(linux, *words, **how):
    return linux.start(linux.build(BROOD), BROOD, *words, **how)


@pytest.mark.parametrize("limit", [2, 40])
def test_fork_loop_meets_the_limit_each_time(linux, limit):
    result = brood(linux, "limit", options=["--pids-limit", str(limit)]).finish()
    assert result.stdout == f"{limit - 1} Resource temporarily unavailable\n" * 2
    assert result.stderr.count("raise --pids-limit") == 1


@pytest.mark.parametrize("value", ["4097", "-2", "many"])
def test_bad_limit_is_refused(linux, value):
    result = brood(linux, "limit", options=[f"--pids-limit={value}"]).finish()
    assert result.status == 125 and "a number of processes up to 4096" in result.stderr


def test_no_fork_says_why_once(linux):
    result = brood(linux, "limit", options=["--no-fork"]).finish()
    assert result.stdout == "0 Function not implemented\n" * 2
    assert result.stderr.count("--no-fork") == 1


def test_guest_runs_without_fork_where_namespaces_are_forbidden(linux, guest):
    unshare = 272
    forbidding = [sys.executable, ROOT / "tests/framework/_failing_call.py", unshare, errno.EPERM, BIN / "solo5-nabla"]
    result = guest.launch([*forbidding, "run", linux.build(BROOD), BROOD, "limit"], env=linux.environment).finish()
    assert (result.status, result.stdout) == (0, "0 Function not implemented\n" * 2)
    assert result.stderr.count("the host refused the guest a user namespace (EPERM)") == 1
    assert "lacking  fork" in guest.launch([*forbidding, "doctor"]).finish().stdout
    assert "ok       fork" in guest.launch([BIN / "solo5-nabla", "doctor"]).finish().stdout


@pytest.mark.parametrize(("victim", "status"), [("nobody", 3), ("first", 137), ("init", 137)])
def test_children_that_spin_end_with_the_guest(linux, victim, status):
    process = brood(linux, "spin", stdin=subprocess.PIPE)
    process.expect("ready")
    children = wait_until(lambda: len(found := forks(process.pid)) == 2 and found, "the middle one's end")
    init = init_of(process.pid)
    if victim != "nobody":
        os.kill(process.pid if victim == "first" else init, signal.SIGKILL)
        process.wait(PATIENCE)
    result = process.finish()
    assert result.status == status
    assert ("its init process was killed" in result.stderr) == (victim == "init")
    wait_until(lambda: not any(map(is_alive, [init, *children])), "the end of them all")


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGTERM])
def test_child_that_is_killed_from_outside_lets_go_of_what_its_call_holds(linux, fate, keys):
    process = brood(linux, "blocked", options=[f"--mpk={keys}"])
    process.expect("ready\n")
    (child,) = forks(process.pid)
    wait_until(lambda: is_asleep(child), "the child's sleep")
    os.kill(child, fate)
    result = process.finish()
    assert (result.status, result.stdout) == (0, f"status_of(child, 0) = {fate:d}\ntotal = 65536\n")


def storm(linux, keys, *words):
    options = [f"--mpk={keys}", "--mem=64", "-v", "data:/data:size=64M", "-w", "/data"]
    return linux.start(linux.build(STORM), STORM, *words, options=options, stdin=subprocess.PIPE)


STORMS = [("off", 300), pytest.param("require", 12, marks=[pytest.mark.keys, pytest.mark.full])]


@pytest.mark.parametrize(("keys", "kills"), [*STORMS, pytest.param("off", 3000, marks=pytest.mark.full)])
def test_rest_goes_on_after_kills_from_inside(linux, keys, kills):
    result = storm(linux, keys, "inside", kills).finish()
    assert (result.status, result.stdout, result.stderr) == (0, "ready\n", "")
    assert_volume_is_clean(linux.volume("data"))


def kill_from_outside(process, chance, most):
    """Returns how many kills the guest has outlived."""
    process.expect("ready\n")
    for count in range(most):
        time.sleep(chance.random() / 500)
        os.kill(chance.choice(wait_until(lambda: forks(process.pid), "a worker")), signal.SIGKILL)
        assert select.select([process.stdout], [], [], PATIENCE)[0], "the guest hangs"
        if not os.read(process.stdout.fileno(), 100):
            return count
    return most


@pytest.mark.parametrize(("keys", "kills"), [*STORMS, pytest.param("off", 1500, marks=pytest.mark.full)])
def test_kill_from_outside_leaves_the_rest_or_stops_all_with_a_message(linux, keys, kills):
    chance, outlived, stops = random.Random(kills), 0, 0
    while outlived + stops < kills:
        process = storm(linux, keys, "outside")
        wanted = kills - outlived - stops
        outlived += (count := kill_from_outside(process, chance, wanted))
        stops += count < wanted
        result = process.finish()
        assert (result.status, result.stderr) == ((137, LOST_THE_LOCK) if count < wanted else (0, ""))
        assert_volume_is_clean(linux.volume("data"))
    print(f"the guest outlived {outlived} kills, and was stopped by {stops}")
    assert outlived


OUTLIVED = (0, "signal 9\n", "")
several_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core has no use for the shared mode")


def stop_the_reader(linux, waiter):
    """Returns the guest, its sleeper and its reader. Nearly always, `waiter` is then waiting for the reader's seat."""
    process = linux.start(linux.build(SEATED), SEATED, waiter)
    process.expect("ready\n")
    sleeper, reader = sorted(forks(process.pid), key=lambda pid: sum(run_times(pid).values()))
    os.kill(reader, signal.SIGSTOP)
    time.sleep(0.05)
    return process, sleeper, reader


def outcome(process):
    result = process.finish()
    return result.status, result.stdout.removeprefix("ready\n"), result.stderr


@several_cores
@pytest.mark.parametrize("waiter", ["first", "other"])
def test_reader_that_is_killed_in_its_seat_stops_the_guest_with_a_message(linux, waiter):
    for _ in range(20):
        process, _, reader = stop_the_reader(linux, waiter)
        os.kill(reader, signal.SIGKILL)
        if (found := outcome(process)) != OUTLIVED:
            break
    assert found == (137, "", LOST_THE_LOCK)


@several_cores
def test_death_that_comes_while_a_writer_waits_for_a_reader_is_not_lost(linux):
    process, sleeper, reader = stop_the_reader(linux, "first")
    os.kill(sleeper, signal.SIGKILL)
    time.sleep(0.05)
    os.kill(reader, signal.SIGCONT)
    assert outcome(process) == OUTLIVED


def stop_in_scan(pid):
    """Stops it, unless it isn't scanning LONG_CODE: then the part that has become code is followed by the rest."""
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: status(pid)["State"][0] == "T", "the stop")
    found = re.findall(r"^(\w+)-(\w+) (...)p", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    long = [rights for start, end, rights in found if 2 << 20 <= int(end, 16) - int(start, 16) <= 32 << 20]
    return ("r-x", "r--") in itertools.pairwise(long) or os.kill(pid, signal.SIGCONT)


@pytest.mark.keys
def test_others_go_on_while_code_is_scanned_and_if_its_process_is_killed_then(linux):
    script = '$0 & while read -r word; do echo $word; done; wait $! 2>&-; echo $?; : >> $0 && echo "not busy"'
    image, options = linux.build("/bin/dash", LONG_CODE), ["--mpk=require"]
    process = linux.start(image, "/bin/dash", "-c", script, LONG_CODE, options=options, stdin=subprocess.PIPE)
    (child,) = wait_until(lambda: forks(process.pid), "the child")
    # It holds the lock for a moment between two pieces.
    for _ in range(10):
        wait_until(lambda: stop_in_scan(child), "a scan")
        os.write(process.stdin.fileno(), b"alive\n")
        has_answered = select.select([process.stdout], [], [], 2)[0]
        os.kill(child, signal.SIGKILL if has_answered else signal.SIGCONT)
        process.expect("alive\n")
        if has_answered:
            break
    assert has_answered
    assert outcome(process) == (0, "137\nnot busy\n", "")


def test_a_parent_that_knows_of_an_exec_finds_the_new_programs_names(linux):
    program = BUILD / "tests/linux/guest/exec_names"
    result = linux.run(linux.build(program, LONG_CODE), program, LONG_CODE)
    assert (result.status, result.stdout) == (0, "0 after fork, 0 after posix_spawn\n")
