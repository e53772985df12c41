"""Containers that share a network namespace, which is the host of a `site`."""

import os
import subprocess
from socket import SOCK_DGRAM, SOCK_STREAM

import pytest
from framework.guest import wait_until
from framework.hosting import exchange, name_server
from framework.oci import capabilities
from framework.process import status
from framework.site import HOST, HOST6, OUTSIDE, OUTSIDE6
from harness.archives import add_file

IN_POD = {"io.kubernetes.cri.sandbox-id": "pod"}
REFUSED = "Connection refused"


class Pod:
    def __init__(self, oci, site):
        self.oci, self.site = oci, site
        self.linux = {"namespaces": [{"type": "pid"}, {"type": "mount"}, {"type": "network"}]}
        self.linux["namespaces"][-1]["path"] = str(site.host.namespace)

    def start(self, *command, until, annotations=IN_POD, **changes):
        name = self.oci.start(*command, linux=self.linux, annotations=annotations, **changes)
        wait_until(lambda: until in self.oci.output(name), repr(until))
        return name

    def serve(self, *ports, **how):
        return self.start("peer", "serve", *map(str, ports), until="ready", **how)

    def run(self, *command, annotations=IN_POD, **changes):
        result = self.oci.run(*map(str, command), linux=self.linux, annotations=annotations, **changes)
        return (result.stdout + result.stderr).strip()


@pytest.fixture
def pod(oci, site, peer_programs):
    for name in "peer", "talk":
        subprocess.run(["cp", peer_programs / name, oci.root / "bin"], check=True)
    for library in subprocess.run(["ldd", peer_programs / "peer"], capture_output=True, text=True).stdout.split():
        if library.startswith("/"):
            add_file(oci.root, os.path.realpath(library), library)
    return Pod(oci, site)


def test_containers_reach_each_other_and_the_namespace_reaches_them(site, pod):
    pod.serve(7)
    pod.serve(8)
    site.host.serve("127.0.0.1", 9, lambda *_: b"native")
    for protocol, kind in ("tcp", SOCK_STREAM), ("udp", SOCK_DGRAM):
        for address in "127.0.0.1", HOST:
            assert [pod.run("peer", protocol, address, port) for port in (7, 8, 10)] == ["hello", "hello", REFUSED]
            assert exchange(site.host, address, 7, kind=kind) == b"hello"
        assert pod.run("peer", protocol, "127.0.0.1", 9) == "native"
        assert exchange(site.outside, HOST, 7, kind=kind) == exchange(site.outside, HOST, 8, kind=kind) == b"hello"
    assert exchange(site.outside, HOST, 8, b"who", SOCK_DGRAM) == OUTSIDE.encode()
    pytest.raises(ConnectionRefusedError, exchange, site.outside, HOST, 10)


def test_a_port_is_one_containers_until_it_is_closed(site, pod):
    first = pod.start("sh", "-c", "peer serve 7; echo closed; exec sleep 1000", until="ready")
    assert "Address already in use" in pod.run("nc", "-l", "-p", "7")
    pod.oci.must("exec", first, "killall", "peer")
    wait_until(lambda: not site.host.shell("ss -Hltun"), "the port's release")
    pod.serve(7)
    assert exchange(site.outside, HOST, 7) == b"hello"


def test_a_server_on_the_loopback_is_closed_to_the_outside_and_sees_its_clients(site, pod):
    site.add_ipv6()
    (pod.oci.root / "www/cgi-bin").mkdir(parents=True)
    (script := pod.oci.root / "www/cgi-bin/who").write_text("#!/bin/sh\necho; echo $REMOTE_ADDR\n")
    script.chmod(0o755)
    pod.start("sh", "-c", "httpd -h /www -p 127.0.0.1:81; httpd -h /www; echo ready; exec sleep 1000", until="ready")
    fetch = "curl -s --noproxy '*' http://{}/cgi-bin/who"
    assert site.host.shell(fetch.format("127.0.0.1:81")).strip() == "127.0.0.1"
    pytest.raises(ConnectionRefusedError, exchange, site.outside, HOST, 81)
    assert site.outside.shell(fetch.format(HOST)).strip() == f"[::ffff:{OUTSIDE}]"
    assert site.outside.shell(fetch.format(f"[{HOST6}]")).strip() == f"[{OUTSIDE6}]"


