"""The library OS's TCP/IP stack against Linux's, across a tap."""

import fcntl
import json
import random
import re
import resource
import select
import shutil
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from framework.guest import PATIENCE, wait_until
from framework.images import on_tap
from framework.network import ip

HOST6, GUEST6 = "fd00::1", "fd00::2"
ECHO = 7
TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x2, 0x1000


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    for source in Path(__file__).with_name("network").glob("*.c"):
        subprocess.run(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", folder / source.stem, source], check=True)
    return folder


@pytest.fixture
def link(tap):
    """A tap with IPv6 as well."""
    device = tap()
    Path(f"/proc/sys/net/ipv6/conf/{device.name}/disable_ipv6").write_text("0")
    ip("address", "add", f"{HOST6}/64", "dev", device.name, "nodad")
    device.options = [*on_tap(device), f"--ip={GUEST6}/64"]
    return device


@pytest.fixture
def echo(linux, programs, link):
    def start(*options):
        server = linux.start(linux.build(programs / "echo"), options=[*link.options, *options])
        server.expect("ready")
        return server

    return start


@pytest.fixture(params=["IPv4", "IPv6"])
def address(request, link):
    return link.guest if request.param == "IPv4" else GUEST6


@pytest.fixture
def loss(link):
    """Drops 1% of the TCP packets each way. Returns a function that counts the drops of each direction."""
    rule = "meta l4proto tcp numgen random mod 100 0 counter drop"
    table = f"""table inet loss {{
        chain in {{ type filter hook input priority 0; iifname {link.name} {rule}; }}
        chain out {{ type filter hook output priority 0; oifname {link.name} {rule}; }}
    }}"""
    subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)

    def dropped():
        listing = subprocess.check_output(["nft", "list", "table", "inet", "loss"], text=True)
        return [int(part.split()[0]) for part in listing.split("packets ")[1:]]

    yield dropped
    subprocess.run(["nft", "delete", "table", "inet", "loss"], check=True)


def connect(address):
    return socket.create_connection((address, ECHO), timeout=PATIENCE)


def read_to_end(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def assert_echoes(address, size):
    sent = random.randbytes(size)
    with connect(address) as connection, ThreadPoolExecutor(1) as reader:
        received = reader.submit(read_to_end, connection)
        connection.sendall(sent)
        connection.shutdown(socket.SHUT_WR)
        intact = received.result() == sent
    assert intact


def packets(link):
    """How many the host has received and sent."""
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    columns = next(line.split() for line in lines if line.strip().startswith(f"{link.name}:"))
    return int(columns[2]), int(columns[10])


def test_guest_answers_pings_whole_and_fragmented(echo, address):
    echo()
    for size in (56, 20000):
        subprocess.run(["ping", "-c1", f"-W{PATIENCE}", f"-s{size}", address], check=True, stdout=subprocess.DEVNULL)


def test_datagrams_come_back_and_a_closed_port_refuses(echo, address):
    echo()
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.settimeout(PATIENCE)
        client.connect((address, ECHO))
        for sent in map(random.randbytes, (0, 1, 1472, 1473, 65507)):
            client.send(sent)
            assert client.recv(1 << 16) == sent
        client.connect((address, 9))
        client.send(b"anyone?")
        with pytest.raises(ConnectionRefusedError):
            client.recv(1)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address, 9), timeout=PATIENCE)


def test_a_stream_crosses_in_offloaded_bursts_both_ways(echo, address, link):
    echo()
    size = 32 << 20
    assert_echoes(address, size)
    assert max(packets(link)) < size / 1460 / 2


def test_linux_and_the_guest_agree_on_timestamps(echo, address):
    echo()
    with connect(address) as connection:
        options = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 8)[5]
    timestamps, selective, scale = 1, 2, 4
    assert options & 7 == timestamps | selective | scale


def test_a_link_without_offloads_carries_plain_frames(linux, programs, link):
    """The guest has one end of a socket pair, and a relay stands between the other and the tap."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    options = [f"--tap=@{theirs.fileno()}", *link.options[1:]]
    with ours, open("/dev/net/tun", "r+b", buffering=0) as device, ThreadPoolExecutor(1) as pool:
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", link.name.encode(), IFF_TAP | IFF_NO_PI))
        with theirs:
            server = linux.start(linux.build(programs / "echo"), options=options, pass_fds=[theirs.fileno()])
        longest = pool.submit(relay, ours, device)
        try:
            server.expect("ready")
            assert_echoes(link.guest, 2 << 20)
            assert_echoes(GUEST6, 2 << 20)
        finally:
            server.kill()
        assert longest.result() == 1514


def relay(guest, device):
    """Returns the length of the guest's longest frame, once it has gone."""
    longest = 0
    with suppress(ConnectionError):
        while ready := select.select([guest, device], [], [])[0]:
            if device in ready:
                guest.send(device.read(1 << 16))
            if guest in ready:
                if not (frame := guest.recv(1 << 17)):
                    break
                longest = max(longest, device.write(frame))
    return longest


