"""ci/lab, seen from the host."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from framework.guest import wait_until
from framework.lab import LAB

AWKWARD = ["two  words", "", "it's", '"$HOME" `id` \\', "é\nnext line", "--kernel=6.12", "--"]

PROBE = """
import json, os, subprocess, sys
subprocess.Popen(["sleep", "1000"])
facts = {"arguments": sys.argv[1:], "variable": os.environ["AWKWARD"]}
facts |= {"folder": os.getcwd(), "file": open("note").read()}
print(json.dumps(facts))
open("/dev/stderr", "wb").write(bytes(range(256)) * 4096)
sys.exit(42)
"""


@pytest.fixture(scope="module")
def probe(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab") / "a folder, it's é"
    folder.mkdir()
    (folder / "note").write_text("from the host")
    result = lab("/usr/bin/python3", "-c", PROBE, *AWKWARD, cwd=folder, env=os.environ | {"AWKWARD": AWKWARD[3]})
    assert result.stdout, result.stderr
    return folder, result, json.loads(result.stdout)


def test_arguments_and_environment_arrive_intact(probe):
    _, _, facts = probe
    assert (facts["arguments"], facts["variable"]) == (AWKWARD, AWKWARD[3])


def test_command_starts_in_the_callers_folder(probe):
    folder, _, facts = probe
    assert (facts["folder"], facts["file"]) == (str(folder), "from the host")


def test_stderr_is_apart_and_whole(probe):
    _, result, _ = probe
    assert result.stderr == bytes(range(256)) * 4096


def test_status_comes_back_though_a_child_lingers(probe):
    assert probe[1].returncode == 42


@pytest.mark.full
def test_other_kernel_boots_and_a_signal_shows_in_the_status(lab):
    result = lab("sh", "-c", "uname -r; kill -SEGV $$", options=["--kernel=6.12"])
    assert result.stdout.startswith(b"6.12.")
    assert result.returncode == 139


def test_time_limit_ends_the_machine(lab):
    result = lab("sleep", "1000", options=["--timeout=1"])
    assert result.returncode == 124
    assert b"--timeout" in result.stderr


@pytest.mark.full
def test_kernel_crash_is_no_success(lab):
    result = lab("sh", "-c", "echo c >/proc/sysrq-trigger")
    assert result.returncode == 125
    assert b"Kernel panic" in result.stderr


@pytest.mark.full
def test_missing_command_is_named(lab):
    result = lab("no-such-command")
    assert result.returncode == 127
    assert b"no-such-command" in result.stderr


def proc_file(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def test_killing_the_lab_leaves_nothing(tmp_path):
    def find_qemu():
        children = proc_file(lab.pid, f"task/{lab.pid}/children").split()
        return next((pid for pid in children if proc_file(pid, "comm").startswith("qemu")), None)

    with subprocess.Popen([LAB, "--", "sleep", "600"], env=os.environ | {"TMPDIR": str(tmp_path)}) as lab:
        try:
            qemu = wait_until(find_qemu, "QEMU to start")
        finally:
            lab.kill()
    wait_until(lambda: not proc_file(qemu, "cmdline"), "QEMU to end")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [([], "no command"), (["--kernel=5.4", "--", "true"], "5.4"), (["--timeout=soon", "--", "true"], "soon")],
)
def test_bad_command_line_gets_one_line(arguments, named):
    result = subprocess.run([LAB, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert named in result.stderr


def with_boot_patience(seconds, *arguments):
    script = f"import machine.qemu; machine.qemu.BOOT_PATIENCE = {seconds}\n"
    script += "import runpy; runpy.run_path('lab', run_name='__main__')"
    return subprocess.run([sys.executable, "-Bc", script, *arguments], cwd=LAB.parent, capture_output=True, text=True)


def test_boot_that_takes_too_long_is_tried_twice():
    result = with_boot_patience(1, "--", "true")
    assert (result.returncode, result.stderr.count("hasn't booted after 1 s")) == (125, 2)


@pytest.mark.full
def test_command_may_outlast_the_time_for_the_boot():
    result = with_boot_patience(60, "--", "sh", "-c", "sleep 60; exit 7")
    assert (result.returncode, result.stderr) == (7, "")
