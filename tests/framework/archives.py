"""Writes archives of images, and has the other tools that read them: skopeo, podman and a registry."""

import gzip
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from framework.guest import without_key_notice
from framework.images import nabla, output_of, wait_for_port

BUSYBOX = Path(shutil.which("busybox"))
MANIFEST, INDEX = "application/vnd.oci.image.manifest.v1+json", "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"


def succeed(*words, **how):
    result = nabla(*map(str, words), **how)
    assert result.returncode == 0, without_key_notice(result.stderr)
    return result.stdout


def entry(name, data=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(data), 0o755
    for key, value in fields.items():
        setattr(member, key, value)
    return member, data


def tar(*entries):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for member, data in entries:
            archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Layout:
    def __init__(self, folder="layout"):
        self.folder = Path(folder)
        (self.folder / "blobs/sha256").mkdir(parents=True)
        (self.folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def blob(self, kind, data, **more):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (self.folder / "blobs" / digest(data).replace(":", "/")).write_bytes(data)
        return {"mediaType": kind, "digest": digest(data), "size": len(data), **more}

    def image(self, *layers, architecture="amd64", pack=gzip.compress, **config):
        platform = {"os": "linux", "architecture": architecture}
        root = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
        settings = {**platform, "created": "2020-01-02T03:04:05Z", "config": config, "rootfs": root}
        manifest = {
            "schemaVersion": 2,
            "config": self.blob(CONFIG, settings),
            "layers": [self.blob("application/vnd.oci.image.layer.v1.tar+gzip", pack(layer)) for layer in layers],
        }
        return self.blob(MANIFEST, manifest, platform=platform)

    def finish(self, top, name="app:latest"):
        top = {**top, "annotations": {"org.opencontainers.image.ref.name": name} if name else {}}
        (self.folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [top]}))
        return self.folder


def layout_of(*layers, **how):
    layout = Layout()
    return layout.finish(layout.image(*layers, **how))


def base():
    return tar(
        entry("usr/bin/busybox", BUSYBOX.read_bytes()),
        entry("bin", type=tarfile.SYMTYPE, linkname="usr/bin"),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nweb:x:70:71::/srv:/bin/sh\n"),
        entry("etc/resolv.conf", type=tarfile.SYMTYPE, linkname="../run/gone/resolv.conf"),
        entry("srv/gone", b"a deleted secret"),
        entry("srv/old/file"),
    )


def skopeo(*words):
    output_of("skopeo", "--insecure-policy", "copy", "--quiet", *words)


@pytest.fixture
def registry(guest, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    (tmp_path / "registry.yml").write_text(
        json.dumps({"version": 0.1, "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}})
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    wait_for_port(guest.launch(["docker-registry", "serve", tmp_path / "registry.yml"], **quiet), "127.0.0.1", port)
    return f"127.0.0.1:{port}"


@pytest.fixture
def podman_store():
    """Runs a command line of podman's, on a store of the test's own."""
    if os.stat("/").st_uid != 0:
        pytest.skip("podman's store needs real users")
    # podman refuses a long path for its store.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        store = [f"--root={folder}/store", f"--runroot={folder}/run", f"--tmpdir={folder}/tmp", "--storage-driver=vfs"]
        store += [f"--network-config-dir={folder}/net", "--cgroup-manager=cgroupfs", "--events-backend=none"]
        yield lambda line: output_of("unshare", "--mount", "podman", *store, *line.split())
