"""Web servers in python, node and OCaml, under wrk. Each sends a page of 612 bytes."""

import shutil
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import ROOT, Bench, built, output_of
from harness.clients import Page, record_service, report_script, wrk
from harness.servers import Server, contenders, every_way

PAGE = Page(8080, "/", b"0123456789abcdef," * 36)
PYTHON = "/usr/bin/python3"
TORNADO = "/usr/lib/python3/dist-packages/tornado"
EXPRESS = 'require("express")().get("/", (_, response) => response.send(process.argv[1])).listen(8080)'


def tornado(folder: Path) -> Server:
    folder.mkdir()
    script = shutil.copy(ROOT / "benchmarks/guests/tornado_page.py", folder)
    library = Path(output_of([PYTHON, "-c", "import os; print(os.__file__, end='')"])).parent
    parts = [part for part in library.iterdir() if part.exists() and not part.name.startswith(("test", "config-"))]
    contents = [f"--program={library / 'lib-dynload'}", f"--program={TORNADO}", *(f"--copy={it}:{it}" for it in parts)]
    return Server([PYTHON, "-I", str(script), PAGE.content.decode()], folder, PAGE.port, contents=contents)


def express(folder: Path) -> Server:
    folder.mkdir()
    command = ["/usr/bin/node", "-e", EXPRESS, PAGE.content.decode()]
    return Server(command, folder, PAGE.port, root=built("debian/node"))


def cohttp(folder: Path) -> Server:
    """Ours is the unikernel. The peers run the same source on Linux's sockets."""
    folder.mkdir()
    (folder / "index.html").write_bytes(PAGE.content)
    with tarfile.open(site := folder / "site.tar", "w") as archive:
        archive.add(folder / "index.html", "index.html")
    devices = [f"--net:service={Server.tap}", f"--block:storage={site}", "--block-read-only:storage"]
    guest = [*devices, str(built("unikernels/web.nabla")), f"--ipv4={Server.network}.2/24", f"--port={PAGE.port}"]
    return Server([str(shutil.copy(built("tests/web_native"), folder)), str(site)], folder, PAGE.port, guest=guest)


SERVERS: dict[str, tuple[Callable[[Path], Server], str]] = {
    "OCaml with cohttp": (cohttp, ""),
    "python with tornado": (tornado, "at least native"),
    "node with express": (express, "at least native"),
}


def run(bench: Bench) -> None:
    load = partial(wrk, PAGE, bench.size(3, 1), report_script(bench.scratch), ["-c32"])
    # The others are slow to pack.
    for title in list(filter(bench.wants, SERVERS))[: bench.size(len(SERVERS), 1)]:
        make_server, target = SERVERS[title]
        with every_way(make_server(bench.scratch / title.split()[0])) as addresses:
            if not bench.quick:
                # node compiles what is hot.
                bench.take_turns(contenders(addresses, load), rounds=1)
            record_service(bench, title, bench.take_turns(contenders(addresses, load)), target)
