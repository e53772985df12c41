"""The example that runs Debian's zlib in a domain, beside a secret."""

import gzip
import http.client
import random

import pytest
from framework.guest import PATIENCE

INTACT = (200, b"the secret is intact\n")
FAULTED = (500, b"zlib: the domain faulted\n")


@pytest.fixture
def serve(guest, tap):
    device = tap()

    def ask(path, body=None, **headers):
        connection = http.client.HTTPConnection(device.guest, timeout=PATIENCE)
        connection.request("GET" if body is None else "POST", path, body, headers)
        with connection.getresponse() as response:
            return response.status, response.read()

    def start(*options):
        process = guest.start("gunzip", options=[f"--net:service={device.name}", *options])
        process.expect("gunzip: ready")
        return process, ask

    return start


def test_unpacks_and_refuses_what_is_wrong(serve):
    _, ask = serve()
    for data in (b"", b"hello", random.Random(1).randbytes(300_000) + bytes(700_000)):
        assert ask("/", gzip.compress(data)) == (200, data)
    assert [ask("/", b"not gzip")[0], ask("/", gzip.compress(b"cut short")[:-5])[0], ask("/else")[0]] == [400, 400, 404]
    assert [ask("/", b"", **{"Content-Length": length})[0] for length in ("2000000", "-1")] == [413, 411]


@pytest.mark.parametrize("keys", [pytest.param("--mpk=require", marks=pytest.mark.keys), "--mpk=off"])
def test_overrun_fails_one_request(serve, keys):
    process, ask = serve(keys)
    for _ in range(2):
        assert ask("/", gzip.compress(bytes(8 << 20))) == FAULTED
        assert (ask("/secret"), ask("/", gzip.compress(b"next"))) == (INTACT, (200, b"next"))
    process.kill()
    assert process.finish().stderr.count("(guard above the guest heap, owned by domain zlib)") == 2


@pytest.mark.keys
def test_write_aimed_at_the_secret_fails_one_request(serve):
    process, ask = serve("--mpk=require")
    assert ask("/attack", gzip.compress(b"overwritten" * 4)) == FAULTED
    assert (ask("/secret"), ask("/", gzip.compress(b"next"))) == (INTACT, (200, b"next"))
    process.kill()
    assert "(guest heap, owned by the main program)" in process.finish().stderr


def test_same_write_reaches_the_secret_without_keys(serve):
    _, ask = serve("--mpk=off")
    ask("/attack", gzip.compress(b"overwritten" * 4))
    assert ask("/secret") == (200, b"the secret has been overwritten\n")
