"""The shared server's commands: stores, volumes, access, limits and status."""

import json
import os
import random
import re
import resource
import signal
import socket
import stat
import subprocess
import time
from pathlib import Path

import pytest
from framework.blkserver import (
    DISCARD,
    FLUSH,
    INVALID,
    MIB,
    OK,
    READ,
    WRITE,
    assert_refused,
    blkserver_command,
    wakeups,
)
from framework.guest import BUILD, wait_until
from prometheus_client.parser import text_string_to_metric_families

KINDS = pytest.mark.parametrize("kind", [[], ["--ram"]], ids=["store", "ram"])


def test_format_refuses_what_is_not_blank_unless_forced(disk, tmp_path):
    store, file_system, photo = disk(8 * MIB, "store"), disk(8 * MIB, "ext4"), tmp_path / "photo"
    assert blkserver_command("format", store).returncode == 0
    subprocess.run(["mkfs.ext4", "-q", file_system], check=True)
    photo.write_bytes(b"\xff\xd8" + bytes(8 * MIB))
    for path, content in (store, "a store"), (file_system, "ext4 file system"), (photo, "data"):
        before = path.read_bytes()
        assert_refused(blkserver_command("format", path), path, content, "--force")
        assert path.read_bytes() == before
        assert blkserver_command("format", path, "--force").returncode == 0


def test_format_creates_a_private_file_and_syncs_its_folder(tmp_path):
    store, trace = tmp_path / "store", tmp_path / "trace"
    assert_refused(blkserver_command("format", store), "--size")
    assert_refused(blkserver_command("format", store, "--size", "1M"), "at least 5 MiB")
    assert not store.exists()
    command = [BUILD / "bin/solo5-blkserver", "format", store, "--size=1G"]
    subprocess.run(["strace", "-yo", trace, "-e", "fsync", *command], check=True)
    assert (store.stat().st_size, stat.S_IMODE(store.stat().st_mode)) == (1 << 30, 0o600)
    assert f"<{tmp_path}>" in trace.read_text()


def test_a_store_in_use_is_neither_served_twice_nor_formatted_nor_attached(blkserver, remote, tmp_path):
    server = blkserver()
    holder = f"in use by process {server.pid}"
    assert_refused(blkserver_command("serve", "--store", server.store, "--socket", tmp_path / "s"), holder)
    assert_refused(blkserver_command("format", server.store, "--force"), holder)
    assert_refused(remote(server.store, refused=True), holder)
    assert_refused(server.command("volume", "export", server.create("v"), server.store, "--force"), holder)
    assert_refused(server.command("serve"), "another server is listening")


