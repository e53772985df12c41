"""Hands a job to a module of this package in the lab, and brings its result back."""

import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import ROOT, BenchmarkError, output_of

KERNEL = "6.1"
TIMEOUT = 4 * 3600
JOB = "job.pickle"


def compile_c(name: str, output: Path, *options: str) -> None:
    source = Path(__file__).with_name(name)
    output_of(["cc", "-O2", "-Wall", "-Wextra", "-Werror", *options, "-o", output, source])


def in_lab(module: str, scratch: Path, job: object) -> Any:
    """The module starts in `scratch`, which it can only read. One processor keeps the trace in order."""
    compile_c("trace_reader.c", scratch / "trace_reader", "-static")
    (scratch / JOB).write_bytes(pickle.dumps(job))
    lab = [str(ROOT / "ci/lab"), f"--kernel={KERNEL}", "--cpus=1", "--mem=3072", f"--timeout={TIMEOUT}", "--"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    command = [*lab, "/usr/bin/python3", "-c", f"from isolation import {module}; {module}.main()"]
    result = subprocess.run(command, cwd=scratch, env=environment, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        raise BenchmarkError(f"the lab ended with {result.returncode}")
    return json.loads(result.stdout)


def unlike_the_lab(mounts: str, maker: str, network_cards: list[str]) -> str:
    """Says why a machine is no place to fuzz in; nothing if it is."""
    shares = [line.split() for line in mounts.splitlines() if line.split()[2] in ("9p", "virtiofs")]
    if maker != "QEMU" or ["host", "/", "9p"] not in [share[:3] for share in shares]:
        return "this machine isn't the lab"
    if any("ro" not in share[3].split(",") for share in shares):
        return "a share is writable"
    return f"it has a network card, {network_cards[0]}" if network_cards else ""


def require_lab() -> None:
    vendor = Path("/sys/class/dmi/id/sys_vendor")
    maker = vendor.read_text().strip() if vendor.exists() and Path("/run/lab/job").exists() else ""
    cards = [path.parent.name for path in Path("/sys/class/net").glob("*/device")]
    if why := unlike_the_lab(Path("/proc/self/mounts").read_text(), maker, cards):
        sys.exit(f"benchmarks/run: refusing to trace or fuzz the kernel: {why}; `benchmarks/run` boots the lab itself")


def serve(work: Callable[[Any], object]) -> None:
    """The lab's side of `in_lab`."""
    require_lab()
    try:
        json.dump(work(pickle.loads(Path(JOB).read_bytes())), sys.stdout)
    except BenchmarkError as error:
        sys.exit(f"benchmarks/run: in the lab: {error}")


def progress(words: str) -> None:
    print(f"  [{time.monotonic():.0f} s] {words}", file=sys.stderr, flush=True)
