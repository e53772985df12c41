"""Protection domains as their authors use them. All of this holds without keys too, unless it is marked."""

import re
import signal
import struct
import subprocess
from pathlib import Path

import pytest
from framework.guest import BIN, PATIENCE, ROOT, image
from framework.process import mappings

WITH_AND_WITHOUT_KEYS = [pytest.param("--mpk=require", marks=pytest.mark.keys), "--mpk=off"]
CC = BIN / "x86_64-solo5-none-static-cc"
ENDED = "a domain exited, aborted or panicked"


def passes(result):
    assert result.status == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def link(tmp_path):
    """Builds a guest from C source."""

    def build(source, *options):
        manifest, output = tmp_path / "manifest.c", tmp_path / "guest.nabla"
        subprocess.run([BIN / "solo5-elftool", "gen-manifest", ROOT / "solo5/toolchain/no-devices.json", manifest])
        command = [CC, "-z", "solo5-abi=nabla", "-o", output, manifest, *options, "-x", "c", "-"]
        subprocess.run(command, input=f"#include <solo5_domain.h>\n{source}", text=True, check=True)
        return output

    return build


@pytest.mark.parametrize("keys", WITH_AND_WITHOUT_KEYS)
def test_domain_has_its_own_data_and_heap_and_the_basic_services(guest, keys):
    result = passes(guest.run("domains", "calls", options=[keys]))
    assert (result.stdout, result.stderr) == ("hello from inside\n", "")


@pytest.mark.parametrize("keys", WITH_AND_WITHOUT_KEYS)
def test_buffers_are_lent_and_moved_and_calls_retried(guest, keys):
    passes(guest.run("domains", "buffers", options=[keys]))


@pytest.mark.parametrize("keys", WITH_AND_WITHOUT_KEYS)
def test_each_kind_of_fault_empties_the_domain_and_a_restart_mends_it(guest, keys):
    ways = [
        "read of unmapped memory",
        "arithmetic error",
        "stack overflow",
        ENDED,
        "refused system call: getpid",
        "only the main program may call a domain",
        "guard above the guest heap, owned by domain worker",
        "a buffer on the stack was overrun",
        "freed memory twice",
    ]
    for way, words in enumerate(ways):
        result = passes(guest.run("domains", "recovery", way, options=[keys]))
        assert words in result.stdout + result.stderr
        assert result.stderr.count("\n  domain:      worker ") == 1


@pytest.mark.parametrize("keys", WITH_AND_WITHOUT_KEYS)
def test_rust_attributes(guest, keys):
    for check in ["values", "recovery", "retry", "trait", "forged"]:
        passes(guest.run("domain_sdk", check, options=[keys]))


@pytest.mark.keys
def test_unsafe_rust_in_a_domain_cant_touch_the_safe_codes_memory(guest):
    assert guest.run("domain_sdk", "poke", options=["--mpk=require"]).stdout == "Err(Faulted) 7\n"
    assert guest.run("domain_sdk", "poke", options=["--mpk=off"]).stdout == "Ok(()) 0\n"


@pytest.mark.keys
def test_main_program_cant_read_a_domains_data(guest):
    result = guest.run("domains", "pry", options=["--mpk=require"])
    assert result.status == 139
    assert "(guest data, owned by domain worker)" in result.stderr
    assert guest.run("domains", "pry", options=["--mpk=off"]).stdout == "read 100\n"


@pytest.mark.keys
def test_report_names_the_domain_and_the_owner_and_explain_adds_the_line(guest):
    result = passes(guest.run("domains", "stray", options=["--mpk=require"]))
    assert result.stdout == "status 1\n"
    report = re.match(
        r"solo5-nabla: guest fault: protection key violation\n  domain: +worker .*\n"
        r"  address: +0x(\w+) \(guest heap, owned by the main program\)\n",
        result.stderr,
    )
    assert f"rsi={0x1234:016x} rdi={int(report[1], 16):016x}" in result.stderr.replace("\n ", "")

    source = (ROOT / "tests/guests/domains.c").read_text().splitlines()
    line = next(number for number, text in enumerate(source, 1) if "The line that explain finds" in text)
    explained = subprocess.check_output([BIN / "solo5-nabla", "explain"], input=result.stderr, text=True)
    assert re.fullmatch(rf".*violation, in domain worker\n  in store_inside at .*/domains.c:{line}\n", explained)


SPINNING = """SOLO5_DOMAIN(busy, 4096, 4096);
    SOLO5_DOMAIN_ENTRY(busy, spin, void) { solo5_console_write("inside", 6); for (;;); return 0; }
    int solo5_app_main(const struct solo5_start_info *info) { solo5_domain_call(&spin); return 0; }"""


@pytest.mark.parametrize("keys", WITH_AND_WITHOUT_KEYS)
def test_signal_from_outside_ends_the_guest_and_not_just_the_running_domain(guest, link, keys):
    process = guest.start(link(SPINNING), options=[keys])
    process.expect("inside")
    process.send_signal(signal.SIGSEGV)
    result = process.finish()
    assert (result.status, "the guest goes on" in result.stderr) == (139, False)


