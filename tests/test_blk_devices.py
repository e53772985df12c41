"""Storage on the lab's block devices."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
from framework.blkserver import (
    FAILED,
    INVALID,
    MIB,
    OK,
    assert_refused,
    blkserver_command,
    holders,
    process_status,
    server_of,
)
from framework.guest import wait_until

pytestmark = pytest.mark.lab


@pytest.fixture(params=[("nvme", 512), ("nvme_4k", 4096)], ids=["512", "4Kn"])
def device(request):
    """A blank NVMe and its sector size."""
    name, sector_size = request.param
    return request.getfixturevalue(name), sector_size


@contextlib.contextmanager
def mounted(device, folder):
    subprocess.run(["mkfs.ext4", "-qF", device, "32M"], check=True)
    subprocess.run(["mount", device, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_two_guests_share_a_device_through_kills_and_an_upgrade(blkserver, remote, device):
    path, sector_size = device
    with path.open("r+b") as old:
        old.write(b"\xaa" * 8 * MIB)
    assert blkserver_command("format", path).returncode == 0
    server = blkserver(store=path)
    guests = [remote(server.create(f"v{seed}", "1M"), "--mpk=require", server=server) for seed in (1, 2)]
    for seed, guest in enumerate(guests, 1):
        assert (guest.ask("info"), guest.read(0, MIB)) == ((MIB, sector_size), 0)
        assert (guest.write(0, MIB, 1), guest.ask("discard", 0, MIB)[0], guest.read(0, MIB)) == (OK, OK, 0)
        guest.start_churn(seed)
    for _ in range(3):
        server.kill_worker()
    server.stop()
    server.start()
    for guest in guests:
        guest.end_churn()
    assert server.status()["store"]["direct"]


@pytest.mark.parametrize("mode", ["ring", "direct"])
def test_a_whole_device_is_attached_with_its_own_sector_size(remote, device, mode):
    path, sector_size = device
    guest = remote(path, "--mpk=require", f"--block-mode:disk={mode}")
    assert guest.ask("info") == (512 * MIB, sector_size)
    assert (guest.write(sector_size, sector_size, 7), guest.write(256, sector_size, 7), guest.flush()) == (
        OK,
        INVALID,
        OK,
    )
    assert_refused(remote(path, refused=True), f"in use by process {guest.process.pid}")
    guest.exit()
    readers = [remote(path, "--block-read-only:disk") for _ in range(2)]
    assert [reader.read(sector_size, sector_size) for reader in readers] == [7, 7]
    for reader in readers:
        reader.exit()


def test_a_4kn_device_refuses_smaller_sectors(blkserver, remote, nvme_4k):
    assert_refused(remote(nvme_4k, "--block-sector-size:disk=512", refused=True), "at least 4096 bytes")
    assert blkserver_command("format", nvme_4k).returncode == 0
    server = blkserver(store=nvme_4k)
    assert_refused(server.command("volume", "create", "v", "--size=512"), "sector size, 4096")
    assert_refused(remote(server.create("v"), "--block-sector-size:disk=512", server=server, refused=True), "4096")


def test_a_mounted_device_is_refused(remote, nvme, tmp_path):
    (tmp_path / "mount").mkdir()
    with mounted(nvme, tmp_path / "mount"):
        for options in [], ["--block-read-only:disk"], ["--block-mode:disk=direct"]:
            assert_refused(remote(nvme, *options, refused=True), nvme, "is mounted")
        assert_refused(blkserver_command("format", nvme, "--force"), "is mounted")
    assert_refused(blkserver_command("format", nvme), "ext4 file system")


@pytest.fixture
def slow_device(nvme):
    """Each write takes three seconds."""
    table = f"0 2048 delay {nvme} 0 0 {nvme} 0 3000"
    subprocess.run(["dmsetup", "create", "--noudevsync", "slow", "--table", table], check=True)
    yield Path("/dev/dm-0")
    subprocess.run(["dmsetup", "remove", "--noudevsync", "--retry", "slow"], check=True)


@pytest.mark.parametrize("victim", [0, 1], ids=["supervisor", "worker"])
def test_a_write_is_not_replayed_while_the_dead_workers_own_is_in_flight(slow_device, remote, victim):
    guest, block = remote(slow_device), Path("/sys/block", slow_device.name)
    server = server_of(slow_device)
    seen = []

    def writes():
        """Completed, and in flight."""
        delayed = subprocess.run(["dmsetup", "status", "slow"], check=True, capture_output=True).stdout.split()[4]
        seen.append((int((block / "stat").read_text().split()[4]), int(delayed)))
        return seen[-1]

    guest.tell("write", 0, 4096, 1)
    wait_until(lambda: writes()[1], "the write to start")
    os.kill(server[victim], signal.SIGKILL)
    wait_until(lambda: writes()[0] == 2, "the write and its replay")
    assert guest.answer()[0] == OK and max(in_flight for _, in_flight in seen) == 1
    guest.exit()
    wait_until(lambda: not holders(slow_device), "the server to end")


def fail_write_back(path, image):
    """Takes the disk from under `path`, which is on a mount of `image`."""
    loop = subprocess.run(["findmnt", "-no", "SOURCE", path.parent], capture_output=True, text=True).stdout.strip()
    os.truncate(image, 4096)
    subprocess.run(["losetup", "--set-capacity", loop], check=True)
    with path.open("rb") as file, pytest.raises(OSError):
        os.fdatasync(file.fileno())


def test_a_failed_write_back_is_not_forgotten_with_the_private_server_that_saw_it(remote, disk, tmp_path):
    (tmp_path / "mount").mkdir()
    image = disk(32 * MIB)
    with mounted(image, tmp_path / "mount"):
        path = disk(name="mount/file")
        guest = remote(path)
        assert (guest.write(0, 4096, 1), guest.flush(), guest.write(0, 4096, 2)) == (OK, OK, OK)
        fail_write_back(path, image)
        assert guest.flush() == FAILED
        os.kill(server_of(path)[0], signal.SIGKILL)
        assert guest.flush() == FAILED
        guest.exit()
        wait_until(lambda: not holders(path), "the server to end")


def test_a_failed_write_back_is_not_forgotten_with_the_worker_that_saw_it(blkserver, remote, disk, tmp_path):
    (tmp_path / "mount").mkdir()
    image = disk(32 * MIB)
    with mounted(image, tmp_path / "mount"):
        store = tmp_path / "mount/store"
        assert blkserver_command("format", store, "--size=8M").returncode == 0
        server = blkserver(store=store)
        guest = remote(server.create("v", "1M"), server=server)
        assert guest.write(0, 4096, 1) == OK
        fail_write_back(store, image)
        worker = server.worker()
        server.kill_worker()
        wait_until(lambda: not process_status(worker) and server.status()["store"]["flush_failed"], "the news")
        assert guest.flush() == FAILED
        server.stop()
