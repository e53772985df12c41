"""Measures ours and the peers in turn, and prints each figure with its spread and its ratio."""

import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from harness.targets import is_met

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
BIN = BUILD / "bin"
OURS = "solo5-nabla"

VERDICTS = {True: "yes", False: "no", None: "not known"}

Command = Sequence[str | Path]
T = TypeVar("T")
U = TypeVar("U")


class BenchmarkError(Exception):
    """A contender failed or gave a wrong answer, so its figure would mean nothing."""


@dataclass(frozen=True)
class Absent:
    """Stands for a peer that can't run here."""

    why: str


Contender = Callable[[], float] | Absent


@dataclass(frozen=True)
class Plot:
    """How a row's figure goes with something else."""

    across: str
    # For each contender, a line of points for each sample.
    lines: Mapping[str, Sequence[Sequence[tuple[float, float]]]]


@dataclass
class Bench:
    scratch: Path
    quick: bool
    rounds: int
    only: str
    rows: list[dict[str, Any]] = field(default_factory=list)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def wants(self, title: str) -> bool:
        """Lets a benchmark skip the set-up of a row that `--only` leaves out."""
        return self.only in title

    def compare(self, title: str, unit: str, contenders: Mapping[str, Contender], *, target: str = "") -> None:
        """Each contender returns one sample. The first is ours, and each ratio is its median over a peer's."""
        if self.wants(title):
            self.record(title, unit, self.take_turns(contenders), target=target)

    def compare_closely(self, title: str, unit: str, contenders: Mapping[str, Contender], *, target: str = "") -> None:
        """For brief work, which the host's changes of pace would decide. A sample is the median of many turns."""
        if self.wants(title):
            brief = replace(self, rounds=self.size(40, 1))
            rounds = [brief.take_turns(contenders) for _ in range(self.rounds)]

            def medians(name: str) -> list[float]:
                return [statistics.median(turns) for it in rounds if not isinstance(turns := it[name], Absent)]

            samples = {name: it if isinstance(it, Absent) else medians(name) for name, it in contenders.items()}
            self.record(title, unit, samples, target=target)

    def take_turns(
        self, contenders: Mapping[str, Callable[[], T] | Absent], rounds: int | None = None
    ) -> dict[str, list[T] | Absent]:
        """Calls each contender once a round. `rounds` is a limit, for what is slow and varies little."""
        present = {name: measure for name, measure in contenders.items() if not isinstance(measure, Absent)}
        samples: dict[str, list[T]] = {name: [] for name in present}
        for _ in range(min(self.rounds, rounds or self.rounds)):
            for name, measure in present.items():
                samples[name].append(measure())
        return {name: it if isinstance(it, Absent) else samples[name] for name, it in contenders.items()}

    def record(
        self,
        title: str,
        unit: str,
        samples: Mapping[str, Sequence[float] | Absent],
        *,
        target: str = "",
        ratios: bool = True,
        plot: Plot | None = None,
        details: Mapping[str, Sequence[object] | Absent] | None = None,
    ) -> None:
        """Adds a row of samples that have been taken. `details`, one for each sample, go into the JSON alone."""
        medians = {name: None if isinstance(it, Absent) else statistics.median(it) for name, it in samples.items()}
        met = is_met(target, unit, medians)
        print(f"\n{title}" + (f"  [target: {target}; met: {VERDICTS[met]}]" if target else ""))
        first, ours = next(iter(medians.items()))
        results: dict[str, dict[str, Any]] = {}
        for name, values in samples.items():
            if isinstance(values, Absent):
                results[name] = {"absent": values.why}
                print(f"  {name:<28} absent: {values.why}")
                continue
            median = statistics.median(values)
            results[name] = {"median": median, "samples": list(values)}
            if details:
                results[name]["details"] = details[name]
            line = f"  {name:<28} {figure(median):>10} {unit} {spread(values)}"
            if ratios and name != first and ours is not None and median:
                results[name]["ratio"] = ours / median
                line += f"   {first} is {ratio(ours / median)} times this"
            print(line)
        sys.stdout.flush()
        row = {"title": title, "unit": unit, "target": target, "met": met, "results": results}
        self.rows.append(row | ({"plot": asdict(plot)} if plot else {}))


def absence(trial: Callable[[], object]) -> Absent | None:
    """Tries a peer once."""
    try:
        trial()
    except BenchmarkError as error:
        return Absent(" ".join(str(error).split()))
    return None


def each(samples: Mapping[str, list[T] | Absent], pick: Callable[[T], U]) -> dict[str, list[U] | Absent]:
    """One figure out of samples that hold several."""
    return {name: it if isinstance(it, Absent) else list(map(pick, it)) for name, it in samples.items()}


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def spread(values: Sequence[float]) -> str:
    return f"({figure(min(values))} to {figure(max(values))})" if len(values) > 1 else "(one sample)"


def ratio(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.3f}"


def output_of(command: Command, timeout: float = 120) -> str:
    """Runs a command that must succeed."""
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired as error:
        raise BenchmarkError(f"{command[0]} took more than {timeout} s") from error
    if result.returncode != 0:
        raise BenchmarkError(
            f"{command[0]} ended with {result.returncode}: {result.stdout[-500:]}{result.stderr[-500:]}"
        )
    return result.stdout


def built(path: str) -> Path:
    if not (BUILD / path).exists():
        raise BenchmarkError(f"build/{path} is missing; run `make all test-guests`")
    return BUILD / path


def upstream(path: str) -> Path | Absent:
    """A file in the built Solo5 tree that SOLO5_REF names, or the first of several."""
    tree = os.environ.get("SOLO5_REF", "").split(":")[0]
    if not tree:
        return Absent("SOLO5_REF names no built Solo5 tree")
    return Path(tree, path) if Path(tree, path).exists() else Absent(f"SOLO5_REF has no {path}")


def describe_host() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = processor["flags"].split()
    return {
        "processor": processor["model name"] + (" (virtual)" if "hypervisor" in flags else ""),
        "cores": f"{len(os.sched_getaffinity(0))} cores",
        "kernel": f"Linux {platform.release()}",
        "keys": "keys on" if "ospke" in flags else "no keys",
    }
