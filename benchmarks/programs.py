"""Java, node and PostgreSQL from ci/debian-root, with default settings, beside the same files in a chroot."""

import json
import re
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import OURS, ROOT, Bench, BenchmarkError, Command, output_of
from harness.clients import record_service, report_script, wrk
from harness.servers import (
    Addresses,
    Server,
    as_guest,
    behind_veth,
    contenders,
    launcher,
    on_client_core,
    on_server_core,
)
from web import PAGE

IMAGE = "debian"
# PostgreSQL refuses to run as root.
USER = "65534"
ENVIRONMENT = ["HOME=/tmp", "LANG=C.UTF-8", "PATH=/usr/lib/postgresql/15/bin:/usr/bin"]
# The mounts end with the command, so nothing that removes the folder can meet them.
CHROOT = f"""
root=$1; shift
mount --rbind /proc "$root/proc"; mount --rbind /dev "$root/dev"; mount -t tmpfs shm "$root/dev/shm"
exec unshare --map-user={USER} --map-group={USER} --root="$root" env -i "$@"
"""
PACKAGES = 200
COMMANDS = {
    "javac from cold": (["sh", "-c", "javac -d /tmp /work/Page.java && ls /tmp/Page.class"], "Page.class"),
    "npm ls from cold": (["npm", "ls", "--all", "--no-update-notifier", "--prefix=/work"], f"p{PACKAGES - 1}@1.0.0"),
}
WEB_SERVERS = {
    "warm Java with its HTTP server": ["java", "/work/Page.java"],
    "warm node with its HTTP server": [
        "node",
        "-e",
        'require("http").createServer((_, response) => response.end(process.argv[1])).listen(8080)',
    ],
}
POSTGRESQL = """
initdb --auth=trust --no-sync /data/cluster
echo 'host all all all trust' >>/data/cluster/pg_hba.conf
exec postgres -D /data/cluster -h '*' -k /tmp
"""
PGBENCH = {"pgbench, TPC-B": "tpcb-like", "pgbench, only SELECT": "select-only"}


@dataclass(frozen=True)
class Debian:
    """The same files, as a folder and as an image."""

    scratch: Path

    def unpack(self, *unused: str) -> Path:
        """Returns the folder, to which files can be added before `pack`."""
        archive = Path(output_of([ROOT / "ci/debian-root", "--path"]).strip())
        if not archive.exists():
            raise BenchmarkError("the Debian root is missing; run `ci/setup test-full`")
        (root := self.scratch / "root").mkdir()
        unused += ("./dev/*", "./usr/lib/go-*", "./usr/share/go-*", "./var/lib/*")
        unpack: Command = ["tar", "-xf", archive, "-C", root, "--no-same-owner", *(f"--exclude={it}" for it in unused)]
        output_of(unpack, timeout=600)
        return root

    def pack(self) -> None:
        output_of([*launcher(self.scratch), "build", "-t", IMAGE, f"--rootfs={self.scratch / 'root'}"], timeout=600)

    def natively(self, *words: str) -> Command:
        return ["unshare", "--mount", "sh", "-ec", CHROOT, "sh", self.scratch / "root", *ENVIRONMENT, *words]

    def in_guest(self, *words: str) -> Command:
        """What follows `solo5-nabla run`."""
        return [f"--user={USER}", *(f"--env={it}" for it in ENVIRONMENT), IMAGE, *words]

    @contextmanager
    def serving(self, words: list[str], port: int, stop: signal.Signals, options: Command = ()) -> Iterator[Addresses]:
        guest = [f"--tap={Server.tap}", f"--ip={Server.network}.2/24", *options, *self.in_guest(*words)]
        server = Server(words, self.scratch / "root", port, guest=guest, patience=300, stop=stop)
        with as_guest(server) as ours, behind_veth("native", self.natively(*words), server) as native:
            yield {OURS: ours, "native": native}


def write_project(folder: Path) -> None:
    """A Java source, and a tree of npm's packages in which each needs two others."""

    def describe(folder: Path, needed: range) -> None:
        folder.mkdir(parents=True)
        dependencies = {f"p{number}": "1.0.0" for number in needed if number < PACKAGES}
        package = {"name": folder.name, "version": "1.0.0", "dependencies": dependencies}
        (folder / "package.json").write_text(json.dumps(package))

    describe(folder, range(1))
    for number in range(PACKAGES):
        describe(folder / f"node_modules/p{number}", range(2 * number + 1, 2 * number + 3))
    shutil.copy(ROOT / "benchmarks/guests/Page.java", folder)


def seconds(command: Command, expected: str) -> float:
    start = time.perf_counter()
    if expected not in (output := output_of(on_server_core(command))):
        raise BenchmarkError(f"{expected} is missing from: {output[-300:]}")
    return time.perf_counter() - start


def cold_commands(bench: Bench, debian: Debian) -> None:
    for title, (words, expected) in COMMANDS.items():
        guest = [*launcher(bench.scratch), "run", *debian.in_guest(*words)]
        ways = {OURS: partial(seconds, guest, expected), "native": partial(seconds, debian.natively(*words), expected)}
        bench.compare(title, "s", ways, target="at most 1.3 times native")


def warm_servers(bench: Bench, debian: Debian) -> None:
    load = partial(wrk, PAGE, bench.size(3, 1), report_script(bench.scratch), ["-c32"])
    for title in filter(bench.wants, WEB_SERVERS):
        with debian.serving([*WEB_SERVERS[title], PAGE.content.decode()], PAGE.port, signal.SIGKILL) as addresses:
            # HotSpot compiles for many seconds, on the core that serves.
            for _ in range(bench.size(6, 0)):
                bench.take_turns(contenders(addresses, load), rounds=1)
            samples = bench.take_turns(contenders(addresses, load))
            record_service(bench, title, samples, "at least 0.9 times native", latency=False)


def pgbench(bench: Bench, debian: Debian) -> None:
    def client(*words: str) -> str:
        return output_of(on_client_core(debian.natively(*words)), timeout=600)

    def rate(script: str, address: str) -> float:
        report = client("pgbench", "-h", address, "-c8", f"-T{bench.size(5, 1)}", f"--builtin={script}", "postgres")
        if not (found := re.search(r"^tps = ([\d.]+)", report, re.MULTILINE)) or "transactions: 0 (" not in report:
            raise BenchmarkError(f"pgbench failed: {report[-300:]}")
        return float(found[1])

    if not any(map(bench.wants, PGBENCH)):
        return
    with debian.serving(["sh", "-ec", POSTGRESQL], 5432, signal.SIGQUIT, ["-v", "postgresql:/data"]) as addresses:
        for address in map(str, addresses.values()):
            client("sh", "-c", f"until pg_isready -h {address}; do sleep 0.1; done")
            client("pgbench", "-h", address, "--initialize", f"--scale={bench.size(8, 1)}", "postgres")
        for title, script in PGBENCH.items():
            bench.compare(
                title, "transactions/s", contenders(addresses, partial(rate, script)), target="at least native"
            )


def run(bench: Bench) -> None:
    if any(map(bench.wants, [*COMMANDS, *WEB_SERVERS, *PGBENCH])):
        root = (debian := Debian(bench.scratch)).unpack("./usr/lib/gcc")
        (root / "data").mkdir()
        (root / "data").chmod(0o777)
        write_project(root / "work")
        debian.pack()
        cold_commands(bench, debian)
        warm_servers(bench, debian)
        pgbench(bench, debian)
