"""What the other tests may count on inside the lab."""

import ctypes
import errno
import mmap
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.lab

PKEY_DISABLE_ACCESS = 1


def status_of_reading_a_page(rights):
    libc = ctypes.CDLL(None)
    page = mmap.mmap(-1, mmap.PAGESIZE)
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
    key = libc.pkey_alloc(0, rights)
    assert key > 0
    assert libc.pkey_mprotect(address, mmap.PAGESIZE, mmap.PROT_READ, key) == 0
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        os._exit(page[0])
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_closed_key_faults_and_an_open_one_does_not():
    assert status_of_reading_a_page(0) == 0
    assert status_of_reading_a_page(PKEY_DISABLE_ACCESS) == -signal.SIGSEGV


@pytest.mark.parametrize(("fixture", "sector"), [("nvme", 512), ("nvme_4k", 4096)])
def test_disk_has_its_sector_size_and_comes_blank(request, fixture, sector):
    device = {512: "/dev/nvme0n1", 4096: "/dev/nvme1n1"}[sector]
    with open(device, "r+b", buffering=0) as disk:
        disk.write(b"x" * sector)
        os.fsync(disk.fileno())
    path = request.getfixturevalue(fixture)
    assert int(Path(f"/sys/block/{path.name}/queue/logical_block_size").read_text()) == sector
    with path.open("rb") as disk:
        assert disk.read(sector) == bytes(sector)
        assert disk.seek(0, os.SEEK_END) == 512 << 20


def test_hosts_files_are_read_only_and_tmpdir_is_not():
    with pytest.raises(OSError) as refusal:
        open(__file__, "a").close()
    assert refusal.value.errno == errno.EROFS
    with tempfile.TemporaryFile(dir=os.environ["TMPDIR"]) as file:
        assert file.write(b"x") == 1


def test_loopback_carries_data():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        client.sendall(b"hello")
        with server.accept()[0] as peer:
            assert peer.recv(5) == b"hello"


def test_ordinary_user_can_make_a_tap_in_namespaces():
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", "ip tuntap add lab0 mode tap && ip -brief link"]
    assert "lab0" in subprocess.check_output(command, text=True, user=65534, group=65534, cwd="/")


def test_ext4_on_a_loop_device_and_tmpfs_mount(disk, tmp_path):
    disk(8 << 20)
    script = """mkfs.ext4 -q disk.img; mkdir a b; mount -o loop disk.img a; mount -t tmpfs none b
                stat --file-system --format=%T a b"""
    output = subprocess.check_output(["unshare", "--mount", "sh", "-ec", script], text=True, cwd=tmp_path)
    assert output.split() == ["ext2/ext3", "tmpfs"]
