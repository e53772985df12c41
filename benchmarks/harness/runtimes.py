"""Runs a command under a container runtime: crun, runc or runsc. None gets a cgroup or a system call filter."""

import ctypes
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import BenchmarkError, Command, output_of

FLAGS = {
    "crun": ["--cgroup-manager=disabled"],
    "runc": ["--rootless=true"],
    # runsc's own network stack doesn't start in a nested namespace.
    "runsc": ["--ignore-cgroups", "--network=host"],
}
CLONE_NEWNS = 0x20000
HYBRID_CGROUPS = "/sys/fs/cgroup/unified"


def program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise BenchmarkError(f"{name} is missing; run `ci/setup test`")
    return path


def hide_hybrid_cgroups() -> None:
    """crun refuses a host that has both kinds, even when told to use none. Only this process's view changes."""
    if os.path.ismount(HYBRID_CGROUPS):
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS) != 0:
            raise BenchmarkError(f"can't make a mount namespace: {os.strerror(ctypes.get_errno())}")
        output_of(["mount", "--make-rprivate", "/"])
        output_of(["umount", "--lazy", HYBRID_CGROUPS])


def write_bundle(bundle: Path, command: Command, folder: Path, root: Path) -> None:
    (bundle / "rootfs").mkdir()
    mounts: list[dict[str, object]] = [{"type": "proc", "source": "proc", "destination": "/proc"}]
    mounts.append({"type": "tmpfs", "source": "tmpfs", "destination": "/dev"})
    for name in ("usr", "etc", "bin", "sbin", "lib", "lib64"):
        if (source := root / name).is_symlink():
            (bundle / "rootfs" / name).symlink_to(source.readlink())
        elif source.exists():
            mounts.append(
                {"type": "bind", "source": str(source), "destination": f"/{name}", "options": ["rbind", "ro"]}
            )
    mounts.append({"type": "bind", "source": str(folder), "destination": str(folder), "options": ["rbind"]})
    process = {"args": list(map(str, command)), "cwd": "/", "user": {"uid": 0, "gid": 0}, "env": ["PATH=/usr/bin"]}
    specification = {
        "ociVersion": "1.0.0",
        "process": process,
        "root": {"path": "rootfs"},
        "mounts": mounts,
        "linux": {"namespaces": [{"type": "pid"}, {"type": "mount"}]},
    }
    (bundle / "config.json").write_text(json.dumps(specification))


@contextmanager
def container(runtime: str, command: Command, folder: Path, root: Path = Path("/")) -> Iterator[Command]:
    """Yields the words that run it once, in the caller's network, with `root`'s programs and `folder` to write in."""
    words = [program(runtime), *FLAGS[runtime]]
    if runtime == "crun":
        hide_hybrid_cgroups()
    bundle = Path(tempfile.mkdtemp(prefix=f"{runtime}-", dir=folder.parent))
    write_bundle(bundle, command, folder, root)
    words.append(f"--root={bundle / 'state'}")
    # runsc names an abstract socket after the container.
    name = bundle.name
    try:
        yield [*words, "run", f"--bundle={bundle}", name]
    finally:
        subprocess.run([*words, "delete", "--force", name], capture_output=True, timeout=120, check=False)
        # A recent runsc leaves a namespace mounted for the next container.
        if os.path.ismount(namespace := bundle / "state/null-netns"):
            output_of(["umount", namespace])
