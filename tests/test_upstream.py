"""Solo5's own tests, from the built trees that SOLO5_REF names, separated by colons."""

import os
import subprocess
from pathlib import Path

import pytest
from framework.guest import BIN, PATIENCE, image, wait_until

TREES = [Path(tree) for tree in os.environ.get("SOLO5_REF", "").split(":") if tree]
pytestmark = pytest.mark.skipif(not TREES, reason="SOLO5_REF names no built Solo5 tree, and none may be kept here")

PASS, FAULT = (0, "SUCCESS"), (139, "guest fault")
# The status and a piece of the output. Under solo5-hvt a fault is 255.
EXPECTED = {
    **dict.fromkeys(["hello", "quiet", "globals", "fpu", "time", "tls", "blk", "mft_maxdevices"], PASS),
    **dict.fromkeys(["net", "net_2if", "net_ring"], PASS),
    **dict.fromkeys(["notls", "exception", "zeropage", "xnow", "rnow", "wnox"], FAULT),
    "net_mtu": (0, "MTU is 9000"),
    "output": (0, ""),
    "ssp": (255, "ABORT"),
    "dumpcore": (255, ""),
    "seccomp": (159, "refused system call: dup"),
    "xnor": (1, ""),
    # Stricter than Solo5, whose spt images can run their read-only data.
    "rnox": FAULT,
    "buggyelf": (1, "is inconsistent"),
}
ARGUMENTS = {"hello": ["Hello_Solo5"], "quiet": ["--solo5:quiet"], "net": ["limit"], "net_2if": ["limit"]}
# For each tap, how many pings the guest waits for.
PINGS = {"net": [100_000], "net_2if": [50_000] * 2, "net_ring": [10_000], "net_mtu": [0]}


def found(pattern):
    paths = sorted(path for tree in TREES for path in tree.glob(pattern))
    return [pytest.param(path, id=f"{path.parents[2].name}/{path.name}") for path in paths]


@pytest.fixture
def check(guest, disk, tap):
    def run(name, unikernel, tender):
        options = ["--mem=4096" if tender == "solo5-hvt" else "--mem=2"]
        if name == "blk":
            options.append(f"--block:storage={disk()}")
        elif name == "mft_maxdevices":
            options += [f"--block:storage{number}={disk(4096, f'{number}.img')}" for number in range(63)]
        taps = [tap(mtu=9000 if name == "net_mtu" else 1500) for _ in PINGS.get(name, [])]
        options += [f"--net:service{number}={device.name}" for number, device in enumerate(taps)]

        process = guest.start(unikernel, *ARGUMENTS.get(name, []), options=[*options, "--"], command=[BIN / tender])
        for device, count in zip(taps, PINGS.get(name, []), strict=True):
            if count:
                flood(device, count)
        result = process.finish()
        status, text = EXPECTED[name]
        # Clang marks the section in which this test puts code as both, and Solo5 refuses the image too.
        if name == "wnox" and b" RWE " in subprocess.check_output(["readelf", "-lW", unikernel]):
            status, text = 1, "is both writable and executable"
        assert result.status == (255 if tender == "solo5-hvt" and status in (139, 159) else status), result
        assert text in result.stdout + result.stderr
        assert name != "quiet" or "Solo5:" not in result.stdout

    return run


def flood(device, count):
    wait_until(lambda: b"state UP" in subprocess.check_output(["ip", "link", "show", device.name]), "the guest")
    command = ["ping", "-fq", "-p", "deadbeef", "-c", str(count), device.guest]
    subprocess.run(command, check=True, capture_output=True, timeout=PATIENCE)


def test_every_tree_has_images():
    assert all(list(tree.glob("tests/test_hello/test_hello.spt")) for tree in TREES)


@pytest.mark.parametrize("unikernel", found("tests/test_*/*.spt") + found("tests/test_*/*.hvt"))
def test_image(check, unikernel):
    check(unikernel.stem.removeprefix("test_"), unikernel, f"solo5-{unikernel.suffix[1:]}")


@pytest.mark.parametrize("source", found("tests/test_*/test_*.c"))
def test_source_compiles_unchanged_and_behaves_the_same(check, tmp_path, source):
    name = source.stem.removeprefix("test_")
    manifest = subprocess.run(
        [BIN / "solo5-elftool", "gen-manifest", source.parent / "manifest.json", tmp_path / "manifest.c"]
    )
    assert manifest.returncode == 0
    compiler = [BIN / "x86_64-solo5-none-static-cc", "-O2", "-z", "solo5-abi=nabla"]
    subprocess.run([*compiler, "-o", tmp_path / "guest", source, tmp_path / "manifest.c"], check=True)
    check(name, tmp_path / "guest", "solo5-spt")


@pytest.mark.parametrize("manifest", found("tests/test_too_many_entries/manifest.json"))
def test_manifest_with_too_many_devices_is_refused(manifest):
    result = subprocess.run([BIN / "solo5-elftool", "gen-manifest", manifest, "-"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "the limit is 63" in result.stderr


@pytest.mark.parametrize("unikernel", found("tests/test_blk/test_blk.spt") + found("tests/test_blk/test_blk.hvt"))
def test_large_sectors(guest, disk, unikernel):
    result = guest.run(unikernel, options=["--block-sector-size:storage=4096", f"--block:storage={disk()}"])
    assert (result.status, "SUCCESS" in result.stdout) == (0, True)


@pytest.mark.parametrize("tender", found("tenders/spt/solo5-spt"))
def test_our_own_spt_guests_run_under_solo5(guest, disk, tender):
    """So the tests that use them test the real ABI."""
    version = subprocess.run([tender, "--version"], capture_output=True, text=True).stderr
    name = "tour-disk.spt" if "ABI version 2" in version else "tour-disk-abi1.spt"
    storage = disk(512)
    assert guest.run(image(name), "tls increment", options=[f"--block:storage={storage}"], command=[tender]).status == 0
    assert storage.read_bytes() == b"\1" * 512
