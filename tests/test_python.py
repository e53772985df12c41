"""Debian's python3, from its recipe."""

import json
import signal
import sqlite3
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from framework.guest import PATIENCE
from framework.images import assert_volume_is_clean, on_tap, output_of, read_from_volume

# Each thread spins, so it gives way only when it is preempted or hands over the interpreter's lock.
TOGETHER = """
import asyncio, hashlib, os, ssl, threading

async def shout(reader, writer):
    writer.write((await reader.readexactly(300_000)).upper())
    await writer.drain()
    writer.close()

async def call(port, context):
    reader, writer = await asyncio.open_connection("localhost", port, ssl=context)
    writer.write(b"a" * 300_000)
    return await reader.read() == b"A" * 300_000

def spin(stop):
    while not stop.is_set():
        hashlib.sha256(bytes(100_000))
    return True

async def main():
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain("/both.pem")
    server = await asyncio.start_server(shout, "localhost", 4433, ssl=serving)
    stop, trusting = threading.Event(), ssl.create_default_context(cafile="/both.pem")
    spinning = asyncio.gather(*(asyncio.to_thread(spin, stop) for _ in range(2)))
    print(await asyncio.gather(*(call(4433, trusting) for _ in range(3))))
    stop.set()
    print(await spinning)

with open("/both.pem", "w") as file:
    file.write(os.environ["PEM"])
asyncio.run(main())
"""


def visit(path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://10.0.0.2:8080{path}", timeout=PATIENCE) as reply:
        return json.load(reply)["visits"]


def test_tornado_keeps_its_counts_in_sqlite_on_a_volume(linux, tap, tmp_path, either_way):
    options = [*on_tap(tap()), "-v", "data:/data:size=64M", *either_way]
    process = linux.start(linux.from_recipe("python"), options=options)
    process.expect("listening")
    with ThreadPoolExecutor(8) as clients:
        assert sorted(clients.map(visit, ["/a"] * 40)) == list(range(1, 41))
    process.kill()
    process.finish()

    process = linux.start(linux.from_recipe("python"), options=options)
    process.expect("listening")
    assert (visit("/a"), visit("/b")) == (41, 1)
    process.send_signal(signal.SIGTERM)
    result = process.finish()
    assert (result.status, result.stderr) == (0, "")

    assert_volume_is_clean(linux.volume("data"))
    for name in "visits.db", "visits.db-wal":
        (tmp_path / name).write_bytes(read_from_volume(linux.volume("data"), name))
    with closing(sqlite3.connect(tmp_path / "visits.db")) as database:
        assert dict(database.execute("SELECT * FROM visits")) == {"/a": 41, "/b": 1}


def test_asyncio_speaks_tls_while_threads_spin(linux, either_way):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -subj /CN=localhost"
    options = ["-e", "PEM=" + output_of("openssl", *request.split()), *either_way]
    result = linux.run(linux.from_recipe("python"), "python3", "-c", TOGETHER, options=options)
    assert (result.status, result.stdout, result.stderr) == (0, "[True, True, True]\n[True, True]\n", "")


PROCESSES = """
import multiprocessing, os, subprocess, sys

def count(total):
    for _ in range(200):
        with total.get_lock():
            total.value += 1

if __name__ == "__main__":
    shout = [sys.executable, "-c", "import sys; print(input().upper()); sys.exit(3)"]
    result = subprocess.run(shout, input="hello", capture_output=True, text=True)
    print(result.returncode, result.stdout, end="")
    for method in "fork", "spawn", "forkserver":
        context = multiprocessing.get_context(method)
        with context.Pool(2) as pool:
            sizes = pool.map(len, [bytes(size * 10_000) for size in range(20)])
        total = context.Value("i")
        counters = [context.Process(target=count, args=[total]) for _ in range(2)]
        [counter.start() for counter in counters]
        [counter.join() for counter in counters]
        print(method, sum(sizes), total.value)
"""


def test_subprocess_and_multiprocessing(linux, either_way):
    start = "import os, sys; open('/main.py', 'w').write(sys.argv[1]); os.execlp('python3', 'python3', '/main.py')"
    result = linux.run(linux.from_recipe("python"), "python3", "-c", start, PROCESSES, options=either_way)
    expected = "3 HELLO\n" + "".join(f"{method} 1900000 400\n" for method in ("fork", "spawn", "forkserver"))
    assert (result.status, result.stdout, result.stderr) == (0, expected, "")
