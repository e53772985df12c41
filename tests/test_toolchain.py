"""The compiler and linker wrappers, and the manual's examples."""

import json
import os
import re
import subprocess

import pytest
from framework.guest import BIN, BUILD, PATIENCE, ROOT, image, without_key_notice

CC, LD, OBJCOPY = (BIN / f"x86_64-solo5-none-static-{tool}" for tool in ("cc", "ld", "objcopy"))
MANIFEST = BUILD / "manifests/unikernels/hello/manifest.o"
BASICS = ROOT / "tests/guests/api_basics.c"
NABLA = ("-z", "solo5-abi=nabla")


@pytest.fixture
def tool(tmp_path):
    folder = tmp_path / "a folder é"
    folder.mkdir()

    def run(*command, status=0, source=None, **variables):
        how = {"cwd": folder, "env": os.environ | variables, "input": source, "timeout": PATIENCE}
        result = subprocess.run(command, capture_output=True, text=True, **how)
        assert result.returncode == status, result.stderr
        return result

    run.folder, run.output = folder, folder / "a.out"
    return run


@pytest.mark.parametrize(
    ("compiler", "options", "kind"),
    [
        ("gcc", ["-fPIC", "-static", "-Wl,--gc-sections"], "DYN"),
        ("clang", ["-O2"], "DYN"),
        ("clang", ["-fuse-ld=lld"], "DYN"),
        ("gcc", ["-fno-pie", "-no-pie"], "EXEC"),
    ],
    ids=str,
)
def test_builds_a_working_guest(tool, guest, compiler, options, kind):
    assert tool(CC, "-Wall", "-Werror", *options, BASICS, *NABLA, MANIFEST, SOLO5_CC=compiler).stderr == ""
    assert f"Elf file type is {kind}" in tool("readelf", "-l", "a.out").stdout
    assert guest.run(tool.output, "tls").status == 0
    assert guest.run(tool.output, "address").stdout.startswith("relocated\n")
    assert guest.run(tool.output, "overrun 64").status == 255


@pytest.mark.parametrize("linker", [CC, LD], ids=["cc", "ld"])
def test_object_without_pic_links_at_a_fixed_address_with_a_notice(tool, guest, linker):
    tool(CC, "-fno-pie", "-c", BASICS, "-o", "fixed.o")
    tool(LD, "-r", "fixed.o", MANIFEST, "-o", "whole.o")
    [notice] = tool(linker, "whole.o", *NABLA).stderr.splitlines()
    assert "won't be random" in notice
    tool(OBJCOPY, "--strip-all", "a.out")
    assert 0x100000 < int(guest.run(tool.output, "address").stdout.split()[-1]) < 0x200000


@pytest.mark.parametrize("abi", ["spt", "hvt"])
def test_solo5s_abi_names_link_a_nabla_image(tool, guest, abi):
    tool(CC, "-z", "solo5-abi=stub", ROOT / "unikernels/hello/hello.c", MANIFEST, "-z", f"solo5-abi={abi}")
    assert json.loads(tool(BIN / "solo5-elftool", "query-abi", "a.out").stdout)["target"] == "nabla"
    assert guest.run(tool.output, command=[BIN / f"solo5-{abi}"]).stdout == "Hello, world!\n"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_configure_probes(tool, guest, compiler):
    def probe(source, *options, status=0):
        return tool(CC, *options, "-xc", "-", source=source, status=status, SOLO5_CC=compiler)

    headers = "".join(f"#include <{name}.h>\n" for name in ("solo5", "limits", "float", "stdarg", "stdatomic"))
    assert probe(headers + "int main(void) { solo5_exit(INT_MAX); }").stderr == ""
    assert "no ABI note" in guest.run(tool.output).stderr
    assert "fork" in probe("int fork(void); int main(void) { return fork(); }", status=1).stderr
    probe("#include <stdio.h>", "-c", status=1)
    assert "__STDC_HOSTED__ 0" in probe("", "-dM", "-E").stdout
    assert tool(CC, "-dumpmachine", SOLO5_CC=compiler).stdout.startswith("x86_64")
    assert " version " in tool(CC, "-v", SOLO5_CC=compiler).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [(NABLA, "gen-manifest"), (("-z", "solo5-abi=xen", MANIFEST), "no bindings for the ABI 'xen'")],
)
def test_link_errors_say_what_to_do(tool, options, cause):
    assert cause in tool(CC, BASICS, *options, status=1).stderr
    assert not tool.output.exists()


