"""The kv unikernel, with real clients, and the demo that `make run` shows."""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from framework.guest import PATIENCE, ROOT, wait_until

ADDRESS = "10.0.0.2"
MIB = 1 << 20


def encode(*words):
    words = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(word), word) for word in words)


class Client:
    """Replies are bytes or None for a string, and the whole line, as text, for the rest."""

    def __init__(self):
        self.socket = socket.create_connection((ADDRESS, 6379), PATIENCE)
        self.replies = self.socket.makefile("rb")

    def __call__(self, *words):
        self.socket.sendall(encode(*words))
        return self.reply()

    def reply(self):
        line = self.replies.readline().decode().strip()
        if not line:
            raise ConnectionError
        if line[0] == "$":
            return None if line == "$-1" else self.replies.read(int(line[1:]) + 2)[:-2]
        return [self.reply() for _ in range(int(line[1:]))] if line[0] == "*" else line

    def info(self, name):
        return int(dict(line.split(":") for line in self("INFO").decode().split())[name])

    def close(self):
        self.replies.close()
        self.socket.close()


class Kv:
    def __init__(self, guest, device, file):
        self.guest, self.device, self.disk, self.process = guest, device, file, None

    def launch(self, *options, arguments=(), **how):
        self.kill()
        options = [f"--net:service={self.device.name}", f"--block:storage={self.disk}", *options]
        self.process = self.guest.start("kv", *arguments, options=options, **how)
        return self.process

    def start(self, *options, **how):
        """Kills the guest if it runs, starts it, and connects."""
        self.launch(*options, **how).expect("kv: ready")
        return Client()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def assert_refuses(self, cause, *options, **how):
        self.kill()
        before = self.disk.read_bytes()
        result = self.launch(*options, **how).finish()
        assert result.status == 1 and result.stdout.count("\n") == 1 and cause in result.stdout, result
        assert self.disk.read_bytes() == before

    def damage(self, marker):
        self.kill()
        with self.disk.open("r+b") as file:
            file.seek(file.read().index(marker))
            file.write(b"?")


@pytest.fixture
def kv(guest, tap, disk):
    return Kv(guest, tap(), disk(16 * MIB))


def redis(tool, *words, **how):
    command = [f"redis-{tool}", "-h", ADDRESS, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True, **how)


def test_redis_cli(kv):
    kv.start()
    script = {
        "set name 'Zoë B'": "OK",
        "GET name": "Zoë B",
        "SET name other NX": "",
        "SET absent other XX": "",
        "MSET a 1 b 2": "OK",
        "INCRBY a 41": "42",
        "DECR counter": "-1",
        "MGET a absent b": "42\n\n2",
        "EXISTS a b absent": "2",
        "DEL a a absent": "1",
        "DBSIZE": "3",
        "INCR name": "ERR value is not an integer or out of range\n",
        "INCRBY b 9223372036854775807": "ERR increment or decrement would overflow\n",
        "SET a 1 EX 5": "ERR SET takes only NX or XX here; keys don't expire\n",
        '"no\\r\\nsuch"': "ERR unknown command 'no\\r\\nsuch', or wrong arguments\n",
    }
    assert redis("cli", input="\n".join(script)).stdout == "\n".join(script.values()) + "\n"
    assert kv.start()("MGET", "name", "a", "b", "counter") == ["Zoë B".encode(), None, b"2", b"-1"]
    assert redis("cli", "FLUSHALL").stdout == "OK\n"
    assert kv.start()("DBSIZE") == ":0"


@pytest.mark.parametrize("options", [[], ["-P", "16"], ["-k", "0"], ["-c", "500"]], ids=" ".join)
def test_redis_benchmark(kv, options):
    client = kv.start()
    result = redis("benchmark", "-t", "ping,set,get", "-n", "2000", "--csv", *options)
    names = [line.split(",")[0] for line in result.stdout.splitlines() if line.startswith('"')]
    assert names == ['"test"', '"PING_INLINE"', '"PING_MBULK"', '"SET"', '"GET"']
    assert "CONFIG" not in result.stderr and "rror" not in result.stderr
    assert client("DBSIZE") == ":1"


