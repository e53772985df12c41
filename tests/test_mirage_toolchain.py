"""The toolchain, called as ocaml-solo5 and a dune file from `mirage configure` call it."""

import subprocess

import pytest
from framework.guest import BIN, ROOT

CC, LD = BIN / "x86_64-solo5-none-static-cc", BIN / "x86_64-solo5-none-static-ld"

# What OCaml's runtime and stubs are compiled with, and then what openlibm is.
RUNTIME_FLAGS = "-I. -include overrides.h -nostdlib -O2 -fno-strict-aliasing -fwrapv -Wall -fno-common -g"
RUNTIME_FLAGS += " -fexcess-precision=standard -D_FILE_OFFSET_BITS=64"
LIBM_FLAGS = "-I. -fno-gnu89-inline -fno-builtin -O3 -fPIC -m64 -std=c99"

SOURCES = {
    "overrides.h": "#undef __linux__\n",
    # Like ocaml-solo5's C library, it has memcpy and a limits.h of its own, and sets up thread-local storage.
    "limits.h": "#define OWN_LIMITS 20\n",
    "libc.c": """
        #include <solo5.h>
        void *memcpy(void *to, const void *from, size_t n) {
            while (n--) ((volatile char *)to)[n] = ((const char *)from)[n];
            return to;
        }
        int start_libc(uintptr_t heap) { return solo5_tls_init(heap) || solo5_set_tls_base(solo5_tls_tp_offset(heap)); }
    """,
    "libm.c": "#include <float.h>\n#include <stdarg.h>\nint radix(void) { return FLT_RADIX; }\n",
    "main.c": """
        #include <limits.h>
        #include <solo5.h>
        #ifdef __linux__
        #error "-include was ignored"
        #endif
        int start_libc(uintptr_t), radix(void), from_assembler(void);
        __thread volatile int state = OWN_LIMITS;
        int solo5_app_main(const struct solo5_start_info *info) {
            return start_libc(info->heap_start) ? 1 : state + radix() + from_assembler();
        }
    """,
    "module.s": """
        .globl from_assembler
        from_assembler: movq twenty@GOTPCREL(%rip), %rax; mov (%rax), %eax; ret
        .data
        twenty: .long 20
    \n""",
    "probe.c": "char solo5_exit();\nint main(void) { return solo5_exit(); }\n",
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirage")

    def run(tool, arguments, check=True):
        result = subprocess.run([tool, *arguments.split()], cwd=folder, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stderr
        return result

    for name, text in SOURCES.items():
        (folder / name).write_text(text)
    (folder / "manifest.json").write_bytes((ROOT / "solo5/toolchain/no-devices.json").read_bytes())
    run(BIN / "solo5-elftool", "gen-manifest manifest.json manifest.c")
    run(CC, f"-c {RUNTIME_FLAGS} main.c libc.c manifest.c")
    run(CC, f"{LIBM_FLAGS} -c libm.c")
    run(CC, "-c -o module.o module.s")
    run(LD, "-r -o packed.o module.o main.o")
    for archive, member in {"nolibc": "libc", "openlibm": "libm", "stubs": "manifest"}.items():
        run("ar", f"rc lib{archive}.a {member}.o")
    run.folder = folder
    return run


@pytest.mark.parametrize(
    "link",
    [
        "packed.o manifest.o -z solo5-abi=spt -L. -lnolibc -lopenlibm",
        "-Wl,-E -L. packed.o -lstubs -z solo5-abi=hvt -u __solo5_mft1_note"
        " -Wl,--start-group -lnolibc -lopenlibm -Wl,--end-group",
    ],
    ids=["manifest-as-object", "manifest-in-archive"],
)
def test_links_a_guest_that_runs(guest, build, link):
    assert build(CC, f"{RUNTIME_FLAGS} -o main.exe {link}").stderr == ""
    assert guest.run(build.folder / "main.exe").status == 42


def test_configure_probes_tell_what_exists(build):
    assert build(CC, "-dumpmachine").stdout.startswith("x86_64-")
    assert "#define __GNUC__" in build(CC, "-dM -E -x c /dev/null").stdout
    build(CC, f"-o conftest {RUNTIME_FLAGS} probe.c -L. -lnolibc")
    # The host's C library must not answer for the guest's.
    assert "fork" in build(CC, f"-o conftest {RUNTIME_FLAGS} -Dsolo5_exit=fork probe.c", check=False).stderr