def test_4000_connections_fit_in_32_megabytes(echo, link):
    echo("--mem=32")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(link.guest)) for _ in range(4000)]
        for turn in range(2):
            for number, connection in enumerate(connections):
                connection.sendall(b"%4d %4d" % (turn, number))
            for number, connection in enumerate(connections):
                assert connection.recv(100) == b"%4d %4d" % (turn, number)


def test_clients_that_never_read_leave_room_for_one_that_does(echo, link):
    echo("--mem=32")
    with ExitStack() as stack:
        for _ in range(150):
            hoarder = stack.enter_context(connect(link.guest))
            hoarder.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            hoarder.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            hoarder.send(bytes(600_000))
        assert_echoes(link.guest, 1 << 20)


def test_churn_leaks_nothing(echo, link):
    """A kilobyte lost with each connection would end the guest."""
    echo("--mem=16")
    for number in range(20000):
        with connect(link.guest) as connection:
            connection.sendall(b"x")
            assert connection.recv(1) == b"x"
            if number % 2:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@pytest.mark.parametrize("selective", [1, 0], ids=["with SACK", "without SACK"])
def test_streams_and_short_connections_survive_one_percent_loss(echo, link, loss, selective):
    setting = Path("/proc/sys/net/ipv4/tcp_sack")
    setting.write_text(str(selective))
    echo()
    try:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(assert_echoes, [link.guest, GUEST6] * 202, [8 << 20] * 4 + [3000] * 400))
    finally:
        setting.write_text("1")
    assert min(loss()) > 10


def answer_queries(server, name, address):
    """Answers DNS questions until it is sent an empty one. Only `name` exists, with one IPv4 address."""
    wanted = b"".join(bytes([len(label)]) + label for label in name.encode().split(b".")) + b"\0"
    while (query := server.recvfrom(512))[0]:
        message, client = query
        question = message[12 : message.index(0, 12) + 5]
        answers = [struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(address)] * (
            question == wanted + b"\0\1\0\1"
        )
        flags = 0x8180 if question.startswith(wanted) else 0x8183
        server.sendto(
            message[:2] + struct.pack("!5H", flags, 1, len(answers), 0, 0) + question + b"".join(answers), client
        )


def test_the_program_s_resolver_finds_a_host_and_its_last_bytes_outlive_it(linux, programs, link, tmp_path):
    (tmp_path / "resolv.conf").write_text(f"nameserver {link.host}\n")
    image = linux.build(programs / "upload", copy={"/etc/resolv.conf": tmp_path / "resolv.conf"})
    with (
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as names,
        socket.create_server((link.host, 9)) as listener,
        ThreadPoolExecutor(1) as pool,
    ):
        names.bind((link.host, 53))
        listener.settimeout(PATIENCE)
        pool.submit(answer_queries, names, "sink.test", link.host)
        try:
            missing = linux.run(image, programs / "upload", "missing.test", "9", "1", options=link.options)
            uploader = linux.start(image, programs / "upload", "sink.test", "9", "3000000", options=link.options)
            with listener.accept()[0] as connection:
                connection.settimeout(PATIENCE)
                assert len(read_to_end(connection)) == 3_000_000
        finally:
            names.sendto(b"", (link.host, 53))
    assert (missing.status, missing.stderr) == (1, "upload: Name or service not known\n")
    assert uploader.finish().status == 0


def test_a_neighbour_that_never_answers_is_unreachable(linux, programs, link):
    result = linux.run(
        linux.build(programs / "upload"), programs / "upload", "10.0.0.99", "9", "1", options=link.options
    )
    assert (result.status, result.stderr) == (1, "upload: connect: No route to host\n")


@pytest.fixture
def shell(linux, link):
    """Runs a script in a guest on the link, with the host's tools."""
    image = linux.build(*map(shutil.which, ("ping", "ip", "ss")), "/bin/busybox", copy={"/etc/passwd": "/etc/passwd"})

    def run(script, *options):
        script = script.replace("real ", "/usr/bin/").replace("/usr/bin/ip", shutil.which("ip"))
        return linux.run(image, "busybox", "sh", "-ec", script, options=[*link.options, *options])

    return run


