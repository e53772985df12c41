"""What tests/linux can't compare with Linux about mappings: files of the image, a shortage of memory, and stacks."""

import signal

import pytest
from framework.guest import BUILD
from framework.images import assert_volume_is_clean

MAPPER = BUILD / "tests/linux/guest/mapper"


@pytest.mark.parametrize("place", ["volume", "folder"])
def test_file_larger_than_memory_is_written_and_read_through_mappings(linux, tmp_path, place):
    options = ["--mem=24", "-w", "/data", "-v", f"{tmp_path if place == 'folder' else 'data'}:/data"]
    result = linux.run(linux.build(MAPPER), MAPPER, "large", "file", "40", options=options)
    assert result.stdout == "0 0 1 0\n", result.stderr


def test_store_to_a_full_volume_is_sigbus_and_loses_no_earlier_one(linux):
    result = linux.run(linux.build(MAPPER), MAPPER, "fill", "/data/file", "32", options=["-v", "data:/data:size=16M"])
    assert result.stdout == f"{signal.SIGBUS:d} 0 1\n", result.stderr
    assert_volume_is_clean(linux.volume("data"))


def test_mappings_of_a_file_in_the_image_follow_it(linux, tmp_path):
    (tmp_path / "ones").write_bytes(b"\1" * 3 * 4096)
    result = linux.run(linux.build(MAPPER, copy={"/ones": tmp_path / "ones"}), MAPPER, "image", "/ones")
    assert result.stdout.split() == ["5567", "5567", "5367", "5567", *[f"{signal.SIGBUS:d}"] * 4], result.stderr


def test_stack_runs_nested_functions_and_no_other_code(linux, either_way):
    image = linux.build(BUILD / "tests/linux/guest/trampoline")
    result = linux.run(image, options=either_way)
    assert result.stdout == "3 22\n" and "needs --x-exec-heap" in result.stderr
    assert linux.run(image, options=["--x-exec-heap"]).stdout == "3 22\n7\n"
