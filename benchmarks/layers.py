"""The writable layer, beside crun on overlayfs. Both keep their changes in the scratch folder's file system.

Our guest is an instance, so its layer is as durable as a volume. The work is timed between two lines of its output.
"""

import json
import os
import random
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path

from harness import OURS, Bench, BenchmarkError, Command, absence, output_of
from harness.archives import busybox_root
from harness.processes import running, start_time
from harness.runtimes import FLAGS, hide_hybrid_cgroups, program
from harness.servers import launcher

CRUN = "crun on overlayfs"
# It yields the words that run a script in a new container.
Container = Callable[[str], AbstractContextManager[Command]]


def write_source_tree(path: Path, count: int) -> None:
    """Sizes are spread as in Linux's sources: most files have a few KiB, and a few have a hundred times that."""
    chance = random.Random(1)
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        for number in range(count):
            header = tarfile.TarInfo(f"tree/{number // 400}/{number // 20 % 20}/file{number}.c")
            header.size = min(int(chance.lognormvariate(8.3, 1.3)), 1 << 20)
            archive.addfile(header, BytesIO(chance.randbytes(header.size)))


@contextmanager
def instance(nabla: Command, script: str, *options: str) -> Iterator[Command]:
    try:
        yield [*nabla, "run", "--name=timed", *options, "box", "/bin/sh", "-ec", script]
    finally:
        output_of([*nabla, "rm", "--force", "timed"])


@contextmanager
def on_overlay(root: Path, script: str) -> Iterator[Command]:
    with tempfile.TemporaryDirectory(dir=root.parent) as bundle:
        for name in "upper", "work", "rootfs":
            Path(bundle, name).mkdir()
        process = {"args": ["/bin/sh", "-ec", script], "cwd": "/", "user": {"uid": 0, "gid": 0}, "env": ["PATH=/bin"]}
        mounts = [("proc", "/proc"), ("tmpfs", "/dev")]
        specification = {
            "ociVersion": "1.0.0",
            "process": process,
            "root": {"path": "rootfs"},
            "mounts": [{"type": it, "source": it, "destination": to} for it, to in mounts],
            "linux": {"namespaces": [{"type": "pid"}, {"type": "mount"}]},
        }
        Path(bundle, "config.json").write_text(json.dumps(specification))
        folders = f"lowerdir={root},upperdir={bundle}/upper,workdir={bundle}/work"
        mount = f"mount -t overlay -o {folders} none {bundle}/rootfs"
        crun: Command = [program("crun"), *FLAGS["crun"], f"--root={bundle}/state", "run", f"--bundle={bundle}"]
        yield ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh", *crun, "timed"]


def seconds_for(container: Container, work: str) -> float:
    os.sync()
    with container(f"echo begun; {work}; echo done") as command, running(command, "begun") as process:
        start = time.perf_counter()
        assert process.stdout
        lines = []
        while (line := process.stdout.readline()) not in ("done\n", ""):
            lines.append(line)
        if not line:
            raise BenchmarkError(f"{work} failed: {''.join(lines)}")
        elapsed = time.perf_counter() - start
        process.wait()
        return elapsed


def megabytes_in_use() -> float:
    """What the other processes in this benchmark's network hold: a guest and its helpers.

    Shared memory counts by its files, since a page that only an ended process had touched is in nobody's set.
    """
    private, shared, network = 0, {}, os.readlink("/proc/self/ns/net")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "ns/net") == network and process.name != str(os.getpid()):
                lines = (process / "smaps_rollup").read_text().splitlines()
                private += sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss_Anon:"))
                for mapping in (process / "map_files").iterdir():
                    if os.readlink(mapping).startswith(("/memfd:", "/dev/zero")):
                        shared[mapping.stat().st_ino] = mapping.stat().st_blocks * 512
    return (private + sum(shared.values())) / 1e6


def compare_memory(bench: Bench, nabla: Command, count: int) -> None:
    def after(work: str, times: int) -> float:
        script = f"for it in $(seq {times}); do mkdir /$it; cd /$it; {work}; done; echo ready; sleep 1000"
        with instance(nabla, script, "--mem=64") as command, running(command, "ready"):
            return megabytes_in_use()

    size = bench.size(200, 1)
    for title, work in [
        (f"ten source trees of {count:,} files", "tar xf /tree.tar"),
        (f"ten files of {size} MiB", f"dd if=/dev/zero of=file bs=1M count={size} 2>/dev/null"),
    ]:
        measures = {OURS: partial(after, work, 10), "after one": partial(after, work, 1)}
        bench.compare(f"memory with --mem=64 after {title}", "MB", measures, target="at most 1.2 times after one")


def compare_starts(bench: Bench, nabla: Command) -> None:
    def starts(*words: str) -> Callable[[], float]:
        return partial(start_time, [program("env"), *nabla[1:], "run", *words], bench.size(10, 1))

    without = {"with --read-only": starts("--read-only", "box", "/bin/true")}
    bench.compare_closely(
        "start to exit of a guest that writes nothing",
        "µs",
        {OURS: starts("box", "/bin/true"), **without},
        target="at most 1.15 times with --read-only",
    )
    bench.compare_closely(
        "start to exit of one that makes a file", "µs", {OURS: starts("box", "/bin/touch", "/file"), **without}
    )


def run(bench: Bench) -> None:
    count, size, nabla = bench.size(10_000, 20), bench.size(1024, 2), launcher(bench.scratch)
    root = busybox_root(bench.scratch / "root")
    write_source_tree(root / "tree.tar", count)
    output_of([*nabla, "build", "-t", "box", f"--rootfs={root}"])
    compare_starts(bench, nabla)
    compare_memory(bench, nabla, count)

    def try_crun() -> None:
        hide_hybrid_cgroups()
        seconds_for(partial(on_overlay, root), "true")

    def beside_crun(title: str, unit: str, work: str, figure: Callable[[float], float], target: str) -> None:
        def measure(container: Container) -> float:
            return figure(seconds_for(container, work))

        theirs = absence(try_crun) or partial(measure, partial(on_overlay, root))
        bench.compare(title, unit, {OURS: partial(measure, partial(instance, nabla)), CRUN: theirs}, target=target)

    title = f"unpack a source tree of {count:,} files into the root"
    beside_crun(title, "ms", "tar xf /tree.tar", lambda it: it * 1000, f"at most 1.2 times {CRUN}")
    for title, option in ("", ""), (", and sync them", "conv=fsync"):
        work = f"dd if=/dev/zero of=/file bs=1M count={size} {option} 2>/dev/null"
        target = f"at least 0.8 times {CRUN}"
        beside_crun(f"write {size} MiB sequentially{title}", "MiB/s", work, lambda it: size / it, target)
