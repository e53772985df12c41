"""Makes containers' roots from the host's programs, and archives of them as `docker save` writes."""

import hashlib
import io
import json
import re
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

from harness import ROOT, output_of


def add_file(root: Path, source: str | Path, path: str) -> None:
    target = root / path.lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)


def add_program(root: Path, program: str) -> None:
    libraries = output_of(["sh", "-c", 'ldd "$0" || true', program])
    for path in [program, *re.findall(r"(/\S+) \(0x", libraries)]:
        add_file(root, path, path)


def busybox_root(root: Path) -> Path:
    add_program(root, "/bin/busybox")
    for name in set(output_of(["/bin/busybox", "--list"]).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    for name in ("etc", "tmp", "root", "proc", "sys", "dev"):
        (root / name).mkdir()
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nowhere:/bin/false\n")
    (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
    return root


def add_nginx(root: Path) -> Path:
    """As the recipe has it: one process, on port 80."""
    add_program(root, "/usr/sbin/nginx")
    add_file(root, "/etc/nginx/mime.types", "/etc/nginx/mime.types")
    add_file(root, ROOT / "unikernels/nginx/nginx.conf", "/etc/nginx/nginx.conf")
    add_file(root, ROOT / "unikernels/nginx/index.html", "/srv/www/index.html")
    (root / "run").mkdir(exist_ok=True)
    return root


def write_archive(path: Path, name: str, layers: Sequence[Path], command: Sequence[str]) -> Path:
    files = {}
    for folder in layers:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as layer:
            for entry in sorted(folder.iterdir()):
                layer.add(entry, entry.name)
        files[hashlib.sha256(packed.getvalue()).hexdigest()] = packed.getvalue()
    settings = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Cmd": command, "Env": ["PATH=/usr/sbin:/usr/bin:/bin"]},
        "history": [{"created": "2020-01-01T00:00:00Z"} for _ in files],
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in files]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": list(files)}]
    files |= {"config.json": json.dumps(settings).encode(), "manifest.json": json.dumps(manifest).encode()}
    with tarfile.open(path, "w") as archive:
        for member, contents in files.items():
            header = tarfile.TarInfo(member)
            header.size = len(contents)
            archive.addfile(header, io.BytesIO(contents))
    return path
