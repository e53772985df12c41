"""Each benchmark runs at its smallest size, so that none rots. No figure is judged here."""

import json
import subprocess

import pytest
from framework.guest import ROOT

NAMES = sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py") if "\ndef run(" in path.read_text())


@pytest.mark.parametrize("name", NAMES)
def test_benchmark_runs(tmp_path, name):
    command = [ROOT / "benchmarks/run", name, "--quick", "--json", tmp_path / "figures.json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = json.loads((tmp_path / "figures.json").read_text())["benchmarks"][name]
    assert rows
    for row in rows:
        ours = next(iter(row["results"].values()))
        assert ours.get("samples") or ours["absent"], row["title"]