@pytest.mark.keys
def test_writing_to_the_images_copy_ends_the_guest_while_a_domain_runs(guest, link):
    file = link(SPINNING)
    process = guest.start(file, options=["--mpk=require"])
    process.expect("inside")
    copy = Path(next(it.name for it in mappings(process.pid) if it.name.endswith(file.name)))
    copy.chmod(0o600)
    copy.open("r+b").close()
    result = process.finish()
    assert (result.status, "was opened for writing" in result.stderr) == (139, True)


def test_one_line_says_that_domains_arent_enforced():
    keyless = ["strace", "-o", "/dev/null", "-e", "inject=pkey_alloc:error=ENOSPC"]
    for before, options in [(keyless, []), ([], ["--mpk=off"])]:
        command = [*before, BIN / "solo5-nabla", "run", *options, image("domain_calls"), "3"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)
        assert (
            result.stderr == "solo5-nabla: running without protection keys, so this guest's domains aren't enforced\n"
        )


def many_domains(count):
    domains = "".join(
        f"SOLO5_DOMAIN(d{n}, 4096, 4096); static SOLO5_DOMAIN_DATA(d{n}) int v{n} = {n};"
        f"SOLO5_DOMAIN_ENTRY(d{n}, get{n}, void) {{ return v{n}++; }}\n"
        for n in range(count)
    )
    total = "+".join(f"solo5_domain_call(&get{n}).value" for n in range(count))
    return f"{domains} int solo5_app_main(const struct solo5_start_info *info) {{ return {total}; }}"


@pytest.mark.parametrize("position", ["-pie", "-no-pie"])
def test_twelve_domains_run_and_thirteen_are_refused(guest, link, position):
    assert guest.run(link(many_domains(12), position)).status == sum(range(12))
    result = guest.run(link(many_domains(13), position))
    assert result.status == 1
    assert "declares 13 protection domains, and the processor has keys for 12; merge some of them" in result.stderr


@pytest.mark.parametrize(
    "addition, message",
    [
        ("SOLO5_DOMAIN_DATA(misspelt) int lost = 1;", "has variables for a protection domain that it doesn't define"),
        ("SOLO5_DOMAIN(empty, 0, 4096);", "gives its domain 'empty' a stack or heap of no size"),
        ("SOLO5_DOMAIN(large, 4096, 1 << 30);", "needs more memory; give it --mem=2049 or more"),
    ],
)
def test_mistaken_definition_is_refused(guest, link, addition, message):
    result = guest.run(link(addition + many_domains(1)))
    assert result.status == 1
    assert message in result.stderr


def test_damaged_table_never_crashes_the_loader(guest, tmp_path):
    whole = image("domain_calls").read_bytes()
    record = whole.index(b"idle\0\0\0\0\0\0\0\0") - 96
    damaged = tmp_path / "damaged.nabla"
    for offset in (-40, -8, 32, 40, 48, 56, 96):
        (old,) = struct.unpack_from("<Q", whole, record + offset)
        for value in (0, old + (1 << 41) + (1 << 31), (1 << 64) - 1):
            damaged.write_bytes(whole[: record + offset] + struct.pack("<Q", value) + whole[record + offset + 8 :])
            result = guest.run(damaged, 1)
            assert (result.status, result.stderr.count("\n")) == (1, 1), (offset, value, result.stderr)


def test_library_gets_the_domains_data_and_heap(guest, link, tmp_path):
    library = """void *malloc(unsigned long); int zeroed, preset = 5, *pointer = &preset;
        int step(void) { return malloc(600000) ? ++zeroed + ++*pointer : 0; }"""
    plain, moved = tmp_path / "library.o", tmp_path / "moved.o"
    subprocess.run(["cc", "-fPIE", "-fcommon", "-c", "-o", plain, "-x", "c", "-"], input=library, text=True, check=True)
    subprocess.run([BIN / "x86_64-solo5-none-static-domain", "library", moved, plain], check=True)
    source = """int step(void); SOLO5_DOMAIN(library, 4096, 1 << 20);
        SOLO5_DOMAIN_ENTRY(library, enter, void) { return step(); }
        int solo5_app_main(const struct solo5_start_info *info) {
            int first = solo5_domain_call(&enter).value, second = solo5_domain_call(&enter).value;
            solo5_domain_restart(&library);
            return first + second + 10 * solo5_domain_call(&enter).value;
        }"""
    assert guest.run(link(source, moved)).status == 77


def test_restart_commits_no_memory_that_the_domain_never_used(guest, link):
    source = """SOLO5_DOMAIN(roomy, 8 << 20, 64 << 20);
        int solo5_app_main(const struct solo5_start_info *info) {
            solo5_domain_restart(&roomy);
            solo5_console_write("restarted", 9);
            for (;;) solo5_yield(-1, 0);
        }"""
    process = guest.start(link(source))
    process.expect("restarted")
    assert sum(area.details["Anonymous"] for area in mappings(process.pid)) < 8 << 10
