"""`--allow-out`. Every server is in a namespace of the test's own, and nothing is sent to a metadata service."""

import struct
from socket import SOCK_DGRAM, SOCK_STREAM

import pytest
from framework.guest import wait_until
from framework.hosting import Host, exchange, is_untouched, name_server
from framework.site import HOST, OUTSIDE, OUTSIDE6

REFUSED = "Connection refused"
OTHER = "203.0.113.3"


@pytest.fixture
def questions(site):
    """Those that reach the name server, which leads every name to OUTSIDE. Each address echoes on ports 7 and 8."""
    seen = []

    def answer(question, source, is_tcp):
        seen.append(question[2:] if is_tcp else question)
        return name_server(OUTSIDE)(question, source, is_tcp)

    site.outside.shell(f"ip address add {OTHER}/24 dev eth0")
    site.outside.serve(OUTSIDE, 53, answer)
    for address in OUTSIDE, OTHER:
        for port in 7, 8:
            site.outside.serve(address, port, lambda data, *_: data)
    return seen


def attempt(on_site, options, *words):
    """What the guest printed, and what the server logged as refused."""
    result = on_site.run(options, "peer", *words)
    return result.stdout.strip(), [
        it.removeprefix("solo5-nabla: --allow-out refused ") for it in result.stderr.splitlines()
    ]


@pytest.mark.parametrize("network", ["bridge", "app"])
def test_only_the_listed_names_addresses_and_ports_are_open_and_the_rest_is_logged(on_site, questions, network):
    on_site("network", "create", "app")
    options = f"--network={network} --allow-out=A.test:7 --allow-out=*.b.test --allow-out={OTHER}/32:8"
    for protocol, kind in ("tcp", "a connection"), ("udp", "a datagram"):
        for to, port in ("a.test", 7), ("x.y.b.test", 8), (OTHER, 8):
            assert attempt(on_site, options, protocol, to, port) == ("hello", [])
        for name, address, port in (
            ("a.test", OUTSIDE, 8),
            (OUTSIDE, OUTSIDE, 7),
            (OTHER, OTHER, 7),
            (OUTSIDE, OUTSIDE, 53),
        ):
            assert attempt(on_site, options, protocol, name, port) == (REFUSED, [f"{kind} to {address}:{port}"])
    questions.clear()
    for name, *way in ["b.test"], ["xa.test"], ["secret.a.test"], ["secret.a.test", "tcp"]:
        assert attempt(on_site, options, "find", name, *way) == ("no such name", [f"a question about {name}"])
    assert questions == []
    assert attempt(on_site, options, "find", "a.test", "tcp") == (OUTSIDE, [])


def test_a_policy_is_enforced_where_the_guest_would_have_had_a_tap(site, linux, peer, questions):
    host = Host(site, linux, peer, "tap")
    host.serve("-p8007:7", "-p8007:7/udp", "--allow-out=a.test")
    assert "nabla" not in site.host.shell("ip link")
    assert exchange(site.outside, HOST, 8007) == exchange(site.outside, HOST, 8007, kind=SOCK_DGRAM) == b"hello"


@pytest.mark.parametrize("address", [HOST, "169.254.7.7", "127.0.0.1"])
def test_a_name_that_leads_to_the_host_or_a_link_local_address_opens_nothing(site, on_site, address):
    site.outside.shell("ip address add 169.254.7.7/32 dev eth0")
    machine = site.outside if address.startswith("169") else site.host
    private = [machine.bound(address, 7, kind) for kind in (SOCK_STREAM, SOCK_DGRAM)]
    site.outside.serve(OUTSIDE, 53, name_server(address))
    for protocol in "tcp", "udp":
        assert attempt(on_site, "--allow-host --allow-out=a.test", protocol, "a.test", 7)[0] == REFUSED
    assert all(map(is_untouched, private))


