"""The processes that serve a guest from outside it, as host/src/helpers.rs lists them."""

import os
import re
import signal
import subprocess
from contextlib import suppress

from framework.guest import ROOT, wait_until
from framework.process import descendants, descriptors, is_alive, status

TABLE = (ROOT / "host/src/helpers.rs").read_text()
HELPERS, SUPERVISORS = (set(re.findall(rf'{kind} {{\s*name: c"(.*?)"', TABLE)) for kind in ("Helper", "Supervisor"))
# These two start other processes, and read nothing that a guest wrote.
UNCONFINED = {*SUPERVISORS, "nabla-monitor", "solo5-blkserver"}
# It belongs to the core, and installs its filter at the guest's first fork.
INIT = "solo5-init"
# It has ended when the guest starts, so test_image_volumes.py traces it.
FILLER = "nabla-filler"
ECHO = ["dash", "-c", "echo ready; while read -r line; do echo $line; done"]


def test_every_helper_is_confined_while_it_serves(site, docker, tools, blkserver, oci, tmp_path):
    """The site's network namespace tells this test's processes from all others."""
    inside = {"before": site.host.enter}
    (tmp_path / "shared").mkdir()
    devices = ["-v", "own:/own:size=16M", "-v", f"{tmp_path}/shared:/shared", "--network=server", "-p", "8007:7"]
    docker("run", "-dit", "--name=a", *devices, tools, *ECHO, **inside)
    on_server = [f"--socket={blkserver(size='64M').socket}", "-v", "other:/other:size=16M"]
    docker("run", "-di", "--name=b", *on_server, tools, *ECHO, **inside)
    for name in "a", "b":
        docker.await_log(name, "ready")
        docker("exec", "-d", name, "busybox", "sleep", "1000", **inside)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    oci.must("exec", "--detach", f"--pid-file={tmp_path}/pid", oci.start("sleep", "1000"), "sleep", "1000", **quiet)
    in_pod = {"namespaces": [{"type": "pid"}, {"type": "mount"}, {"type": "network", "path": str(site.host.namespace)}]}
    oci.start(
        "nc", "-l", "-p", "9", linux=in_pod, annotations={"solo5-nabla.network": "server", "solo5-nabla.fork": "false"}
    )
    engines_exec = int((tmp_path / "pid").read_text())

    def are_all_confined():
        with suppress(OSError):
            found = [status(pid) for pid in [engines_exec, *site.host.processes()]]
            confined, others = ({it["Name"] for it in found if (it["Seccomp"] == "2") == so} for so in (True, False))
            return confined >= HELPERS - {FILLER} and others - {INIT} <= UNCONFINED

    assert len(HELPERS) == TABLE.count(": Helper =")
    wait_until(are_all_confined, "every helper's filter")


def logger_of(docker, name):
    def find():
        with suppress(OSError):
            family = descendants(docker.state(name)["MonitorPid"]).items()
            return [pid for pid, it in family if it == "nabla-logger" and status(pid)["Seccomp"] == "2"]

    [logger] = wait_until(find, "the logger")
    return logger


def test_logger_holds_no_file_but_the_log(docker, tools):
    docker("run", "-di", "--name=a", tools, *ECHO)
    [file] = (it for it in descriptors(logger_of(docker, "a")).values() if not it.startswith(("pipe:", "socket:")))
    assert file.endswith("/log.1.v2")


def test_killed_logger_is_replaced(docker, tools):
    docker("create", "-i", "--name=a", tools, *ECHO)
    attached = docker.start("start", "-ai", "a", stdin=subprocess.PIPE)
    attached.expect("ready")
    os.kill(logger := logger_of(docker, "a"), signal.SIGKILL)
    wait_until(lambda: not is_alive(logger), "its end")
    os.write(attached.stdin.fileno(), b"later\n")
    attached.expect("later")
    logs = docker.attempt("logs", "a")
    assert logs.stdout == "ready\nlater\n" and "its logger was killed" in logs.stderr


def test_guest_ends_with_a_logger_that_has_crashed(docker, tools):
    docker("run", "-di", "--name=a", tools, *ECHO)
    os.kill(logger_of(docker, "a"), signal.SIGSYS)
    assert docker("wait", "a") == "137"
    assert docker.state("a")["Error"] == "its logger has crashed"


def test_helpers_outlast_the_signals_that_stop_a_whole_service(site, docker, tools, tmp_path):
    """The guest may still be writing, or may have to be killed."""
    (tmp_path / "shared").mkdir()
    own = ["-v", "own:/own:size=16M"]
    devices = [*own, "-v", f"{tmp_path}/shared:/shared", "--network=server", "-p", "8007:7"]
    script = "echo kept >/own/f; echo ready; read -r line; echo $line >>/own/f; echo $line; read -r line"
    docker("create", "-i", "--name=a", *devices, tools, "dash", "-c", script)
    attached = docker.start("start", "-ai", "a", stdin=subprocess.PIPE, before=site.host.enter)
    attached.expect("ready")
    workers = {"blkworker", "fileserver", "flusher", "keeper", "solo5-netserver", "nabla-logger"}

    def find():
        with suppress(OSError):
            found = {pid: status(pid) for pid in site.host.processes()}
            if workers <= {it["Name"] for it in found.values() if it["Seccomp"] == "2"}:
                return {pid: it["Name"] for pid, it in found.items()}

    names = {*workers, *SUPERVISORS, "solo5-blkserver"}
    helpers = {pid: name for pid, name in wait_until(find, "the helpers").items() if name in names}
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        for pid in helpers:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    os.write(attached.stdin.fileno(), b"later\n")
    attached.expect("later")
    assert [name for pid, name in helpers.items() if not is_alive(pid)] == []
    docker("kill", "a")
    assert docker("run", "--rm", *own, tools, "busybox", "cat", "/own/f").split() == ["kept", "later"]
    wait_until(lambda: not any(map(is_alive, helpers)), "their end")
