"""The `site` fixture: a host with namespaces of its own, joined to an outside that has its own too."""

import ctypes
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from harness.namespace import CLONE_NEWNET

from framework.guest import PATIENCE, wait_until
from framework.images import output_of
from framework.process import status

HOST, OUTSIDE = "203.0.113.1", "203.0.113.2"
HOST6, OUTSIDE6 = "2001:db8::1", "2001:db8::2"


class Machine:
    """A network namespace and a mount namespace. `enter` goes before a command that is to run in them."""

    def __init__(self, stack):
        self.stack = stack
        command = ["unshare", "--net", "--mount", "sh", "-c", "ip link set lo up && echo && exec cat"]
        self.holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert self.holder.stdout.readline()
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount"]
        self.namespace = Path(f"/proc/{self.holder.pid}/ns/net")

    def shell(self, script):
        return output_of(*self.enter, "sh", "-ec", script)

    def open(self, kind=socket.SOCK_STREAM, family=socket.AF_INET, protocol=0):
        with ThreadPoolExecutor(1) as thread:
            return self.stack.enter_context(thread.submit(next, self.sockets(kind, family, protocol)).result())

    def sockets(self, kind=socket.SOCK_STREAM, family=socket.AF_INET, protocol=0):
        """Yields new ones without end. It moves the calling thread into the namespace for good."""
        with self.namespace.open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        while True:
            made = socket.socket(family, kind, protocol)
            made.settimeout(PATIENCE)
            yield made

    def bound(self, address, port, kind=socket.SOCK_STREAM):
        made = self.open(kind, socket.AF_INET6 if ":" in address else socket.AF_INET)
        made.bind((address, port))
        if kind == socket.SOCK_STREAM:
            made.listen()
        return made

    def serve(self, address, port, answer):
        """Answers each datagram, and each TCP client's first piece, with `answer(data, client's address, is_tcp)`."""
        listener, datagrams = self.bound(address, port), self.bound(address, port, socket.SOCK_DGRAM)

        def serve_tcp():
            client, (source, *_) = listener.accept()
            with client:
                client.sendall(answer(client.recv(4096), source, True))

        def serve_udp():
            data, source = datagrams.recvfrom(4096)
            if source is None:
                raise OSError("shut down")
            datagrams.sendto(answer(data, source[0], False), source)

        def repeat(step):
            with suppress(OSError):
                while True:
                    step()

        def stop(served, thread):
            with suppress(OSError):
                served.shutdown(socket.SHUT_RDWR)
            thread.join()

        for served, step in (listener, serve_tcp), (datagrams, serve_udp):
            served.settimeout(None)
            thread = threading.Thread(target=repeat, args=[step])
            thread.start()
            self.stack.callback(stop, served, thread)

    def allow_ping(self):
        """For every group that this user namespace has."""
        first, _, count = map(int, Path("/proc/self/gid_map").read_text().split()[-3:])
        self.shell(f"echo 0 {min(first + count, 1 << 31) - 1} > /proc/sys/net/ipv4/ping_group_range")

    def processes(self):
        """The name of each live process in it, by id."""
        found, ours = {}, os.readlink(self.namespace)
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(folder / "ns/net") == ours and int(folder.name) != self.holder.pid:
                    found[int(folder.name)] = Path(os.readlink(folder / "exe")).name.split(".")[0]
        return found

    def network_server(self):
        return self.process_named("solo5-netserver")

    def process_named(self, name):
        """By the name that ps shows, which tells a server's worker from its supervisor."""

        def find():
            with suppress(OSError):
                found = [pid for pid in self.processes() if status(pid)["Name"] == name]
                # A new process has its parent's name for a moment.
                return found if len(found) == 1 else None

        return wait_until(find, f"one {name}")[0]

    def kill(self, name):
        os.kill(pid := self.process_named(name), signal.SIGKILL)
        wait_until(lambda: pid not in self.processes(), "its end")

    def state(self):
        """All that a guest's network could leave behind."""
        return self.shell("ls /proc/sys/net/ipv4/conf; ip -4 route; nft list ruleset"), self.processes()


class Site:
    def __init__(self, stack, folder):
        self.host, self.outside = Machine(stack), Machine(stack)
        self.resolv_conf = folder / "resolv.conf"
        self.resolv_conf.write_text(f"nameserver {OUTSIDE}\n")
        self.host.shell(f"""
            mount --bind {self.resolv_conf} /etc/resolv.conf
            echo 0 > /proc/sys/net/ipv4/ip_forward
            ip link add eth0 type veth peer name eth0 netns {self.outside.holder.pid}
            ip address add {HOST}/24 dev eth0
            ip link set eth0 up
            ip route add default via {OUTSIDE}
        """)
        self.outside.shell(f"ip address add {OUTSIDE}/24 dev eth0; ip link set eth0 up")

    def add_ipv6(self):
        self.outside.shell(f"ip address add {OUTSIDE6}/64 dev eth0 nodad")
        self.host.shell(f"ip address add {HOST6}/64 dev eth0 nodad; ip -6 route add default via {OUTSIDE6}")


@pytest.fixture
def site(tmp_path):
    with ExitStack() as stack:
        yield Site(stack, tmp_path)
