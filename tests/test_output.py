"""A Linux guest's stdout and stderr, when their reader is slow or gone."""

import fcntl
import os
import pty
import random
import re
import socket
import subprocess
import tty

import pytest
from framework.guest import BUILD, PATIENCE, wait_until

STREAMS = BUILD / "tests/linux/guest/streams"
LINES = 100_000


@pytest.fixture(params=["pipe", "socket", "terminal"])
def ends(request):
    """The two ends of each kind of stdout that can be full."""
    if request.param == "pipe":
        reader, writer = os.pipe()
    elif request.param == "socket":
        reader, writer = (end.detach() for end in socket.socketpair())
    else:
        reader, writer = pty.openpty()
        tty.setraw(writer)
    with open(reader, "rb", buffering=0) as reader, open(writer, "wb") as writer:
        yield reader, writer


def read_exactly(reader, count):
    data = b""
    while len(data) < count:
        assert (piece := reader.read(count - len(data))), data[-100:]
        data += piece
    return data


def read_through(stream, text):
    seen = b""
    while not seen.endswith(text.encode()):
        assert (byte := os.read(stream.fileno(), 1)), seen
        seen += byte
    return seen.decode()


def numbers(ending="\n"):
    return "".join(f"{number}{ending}" for number in range(1, LINES + 1)).encode()


def test_full_output_holds_up_only_its_writer(linux, tools, ends):
    reader, writer = ends
    # The writer is asleep only once its output is full.
    script = f"""busybox seq {LINES} & trap 'echo signal >&2' USR1
        until read -r _ name state _ </proc/$!/stat; [ "$name$state" = '(busybox)S' ]; do busybox sleep 0.01; done
        echo full >&2; until read -r line; do :; done; echo "$line" >&2; wait"""
    running = linux.start(tools, "dash", "-c", script, stdin=subprocess.PIPE, stdout=writer)
    read_through(running.stderr, "full\n")
    running.send_signal(10)
    read_through(running.stderr, "signal\n")
    os.write(running.stdin.fileno(), b"input\n")
    read_through(running.stderr, "input\n")
    assert not fcntl.fcntl(writer, fcntl.F_GETFL) & os.O_NONBLOCK
    assert read_exactly(reader, len(numbers())) == numbers()
    assert running.wait(PATIENCE) == 0


@pytest.mark.parametrize("ends", ["pipe", "socket"], indirect=True)
def test_poll_tells_when_a_write_would_wait_or_fail(linux, ends):
    reader, writer = ends
    running = linux.start(linux.build(STREAMS), stdout=writer)
    read_through(running.stderr, "empty: 4 1\n")
    read_exactly(reader, int(re.fullmatch(r"EAGAIN: 0 0 after (\d+)\.", read_through(running.stderr, "."))[1]))
    assert read_through(running.stderr, "4\n") == "\nread: 1 4\n"
    reader.close()
    assert read_through(running.stderr, "EPIPE\n") == "closed: 1 EPIPE\n"


def test_streams_can_be_spliced(linux):
    running = linux.start(linux.build(STREAMS), STREAMS, "splice", stdin=subprocess.PIPE)
    read_through(running.stderr, "EAGAIN\n")
    data = random.Random(1).randbytes(300_000)
    assert running.communicate(data, timeout=PATIENCE)[0] == data


def test_full_terminal_holds_up_only_its_writer(docker, tools):
    script = f"busybox seq {LINES} & until read -r _ n s _ </proc/$!/stat; [ $n$s = '(busybox)S' ]; do :; done"
    running = docker.start("run", "--name=a", "-t", tools, "dash", "-c", f"{script}; : >/tmp/full; wait")
    wait_until(lambda: docker.attempt("exec", "a", "dash", "-c", "[ -e /tmp/full ]").status == 0, "a full terminal")
    assert running.finish().stdout.endswith(numbers("\r\n").decode())


def test_our_own_messages_wait_for_room_and_the_guest_does_not(linux, tools):
    script = """busybox yes >&2 & until read -r _ n s _ </proc/$!/stat; [ $n$s = '(busybox)S' ]; do :; done
        busybox swapoff /none 2>&-; kill $!; echo on"""
    running = linux.start(tools, "dash", "-c", script)
    running.expect("on\n")
    assert "swapoff is not supported" in running.finish().stderr


@pytest.mark.parametrize("options", [[], ["--name=a"], ["-t"], ["-p", "127.0.0.1::80"]], ids=" ".join)
def test_writer_gets_sigpipe_when_the_reader_goes(docker, tools, options):
    running = docker.start("run", *options, tools, "dash", "-c", "busybox yes; exit $(($? - 100))")
    running.expect("y")
    running.stdout.close()
    assert running.wait(PATIENCE) == 41


@pytest.mark.parametrize("options", [[], ["-t"]], ids=" ".join)
def test_execs_writer_gets_sigpipe_when_the_reader_goes(docker, tools, options):
    docker("run", "-d", "--name=a", tools, "busybox", "sleep", "1000")
    running = docker.start("exec", *options, "a", "dash", "-c", "busybox yes; exit $(($? - 100))")
    running.expect("y")
    running.stdout.close()
    assert running.wait(PATIENCE) == 41


def test_exec_waits_a_while_for_the_output_of_children(docker, tools):
    docker("run", "-d", "--name=a", tools, "busybox", "sleep", "1000")
    late = "(while kill -0 $$ 2>&-; do :; done; busybox sleep 0.1; echo late; echo error >&2) &"
    result = docker.attempt("exec", "a", "dash", "-c", f"{late} busybox sleep 1000 & exit 3")
    assert (result.status, result.stdout, result.stderr) == (3, "late\n", "error\n")


@pytest.mark.parametrize("detach", [False, True])
def test_runtimes_exec_passes_on_the_output_of_children_to_its_end(oci, detach):
    name = oci.start("sleep", "1000")
    script = "(until [ -e /tmp/go ]; do sleep 0.01; done; echo late) & echo early; exit 3"
    options = ["--detach", f"--pid-file={oci.folder}/pid"] if detach else []
    running = oci.launch("exec", *options, name, "sh", "-c", script)
    running.expect("early\n")
    if detach:
        assert running.wait(PATIENCE) == 0
        wait_until(lambda: not os.path.exists(f"/proc/{(oci.folder / 'pid').read_text()}/exe"), "the client's end")
    oci.must("exec", name, "touch", "/tmp/go")
    result = running.finish()
    assert (result.status, result.stdout) == (0 if detach else 3, "late\n")
