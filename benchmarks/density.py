"""What each of many idle guests costs, with the kernel's memory, and whether the last starts as fast as the first."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import start
from harness import BIN, OURS, Absent, Bench, Plot, built, each, upstream
from harness.fleet import Cost, Greeters, Nginxes, prepare_nginx


def last_ones(count: int) -> int:
    return min(count, max(10, count // 10))


def touch_memory(instances: int) -> None:
    """A hypervisor backs a page when it is first used, which would slow whichever instances came to need new ones."""
    _ = b"x" * (min(6 * instances, 600) << 20)


@dataclass(frozen=True)
class Growth:
    # Of each instance, in milliseconds.
    starts: list[float]
    # By the number of instances.
    costs: dict[int, Cost]

    def start_at(self, count: int) -> float:
        return statistics.median(self.starts[:count][-last_ones(count) :])

    def curve(self) -> list[tuple[float, float]]:
        step = max(1, len(self.starts) // 50)
        return [(at + step, statistics.median(self.starts[at : at + step])) for at in range(0, len(self.starts), step)]


def grow(make_fleet: Callable[[], Greeters | Nginxes], counts: list[int]) -> Growth:
    growth = Growth([], {})
    with make_fleet() as fleet:
        for count in counts:
            while len(growth.starts) < count:
                if count - len(growth.starts) == last_ones(count):
                    touch_memory(last_ones(count))
                growth.starts.append(fleet.add() * 1000)
            growth.costs[count] = fleet.cost()
    return growth


def record(
    bench: Bench, what: str, event: str, samples: Mapping[str, list[Growth] | Absent], counts: list[int]
) -> None:
    present = {name: it for name, it in samples.items() if not isinstance(it, Absent)}
    plot = Plot("instances", {name: [growth.curve() for growth in it] for name, it in present.items()})

    def at(count: int) -> None:
        title = f"{count:,} {what}"
        total = each(samples, lambda it: it.costs[count].mapped + it.costs[count].kernel)
        bench.record(f"{title}: memory for each, the kernel's included", "kB", total)
        if count == counts[-1]:
            bench.record(f"{title}: the kernel's part of that", "kB", each(samples, lambda it: it.costs[count].kernel))
        starts = each(samples, lambda it: it.start_at(count))
        bench.record(
            f"{title}: the last ones' start to {event}", "ms", starts, plot=plot if count == counts[-1] else None
        )

    for count in counts:
        at(count)
    last = counts[:3][-1]
    ends = {OURS: last, "the first ten": counts[0]}
    starts = {name: [growth.start_at(count) for growth in present[OURS]] for name, count in ends.items()}
    title = f"{last:,} {what}: the last ones' start beside the first ones'"
    bench.record(title, "ms", starts, target="at most 1.2 times the first ten")


def run(bench: Bench) -> None:
    def compare(
        what: str, event: str, fleets: Mapping[str, Callable[[], Greeters | Nginxes] | Absent], counts: list[int]
    ) -> None:
        contenders = {name: it if isinstance(it, Absent) else partial(grow, it, counts) for name, it in fleets.items()}
        record(bench, what, event, bench.take_turns(contenders, rounds=3), counts)

    counts, settle = [2, 3] if bench.quick else [10, 100, 1000], not bench.quick
    if bench.wants("idle hellos"):
        spt = upstream("tenders/spt/solo5-spt")
        greeters = partial(Greeters, settle=settle)
        hellos: dict[str, Callable[[], Greeters] | Absent] = {
            OURS: partial(greeters, [BIN / "solo5-nabla", "run", built("tests/tour.nabla"), "idle"]),
            "solo5-spt": spt if isinstance(spt, Absent) else partial(greeters, [spt, built("tests/tour.spt"), "idle"]),
            "static native program": partial(greeters, [start.build_native(bench.scratch), "idle"]),
        }
        compare("idle hellos", "first output", hellos, counts if bench.quick else [*counts, 5000])
    if bench.wants("idle nginx servers"):
        prepare_nginx(folder := bench.scratch / "nginx")
        servers = {way: partial(Nginxes, way, folder, settle=settle) for way in (OURS, "native")}
        compare("idle nginx servers", "first reply", servers, counts)
