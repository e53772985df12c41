"""`--network container:`: guests that share one address and one loopback."""

from socket import SOCK_DGRAM

import pytest
from framework.guest import image, wait_until
from framework.hosting import exchange, name_server
from framework.site import HOST, OUTSIDE

WEB = "--network=container:web"
REFUSED = "Connection refused"


@pytest.fixture(params=["bridge", "app"])
def network(request, on_site):
    on_site("network", "create", "app")
    return f"--network={request.param}"


def test_a_sidecar_and_its_owner_reach_each_other_on_the_loopback_and_their_address(on_site, network):
    address = on_site.serve("web", network)
    assert (
        on_site.serve("log", WEB, ports=[8]) == on_site.serve("third", "--network=container:log", ports=[9]) == address
    )
    for protocol in "tcp", "udp":
        for to in "127.0.0.1", address:
            assert [on_site.ask(WEB, protocol, to, port) for port in (7, 8, 9, 10)] == ["hello"] * 3 + [REFUSED]
        assert on_site("exec", "web", "peer", protocol, "127.0.0.1", 8) == "hello"
        assert on_site.attempt("exec", "web", "peer", protocol, "127.0.0.1", 10).stdout.strip() == REFUSED
    assert on_site.ask(WEB, "tcp6", "::1", 10) == REFUSED
    assert on_site.run(WEB, "busybox", "hostname").stdout.strip() == on_site.inspect("web")["Config"]["Hostname"]


def test_clients_reach_a_sidecars_ports_and_it_calls_out(site, on_site, network):
    site.outside.serve(OUTSIDE, 53, name_server(OUTSIDE))
    site.outside.serve(OUTSIDE, 7, lambda data, *_: data)
    on_site.serve("web", network, "-p8007-8009:7-9", "-p8007-8008:7-8/udp")
    on_site.serve("log", WEB, ports=[8])
    for port in 8007, 8008, 8007:
        assert exchange(site.outside, HOST, port) == exchange(site.outside, HOST, port, kind=SOCK_DGRAM) == b"hello"
    pytest.raises(ConnectionResetError, exchange, site.outside, HOST, 8009)
    assert on_site.ask(WEB, "tcp", "outside.test", 7) == on_site.ask(WEB, "udp", "outside.test", 7) == "hello"


def test_another_guest_reaches_a_sidecars_port_but_not_the_loopback(on_site):
    on_site("network", "create", "app")
    on_site.serve("web", "--network=app")
    on_site.serve("log", WEB, ports=[8])
    for protocol in "tcp", "udp":
        assert [on_site.ask("--network=app", protocol, "web", port) for port in (7, 8, 9)] == [
            "hello",
            "hello",
            REFUSED,
        ]
        assert on_site.ask("--network=app", protocol, "127.0.0.1", 7) == REFUSED


def test_all_that_a_sidecar_wrote_arrives_after_its_exit_and_a_kill_of_the_worker(site, on_site):
    web = on_site.talk("web", "", "accept:7", "wait", "read")
    web.expect("listening")
    sidecar = on_site.talk("log", WEB, "connect:127.0.0.1:7", "write:20000000")
    sidecar.expect("connect 0 done")
    site.host.kill("solo5-netserver")
    web.stdin.write(b"\n")
    web.expect("read 20000000 done")


@pytest.mark.parametrize("victim", ["web", "log"])
def test_a_killed_guests_connection_is_reset_in_the_other(site, on_site, victim):
    guests = {"web": on_site.talk("web", "", "accept:7", "read")}
    guests["web"].expect("listening")
    guests["log"] = on_site.talk("log", WEB, "connect:127.0.0.1:7", "read")
    guests["web"].expect("accept 0 done")
    on_site("kill", victim)
    del guests[victim]
    guests.popitem()[1].expect("read 0 Connection reset by peer")
    wait_until(lambda: not site.host.processes(), "the server's end")


def test_a_sidecar_has_its_owners_policy_and_loses_the_way_out_with_it(site, on_site):
    for port in 7, 8:
        site.outside.serve(OUTSIDE, port, lambda data, *_: data)
    on_site.serve("web", f"--allow-out={OUTSIDE}:7")
    assert [on_site.ask(WEB, "tcp", OUTSIDE, port) for port in (7, 8)] == ["hello", REFUSED]
    on_site.serve("log", WEB, ports=[8])
    on_site("kill", "web")
    assert on_site.attempt("exec", "log", "peer", "tcp", OUTSIDE, 7).stdout.strip() == "Network is unreachable"
    on_site.refuse("run", "--rm", WEB, on_site.image, cause="web is not running")


def test_what_a_sidecar_cannot_have_is_refused(on_site):
    on_site.serve("web")
    on_site.serve("closed", "--network=none")
    for flag in "-p8007:7", "--dns=192.0.2.1", "--allow-host", "--allow-out=a.test":
        on_site.refuse("run", WEB, flag, on_site.image, cause="the other instance decides")
    on_site.refuse("run", "--network=container:closed", on_site.image, cause="no network to share")
    on_site.refuse("run", WEB, image("ping"), cause="a unikernel can't share", status=1)
    for number in range(8):
        on_site.serve(f"side{number}", WEB, ports=[10 + number])
    on_site.refuse("run", "--rm", WEB, on_site.image, cause="limit of 8 sidecars")
    assert on_site("exec", "side0", "peer", "tcp", "127.0.0.1", 17) == "hello"
