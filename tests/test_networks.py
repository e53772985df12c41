"""Networks on which guests find each other. Nothing here leaves the namespaces of `site`."""

import ipaddress
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from socket import SOCK_DGRAM, SOCK_STREAM

import pytest
from framework.guest import BIN, image, wait_until
from framework.hosting import exchange, is_untouched, name_server
from framework.site import HOST, OUTSIDE

APP = "--network=app"
# As the first release with networks wrote it.
RECORD = """{"version": 1, "id": "%s", "created": "2027-01-01T00:00:00Z", "subnet": "172.20.8.0/22",
"gateway": "172.20.8.1", "ipv6_prefix": "fdab:abab:abab::", "has_ipv6": false, "is_internal": false,
"labels": {"a": "b"}}"""


@pytest.fixture
def app(on_site):
    on_site("network", "create", "app")
    return on_site


def servers(commands):
    result = subprocess.run([BIN / "solo5-netserver", "status", "--json"], capture_output=True, **commands.popen)
    return json.loads(result.stdout)


def test_guests_reach_each_other_by_every_name_and_are_seen_at_their_own_address(app):
    address = app.serve("Db", APP, "--network-alias=store", "--hostname=first")
    for name in "db", "DB.app", "store", "first", app.inspect("Db")["Id"][:12]:
        assert app.ask(APP, "find", name) == address
    assert app.ask(APP, "find", "db", "tcp") == address
    assert app.ask(APP, "tcp", "db", 7) == app.ask(APP, "udp", "db", 7) == "hello"
    assert app.ask(APP, "tcp", "db", 8) == app.ask(APP, "udp", "db", 8) == "Connection refused"
    assert app.ask(APP, "tcp", ipaddress.ip_address(address) + 9, 7) == "No route to host"
    script = "busybox hostname -i; busybox ping -c1 db; busybox nslookup -type=a db 127.0.0.11"
    own, *rest = app.run(APP, "busybox", "sh", "-ec", script).stdout.splitlines()
    assert own == str(ipaddress.ip_address(address) + 1)
    assert f"64 bytes from {address}" in rest[1] and f"Address: {address}" in rest


def test_a_guest_on_a_network_publishes_and_calls_out_but_not_to_the_host(site, app):
    site.outside.serve(OUTSIDE, 53, name_server(OUTSIDE))
    site.outside.serve(OUTSIDE, 7, lambda data, *_: data)
    site.host.serve(HOST, 7, lambda *_: b"reached")
    app.serve("web", APP, "-p8007:7", "-p8007:7/udp")
    assert exchange(site.outside, HOST, 8007) == b"hello"
    assert exchange(site.outside, HOST, 8007, b"who", SOCK_DGRAM) == OUTSIDE.encode()
    assert app.ask(APP, "tcp", "outside.test", 7) == "hello"
    assert app.ask(APP, "find", "outside.test", "tcp") == OUTSIDE
    assert app.ask(APP, "tcp", HOST, 7) == "Connection refused"
    assert app.ask(f"{APP} --allow-host", "tcp", HOST, 7) == "reached"


def test_the_next_name_server_is_asked_when_one_refuses(site, app):
    site.host.serve("127.0.0.9", 53, name_server("192.0.2.9"))
    for way in [], ["tcp"]:
        assert app.ask(f"{APP} --dns=127.0.0.8 --dns=127.0.0.9", "find", "a.test", *way) == "192.0.2.9"


def test_no_guest_reaches_another_network(site, app):
    site.host.shell("ip route del default")
    address = app.serve("db", APP)
    app("network", "create", "other")
    for network in "--network=other", "--network=bridge":
        assert app.ask(network, "find", "db") == "no such name"
        assert app.ask(f"{network} --allow-host", "tcp", address, 7) == "Network is unreachable"


def test_nothing_leaves_an_internal_network(site, on_site):
    outside = [site.outside.bound(OUTSIDE, port, kind) for port in (7, 53) for kind in (SOCK_STREAM, SOCK_DGRAM)]
    on_site("network", "create", "--internal", "app")
    on_site.serve("db", APP)
    assert on_site.ask(APP, "tcp", "db", 7) == "hello"
    assert on_site.ask(APP, "find", "a.test") == on_site.ask(APP, "find", "a.test", "tcp") == "no such name"
    assert on_site.ask(APP, "tcp", OUTSIDE, 7) == on_site.ask(APP, "tcp", OUTSIDE, 53) == "Network is unreachable"
    on_site.ask(APP, "as", "0.0.0.0", OUTSIDE)
    assert all(map(is_untouched, outside))
    for flag in "-p8007:7", "--allow-host", f"--allow-out={OUTSIDE}":
        on_site.refuse("run", APP, flag, on_site.image, cause="the internal network app")


