"""`--block:NAME=FILE`: a private server that comes and goes with its guest."""

import fcntl
import os
import signal
import subprocess
from pathlib import Path

import pytest
from framework.blkserver import FAILED, INVALID, MIB, OK, assert_refused, children, holders, process_status, server_of
from framework.guest import BIN, wait_until

MODES = pytest.mark.parametrize("mode", ["--block-mode:disk=ring", "--block-mode:disk=direct"])


def on_tmpfs(folder, script):
    """A `command` for a guest that sees a file system of 1 MiB at `folder`, prepared by `script`."""
    folder.mkdir()
    shell = f'mount -t tmpfs -o size=1M none "$0" && (cd "$0" && {script}) && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", shell, folder, BIN / "solo5-nabla", "run"]


@MODES
def test_data_is_in_the_file_when_run_returns_and_the_next_run_starts_at_once(remote, disk, mode):
    path = disk(name="dísk = 1.img")
    for byte in range(1, 6):
        guest = remote(path, mode)
        assert guest.read(512, 3 * MIB) == byte - 1
        assert (guest.write(512, 3 * MIB, byte), guest.flush()) == (OK, OK)
        if byte % 2:
            assert guest.exit().stderr == ""
        else:
            guest.process.kill()
            guest.process.wait()
        assert path.read_bytes() == bytes(512) + bytes([byte]) * 3 * MIB + bytes(MIB - 512)


@pytest.mark.parametrize("option", ["--block-cache:disk=on", "--block-cache:disk=off", "--block-mode:disk=direct"])
def test_mixed_queued_and_waiting_io_reads_back_what_was_written(remote, disk, option):
    path = disk()
    guest = remote(path, option).start_churn(1)
    wait_until(lambda: path.read_bytes().count(bytes(4096)) == 0, "every cell to be written")
    guest.end_churn()


def test_the_guest_holds_no_disk_and_has_no_child_and_nothing_outlives_it(remote, disk):
    path = disk()
    guest = remote(path)
    assert guest.write(0, 512, 1) == OK
    server = server_of(path)
    assert guest.process.pid not in server and children(guest.process.pid) == []
    guest.process.kill()
    wait_until(lambda: not any(map(process_status, server)), "the server to end")


def test_the_worker_is_confined_in_every_thread(remote, disk):
    path = disk()
    assert remote(path).write(0, 512, 1) == OK
    _, worker, _ = server_of(path)
    threads = [process_status(thread) for thread in os.listdir(f"/proc/{worker}/task")]
    assert [(it["Seccomp"], it["NoNewPrivs"], int(it["CapPrm"], 16)) for it in threads] == [("2", "1", 0)] * 2
    uid_map = Path("/proc/self/uid_map").read_text().split()
    assert threads[0]["Uid"].split()[0] != "0" or uid_map[1] != "0"


def test_the_server_is_out_of_reach_of_the_terminal_and_holds_no_inherited_descriptor(remote, disk):
    path, extra = disk(), disk(name="extra")
    with extra.open() as inherited:
        guest = remote(path, start_new_session=True, pass_fds=[inherited.fileno()])
    assert guest.write(0, 512, 1) == OK
    assert all(os.getsid(pid) != guest.process.pid for pid in server_of(path))
    assert holders(extra) == set()


def test_the_callers_pipes_close_with_the_guest_though_the_worker_is_stuck(remote, disk):
    path = disk()
    guest = remote(path)
    assert guest.write(0, 512, 1) == OK
    _, worker, _ = server_of(path)
    os.kill(worker, signal.SIGSTOP)
    try:
        guest.exit()
        assert worker in holders(path)
    finally:
        os.kill(worker, signal.SIGCONT)


@pytest.mark.parametrize("option", [[], ["--block-cache:disk=off"]], ids=["cached", "uncached"])
def test_a_private_worker_and_its_supervisor_are_replaced_unnoticed(remote, disk, option):
    path = disk()
    guest = remote(path, *option).start_churn(1)
    for turn in range(10):
        supervisor, worker, _ = server_of(path)
        os.kill(supervisor if turn % 2 else worker, signal.SIGKILL)
        wait_until(lambda old=worker: old not in holders(path), "the worker to end")
    guest.end_churn()
    assert guest.exit().stderr == ""
    wait_until(lambda: not holders(path), "the server to end")


def test_a_guest_works_on_without_its_restarter(remote, disk):
    path = disk()
    guest = remote(path).start_churn(1)
    *_, restarter = server_of(path)
    os.kill(restarter, signal.SIGKILL)
    wait_until(lambda: restarter not in holders(path), "the restarter to end")
    guest.end_churn()


