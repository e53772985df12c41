"""Debian's redis, from its recipe."""

import csv
import os
import signal
import socket
from contextlib import contextmanager

import pytest
from framework.blkserver import server_of
from framework.guest import PATIENCE, wait_until
from framework.images import assert_volume_is_clean, on_tap, output_of, read_from_volume, wait_for_port

DEFAULT_SET = [
    "PING_INLINE",
    "PING_MBULK",
    "SET",
    "GET",
    "INCR",
    "LPUSH",
    "RPUSH",
    "LPOP",
    "RPOP",
    "SADD",
    "HSET",
    "SPOP",
    "ZADD",
    "ZPOPMIN",
    "LPUSH",
    "LRANGE_100",
    "LRANGE_300",
    "LRANGE_500",
    "LRANGE_600",
    "MSET",
]
DATA = ["-v", "data:/data:size=256M"]


@pytest.fixture
def redis(linux, tap, either_way):
    """Starts it at 10.0.0.2, and waits until it has loaded its data."""
    network = on_tap(tap())

    def start(*options):
        process = linux.start(linux.from_recipe("redis"), options=[*network, *either_way, *options])
        process.expect("Ready to accept connections")
        wait_for_port(process, "10.0.0.2", 6379)
        return process

    return start


def ask(*words):
    return output_of("redis-cli", "-h", "10.0.0.2", *words).strip()


@contextmanager
def pushing(first):
    """Yields a function that pushes the next numbers, and returns the last that redis has acknowledged.

    More are always on their way, so that a kill finds redis at work.
    """
    with socket.create_connection(("10.0.0.2", 6379), PATIENCE) as connection, connection.makefile("rb") as replies:
        sent = acknowledged = first

        def push(count):
            nonlocal sent, acknowledged
            for _ in range(count):
                while sent < acknowledged + 5:
                    sent += 1
                    connection.sendall(b"RPUSH numbers %d:%s\r\n" % (sent, b"x" * 700))
                acknowledged += 1
                assert replies.readline() == b":%d\r\n" % acknowledged
            return acknowledged

        yield push


def stored():
    """How many numbers it has, which must be the first so many."""
    numbers = [int(line.partition(":")[0]) for line in ask("LRANGE", "numbers", 0, -1).split()]
    assert numbers == list(range(1, len(numbers) + 1))
    return len(numbers)


def test_serves_the_whole_default_benchmark(redis, either_way):
    redis(*DATA)
    requests, clients = (10, 2) if either_way else (1000, 50)
    report = output_of("redis-benchmark", "-h", "10.0.0.2", "-n", requests, "-c", clients, "--csv")
    assert [row["test"].split()[0] for row in csv.DictReader(report.splitlines())] == DEFAULT_SET
    assert (ask("GET", "counter:__rand_int__"), ask("LLEN", "mylist")) == (str(requests), str(requests))
    assert "total_error_replies:0" in ask("INFO", "stats")


def test_loses_no_acknowledged_write_when_the_guest_is_killed(linux, redis, either_way):
    acknowledged = 0
    for count in [30] if either_way else [30, 7, 60]:
        process = redis(*DATA)
        assert ask("CONFIG", "GET", "appendfsync").endswith("always")
        assert (found := stored()) >= acknowledged
        with pushing(found) as push:
            acknowledged = push(count)
            process.kill()
        process.finish()
    assert_volume_is_clean(linux.volume("data"))
    redis(*DATA)
    assert stored() >= acknowledged


def test_loses_no_acknowledged_write_when_the_storage_worker_is_killed(linux, redis):
    process, killed = redis(*DATA), set()
    with pushing(0) as push:
        for _ in range(3):
            push(20)
            worker = wait_until(lambda: (pid := server_of(linux.volume("data"))[1]) not in killed and pid, "a worker")
            push(1)
            os.kill(worker, signal.SIGKILL)
            killed.add(worker)
        acknowledged = push(20)
        process.kill()
    assert_volume_is_clean(linux.volume("data"))
    redis(*DATA)
    assert stored() >= acknowledged


@pytest.mark.parametrize("either_way", [[]], ids=["host"])
def test_sigterm_shuts_it_down_cleanly(linux, redis):
    process = redis(*DATA)
    ask("CONFIG", "SET", "appendfsync", "no")
    ask("SET", "last", "word")
    process.send_signal(signal.SIGTERM)
    result = process.finish()
    assert (result.status, result.stderr) == (0, "") and "ready to exit" in result.stdout
    assert "needs_recovery" not in output_of("dumpe2fs", "-h", linux.volume("data"))
    redis(*DATA)
    assert ask("GET", "last") == "word"


def test_saves_and_rewrites_in_the_background_under_load(linux, redis, tmp_path):
    def persistence():
        return dict(line.split(":") for line in ask("INFO", "persistence").split() if ":" in line)

    process = redis(*DATA)
    ask("EVAL", "for n = 1, 20000 do redis.call('SET', n, string.rep(n, 20)) end", 0)
    with pushing(0) as push:
        for command, running in ("BGSAVE", "rdb_bgsave_in_progress"), ("BGREWRITEAOF", "aof_rewrite_in_progress"):
            push(10)
            assert "started" in ask(command)
            wait_until(lambda running=running: push(10) and persistence()[running] == "0", command)
        acknowledged = push(10)
    facts = persistence()
    assert [facts[name] for name in ("rdb_last_bgsave_status", "aof_last_bgrewrite_status")] == ["ok", "ok"]
    assert (facts["rdb_saves"], facts["aof_rewrites"]) == ("1", "1")
    process.kill()
    process.finish()

    assert_volume_is_clean(linux.volume("data"))
    (tmp_path / "dump.rdb").write_bytes(read_from_volume(linux.volume("data"), "dump.rdb"))
    report = output_of("redis-check-rdb", tmp_path / "dump.rdb")
    assert "RDB looks OK" in report and "20001 keys read" in report
    redis(*DATA)
    assert stored() >= acknowledged and ask("GET", "20000") == "20000" * 20
