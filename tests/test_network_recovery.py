"""The network server's processes are killed while clients keep it busy."""

import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from framework.guest import wait_until
from framework.hosting import exchange
from framework.site import HOST, OUTSIDE


def client(site, seed, is_over):
    """Returns how many requests were echoed before it was over. One with an even seed keeps its connection."""
    chance, count, connections = random.Random(seed), 0, site.outside.sockets()
    while not is_over.is_set():
        with next(connections) as connection, connection.makefile("rb") as replies:
            connection.connect((HOST, 8007))
            while True:
                request = chance.randbytes(chance.choice([1, 100, 5000, 100_000]))
                connection.sendall(request)
                assert replies.read(len(request)) == request
                count += 1
                if seed % 2 or is_over.is_set():
                    break
            connection.shutdown(socket.SHUT_WR)
            assert replies.read() == b""
    return count


@pytest.mark.parametrize("network", ["server", "app"])
@pytest.mark.parametrize("kills", [100, pytest.param(2000, marks=pytest.mark.full)])
def test_kills_under_load_cost_no_request(site, on_site, network, kills):
    on_site("network", "create", "app")
    on_site.serve("web", f"--network={network}", "-p8007:7")
    supervisor, chance, is_over = site.host.process_named("netsupervisor"), random.Random(1), threading.Event()
    children, killed = f"/proc/{supervisor}/task/{supervisor}/children", set()
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, site, seed, is_over) for seed in range(8)]
        try:
            while len(killed) < kills and not any(it.done() for it in clients):
                # Mostly at work, and now and then while it recovers.
                time.sleep(chance.choice([0.001, 0.006, 0.02, 0.05]) * chance.random() + 0.001)
                with open(children) as listing, suppress(ProcessLookupError):
                    for worker in map(int, listing.read().split()):
                        os.kill(worker, signal.SIGKILL)
                        killed.add(worker)
        finally:
            is_over.set()
        assert min(it.result() for it in clients) > 0
    worker = site.host.network_server()
    # The standard streams, the guest's three and its log, two listeners, the door, epoll and netlink.
    wait_until(lambda: len(os.listdir(f"/proc/{worker}/fd")) == 12, "the end of every connection")


@pytest.mark.parametrize("network", ["server", "app"])
def test_a_worker_is_replaced_though_clients_have_used_up_its_descriptors(site, on_site, network):
    on_site("network", "create", "app")
    site.host.enter += ["prlimit", "--nofile=512:512"]
    on_site.serve("web", f"--network={network}", "-p8007:7")
    first, *others = [site.outside.open() for _ in range(600)]
    for connection in first, *others:
        connection.connect((HOST, 8007))
    wait_until(lambda: len(os.listdir(f"/proc/{site.host.network_server()}/fd")) > 220, "many clients")
    for _ in range(3):
        site.host.kill("solo5-netserver")
        first.send(b"still")
        assert first.recv(9) == b"still"


def test_a_flow_of_datagrams_keeps_its_port(site, on_site):
    outside = site.outside.bound(OUTSIDE, 7, socket.SOCK_DGRAM)
    guest = on_site.start("run", "--rm", on_site.image, "peer", "udp", OUTSIDE, 7)
    _, source = outside.recvfrom(100)
    site.host.kill("solo5-netserver")
    outside.sendto(b"late", source)
    assert guest.finish().stdout == "late\n"


@pytest.mark.parametrize("victim", ["netsupervisor", "netstandby"])
def test_a_guest_that_has_sent_nothing_yet_keeps_its_way_out(site, on_site, victim):
    site.outside.serve(OUTSIDE, 7, lambda data, *_: data)
    on_site.serve("quiet")
    for _ in range(2):
        site.host.process_named("netstandby")
        site.host.kill(victim)
    assert on_site("exec", "quiet", "peer", "tcp", OUTSIDE, 7) == "hello"
    on_site("kill", "quiet")
    wait_until(lambda: not site.host.processes(), "the helpers' end")


def test_a_crash_while_no_guest_is_served_frees_the_ports(site, on_site):
    on_site.serve("web", "--network=server", "-p8007:7")
    os.kill(site.host.network_server(), signal.SIGSYS)
    wait_until(lambda: "solo5-netserver" not in site.host.processes().values(), "the server's end")
    pytest.raises(ConnectionRefusedError, exchange, site.outside, HOST, 8007)
