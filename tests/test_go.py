"""Go's own tests of its runtime and locks, from Debian's sources. They run natively and in a guest."""

import re

import pytest
from framework.images import output_of

pytestmark = pytest.mark.full

# The host and the Debian root have the same.
GO, SOURCES = "/usr/lib/go-1.19/bin/go", "/usr/share/go-1.19/src"
# The first three spend their time on compiling the runtime again with other flags. The last maps a file 49,152 times,
# which can take a guest more mappings than the host allows.
LEFT_OUT = re.compile("TestCgoPprofPIE|TestFakeTime|TestGdb|TestMemmoveOverflow")
# One of several threads can't unshare its working folder.
KNOWN_FAILURES = {"TestLockOSThreadAvoidsStatePropagation"}
LONGEST_RUN = 600


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return {"PATH": "/usr/bin", "HOME": str(tmp_path_factory.mktemp("go"))}


def passing(start, program, cases, log):
    words = [program, "-test.short", "-test.v", f"-test.timeout={LONGEST_RUN}s", f"-test.run=^({'|'.join(cases)})$"]
    with log.open("w+", errors="replace") as output:
        start(words, stdout=output, stderr=output).wait(LONGEST_RUN + 60)
        output.seek(0)
        return set(re.findall(r"^--- PASS: (\w+) ", output.read(), re.MULTILINE))


@pytest.mark.parametrize(("package", "least"), [("sync", 30), ("sync/atomic", 70), ("runtime", 290)])
def test_cases_that_pass_natively_pass_in_a_guest(guest, linux, debian, environment, tmp_path, package, least):
    program, folder = tmp_path / "cases", f"{SOURCES}/{package}"
    output_of(GO, "test", "-vet=off", "-c", "-o", program, package, env=environment)
    cases = [it for it in output_of(program, "-test.list=^Test").split() if not LEFT_OUT.match(it)]

    def natively(words, **streams):
        return guest.launch(words, cwd=folder, env=environment, **streams)

    def inside(words, **streams):
        return linux.start(debian, *words, options=["-v", f"{tmp_path}:{tmp_path}:ro", "-w", folder], **streams)

    native = passing(natively, program, cases, tmp_path / "native.log")
    assert len(native) >= least, (tmp_path / "native.log").read_text()[-4000:]
    failed = native - passing(inside, program, native, log := tmp_path / "guest.log")
    print(f"\n{package}: {len(native) - len(failed)} of {len(native)} pass")
    assert failed <= KNOWN_FAILURES, re.sub(r"(?m)^ *(=== [A-Z]+|--- PASS:) .*\n", "", log.read_text())[-8000:]
