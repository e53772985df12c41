"""Debian's node, from its recipe."""

import hashlib
import json
import random
import signal

from framework.guest import ROOT
from framework.images import curl, on_tap, wrk

# Loads from beyond a WebAssembly memory of one page, which only a guard page catches.
OUT_OF_BOUNDS = """
const code = "0061736d0100000001060160017f017f030201000503010001070801046c6f616400000a0901070020002802000b";
const { load } = new WebAssembly.Instance(new WebAssembly.Module(Buffer.from(code, "hex"))).exports;
try { load(70000); } catch (error) { console.log(load(0), error.message); }
"""


def test_express_serves_and_stops(linux, tap, tmp_path, either_way):
    process = linux.start(linux.from_recipe("node"), options=[*on_tap(tap()), *either_way])
    process.expect("listening")
    assert curl("http://10.0.0.2:8080/").startswith("Hello from node v")
    assert curl("http://10.0.0.2:8080/source/server.js") == (ROOT / "unikernels/node/server.js").read_text()
    (tmp_path / "body").write_bytes(body := random.Random(1).randbytes(2_000_000))
    reply = curl("--data-binary", f"@{tmp_path / 'body'}", "http://10.0.0.2:8080/sha256")
    assert json.loads(reply) == {"sha256": hashlib.sha256(body).hexdigest()}
    wrk("http://10.0.0.2:8080/")
    process.send_signal(signal.SIGTERM)
    result = process.finish()
    assert result.status == 0, result.stderr


def test_compiled_webassembly_is_stopped_at_its_bounds(linux):
    result = linux.run(linux.from_recipe("node"), "node", "-e", OUT_OF_BOUNDS)
    assert result.stdout == "0 memory access out of bounds\n", result.stderr
