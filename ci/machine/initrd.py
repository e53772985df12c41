"""The machine's first file system: BusyBox, the boot scripts, the modules that reach the host, and the command."""

import lzma
import os
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path

from .kernel import Kernel

# The kernel loads any other module from the cache when it is first needed.
BOOT_MODULES = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "nvme", "tun", "loop"]

TMPDIR = "/run/tmp"


def pack(kernel: Kernel, command: list[str], folder: Path, environment: Mapping[str, str]) -> bytes:
    here = Path(__file__).parent
    variables = [f"{name}={value}" for name, value in {**environment, "TMPDIR": TMPDIR}.items()]
    # The inner shell keeps env from taking a command with = in its name for a variable.
    job = ["/usr/bin/env", "-i", "--", *variables, "/bin/sh", "-c", 'exec "$@"', "ci/lab", *command]
    files = {
        "busybox": Path("/bin/busybox").read_bytes(),
        "init": (here / "init").read_bytes(),
        "supervise": (here / "supervise").read_bytes(),
        "modprobe": script(f'exec /sbin/modprobe -C /dev/null -d {shlex.quote(str(kernel.root))} "$@"'),
        "job": script(f"cd {shlex.quote(str(folder))} && exec {shlex.join(job)}"),
        "folder": os.fsencode(folder),
    }
    for order, module in enumerate(kernel.modules(BOOT_MODULES)):
        content = module.read_bytes()
        files[f"{order:02}.ko"] = lzma.decompress(content) if module.suffix == ".xz" else content
    return b"".join(cpio_entry(name, content) for name, content in {**files, "TRAILER!!!": b""}.items())


def script(line: str) -> bytes:
    return os.fsencode(f"#!/bin/sh\n{line}\n")


def cpio_entry(name: str, content: bytes) -> bytes:
    """An executable file of root's, in the "newc" format."""
    inode = owner = group = time = checksum = 0
    devices = [0] * 4
    fields = [inode, stat.S_IFREG | 0o755, owner, group, 1, time, len(content), *devices, len(name) + 1, checksum]
    header = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return header + bytes(-len(header) % 4) + content + bytes(-len(content) % 4)