@pytest.mark.parametrize(
    ("ping", "options"),
    [("real ping", []), ("real ping", ["--user=5:5", "--cap-drop=ALL"]), ("real ping -e0", []), ("busybox ping", [])],
    ids=["iputils", "iputils as a user", "iputils on a raw socket", "busybox"],
)
def test_ping_gets_answers(shell, link, ping, options):
    hosts = ["127.0.0.1", "::1", link.guest, link.host, HOST6]
    result = shell("\n".join(f"{ping} -c1 -W{PATIENCE} -s3000 {host}" for host in hosts), *options)
    assert (result.status, result.stderr) == (0, "")
    assert re.findall(r"3008 bytes from (\S+): \w*seq=\d ttl=64 time=", result.stdout) == hosts


def test_ping_tells_why_it_gets_no_answer(shell, link):
    assert "Destination Host Unreachable" in shell(f"real ping -c1 -W{PATIENCE} 10.0.0.99").stdout
    assert "mtu=1500" in shell(f"real ping -c1 -W0.1 -Mdo -s2000 {link.host}").stderr
    assert "permission denied" in shell("busybox ping -c1 127.0.0.1", "--cap-drop=NET_RAW").stderr


def test_arping_and_traceroute_find_the_host(shell, link):
    script = f"busybox arping -c1 -f -w{PATIENCE} -I eth0 {link.host}\n"
    script += "\n".join(f"busybox traceroute -n -q1 -w{PATIENCE} {host}" for host in (link.host, HOST6))
    result = shell(script)
    assert f"Unicast reply from {link.host}" in result.stdout, result.stderr
    assert re.findall(r"^ 1  (\S+)  [\d.]+ ms$", result.stdout, re.MULTILINE) == [link.host, HOST6], result.stderr


def test_iproute2_lists_everything(shell, link):
    questions = ["address", "-s link", "route", "-6 route", "route get 192.0.2.1", "neighbour", "rule"]
    result = shell(f"real ping -c1 {link.host} >/dev/null\n" + "\n".join(f"real ip -j {it}" for it in questions))
    assert (result.status, result.stderr) == (0, "")
    addresses, links, routes, routes6, [found], neighbours, rules = map(json.loads, result.stdout.splitlines())
    assert [[it["local"] for it in interface["addr_info"]][:2] for interface in addresses] == [
        ["127.0.0.1", "::1"],
        [link.guest, GUEST6],
    ]
    assert links[1]["mtu"] == 1500 and links[1]["stats64"]["tx"]["packets"] > 0
    assert [(it["dst"], it.get("gateway")) for it in routes] == [("default", link.host), ("10.0.0.0/24", None)]
    assert [it["dst"] for it in routes6] == ["fd00::/64", "fe80::/64"]
    assert (found["gateway"], found["prefsrc"], found["dev"]) == (link.host, link.guest, "eth0")
    assert link.host in [it["dst"] for it in neighbours]
    assert [it["priority"] for it in rules] == [0, 32766, 32767]


def test_iproute2_changes_addresses_and_routes_only_with_the_capability(shell, link):
    for address in "10.5.0.1/24", "fd05::1/64", "10.6.0.1/32":
        ip("address", "add", address, "dev", link.name, *["nodad"] * (":" in address))
    script = f"""
        real ip address add 10.5.0.2/24 dev eth0
        real ip address add fd05::2/64 dev eth0
        real ip route delete default
        real ping -c1 10.6.0.1 2>&1 || true
        real ip route add 10.6.0.0/16 via 10.5.0.1
        real ip link set eth0 mtu 1400 up
        for host in 10.6.0.1 fd05::1; do real ping -c1 -W{PATIENCE} $host; done
        real ip address delete 10.5.0.2/24 dev eth0
        real ip route; real ip link show eth0
        real ip link add other type dummy
    """
    assert shell(script).stderr == "RTNETLINK answers: Operation not permitted\n"
    result = shell(script, "--cap-add=NET_ADMIN")
    assert result.stderr == "RTNETLINK answers: Operation not supported\n"
    assert "Network is unreachable" in result.stdout and result.stdout.count("1 received") == 2
    assert "10.6.0.0/16" not in result.stdout and "mtu 1400" in result.stdout