def test_pipelined_writes_share_commits_and_are_all_answered_after_a_half_close(kv):
    client = kv.start()
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(client.replies.read)
        client.socket.sendall(b"INCR n\r\n" * 50_000)
        client.socket.shutdown(socket.SHUT_WR)
        assert replies.result() == b"".join(b":%d\r\n" % (n + 1) for n in range(50_000))
    assert Client().info("commits") < 5000


def test_no_acknowledged_write_is_lost_to_kill_9(kv):
    os.truncate(kv.disk, MIB)
    generator, acknowledged = random.Random(1), [0] * 4

    def write(number, client):
        with contextlib.suppress(OSError):
            for count in itertools.count(acknowledged[number] + 1):
                assert client("MSET", number, count, f"copy{number}", b"%9d" % count * 1000) == "+OK"
                acknowledged[number] = count

    client = kv.start()
    for _ in range(20):
        writers, goal = [Client() for _ in acknowledged], max(acknowledged) + 1
        with ThreadPoolExecutor() as pool:
            results = [pool.submit(write, *pair) for pair in enumerate(writers)]
            try:
                wait_until(lambda goal=goal: min(acknowledged) >= goal, "writes")
                time.sleep(generator.random() / 50)
            finally:
                kv.kill()
                for writer in writers:
                    with contextlib.suppress(OSError):
                        writer.socket.shutdown(socket.SHUT_RDWR)
        for result, writer in zip(results, writers, strict=True):
            result.result()
            writer.close()
        client = kv.start()
        for number, count in enumerate(acknowledged):
            stored = int(client("GET", number))
            assert stored in (count, count + 1) and client("GET", f"copy{number}") == b"%9d" % stored * 1000
    assert client.info("generation") > 1, "the log was never compacted"


def test_overwrites_never_fill_the_disk(kv):
    client, value = kv.start(), os.urandom(MIB - 2)
    for number in range(40):
        assert client("SET", number % 3, b"%2d" % number + value) == "+OK"
    client = kv.start()
    assert [client("GET", key) for key in range(3)] == [b"%d" % number + value for number in (39, 37, 38)]


def fill(client):
    """Returns how many keys fitted, and the refusal."""
    replies = ((key, client("SET", key, bytes(100_000))) for key in itertools.count())
    return next((key, reply) for key, reply in replies if reply != "+OK")


def test_full_disk_is_an_error_until_keys_are_deleted_or_it_grows(kv):
    os.truncate(kv.disk, 2 * MIB)
    client = kv.start()
    assert fill(client) == (7, "-ERR the disk is full; delete keys, or make the disk larger")
    assert (client("DEL", 0), client("SET", "new", bytes(100_000))) == (":1", "+OK")
    for size, compactions in (4, 1), (8, 0):
        generation = client.info("generation")
        while client.info("generation") < generation + compactions:
            assert client("SET", "new", bytes(100_000)) == "+OK"
        kv.kill()
        os.truncate(kv.disk, size * MIB)
        client = kv.start()
        assert client("SET", f"grown{size}", bytes(500_000)) == "+OK"
    assert kv.start()("DBSIZE") == ":9"


def test_full_memory_is_an_error(kv):
    os.truncate(kv.disk, 128 * MIB)
    keys, refusal = fill(kv.start("--mem=64"))
    assert refusal.startswith("-OOM") and keys > 200
    assert kv.start("--mem=64")("DBSIZE") == f":{keys}"
    kv.assert_refuses("raise its memory limit", "--mem=32")


def test_failed_write_is_an_error_and_changes_nothing(kv):
    assert kv.start()("SET", "key", "old") == "+OK"
    client = kv.start("--block-read-only:storage")
    client.socket.sendall(b"SET key new\r\nGET key\r\n")
    assert client.reply().startswith("-IOERR") and client.reply() == b"old"


