"""Measures ours and the peers in turn, and prints each figure with its spread and its ratio."""

import os
import platform
import statistics
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
BIN = BUILD / "bin"
OURS = "solo5-nabla"

Command = Sequence[str | Path]


class BenchmarkError(Exception):
    """A contender failed or gave a wrong answer, so its figure would mean nothing."""


@dataclass(frozen=True)
class Absent:
    """Stands for a peer that can't run here."""

    why: str


Contender = Callable[[], float] | Absent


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
        if not self.wants(title):
            return
        print(f"\n{title}" + (f"  [target: {target}]" if target else ""), flush=True)
        present = {name: measure for name, measure in contenders.items() if not isinstance(measure, Absent)}
        samples: dict[str, list[float]] = {name: [] for name in present}
        for _ in range(self.rounds):
            for name, measure in present.items():
                samples[name].append(measure())

        medians = {name: statistics.median(values) for name, values in samples.items()}
        first = next(iter(contenders))
        results: dict[str, dict[str, Any]] = {}
        for name, contender in contenders.items():
            if isinstance(contender, Absent):
                results[name] = {"absent": contender.why}
                print(f"  {name:<28} absent: {contender.why}")
                continue
            results[name] = {"median": medians[name], "samples": samples[name]}
            spread = f"({figure(min(samples[name]))} to {figure(max(samples[name]))})"
            line = f"  {name:<28} {figure(medians[name]):>10} {unit} {spread}"
            if name != first and first in medians and medians[name]:
                results[name]["ratio"] = medians[first] / medians[name]
                line += f"   {first} is {results[name]['ratio']:.2f} times this"
            print(line, flush=True)
        self.rows.append({"title": title, "unit": unit, "target": target, "results": results})


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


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
