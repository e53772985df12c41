"""What a guest may call. The host is a namespace of the test's own, and nothing is sent to a metadata service."""

import os
import signal
from socket import SOCK_DGRAM, SOCK_STREAM

import pytest
from framework.guest import wait_until
from framework.hosting import Host, RawGuest, both_paths, exchange, is_untouched, name_server
from framework.site import HOST, OUTSIDE

REFUSED = "Connection refused"


@both_paths
def test_the_hosts_addresses_are_closed_unless_allowed(site, host):
    site.host.shell("ip address add 203.0.113.9/24 dev eth0; ip route add local 192.0.2.0/24 dev lo")
    for address in HOST, "203.0.113.9", "192.0.2.77":
        site.host.serve(address, 7, lambda *_: b"reached")
        for protocol in "tcp", "udp":
            assert host.ask(protocol, address, 7) == REFUSED
            assert host.ask(protocol, address, 7, options=["--allow-host"]) == "reached"


@both_paths
def test_an_address_that_the_host_gains_is_closed_even_to_an_open_flow(site, host, wire):
    late = "203.0.113.9"
    site.outside.shell(f"ip address add {late}/24 dev eth0")
    site.outside.serve(late, 7, lambda data, *_: data)
    outside = site.outside.bound(OUTSIDE, 7, SOCK_DGRAM)
    private = [site.host.bound("0.0.0.0", 7, kind) for kind in (SOCK_STREAM, SOCK_DGRAM)]
    site.host.allow_ping()
    guest = RawGuest(host, wire)
    guest.datagram(late, 7, b"early")
    guest.wait_for_answer_from(late)
    site.host.shell(f"ip address add {late}/24 dev eth0")
    assert not guest.ping(late)
    for address in late, guest.gateway, "10.77.0.255", "203.0.113.255", "255.255.255.255", "224.0.0.1":
        guest.datagram(address, 7, b"late")
    guest.call(late, 7)
    guest.datagram(OUTSIDE, 7, b"last")
    assert outside.recv(9) == b"last"
    assert all(map(is_untouched, private))


@pytest.mark.parametrize("path", ["tap"])
def test_the_host_stays_closed_when_every_helper_is_killed(site, host, wire):
    guest = RawGuest(host, wire)
    helpers = [site.host.process_named(name) for name in ("solo5-netserver", "netsupervisor", "netstandby")]
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in helpers:
            os.kill(pid, number)
    wait_until(lambda: not set(helpers) & set(site.host.processes()), "their end")
    assert set(site.host.processes().values()) == {"solo5-nabla-core"}
    assert not guest.ping(HOST)
    assert guest.ping(OUTSIDE)


@both_paths
def test_a_name_server_on_the_host_is_asked_but_nothing_else_there(site, host):
    site.host.serve(HOST, 53, name_server("192.0.2.7"))
    site.host.serve(HOST, 7, lambda *_: b"reached")
    assert host.ask("udp", HOST, 53) == host.ask("tcp", HOST, 53) == REFUSED
    assert host.ask("find", "a.test", options=["--dns", HOST]) == "192.0.2.7"
    site.resolv_conf.write_text(f"nameserver {HOST}\n")
    assert host.ask("find", "a.test") == host.ask("find", "a.test", "tcp") == "192.0.2.7"
    assert host.ask("tcp", HOST, 7) == REFUSED


@both_paths
def test_another_guests_published_port_is_the_hosts(site, linux, peer, path):
    Host(site, linux, peer, "tap").serve("-p", "8007:7", "--ip=10.78.0.2/24", ports=[7, 8])
    assert exchange(site.host, "10.78.0.2", 8) == b"hello"
    host = Host(site, linux, peer, path)
    assert host.ask("tcp", HOST, 8007) == REFUSED
    assert host.ask("tcp", HOST, 8007, options=["--allow-host"]) == "hello"
    if path == "server":
        assert host.ask("tcp", "10.78.0.2", 8, options=["--allow-host"]) == REFUSED


@pytest.mark.parametrize("path", ["tap"])
@pytest.mark.parametrize("options", [[], ["--allow-host"]])
def test_a_taps_rules_refuse_metadata_services_but_for_replies_and_names(site, host, options):
    host.serve("-p", "8007:7", "--ip=10.77.0.2/24", "--dns=169.254.0.53", *options)
    chain = site.host.shell("nft list ruleset").split("chain access {")[1].split("}")[0]
    hook, foreign, *rules = [line.strip() for line in chain.strip().splitlines()]
    assert "hook prerouting" in hook and foreign.startswith('iif != "nabla')
    closed = ["169.254.0.0/16", "100.80.80.80", "100.96.0.96", "100.100.100.200", "168.63.129.16", "192.0.0.192"]
    assert rules[:19] == [
        "ct direction reply accept",
        "ct state invalid drop",
        *(f"{kind} dport 53 ip daddr {to} accept" for to in ("169.254.0.53", "10.77.0.1") for kind in ("tcp", "udp")),
        # The network server's own socket.
        "udp dport 4 ip daddr 10.77.0.1 accept",
        *(f"ip daddr {to} reject{how}" for to in closed for how in (" with tcp reset", "")),
    ]