def test_torn_tail_is_dropped_and_damage_before_it_is_refused(kv):
    client = kv.start()
    for key in "first", "second", "third":
        assert client("SET", key, 1) == "+OK"
    kv.damage(b"third")
    client = kv.start()
    assert client("MGET", "first", "second", "third") == [b"1", b"1", None]
    kv.damage(b"first")
    kv.assert_refuses("is damaged at byte 65536")


def test_refuses_what_it_cannot_use(kv):
    kv.assert_refuses("32 MiB or more", "--mem=8")
    kv.assert_refuses("expected an address and a prefix", arguments=["--ipv4=10.0.0.2/33"])
    assert kv.start()("SET", "key", 1) == "+OK"
    kv.assert_refuses("--block-sector-size:storage=512", "--block-sector-size:storage=4096")
    os.truncate(kv.disk, 8 * MIB)
    kv.assert_refuses("smaller than it was")
    subprocess.run(["mke2fs", "-qF", "-E", "nodiscard", kv.disk], check=True)
    kv.assert_refuses("holds something else")
    os.truncate(kv.disk, 4096)
    kv.assert_refuses("too small")


@pytest.mark.parametrize(
    ("request_", "cause"),
    [(b"*1\r\n$-5\r\n", "length"), (encode("SET", "k", bytes(2 * MIB)), "1 MiB"), (b"x" * 70_000, "64 KiB")],
    ids=["negative", "value", "line"],
)
def test_bad_request_ends_only_its_own_connection(kv, request_, cause):
    bystander, client = kv.start(), Client()
    client.socket.sendall(request_)
    assert cause in client.reply() and client.replies.read() == b""
    assert bystander("PING") == "+PONG"


def test_clients_that_never_read_cannot_exhaust_memory(kv):
    bystander = kv.start("--mem=32")
    assert bystander("SET", "large", bytes(MIB)) == "+OK"
    hoarders = [Client() for _ in range(35)]
    for hoarder in hoarders:
        hoarder.socket.sendall(b"GET large\r\n" * 100)
    for hoarder in hoarders:
        with contextlib.suppress(ConnectionResetError):
            hoarder.socket.recv(1)
    assert bystander("PING") == "+PONG"


def test_client_over_the_limit_waits_for_a_place(kv):
    clients = [kv.start("--mem=32")]
    with contextlib.suppress(TimeoutError):
        while len(clients) < 100:
            clients.append(socket.create_connection((ADDRESS, 6379), 0.5))
    assert len(clients) < 100
    clients.pop().close()
    assert Client()("PING") == "+PONG"


def test_idle_guest_is_not_woken(kv):
    client = kv.start()
    assert client("SET", "key", 1) == "+OK"

    def is_still():
        before = Path(f"/proc/{kv.process.pid}/schedstat").read_text()
        time.sleep(0.5)
        return Path(f"/proc/{kv.process.pid}/schedstat").read_text() == before

    wait_until(is_still, "the guest to sleep")


def run_demo(scratch, *options):
    environment = {**os.environ, "TMPDIR": str(scratch)}
    scratch.mkdir()
    command = [ROOT / "unikernels/kv/demo", *options]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert not any(scratch.iterdir())
    assert [name for _, name in socket.if_nameindex() if name.startswith("tap")] == []
    return result


def test_demo(tmp_path):
    result = run_demo(tmp_path / "a scratch")
    assert result.returncode == 0 and "keys: 1" in result.stdout and "The key survived" in result.stdout, result


def test_demo_fails_loudly(tmp_path):
    foreign = tmp_path / "foreign"
    foreign.write_bytes(b"x" * MIB)
    result = run_demo(tmp_path / "scratch", f"--disk={foreign}")
    assert result.returncode == 1 and "holds something else" in result.stderr


@pytest.mark.lab
def test_demo_with_keys_on_the_nvme(tmp_path, nvme):
    result = run_demo(tmp_path / "scratch", "--mpk=require", f"--disk={nvme}")
    assert result.returncode == 0 and "The key survived" in result.stdout, result
    with open(nvme, "rb") as device:
        assert b"greetinghello-" in device.read(MIB)
