"""Workers and whole servers die; guests see a pause."""

import errno
import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest
from framework.blkserver import FAILED, FLUSH, MIB, OK, READ, WRITE, process_status
from framework.guest import ROOT, wait_until

IO_SETUP, IO_SUBMIT = 206, 209


def failing(call, cause):
    return [sys.executable, ROOT / "tests/framework/_failing_call.py", call, cause]


@pytest.mark.parametrize("kills", [25, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("options", [[], ["--direct"]], ids=["cached", "direct"])
def test_no_byte_is_wrong_after_many_worker_kills(blkserver, remote, options, kills):
    server, chance = blkserver(*options), random.Random(kills)
    names = [server.create("a"), server.create("b"), server.create("ram", "4M", "--ram")]
    guests = [remote(name, server=server).start_churn(seed) for seed, name in enumerate(names, 1)]

    def writes():
        return [volume["writes"] for volume in server.status()["volumes"]]

    for _ in range(kills):
        # Most kills strike while all are writing; the rest, during the recovery from the last one.
        if chance.random() < 0.8:
            before = writes()
            wait_until(lambda before=before: all(map(int.__gt__, writes(), before)), "every guest to write")
            time.sleep(chance.random() / 500)
        server.kill_worker()
    for guest in guests:
        guest.end_churn()
    status = server.status()
    assert (status["restarts"], [volume["errors"] for volume in status["volumes"]]) == (kills, [0, 0, 0])


def test_a_new_worker_replays_in_order_and_rings_unasked(blkserver, raw_ring):
    server = blkserver()
    ring = raw_ring(server, server.create("v", "1M", "--ram"))
    ring.wait_for_doorbell()
    assert [ring.status(sequence) for sequence in [ring.push(READ, 0, 512) for _ in range(250)]] == [OK] * 250
    worker = server.worker()
    os.kill(worker, signal.SIGSTOP)
    wait_until(lambda: process_status(worker)["State"][0] == "T", "the worker to stop")
    for page in range(1, 13):
        ring.fill(page, bytes([page]) * 512)
        last = ring.push(WRITE, 0, 512, page)
    server.kill_worker()
    assert ring.status(last) == OK and ring.wait_for_doorbell()
    ring.close()
    assert server.contents("v")[:512] == b"\x0c" * 512


def test_a_request_that_kills_the_worker_again_and_again_fails_alone(blkserver, raw_ring, remote):
    server = blkserver()
    bystander = remote(server.create("near", "1M"), server=server).start_churn(1)
    ring = raw_ring(server, server.create("far", "32M"))
    # A write beyond this limit raises SIGXFSZ.
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (20 * MIB, 20 * MIB))
    resource.prlimit(server.pid, resource.RLIMIT_CORE, (0, 0))
    server.kill_worker()
    requests = [ring.push(WRITE, offset * MIB, 512, kick=offset == 4) for offset in (1, 30, 2, 3, 31, 4)]
    assert [ring.status(request) for request in requests] == [OK, FAILED, OK, OK, FAILED, OK]
    bystander.end_churn()
    assert "volume 'far': failing a request over which 5 workers have died" in server.log.read_text()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "kill"])
def test_guests_carry_on_when_the_whole_server_is_replaced(blkserver, remote, how):
    server = blkserver("--direct")
    guests = [remote(server.create(f"v{seed}"), server=server).start_churn(seed) for seed in (1, 2)]
    for _ in range(4):
        wait_until(lambda: all(volume["writes"] for volume in server.status()["volumes"]), "both guests to write")
        server.stop(how)
        server.start()
    for guest in guests:
        guest.end_churn()
        assert guest.exit().stderr == ""


def test_a_guest_gets_errors_when_no_server_comes_in_time(blkserver, remote):
    server = blkserver()
    guest = remote(server.create("v"), server=server, env={"SOLO5_BLKSERVER_TIMEOUT": "1"})
    server.stop()
    assert guest.write(0, 512, 1) == FAILED
    server.start()
    assert guest.read(0, 512) is None and remote("v", server=server).read(0, 512) == 0
    assert "volume 'v' is lost to this guest: no server has offered it for 1 s" in guest.exit().stderr


