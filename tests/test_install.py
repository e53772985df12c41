"""`make install` gives a copy that stands alone, and `solo5-nabla doctor` knows when it doesn't."""

import json
import os
import re
import shutil
import subprocess

import pytest
from framework.guest import BIN, BUILD, PATIENCE, ROOT, host_has_keys, image

# Runs a command in a mount namespace in which the folder named first is empty.
HIDING = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"')


@pytest.fixture
def prefix(tmp_path):
    """Installed under a umask that would keep the files from the user that a guest runs as."""
    folder = tmp_path / "installed copy"
    command = ["make", "-C", ROOT, "--assume-old=all", "install", f"PREFIX={folder}"]
    subprocess.run(command, check=True, capture_output=True, timeout=PATIENCE, umask=0o077)
    yield folder
    shutil.rmtree(folder)


def doctor(folder, before=()):
    command = [*before, folder / "solo5-nabla", "doctor", "--json"]
    result = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    return result.returncode, {it["check"]: (it["state"], it["detail"]) for it in json.loads(result.stdout)}


def test_installed_kv_keeps_a_key_without_the_build(guest, disk, tap, prefix):
    device, storage = tap(), disk()
    options = [f"--net:service={device.name}", f"--block:storage={storage}"]
    command = (*HIDING, BUILD, prefix / "bin/solo5-nabla", "run")
    for request, reply in [(["set", "colour", "green"], b"OK\n"), (["get", "colour"], b"green\n")]:
        process = guest.start(prefix / "share/solo5-nabla/unikernels/kv.nabla", options=options, command=command)
        process.expect("kv: ready")
        assert subprocess.check_output(["redis-cli", "-h", device.guest, *request], timeout=PATIENCE) == reply
        process.kill()
        process.wait()


def test_installed_drop_in_names_run_solo5_images_without_the_build(guest, disk, prefix, tmp_path):
    storage = disk(512)
    for kind in ("spt", "hvt"):
        copy = tmp_path / kind
        shutil.copy(image(f"tour-disk.{kind}"), copy)
        command = (*HIDING, BUILD, prefix / f"bin/solo5-{kind}")
        result = guest.run(copy, "increment", options=[f"--block:storage={storage}"], command=command)
        assert (result.status, result.stderr) == (0, "")
    assert storage.read_bytes() == b"\2" * 512


def test_installed_manual_links_to_installed_files(prefix):
    manual = prefix / "share/solo5-nabla/docs"
    links = {link for page in manual.glob("*.md") for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())}
    assert any(link.endswith("/solo5.h") for link in links)
    assert [link for link in links if not (manual / link).is_file()] == []


def test_doctor_describes_this_host():
    status, findings = doctor(BIN)
    assert status == 0
    assert findings["kernel"] == ("ok", f"Linux {os.uname().release}")
    assert findings["protection keys"][0] == ("ok" if host_has_keys() else "lacking")
    lines = subprocess.check_output([BIN / "solo5-nabla", "doctor"], text=True).splitlines()
    assert [(line[9:27].strip(), line[:9].strip()) for line in lines] == [(k, v[0]) for k, v in findings.items()]


def test_doctor_says_what_is_lacking_and_the_way_out():
    keyless = ["strace", "-o", os.devnull, "-e", "inject=pkey_alloc:error=ENOSPC"]
    status, findings = doctor(BIN, before=[*HIDING, "/dev/net", "setarch", "--addr-no-randomize", *keyless])
    assert status == 0
    for check, advice in [("protection keys", "pku"), ("taps", "modprobe tun"), ("random addresses", "setarch")]:
        assert findings[check][0] == "lacking"
        assert advice in findings[check][1]


def test_doctor_names_the_package_of_a_missing_program():
    assert doctor(BIN)[1]["programs"][0] == "ok"
    hide = f'mount --bind /dev/null {shutil.which("skopeo")} && exec "$@"'
    status, findings = doctor(BIN, before=["unshare", "--mount", "sh", "-c", hide, "sh"])
    assert status == 0
    assert findings["programs"] == ("lacking", "skopeo is missing; install the package skopeo, for pull and push")


def test_doctor_fails_a_broken_installation(prefix):
    assert doctor(prefix / "bin")[1]["installation"] == ("ok", str(prefix / "bin"))
    core = prefix / "lib/solo5-nabla/solo5-nabla-core"
    for damage, cause in [(lambda: core.chmod(0o644), "chmod"), (core.unlink, "is missing")]:
        damage()
        status, findings = doctor(prefix / "bin")
        assert (status, findings["installation"][0]) == (1, "FAILED")
        assert f"{core} " in findings["installation"][1]
        assert cause in findings["installation"][1]
