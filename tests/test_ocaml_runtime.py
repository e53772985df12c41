"""OCaml's runtime on the shim in solo5/ocaml."""

import os
import re
import shlex
import shutil
import subprocess

import pytest
from framework.guest import BIN, BUILD, ROOT, image


@pytest.fixture(scope="module")
def on_linux(tmp_path_factory):
    """The guest's source as an ordinary program, with glibc."""
    folder = tmp_path_factory.mktemp("ocaml")
    shutil.copy(ROOT / "tests/guests/ocaml/ocaml_runtime.ml", folder)
    subprocess.run(["ocamlopt", "-o", "program", "ocaml_runtime.ml"], cwd=folder, check=True)
    return lambda *arguments: subprocess.check_output([folder / "program", *arguments], text=True)


@pytest.mark.parametrize("exercise", ["floats", "churn"])
def test_prints_what_it_does_on_linux(guest, on_linux, exercise):
    result = guest.run("ocaml_runtime", exercise, options=["--mem=128"])
    assert (result.status, result.stdout) == (0, on_linux(exercise))


def test_nearly_all_memory_is_usable_and_running_out_is_survivable(guest):
    result = guest.run("ocaml_runtime", "exhaust", options=["--mem=128"])
    megabytes, afterwards = map(int, result.stdout.split())
    assert 80 < megabytes < 135
    assert (result.status, afterwards) == (0, 4_000_000)


def test_unsupported_calls_raise_enosys(guest):
    lines = guest.run("ocaml_runtime", "unsupported").stdout.splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == ["Function not implemented"] * 6


def test_random_is_seeded_anew(guest):
    assert len({int(guest.run("ocaml_runtime", "random").stdout) for _ in range(3)}) == 3


def test_uncaught_exception_prints_a_backtrace(guest):
    result = guest.run("ocaml_runtime", "raise")
    assert result.status == 2
    assert 'Failure("on purpose")' in result.stdout
    assert 'file "tests/guests/ocaml/ocaml_runtime.ml", line' in result.stdout


def test_stack_overflow_is_a_fault(guest):
    assert guest.run("ocaml_runtime", "overflow").status == 139


def test_exit_runs_at_exit_and_gives_the_status(guest):
    result = guest.run("ocaml_runtime", "exit", "7")
    assert (result.status, result.stdout) == (7, "goodbye")


@pytest.mark.parametrize(
    ("line", "words"),
    [("", ""), ('  a "b  c" d\\ e "" é\\', "[a][b  c][d e][][é\\]"), (" ".join("x" * 4096), "[x]" * 4096)],
    ids=["empty", "quoted", "longest"],
)
def test_command_line_becomes_argv(guest, line, words):
    assert guest.run("ocaml_runtime", line).stdout == words


@pytest.mark.parametrize("name", ["ocaml_runtime", "web"])
def test_image_holds_no_system_call_instruction(name):
    code = subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", image(name)], text=True)
    assert "<caml_startup>:" in code
    assert "\tsyscall" not in code


def test_sleepers_wake_in_order_and_block_writes_land(guest, disk):
    path = disk(4096)
    result = guest.run("ocaml_devices", options=[f"--block:storage={path}"])
    assert result.stdout.splitlines() == [
        "paused 1 2 3",
        "8 sectors of 512",
        "abbc",
        "can't read storage: not whole sectors, past its end, or it is read-only",
        "storage has no sector -1",
        'the manifest has no block device named "other"',
    ]
    assert path.read_bytes() == bytes(512) + b"a" * 512 + b"b" * 1024 + b"c" * 512 + bytes(1536)


def test_the_manuals_example_builds_and_runs(tmp_path):
    manual = (ROOT / "docs/mirageos.md").read_text()
    source, commands = re.search(r"```ocaml\n(.*?)```\s*```sh\n(.*?)```", manual, re.DOTALL).groups()
    (tmp_path / "hello.ml").write_text(source)
    (tmp_path / "build").symlink_to(BUILD)
    environment = os.environ | {"PWD": str(tmp_path)}
    assert subprocess.check_output(["bash", "-ec", commands], cwd=tmp_path, env=environment) == b"1.414214\n"


def test_library_that_needs_a_kernel_does_not_link(tmp_path):
    (tmp_path / "main.ml").write_text("let _ = Unix.socket PF_INET SOCK_STREAM 0")
    command = ["ocamlopt", "-cc", shlex.quote(str(BIN / "x86_64-solo5-ocaml-cc")), "unix.cmxa", "main.ml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    assert "undefined reference to `socket'" in result.stderr
