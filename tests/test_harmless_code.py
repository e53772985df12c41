"""Real programs hold the bytes of `wrpkru` and `xrstor`. With keys on they run all the same."""

import re
import subprocess

import pytest
from framework.guest import BUILD
from framework.puppet import WRPKRU, code_segments

pytestmark = pytest.mark.keys

PROGRAMS = BUILD / "tests/linux/guest"
LOAD_LATER = PROGRAMS / "load_later"
KEYS = ["--mpk=require"]


def run_as_library(linux, library):
    return linux.run(linux.build(LOAD_LATER, library), LOAD_LATER, library, options=KEYS)


def test_accidental_key_instructions_change_no_result(linux):
    program = PROGRAMS / "key_bytes"
    assert len(re.findall(rb"\x0f\x01\xef|\x0f\xae[\x28\x29]\0", program.read_bytes())) >= 4
    result = linux.run(linux.build(program), options=KEYS)
    assert result.stdout == subprocess.check_output([program], text=True), result.stderr


@pytest.mark.parametrize("name", ["key_bytes.so", "key_data.so", "key_data_near.so"])
def test_library_is_made_harmless_at_each_later_mapping(linux, name):
    library = PROGRAMS / name
    data = library.read_bytes()
    assert any(WRPKRU in data[offset : offset + size] for offset, size in code_segments(data))
    result = run_as_library(linux, library)
    assert result.stdout == subprocess.check_output([LOAD_LATER, library], text=True), result.stderr


def test_programs_own_xrstor_loads_its_state(linux):
    program = PROGRAMS / "key_instruction"
    assert b"\x0f\xae\x2f" in program.read_bytes()
    result = linux.run(linux.build(program), options=KEYS)
    assert result.status == 7, result.stderr


@pytest.mark.full
def test_program_with_tables_among_its_code_runs(linux, tmp_path):
    (tmp_path / "script").write_text("#!/bin/sh\necho $1\n")
    image = linux.build("/usr/bin/shellcheck", copy={"/script": tmp_path / "script"})
    result = linux.run(image, "shellcheck", "/script", options=KEYS)
    assert "SC2086" in result.stdout, result.stderr
