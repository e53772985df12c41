"""The `host` fixture, which runs guests on the host of a `site`, and what tests of their network share."""

import socket
import struct
import subprocess
from socket import SOCK_STREAM, inet_aton

import pytest

from framework.guest import BIN, ROOT, image
from framework.instances import Commands

both_paths = pytest.mark.parametrize("path", ["server", "tap"])


@pytest.fixture(scope="session")
def peer_programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    for name in "peer", "talk":
        source = ROOT / f"tests/network/{name}.c"
        subprocess.run(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", folder / name, source], check=True)
    return folder


@pytest.fixture(scope="session")
def peer(images, peer_programs):
    return images.build(*peer_programs.iterdir(), "/bin/busybox", options=["-e", f"PATH={peer_programs}:/bin"])


class Host:
    """Runs guests on the site's host, which forwards packets only for the path `tap`. Nothing names the path."""

    def __init__(self, site, linux, peer, path):
        self.linux, self.peer, self.path = linux, peer, path
        self.command = [*site.host.enter, BIN / "solo5-nabla"]
        site.host.shell(f"echo {int(path == 'tap')} > /proc/sys/net/ipv4/ip_forward")

    def start(self, *words, **popen):
        return self.linux.guests.launch([*self.command, *words], env=self.linux.environment, **popen)

    def serve(self, *options, ports=(7,)):
        server = self.start("run", *options, self.peer, "peer", "serve", *ports)
        server.expect("ready")
        return server

    def ask(self, *words, options=()):
        result = self.start(
            "run", *["--network=tap"] * (self.path == "tap"), *options, self.peer, "peer", *words
        ).finish()
        assert result.stderr == ""
        return result.stdout.strip()


@pytest.fixture
def path():
    return "server"


@pytest.fixture
def host(site, linux, peer, path):
    return Host(site, linux, peer, path)


class OnSite(Commands):
    """`docker` on the site's host, with the image of `peer`."""

    def __init__(self, site, linux, image):
        super().__init__(linux.guests, linux.home)
        self.site, self.image = site, image

    def start(self, *words, **how):
        return super().start(*words, before=self.site.host.enter, **how)

    def serve(self, name, *options, ports=(7,)):
        """Returns its address."""
        self("run", "-d", f"--name={name}", *options, self.image, "peer", "serve", *ports)
        self.await_log(name, "ready")
        return self.inspect(name)["NetworkSettings"]["IPAddress"]

    def run(self, options, *command):
        """The result of a guest that is removed when it ends."""
        return self.attempt("run", "--rm", *options.split(), self.image, *command)

    def ask(self, options, *words):
        result = self.run(options, "peer", *words)
        assert result.stderr == ""
        return result.stdout.strip()

    def talk(self, name, options, *steps):
        """Starts tests/network/talk.c."""
        words = ["run", "-i", f"--name={name}", *options.split(), self.image, "talk", *steps]
        return self.start(*words, stdin=subprocess.PIPE, bufsize=0)


@pytest.fixture
def on_site(site, linux, peer):
    commands = OnSite(site, linux, peer)
    yield commands
    commands.remove_all()


def exchange(machine, address, port, data=b"hello", kind=SOCK_STREAM):
    with machine.open(kind, socket.AF_INET6 if ":" in address else socket.AF_INET) as client:
        client.connect((address, port))
        client.sendall(data)
        return client.recv(65536)


def name_server(found):
    def answer(question, _, is_tcp):
        question = question[2:] if is_tcp else question
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + inet_aton(found)
        reply = (
            question[:2] + struct.pack(">5H", 0x8180, 1, 1, 0, 0) + question[12 : question.index(0, 12) + 5] + record
        )
        return struct.pack(">H", len(reply)) * is_tcp + reply

    return answer


def checksum(data):
    total = sum(struct.unpack(f">{len(data) // 2}H", data))
    return struct.pack(">H", -total % 0xFFFF)


class RawGuest:
    """A guest whose frames the test writes."""

    address, gateway = "10.77.0.2", "10.77.0.1"

    def __init__(self, host, wire, *options):
        self.wire, descriptor = wire
        network = [f"--network={host.path}", f"--ip={self.address}/24", f"--gateway={self.gateway}"]
        host.start(
            "run", *network, *options, f"--net:control=@{descriptor}", image("net_bridge"), pass_fds=[descriptor]
        )
        self.mac = self.wire.recv(6)
        question = b"\0\1\x08\0\6\4\0\1" + self.mac + inet_aton(self.address) + bytes(6) + inet_aton(self.gateway)
        self.wire.send(b"\xff" * 6 + self.mac + b"\x08\x06" + question)
        self.gateway_mac = self.wire.recv(2048)[6:12]

    def send(self, protocol, to, payload, source=address):
        head = struct.pack(">BBHIBB", 0x45, 0, 20 + len(payload), 0, 64, protocol)
        ends = inet_aton(source) + inet_aton(to)
        self.wire.send(self.gateway_mac + self.mac + b"\x08\0" + head + checksum(head + ends) + ends + payload)

    def datagram(self, to, port, data, source_port=4000, **how):
        self.send(17, to, struct.pack(">4H", source_port, port, 8 + len(data), 0) + data, **how)

    def call(self, to, port):
        head = struct.pack(">HHIIBBH", 4000, port, 1, 0, 0x50, 2, 1000)
        pseudo = inet_aton(self.address) + inet_aton(to) + b"\0\6\0\x14"
        self.send(6, to, head + checksum(pseudo + head) + bytes(2))

    def ping(self, to):
        """Whether the answer is an echo, and not a refusal."""
        rest = b"\0\7\0\1ping"
        self.send(1, to, b"\x08\0" + checksum(b"\x08\0" + rest) + rest)
        while (frame := self.wire.recv(2048))[12:14] != b"\x08\0":
            pass
        return frame[26:30] == inet_aton(to) and frame[34:] == b"\0\0" + checksum(rest) + rest

    def wait_for_answer_from(self, address):
        while self.wire.recv(2048)[26:30] != inet_aton(address):
            pass


def is_untouched(server):
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept() if server.type == SOCK_STREAM else server.recv(1)
    return True
