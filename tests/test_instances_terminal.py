"""`run -t`, from a terminal as a user has one."""

import fcntl
import os
import select
import signal
import termios

import pytest
from framework.guest import PATIENCE, image, wait_until


class Terminal:
    def __init__(self, docker):
        self.docker = docker
        self.master, self.slave = os.openpty()
        self.seen = b""
        self.resize(30, 100)

    def start(self, *words):
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.slave)
        control = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # noqa: E731
        return self.docker.start(*words, **streams, start_new_session=True, preexec_fn=control)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.master, (rows, columns))

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        while text.encode() not in self.seen:
            assert select.select([self.master], [], [], PATIENCE)[0], f"no {text!r} after {self.seen!r}"
            self.seen += os.read(self.master, 65536)
        self.seen = self.seen.partition(text.encode())[2]

    def await_raw_mode(self):
        wait_until(lambda: not termios.tcgetattr(self.slave)[3] & termios.ICANON, "raw mode")


@pytest.fixture
def terminal(docker):
    made = Terminal(docker)
    yield made
    os.close(made.master)
    os.close(made.slave)


def test_shell_gets_keys_and_the_terminal_is_restored(terminal, tools):
    before = termios.tcgetattr(terminal.slave)
    process = terminal.start("run", "-it", "--rm", tools, "dash")
    terminal.expect("# ")
    terminal.type("echo $((6 * 8\x7f7))\r")
    terminal.expect("\r\n42\r\n# ")
    terminal.type("dash -c 'echo sleep$((1)); exec busybox sleep 1000'\r")
    terminal.expect("sleep1\r\n")
    terminal.type("\x03")
    terminal.expect("# ")
    terminal.type("exit\r")
    assert process.wait(PATIENCE) == 130
    assert termios.tcgetattr(terminal.slave) == before


def test_resizing_reaches_the_guest_and_does_not_kill_it(terminal, tools):
    script = "trap 'busybox stty size' WINCH; busybox stty size; while :; do busybox sleep 0.02; done"
    process = terminal.start("run", "-it", tools, "dash", "-c", script)
    terminal.expect("30 100\r\n")
    for size in (50, 132), (7, 300):
        terminal.resize(*size)
        terminal.expect("{} {}\r\n".format(*size))
    process.send_signal(signal.SIGTERM)
    assert process.wait(PATIENCE) == 143


@pytest.mark.parametrize("options", [[], ["--name=a"], ["-it"]])
@pytest.mark.parametrize("kind", ["image", "unikernel"])
def test_guest_that_ignores_resizing_lives_until_ctrl_c(terminal, tools, kind, options):
    sleeper = (tools, "dash", "-c", "echo ready; exec busybox sleep 1000")
    process = terminal.start("run", *options, *(sleeper if kind == "image" else (image("tour"), "idle")))
    terminal.expect("ready\r\n")
    terminal.resize(50, 132)
    terminal.type("\x03")
    assert process.wait(PATIENCE) in (130, -signal.SIGINT)


def test_detaching_leaves_the_guest_running(docker, terminal, tools):
    process = terminal.start("run", "-it", "--name=a", tools, "dash")
    terminal.expect("# ")
    terminal.type("kept=$((6 * 7))\r\x10")
    terminal.expect("# ")
    terminal.type("\x11")
    assert process.wait(PATIENCE) == 0
    terminal.resize(40, 90)
    process = terminal.start("attach", "a")
    terminal.await_raw_mode()
    terminal.type("until [ \"$(busybox stty size)\" = '40 90' ]; do :; done; echo $kept\r")
    terminal.expect("\r\n42\r\n# ")
    terminal.type("\x04")
    assert process.wait(PATIENCE) == 0
    assert "\r\n42\r\n" in docker("logs", "a")


def test_guest_has_a_terminal_where_the_caller_has_none(docker, tools):
    script = "[ -t 0 -a -t 1 ] && busybox stty size && echo $TERM >&2"
    assert docker("run", "-t", "--mpk=off", tools, "dash", "-c", script) == "24 80\r\nxterm\r"