def test_a_guest_sends_to_another_only_under_its_own_address(app):
    address = app.serve("other", APP)
    listener = app.start("run", "--name=db", APP, app.image, "peer", "hear", 7)
    listener.expect("ready")
    script = f"for source in {address} 127.0.0.1 {OUTSIDE} $(busybox hostname -i); do peer as $source $0; done"
    target = app.inspect("db")["NetworkSettings"]["IPAddress"]
    assert app.run(f"{APP} --cap-add=ALL", "busybox", "sh", "-ec", script, target).status == 0
    assert listener.finish().stdout.split()[-1] == str(ipaddress.ip_address(target) + 1)


def test_names_lead_to_ipv6_only_on_a_network_that_has_it(site, app):
    site.add_ipv6()
    app("network", "create", "--ipv6", "both")
    for network, name in ("app", "a"), ("both", "b"):
        app.serve(name, f"--network={network}")
    assert app.ask(APP, "tcp6", "a", 7) == "no such name"
    assert "64 bytes from fd" in app.run("--network=both", "busybox", "ping6", "-c1", "b").stdout


def test_a_unikernel_serves_the_other_guests(on_site, disk):
    on_site("network", "create", "--subnet=10.0.0.0/24", "app")
    on_site("run", "-d", "--name=kv", APP, "--ip=10.0.0.2", f"--block:storage={disk()}", image("kv"))
    on_site.await_log("kv", "6379")
    value = r"$(busybox yes | busybox head -n 30000 | busybox tr -d \\n)"
    script = (
        rf'printf "*3\r\n\$3\r\nSET\r\n\$1\r\nk\r\n\$30000\r\n%s\r\nGET k\r\nQUIT\r\n" {value} | busybox nc kv 6379'
    )
    assert on_site.run(APP, "busybox", "sh", "-c", script).stdout.split()[:3] == ["+OK", "$30000", "y" * 30000]


def test_a_killed_guests_connections_are_reset_and_its_name_and_address_are_free(app):
    address = app.serve("db", APP)
    client = app.talk("client", APP, f"connect:{address}:7", "read")
    client.expect("connect 0 done")
    app("kill", "db")
    client.expect("read 0 Connection reset by peer")
    app.serve("other", APP, f"--ip={address}")
    app.refuse("run", "--rm", APP, f"--ip={address}", app.image, cause=f"another guest has the address {address}")
    app("start", "db")
    app("rename", "db", "store")
    assert app.ask(APP, "find", "store") == app.inspect("store")["NetworkSettings"]["Networks"]["app"]["IPAddress"]
    assert app.ask(f"{APP} --dns=127.0.0.9", "find", "db") == "no such name"


def test_one_server_starts_on_demand_sleeps_when_idle_and_ends_with_the_last_guest(site, app):
    assert servers(app) == []
    with ThreadPoolExecutor(4) as pool:
        addresses = list(pool.map(lambda name: app.serve(name, APP, "--cpuset-cpus=0"), "abcd"))
    worker = site.host.network_server()
    assert os.sched_getaffinity(worker) == os.sched_getaffinity(0)
    [server] = servers(app)
    assert (server["worker_pid"], server["restarts"]) == (worker, 0)
    assert {it["name"]: it["address"] for it in server["guests"]} == dict(zip("abcd", addresses, strict=True))
    assert len(set(addresses)) == 4

    def is_asleep():
        before = Path(f"/proc/{worker}/schedstat").read_text()
        subprocess.run(["sleep", "0.5"], check=True)
        return Path(f"/proc/{worker}/schedstat").read_text() == before

    wait_until(is_asleep, "the server's sleep")
    app("kill", "a", "b", "c")
    assert app.ask(APP, "tcp", "d", 7) == "hello"
    app.refuse("network", "rm", "app", cause="in use by d")
    app("kill", "d")
    wait_until(lambda: not site.host.processes(), "the server's end")
    assert app("network", "rm", "app") == "app"
    app.refuse("start", "d", cause="no such network: app")


