"""The OCaml web server, with real tar and real curl."""

import contextlib
import gzip
import hashlib
import io
import os
import random
import socket
import struct
import subprocess
import tarfile
from urllib.parse import quote

import pytest
from framework.guest import PATIENCE

LARGE = random.Random(1).randbytes(6_000_001)
LONG_NAME = "/".join(["a-long-folder-name"] * 8) + "/page.txt"
ODD_NAMES = ["with space.txt", "été.txt", "100%.txt", "a+b&c=d;e.txt", "what?.txt", "#hash.txt", "back\\slash.txt"]
FILES = {
    "index.html": b"<h1>home</h1>",
    "docs/index.html": b"<h1>docs</h1>",
    "my docs?/index.html": b"mine",
    "style/site.css": b"h1 {}",
    "empty.txt": b"",
    "sector.bin": b"s" * 512,
    "medium.bin": LARGE[:100_000],
    "large.bin": LARGE,
    LONG_NAME: b"deep",
} | {name: name.encode() for name in ODD_NAMES}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    for name, content in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    os.link(root / LONG_NAME, root / "hard.txt")
    links = {"latest": "docs", "docs/up.css": "../style/site.css", "loop": "loop", "outside": "../../etc/passwd"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    return root


def pack(folder, archive, *options):
    subprocess.run(["tar", "-cf", archive, *options, "-C", folder, "."], check=True)
    return archive


@pytest.fixture(scope="module")
def site(folder, tmp_path_factory):
    return pack(folder, tmp_path_factory.mktemp("archive") / "site.tar")


class Web:
    def __init__(self, guest, tap):
        self.guests, self.tap, self.port = guest, tap, 80

    def start(self, archive, *arguments, options=()):
        devices = [f"--net:service={self.tap.name}", f"--block:storage={archive}", "--block-read-only:storage"]
        return self.guests.start("web", *arguments, options=["--mem=32", *devices, *options])

    def serve(self, archive, *arguments, options=()):
        self.process = self.start(archive, *arguments, options=options)
        self.process.expect("web: serving")
        return self

    def curl(self, *arguments):
        urls = [f"http://{self.tap.guest}:{self.port}{word}" if word.startswith("/") else word for word in arguments]
        command = [
            "curl",
            "--disable",
            "--no-progress-meter",
            "--noproxy",
            "*",
            "--path-as-is",
            "--max-time",
            str(PATIENCE),
            *urls,
        ]
        return subprocess.check_output(command)

    def get(self, path, *options):
        body, _, status = self.curl("--write-out", "\n%{http_code}", *options, path).rpartition(b"\n")
        return int(status), body

    def connect(self):
        return socket.create_connection((self.tap.guest, self.port), timeout=PATIENCE)

    def exchange(self, request):
        with self.connect() as connection:
            connection.sendall(request)
            connection.shutdown(socket.SHUT_WR)
            return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@pytest.fixture
def web(guest, tap):
    return Web(guest, tap())


@pytest.fixture
def server(web, site):
    return web.serve(site)


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar"])
def test_serves_every_file_of_each_kind_of_archive(web, folder, tmp_path, format):
    # ustar has no room for a long link's target.
    web.serve(pack(folder, tmp_path / "site.tar", f"--format={format}", *["--hard-dereference"] * (format == "ustar")))
    for name, content in (FILES | {"hard.txt": b"deep"}).items():
        assert web.get("/" + quote(name)) == (200, content), name


def test_serves_from_a_disk_of_large_sectors(web, folder, tmp_path):
    web.serve(pack(folder, tmp_path / "site.tar", "--blocking-factor=8"), options=["--block-sector-size:storage=4096"])
    assert web.get("/large.bin") == (200, LARGE)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_finds_what_follows_a_file_of_9_gib(web, tmp_path, format):
    huge, small = tarfile.TarInfo("huge"), tarfile.TarInfo("unlisted/after")
    huge.size, small.size = 9 << 30, 5
    with open(tmp_path / "site.tar", "wb") as archive:
        archive.write(huge.tobuf(format))
        archive.seek(huge.size, os.SEEK_CUR)
        archive.write(small.tobuf(format) + b"found".ljust(512, b"\0"))
    web.serve(tmp_path / "site.tar")
    assert web.get("/unlisted/after") == (200, b"found")
    assert f"content-length: {9 << 30}\r\n".encode() in web.curl("--head", "/huge")


def test_odd_paths_stay_inside_the_site(server):
    home, docs, css = FILES["index.html"], FILES["docs/index.html"], FILES["style/site.css"]
    found = {"/": home, "/?a=b": home, "/docs/": docs, "//docs//index.html": docs, "/latest/": docs}
    found |= {"/../../index.html": home, "/docs/%2e%2e/./style/site.css": css, "/latest/up.css": css}
    for path, content in found.items():
        assert server.get(path) == (200, content), path
    absent = ["/nothing", "/style/", "/index.html/", "/loop", "/outside", "/../etc/passwd", "/%00", "/%zz", "/%"]
    for path in [*absent, "/<script>", "/" + "a/" * 15_000]:
        assert server.get(path) == (404, b"404 Not Found\n"), path


def test_folder_without_a_slash_redirects_on_this_host(server):
    for path, location in {"/docs?a=b": "/docs/?a=b", "//docs": "/docs/", "/my%20docs%3F": "/my%20docs%3F/"}.items():
        assert f"location: {location}\r\n".encode() in server.curl("--include", path)
    assert server.get("/my%20docs%3F", "--location") == (200, b"mine")


def test_head_has_the_headers_and_no_body(server):
    head, _, body = server.exchange(b"HEAD /style/site.css HTTP/1.1\r\n\r\n").partition(b"\r\n\r\n")
    assert sorted(head.split(b"\r\n")) == [b"HTTP/1.1 200 OK", b"content-length: 5", b"content-type: text/css"]
    assert body == b""


def test_connection_is_kept_alive(server):
    output = server.curl("--write-out", "|%{num_connects}|", "/", "/nothing", "/docs/")
    assert output == b"<h1>home</h1>|1|404 Not Found\n|0|<h1>docs</h1>|0|"


def test_pipelined_requests_are_all_answered_after_a_refused_upload(server):
    upload = b"POST / HTTP/1.1\r\nContent-Length: 100000\r\n\r\n" + bytes(100_000)
    replies = server.exchange(upload + b"GET / HTTP/1.1\r\n\r\n" * 500)
    assert replies.startswith(b"HTTP/1.1 405")
    assert replies.count(FILES["index.html"]) == 500


def test_http_1_0_ends_the_connection(server):
    with server.connect() as connection:
        connection.sendall(b"GET / HTTP/1.0\n\n")
        assert connection.makefile("rb").read().endswith(FILES["index.html"])


def test_bad_requests_are_refused_and_do_no_harm(server):
    assert server.exchange(b"hello\r\n\r\n").startswith(b"HTTP/1.1 400")
    for headers in [b"a: b\r\n" * 256, b"a: " + b"b" * 33_000]:
        assert server.exchange(b"GET / HTTP/1.1\r\n" + headers + b"\r\n").startswith(b"HTTP/1.1 431")
    generator = random.Random(2)
    pieces = [
        b"GET ",
        b"POST ",
        b"/",
        b"%",
        b"..",
        b" HTTP/1.1",
        b"\r\n",
        b"\n",
        b"\0",
        b"\xff",
        b"http://[",
        b"-5",
        b"9" * 30,
    ]
    pieces += [b"POST / HTTP/1.1\r\nContent-Length: ", b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"]
    for _ in range(500):
        request = b"".join(generator.choices(pieces, k=generator.randint(1, 12)))
        assert server.exchange(request).startswith(b"HTTP/1.1 "), request
    assert server.get("/") == (200, FILES["index.html"])


def test_stalled_and_vanished_clients_hold_up_nobody(server):
    with server.connect() as silent, server.connect() as stalled:
        silent.sendall(b"GET /")
        stalled.sendall(b"GET /large.bin HTTP/1.1\r\n\r\n")
        # More than it has places for, so a place that isn't given back shows.
        for _ in range(300):
            with server.connect() as vanishing:
                vanishing.sendall(b"GET /large.bin HTTP/1.1\r\n\r\n")
                assert vanishing.recv(8) == b"HTTP/1.1"
                vanishing.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert server.get("/large.bin") == (200, LARGE)


@pytest.mark.full
def test_silent_client_is_dropped(server):
    with server.connect() as silent:
        assert silent.recv(1) == b""


def test_many_clients_fetch_far_more_than_its_memory(web, site, tmp_path, monkeypatch):
    web.serve(site)
    monkeypatch.chdir(tmp_path)
    web.curl(
        "--fail-early", "-Z", "--parallel-immediate", "--parallel-max", "40", "--output", "#1", "/medium.bin?[1-1500]"
    )
    digests = [hashlib.md5(file.read_bytes()).digest() for file in tmp_path.iterdir()]
    assert digests == [hashlib.md5(FILES["medium.bin"]).digest()] * 1500


def test_many_clients_with_the_longest_requests_fit_its_memory(server):
    heads = [
        b"GET / HTTP/1.1\r\n" + b"".join(b"%0120x:\n" % n for n in range(254)),
        b"GET /" + b"a/" * 16_000 + b" HTTP/1.1\n",
    ]
    for head in heads * 3:
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(server.connect()) for _ in range(40)]
            for client in clients:
                client.sendall(head)
            for client in clients:
                client.sendall(b"\r\n")
            assert {client.recv(12) for client in clients} <= {b"HTTP/1.1 200", b"HTTP/1.1 404"}


def test_address_and_port_are_options(web, site):
    web.tap.guest, web.port = "10.0.0.77", 8080
    assert web.serve(site, "--ipv4=10.0.0.77/24", "--port=8080").get("/") == (200, FILES["index.html"])


def test_bad_option_gets_one_line(web, site):
    result = web.start(site, "--port=none").finish()
    assert (result.status, result.stdout) == (1, 'web: "--port=none": expected a port from 1 to 65535\n')


def small_archive(**pax_headers):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.PAX_FORMAT) as archive:
        member = tarfile.TarInfo("file")
        member.size, member.pax_headers = 2000, pax_headers
        archive.addfile(member, io.BytesIO(bytes(2000)))
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(small_archive(), mtime=0).ljust(512, b"\0"), "at byte 0 of the disk, there is no tar header"),
        (small_archive()[:1024], "a file is cut short"),
        (small_archive(size="-1"), "a number is garbled"),
        (small_archive(**{"GNU.sparse.major": "1"}), "a file is stored as sparse"),
    ],
    ids=["compressed", "truncated", "garbled", "sparse"],
)
def test_bad_archive_gets_one_line(web, tmp_path, content, cause):
    (tmp_path / "site.tar").write_bytes(content)
    result = web.start(tmp_path / "site.tar").finish()
    assert (result.status, result.stdout.count("\n")) == (1, 1)
    assert cause in result.stdout


