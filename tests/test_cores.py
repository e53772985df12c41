"""Threads on several cores: the host tasks that run them, and what befalls a process while they compute."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from itertools import product

import pytest
from framework.guest import BUILD, KERNEL, PATIENCE, ROOT, image, wait_until
from framework.images import nabla
from framework.lab import in_lab
from framework.process import descendants, forks, is_alive, status
from harness.processes import run_times

TASKS, FATES, REGISTERS, IMAGE, STRESS = (
    BUILD / f"tests/linux/guest/cores_{name}" for name in ("tasks", "fates", "registers", "image", "stress")
)
CORES = min(len(os.sched_getaffinity(0)), 64)
COMPARED = "forks vforks spawns exec_in_first exec_in_other first_thread_exits all_threads_exit exit_in_first"
COMPARED += " exit_in_other exit_in_child stop_child kill_child terminate_child signal_computing_thread"
FATAL = {"fault_in_first": 139, "fault_in_other": 139, "fault_in_child": 0, "aborts": 134, "kills_itself": 137}


def cores_of_a_process(keys):
    """Before 6.12, Linux can't deliver a signal on a stack that a key keeps from the other threads."""
    return 1 if keys == "require" and KERNEL < (6, 12) else CORES


@pytest.fixture
def start(linux, keys):
    def start(program, *words, options=()):
        image = linux.build(TASKS, FATES, REGISTERS, IMAGE, STRESS)
        return linux.start(image, program, *words, options=[f"--mpk={keys}", *options], stdin=subprocess.PIPE)

    return start


@pytest.fixture
def several(keys):
    if cores_of_a_process(keys) == 1:
        pytest.skip("a process has one core on this host" if CORES == 1 else "keys with several cores need Linux 6.12")


def go_on(process, word):
    process.stdin.write(b"\n")
    process.stdin.flush()
    process.expect(word)


def assert_all_end(pids):
    wait_until(lambda: not any(map(is_alive, pids)), "the end of every host task")


def processor_ticks(pid):
    """In hundredths of a second, with those of its further host tasks."""
    return sum(run_times(pid).values()) // 10_000_000


def test_two_threads_run_at_once(several, start):
    process = start(TASKS, "lockstep")

    def has_ended():
        # A busy host could keep both tasks on one of its cores.
        with suppress(ProcessLookupError):
            if further := forks(process.pid):
                for pid, core in zip([process.pid, further[0]], os.sched_getaffinity(0), strict=False):
                    os.sched_setaffinity(pid, [core])
        return process.poll() is not None

    wait_until(has_ended, "the last step")
    assert process.finish().status == 0


def test_host_tasks_are_bounded_by_the_cores_and_end_when_idle(start, keys):
    further = cores_of_a_process(keys) - 1
    process = start(TASKS, "shifts")

    def assert_every_core_has_one_task():
        wait_until(lambda: len(forks(process.pid)) >= further, "a host task for each core")
        ticks = processor_ticks(process.pid) + 20
        while processor_ticks(process.pid) < ticks:
            assert len(forks(process.pid)) <= further

    process.expect("computing")
    assert_every_core_has_one_task()
    go_on(process, "resting")
    wait_until(lambda: not forks(process.pid), "the end of the idle host tasks")
    go_on(process, "computing")
    assert_every_core_has_one_task()
    assert process.finish().status == 0


def assert_no_further_task_while_computing(process):
    while processor_ticks(process.pid) < 15:
        assert not forks(process.pid) and process.poll() is None


def test_one_thread_needs_no_further_host_task(start):
    process = start(TASKS, "single")
    assert_no_further_task_while_computing(process)
    process.expect("computed")
    assert not forks(process.pid)


def test_one_cpu_means_one_host_task(start):
    process = start(TASKS, "shifts", options=["--cpus=1"])
    process.expect("computing")
    assert_no_further_task_while_computing(process)


def policy(linux, *words):
    result = nabla("policy", "--json", *words, env=linux.environment)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    return found["policy"], len(found["calls"])


def test_filter_grows_only_for_several_cores(linux, keys):
    words = [f"--mpk={keys}", linux.build(TASKS)]
    assert policy(linux, "--cpus=1", "--no-fork", *words) == ("linux", 7)
    assert policy(linux, "--cpus=1", *words) == ("linux-fork", 9)
    assert policy(linux, *words) == (("linux-cores", 10) if cores_of_a_process(keys) > 1 else ("linux-fork", 9))
    name, calls = policy(linux, f"--mpk={keys}", image("hello"))
    assert name == "nabla" and calls <= 5


@pytest.mark.parametrize("fate", COMPARED.split())
def test_fate_among_computing_threads_is_as_on_linux(several, start, fate):
    native = subprocess.run([FATES, fate], capture_output=True, text=True, timeout=PATIENCE)
    assert native.stderr == ""
    result = start(FATES, fate).finish()
    assert (result.status, result.stdout, result.stderr) == (native.returncode, native.stdout, "")


