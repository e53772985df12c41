"""`solo5-nabla run`: a guest starts, gets what it asked for, and ends."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import time

import pytest
from framework.guest import BIN, PATIENCE, image, wait_until
from framework.process import figures, mappings, status

MIB = 1 << 20


@pytest.mark.parametrize("code", [0, 1, 7, 255])
def test_exit_status_is_the_guests(guest, code):
    assert guest.run("tour", "exit", code).status == code


def test_arguments_are_joined_with_spaces_and_options_end_at_the_image(guest):
    result = guest.run("tour", "say", "é  x", "--mem=0", "--", "$HOME", options=["--mem=2", "--"])
    assert (result.status, result.stdout, result.stderr) == (0, "é  x --mem=0 -- $HOME", "")


def test_longest_command_line_arrives_whole(guest):
    assert guest.run("tour", "say", "x" * 8187).stdout == "x" * 8187


@pytest.mark.parametrize(("size", "mebibytes"), [("2", 2), ("100M", 100), ("1G", 1024), ("64G", 65536), ("1T", MIB)])
def test_memory_is_what_was_asked_for_and_free_until_touched(guest, size, mebibytes):
    process = guest.start("tour", "layout", "idle", options=[f"--mem={size}"])
    heap = figures(process.expect("ready"))["heap_size"]
    assert mebibytes * MIB - min(9 * MIB, mebibytes * MIB // 4) < heap < mebibytes * MIB
    # Each of the two bytes that it touched may have got a huge page.
    assert sum(it.details["Rss"] for it in mappings(process.pid)) < 5 * 1024


def test_idle_guest_has_little_private_memory_and_shares_its_code(guest):
    processes = [guest.start("tour", "idle", options=["--mem=16G"]) for _ in range(2)]
    for process in processes:
        process.expect("ready")
    areas = mappings(processes[1].pid)
    assert sum(it.details["Private_Clean"] + it.details["Private_Dirty"] for it in areas) <= 100
    (code,) = [it for it in areas if it.name.endswith("tour.nabla") and "x" in it.rights]
    assert code.details["Shared_Clean"] + code.details["Shared_Dirty"] > code.details["Anonymous"] == 0


def test_idle_guest_is_never_woken(guest):
    process = guest.start("tour", "idle")
    process.expect("ready")
    wait_until(lambda: status(process.pid)["State"].startswith("S"), "the guest to sleep")
    before = status(process.pid)["voluntary_ctxt_switches"]
    time.sleep(0.3)
    assert status(process.pid)["voluntary_ctxt_switches"] == before


def test_code_heap_and_stack_move_independently(guest):
    runs = [figures(guest.run("tour", "layout").stdout) for _ in range(6)]
    for spread in (
        {it["code"] for it in runs},
        {it["heap"] - it["code"] for it in runs},
        {it["stack"] - it["heap"] for it in runs},
    ):
        assert len(spread) >= 5
    assert all(it["stack"] > it["heap"] + it["heap_size"] for it in runs)


def test_largest_memory_fits_wherever_the_stack_limit_moves_linuxs_mappings(guest):
    def raise_limit():
        most = resource.getrlimit(resource.RLIMIT_STACK)[1]
        resource.setrlimit(resource.RLIMIT_STACK, (most, most))

    assert {guest.run("tour", options=["--mem=8T"], preexec_fn=raise_limit).stderr for _ in range(24)} == {""}


def test_stack_can_be_made_larger(guest):
    deep = ("fault", "recurse", 20_000, 1024)
    assert guest.run(*deep).status == 139
    assert guest.run(*deep, options=["--stack=32"]).stdout == "survived\n"


def test_clocks_and_tls_need_no_system_call(guest, tmp_path):
    with open("/sys/devices/system/clocksource/clocksource0/current_clocksource") as source:
        if source.read().strip() not in ("tsc", "kvm-clock"):
            pytest.skip("this host's clock can't be read from user space")
    log = tmp_path / "calls"
    traced = ("strace", "-o", log, BIN / "solo5-nabla", "run")
    assert guest.run("tour", "tls", "repeat-clock", 1000, command=traced).status == 0
    after_sealing = log.read_text().rpartition("\nseccomp(")[2].splitlines()[1:-1]
    assert {line.partition("(")[0] for line in after_sealing} == {"write", "exit_group"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signals_end_the_guest_as_any_process(guest, number):
    process = guest.start("tour", "idle", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    process.expect("ready")
    process.send_signal(number)
    assert process.finish().returncode == -number


def test_stopping_and_tracing_dont_disturb_a_sleeping_guest(guest):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        ours.settimeout(PATIENCE)
        process = guest.start(
            "tour-net", "echo", options=[f"--net:service=@{theirs.fileno()}"], pass_fds=[theirs.fileno()]
        )
        process.expect("mac")
        for _ in range(3):
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: status(process.pid)["State"].startswith("T"), "the stop")
            process.send_signal(signal.SIGCONT)
            with subprocess.Popen(["strace", "-qq", "-o", os.devnull, "-p", str(process.pid)]) as strace:
                wait_until(lambda: status(process.pid)["TracerPid"] != "0", "strace")
                ours.send(b"frame")
                assert ours.recv(100) == b"frame"
                strace.terminate()
        ours.send(b"\0")
        assert process.finish().status == 0


def test_stopping_doesnt_disturb_a_guest_that_waits_for_its_disk(guest, disk):
    storage = disk(1 << 20)
    storage.write_bytes(b"\1\0\0\0" * (1 << 18))
    process = guest.start("tour-disk", "sum", 200, options=[f"--block:storage={storage}"])
    while process.poll() is None:
        process.send_signal(signal.SIGSTOP)
        process.send_signal(signal.SIGCONT)
        time.sleep(0.001)
    assert figures(process.finish().stdout)["sum"] == 200 * 2048


def test_console_loses_nothing_on_a_pipe_that_doesnt_block(guest):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    filled = os.write(writer, bytes(1 << 20))
    process = guest.start("tour", "say", "x" * 8000, stdout=writer)
    os.close(writer)
    wait_until(lambda: status(process.pid)["Seccomp"] == "2" and status(process.pid)["State"][0] in "SZ", "the write")
    os.set_blocking(reader, True)
    with open(reader, "rb") as pipe:
        assert pipe.read()[filled:] == b"x" * 8000


def test_closed_console_doesnt_become_a_disk(guest, disk):
    storage = disk(4096)
    options = [f"--block:storage={storage}", "--block-mode:storage=direct"]
    result = guest.run("tour-disk", "say", "text", options=options, preexec_fn=lambda: os.closerange(0, 3))
    assert (result.status, storage.read_bytes()) == (0, bytes(4096))


def test_paths_may_hold_spaces_equals_signs_and_accents(guest, disk, tmp_path):
    copy = tmp_path / "a=b é:c.nabla"
    shutil.copy(image("tour-disk"), copy)
    storage = disk(512, name="--d=é f.img")
    assert guest.run(copy, "increment", options=[f"--block:storage={storage.name}"], cwd=tmp_path).status == 0
    assert storage.read_bytes() == b"\1" * 512


def test_image_on_a_noexec_file_system_runs(guest, tmp_path):
    script = 'mount -t tmpfs -o noexec none "$1" && cp "$3" "$1/image" && exec "$2" run "$1/image" say hello'
    for name in ("tour", "tour.spt"):
        command = ("unshare", "--mount", "sh", "-c", script, "-", tmp_path, BIN / "solo5-nabla")
        assert guest.run(name, command=command).stdout == "hello"


def test_mac_address_is_the_one_given_or_a_random_local_one(guest, tap):
    def first_and_last_byte(*options):
        process = guest.start("tour-net", "echo", options=[f"--net:service={tap().name}", *options])
        process.expect("mac ")
        return divmod(int(process.expect("\n")), 256)

    assert first_and_last_byte("--net-mac:service=0a:00:00:00:00:2B") == (0x0A, 0x2B)
    assert {first_and_last_byte()[0] & 3 for _ in range(4)} == {2}


def test_missing_keys_are_never_silent():
    def run(mode):
        # What a host without keys answers.
        keyless = ["strace", "-o", os.devnull, "-e", "inject=pkey_alloc:error=ENOSPC"]
        command = [*keyless, BIN / "solo5-nabla", "run", f"--mpk={mode}", image("tour")]
        return subprocess.run(command, capture_output=True, text=True)

    auto, require, off = run("auto"), run("require"), run("off")
    assert (auto.returncode, auto.stderr.count("\n")) == (0, 1)
    assert "without protection keys" in auto.stderr
    assert require.returncode == 1
    assert "has no memory protection keys" in require.stderr
    assert (off.returncode, off.stderr) == (0, "")
