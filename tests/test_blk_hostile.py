"""Clients that break the protocols harm only themselves. Each test runs beside a guest that checks its own data."""

import fcntl
import json
import os
import random
import socket
import struct

import pytest
from framework.blkserver import DISCARD, INVALID, MIB, OK, PING, READ, WRITE, RawRing
from framework.guest import wait_until

ALLOCATE = 5
ROUNDS = pytest.mark.parametrize("scale", [1, pytest.param(30, marks=pytest.mark.full)])


@pytest.fixture
def server(blkserver, remote):
    """A server with the volumes `target` and `ram`. Afterwards, nothing else on it may have been disturbed."""
    server = blkserver("--direct")
    for name in "before", "target", "after":
        server.create(name, "1M")
    server.create("ram", "1M", "--ram")
    bystander = remote(server.create("bystander", "1M"), server=server).start_churn(1)
    table, descriptors = server.store.read_bytes()[: 4 * MIB], len(os.listdir(f"/proc/{server.pid}/fd"))
    yield server
    bystander.end_churn()
    store = server.store.read_bytes()
    assert store[: 4 * MIB] == table
    assert store[4 * MIB : 5 * MIB] + store[6 * MIB : 7 * MIB] + store[8 * MIB :] == bytes(58 * MIB)
    assert server.status()["restarts"] == 0
    wait_until(lambda: len(os.listdir(f"/proc/{server.pid}/fd")) <= descriptors, "the server to close what it was sent")


@pytest.mark.parametrize("volume", ["target", "ram"])
def test_a_request_outside_the_volume_or_the_ring_is_invalid(server, raw_ring, volume):
    ring = raw_ring(server, volume)
    ring.fill(0, b"\xee" * 2 * MIB)
    ranges = [(MIB, 512), (MIB - 512, 1024), (2**64 - 512, 1024), (512, 2**64 - 512), (1, 512), (0, 1), (0, 0)]
    requests = [(operation, *where) for operation in (READ, WRITE, DISCARD, ALLOCATE) for where in ranges]
    requests += [(WRITE, 0, 8192, 1151), (READ, 0, 512, 2**32 - 1), (5,), (2**32 - 1,)]
    assert {ring.status(sequence) for sequence in [ring.push(*request) for request in requests]} == {INVALID}
    assert ring.do(WRITE, 0, MIB) == OK
    ring.close()
    reader = raw_ring(server, volume, read_only=True)
    assert [reader.do(operation, 0, 512) for operation in (WRITE, DISCARD, ALLOCATE, READ)] == [*[INVALID] * 3, OK]