def test_ip_lists_the_addresses_and_routes(linux, link):
    image = linux.build("/bin/busybox")
    addresses = linux.run(image, "busybox", "ip", "address", options=link.options).stdout
    routes = linux.run(image, "busybox", "ip", "route", options=link.options).stdout
    assert f"inet {link.guest}/24 brd 10.0.0.255 scope global eth0" in addresses
    assert f"inet6 {GUEST6}/64 scope global" in addresses
    assert [line.split()[:3] for line in routes.splitlines()] == [
        ["default", "via", link.host],
        ["10.0.0.0/24", "dev", "eth0"],
    ]


@pytest.mark.parametrize("group", ["239.7.7.7", "ff15::7"])
def test_a_guest_and_linux_hear_each_other_in_a_group(linux, programs, link, group):
    index = socket.if_nametoindex(link.name)
    with socket.socket(socket.AF_INET6 if ":" in group else socket.AF_INET, socket.SOCK_DGRAM) as ours:
        packed = socket.inet_pton(ours.family, group)
        if ours.family == socket.AF_INET:
            request = struct.pack("4s4xi", packed, index)
            ours.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
            ours.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, request)
        else:
            ours.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, struct.pack("16si", packed, index))
            ours.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, index)
        ours.bind(("", 8))
        ours.settimeout(PATIENCE)
        program = programs / "multicast"
        linux.start(linux.build(program), program, group, options=link.options).expect("ready")
        sent = random.randbytes(3000)
        ours.sendto(sent, (group, 7))
        assert ours.recv(4096) == sent


@pytest.mark.parametrize("group", ["239.7.7.7", "ff15::7"])
def test_a_bridge_learns_the_guest_s_group(linux, programs, link, group):
    ip("link", "add", "snooper", "up", "type", "bridge", "mcast_snooping", "1")
    try:
        ip("link", "set", link.name, "master", "snooper")
        program = programs / "multicast"
        # The bridge starts to listen to a port a moment after it gets its carrier, so the guest joins again and again.
        script = f"while :; do {program} {group} & busybox sleep 0.1; kill $!; wait; done"
        linux.start(linux.build(program, "/bin/busybox"), "busybox", "sh", "-c", script, options=link.options)
        wait_until(
            lambda: f"port {link.name} grp {group} " in subprocess.check_output(["bridge", "mdb"], text=True),
            "the group",
        )
    finally:
        ip("link", "delete", "snooper")


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        ("busybox netstat -tuln", [r"tcp +0 +0 :::7 +:::\* +LISTEN", r"udp +0 +0 :::7 +:::\*"]),
        (
            "busybox route -n",
            [r"0.0.0.0 +10.0.0.1 +0.0.0.0 +UG .* eth0", r"10.0.0.0 +0.0.0.0 +255.255.255.0 +U .* eth0"],
        ),
        ("busybox route -nA inet6", [r"fd00::/64 +:: +U .* eth0"]),
        ("busybox ifconfig eth0", [r"inet6 addr: fd00::2/64 Scope:Global", "RUNNING MULTICAST", r"TX packets:[1-9]"]),
        ("busybox ls /sys/class/net/", ["^eth0\nlo$"]),
        ("ss -anp", [r'tcp +LISTEN .*:7 .*"echo",pid=\d+,fd=4', r'udp +UNCONN .*:7 .*"echo",pid=\d+,fd=5']),
        ("ss -Hltni sport = :7", [r"^LISTEN +0 +[1-9]\d* +\*:7 +\*:\*\s+cubic"]),
        ("ss -Hltn sport = :8", ["^$"]),
        ("ss -s", [r"TCP: +1 \(estab 0, closed 0, orphaned 0, timewait 0\)"]),
        ("netstat -anp", [r"tcp6 +0 +0 :::7 +:::\* +LISTEN +\d+/"]),
        ("lsof -nPi", [r"echo .* 4u +IPv6 .* TCP \*:7 \(LISTEN\)", r"echo .* 5u +IPv6 .* UDP \*:7"]),
    ],
)
def test_the_usual_tools_show_sockets_and_interfaces(linux, programs, link, command, lines):
    tools = {name: shutil.which(name) for name in ("busybox", "ss", "netstat", "lsof")}
    name, *words = command.split()
    if not tools[name]:
        pytest.skip(f"the host has no {name} to put into the image")
    image = linux.build(programs / "echo", *filter(None, tools.values()), copy={"/etc/passwd": "/etc/passwd"})
    script = f"busybox mkfifo /up; {programs}/echo >/up & read line </up; {tools[name]} {' '.join(words)}"
    result = linux.run(image, "busybox", "sh", "-c", script, options=link.options)
    assert (result.status, result.stderr) == (0, "")
    assert [line for line in lines if not re.search(line, result.stdout)] == [], result.stdout
