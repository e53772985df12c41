"""`run -p`, outbound connections and DNS, by each path. Nothing here leaves the namespaces of `site`."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from socket import SOCK_DGRAM, SOCK_STREAM, inet_aton

import pytest
from framework.guest import BIN, BUILD, PATIENCE, image, wait_until
from framework.hosting import Host, RawGuest, both_paths, exchange, is_untouched, name_server
from framework.site import HOST, HOST6, OUTSIDE, OUTSIDE6

NOBODY = 65534


def is_refused(machine, address, port):
    with machine.open() as client:
        return client.connect_ex((address, port)) != 0


@both_paths
def test_published_ports_answer_on_every_address(site, host, path):
    host.serve("-p", "8007:7", "-p", "80:7", "-p8007:7/udp", "--publish=9000-9001:8-9/udp", ports=[7, 8, 9])
    assert ("nabla" in site.host.shell("ip link")) == (path == "tap")
    for machine, address in (site.host, "127.0.0.1"), (site.host, "127.0.0.2"), (site.host, HOST), (site.outside, HOST):
        for port, kind in (8007, SOCK_STREAM), (80, SOCK_STREAM), (8007, SOCK_DGRAM), (9001, SOCK_DGRAM):
            assert exchange(machine, address, port, kind=kind) == b"hello", (address, port, kind)
    assert exchange(site.host, "::1", 8007) == b"hello"
    assert exchange(site.outside, HOST, 9000, b"who", SOCK_DGRAM) == OUTSIDE.encode()
    assert exchange(site.host, "127.0.0.1", 8007, bytes(20000), SOCK_DGRAM) == bytes(20000)


@both_paths
def test_a_server_that_speaks_first_is_heard(site, host):
    script = "echo ready; exec busybox nc -ll -p 25 -e busybox echo 220"
    host.start("run", "-p", "8025:25", host.linux.build(shutil.which("busybox")), "busybox", "sh", "-c", script).expect(
        "ready"
    )

    def greeting():
        with site.outside.open() as client, contextlib.suppress(ConnectionError):
            client.connect((HOST, 8025))
            return client.recv(100)

    assert wait_until(greeting, "the greeting") == b"220\n"


@both_paths
def test_a_long_stream_arrives_whole(site, host):
    host.serve("-p", "8007:7")
    data = random.Random(1).randbytes(16 << 20)
    with site.outside.open() as client, ThreadPoolExecutor(1) as sender:
        client.connect((HOST, 8007))
        sender.submit(client.sendall, data)
        assert client.makefile("rb").read(len(data)) == data


@both_paths
def test_a_port_on_the_loopback_is_closed_to_the_outside(site, host):
    host.serve("-p", "127.0.0.1:8007:7", "-p", "8008:7")
    assert exchange(site.host, "127.0.0.1", 8007) == b"hello"
    assert is_refused(site.outside, HOST, 8007)
    site.outside.shell(f"""
        echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet
        ip address del 127.0.0.1/8 dev lo
        ip route add 127.0.0.1 via {HOST}
    """)
    with site.outside.open() as neighbour:
        neighbour.setblocking(False)
        neighbour.connect_ex(("127.0.0.1", 8007))
        assert exchange(site.outside, HOST, 8008) == b"hello"
        pytest.raises(OSError, neighbour.getpeername)


@both_paths
def test_a_guest_finds_and_calls_an_outside_host(site, host):
    site.outside.serve(OUTSIDE, 53, name_server(OUTSIDE))
    site.outside.serve(OUTSIDE, 7, lambda data, source, _: data + b" from " + source.encode())
    for protocol in "tcp", "udp":
        assert host.ask(protocol, "outside.test", 7) == f"hello from {HOST}"
        assert host.ask(protocol, OUTSIDE, 9) == "Connection refused"


@both_paths
def test_a_name_server_on_the_hosts_loopback_is_reachable_and_nothing_else_there(site, host):
    answer = name_server("192.0.2.7")
    # As systemd-resolved, it answers only the loopback.
    site.host.serve("127.0.0.53", 53, lambda data, source, tcp: answer(data, source, tcp) * source.startswith("127."))
    site.host.serve("127.0.0.1", 7, lambda *_: b"secret")
    site.resolv_conf.write_text("nameserver 127.0.0.53\n")
    assert host.ask("find", "a.test") == host.ask("find", "a.test", "tcp") == "192.0.2.7"
    options = [f"--network={host.path}", "--ip=10.77.0.2/24", "--gateway=10.77.0.1", "--allow-host"]
    for protocol in "tcp", "udp":
        assert host.ask(protocol, "10.77.0.1", 7, options=options) == "Connection refused"


def test_a_guest_calls_out_on_ipv6_where_the_host_can_but_not_to_the_host(site, host):
    assert host.ask("tcp6", OUTSIDE6, 7) == "Network is unreachable"
    site.add_ipv6()
    site.host.allow_ping()
    site.outside.serve(OUTSIDE6, 7, lambda data, source, _: data + b" from " + source.encode())
    site.host.serve(HOST6, 7, lambda *_: b"reached")
    for protocol in "tcp6", "udp6":
        assert host.ask(protocol, OUTSIDE6, 7) == f"hello from {HOST6}"
        assert host.ask(protocol, OUTSIDE6, 9) == host.ask(protocol, HOST6, 7) == "Connection refused"
        assert host.ask(protocol, HOST6, 7, options=["--allow-host"]) == "reached"
    assert f"bytes from {OUTSIDE6}" in host.start("run", host.peer, "busybox", "ping", "-c1", OUTSIDE6).finish().stdout


@pytest.mark.parametrize("path", ["tap"])
def test_a_guest_waits_for_the_route_of_the_last_one_with_its_address(site, host):
    address = ["--ip=10.77.0.2/24", "--network=tap"]
    first = host.serve(*address)
    os.kill(worker := site.host.network_server(), signal.SIGSTOP)
    first.kill()
    first.wait()
    second = host.start("run", *address, host.peer, "peer", "serve", 7)
    wait_until(lambda: site.host.shell("ip -o link").count("nabla") == 2 or second.poll() is not None, "its tap")
    time.sleep(0.1)
    os.kill(worker, signal.SIGCONT)
    second.expect("ready")


def test_names_can_be_chosen_and_the_network_left_out(site, host):
    site.host.serve("127.0.0.9", 53, name_server("192.0.2.9"))
    assert host.ask("find", "a.test", options=["--dns", "127.0.0.9"]) == "192.0.2.9"
    assert host.ask("find", "db", options=["--add-host", "db:192.0.2.5"]) == "192.0.2.5"
    assert host.ask("tcp", OUTSIDE, 7, options=["--network=none"]) == "Network is unreachable"


def test_a_silent_guest_starts_no_program_and_is_the_callers_process(site, host):
    server = host.serve()
    running = site.host.processes()
    assert running[server.pid] == "solo5-nabla-core"
    assert "solo5-netserver" not in running.values()
    server.kill()
    wait_until(lambda: not site.host.processes(), "the waiting helper's end")


def test_ports_are_published_on_a_host_without_a_route(site, host):
    site.host.shell("ip link delete eth0")
    host.serve("-p", "8007:7")
    assert exchange(site.host, "127.0.0.1", 8007) == b"hello"


def test_a_host_with_a_firewall_gets_the_server(site, linux, peer):
    site.host.shell("nft 'add table inet f; add chain inet f f { type filter hook forward priority 0; policy drop; }'")
    Host(site, linux, peer, "tap").serve("-p", "8007:7")
    assert exchange(site.outside, HOST, 8007) == b"hello"


@both_paths
@pytest.mark.parametrize(("kind", "protocol"), [(SOCK_STREAM, "tcp"), (SOCK_DGRAM, "udp")])
def test_a_port_in_use_fails_the_command_and_leaves_nothing(site, host, kind, protocol):
    before = site.host.state()
    site.host.bound("127.0.0.1", 8008, kind)
    result = host.start("run", "-p", "8007:7", "-p", f"8008:7/{protocol}", host.peer).finish()
    assert result.status != 0 and f"8008/{protocol}: address in use" in result.stderr
    wait_until(lambda: site.host.state() == before, "a clean host")
    assert json.loads(host.start("ps", "-a", "--json").finish().stdout) == []


@both_paths
@pytest.mark.parametrize("victim", ["solo5-nabla-core", "solo5-netserver"])
def test_a_kill_leaves_nothing_and_the_port_can_be_taken_again(site, host, victim):
    before = site.host.state()
    steady_client = site.outside.open(SOCK_DGRAM)
    for _ in range(2):
        server = host.serve("-p", "8007:7", "-p", "8007:7/udp")
        steady_client.sendto(b"hello", (HOST, 8007))
        assert steady_client.recv(9) == b"hello"
        assert exchange(site.host, "127.0.0.1", 8007) == b"hello"
        running = site.host.processes()
        for name in victim, "solo5-nabla-core":
            for pid in [pid for pid in running if running[pid] == name]:
                subprocess.run(["kill", "-9", str(pid)], capture_output=True)
        server.finish()
    wait_until(lambda: site.host.state() == before, "a clean host")


@both_paths
def test_published_ports_outlast_a_killed_server(site, host):
    before = site.host.state()
    server = host.serve("-p", "8007:7", "-p", "8007:7/udp")
    client = site.outside.open(SOCK_DGRAM)
    for _ in range(3):
        site.host.kill("solo5-netserver")
        assert exchange(site.host, "127.0.0.1", 8007) == exchange(site.outside, HOST, 8007) == b"hello"
        client.sendto(b"hello", (HOST, 8007))
        assert client.recv(9) == b"hello"
    server.kill()
    wait_until(lambda: site.host.state() == before, "a clean host")


def test_a_guest_calls_out_again_after_its_server_is_killed(site, host, wire):
    site.outside.serve(OUTSIDE, 7, lambda data, *_: data)
    guest = RawGuest(host, wire)
    for _ in range(2):
        guest.datagram(OUTSIDE, 7, b"hello")
        guest.wait_for_answer_from(OUTSIDE)
        site.host.kill("solo5-netserver")


@both_paths
def test_a_unikernel_without_a_gateway_serves_the_outside(site, host, disk, path):
    address = ["--ip=10.0.0.2/24"] * (path == "tap")
    host.start("run", "-p", "6380:6379", *address, f"--block:storage={disk()}", image("kv")).expect("6379")
    assert ("nabla" in site.host.shell("ip link")) == (path == "tap")
    for machine, address in (site.outside, HOST), (site.host, "127.0.0.1"):
        assert exchange(machine, address, 6380, b"PING\r\n") == b"+PONG\r\n"


@pytest.mark.parametrize("tender", ["solo5-spt", "solo5-hvt"])
def test_solo5s_tenders_publish_a_port_and_leave_nothing(site, host, disk, tender):
    host.command[-1] = BIN / tender
    server = host.start("-p", "6380:6379", f"--block:storage={disk()}", image("kv"))
    server.expect("6379")
    assert exchange(site.outside, HOST, 6380, b"PING\r\n") == b"+PONG\r\n"
    server.kill()
    wait_until(lambda: not site.host.processes(), "the helpers' end")
    assert not (host.linux.home / "instances").exists()


def test_a_user_who_is_not_root_publishes_calls_out_and_has_networks(site, host, images):
    if (
        str(NOBODY) not in Path("/proc/self/uid_map").read_text()
        and "4294967295" not in Path("/proc/self/uid_map").read_text()
    ):
        pytest.skip("the tests run as a user who isn't root, and can't become another")
    site.outside.serve(OUTSIDE, 7, lambda data, *_: data)
    site.host.shell("echo 1 > /proc/sys/net/ipv4/ip_forward")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for part in "bin", "lib/solo5-nabla":
            shutil.copytree(BUILD / part, f"{folder}/{part}", symlinks=True)
        os.mkdir(f"{folder}/images")
        shutil.copy(images.folder / f"images/{host.peer}:latest.image", f"{folder}/images")
        os.chown(folder, NOBODY, NOBODY)
        user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        host.command = [*site.host.enter, *user, "env", f"SOLO5_NABLA_HOME={folder}", f"{folder}/bin/solo5-nabla"]
        assert host.ask("tcp", OUTSIDE, 7) == "hello"
        assert host.start("network", "create", "app").finish().status == 0
        db = host.serve("--rm", "--name=db", "--network=app")
        assert host.ask("tcp", "db", 7, options=["--rm", "--network=app"]) == "hello"
        assert host.ask("tcp", "127.0.0.1", 7, options=["--rm", "--network=container:db"]) == "hello"
        assert host.ask("tcp", OUTSIDE, 7, options=[f"--allow-out={OUTSIDE}"]) == "hello"
        db.kill()
        assert "below 1024 take root" in host.start("run", "-p", "80:7", host.peer).finish().stderr
        server = host.serve("-p", "8007:7", "-p", "8007:7/udp")
        assert exchange(site.outside, HOST, 8007) == exchange(site.outside, HOST, 8007, kind=SOCK_DGRAM) == b"hello"
        server.kill()
        wait_until(lambda: not site.host.processes(), "the end of its processes")


@both_paths
def test_forged_frames_reach_neither_the_loopback_nor_the_outside(site, host, wire):
    private = [site.host.bound("127.0.0.1", 7, kind) for kind in (SOCK_STREAM, SOCK_DGRAM)]
    outside = site.outside.bound(OUTSIDE, 7, SOCK_DGRAM)
    site.outside.bound(OUTSIDE, 7)
    guest = RawGuest(host, wire, "--allow-host")
    for address in "127.0.0.1", "0.0.0.0", guest.gateway:
        guest.call(address, 7)
        guest.datagram(address, 7, b"forged")
    guest.datagram(OUTSIDE, 7, b"forged", source="10.77.0.3")
    guest.datagram(OUTSIDE, 7, b"honest")
    assert outside.recv(100) == b"honest"
    guest.call(OUTSIDE, 7)
    guest.wait_for_answer_from(OUTSIDE)
    assert all(map(is_untouched, private))


@both_paths
def test_a_guest_cannot_take_anothers_datagrams_or_reach_its_other_ports(site, host, wire):
    host.serve("-p", "8007:7/udp", "--ip=10.78.0.2/24", ports=[7, 8])
    outside = site.outside.bound(OUTSIDE, 7, SOCK_DGRAM)
    guest = RawGuest(host, wire, "--allow-host")
    guest.datagram(OUTSIDE, 7, b"mine", source_port=8007)
    assert outside.recv(100) == b"mine"
    assert exchange(site.outside, HOST, 8007, kind=SOCK_DGRAM) == b"hello"
    guest.datagram("10.78.0.2", 8, b"hidden")
    guest.datagram(HOST, 8007, b"public")
    while not (frame := guest.wire.recv(2048)).endswith(b"public"):
        assert not frame.endswith(b"hidden")


def test_the_server_is_one_confined_process_under_either_name(site, host):
    host.serve("--network=passt", "-p", "8007:7")
    assert exchange(site.outside, HOST, 8007) == b"hello"
    status = Path(f"/proc/{site.host.network_server()}/status").read_text()
    assert {"Seccomp:\t2", "Threads:\t1", "CapPrm:\t" + "0" * 16} <= set(status.splitlines())


@both_paths
def test_the_longest_datagram_passes_both_ways(site, host):
    host.serve("-p", "8007:7/udp")
    data = random.Random(1).randbytes(65507)
    assert exchange(site.outside, HOST, 8007, data, SOCK_DGRAM) == data


def test_a_unikernel_gets_its_address_by_dhcp(host, wire):
    guest = RawGuest(host, wire)

    def ask(kind, options=b""):
        head = b"\1\1\6\0abcd" + bytes(20) + guest.mac + bytes(202) + bytes([99, 130, 83, 99, 53, 1, kind])
        guest.datagram("255.255.255.255", 67, head + options + b"\xff", source_port=68, source="0.0.0.0")
        reply = guest.wire.recv(2048)[42:]
        found, rest = {}, reply[240:]
        while rest[0] != 255:
            found[rest[0]], rest = rest[2 : 2 + rest[1]], rest[2 + rest[1] :]
        assert reply[:8] == b"\2\1\6\0abcd"
        return found[53][0], reply[16:20], found.get(1), found.get(3), found.get(6)

    address, gateway = inet_aton(guest.address), inet_aton(guest.gateway)
    lease = address, inet_aton("255.255.255.0"), gateway, gateway
    assert ask(1) == (2, *lease)
    assert ask(3, b"\x32\4" + address) == (5, *lease)
    assert ask(3, b"\x32\4" + inet_aton("10.77.0.9"))[0] == 6


@both_paths
def test_a_program_with_every_capability_sends_only_under_its_own_address(site, host, path, peer_programs):
    outside = site.outside.bound(OUTSIDE, 7, SOCK_DGRAM)
    site.host.shell("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
    script = f"""
        {peer_programs}/peer as 10.77.0.3 {OUTSIDE}
        busybox ip address add 10.77.0.4/24 dev eth0
        {peer_programs}/peer as 10.77.0.4 {OUTSIDE}
        {peer_programs}/peer as 10.77.0.2 {OUTSIDE}
        echo sent; read line
    """
    tools = host.linux.build(peer_programs / "peer", shutil.which("busybox"))
    options = ["-i", f"--network={path}", "--ip=10.77.0.2/24", "--cap-add=ALL"]
    host.start("run", *options, tools, "busybox", "sh", "-ec", script, stdin=subprocess.PIPE).expect("sent")
    assert outside.recv(100).rstrip(b"\0") == b"10.77.0.2"


@both_paths
@pytest.mark.parametrize("ping", ["ping", "busybox ping"])
def test_ping_reaches_the_outside_and_not_the_host(site, host, path, ping):
    site.host.allow_ping()
    tools = host.linux.build(shutil.which("ping"), shutil.which("busybox"))
    script = f"{ping} -c1 -W{PATIENCE} {OUTSIDE}; {ping} -c1 -W1 {HOST}"
    result = host.start("run", f"--network={path}", tools, "busybox", "sh", "-c", script).finish()
    assert f"64 bytes from {OUTSIDE}" in result.stdout and f"bytes from {HOST}" not in result.stdout
    assert result.status == 1


def test_a_ping_goes_out_where_the_host_allows_it(site, host, wire):
    guest = RawGuest(host, wire)
    assert guest.ping(guest.gateway)
    assert not guest.ping(OUTSIDE)
    site.host.allow_ping()
    assert guest.ping(OUTSIDE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-p 80:x", "expected [[IP:]HOST:]GUEST"),
        ("-p 1-3:1-2", "differ in length"),
        ("-p 1-20000:1-20000", "at most 16384"),
        ("-p 192.0.2.99:80:80", "name an address of this host"),
        ("-p 80:80 --network=none", "no ports to publish"),
        ("-p 80:80 --tap=tap0 --ip=10.0.0.2/24", "takes no -p"),
        ("--network=host", "expected bridge"),
        ("--network=absent", "no such network: absent"),
        ("--network=a --network=b", "only one network"),
        ("--network-alias=db", "name one with --network"),
        ("--network=a --network-alias=a/b", "a host's name"),
        ("--network=a --ip=10.0.0.2/24", "without a prefix"),
        ("--ip=10.0.0.2 -p 80:80", "and a prefix"),
        ("--network=container:absent", "absent"),
        ("--allow-out=https://a.test", "not a URL"),
        ("--allow-out=192.0.2.256", "expected NAME"),
        ("--allow-out=a.test --network=tap", "doesn't go with --network=tap"),
        ("--allow-out=a.test --network=none", "doesn't go with --network=none"),
        ("--allow-out=a.test --tap=tap0 --ip=10.0.0.2/24", "doesn't go with --tap"),
        ("--add-host=a\033b:192.0.2.1", "NAME:ADDRESS"),
    ],
)
def test_a_bad_option_is_named(linux, peer, options, message):
    result = linux.run(peer, options=options.split(" "))
    assert result.status != 0 and message in result.stderr and "\033" not in result.stderr