def test_serve_refuses_a_bad_store_or_socket(blkserver, disk, tmp_path):
    blank = disk(8 * MIB)
    assert_refused(blkserver_command("serve", "--store", blank, "--socket", tmp_path / "s"), "holds no store")
    assert_refused(blkserver_command("serve", "--socket", blank), "is no socket")
    assert_refused(blkserver_command("serve", "--socket", tmp_path / ("x" * 120)), "107 bytes")
    server = blkserver()
    server.stop()
    os.truncate(server.store, 32 * MIB)
    assert_refused(server.command("serve", "--store", server.store), "shrunk from 64 MiB to 32 MiB")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("volume create v --size 1M", "exists"),
        ("volume create ../w --size 1M", "no volume name"),
        ("volume create w\x1b --size 1M", "'w\\u{1b}' is no volume name"),
        ("volume create w --size 0", "can't have 0 bytes"),
        ("volume create w --size 1000", "multiple of the sector size"),
        ("volume create w --size 1X", "number of bytes"),
        ("volume create w", "--size"),
        ("volume create w --size 1G", "56 MiB is free"),
        ("volume create w --size 1P --ram", "memory available"),
        ("volume create w --size 1M --writers no-such-user", "/etc/passwd has no"),
        ("volume resize v --size 1M", "--shrink"),
        ("volume rm w", "no volume 'w'"),
        ("volume import w /no/such/file", "doesn't exist"),
        ("volume export v /dev/null", "no plain file"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_a_bad_command_is_refused_and_changes_nothing(blkserver, words, cause):
    server = blkserver()
    server.create("v")
    before = server.status()["volumes"]
    assert_refused(server.command(*words.split(" ")), cause)
    assert server.status()["volumes"] == before


def test_a_missing_server_or_volume_is_named(blkserver, remote):
    server = blkserver(size=None)
    assert_refused(server.command("volume", "create", "v", "--size=1M"), "no store")
    assert_refused(remote("v", server=server, refused=True), "no volume 'v'")
    assert_refused(remote("v", "--block-mode:disk=direct", server=server, refused=True), "use ring mode")
    assert server.stop(signal.SIGTERM) == 0 and not server.socket.exists()
    assert_refused(remote("v", server=server, refused=True), server.socket, "solo5-blkserver serve")
    assert_refused(blkserver_command("status", env={"SOLO5_BLKSERVER": str(server.socket)}), server.socket)


@KINDS
def test_new_space_reads_as_zeroes_whatever_was_there(blkserver, remote, kind):
    server = blkserver(size="8M")
    for name in "first", "second":
        guest = remote(server.create(name, "4M", *kind), server=server)
        assert (guest.read(0, 4 * MIB), guest.write(0, 4 * MIB, 0xAA)) == (0, OK)
        guest.exit()
        server.do("volume", "resize", name, "--size=1536", "--shrink")
        server.do("volume", "resize", name, "--size=3M")
        assert server.contents(name) == b"\xaa" * 1536 + bytes(3 * MIB - 1536)
        server.do("volume", "rm", name)


def test_a_volume_is_allocated_up_front(blkserver):
    server = blkserver()
    before = server.store.stat().st_blocks
    server.create("v", "32M")
    assert (server.store.stat().st_blocks - before) * 512 >= 32 * MIB


@pytest.mark.parametrize("options", [[], ["--direct"]])
def test_a_volume_in_several_pieces_keeps_its_data_across_a_restart(blkserver, remote, options, tmp_path):
    server = blkserver(*options, size="11M")
    for name in "abcdefg":
        server.create(name, "1M")
    for name in "aceg":
        server.do("volume", "rm", name)
    data = random.Random(1).randbytes(4 * MIB)
    (tmp_path / "data").write_bytes(data)
    server.do("volume", "import", "pieces", tmp_path / "data")
    guest = remote("pieces", server=server)
    assert guest.write(MIB - 512, MIB + 1024, 9) == OK
    guest.exit()
    server.stop()
    server.start()
    assert server.contents("pieces") == data[: MIB - 512] + b"\x09" * (MIB + 1024) + data[2 * MIB + 512 :]
    assert [server.contents(name) for name in "bdf"] == [bytes(MIB)] * 3
    assert server.status()["store"]["free"] == 0


def test_import_and_export_lose_nothing(blkserver, tmp_path):
    server, small, large = blkserver(), tmp_path / "small", tmp_path / "large"
    large.write_bytes(b"L" * (MIB + 100))
    small.write_bytes(bytes(512) + b"s" * 100)
    server.do("volume", "import", "v", large)
    server.do("volume", "import", "v", small)
    assert server.contents("v") == small.read_bytes() + b"L" * (MIB - 512) + bytes(3996)
    assert_refused(server.command("volume", "import", server.create("tiny", "1M"), large), "resize the volume")
    assert_refused(server.command("volume", "export", "v", small), "--force")
    assert (server.contents("tiny"), small.stat().st_size) == (bytes(MIB), 612)


def test_a_long_step_shows_progress_and_stalls_no_tenant(blkserver, remote):
    slow_zeroing = ["strace", "-fo/dev/null", "--seccomp-bpf", "-efallocate", "-einject=fallocate:delay_enter=700ms"]
    server = blkserver(size="1G", prefix=slow_zeroing)
    server.create("v")
    command = [BUILD / "bin/solo5-blkserver", "--socket", server.socket, "volume", "create", "big", "--size=900M"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as creating:
        assert re.fullmatch(r"solo5-blkserver: cleared \d+ MiB of 900 MiB \(\d+%\)\n", creating.stderr.readline())
        assert remote("v", server=server).write(0, 512, 1) == OK
        assert creating.poll() is None
        creating.kill()
    server.create("after")
    assert [volume["name"] for volume in server.status()["volumes"]] == ["after", "v"]


@KINDS
def test_a_volume_has_one_writer_or_many_readers(blkserver, remote, kind):
    server = blkserver()
    writer = remote(server.create("v", "4M", *kind), server=server)
    holder = f"in use by process {writer.process.pid}"
    assert writer.write(0, 512, 5) == OK
    for options in [], ["--block-read-only:disk"]:
        assert_refused(remote("v", *options, server=server, refused=True), holder)
    assert_refused(server.command("volume", "rm", "v"), holder)
    assert_refused(server.command("volume", "resize", "v", "--size=1M", "--shrink"), holder)
    server.do("volume", "resize", "v", "--size=8M")
    assert writer.read(0, 512) == 5
    writer.process.kill()
    writer.process.wait()
    readers = [remote("v", "--block-read-only:disk", server=server) for _ in range(2)]
    assert [(it.ask("info")[0], it.read(0, 512), it.write(0, 512, 1)) for it in readers] == [(8 * MIB, 5, INVALID)] * 2
    assert_refused(remote("v", server=server, refused=True), "in use")


@pytest.mark.lab
def test_the_socket_and_the_peers_credentials_decide_who_attaches(blkserver, raw_ring):
    """It is in the lab because only real root can be several users."""

    def attach(server, volume, read_only, user, groups=()):
        ring, before = raw_ring(), os.getgroups()
        os.setgroups(groups), os.setegid(user), os.seteuid(user)
        try:
            reply = ring.attach(server, volume, read_only)
            with server.connect() as connection:
                connection.send(json.dumps({"version": 1, "request": {"remove": {"volume": volume}}}).encode())
                assert b"only root" in connection.recv(65536)
        finally:
            os.seteuid(0), os.setegid(0), os.setgroups(before)
            ring.close()
        return reply.get("refused", {}).get("reason", "attached")

    with pytest.raises(PermissionError):
        attach(blkserver(), "v", True, 1000)
    server = blkserver("--socket-mode=666")
    server.create("v", "1M", "--writers=1000,@50", "--readers=1001")
    assert attach(server, "v", False, 1000) == attach(server, "v", False, 1002, [*range(100, 200), 50]) == "attached"
    assert attach(server, "v", True, 1001) == "attached"
    assert "may only read" in attach(server, "v", False, 1001)
    assert "no access" in attach(server, "v", True, 1002)
    server.do("volume", "set", "v", "--writers=")
    assert "no access" in attach(server, "v", False, 1000)


@KINDS
def test_limits_hold_and_a_request_larger_than_the_bucket_gets_through(blkserver, raw_ring, kind):
    server = blkserver()
    ring = raw_ring(server, server.create("v", "4M", "--bps=1K", *kind))
    first, second = ring.push(READ, 0, MIB), ring.push(READ, 0, 512)
    assert ring.status(first) == OK
    assert raw_ring(server, server.create("other")).do(READ, 0, 512) == OK
    assert_goes_idle(server)
    assert not ring.is_done(second)
    server.do("volume", "set", "v", "--bps=0", "--iops=100")
    assert ring.status(second) == OK
    started = time.monotonic()
    assert [ring.status(sequence) for sequence in [ring.push(WRITE, 0, 512) for _ in range(50)]] == [OK] * 50
    # A slow machine can only make this longer.
    assert time.monotonic() - started > 0.35


def assert_goes_idle(server, *others):
    def stands_still():
        before = [wakeups(pid) for pid in pids]
        time.sleep(0.3)
        return before == [wakeups(pid) for pid in pids]

    pids = [server.pid, server.worker(), *others]
    wait_until(stands_still, "the server to use no processor")


def test_256_guests_attach_at_once_share_one_aio_context_and_then_cost_nothing(blkserver, remote):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = blkserver(size="300M")
    guests = []
    for number in range(256):
        guests.append(remote(server.create(f"v{number}", "1M"), server=server))
        assert guests[-1].write(0, 4096, number) == OK
        guests[-1].ask("sleep")
    assert [volume["guests"] != [] for volume in server.status()["volumes"]] == [True] * 256
    assert Path(f"/proc/{server.worker()}/maps").read_text().count("[aio]") == 1
    assert_goes_idle(server, *(guest.process.pid for guest in guests))
    for guest in guests:
        guest.process.kill()
        guest.process.wait()
    assert [server.contents(f"v{number}")[4095] for number in range(0, 256, 15)] == list(range(0, 256, 15))


def test_status_counts_what_was_done_in_all_three_forms(blkserver, raw_ring):
    server = blkserver()
    ring = raw_ring(server, server.create("v"))
    requests = [(READ, 0, 512), (READ, 0, 4096), (WRITE, 0, 1024), (FLUSH,), (DISCARD, 0, 512), (READ, 1, 1)]
    assert [ring.do(*request) for request in requests] == [OK] * 5 + [INVALID]
    server.kill_worker()
    counts = {"reads": 2, "writes": 1, "flushes": 1, "discards": 1, "errors": 1, "restarts": 1, "bytes_read": 4608}
    volume = server.volume("v")
    assert counts.items() <= volume.items() and volume["bytes_written"] == 1024
    assert 0 < volume["latency_ns"]["p50"] <= volume["latency_ns"]["p99"] <= volume["latency_ns"]["p999"]
    assert re.search(
        rf"worker_pid +{server.worker()}\nrestarts +1\n.*\nv +1 +2 +1 +1 +1 +1 +4.5 KiB", server.do("status"), re.S
    )
    assert json.loads(server.do("volume", "ls", "--json")) == [volume]
    assert re.search(rf"\nv +4 MiB +store .* {os.getpid()}\n", server.do("volume", "ls"))

    families = list(text_string_to_metric_families(server.do("status", "--prometheus")))
    assert {family.type for family in families} == {"counter", "gauge", "summary"}
    samples = {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}
    assert samples["solo5_blkserver_volume_read_bytes_total", "v"] == 4608
    assert samples["solo5_blkserver_volume_latency_seconds", "v", "0.5"] == pytest.approx(
        volume["latency_ns"]["p50"] / 1e9
    )
    assert samples["solo5_blkserver_restarts_total",] == 1


def test_the_units_command_serves_and_tells_systemd(blkserver):
    unit = (BUILD / "share/solo5-nabla/systemd/solo5-blkserver.service").read_text()
    command = re.search(r"ExecStart=.* serve --store \S+ (.*) --socket \S+ (.*)", unit)
    kept = [name.lower().removeprefix("cap_") for name in re.search("CapabilityBoundingSet=(.*)", unit)[1].split()]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0notify")
        systemd.settimeout(60)
        prefix = ["env", "NOTIFY_SOCKET=@notify", "setpriv", "--nnp", "--bounding-set=-all,+" + ",+".join(kept)]
        server = blkserver(*" ".join(command.groups()).split(), prefix=prefix)
        assert systemd.recv(100) == b"READY=1"
    server.kill_worker()
    assert server.contents(server.create("v")) == bytes(4 * MIB)
