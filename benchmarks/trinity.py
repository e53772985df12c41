"""The kernel functions that trinity reaches under each filter. It runs in the lab alone; see docs/isolation.md."""

import bisect
from typing import Any

from harness import Absent, Bench, BenchmarkError, Plot, each, upstream
from harness.servers import program
from isolation import filters, fuzz, lab, scene, sealed

ALLOWED, PODMAN, DENIED = "everything allowed", "podman's default", "everything denied"
NABLA = "nabla"
TARGETS = {False: f"at most 0.03 times {ALLOWED}", True: f"under {scene.SPT}"}

Runs = dict[str, list[dict[str, Any]] | Absent]


def curve(first_calls: list[int], calls: int) -> list[tuple[float, float]]:
    return [(at, bisect.bisect_right(first_calls, at)) for at in range(0, calls + 1, calls // 50)]


def record(bench: Bench, runs: Runs, ours: list[str], calls: int, *, aimed: bool) -> None:
    mode = "aimed" if aimed else "random"
    functions = each(runs, lambda run: len(run["first_calls"]))
    present = {name: it for name, it in runs.items() if not isinstance(it, Absent)}
    plot = Plot("calls", {name: [curve(run["first_calls"], calls) for run in it] for name, it in present.items()})
    for name in ours:
        peers = [ALLOWED, PODMAN, scene.SPT, DENIED] if name == NABLA else [ALLOWED]
        bench.record(
            f"{name}, {mode} calls",
            "functions",
            {it: functions[it] for it in (name, *peers)},
            target=TARGETS[aimed] if name == NABLA else "",
            plot=plot if name == NABLA else None,
            details=each(runs, lambda run: run["reached"]) if name == NABLA else None,
        )
    passed = each(runs, lambda run: run["passed"])
    bench.record(f"of {calls:,} {mode} calls, those that passed the filter", "calls", passed, ratios=False)


def run(bench: Bench) -> None:
    policies = sealed.our_policies()
    ours = [name for name in dict.fromkeys([NABLA, *policies]) if bench.wants(f"{name}, random calls, aimed calls")]
    if not ours:
        return
    program("trinity")
    spt = upstream("tenders/spt/solo5-spt")
    ours = ours[: bench.size(len(ours), 1)]
    lists = [*ours, *([scene.SPT] if NABLA in ours else [])]
    others = {ALLOWED: filters.ALLOW_ALL, PODMAN: filters.podman_default(), DENIED: filters.DENY_ALL}
    runs = [*(([name], True) for name in reversed(lists)), ([*lists, DENIED], False), ([ALLOWED], False)]
    if NABLA in ours and not bench.quick:
        runs.append(([PODMAN], False))
    cast = scene.Cast(policies, None if isinstance(spt, Absent) else spt.absolute(), with_linux=ours != [NABLA])
    job = fuzz.Job(cast, others, runs, seeds=list(range(1, min(bench.rounds, 3) + 1)), calls=bench.size(10_000, 100))

    lab.compile_c("trinity_shim.c", bench.scratch / "trinity_shim.so", "-shared", "-fPIC")
    if cast.with_linux:
        scene.build_image(bench.scratch)
    results = lab.in_lab("fuzz", bench.scratch, job)

    if any(it["passed"] for it in results if it["filter"] == DENIED):
        raise BenchmarkError("the trace was misread: a call seems to have passed a filter that denies everything")

    def results_of(name: str, aimed: bool) -> list[dict[str, Any]] | Absent:
        # Trinity's own descriptors and addresses are real ones, for a filter that doesn't test them.
        if found := [it for it in results if it["filter"] == name and (name in others or it["aimed"] == aimed)]:
            return found
        if name in ours:
            return Absent("isolation/scene.py starts no process under it")
        return spt if name == scene.SPT and isinstance(spt, Absent) else Absent("left out of this run")

    for aimed in (False, True):
        runs_by_name = {name: results_of(name, aimed) for name in (*ours, scene.SPT, *others)}
        record(bench, runs_by_name, ours, job.calls, aimed=aimed)