@pytest.mark.parametrize("victim", ["solo5-netserver", "netsupervisor", "netstandby"])
def test_guests_keep_their_connections_and_names_through_kills(site, app, victim):
    address = app.serve("db", APP)
    client = app.talk("client", APP, f"connect:{address}:7", *["write:30000", "wait"] * 3, "shut", "read")
    client.expect("connect 0 done")
    for _ in range(3):
        site.host.kill(victim)
        client.stdin.write(b"\n")
    client.expect("read 90000 done")
    assert app.ask(APP, "tcp", "db", 7) == "hello"
    assert servers(app)[0]["restarts"] >= 1


def test_a_paused_guest_that_is_flooded_holds_nobody_else_back(app):
    addresses = [app.serve(name, APP) for name in ("paused", "db")]
    app("pause", "paused")
    flood = app.start("run", "--name=flood", APP, app.image, "peer", "flood", addresses[0])
    flood.expect("flooding")
    assert app.ask(APP, "tcp", "db", 7) == "hello"
    app("unpause", "paused")
    assert app.ask(APP, "tcp", "paused", 7) == "hello"
    flood.send_signal(signal.SIGKILL)


def test_networks_are_listed_described_and_removed_as_in_docker(site, on_site):
    site.host.shell("ip route add 172.20.0.0/22 dev eth0")
    made = on_site("network", "create", "--label=a=b", "--driver=bridge", "app")
    on_site("network", "create", "--subnet=192.0.2.0/29", "--gateway=192.0.2.6", "--internal", "small")
    rows = [line.split() for line in on_site("network", "ls").splitlines()]
    assert rows[:2] == [["NETWORK", "ID", "NAME", "DRIVER", "SCOPE"], [made[:12], "app", "bridge", "local"]]
    assert on_site("network", "ls", "-q", "--filter=label=a=b") == made[:12]
    assert on_site("network", "ls", "--format={{.Name}} {{.Internal}}", "--filter=name=sm") == "small true"
    assert on_site.serve("db", "--network=small") == "192.0.2.1"
    app, small = json.loads(on_site("network", "inspect", made[:12], "small"))
    assert (app["Id"], app["Labels"], app["Containers"]) == (made, {"a": "b"}, {})
    assert app["IPAM"]["Config"] == [{"Subnet": "172.20.4.0/22", "Gateway": "172.20.4.1"}]
    assert [(it["Name"], it["IPv4Address"]) for it in small["Containers"].values()] == [("db", "192.0.2.1/29")]
    assert on_site("network", "prune", "-f") == "app"
    assert on_site("network", "rm", "-f", "app") == ""


def test_a_full_network_says_so(on_site):
    on_site("network", "create", "--subnet=192.0.2.0/30", "app")
    on_site.serve("a", APP)
    on_site.refuse("run", "--rm", APP, on_site.image, cause="no free address")
    on_site.refuse("run", APP, "--ip=192.0.2.3", on_site.image, cause="no address for a host of the subnet")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("create app", "exists already"),
        ("create host", "can't be a network's name"),
        ("create ../a", "can't be a network's name"),
        ("create --subnet=172.20.0.0/16 a", "overlaps the network app"),
        ("create --subnet=127.0.0.0/24 a", "addresses that hosts can have"),
        ("create --subnet=192.0.2.0/31 a", "from 8 to 30"),
        ("create --subnet=192.0.2.0/24 --gateway=192.0.3.1 a", "no address for a host"),
        ("create --driver=overlay a", "bridge"),
        ("rm ..", "no such network"),
        ("ls --filter=size=1", "expected name="),
    ],
)
def test_a_bad_request_is_named(app, words, cause):
    app.refuse("network", *words.split(), cause=cause)
    assert app("network", "ls", "--format={{.Name}}") == "app"


def test_a_stored_network_opens_and_a_damaged_one_can_be_removed(on_site):
    (folder := on_site.home / "networks/app").mkdir(parents=True)
    (folder / "network.json").write_text(RECORD % ("ab" * 32))
    assert on_site.serve("db", APP) == "172.20.8.2"
    on_site("rm", "-f", "db")
    (folder / "network.json").write_text("{")
    on_site.refuse("run", APP, on_site.image, cause="is damaged")
    assert on_site("network", "rm", on_site("network", "ls", "-q")) == "app"