def test_a_guests_own_archive_supplies_main_and_replaces_the_weak_functions(tool, guest):
    sources = {
        "main": "long strlen(const char *); int solo5_app_main(void) { return strlen(__func__); }",
        "libc": "long strlen(const char *text) { return 99; }",
    }
    for name, source in sources.items():
        tool(CC, "-c", "-xc", "-", "-o", f"{name}.o", source=source)
        tool("ar", "rc", f"lib{name}.a", f"{name}.o")
    tool(CC, *NABLA, MANIFEST, "libmain.a", "liblibc.a")
    assert guest.run(tool.output).status == 99


def test_a_large_frame_cannot_step_over_the_stacks_guard(tool):
    source = "void use(char *); void large(void) { char frame[1 << 24]; use(frame); }"
    assert re.search(r"subq\s+\$4096, %rsp", tool(CC, "-O2", "-S", "-xc", "-", "-o", "-", source=source).stdout)


def test_bindings_export_the_headers_and_little_else(tool):
    headers = "".join(path.read_text() for path in (BUILD / "include/solo5").glob("*.h"))
    expected = set(re.findall(r"\b(solo5_\w+)\(", headers)) - {
        "solo5_app_main",
        "solo5_domain_call",
        "solo5_domain_enter",
    }
    symbols = tool("nm", "-g", "--defined-only", BUILD / "lib/x86_64-solo5-none-static/solo5_nabla.o").stdout
    strong = {name for _, kind, name in map(str.split, symbols.splitlines()) if kind != "W"}
    assert strong == expected | {"_start", "__stack_chk_guard", "__stack_chk_fail", "solo5_domain_table"}


@pytest.mark.parametrize("name", ["hello", "kv"])
def test_code_has_a_segment_to_itself(tool, name):
    headers = tool("readelf", "-lW", image(name)).stdout
    assert re.findall(r"LOAD .* (R..) 0x1000", headers) == ["R  ", "R E", "RW "]
    [sections] = [line.split()[1:] for line in headers.splitlines() if " .text " in line]
    assert all(section.startswith((".text", ".plt")) for section in sections)


def test_running_an_image_from_the_shell_fails_cleanly(tool):
    tool("sh", "-c", '"$0"', image("hello"), status=127)


@pytest.mark.parametrize("page", ["unikernels", pytest.param("domains", marks=pytest.mark.full)])
def test_the_manuals_examples_work_with_an_installed_copy(tool, tmp_path, page):
    prefix = tmp_path / "installed copy"
    tool("make", "-C", ROOT, "--assume-old=all", "install", f"PREFIX={prefix}")
    # The versions that the checkout was built with are the ones that cargo has at hand.
    (tool.folder / "Cargo.lock").write_text((ROOT / "Cargo.lock").read_text())
    variables = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "CARGO_NET_OFFLINE": "true"}
    commands = 0
    for kind, name, text in re.findall(r"```(\w+) ?(\S*)\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S):
        if name:
            (tool.folder / name).parent.mkdir(exist_ok=True)
            (tool.folder / name).write_text(text)
        for exchange in re.split(r"^\$ ", text, flags=re.M)[1:] if kind == "console" else ():
            command, _, output = exchange.partition("\n")
            result = tool("sh", "-c", command, **variables)
            assert (result.stdout, without_key_notice(result.stderr)) == (output, ""), command
            commands += 1
    assert commands >= 8
    assert page != "unikernels" or (tool.folder / "disk.img").read_bytes()[63 * 4096] == 63
