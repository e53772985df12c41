"""Debian's kernels, downloaded and unpacked into a cache. Nothing is installed, so it needs no root."""

import fcntl
import lzma
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from . import LabError

# Each of these depends on the package of the current kernel, whose name changes.
PACKAGES = {"6.1": "linux-image-amd64", "6.12": "linux-image-6.12-amd64"}

# Raise it when what `unpack` leaves changes.
CACHE_VERSION = 1

# Drivers for hardware that the machine lacks are most of the package.
KEPT_DRIVERS = re.compile(r"(block|char|md|nvme|virtio|vhost)/.*|net/[^/]*")


@dataclass(frozen=True)
class Kernel:
    root: Path

    @property
    def image(self) -> Path:
        return self.root / "vmlinux"

    @property
    def release(self) -> str:
        return next((self.root / "lib/modules").iterdir()).name

    def modules(self, names: list[str]) -> list[Path]:
        """The files of these modules and of what they need, in the order of loading."""
        plan = run("/sbin/modprobe", "-C", "/dev/null", "-d", self.root, "-S", self.release, "-aD", *names)
        return [Path(path) for path in dict.fromkeys(re.findall(r"^insmod (.*?) *$", plan, re.MULTILINE))]


def run(*command: str | Path, cwd: Path | None = None) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    if result.returncode != 0:
        raise LabError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout


def fetch(version: str) -> Kernel:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "solo5-nabla"
    kernel = Kernel(cache / f"lab-v{CACHE_VERSION}-linux-{version}")
    if kernel.root.exists():
        return kernel
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lab.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not kernel.root.exists():
            print(f"ci/lab: downloading Linux {version} into {kernel.root}", file=sys.stderr)
            scratch = cache / "lab.partial"
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            unpack(download(PACKAGES[version], scratch), Kernel(scratch / "root"))
            (scratch / "root").rename(kernel.root)
            shutil.rmtree(scratch)
    return kernel


def download(metapackage: str, folder: Path) -> Path:
    def attempt(*options: str) -> Path:
        package = re.search(r"Depends: (linux-image-\S+)", run("apt-cache", *options, "depends", metapackage))
        if package is None:
            raise LabError(f"apt knows no {metapackage}; add Debian 12's main and security sources")
        run("apt-get", *options, "download", package[1], cwd=folder)
        return next(folder.glob("*.deb"))

    try:
        return attempt()
    except LabError:
        # The host's package lists are absent or stale, and only root could renew them.
        (folder / "lists/partial").mkdir(parents=True)
        private = ("-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}")
        subprocess.run(["apt-get", *private, "update"], capture_output=True)
        return attempt(*private)


def unpack(package: Path, kernel: Kernel) -> None:
    run("dpkg-deb", "--extract", package, kernel.root)
    if (kernel.root / "usr/lib/modules").exists():
        (kernel.root / "usr/lib").rename(kernel.root / "lib")
    kernel.image.write_bytes(decompress(next(kernel.root.glob("boot/vmlinuz-*")).read_bytes()))

    modules = kernel.root / "lib/modules" / kernel.release / "kernel"
    shutil.rmtree(modules / "sound")
    for module in list((modules / "drivers").rglob("*.ko*")):
        if not KEPT_DRIVERS.fullmatch(str(module.relative_to(modules / "drivers"))):
            module.unlink()
    run("/sbin/depmod", "--basedir", kernel.root, kernel.release)


def decompress(image: bytes) -> bytes:
    """The ELF file in a bzImage. QEMU boots it directly, which spares the emulated processor seconds of unpacking."""
    # The fields are setup_sects, payload_offset and payload_length of Linux's x86 boot protocol.
    start = (image[0x1F1] + 1) * 512 + int.from_bytes(image[0x248:0x24C], "little")
    length = int.from_bytes(image[0x24C:0x250], "little")
    # The last four bytes are the unpacked size.
    payload = image[start : start + length - 4]
    if payload.startswith(b"\xfd7zXZ"):
        return lzma.decompress(payload)
    return subprocess.run(["zstd", "--decompress"], input=payload, stdout=subprocess.PIPE, check=True).stdout
