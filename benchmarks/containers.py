"""The OCI runtime beside runc, crun and runsc: a container's start, and its files and nginx under podman."""

import json
import os
import shutil
import time
from functools import partial
from pathlib import Path

from harness import BIN, OURS, ROOT, Absent, Bench, BenchmarkError, Command, Contender, absence, output_of
from harness.archives import add_nginx, busybox_root, write_archive
from harness.clients import Page, report_script, wrk
from harness.enclosure import Enclosure, enclosure, why_not_here
from harness.podman import LIMITS, podman
from harness.runtimes import program
from harness.servers import PATIENCE, accepts, contenders

START = "busybox true, create to exit"
START_TARGET = "at most runc"
NGINX = "nginx under podman"
# Each is a script, in which $0 is a count.
WORK = {
    "podman, run of true": "true",
    "podman, 1000 programs run": "for _ in $(seq $0); do /bin/true; done",
    "podman, 1000 reads of the image's files": "for _ in $(seq $0); do read -r _ </etc/nginx/mime.types; done",
    "podman, 1000 files written to the root": "for name in $(seq $0); do echo text >/root/$name; done",
}
# runsc's own network stack doesn't start in a nested namespace.
RUNSC_FLAGS = ["network=host", "ignore-cgroups"]


def write_bundle(bundle: Path, root: Path, *, limited: bool, writable: bool = False) -> Path:
    """What `runc spec` writes, which has no seccomp profile."""
    bundle.mkdir()
    output_of([program("runc"), "spec", f"--bundle={bundle}"])
    config = json.loads((bundle / "config.json").read_text())
    config["root"] = {"path": str(root), "readonly": not writable}
    config["process"] |= {"args": ["/bin/true"], "terminal": False}
    if limited:
        config["linux"]["resources"] |= {"memory": {"limit": 256 << 20}, "pids": {"limit": 100}}
        config["linux"]["cgroupsPath"] = "/timed"
    else:
        del config["linux"]["resources"]
        config["mounts"] = [mount for mount in config["mounts"] if mount["type"] != "cgroup"]
    (bundle / "config.json").write_text(json.dumps(config))
    return bundle


def start_time(host: Enclosure, runtime: Command, bundle: Path, runs: int) -> float:
    """The median, in milliseconds. The first run, which packs our root, is left out."""
    report, command = host.folder / "times.json", " ".join(map(str, [*runtime, "run", "--bundle", bundle, "timed"]))
    timer = [program("hyperfine"), "--shell=none", "--warmup=1", f"--runs={runs}", f"--export-json={report}"]
    output_of([*host.inside, *timer, command])
    return float(json.loads(report.read_text())["results"][0]["median"]) * 1000


def compare_starts(bench: Bench, host: Enclosure, root: Path) -> None:
    def timed(bundle: Path, runtimes: dict[str, Command]) -> dict[str, Contender]:
        def contender(name: str) -> Contender:
            measure = partial(start_time, host, runtimes[name], bundle)
            return (name != OURS and absence(partial(measure, 1))) or partial(measure, bench.size(20, 2))

        return {name: contender(name) for name in runtimes}

    ours = BIN / "solo5-nabla-oci"
    bare: dict[str, Command] = {OURS: [ours], "runc": ["runc"], "crun": ["crun", "--cgroup-manager=disabled"]}
    bare["runsc"] = ["runsc", "--ignore-cgroups", "--network=none"]
    if bench.quick:
        del bare["runsc"]
    bench.compare(
        START, "ms", timed(write_bundle(bench.scratch / "bare", root, limited=False), bare), target=START_TARGET
    )
    writable = timed(write_bundle(bench.scratch / "writable", root, limited=False, writable=True), bare)
    bench.compare(f"{START}, with a writable root", "ms", writable, target=START_TARGET)
    limited = timed(
        write_bundle(bench.scratch / "limited", root, limited=True), {OURS: [ours], "runc": ["runc"], "crun": ["crun"]}
    )
    bench.compare(f"{START}, with a cgroup's limits", "ms", limited, target=START_TARGET)


def start_nginx(host: Enclosure, runtime: str, number: int) -> str:
    """Returns its address, on podman's bridge."""
    address, core = f"10.88.0.{number}", str(min(os.sched_getaffinity(0)))
    flags = [f"--runtime-flag={flag}" for flag in RUNSC_FLAGS if runtime == "runsc"]
    options = ["--detach", f"--ip={address}", f"--cpuset-cpus={core}", *LIMITS]
    output_of(["taskset", "-c", core, *podman(host, runtime), *flags, "run", *options, "box", "nginx"])
    deadline = time.monotonic() + PATIENCE
    while not accepts(address, 80):
        if time.monotonic() > deadline:
            raise BenchmarkError(f"nginx didn't start under {runtime}")
        time.sleep(0.02)
    return address


def load_image(bench: Bench, host: Enclosure, root: Path) -> None:
    archive = write_archive(
        bench.scratch / "box.tar", "localhost/box:latest", [root, add_nginx(bench.scratch / "nginx")], []
    )
    output_of([*podman(host), "load", "--quiet", "--input", archive])


def compare_work(bench: Bench, host: Enclosure, name: str) -> None:
    def milliseconds(runtime: str) -> float:
        start, command = time.monotonic(), ["sh", "-ec", WORK[name], str(bench.size(1000, 10))]
        output_of([*podman(host, runtime), "run", "--rm", "--network=none", *LIMITS, "box", *command])
        return (time.monotonic() - start) * 1000

    ours, crun = partial(milliseconds, "solo5-nabla-oci"), partial(milliseconds, "crun")
    # The first run packs the image.
    ours()
    bench.compare(name, "ms", {OURS: ours, "crun": absence(crun) or crun})


def compare_nginx(bench: Bench, host: Enclosure) -> None:
    addresses: dict[str, str | Absent] = {OURS: start_nginx(host, "solo5-nabla-oci", 10)}
    for number, runtime in enumerate(["crun", "runsc"], 11):
        try:
            addresses[runtime] = Absent("left out by --quick") if bench.quick else start_nginx(host, runtime, number)
        except BenchmarkError as error:
            addresses[runtime] = Absent(" ".join(str(error).split()))
    page = Page(80, "/", (ROOT / "unikernels/nginx/index.html").read_bytes())

    def rate(address: str) -> float:
        return wrk(page, bench.size(2, 1), report_script(bench.scratch), ["-c32"], address).rate

    target = "at least 0.9 times crun and at least 4 times runsc"
    bench.compare(NGINX, "requests/s", contenders(addresses, rate), target=target)


def run(bench: Bench) -> None:
    if why := why_not_here() or (not shutil.which("runc") and "runc, which writes the bundle, is missing"):
        bench.compare(START, "ms", {OURS: Absent(why)})
        return
    root = busybox_root(bench.scratch / "root")
    with enclosure(bench.scratch, hybrid=False, own_network=False) as host:
        compare_starts(bench, host, root)
        load_image(bench, host, root)
        for name in filter(bench.wants, WORK):
            compare_work(bench, host, name)
        if bench.wants(NGINX):
            compare_nginx(bench, host)
