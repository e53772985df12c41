"""`solo5-nabla-oci exec`: a process that starts inside a running guest."""

import fcntl
import json
import os
import random
import signal
import struct
import subprocess
import termios

import pytest
from framework.guest import PATIENCE, wait_until
from framework.oci import console_socket, read_until
from framework.process import descriptors, status


@pytest.fixture
def name(oci):
    return oci.start("sh", "-c", "echo first >/tmp/mark; exec sleep 1000", process={"env": ["PATH=/bin", "A=1"]})


def test_process_shares_the_guest_and_has_its_own_streams_and_status(oci, name):
    wait_until(lambda: oci("exec", name, "cat", "/tmp/mark").stdout == "first\n", "the guest's own file")
    result = oci("exec", name, "sh", "-c", "echo out $A; echo error >/dev/stderr; exit 9")
    assert (result.status, result.stdout, result.stderr) == (9, "out 1\n", "error\n")
    assert oci("exec", name, "sh", "-c", "kill -9 $$").status == 137
    assert "out 1" not in oci.output(name) and oci.state(name)["status"] == "running"


def test_user_environment_and_folder(oci, name):
    options = ["-u", "65534:5", "-e", "A=é b", "--cwd", "/tmp"]
    script = "echo $(id -u) $(id -g) $A $PWD $HOME >/dev/stdout"
    assert oci.must("exec", *options, name, "sh", "-c", script) == "65534 5 é b /tmp /nowhere\n"
    long = [f"--env=V{number}={'x' * 50_000}" for number in range(4)]
    assert oci.must("exec", *long, name, "sh", "-c", "echo ${#V0} ${#V3}") == "50000 50000\n"


def test_streams_of_several_at_once_arrive_whole(oci, name, tmp_path):
    copies = []
    for number in range(4):
        (source := tmp_path / f"in{number}").write_bytes(random.Random(number).randbytes(3 << 20))
        with source.open() as stdin:
            copies.append((source, oci.launch("exec", name, "cat", stdin=stdin)))
    # Meanwhile nobody reads the others, which must hold up neither this one nor the guest.
    for source, copy in reversed(copies):
        assert copy.communicate(timeout=PATIENCE)[0] == source.read_bytes() and copy.returncode == 0


def test_input_that_is_not_read_does_not_hurt_the_guest(oci, name):
    with open("/dev/zero") as endless:
        assert oci.must("exec", name, "sh", "-c", "exec <&-; sleep 0.05; echo done", stdin=endless) == "done\n"
    assert oci.must("exec", name, "sh", "-c", "sleep 1000 >&- 2>&- & echo") and oci.state(name)["status"] == "running"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing"], "'nothing' in the guest: executable file not found in $PATH"),
        (["/etc/passwd"], "permission denied"),
        ([], "there is no command"),
    ],
)
def test_failure_to_start_is_an_error(oci, name, words, message):
    result = oci("exec", name, *words)
    assert result.status == 1 and message in result.stderr and message in oci.log.read_text()


def test_signals_arrive_and_a_killed_client_takes_its_process_along(oci, name):
    client = oci.launch("exec", name, "sh", "-c", "trap 'exit 4' TERM; echo ready; while sleep 0.02; do :; done")
    client.expect("ready")
    client.terminate()
    assert client.finish().status == 4

    client = oci.launch("exec", name, "sh", "-c", "echo $$; exec sleep 1000")
    pid = client.expect("\n").strip()
    oci.must("exec", name, "test", "-d", f"/proc/{pid}")
    client.kill()
    wait_until(lambda: oci("exec", name, "test", "-d", f"/proc/{pid}").status == 1, "the process's end")


def test_client_ends_with_the_guest(oci, name):
    client = oci.launch("exec", name, "sh", "-c", "echo ready; exec sleep 1000")
    client.expect("ready")
    oci.must("kill", name, "KILL")
    assert client.finish().status == 137
    wait_until(lambda: "container not running" in oci("exec", name, "true").stderr, "the container's end")


def test_detached_with_a_terminal(oci, name):
    script = 'while read -r line; do echo "$line: $(stty size) $(tty)"; done'
    process = {"args": ["/bin/sh", "-c", script], "terminal": True, "consoleSize": {"height": 5, "width": 60}}
    (oci.folder / "process.json").write_text(json.dumps(process))
    with console_socket(oci.folder / "console") as receive:
        options = ["--process=process.json", "--console-socket=console", "--pid-file=pid", "--detach"]
        oci.must("exec", *options, name, cwd=oci.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        master = receive()
        os.write(master, b"first\r")
        assert read_until(master, "/dev/pts/").startswith("first\r\nfirst: 5 60 /dev/pts/")
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 50, 132, 0, 0))
        wait_until(
            lambda: os.write(master, b"next\r") and "next: 50 132" in read_until(master, "/dev/"), "the new size"
        )
        os.kill(pid := int((oci.folder / "pid").read_text()), signal.SIGHUP)
        wait_until(lambda: not os.path.exists(f"/proc/{pid}/exe"), "the client's end")


def test_guest_that_may_not_fork_refuses(oci):
    name = oci.start("sleep", "1000", annotations={"solo5-nabla.fork": "false"})
    assert "takes no exec" in oci("exec", name, "true").stderr


def test_relay_is_confined_and_holds_only_its_sockets(oci, name):
    oci.must("exec", name, "true")
    [relay] = [pid for pid in json.loads(oci.must("ps", "-f", "json", name)) if is_relay(pid)]
    wait_until(lambda: len(os.listdir(f"/proc/{relay}/fd")) == 2, "the client's socket to be closed")
    assert all(target.startswith("socket:") for target in descriptors(relay).values())
    assert (status(relay)["Seccomp"], int(status(relay)["CapEff"], 16)) == ("2", 0)


def is_relay(pid):
    try:
        return status(pid)["Name"] == "solo5-exec"
    except OSError:
        return False
