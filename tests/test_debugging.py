"""A guest is debugged as any process is."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from framework.guest import BIN, PATIENCE, ROOT, image

RUN = [BIN / "solo5-nabla", "run"]
SOURCE = (ROOT / "tests/guests/fault.c").read_text().splitlines()
LINE = 1 + next(number for number, text in enumerate(SOURCE) if "the line of the fault" in text)
BACKTRACE = rf"store \(.*\) at \S*fault.c:{LINE}\n#\d .* in solo5_app_main \(.*\) at \S*fault.c:\d+\n"
each_kind = pytest.mark.parametrize("name", ["fault.nabla", "fault.spt"])


def gdb(*commands, on):
    steps = [word for command in ("set breakpoint pending on", *commands) for word in ("-ex", command)]
    return subprocess.run(
        ["gdb", "-nx", "-batch", *steps, *on], capture_output=True, text=True, timeout=PATIENCE
    ).stdout


def explain(report, *words):
    return subprocess.run([BIN / "solo5-nabla", "explain", *words], input=report, capture_output=True, timeout=PATIENCE)


@each_kind
def test_gdb_stops_at_a_guest_function(name):
    seen = gdb("break store", "run", "backtrace", on=["--args", *RUN, image(name), "write", "8"])
    assert "Breakpoint 1, store" in seen
    assert re.search(BACKTRACE, seen)


def test_gdb_stops_in_an_hvt_image():
    seen = gdb(
        "handle SIGSEGV nostop noprint",
        "break clocks",
        "run",
        "backtrace",
        on=["--args", *RUN, image("tour-abi1.hvt"), "clocks"],
    )
    assert re.search(r"#0 .*clocks \(\) at \S*tour.c:\d+\n#1 .*solo5_app_main", seen)


@pytest.mark.parametrize("name", ["tour.nabla", "tour.spt", "tour.hvt"])
def test_gdb_attaches_and_unwinds_through_the_gate(guest, name):
    process = guest.start(name, "idle")
    process.expect("ready")
    assert re.search(r"solo5_app_main \(.*\) at \S*tour.c:\d+", gdb("backtrace", on=["-p", str(process.pid)]))
    assert process.poll() is None


@pytest.mark.parametrize("name", ["tour.nabla", "tour.spt"])
def test_perf_names_guest_functions(guest, tmp_path, name):
    data = tmp_path / "perf.data"
    record = ["perf", "record", "--event=cpu-clock:u", "--no-buildid-cache", f"--output={data}"]
    probe = subprocess.run([*record, "true"], capture_output=True, text=True)
    if probe.returncode != 0:
        pytest.skip(f"perf can't record on this host: {probe.stderr.strip()[:200]}")
    assert guest.run(name, "repeat-clock", 20_000_000, command=[*record, *RUN]).status == 0
    report = subprocess.run(["perf", "report", "--stdio", f"--input={data}"], capture_output=True, text=True).stdout
    assert re.search(rf"{name} +\[\.\] (solo5_clock_monotonic|read_clock)", report)


@each_kind
@pytest.mark.parametrize(("line", "status"), [("write 8", 139), ("syscall 39", 159)])
def test_core_dump_opens_in_gdb(guest, tmp_path, name, line, status):
    pattern = Path("/proc/sys/kernel/core_pattern").read_text().strip()
    if pattern[0] in "|/@":
        pytest.skip(f"this host sends core dumps elsewhere: {pattern}")
    assert guest.run(name, line, options=["--mem=16", f"--dumpcore={tmp_path}/dumps"]).status == status
    (dump,) = (tmp_path / "dumps").iterdir()
    seen = gdb("backtrace", on=[image(name), dump])
    assert re.search(BACKTRACE if status == 139 else r"#1 .*solo5_app_main \(.*\) at \S*fault.c:\d+", seen)


def test_dump_folder_that_cant_be_used_is_refused(guest, tmp_path):
    result = guest.run("tour", options=[f"--dumpcore={tmp_path}/no/such"])
    assert result.status == 1
    assert "can't dump core in" in result.stderr


@each_kind
def test_explain_gives_function_file_and_line(guest, name):
    result = explain(guest.run(name, "write 8").stderr.encode())
    assert re.fullmatch(
        rf"guest fault: write to unmapped memory\n  in store at .*fault.c:{LINE}\n", result.stdout.decode()
    )


def test_explain_reads_a_report_as_logs_and_editors_leave_it(guest, tmp_path):
    copy = Path(shutil.copy(image("fault"), tmp_path / "an image: é.nabla"))
    report = guest.run(copy, "write 8").stderr
    clean = explain(report.encode()).stdout
    assert b"in store at" in clean
    logged = "".join(f"Dec 25 10:00:00 host guest[7]: {line}\r\n" for line in report.splitlines())
    earlier = guest.run("fault", "illegal").stderr
    for variant in (logged, f"\ufeff{report}", f"noise\n{earlier}{report}more noise"):
        assert explain(variant.encode()).stdout == clean
    (tmp_path / "report").write_bytes(b"\xff\xfe\n" + report.encode())
    assert explain(b"", tmp_path / "report").stdout == clean


def test_explain_takes_symbols_from_another_copy(guest, tmp_path):
    subprocess.run(["strip", "-o", tmp_path / "stripped", image("fault")], check=True)
    report = guest.run(tmp_path / "stripped", "write 8").stderr.encode()
    assert b"has no symbol" in explain(report).stderr
    assert b"in store at" in explain(report, f"--image={image('fault')}").stdout
    (tmp_path / "stripped").unlink()
    assert b"--image=FILE" in explain(report).stderr


def test_explain_says_when_there_is_nothing_to_explain(guest):
    for report, cause in [
        ("", b"found no fault report"),
        (guest.run("fault", "run-heap").stderr, b"not in the guest's code"),
    ]:
        result = explain(report.encode())
        assert (result.returncode, result.stdout) == (1, b"")
        assert cause in result.stderr