@pytest.mark.parametrize("fate", FATAL)
def test_fatal_signal_has_the_status_and_report_of_one_core(several, start, fate):
    def outcome(*options):
        result = start(FATES, fate, options=options).finish()
        # Stacks and libraries lie elsewhere each time.
        return result.status, result.stdout, re.sub(r"\b(0x)?[0-9a-f]{9,}\b", "ADDRESS", result.stderr)

    expected = outcome("--cpus=1")
    assert expected[0] == FATAL[fate]
    assert outcome() == expected


def oldest_first(process):
    """Its child, and then the further tasks, once there is one."""
    pids = wait_until(lambda: len(found := forks(process.pid)) > 1 and found, "a further host task")
    return sorted(pids, key=lambda pid: int(status(pid)["NSpid"].split()[-1]))


@pytest.mark.parametrize(
    ("state", "victim"), [*product(["threads", "child"], ["nobody", "first"]), ("threads", "further")]
)
def test_nothing_outlives_the_first_process(several, start, state, victim):
    process = start(TASKS, state)
    process.expect("computing")
    further, everyone = oldest_first(process)[1], descendants(process.pid)
    if victim != "nobody":
        os.kill(process.pid if victim == "first" else further, signal.SIGKILL)
        process.wait(PATIENCE)
    assert process.finish().status == (3 if victim == "nobody" else 137)
    assert_all_end(everyone)


@pytest.mark.parametrize("victim", [0, -1], ids=["its first task", "a further task"])
def test_child_dies_whole_when_the_host_kills_one_of_its_tasks(several, start, victim):
    # A kill that meets a tick finds the lock held, which rightly stops the whole guest.
    for _ in range(5):
        process = start(TASKS, "waiting")
        process.expect("computing\n")
        tasks = oldest_first(process)
        os.kill(tasks[victim], signal.SIGKILL)
        assert_all_end(tasks)
        if "killed while it held the lock" not in (result := process.finish()).stderr:
            break
    expected = "status_of(child, 0) = 9\nstands_still(shared) = 1\nalone\n"
    assert (result.status, result.stdout, result.stderr) == (0, expected, "")


def test_signal_to_every_task_as_from_a_terminal_arrives_once(several, start):
    process = start(TASKS, "signals")
    process.expect("computing\n")
    for pid in process.pid, *oldest_first(process)[1:]:
        os.kill(pid, signal.SIGRTMAX - 1)
    assert process.finish().stdout == "1\n"


def test_guest_goes_on_after_the_host_has_stopped_each_task(several, start):
    process = start(TASKS, "threads")
    process.expect("computing")
    for pid in process.pid, *oldest_first(process):
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda pid=pid: status(pid)["State"][0] == "T", "its stop")
        os.kill(pid, signal.SIGCONT)
    result = process.finish()
    assert (result.status, result.stderr) == (3, "")


def test_registers_survive_moves_between_cores(several, start):
    result = start(REGISTERS).finish()
    assert (result.status, result.stdout, result.stderr) == (0, "kept\n", "")


def test_no_store_is_lost_when_the_image_is_opened_for_writing(several, guest, keys, tmp_path):
    home = {**os.environ, "SOLO5_NABLA_HOME": str(tmp_path)}
    assert nabla("build", "-t", "own", "--program", IMAGE, env=home).returncode == 0
    process = guest.launch([BUILD / "bin/solo5-nabla", "run", f"--mpk={keys}", "own"], env=home, stdin=subprocess.PIPE)
    process.expect("storing\n")
    (root,) = (tmp_path / "images").glob("own*")
    root.chmod(0o644)
    with root.open("r+b") as file:
        file.write(b"\xcc" * root.stat().st_size)
    result = process.finish()
    assert (result.status, result.stdout, result.stderr) == (0, "kept\n", "")


@pytest.mark.parametrize("seed", range(int(os.environ.get("CORES_SEEDS", 2))))
def test_stress_gives_the_totals_of_linux(start, seed):
    words = [str(seed), "4" if in_lab() else "40"]
    native = subprocess.run([STRESS, *words], capture_output=True, text=True, timeout=PATIENCE, check=True)
    result = start(STRESS, *words).finish()
    assert (result.status, result.stdout, result.stderr) == (0, native.stdout, "")


@pytest.mark.full
@pytest.mark.parametrize(("kernel", "mpk"), [("6.12", "require"), ("6.1", "require or off")])
def test_four_emulated_cores(lab, kernel, mpk):
    tests = ["-m", "not full", "-k", f"(stress or bounded or filter) and ({mpk})", __file__]
    options, environment = ["--cpus=4", f"--kernel={kernel}"], os.environ | {"CORES_SEEDS": "3"}
    result = lab("/usr/bin/python3", "-m", "pytest", *tests, options=options, env=environment, cwd=ROOT, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