def test_a_ram_volume_is_lost_with_its_server(blkserver, remote):
    server = blkserver(size=None)
    guest = remote(server.create("v", "1M", "--ram"), server=server)
    server.stop()
    assert guest.read(0, 512) is None
    assert "in that server's memory" in guest.exit().stderr


def test_a_guest_is_never_given_another_volume_of_the_same_name(blkserver, remote):
    server = blkserver()
    guest = remote(server.create("v"), server=server)
    server.stop()
    guest.tell("write", 0, 512, 1)
    elsewhere = blkserver(store=server.store)
    elsewhere.do("volume", "rm", "v")
    elsewhere.create("v")
    elsewhere.stop()
    server.start()
    assert guest.answer()[0] == FAILED and server.contents("v") == bytes(4 * MIB)
    assert "replaced or shrunk" in guest.exit().stderr


def reconnector_of(guest):
    """It is the only other process that holds the guest's stderr."""
    stderr = os.readlink(f"/proc/{guest.process.pid}/fd/2")

    def find():
        named = (it for it in os.listdir("/proc") if it.isdigit() and process_status(it).get("Name") == "reconnector")
        return next((int(pid) for pid in named if os.path.realpath(f"/proc/{pid}/fd/2").endswith(stderr)), None)

    return wait_until(find, "the reconnector")


def test_the_reconnector_is_confined_and_ends_with_its_guest(blkserver, remote):
    server = blkserver()
    guest = remote(server.create("v"), server=server)
    reconnector = reconnector_of(guest)
    wait_until(lambda: process_status(reconnector)["Seccomp"] == "2", "its filter")
    assert int(process_status(reconnector)["CapPrm"], 16) in (0, 2)
    server.stop()
    guest.process.kill()
    wait_until(lambda: not process_status(reconnector), "the reconnector to end")


def test_a_guest_without_its_reconnector_works_until_the_server_ends(blkserver, remote):
    server = blkserver()
    guest = remote(server.create("v"), server=server)
    os.kill(reconnector_of(guest), signal.SIGKILL)
    assert guest.write(0, 512, 1) == OK
    worker = server.worker()
    server.stop()
    wait_until(lambda: not process_status(worker), "the worker to end")
    assert guest.write(0, 512, 1) == FAILED


def test_a_host_that_has_run_out_of_aio_contexts_costs_no_request(blkserver, remote):
    server = blkserver("--direct", prefix=failing(IO_SETUP, errno.EAGAIN))
    guest = remote(server.create("v", "1M"), server=server).start_churn(1)
    wait_until(lambda: server.volume("v")["writes"] > 200, "some writes")
    guest.end_churn()
    assert guest.flush() == OK


def test_a_failed_flush_is_remembered_for_every_volume_until_it_is_forgotten(blkserver, raw_ring):
    server = blkserver(prefix=failing(IO_SUBMIT, errno.EIO))
    first, second = (raw_ring(server, server.create(name)) for name in "ab")
    assert [first.do(FLUSH), second.do(FLUSH), second.do(READ, 0, 512)] == [FAILED, FAILED, OK]
    wait_until(lambda: server.store.read_bytes().count(b'"flush_failed":true') == 2, "the table to say so")
    server.stop()
    server.prefix = ()
    server.start()
    ring = raw_ring(server, "b")
    server.kill_worker()
    assert ring.do(FLUSH) == FAILED and server.status()["store"]["flush_failed"]
    server.stop()
    server.start("--forget-failed-flush")
    assert raw_ring(server, "b").do(FLUSH) == OK


@pytest.mark.parametrize(
    "flaw", [None, "NO_CLIENT_FENCE", "NO_SERVER_FENCE", "NO_RING_AT_START", "NO_IO_FENCE", "ONE_PASS_SCAN"]
)
def test_the_protocols_model_holds_and_needs_each_of_its_defences(tmp_path, flaw):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    (tmp_path / "ring.pml").write_bytes((ROOT / "blkserver/ring/protocol.pml").read_bytes())
    run("spin", f"-D{flaw or 'SOUND'}", "-a", "ring.pml")
    run("cc", "-DSAFETY", "-w", "-o", "pan", "pan.c")
    report = run("./pan", "-m100000")
    assert f"errors: {1 if flaw else 0}" in report, report
    assert flaw or ("Search not completed" not in report and "too small" not in report), report
