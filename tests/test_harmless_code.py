"""Real programs hold the bytes of `wrpkru` and `xrstor`. With keys on they run all the same, or are refused by name."""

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


def test_accidental_key_instructions_are_rewritten(linux):
    program = PROGRAMS / "key_bytes"
    assert len(re.findall(rb"\x0f\x01\xef|\x0f\xae[\x28\x29]\0", program.read_bytes())) >= 4
    result = linux.run(linux.build(program), options=KEYS)
    assert result.stdout == subprocess.check_output([program], text=True), result.stderr


@pytest.mark.parametrize("name", ["key_bytes.so", "key_data.so"])
def test_library_is_made_harmless_at_each_later_mapping(linux, name):
    library = PROGRAMS / name
    data = library.read_bytes()
    assert any(WRPKRU in data[offset : offset + size] for offset, size in code_segments(data))
    result = run_as_library(linux, library)
    assert result.stdout == subprocess.check_output([LOAD_LATER, library], text=True), result.stderr


def test_real_key_instruction_is_refused_with_file_and_offset(linux):
    program = PROGRAMS / "key_instruction"
    offset = program.read_bytes().index(b"\x0f\xae\x2f")
    result = linux.run(linux.build(program), options=KEYS)
    assert result.status != 0
    assert f"{program}, offset {offset:#x} could change the protection keys" in result.stderr


def test_data_that_shares_a_page_with_code_is_refused_and_never_rewritten(linux):
    library = PROGRAMS / "key_data_near.so"
    result = run_as_library(linux, library)
    assert result.stdout == "refused\n"
    assert f"{library}, offset {library.read_bytes().index(WRPKRU):#x} could change" in result.stderr
