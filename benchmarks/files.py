"""Debian's programs on a volume and on a shared folder, beside the same programs on a folder of the same disk.

The volume is a file in the scratch folder, so both sides have the host's page cache, and both flush the same disk.
"""

import os
import random
import re
from collections.abc import Callable
from functools import partial

import nginx
import redis
from harness import OURS, Bench, BenchmarkError, Command, Contender, output_of
from harness.clients import RANDOM_PAGE, REPORT
from harness.processes import start_time
from harness.servers import Server, as_guest, contenders, launcher, natively, program, volume_path

TARGET = "at least 0.7 times native"
MIB = 1 << 20
# The title, the mode, and the guest's memory in MiB. The files are 128 MiB.
SYSBENCH = [
    ("random reads and writes with fsync", "rndrw", 512),
    ("sequential overwrites with fsync", "seqrewr", 512),
    ("random reads", "rndrd", 512),
    ("sequential reads of more than --mem", "seqrd", 64),
]


def durable_redis(bench: Bench) -> None:
    rows = {f"redis SET with appendfsync always, {count} at a time": count for count in (50, 1)}
    if not any(map(bench.wants, rows)):
        return
    folder = bench.scratch / "redis"
    (folder / "data").mkdir(parents=True)
    settings = ["--protected-mode", "no", "--save", "", "--appendonly", "yes", "--appendfsync", "always"]
    settings += ["--auto-aof-rewrite-percentage", "0", "--dir", str(folder / "data")]
    server = Server([program("redis-server"), *settings], folder, redis.PORT)
    with as_guest(server, ["-v", f"redis:{folder / 'data'}"]) as guest, natively(server) as native:
        for title, clients in rows.items():
            measure = partial(redis.requests_per_second, "SET", 1, bench.size(200, 10) * clients, clients=clients)
            bench.compare(title, "requests/s", contenders({OURS: guest, "native": native}, measure), target=TARGET)


def operations_per_second(sysbench: Command) -> float:
    rates = re.findall(r"(?:reads|writes)/s: +([\d.]+)", report := output_of(sysbench))
    if len(rates) != 2 or "FATAL" in report:
        raise BenchmarkError(f"sysbench failed: {report[-300:]}")
    return sum(map(float, rates))


def sysbench_fileio(bench: Bench) -> None:
    rows = [(f"sysbench fileio, {title}", mode, memory) for title, mode, memory in SYSBENCH]
    rows = [row for row in rows if bench.wants(row[0])]
    if not rows:
        return
    (folder := bench.scratch / "sysbench").mkdir()
    nabla, sysbench = launcher(bench.scratch), program("sysbench")
    output_of([*nabla, "build", "-t", "sysbench", f"--program={sysbench}", "-w", "/data"])
    fileio = [sysbench, "fileio", f"--file-total-size={bench.size(128, 4)}M", f"--file-num={bench.size(16, 2)}"]

    def both(memory: int, *words: str) -> dict[str, Command]:
        guest = [*nabla, "run", f"--mem={memory}", "-v", "sysbench:/data", "sysbench"]
        return {OURS: [*guest, *fileio, *words], "native": ["env", "-C", folder, *fileio, *words]}

    for command in both(512, "prepare").values():
        output_of(command)
    for title, mode, memory in rows[: bench.size(len(rows), 1)]:
        commands = both(memory, f"--file-test-mode={mode}", f"--time={bench.size(2, 1)}", "run")
        measures = {name: partial(operations_per_second, command) for name, command in commands.items()}
        bench.compare(title, "operations/s", measures, target=TARGET)


def host_folder(bench: Bench) -> None:
    """Both sides work on the same files."""
    (folder := bench.scratch / "shared").mkdir()
    env, sysbench, busybox = map(program, ["env", "sysbench", "busybox"])
    nabla = [env, *launcher(bench.scratch)[1:]]
    fileio = [sysbench, "fileio", f"--file-total-size={bench.size(128, 4)}M", f"--file-num={bench.size(16, 2)}"]
    rows = {f"on a shared folder, sysbench fileio, {title}": mode for title, mode, _ in SYSBENCH[: bench.size(3, 1)]}
    copy = f"on a shared folder, copy and remove {(count := bench.size(2000, 10))} files of 4 KiB"
    start = "start to exit with a shared folder"
    if not any(map(bench.wants, [*rows, copy, start])):
        return
    output_of([*nabla, "build", "-t", "shared", f"--program={sysbench}", f"--program={busybox}"])
    sharing = ["-v", f"{folder}:/data", "-w", "/data"]

    def both(measure: Callable[[Command], float], *words: str) -> dict[str, Contender]:
        guest = [*nabla, "run", *sharing, "shared", *words]
        return {OURS: partial(measure, guest), "native": partial(measure, [env, "-C", folder, *words])}

    output_of(["env", "-C", folder, *fileio, "prepare"])
    for title, mode in rows.items():
        words = [*fileio, f"--file-test-mode={mode}", "--time=1", "run"]
        bench.compare(title, "operations/s", both(operations_per_second, *words))

    (folder / "tree").mkdir()
    for number in range(count):
        (folder / "tree" / str(number)).write_bytes(bytes(4096))
    script = f"{busybox} cp -a tree copy && {busybox} rm -r copy"
    bench.compare(copy, "µs", both(partial(start_time, runs=1), busybox, "sh", "-c", script))

    def starts(*options: str) -> Contender:
        command = [*nabla, "run", *options, "shared", busybox, "true"]
        return partial(start_time, command, bench.size(50, 1))

    bench.compare(start, "µs", {OURS: starts(*sharing), "without the folder": starts()})


def large_site(bench: Bench) -> None:
    pages, memory = bench.size(512, 40), bench.size(128, 32)
    load = nginx.Load(f"nginx, {pages} files of 1 MiB with --mem={memory}", MIB, TARGET)
    if not bench.wants(load.title):
        return
    server = nginx.make_server(bench.scratch / "nginx")
    # Outside the server's folder, which goes into the image.
    (site := bench.scratch / "site").mkdir()
    (server.folder / "pages").rename(site / "pages")
    (server.folder / "pages").symlink_to(site / "pages")
    for number in range(1, pages + 1):
        (site / "pages" / str(number)).write_bytes(random.randbytes(MIB))
    volume = volume_path(bench.scratch, "site")
    volume.parent.mkdir(parents=True, exist_ok=True)
    output_of([program("mke2fs"), "-q", "-t", "ext4", "-b", "4096", "-d", site, volume, "1G"])
    os.sync()

    script = bench.scratch / "random.lua"
    script.write_text(REPORT + RANDOM_PAGE % pages)
    measure = partial(nginx.requests_per_second, load, bench.size(2, 1), script)
    with as_guest(server, [f"--mem={memory}", "-v", f"site:{site}:ro"]) as guest, natively(server) as native:
        bench.compare(load.title, "requests/s", contenders({OURS: guest, "native": native}, measure), target=TARGET)


def run(bench: Bench) -> None:
    durable_redis(bench)
    sysbench_fileio(bench)
    large_site(bench)
    host_folder(bench)
