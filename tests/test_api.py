"""The guest's API, in C and in Rust."""

import os
import time

import pytest


def assert_passes(result):
    assert result.status == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("arguments", "name"),
    [([], "world"), (["a", "é"], "a é"), (["--solo5:quiet", "--solo5:warn", "x"], "x"), (["--solo5:x"], "--solo5:x")],
)
def test_hello_prints_only_its_greeting(guest, arguments, name):
    result = guest.run("hello", *arguments)
    assert (result.status, result.stdout, result.stderr) == (0, f"Hello, {name}!\n", "")


@pytest.mark.parametrize("level", ["info", "debug"])
def test_bindings_print_the_memory_map_on_request(guest, level):
    *banner, greeting = guest.run("hello", f"--solo5:{level}").stdout.splitlines()
    assert [line.split()[1] for line in banner] == ["nabla", "image", "heap", "stack"]
    assert greeting == "Hello, world!"


@pytest.mark.parametrize("behaviour", ["tls", "entropy", "memory", "overrun 16"])
def test_guest_checks_its_own_results(guest, behaviour):
    assert_passes(guest.run("api_basics", behaviour))


def test_clocks_and_sleep(guest):
    before = time.time_ns()
    result = guest.run("api_basics", "time")
    assert_passes(result)
    assert before < int(result.stdout.split()[1]) < time.time_ns()


@pytest.mark.parametrize("way", ["exit", "return"])
def test_exit_status_is_the_guests(guest, way):
    assert guest.run("api_basics", way, 42).status == 42


@pytest.mark.parametrize(("behaviour", "cause"), [("abort", "solo5_abort"), ("overrun 64", "overrun")])
def test_abort_says_why(guest, behaviour, cause):
    result = guest.run("api_basics", behaviour)
    assert result.status == 255
    assert result.stdout.startswith("Solo5: ABORT: ") and cause in result.stdout


@pytest.mark.parametrize("secret", ["canary", "address"])
def test_differs_from_run_to_run(guest, secret):
    assert len({int(guest.run("api_basics", secret).stdout.split()[-1]) for _ in range(3)}) == 3


def test_devices(guest, disk, wire):
    network, descriptor = wire
    file, sectors = disk(), os.urandom(3 * 4096)
    with file.open("r+b") as opened:
        opened.write(sectors)
    options = [f"--net:service=@{descriptor}", "--net-mac:service=02:00:00:00:00:2a"]
    options += [f"--block:storage={file}", "--block-sector-size:storage=4096"]
    running = guest.start("api_devices", options=options, pass_fds=[descriptor])
    assert running.expect("waiting\n") == "mtu 1500\nmac 42\ncapacity 4194304\nsector 4096\nwaiting\n"
    network.send(sectors[:1514])
    assert network.recv(2000) == sectors[:1514]
    assert_passes(running.finish())
    assert file.read_bytes().endswith(sectors)


def numbered_pages(numbers):
    return b"".join(bytes([number]) * 4096 for number in numbers)


@pytest.mark.parametrize("mode", ["ring", "direct"])
@pytest.mark.parametrize("behaviour", ["batch", "discard", "full-queue", "bad-requests"])
def test_queued_io_in_c(guest, disk, behaviour, mode):
    file = disk()
    assert_passes(
        guest.run("api_queue", behaviour, options=[f"--block:storage={file}", f"--block-mode:storage={mode}"])
    )
    if behaviour == "batch":
        assert file.read_bytes().startswith(numbered_pages(range(1, 129)))


@pytest.fixture
def rust(guest, disk, wire):
    def start(behaviour, image="api_sdk"):
        options = ["--mem=32", f"--block:storage={disk()}", f"--net:service=@{wire[1]}"]
        return guest.start(image, behaviour, options=options, pass_fds=[wire[1]])

    return start


@pytest.mark.parametrize(
    ("behaviour", "status", "said"),
    [
        ("status", 7, ""),
        ("no-device", 1, "no such device in the manifest\n"),
        ("panic", 255, "Solo5: ABORT: panicked at tests/guests/api_sdk/src/lib.rs"),
        ("exhaust", 255, "memory allocation of"),
        ("timers", 0, "60\n20\n40\n"),
        ("é", 0, " " * 599 + "é|é\n"),
        ("reuse", 0, ""),
        ("overflow", 0, ""),
        ("bad-requests", 0, ""),
        ("dropped", 0, ""),
    ],
    ids=lambda value: str(value)[:12],
)
def test_rust_sdk(rust, behaviour, status, said):
    result = rust(behaviour).finish()
    assert result.status == status, result.stdout + result.stderr
    assert said in result.stdout if said else result.stdout == ""


def test_rust_tasks_that_do_one_thing_at_a_time_are_batched(rust, disk):
    result = rust("tasks", "api_sdk_counted").finish()
    assert_passes(result)
    assert result.stdout.startswith("batch 100\n")
    assert disk().read_bytes().startswith(numbered_pages(range(1, 101)))


def test_rust_task_gets_its_frame_beside_a_busy_one(rust, wire):
    running = rust("echo")
    running.expect("waiting\n")
    wire[0].send(b"frame" * 20)
    assert wire[0].recv(2000) == b"frame" * 20
    assert_passes(running.finish())


def test_block_benchmarks_guest_fails_on_wrong_data(guest, disk):
    result = guest.run("bench_block", "read random 4096 32 10", options=[f"--block:storage={disk()}"])
    assert result.status == 1 and "words[0] == at" in result.stdout
