"""CPython's own regression tests, natively and in a guest.

The cases that count are those that pass natively. cpython/known_failures.toml gives the cause of each that fails in a
guest. `pytest -s` prints the counts.
"""

import json
import os
import tempfile
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from cpython.run_cases import MARK

HERE = Path(__file__).parent / "cpython"
PYTHON = "/usr/bin/python3"
LIBRARY = Path("/usr/lib/python3.11")
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}
# As root, the tests set the host name and the clock, and they leave processes behind. They must not be pid 1.
CONFINED = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit', "-"]
CONFINED += ["setpriv", "--bounding-set=-sys_time", "--inh-caps=-all"]
# Cases run these where the host has them.
TOOLS = ["sh", "bash", "cat", "echo", "env", "false", "id", "ls", "sleep", "tar", "true", "unzip", "zip"]
TOOLS = [path for name in TOOLS if os.path.exists(path := f"/bin/{name}")]
LONGEST_RUN = 600
# The pools of processes take minutes.
ONLY = {"concurrent_futures": "ThreadPool"}
# They mostly sleep.
AT_ONCE = 10

QUICK = ["os", "posix", "fileio", "fcntl", "mmap", "tempfile", "shutil", "pathlib", "select", "epoll"]
THREADS = ["threading", "thread", "threading_local", "threadsignals", "threadedtempfile", "queue", "concurrent_futures"]
SLOW = ["io", "signal", "socket", "selectors", "ssl", "poll", "time", "subprocess"]
SLOW += ["fork1", "wait3", "wait4"]
SLOW += [f"asyncio.{path.stem}" for path in sorted(LIBRARY.glob("test/test_asyncio/test_*.py"))]
# These two refuse to load anywhere but on Windows.
SLOW = [name for name in SLOW if not name.startswith("asyncio.test_windows")]


def outcomes(start, left_out=()):
    """Maps each case to its outcome and the details. After a case that ends the run, it goes on with the others."""
    found = {}
    while True:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile("a+", errors="replace") as output:
            os.pwrite(given.fileno(), "\n".join([*left_out, *found]).encode(), 0)
            status = start(stdin=given, stdout=output, stderr=output).wait(LONGEST_RUN)
            output.seek(0)
            text = output.read()
        reports = [json.loads(line.removeprefix(MARK)) for line in text.split("\n") if line.startswith(MARK)]
        assert reports or status == 0, text
        found |= {case: (outcome, text[-2000:] if outcome == "died" else detail) for case, outcome, detail in reports}
        if status == 0:
            return found


def passing(found):
    return {case for case, (outcome, _) in found.items() if outcome == "passed"}


def is_known(case):
    causes = tomllib.loads((HERE / "known_failures.toml").read_text())["failure"]
    return any(fnmatchcase(case.removeprefix("test."), pattern) for cause in causes for pattern in cause["cases"])


@pytest.fixture(scope="module")
def image(images):
    files = ["/etc/services", "/etc/protocols", "/usr/lib/locale/C.utf8", "/usr/lib/ssl/openssl.cnf"]
    copy = {path: os.path.realpath(path) for path in files} | {"/run_cases.py": HERE / "run_cases.py"}
    return images.build(PYTHON, LIBRARY, "/usr/lib/x86_64-linux-gnu/libgcc_s.so.1", *TOOLS, copy=copy)


@pytest.mark.parametrize(
    "names",
    [QUICK, *(pytest.param(it, marks=pytest.mark.full) for it in (THREADS, SLOW))],
    ids=["quick", "threads", "slow"],
)
def test_95_percent_pass_and_the_rest_have_a_known_cause(names, image, guest, linux, tmp_path):
    options = ["--mem=1G", "-w", "/work", *(f"--env={name}={value}" for name, value in ENVIRONMENT.items())]
    # The capabilities that the native run has.
    options += ["--cap-add=ALL", "--cap-drop=SYS_TIME"]

    def natively(name):
        command = [*CONFINED, PYTHON, HERE / "run_cases.py", f"test_{name}", ONLY.get(name, "")]
        folder = tempfile.mkdtemp(dir=tmp_path)
        return outcomes(lambda **streams: guest.launch(command, cwd=folder, env=ENVIRONMENT, **streams))

    def inside(name, left_out):
        command = [PYTHON, "/run_cases.py", f"test_{name}", ONLY.get(name, "")]
        return outcomes(lambda **streams: linux.start(image, *command, options=options, **streams), left_out)

    def both(name):
        native = natively(name)
        return native, inside(name, native.keys() - passing(native))

    with ThreadPoolExecutor(AT_ONCE) as pool:
        runs = list(pool.map(both, names))

    counted, passed, unknown = Counter(), Counter(), []
    for name, (native, found) in zip(names, runs, strict=True):
        suspects = {case for case in passing(native) - passing(found) if not is_known(case)}
        if suspects:
            # Some cases time their sleeps, so they get a second try with the machine to themselves.
            found |= inside(name, native.keys() - suspects)
        unknown += [f"{case}: " + " ".join(found.get(case, ["not run"])) for case in sorted(suspects - passing(found))]
        counted[name.partition(".")[0]] += len(passing(native))
        passed[name.partition(".")[0]] += len(passing(native) & passing(found))

    print("", *(f"test_{name}: {passed[name]} of {count} pass" for name, count in counted.items()), sep="\n")
    if unknown:
        pytest.fail("\n".join(unknown), pytrace=False)
    assert all(counted.values())
    assert passed.total() >= 0.95 * counted.total()
