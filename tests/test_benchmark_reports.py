"""What is made of samples: verdicts, the page, and the manual's tables."""

import itertools
import json
import subprocess
from xml.etree import ElementTree

import pytest
from framework.guest import ROOT
from harness import OURS, Absent, Bench, Plot, page
from harness.targets import is_met

MEDIANS = {OURS: 1200, "native": 1000, "fio, libaio": 400, "runsc": None}


@pytest.mark.parametrize(
    ("target", "verdict"),
    [
        ("at least native", True),
        ("at most native", False),
        ("at least 1.3 times native", False),
        ("at least 3 times fio, libaio", True),
        ("at most 1,200 µs", True),
        ("under 1,200 µs", False),
        ("under 201 µs more than native", True),
        ("under 200 µs more than native", False),
        ("at least native and at most fio, libaio", False),
        ("at least native and at least runsc", None),
        ("at most native and at least runsc", False),
        ("", None),
    ],
)
def test_target_is_judged(target, verdict):
    assert is_met(target, "µs", MEDIANS) is verdict


@pytest.mark.parametrize("target", ["fast", "at least crun", "under 5 ms", "2 times native"])
def test_target_that_cannot_be_judged_is_refused(target):
    with pytest.raises(ValueError, match="can't read the target"):
        is_met(target, "µs", MEDIANS)


@pytest.fixture
def report(tmp_path):
    bench = Bench(tmp_path, quick=False, rounds=3, only="")
    samples = {OURS: [30, 10, 20], "native": [40, 40, 40], "runsc": Absent("<script>")}
    plot = Plot("calls", {OURS: [[(0, 0), (10, 20)]]})
    bench.record("a | b", "ms", samples, target="at most 0.4 times native", plot=plot)
    about = {"host": {"processor": "Z80"}, "quick": False, "only": "", "failures": {}}
    return about | {"benchmarks": {"one": bench.rows}, "commands": {"one": "benchmarks/run one"}}


def test_contenders_take_turns(tmp_path):
    order = []
    contenders = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    assert Bench(tmp_path, quick=False, rounds=2, only="").take_turns(contenders) == {"a": [1, 3], "b": [2, 4]}


def test_brief_work_takes_many_turns_for_each_sample(tmp_path):
    clock, bench = itertools.count(), Bench(tmp_path, quick=False, rounds=2, only="")
    bench.compare_closely("brief", "ms", {"a": clock.__next__, "b": clock.__next__, "c": Absent("no")})
    results = bench.rows[0]["results"]
    assert (results["a"]["samples"], results["b"]["samples"], results["c"]) == ([39, 119], [40, 120], {"absent": "no"})


def test_page_gives_spread_command_and_hardware(report):
    html = page.render(report)
    for part in ("20 ms (10 to 30)", "× 0.50", "benchmarks/run one", "Z80", "0 of 1 targets", "absent: &lt;script"):
        assert part in html
    assert "<script" not in html


def publish(folder, report):
    (folder / "figures.json").write_text(json.dumps(report))
    command = [ROOT / "benchmarks/publish", "--docs", folder, folder / "figures.json"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("old", ["", "\n| old |\n|---|\n"])
def test_publishing_replaces_only_the_table(tmp_path, report, old):
    rest = "\nWords.\n\n<!-- figures: two -->\n\n| kept |\n\n<!-- plot: curve.svg a | b -->\n"
    (manual := tmp_path / "page.md").write_text("# Page\n\n<!-- figures: one -->\n" + old + rest)
    for _ in range(2):
        assert publish(tmp_path, report).returncode == 0
        assert manual.read_text() == (
            "# Page\n\n<!-- figures: one -->\n\n"
            "| Work | Ours | Peers (our figure over theirs) | Target | Met |\n|---|---|---|---|---|\n"
            "| a \\| b | 20 ms (10 to 30) | native 40 (**0.50**); runsc absent | at most 0.4 times native | no |\n"
            + rest
            + "![a | b](curve.svg)\n"
        )
    assert ElementTree.parse(tmp_path / "curve.svg").find("{*}polyline") is not None


@pytest.mark.parametrize("flaw", [{"quick": True}, {"only": "a"}, {"failures": {"one": "a wrong reply"}}])
def test_figures_that_mean_nothing_stay_out_of_the_manual(tmp_path, report, flaw):
    (manual := tmp_path / "page.md").write_text("<!-- figures: one -->\n")
    assert "benchmarks/publish: " in publish(tmp_path, report | flaw).stderr
    assert manual.read_text() == "<!-- figures: one -->\n"
