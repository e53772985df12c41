"""CPython's own regression tests, natively and in a guest.

The cases that count are those that pass natively and start no process. cpython/known_failures.toml gives the cause of
each that fails in a guest. `pytest -s` prints the counts.
"""

import json
import os
import subprocess
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from cpython.run_cases import MARK

HERE = Path(__file__).parent / "cpython"
PYTHON = "/usr/bin/python3"
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}
# As root, the tests set the host name and the clock.
CONFINED = ["unshare", "--uts", "setpriv", "--bounding-set=-sys_time", "--inh-caps=-all"]
LONGEST_RUN = 900

QUICK = ["os", "posix", "fileio", "fcntl", "mmap", "tempfile", "shutil", "pathlib", "select", "epoll"]
SLOW = ["io", "time", "selectors", "poll", "threading", "queue", "signal", "socket", "ssl", "asyncio"]


def outcomes(start, left_out=()):
    """Maps each case to its outcome and the details. After a case that ends the run, it goes on with the others."""
    found = {}
    while True:
        run = start(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        streams = run.communicate("\n".join([*left_out, *found]).encode(), LONGEST_RUN)
        stdout, stderr = (stream.decode(errors="replace") for stream in streams)
        reports = [json.loads(line.removeprefix(MARK)) for line in stdout.split("\n") if line.startswith(MARK)]
        assert reports or run.returncode == 0, stderr
        found |= {case: (outcome, stderr[-2000:] if outcome == "died" else detail) for case, outcome, detail in reports}
        if run.returncode == 0:
            return found


def is_known(case):
    causes = tomllib.loads((HERE / "known_failures.toml").read_text())["failure"]
    return any(fnmatchcase(case.removeprefix("test."), pattern) for cause in causes for pattern in cause["cases"])


@pytest.fixture(scope="module")
def image(images):
    files = ["/etc/services", "/etc/protocols", "/usr/lib/locale/C.utf8", "/usr/lib/ssl/openssl.cnf"]
    copy = {path: os.path.realpath(path) for path in files} | {"/run_cases.py": HERE / "run_cases.py"}
    return images.build(PYTHON, "/usr/lib/python3.11", "/usr/lib/x86_64-linux-gnu/libgcc_s.so.1", copy=copy)


@pytest.fixture(scope="module")
def finished():
    return {}


@pytest.fixture
def results(finished, image, guest, linux, tmp_path):
    """Gives the outcome in a guest of each of a module's cases that count. A module is run once."""

    def run(module):
        command = [*CONFINED, PYTHON, HERE / "run_cases.py", module]
        native = outcomes(lambda **pipes: guest.launch(command, cwd=tmp_path, env=ENVIRONMENT, **pipes))
        counted = {case for case, (outcome, _) in native.items() if outcome == "passed"}
        assert counted, native

        options = ["--mem=1G", "-w", "/work", *(f"--env={name}={value}" for name, value in ENVIRONMENT.items())]
        inside = outcomes(
            lambda **pipes: linux.start(image, PYTHON, "/run_cases.py", module, options=options, **pipes),
            left_out=native.keys() - counted,
        )
        return {case: inside.get(case, ("not run", "")) for case in sorted(counted)}

    def recall(name):
        if name not in finished:
            finished[name] = run(f"test_{name}")
        return finished[name]

    return recall


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.full) for name in SLOW)])
def test_each_failure_has_a_known_cause(results, name):
    failed = {case: result for case, result in results(name).items() if result[0] != "passed"}
    print(f"\ntest_{name}: {len(results(name)) - len(failed)} of {len(results(name))} pass")
    unknown = [f"{case} {outcome}: {detail}" for case, (outcome, detail) in failed.items() if not is_known(case)]
    if unknown:
        pytest.fail("\n".join(unknown), pytrace=False)


@pytest.mark.parametrize("names", [QUICK, pytest.param(QUICK + SLOW, marks=pytest.mark.full)], ids=["quick", "all"])
def test_95_percent_pass(results, names):
    passes = [outcome == "passed" for name in names for outcome, _ in results(name).values()]
    assert sum(passes) >= 0.95 * len(passes)
