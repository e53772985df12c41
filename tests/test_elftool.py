"""solo5-elftool."""

import json
import subprocess

import pytest
from framework.guest import BIN, PATIENCE, ROOT, image

KV_MANIFEST = ROOT / "unikernels/kv/manifest.json"


def elftool(*words, **how):
    return subprocess.run([BIN / "solo5-elftool", *words], capture_output=True, timeout=PATIENCE, **how)


def assert_refused(result, cause):
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (1, b"", 1), result
    assert cause in result.stderr.decode()


def manifest(*names, kind="BLOCK_BASIC", **instead):
    devices = [{"name": name, "type": kind} for name in names]
    return json.dumps({"type": "solo5.manifest", "version": 1, "devices": devices, **instead})


def test_queries():
    assert json.loads(elftool("query-abi", image("kv")).stdout) == {
        "type": "solo5.abi",
        "target": "nabla",
        "version": 1,
    }
    assert elftool("query-manifest", image("kv")).stdout == KV_MANIFEST.read_bytes()
    assert json.loads(elftool("query-manifest", image("hello")).stdout)["devices"] == []


def test_the_largest_manifest_comes_back_from_the_image(tmp_path):
    text = manifest(*(f"{number:x>67}" for number in range(63)))
    assert elftool("gen-manifest", "-", tmp_path / "manifest.c", input=text.encode()).returncode == 0
    compiler = [
        BIN / "x86_64-solo5-none-static-cc",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        "-z",
        "solo5-abi=nabla",
    ]
    subprocess.run([*compiler, "manifest.c", ROOT / "unikernels/hello/hello.c"], cwd=tmp_path, check=True)
    assert json.loads(elftool("query-manifest", tmp_path / "a.out").stdout) == json.loads(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_byte_order_mark_and_crlf_change_nothing(encoding):
    saved = ("\ufeff" + KV_MANIFEST.read_text().replace("\n", "\r\n")).encode(encoding)
    clean = elftool("gen-manifest", KV_MANIFEST, "-").stdout
    assert b'"storage"' in clean and elftool("gen-manifest", "-", "-", input=saved).stdout == clean


BAD_MANIFESTS = {
    "line 1 column 0": "",
    "missing field `devices`": '{"type": "solo5.manifest", "version": 1}',
    "unknown field `\\u{1b}[2J\\n`": manifest(**{"\x1b[2J\n": 1}),
    "expected `solo5.manifest`": manifest(type="solo5.abi"),
    "has version 2": manifest(version=2),
    "expected `BLOCK_BASIC` or `NET_BASIC`": manifest("a", kind="BLOCK"),
    '"my-disk"; use 1 to 67': manifest("my-disk"),
    '""; use 1 to 67': manifest(""),
    'x"; use 1 to 67': manifest("x" * 68),
    '"a" twice': manifest("a", "b", "a"),
    "64 devices; the limit is 63": manifest(*map(str, range(64))),
    "over 1 MiB": manifest() + " " * (1 << 20),
}


@pytest.mark.parametrize("cause", BAD_MANIFESTS)
def test_bad_manifest_is_refused_and_the_output_is_left_alone(tmp_path, cause):
    source, output = tmp_path / "manifest.json", tmp_path / "manifest.c"
    source.write_text(BAD_MANIFESTS[cause])
    output.write_text("old")
    assert_refused(elftool("gen-manifest", source, output), cause)
    assert output.read_text() == "old"


def test_bad_files_and_commands_are_refused(tmp_path):
    copy = tmp_path / "manifest.json"
    copy.write_text(manifest())
    assert_refused(elftool("gen-manifest", copy, copy), "both the source and the output")
    assert_refused(elftool("gen-manifest", copy, "/dev/full"), "No space left")
    assert_refused(elftool("query-abi", tmp_path / "absent"), "absent can't be read")
    assert_refused(elftool("query-abi", copy), "not an ELF file")
    assert_refused(elftool("query-manifest", "/bin/sh"), "no ABI note")
    assert_refused(elftool("query-abi"), "--help")