def test_ipv6_and_ping_obey_it_too(site, on_site):
    site.add_ipv6()
    site.host.allow_ping()
    site.outside.serve(OUTSIDE6, 7, lambda data, *_: data)
    assert attempt(on_site, "--allow-out=[2001:db8::/64]:7", "tcp6", OUTSIDE6, 7) == ("hello", [])
    refused = attempt(on_site, "--allow-out=0.0.0.0/0", "tcp6", OUTSIDE6, 7)
    assert refused == (REFUSED, [f"a connection to [{OUTSIDE6}]:7"])
    ping = ["busybox", "ping", "-c1", "-W1", OUTSIDE]
    assert on_site.run(f"--allow-out={OUTSIDE}", *ping).status == 0
    result = on_site.run(f"--allow-out={OUTSIDE}:7", *ping)
    assert result.status == 1 and f"refused a ping to {OUTSIDE}" in result.stderr


def test_it_holds_through_kills_and_restarts_and_keeps_what_names_opened(site, on_site, questions):
    on_site.serve("agent", "--allow-out=a.test:7", "--allow-out=known:7", f"--add-host=known:{OTHER}")

    def call(*words):
        return on_site.attempt("exec", "agent", "peer", "tcp", *words).stdout.strip()

    assert call("a.test", 7) == call("known", 7) == "hello"
    site.host.kill("solo5-netserver")
    assert [call(OUTSIDE, 7), call(OUTSIDE, 8), call("known", 8)] == ["hello", REFUSED, REFUSED]
    on_site("restart", "-t0", "agent")
    assert call(OUTSIDE, 7) == REFUSED
    on_site.await_log("agent", f"refused a connection to {OUTSIDE}:", 2)
    assert on_site.inspect("agent")["HostConfig"]["AllowOut"][:2] == ["a.test:7", "known:7"]


def test_nothing_but_an_allowed_question_reaches_the_name_server(site, host, questions):
    def query(*names, rest=b""):
        encoded = [b"".join(bytes([len(it)]) + it for it in name) + b"\0\0\1\0\1" for name in names]
        return struct.pack(">6H", 7, 0x100, len(names), 0, 0, 0) + b"".join(encoded) + rest

    allowed = [b"a", b"test"]
    smuggled = [query(allowed, [b"secret"]), query([b"secret\033.a", b"test"]), query([b"a.test"]), b"secret" * 9]
    escaped = ["".join(f"\\{byte:03o}" for byte in it) for it in [*smuggled, query(allowed, rest=b"secret")]]
    script = "".join(f"printf '{it}' | peer send 127.0.0.11 53 >/dev/null;" for it in escaped)
    result = host.start(
        "run", "--allow-out=a.test", "--allow-out=*.a.test", host.peer, "busybox", "sh", "-c", script
    ).finish()
    assert questions == [query(allowed)]
    assert "secret\\027\\046a.test" in result.stderr and "\033" not in result.stderr


def test_a_flood_of_refusals_is_counted_and_a_long_list_is_taken(on_site, questions):
    many = " ".join(f"--allow-out=10.{number // 256}.{number % 256}.0/24:443" for number in range(8191))
    script = f"peer tcp {OTHER} 7; for port in $(busybox seq 1000 1599); do peer tcp {OUTSIDE} $port; done"
    on_site("network", "create", "app")
    for network in "bridge", "app":
        on_site.serve(network + "1", f"--network={network}", *many.split(), f"--allow-out={OTHER}")
        assert on_site.attempt("exec", network + "1", "busybox", "sh", "-c", script).stdout.startswith("hello")

        def count(name=network + "1"):
            words = [line.split()[3] for line in on_site.attempt("logs", name).stderr.splitlines() if "refused" in line]
            return sum(int(word) if word.isdigit() else 1 for word in words)

        assert wait_until(lambda: count() == 600, "a count of every refusal")
    on_site.refuse("run", *many.split(), "--allow-out=a", "--allow-out=b", on_site.image, cause="at most 8192")
