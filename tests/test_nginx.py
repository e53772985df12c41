"""Debian's nginx, from its recipe, under curl and wrk."""

import filecmp
import http.server
import os
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from framework.guest import ROOT, wait_until
from framework.images import curl, on_tap, output_of, wait_for_port, wrk
from framework.process import forks, is_asleep

MORE_SERVERS = """
server {
    listen 443 ssl;
    root /srv/www;
    ssl_certificate /site/certificate.pem;
    ssl_certificate_key /site/key.pem;
}
server {
    listen 81;
    client_max_body_size 0;
    location /host/ { proxy_pass http://10.0.0.1:8000/; }
    location /self/ { proxy_pass http://localhost/; }
}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "more.conf").write_text(MORE_SERVERS)
    (folder / "medium").write_bytes(random.Random(1).randbytes(1_000_000))
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out certificate.pem"
    output_of("openssl", *request.split(), "-subj", "/CN=guest", "-addext", "subjectAltName=IP:10.0.0.2", cwd=folder)
    return folder


@pytest.fixture
def nginx(linux, tap, site):
    """Starts it at 10.0.0.2."""

    def start(*options):
        copies = {"": "/site", "more.conf": "/etc/nginx/conf.d/", "medium": "/srv/www/"}
        image = linux.from_recipe("nginx", *(f"--copy={site / name}:{path}" for name, path in copies.items()))
        process = linux.start(image, options=[*on_tap(tap()), *options])
        wait_for_port(process, "10.0.0.2", 80)
        return process

    return start


def assert_downloads(url, original, tmp_path, *options):
    curl(*options, "--output", tmp_path / "download", url)
    assert filecmp.cmp(tmp_path / "download", original, shallow=False)
    (tmp_path / "download").unlink()


def assert_stops_quietly(process):
    process.send_signal(signal.SIGTERM)
    result = process.finish()
    assert (result.status, result.stderr) == (0, "")


def test_serves_files_plainly_and_over_tls(nginx, site, tmp_path, either_way):
    process = nginx(*either_way)
    assert "Hello from nginx" in curl("http://10.0.0.2/")
    assert curl("--range", "2-8", "http://10.0.0.2/index.html") == "DOCTYPE"
    assert_downloads("http://10.0.0.2/medium", site / "medium", tmp_path)
    for version in "1.2", "1.3":
        options = ["--cacert", site / "certificate.pem", "--tls-max", version]
        assert_downloads("https://10.0.0.2/medium", site / "medium", tmp_path, *options)
    assert_stops_quietly(process)


@pytest.mark.lab
def test_serves_under_keys(nginx, site):
    """The one that `make test` has time for."""
    process = nginx("--mpk=require")
    assert "Hello from nginx" in curl("--cacert", site / "certificate.pem", "https://10.0.0.2/")
    assert_stops_quietly(process)


class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


def test_proxies_to_the_host_and_to_itself(nginx, site, tmp_path, either_way):
    process = nginx(*either_way)
    with http.server.HTTPServer(("10.0.0.1", 8000), Echo) as upstream:
        threading.Thread(target=upstream.handle_request, daemon=True).start()
        assert_downloads("http://10.0.0.2:81/host/", site / "medium", tmp_path, "--data-binary", f"@{site / 'medium'}")
    assert_downloads("http://10.0.0.2:81/self/medium", site / "medium", tmp_path)
    assert_stops_quietly(process)


def test_holds_up_under_wrk(nginx, either_way):
    process = nginx(*either_way)
    wrk("http://10.0.0.2/")
    wrk("http://10.0.0.2/", "-HConnection: close")
    if not either_way:
        wrk("https://10.0.0.2/")
        wrk("http://10.0.0.2/medium")
    assert "Hello from nginx" in curl("http://10.0.0.2/")
    process.send_signal(signal.SIGTERM)
    assert process.finish().status == 0


def test_serves_100_mb_from_a_volume_larger_than_its_memory(linux, nginx, site, tmp_path, either_way):
    (tmp_path / "pages").mkdir()
    (large := tmp_path / "pages/large").write_bytes(random.Random(2).randbytes(100_000_000))
    linux.volume("pages").parent.mkdir()
    output_of("mke2fs", "-t", "ext4", "-b", "4096", "-d", large.parent, linux.volume("pages"), "1G")
    process = nginx(*either_way, "--mem=32", "-v", "pages:/srv/www:ro")
    assert_downloads("http://10.0.0.2/large", large, tmp_path)
    # The lab emulates the cipher, too slowly for this.
    if not either_way:
        assert_downloads("https://10.0.0.2/large", large, tmp_path, "--cacert", site / "certificate.pem")
    assert_stops_quietly(process)


@pytest.fixture
def master(linux, tap, tmp_path_factory):
    """Starts it with a master and two workers, and returns once both run."""
    stock = (ROOT / "unikernels/nginx/nginx.conf").read_text().replace("master_process off", "worker_processes 2")
    stock = stock.replace("root /srv/www;", "root /srv/www; location /worker { return 200 $pid; }")
    (configuration := tmp_path_factory.getbasetemp() / "workers.conf").write_text(stock)

    def start(*options):
        image = linux.from_recipe("nginx", f"--copy={configuration}:/etc/nginx/")
        process = linux.start(image, "nginx", "-c", "/etc/nginx/workers.conf", options=[*on_tap(tap()), *options])
        wait_for_port(process, "10.0.0.2", 80)
        wait_until(lambda: len(forks(process.pid)) == 2, "the workers")
        return process

    return start


def reload(process):
    old = set(forks(process.pid))
    process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(new := set(forks(process.pid))) == 2 and not new & old, "new workers")


def test_reloads_under_load_without_a_failed_request(master, either_way):
    process = master(*either_way)
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            # A worker that is told to leave closes its idle connections, on Linux too, so the client keeps none.
            load = pool.submit(wrk, "http://10.0.0.2/", "-HConnection: close")
            while not load.done():
                reload(process)
            load.result()
    assert int(curl("http://10.0.0.2/worker")) > 3
    wrk("http://10.0.0.2/")
    assert_stops_quietly(process)


@pytest.mark.parametrize("keys", ["off", pytest.param("require", marks=pytest.mark.keys)])
def test_replaces_a_worker_that_crashes(master, keys):
    process = master(f"--mpk={keys}")
    for fate in signal.SIGABRT, signal.SIGKILL:
        for worker in forks(process.pid):
            # A kill while it held the lock would stop the guest.
            wait_until(lambda: all(map(is_asleep, forks(process.pid))), "the workers' rest")
            os.kill(worker, fate)
            wait_until(lambda worker=worker: len(set(forks(process.pid)) - {worker}) == 2, "a new worker")
            assert "Hello from nginx" in curl("http://10.0.0.2/")
    process.send_signal(signal.SIGQUIT)
    result = process.finish()
    assert (result.status, re.findall(r"exited on signal (\d+)", result.stderr)) == (0, ["6", "6", "9", "9"])
