"""What tests/linux can't compare with Linux about mappings: files of the image, a shortage of memory, and stacks."""

import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from framework.guest import BIN, BUILD, PATIENCE
from framework.images import assert_volume_is_clean

MAPPER = BUILD / "tests/linux/guest/mapper"


@pytest.mark.parametrize("place", ["volume", "folder"])
def test_file_larger_than_memory_is_written_and_read_through_mappings(linux, tmp_path, place):
    options = ["--mem=24", "-w", "/data", "-v", f"{tmp_path if place == 'folder' else 'data'}:/data"]
    result = linux.run(linux.build(MAPPER), MAPPER, "large", "file", "40", options=options)
    assert result.stdout == "0 0 1 0\n", result.stderr


@pytest.mark.parametrize("place", ["memory", "volume", "folder"])
@pytest.mark.parametrize("case", ["offsets", "buffers"])
def test_extreme_offsets_and_awkward_buffers_leave_the_guest_and_its_files_whole(linux, tmp_path, place, case):
    (tmp_path / "shared").mkdir()
    mounts = {"memory": [], "volume": ["-v", "data:/data:size=16M"], "folder": ["-v", f"{tmp_path / 'shared'}:/data"]}
    program = BUILD / "tests/linux/guest/extremes"
    result = linux.run(linux.build(program), program, case, options=["-w", "/data", *mounts[place]])
    assert (result.status, result.stdout, result.stderr) == (0, "done\n", "")
    if place == "volume":
        assert_volume_is_clean(linux.volume("data"))


def test_child_in_borrowed_memory_shares_no_descriptors_that_would_outlast_its_execve(linux):
    program = BUILD / "tests/linux/guest/nested_sharing"
    result = linux.run(linux.build(program), program)
    assert result.status == 0, result.stderr


def test_store_to_a_full_volume_is_sigbus_and_loses_no_earlier_one(linux):
    result = linux.run(linux.build(MAPPER), MAPPER, "fill", "/data/file", "32", options=["-v", "data:/data:size=16M"])
    assert result.stdout == f"{signal.SIGBUS:d} 0 1\n", result.stderr
    assert_volume_is_clean(linux.volume("data"))


def test_mappings_of_a_file_in_the_image_follow_it(linux, tmp_path):
    (tmp_path / "ones").write_bytes(b"\1" * 3 * 4096)
    result = linux.run(linux.build(MAPPER, copy={"/ones": tmp_path / "ones"}), MAPPER, "image", "/ones")
    assert result.stdout.split() == ["5567", "5567", "5367", "5567", *[f"{signal.SIGBUS:d}"] * 4], result.stderr


def test_call_stores_its_result_in_a_shared_mapping_of_a_file_in_the_image(linux, tmp_path):
    (tmp_path / "ones").write_bytes(b"\1" * 3 * 4096)
    result = linux.run(linux.build(MAPPER, copy={"/ones": tmp_path / "ones"}), MAPPER, "reap", "/ones")
    assert result.stdout == "1 3 1\n", result.stderr


@pytest.mark.keys
@pytest.mark.parametrize("name", ["key_bytes.so", "key_data.so"])
def test_library_in_a_host_folder_is_scanned_and_made_harmless(linux, tmp_path, name):
    program, library = MAPPER.with_name("load_later"), shutil.copy(MAPPER.with_name(name), tmp_path)
    options = ["--mpk=require", "-v", f"{tmp_path}:/libraries"]
    result = linux.run(linux.build(program), program, f"/libraries/{name}", options=options)
    assert result.stdout == subprocess.check_output([program, library], text=True), result.stderr


@pytest.mark.keys
@pytest.mark.parametrize("name", ["files_mapped_changes", "kernel_placement"])
def test_mappings_behave_alike_under_keys(linux, tmp_path, name):
    program = BUILD / "tests/linux" / name
    result = linux.run(linux.build(program), options=["--mpk=require", "-w", "/empty"])
    assert result.stdout == subprocess.check_output([program], cwd=tmp_path, text=True), result.stderr


@pytest.mark.parametrize(
    "before", [["prlimit", "--stack=unlimited"], ["setarch", "--addr-compat-layout"]], ids=["stack", "legacy"]
)
def test_tender_stays_above_the_arena_whatever_layout_its_caller_has(linux, before):
    """Either would have Linux put the core among the program's addresses, and then it refuses to start."""
    command = [*before, BIN / "solo5-nabla", "run", linux.build("/bin/true")]
    result = subprocess.run(command, env=linux.environment, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr


@pytest.mark.lab
def test_guest_runs_on_a_host_with_the_legacy_layout(linux):
    """No process can undo this setting, which is the whole machine's, so only the lab's is changed."""
    image, setting = linux.build("/bin/busybox"), Path("/proc/sys/vm/legacy_va_layout")
    setting.write_text("1")
    try:
        result = linux.run(image, "busybox", "sh", "-c", "busybox date +%s | busybox cat", options=["--mpk=require"])
    finally:
        setting.write_text("0")
    assert result.status == 0, result.stderr
    assert abs(int(result.stdout) - time.time()) < 3600
