"""Two guests that work on one volume at once, beside one that does the work of both."""

import subprocess
import time
from contextlib import ExitStack
from functools import partial

from harness import OURS, Bench, BenchmarkError, Command, output_of
from harness.archives import busybox_root
from harness.servers import launcher

ALONE = "one guest"


def rate(nabla: Command, step: str, steps: int, guests: int) -> float:
    """Steps a second. The guests begin when all are ready."""
    loop = f"n=0; while [ $n -lt {steps // guests} ]; do {step}; n=$((n + 1)); done"
    command = [*nabla, "run", "-v", "data:/data", "box", "/bin/sh", "-ec", f"echo ready; read _; {loop}; echo done"]
    with ExitStack() as stack:
        start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        processes = [stack.enter_context(start()) for _ in range(guests)]

        def expect(line: str) -> None:
            if any(not it.stdout or it.stdout.readline() != line for it in processes):
                raise BenchmarkError(f"a guest failed at: {step}")

        expect("ready\n")
        began = time.perf_counter()
        for process in processes:
            print(file=process.stdin, flush=True)
        expect("done\n")
        return steps / (time.perf_counter() - began)


def run(bench: Bench) -> None:
    nabla = launcher(bench.scratch)
    output_of([*nabla, "build", "-t", "box", f"--rootfs={busybox_root(bench.scratch / 'root')}"])
    for title, step, steps in [
        ("append a line to one file", "echo $n >>/data/log", bench.size(200_000, 20)),
        ("rewrite and sync a file", "echo $n >/data/file; sync /data/file", bench.size(1000, 4)),
    ]:
        measures = {OURS: partial(rate, nabla, step, steps, 2), ALONE: partial(rate, nabla, step, steps, 1)}
        bench.compare(f"two guests {title}", "/s", measures)