def test_dockers_resolver_is_reached_through_the_namespaces_rules(site, pod, tmp_path):
    site.host.serve("127.0.0.11", 5353, name_server(OUTSIDE))
    site.outside.serve(OUTSIDE, 7, lambda data, source, _: source.encode())
    site.host.shell("""nft 'add table ip t; add chain ip t c { type nat hook output priority -100; };
        add rule ip t c ip daddr 127.0.0.11 meta l4proto { tcp, udp } th dport 53 dnat to 127.0.0.11:5353'""")
    (tmp_path / "resolver").write_text("nameserver 127.0.0.11\noptions ndots:0\n")
    mount = {
        "destination": "/etc/resolv.conf",
        "source": str(tmp_path / "resolver"),
        "type": "bind",
        "options": ["bind"],
    }
    docker = {"annotations": {}, "mounts": [mount]}
    assert pod.run("peer", "tcp", "db", 7, **docker) == HOST
    assert pod.run("peer", "find", "db", "tcp", **docker) == OUTSIDE
    assert OUTSIDE in pod.run("nslookup", "-type=a", "db", **docker)


def test_a_container_on_two_networks_is_reached_on_both(site, pod):
    site.host.shell(f"""
        ip link add eth1 type veth peer name eth1 netns {site.outside.holder.pid}
        ip address add 192.0.2.1/24 dev eth1; ip link set eth1 up
    """)
    site.outside.shell("ip address add 192.0.2.2/24 dev eth1; ip link set eth1 up")
    pod.serve(7, annotations={})
    for address in HOST, "192.0.2.1":
        assert exchange(site.outside, address, 7) == exchange(site.outside, address, 7, kind=SOCK_DGRAM) == b"hello"


def test_a_container_is_reached_on_an_address_that_came_after_its_start(site, pod):
    pod.serve(7)
    site.host.shell("ip address add 192.0.2.1/24 dev lo")
    assert exchange(site.host, "192.0.2.1", 7) == b"hello"


@pytest.mark.parametrize("groups", ["1 0", "0 0", "5 9"])
def test_ping_goes_out_whichever_groups_the_namespace_allows(site, pod, groups):
    site.host.shell(f"echo {groups} > /proc/sys/net/ipv4/ping_group_range")
    raw = {"capabilities": capabilities("NET_RAW")}
    assert f"bytes from {OUTSIDE}" in pod.run("ping", "-c1", "-W5", OUTSIDE, process=raw)


def test_no_guest_takes_the_interface_from_others_and_the_annotation_chooses(site, pod):
    direct, server = ({"solo5-nabla.network": mode} for mode in ("direct", "server"))
    first = pod.serve(7, annotations=IN_POD | direct)
    assert "nabla" in site.host.shell("ip link")
    assert "another guest is running" in pod.oci.refusal("true", linux=pod.linux, annotations=IN_POD)
    pod.oci.must("kill", first, "KILL")
    wait_until(lambda: "nabla" not in site.host.shell("ip link"), "the first guest's end")

    pod.serve(7, annotations=server)
    pod.serve(8, annotations={})
    assert "another guest is running" in pod.oci.refusal("true", linux=pod.linux, annotations=direct)
    assert exchange(site.outside, HOST, 7) == exchange(site.outside, HOST, 8) == b"hello"


def test_a_low_port_takes_the_containers_capability_and_the_server_has_no_other(site, pod):
    assert "Permission denied" in pod.run("nc", "-l", "-p", "80", process={"capabilities": capabilities("KILL")})
    pod.serve(80)
    worker = status(site.host.process_named("solo5-podserver"))
    assert (int(worker["CapPrm"], 16), worker["Seccomp"]) == (1 << 10, "2")


def test_ports_and_connections_outlast_kills(site, pod):
    pod.serve(7)
    with site.outside.open() as steady, site.outside.open(SOCK_DGRAM) as datagrams:
        for client in steady, datagrams:
            client.connect((HOST, 7))
        for victim in "solo5-podserver", "netsupervisor", "netstandby":
            site.host.kill(victim)
            assert exchange(site.host, "127.0.0.1", 7) == b"hello"
            for client in steady, datagrams:
                client.send(b"still")
                assert client.recv(9) == b"still"


def test_a_container_that_exits_has_delivered_all_to_its_neighbour(pod):
    reader = pod.start("talk", "accept:7", "read", until="listening")
    assert "write 30000000 done" in pod.run("talk", "connect:127.0.0.1:7", "write:30000000")
    wait_until(lambda: "read " in pod.oci.output(reader), "the stream's end")
    assert "read 30000000 done" in pod.oci.output(reader)