@ROUNDS
@pytest.mark.parametrize("volume", ["target", "ram"])
def test_fuzzed_rings(server, raw_ring, volume, scale):
    """Requests that are nearly right, rewritten in flight, among noise, from clients that die without warning."""
    chance = random.Random(scale)

    def number():
        return chance.choice([0, 512, 4096, MIB - 512, MIB, 2**63, 2**64 - 512, chance.randrange(2048) * 512])

    for _ in range(20 * scale):
        ring = raw_ring()
        if chance.random() < 0.3:
            ring.memory[8 : RawRing.DATA] = chance.randbytes(RawRing.DATA - 8)
        assert "attached" in ring.attach(server, volume)
        ring.fill(0, b"\xee" * MIB)
        for _ in range(500):
            sequence = ring.push(chance.randrange(7), number(), number(), chance.choice([0, 0, 1151, 2**31]))
            ring.words[ring.slot(sequence) + chance.randrange(1, 5)] = number()
            if chance.random() < 0.01:
                ring.words[chance.randrange(RawRing.DATA // 8)] = chance.getrandbits(64)
        ring.close()
    seen = server.volume(volume)
    assert seen["errors"] and seen["reads"] and seen["writes"], seen


def test_a_client_that_jams_both_doorbells_blocks_nothing(server, raw_ring):
    ring = raw_ring(server, "ram")
    ring.far_wake.setblocking(False)
    with pytest.raises(BlockingIOError):
        while True:
            ring.far_wake.send(bytes(65536))
    ring.far_wake.setblocking(True)
    os.eventfd_write(ring.kick, 1)
    fcntl.fcntl(ring.kick, fcntl.F_SETFL, 0)
    for _ in range(20):
        ring.memory[256:260] = struct.pack("<I", 1)
        assert ring.do(PING) == OK
    os.eventfd_write(ring.kick, 2**64 - 2 - os.eventfd_read(ring.kick))
    assert raw_ring(server, "target").do(READ, 0, 512) == OK


@pytest.mark.parametrize("carrier", ["wake", "connection"])
def test_a_socket_that_is_slow_to_close_blocks_nothing(server, raw_ring, carrier):
    ring, connection = raw_ring(), server.connect()
    assert "attached" in ring.attach(server, "ram", connection=connection)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        with socket.create_connection(deaf.getsockname()) as lingering, connection:
            lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
            with pytest.raises(BlockingIOError):
                while True:
                    lingering.send(bytes(65536), socket.MSG_DONTWAIT)
            socket.send_fds(ring.wake if carrier == "wake" else connection, [b"x"], [lingering.fileno()])
        ring.far_wake.close()
        ring.close()
        wait_until(lambda: not server.volume("ram")["guests"], "the server to let go")
        assert raw_ring(server, "target").do(READ, 0, 512) == OK


def test_unsound_descriptors_are_refused(server, raw_ring, disk):
    def refusal(ring, /, **instead):
        return ring.attach(server, "target", **instead)["refused"]["reason"]

    for missing in fcntl.F_SEAL_SHRINK, fcntl.F_SEAL_GROW, fcntl.F_SEAL_SEAL:
        assert "no sealed memfd" in refusal(raw_ring(seals=RawRing.SEALS & ~missing))
    assert "no sealed memfd" in refusal(raw_ring(size=RawRing.SIZE - 4096))
    assert "not of version 1" in refusal(raw_ring(version=2))
    with disk(RawRing.SIZE).open("r+b") as file, socket.socket(socket.AF_UNIX) as lonely:
        assert "no sealed memfd" in refusal(raw_ring(), ring=file.fileno())
        assert "no eventfd" in refusal(raw_ring(), kick=file.fileno())
        assert "no connected Unix stream" in refusal(raw_ring(), wake=file.fileno())
        assert "no connected Unix stream" in refusal(raw_ring(), wake=lonely.fileno())


def test_a_client_that_never_finishes_its_handshake_is_dropped(server, remote):
    silent = [server.connect() for _ in range(300)]
    assert remote("target", server=server).exit().stderr == ""
    for connection in silent:
        with connection:
            assert b"no proper request" in connection.recv(65536)


@ROUNDS
def test_fuzzed_control_messages(server, raw_ring, scale):
    chance, ring = random.Random(scale), raw_ring()
    resume = {"id": 1, "capacity": 512, "sector_size": 512, "ram": False}
    settings = {"bytes_per_second": 1, "operations_per_second": 1, "writers": [{"user": 1}], "readers": []}
    # Only RAM volumes are named, since a change to the store's table counts as damage here.
    seeds = [
        "status",
        {"attach": {"volume": "ram", "read_only": False, "sector_size": 512, "guest": 1, "resume": None}},
        {"attach": {"volume": "ram", "read_only": True, "sector_size": None, "guest": 1, "resume": resume}},
        {"resize": {"volume": "ram", "size": 512, "shrink": True}},
        {"set": {"volume": "ram", "settings": settings}},
        {"create": {"volume": "ram", "size": 512, "ram": True, "settings": settings}},
        {"remove": {"volume": "none"}},
    ]
    odd = [None, True, -1, 0, 1, 511, 2**32 - 1, 2**63, 2**64 - 512, 2**64, 0.5, "", "\0\n", "é" * 9000, [], {}]

    def mutate(value):
        if isinstance(value, dict) and chance.random() < 0.95:
            key = chance.choice(list(value))
            return {**value, key: mutate(value[key])}
        return chance.choice(odd)

    def message():
        text = json.dumps({"version": 1, "request": chance.choice(seeds)})
        choices = [text, text[: chance.randrange(1, len(text))], "[" * 60000, " " * 70000 + text]
        choices += [json.dumps(mutate(json.loads(text))) for _ in range(12)]
        return chance.choice(choices).encode() if chance.random() < 0.9 else chance.randbytes(chance.randrange(1, 200))

    answers = set()
    for _ in range(600 * scale):
        proper = [ring.ring, ring.kick, ring.far_wake.fileno()]
        with server.connect() as connection:
            socket.send_fds(connection, [message()], chance.choice([[], proper, proper, proper[::-1], proper * 9]))
            answer = json.loads(connection.recv(65536))
        answers.add(answer if isinstance(answer, str) else next(iter(answer)))
        if "attached" in answer:
            ring.close()
            ring = raw_ring()
    ring.close()
    assert {"refused", "done", "attached", "volume"} <= answers
