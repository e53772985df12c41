"""TCP through the network server. The path `native` runs the same program without a guest, to show what Linux does."""

import os
import select
import signal
import socket
import struct
import time
from pathlib import Path
from subprocess import PIPE

import pytest
from framework.guest import wait_until
from framework.site import HOST, OUTSIDE

as_on_linux = pytest.mark.parametrize("path", ["native", "server"])
# Each with the way that the connection is made: out of the guest, or into it by IPv4 or IPv6.
every_way = pytest.mark.parametrize(
    ("path", "way"), [("native", "out"), ("server", "out"), ("server", "in"), ("server", "in6"), ("tap", "in6")]
)
every_served_way = pytest.mark.parametrize(("path", "way"), [("server", "out"), ("server", "in"), ("tap", "in6")])
RESET = "Connection reset by peer"


def pattern(length):
    return (bytes(range(251)) * (length // 251 + 1))[:length]


def read_all(connection):
    """The bytes, and how they ended."""
    data = bytearray()
    try:
        while piece := connection.recv(1 << 20):
            data += piece
    except ConnectionResetError:
        return data, RESET
    return data, "done"


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class Talk:
    """Runs tests/network/talk.c."""

    def __init__(self, site, host, programs, way):
        self.site, self.host, self.programs, self.way = site, host, programs, way

    def start(self, *steps, options=()):
        if self.host.path == "native":
            words = [*self.site.host.enter, self.programs / "talk", *steps]
            self.program = self.host.linux.guests.launch(words, stdin=PIPE, bufsize=0)
        else:
            self.program = self.host.start("run", "-i", *options, self.host.peer, "talk", *steps, stdin=PIPE, bufsize=0)

    def connect(self, *steps):
        """Returns the other end of its connection."""
        if self.way == "out":
            listener = self.site.outside.bound(OUTSIDE, 7)
            self.start(f"connect:{OUTSIDE}:7", *steps)
            connection = self.site.outside.stack.enter_context(listener.accept()[0])
            connection.settimeout(listener.gettimeout())
        else:
            self.start("accept:7", *steps, options=["-p8007:7"])
            assert self.program.stdout.readline() == b"listening\n"
            connection = self.site.outside.open() if self.way == "in" else self.site.host.open(family=socket.AF_INET6)
            connection.connect((HOST if self.way == "in" else "::1", 8007))
        assert self.result("connect" if self.way == "out" else "accept") == (0, "done")
        return connection

    def result(self, step):
        """Skips to the step, and returns its count of bytes and its outcome."""
        for line in self.program.stdout:
            name, count, outcome = line.decode().rstrip().split(" ", 2)
            if name == step:
                return int(count), outcome
        raise AssertionError(self.program.finish())

    def go_on(self):
        self.program.stdin.write(b"\n")


@pytest.fixture
def way():
    return "out"


@pytest.fixture
def talk(site, host, peer_programs, way):
    return Talk(site, host, peer_programs, way)


@every_way
def test_a_reply_follows_the_guests_half_close(talk):
    connection = talk.connect("write:100000", "shut", "read")
    assert read_all(connection) == (pattern(100_000), "done")
    connection.sendall(pattern(3_000_000))
    connection.close()
    assert talk.result("read") == (3_000_000, "done")


@every_way
def test_a_reply_follows_the_peers_half_close(talk):
    connection = talk.connect("read", "write:3000000")
    connection.sendall(pattern(100_000))
    connection.shutdown(socket.SHUT_WR)
    assert read_all(connection) == (pattern(3_000_000), "done")
    assert talk.result("read") == (100_000, "done")


@every_way
def test_the_guests_reset_reaches_the_peer_after_its_data(talk):
    # A reset that came sooner could fail `connect` itself.
    connection = talk.connect("wait", "write:1000", "reset", "wait")
    talk.go_on()
    assert read_all(connection) == (pattern(1000), RESET)


@every_way
def test_the_peers_reset_reaches_the_guest_after_its_data(talk):
    connection = talk.connect("read")
    connection.sendall(pattern(1000))
    reset(connection)
    assert talk.result("read") == (1000, RESET)


@every_way
def test_a_reset_ends_a_write_though_neither_side_reads(talk):
    connection = talk.connect("flood")
    connection.settimeout(0.3)
    pytest.raises(TimeoutError, connection.sendall, bytes(256 << 20))
    reset(connection)
    assert talk.result("flood") == (0, RESET)


@every_way
def test_an_urgent_byte_stays_out_of_the_stream_both_ways(talk):
    connection = talk.connect("write:100", "urgent", "write:100", "read")
    connection.send(pattern(100) + b"!", socket.MSG_OOB)
    connection.sendall(pattern(200)[100:])
    connection.shutdown(socket.SHUT_WR)
    assert talk.result("read") == (200, "done")
    assert select.select([], [], [connection], connection.gettimeout())[2]
    assert connection.recv(1, socket.MSG_OOB) == b"!"
    assert read_all(connection) == (pattern(200), "done")


@as_on_linux
def test_writing_to_a_peer_that_has_closed_breaks_the_pipe(talk):
    talk.connect("read", "flood").close()
    assert talk.result("flood") == (0, "Broken pipe")


@as_on_linux
def test_a_call_fails_with_its_cause(site, talk):
    site.host.shell("ip route add unreachable 192.0.2.1; ip route add throw 192.0.2.2")
    site.outside.shell("echo 1 > /proc/sys/net/ipv4/ip_forward; ip route add unreachable 192.0.2.3")
    causes = {
        OUTSIDE: "Connection refused",
        "192.0.2.1": "No route to host",
        "192.0.2.2": "Network is unreachable",
        "192.0.2.3": "No route to host",
    }
    talk.start(*(f"connect:{address}:9" for address in causes))
    assert [talk.result("connect")[1] for _ in causes] == list(causes.values())


def test_a_call_is_not_accepted_before_the_peer_has(site, talk):
    site.outside.shell("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; policy drop; }'")
    talk.start(f"connect:{OUTSIDE}:9")
    wait_until(lambda: site.host.shell("ss -Htn state syn-sent"), "the host's SYN")
    site.outside.shell("nft flush ruleset")
    assert talk.result("connect") == (0, "Connection refused")


def test_a_client_of_a_port_where_nobody_listens_is_reset(site, host):
    host.serve("-p", "8009:9")
    with site.outside.open() as client, pytest.raises(ConnectionResetError):
        client.connect((HOST, 8009))
        client.recv(1)


@as_on_linux
def test_a_guest_that_does_not_read_holds_the_peer_back_and_loses_nothing(talk):
    connection, data, sent = talk.connect("wait", "read"), memoryview(pattern(64 << 20)), 0
    connection.settimeout(0.5)
    with pytest.raises(TimeoutError):
        while sent < len(data):
            sent += connection.send(data[sent:])
    connection.close()
    talk.go_on()
    assert talk.result("read") == (sent, "done")


@as_on_linux
def test_what_was_written_arrives_after_the_exit_however_late_the_peer_reads(site, talk):
    connection = talk.connect("fill")
    count, _ = talk.result("fill")
    assert talk.program.finish().status == 0
    assert read_all(connection) == (pattern(count), "done")
    wait_until(lambda: not site.host.processes(), "the server's end")


def test_a_stream_that_a_kill_has_cut_does_not_end_cleanly(site, talk):
    connection = talk.connect("fill", "close", "wait")
    count, _ = talk.result("fill")
    talk.result("close")
    talk.program.kill()
    talk.program.wait()
    data, end = read_all(connection)
    assert data == pattern(len(data)) and (end == RESET or len(data) == count)
    wait_until(lambda: not site.host.processes(), "the server's end")


def test_a_guest_whose_server_dies_with_it_waits_for_a_slow_peer(site, talk):
    """As in a container, the guest is the first process of a PID namespace."""
    talk.host.command[-1:-1] = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    connection = talk.connect("fill")
    count, _ = talk.result("fill")
    time.sleep(0.5)
    assert read_all(connection) == (pattern(count), "done")
    assert talk.program.finish().status == 0


def test_an_idle_connection_of_a_killed_guest_ends_cleanly(talk):
    connection = talk.connect("write:10", "wait")
    assert connection.recv(10) == pattern(10)
    time.sleep(0.2)
    talk.program.kill()
    assert read_all(connection) == (b"", "done")


@pytest.mark.parametrize("way", ["out", "in"])
def test_a_connection_that_is_lost_with_all_helpers_is_reset(site, talk):
    connection = talk.connect("wait")
    helpers = [site.host.process_named(name) for name in ("netstandby", "netsupervisor", "solo5-netserver")]
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in reversed(helpers):
            os.kill(pid, number)
    assert read_all(connection) == (b"", RESET)


@every_served_way
@pytest.mark.parametrize("victim", ["solo5-netserver", "netsupervisor", "netstandby"])
def test_a_connection_goes_on_through_kills_with_no_wrong_byte(site, talk, victim):
    length, data = 40_000_000, bytearray()
    connection, whole = talk.connect(f"write:{length}", "shut", "read"), pattern(length)
    for part in range(1, 5):
        while len(data) < part * length // 5:
            data += connection.recv(1 << 20)
        site.host.kill(victim)
    rest, end = read_all(connection)
    assert end == "done" and data + rest == whole
    for part in range(5):
        connection.sendall(whole[part * length // 5 :][: length // 5])
        site.host.kill(victim)
    connection.close()
    assert talk.result("read") == (length, "done")
    wait_until(lambda: not site.host.processes(), "the server's end")


def test_a_reset_that_comes_while_there_is_no_worker_reaches_the_guest_after_its_data(site, talk):
    connection = talk.connect("read")
    os.kill(site.host.network_server(), signal.SIGSTOP)
    connection.sendall(pattern(1000))
    reset(connection)
    site.host.kill("solo5-netserver")
    assert talk.result("read") == (1000, RESET)


def test_keep_alive_holds_a_silent_peer_and_finds_a_lost_one(site, talk):
    connection = talk.connect("keep-alive", "read")
    # The guest gives up after three seconds without an answer.
    time.sleep(4)
    connection.sendall(pattern(10))
    site.outside.shell("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; policy drop; }'")
    assert talk.result("read") == (10, "Connection timed out")


@as_on_linux
def test_the_user_timeout_ends_a_connection_whose_peer_is_lost(site, talk):
    connection = talk.connect("user-timeout", "wait", "write:10", "read")
    site.outside.shell("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; policy drop; }'")
    talk.go_on()
    assert talk.result("read") == (0, "Connection timed out")
    connection.close()


@pytest.mark.parametrize(("path", "way"), [("server", "in6"), ("tap", "in6")])
@pytest.mark.parametrize("steps", [("user-timeout", "wait", "write:10"), ("keep-alive", "wait")], ids=lambda it: it[0])
def test_the_loss_of_an_ipv6_client_is_noticed(site, talk, steps):
    connection = talk.connect(*steps, "read")
    site.host.shell("nft 'add table ip6 t; add chain ip6 t c { type filter hook input priority 0; policy drop; }'")
    talk.go_on()
    assert talk.result("read") == (0, "Connection timed out")
    connection.close()


def test_an_idle_connection_never_wakes_the_server(site, talk):
    talk.connect("wait")
    server = site.host.network_server()

    def is_asleep():
        before = Path(f"/proc/{server}/schedstat").read_text()
        time.sleep(0.5)
        return Path(f"/proc/{server}/schedstat").read_text() == before

    wait_until(is_asleep, "the server's sleep")


@pytest.mark.full
def test_a_long_silence_and_a_long_pause_in_reading_end_nothing(talk):
    connection = talk.connect("shut", "wait", "read")
    time.sleep(30)
    connection.sendall(pattern(1_000_000))
    connection.close()
    time.sleep(30)
    talk.go_on()
    assert talk.result("read") == (1_000_000, "done")