def test_stopping_and_continuing_any_process_disturbs_nothing(remote, disk):
    path = disk()
    guest = remote(path).start_churn(1)
    for pid in [guest.process.pid, *server_of(path)] * 3:
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda pid=pid: process_status(pid)["State"][0] == "T", "it to stop")
        os.kill(pid, signal.SIGCONT)
    guest.end_churn()
    assert guest.exit().stderr == ""


@pytest.mark.parametrize("verb", ["read", "write", "flush", "discard", "read_without_sleep"])
def test_every_call_fails_once_the_server_and_its_restarter_are_gone(remote, disk, verb):
    path = disk()
    guest = remote(path)
    supervisor, worker, restarter = server_of(path)
    os.kill(worker, signal.SIGSTOP)
    wait_until(lambda: process_status(worker)["State"][0] == "T", "the worker to stop")
    guest.tell(verb, 0, 512)
    os.kill(restarter, signal.SIGKILL)
    os.kill(supervisor, signal.SIGKILL)
    assert guest.answer()[0] == FAILED
    assert guest.ask(verb, 0, 512)[0] == FAILED


@MODES
def test_a_full_host_disk_is_an_io_error(remote, tmp_path, mode):
    guest = remote(tmp_path / "small/disk", mode, command=on_tmpfs(tmp_path / "small", "truncate -s 4M disk"))
    assert guest.write(0, 4096, 1) == OK
    assert guest.write(MIB, 2 * MIB, 2) == FAILED
    assert guest.read(0, 4096) == 1
    assert "No space left" in guest.exit().stderr or "direct" in mode


def test_a_read_beyond_a_file_that_was_cut_short_fails(remote, disk):
    path = disk()
    guest = remote(path)
    os.truncate(path, 8192 + 512)
    assert [guest.read(offset, 512) for offset in range(6144, 9216, 512)] == [0, 0, 0, 0, 0, None]
    assert guest.read(8192, 4096) is None


def test_a_discard_frees_the_files_space_and_spares_its_neighbours(remote, disk):
    path = disk()
    guest = remote(path)
    assert guest.write(0, 4 * MIB, 7) == OK
    before = path.stat().st_blocks
    assert guest.ask("discard", MIB, 2 * MIB)[0] == OK
    assert [guest.read(start * MIB, MIB) for start in range(4)] == [7, 0, 0, 7]
    assert path.stat().st_blocks < before


@MODES
def test_a_file_has_one_writer_or_many_readers(remote, disk, mode):
    path = disk()
    writer = remote(path, mode)
    for options in [], ["--block-read-only:disk"], [mode]:
        assert_refused(remote(path, *options, refused=True), path, f"process {writer.process.pid}", "read-only:disk")
    writer.exit()
    readers = [remote(path, "--block-read-only:disk", *options) for options in ([], [mode])]
    assert [(reader.read(0, 512), reader.write(0, 512, 1)) for reader in readers] == [(0, INVALID)] * 2
    assert_refused(remote(path, refused=True), "in use by process")


def test_another_programs_lock_is_respected(remote, disk):
    with disk().open("r+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert_refused(remote(file.name, refused=True), f"process {os.getpid()}")


@MODES
@pytest.mark.parametrize(
    ("size", "options", "cause"),
    [
        (0, [], "is empty"),
        (1000, [], "not a multiple of the sector size, 512"),
        (6144, ["--block-sector-size:disk=4096"], "not a multiple of the sector size, 4096"),
    ],
)
def test_a_disk_of_a_bad_size_is_refused_untouched(remote, disk, mode, size, options, cause):
    path = disk(size)
    assert_refused(remote(path, mode, *options, refused=True), path, cause)
    assert path.read_bytes() == bytes(size)


def test_what_is_no_disk_is_refused(remote, tmp_path):
    subprocess.run(["mkfifo", tmp_path / "fifo"], check=True)
    for path in tmp_path, tmp_path / "fifo", "/dev/null":
        assert_refused(remote(path, refused=True), path, "neither a file nor a block device")
    assert_refused(remote(tmp_path / "no\nsuch", refused=True), "no\\nsuch doesn't exist")


def test_a_file_system_that_only_pretends_direct_io_is_refused(remote, tmp_path):
    command = on_tmpfs(tmp_path / "small", "truncate -s 1M disk")
    result = remote(tmp_path / "small/disk", "--block-cache:disk=off", command=command, refused=True)
    assert_refused(result, "offers no direct I/O")


def test_large_sectors_are_enforced(remote, disk):
    guest = remote(disk(), "--block-sector-size:disk=32768")
    assert guest.ask("info") == (4 * MIB, 32768)
    assert (guest.write(32768, 32768, 1), guest.write(512, 32768, 1)) == (OK, INVALID)
    assert [guest.read(offset, 32768) for offset in range(0, 8 * 32768, 32768)] == [0, 1, 0, 0, 0, 0, 0, 0]
