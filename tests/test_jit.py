"""JITs run with no option, and gain nothing against the keys. tests/linux/kernel_code.c has each kind of memory."""

import shutil
import subprocess
from pathlib import Path

import pytest
from framework.guest import BUILD
from framework.process import mappings
from framework.puppet import WRPKRU, Died, gets_through

PROGRAMS = BUILD / "tests/linux/guest"
PAGE, MMAP, READ_WRITE_EXECUTE, PRIVATE, SHARED = 4096, 9, 7, 0x22, 0x21
RET, XRSTOR_RCX = b"\xc3", b"\x0f\xae\x29"
CALLBACK = """
import ctypes
numbers = (ctypes.c_int * 3)(3, 1, 2)
pointer = ctypes.POINTER(ctypes.c_int)
compare = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer)(lambda a, b: a[0] - b[0])
ctypes.CDLL(None).qsort(numbers, 3, 4, compare)
print(list(numbers))
"""
SUM = """
public class Sum {
    public static void main(String[] words) {
        long sum = 0;
        for (int i = 0; i < 30_000_000; i++) sum += Integer.toString(i % 1000).length() ^ 0xef010f;
        System.out.println(sum);
    }
}
"""


def generate(hostile, code, sharing=PRIVATE):
    address = hostile.call(MMAP, 0, PAGE, READ_WRITE_EXECUTE, sharing, -1, 0)
    hostile.store(address, int.from_bytes(code, "little"))
    return address


@pytest.mark.parametrize("sharing", [PRIVATE, SHARED])
def test_host_never_has_a_page_that_is_writable_and_executable(intruder, sharing):
    hostile = intruder()

    def rights():
        return next(it.rights for it in mappings(hostile.pid) if it.start <= address < it.end)

    address = generate(hostile, b"\xb8\x07\0\0\0" + RET, sharing)
    assert rights()[:3] == "rw-"
    assert hostile.jump(address) == 7
    assert rights() == "r-xp"
    hostile.store(address + 8, 0)
    assert rights()[:3] == "rw-"


def test_users_option_spares_the_flips(intruder):
    hostile = intruder("--x-exec-heap")
    address = generate(hostile, RET)
    assert [it.rights for it in mappings(hostile.pid) if it.start <= address < it.end] == ["rwxp"]


@pytest.mark.keys
@pytest.mark.parametrize(
    ("code", "offset", "sharing", "fate"),
    [
        (WRPKRU + RET, 0, PRIVATE, "killed by SIGILL"),
        pytest.param(WRPKRU + RET, 0, SHARED, "killed by SIGILL", marks=pytest.mark.full),
        pytest.param(b"\xb8" + WRPKRU + RET + RET, 1, PRIVATE, "killed by SIGILL", marks=pytest.mark.full),
        (XRSTOR_RCX + RET, 0, PRIVATE, "protection key violation"),
    ],
    ids=["wrpkru", "shared", "inside a constant", "xrstor"],
)
def test_generated_key_instruction_gains_nothing_but_with_the_users_option(intruder, code, offset, sharing, fate):
    def reads_the_secret(hostile, sharing=PRIVATE):
        # An area of zeroes loads the initial state, in which every key is open.
        registers = {"rax": 0x200, "rcx": hostile.heap} if code.startswith(XRSTOR_RCX) else {}
        entry = generate(hostile, code, sharing) + offset
        return hostile.jump_and_load(hostile.core("SECRET"), entry, **registers) == hostile.secret()

    with pytest.raises(Died, match=fate):
        reads_the_secret(intruder("--mpk=require"), sharing)
    assert gets_through(reads_the_secret, lambda: intruder("--mpk=require", "--x-exec-heap"))


def test_stack_runs_nested_functions_and_other_code(linux, either_way):
    result = linux.run(linux.build(PROGRAMS / "trampoline"), options=either_way)
    assert result.stdout == "3 22\n7\n", result.stderr


@pytest.mark.full
def test_scattered_code_stays_within_the_hosts_limit_on_mappings(linux):
    result = linux.run(linux.build(PROGRAMS / "scattered_code"))
    assert result.stdout == "40000 40000\n", result.stderr


@pytest.mark.full
def test_ctypes_calls_back(linux, either_way):
    result = linux.run(linux.from_recipe("python"), "python3", "-c", CALLBACK, options=either_way)
    assert result.stdout == "[1, 2, 3]\n", result.stderr


def test_git_greps_with_a_compiled_pattern(linux, tmp_path, either_way):
    (tmp_path / "text").write_text("one 1\ntwo 22\n")
    image = linux.build("/usr/bin/git", copy={"/work/text": tmp_path / "text"})
    grep = ["git", "grep", "--no-index", "-P", r"\d{2}"]
    result = linux.run(image, *grep, options=["-w", "/work", "--trace", *either_way])
    assert result.stdout == "text:two 22\n", result.stderr
    # git does without its JIT where that is refused.
    (asked,) = {line.split(" = ")[1][:2] for line in result.stderr.splitlines() if "mmap(" in line and ", 7, " in line}
    assert asked == "0x"


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("javac"), reason="it needs a JDK, such as default-jdk-headless")
def test_javac_compiles_and_java_runs(linux, tmp_path):
    """It has keys where the host does. In the lab, javac takes minutes."""
    home = Path(shutil.which("javac")).resolve().parents[1]
    (tmp_path / "Sum.java").write_text(SUM)
    settings = {str(it): it for it in Path("/etc").glob("java-*-openjdk")}
    image = linux.build(home / "bin/javac", home / "lib/server/libjvm.so", copy={str(home): home, **settings})
    options = ["-v", f"{tmp_path}:/work", "-w", "/work"]
    result = linux.run(image, home / "bin/javac", "Sum.java", options=options)
    assert result.status == 0, result.stdout + result.stderr
    result = linux.run(image, home / "bin/java", "Sum", options=options)
    assert result.stdout == subprocess.check_output(["java", "Sum"], cwd=tmp_path, text=True), result.stderr