def test_damaged_archive_is_served_or_refused_but_never_crashes(web, tmp_path):
    generator = random.Random(3)
    outcomes = set()
    for _ in range(60):
        content = bytearray(small_archive(path="a/b", linkpath="c", size="2000"))
        # The two headers' sizes and kinds, and the pax records between them.
        for position in generator.choices([*range(124, 136), 156, *range(512, 552), *range(1148, 1160), 1180], k=2):
            content[position] = generator.choice(b"0179 =\nLKx\0\x80\xff")
        for header in (0, 1024):
            content[header + 148 : header + 156] = b" " * 8
            content[header + 148 : header + 155] = b"%06o\0" % sum(content[header : header + 512])
        (tmp_path / "site.tar").write_bytes(content)
        process = web.start(tmp_path / "site.tar")
        outcomes.add(process.expect("\n").split()[1])
        process.kill()
        process.finish()
    assert outcomes == {"serving", "at"}


@pytest.mark.lab
def test_serves_from_the_nvme_with_keys_on(web, site, nvme):
    subprocess.run(["dd", f"if={site}", f"of={nvme}", "bs=1M", "conv=fsync", "status=none"], check=True)
    web.serve(nvme, options=["--mpk=require"])
    assert web.get("/") == (200, FILES["index.html"])
    assert web.get("/medium.bin") == (200, FILES["medium.bin"])
