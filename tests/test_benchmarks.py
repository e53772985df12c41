"""Each benchmark runs at its smallest size, so that none rots. No figure is judged here."""

import itertools
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import soak
from framework.guest import ROOT
from harness import Bench, BenchmarkError
from harness.clients import Page, report_script, wrk
from harness.processes import wait_until_quiet
from harness.servers import contenders

NAMES = sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py") if "\ndef run(" in path.read_text())
LONG = {"block", "cores", "files", "layers", "linux", "nginx", "programs", "surface", "trinity", "web"}


@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.full] * (it in LONG)) for it in NAMES])
def test_benchmark_runs(tmp_path, name):
    command = [ROOT / "benchmarks/run", name, "--quick", "--json", tmp_path / "figures.json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = json.loads((tmp_path / "figures.json").read_text())["benchmarks"][name]
    assert rows
    for row in rows:
        ours = next(iter(row["results"].values()))
        assert ours.get("samples") or ours["absent"], row["title"]


def test_benchmark_that_takes_too_long_is_ended_and_the_next_runs(tmp_path):
    command = [ROOT / "benchmarks/run", "soak", "start", "--quick", "--timeout=8", "--json", tmp_path / "figures.json"]
    environment = os.environ | {"SOAK_SECONDS": "1000"}
    assert subprocess.run(command, env=environment, capture_output=True, timeout=200).returncode == 1
    report = json.loads((tmp_path / "figures.json").read_text())
    assert report["failures"] == {"soak": "it took more than 8 s; --timeout allows more"}
    assert report["benchmarks"]["start"]


def test_turn_waits_for_the_last_servers_backlog(tmp_path):
    work = "import sys, time\nprint(flush=True)\nwhile time.process_time() < 1: pass\nopen(sys.argv[1], 'w')\ninput()"
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", work, tmp_path / "done"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        with pytest.raises(BenchmarkError, match="still busy"):
            wait_until_quiet(patience=0.05)
        assert contenders({"next": "address"}, lambda _: (tmp_path / "done").exists())["next"]()
        server.communicate(b"\n")


def test_wrong_bytes_under_load_fail_the_run(tmp_path):
    class Handler(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", 4096

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "4")
            self.end_headers()
            self.wfile.write(b"evil" if self.path == "/flaky" and next(served) % 50 == 0 else b"good")

        def log_message(self, *_):
            pass

    served = itertools.count(1)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def rate(path):
            return wrk(Page(server.server_port, path, b"good"), 1, report_script(tmp_path), ["-c2"], "127.0.0.1").rate

        try:
            assert rate("/") > 0
            with pytest.raises(BenchmarkError, match="wrong bytes"):
                rate("/flaky")
        finally:
            server.shutdown()


def test_soak_sees_a_small_process_grow_beside_a_large_one(tmp_path):
    def judge(leak):
        samples = [(at, {"guest": 50_000, "reconnector": 32 + leak * at}) for at in range(60)]
        soak.record_growth(Bench(tmp_path, quick=False, rounds=1, only=""), "memory", "kB", samples, 1.02)

    judge(0)
    with pytest.raises(BenchmarkError, match="memory of reconnector grew"):
        judge(1)
