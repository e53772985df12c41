"""`network mode`, which moves a running guest between its tap and the network server."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from socket import SOCK_DGRAM

import pytest
from framework.guest import wait_until
from framework.hosting import exchange
from framework.site import HOST, OUTSIDE

GUEST, GATEWAY = "10.77.0.2", "10.77.0.1"
WEB = "--network=container:web"


@pytest.fixture(params=["published", "own"])
def on_tap(request, site):
    """The options for a guest on each kind of tap."""
    address = [f"--ip={GUEST}/24", f"--gateway={GATEWAY}"]
    if request.param == "published":
        site.host.shell("echo 1 > /proc/sys/net/ipv4/ip_forward")
        return [*address, "-p8007-8008:7-8"]
    site.host.shell(f"ip tuntap add tap0 mode tap; ip address add {GATEWAY}/24 dev tap0; ip link set tap0 up")
    return [*address, "--tap=tap0"]


def test_a_busy_connection_goes_on_through_every_change(site, on_site, on_tap):
    on_site.serve("web", *on_tap)
    assert on_site("network", "mode", "web") == "direct"
    data = random.Random(1).randbytes(4 << 20)
    with site.host.open() as client, ThreadPoolExecutor(2) as pool, client.makefile("rb") as replies:
        client.connect((GUEST, 7))
        for mode in ["server", "direct"] * 5:
            change = pool.submit(on_site, "network", "mode", "web", mode)
            while not change.done():
                pool.submit(client.sendall, data)
                assert replies.read(len(data)) == data
            assert change.result() == on_site("network", "mode", "web") == mode


def test_only_in_server_mode_do_frames_pass_the_server_and_a_new_worker_keeps_the_mode(site, on_site, on_tap):
    on_site.serve("web", *on_tap)
    for mode in "server", "direct":
        on_site("network", "mode", "web", mode)
        site.host.kill("solo5-netserver")
        assert on_site("network", "mode", "web") == mode
        assert exchange(site.host, GUEST, 7) == b"hello"
        os.kill(worker := site.host.network_server(), signal.SIGSTOP)
        with site.host.open(SOCK_DGRAM) as client:
            client.sendto(b"hello", (GUEST, 7))
            if mode == "server":
                patience = client.gettimeout()
                client.settimeout(0.3)
                pytest.raises(TimeoutError, client.recv, 9)
                client.settimeout(patience)
                os.kill(worker, signal.SIGCONT)
            assert client.recv(9) == b"hello"
        os.kill(worker, signal.SIGCONT)
    on_site("restart", "-t0", "web")
    on_site.await_log("web", "ready", 2)
    assert exchange(site.host, GUEST, 7) == b"hello"


def test_a_sidecar_shares_a_tap_and_keeps_it_with_the_server(site, on_site, on_tap):
    on_site.serve("web", *on_tap)
    with site.host.open() as steady:
        steady.connect((GUEST, 7))
        assert on_site.serve("log", WEB, ports=[8]) == GUEST
        assert on_site("network", "mode", "web") == "server"
        on_site.refuse("network", "mode", "web", "direct", cause="its sidecars need the server")
        for port in 7, 8, 7:
            assert exchange(site.host, GUEST, port) == exchange(site.host, GUEST, port, kind=SOCK_DGRAM) == b"hello"
            assert on_site.ask(WEB, "tcp", "127.0.0.1", port) == "hello"
        pytest.raises(ConnectionRefusedError, exchange, site.host, GUEST, 9)
        assert "DUP" not in site.host.shell(f"ping -c2 -i0.2 {GUEST}")
        on_site("kill", "log")
        wait_until(lambda: on_site.attempt("network", "mode", "web", "direct").status == 0, "the sidecar's end")
        steady.send(b"still")
        assert steady.recv(9) == b"still"


@pytest.mark.parametrize("on_tap", ["published"], indirect=True)
def test_the_taps_rules_hold_for_the_server_and_a_sidecar(site, on_site, on_tap):
    site.host.serve(HOST, 7, lambda *_: b"reached")
    outside = site.outside.bound(OUTSIDE, 7, SOCK_DGRAM)
    on_site.serve("web", *on_tap)
    on_site.serve("log", WEB, ports=[8])
    assert exchange(site.outside, HOST, 8008) == b"hello"
    assert on_site.ask(WEB, "tcp", HOST, 7) == "Connection refused"
    site.host.shell("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
    on_site.run(
        WEB, "busybox", "sh", "-c", f"peer as 10.77.0.3 {OUTSIDE}; peer as {GUEST} {OUTSIDE}; busybox sleep 0.2"
    )
    assert outside.recv(100).rstrip(b"\0") == GUEST.encode()


def test_a_guest_without_a_tap_has_only_the_server(on_site):
    on_site.serve("web")
    on_site.serve("closed", "--network=none")
    assert on_site("network", "mode", "web", "server") == "server"
    on_site.refuse("network", "mode", "web", "direct", cause="it was given no tap")
    on_site.refuse("network", "mode", "closed", "server", cause="no mode to change")
    on_site("kill", "web")
    on_site.refuse("network", "mode", "web", "server", cause="not running")
