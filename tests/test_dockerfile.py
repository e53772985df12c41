"""`build` of a Dockerfile, by real buildah with our runtime."""

import json

import pytest
from framework.archives import Layout, base
from framework.guest import BIN
from framework.images import nabla, output_of, run

STAGES = """\
ARG BASE=absent
FROM ${BASE}:latest AS maker
ARG WORD=default
COPY given /
RUN echo $WORD $(cat /given) >/made && chown 12:34 /made && rm /etc/group && cat /proc/version

FROM 127.0.0.1:1/needed-by-nobody AS unused

FROM box
COPY --from=maker /made /copied
COPY --from=box /etc/passwd /accounts
RUN --mount=type=bind,from=maker,target=/other ls /other/etc/p* >>/copied
ENV A=b
HEALTHCHECK CMD true
CMD ["sh", "-c", "cat /copied; head -c4 /accounts; echo $A"]
"""


@pytest.fixture(params=["root", pytest.param("user", marks=pytest.mark.full)])
def builder(request, engine_host, container_archive, tmp_path):
    """The words before a command of solo5-nabla, whose store has box, and the working folder as we see it."""
    if request.param == "root":
        folder = tmp_path
        words = [*engine_host.inside, "env", f"--chdir={folder}", "SOLO5_NABLA_HOME=store", BIN / "solo5-nabla"]
    else:
        folder, container_archive = tmp_path / "home", "box.tar"
        words = [*request.getfixturevalue("as_engines_user"), "env", "SOLO5_NABLA_HOME=store", "/mnt/bin/solo5-nabla"]
    output_of(*words, "load", "--quiet", container_archive)
    (folder / "context").mkdir()
    return [str(word) for word in words], folder


def test_stages_start_from_our_images_and_end_in_our_store(builder):
    words, folder = builder
    (folder / "context/Dockerfile").write_text(STAGES)
    (folder / "context/given").write_text("file\n")
    build = [*words, "build", "--build-arg=BASE=box", "--build-arg", "WORD=argument"]
    result = run([*build, "-t", "app", "-t", "second:1", "--label=made=here", "context"])
    assert result.returncode == 0 and result.stdout.endswith("Successfully tagged second:1\n"), result.stderr
    version = output_of(*words, "run", "--network=none", "box", "cat", "/proc/version")
    assert version in result.stderr
    assert output_of(*words, "run", "--network=none", "app") == "argument file\n/other/etc/passwd\nrootb\n"
    [image] = json.loads(output_of(*words, "image", "inspect", "app"))
    assert image["Config"]["Labels"] == {"made": "here"} and image["Config"]["Healthcheck"]

    # No step runs again, and an image without a name has its ID.
    result = run([*build, "--quiet", "--target=maker", "--iidfile=id", "context"])
    assert result.stdout == (folder / "id").read_text() + "\n" and version not in result.stderr
    script = "stat -c %u:%g /made; echo /etc/g*"
    assert output_of(*words, "run", "--network=none", result.stdout.strip(), "sh", "-c", script) == "12:34\n/etc/g*\n"

    assert list((folder / "store/build-cache").rglob("made"))
    output_of(*words, "builder", "prune")
    assert not list((folder / "store/build-cache").rglob("made"))


@pytest.mark.full
def test_any_stored_image_can_be_a_base(builder):
    words, folder = builder
    # It has no history, and its resolv.conf is a link that leads nowhere.
    layout = Layout(folder / "layout")
    layout.finish(layout.image(base()), "loaded:latest")
    output_of(*words, "load", "--quiet", "layout")
    output_of(*words, "build", "-t", "own", "--program=busybox")
    for name in "loaded", "own":
        text = f'FROM {name}\nRUN ["busybox", "touch", "/made"]\n'
        output_of(*words, "build", "-t", name, "-f", "-", "context", input=text)
        assert output_of(*words, "run", "--network=none", name, "busybox", "ls", "/made") == "/made\n"


def test_step_that_fails_leaves_the_old_image(builder):
    words, _ = builder
    result = run([*words, "build", "-t", "localhost/box", "-f", "-", "context"], input="FROM box\nRUN exit 3\n")
    assert result.returncode == 1 and "exit status 3" in result.stderr
    assert output_of(*words, "run", "--network=none", "box", "echo", "old") == "old\n"


@pytest.mark.full
def test_step_gets_a_proxy_only_as_an_argument(builder):
    (*start, program), _ = builder
    build = [*start, "ftp_proxy=http://ann:word@127.0.0.1:1", program, "build", "--no-cache", "-f", "-", "context"]
    for options, status in ([], 1), (["--build-arg=ftp_proxy"], 0):
        result = run([*build, *options], input='FROM box\nRUN test "$ftp_proxy"\n')
        assert result.returncode == status, result.stderr


@pytest.mark.full
def test_step_reaches_the_host_only_when_it_is_told_to(engine_host, container_archive, tmp_path):
    # The address and its server are the enclosure's own.
    output_of(*engine_host.inside, "ip", "address", "add", "10.79.0.1/32", "dev", "lo")
    (tmp_path / "index.html").write_text("reached\n")
    output_of(*engine_host.inside, "busybox", "httpd", "-p", "10.79.0.1:80", "-h", tmp_path)
    words = [*engine_host.inside, f"SOLO5_NABLA_HOME={tmp_path}/store", BIN / "solo5-nabla"]
    output_of(*words, "load", "--quiet", container_archive)
    (tmp_path / "Dockerfile").write_text("FROM box\nRUN wget -qO- http://10.79.0.1/\n")
    for network, status in ("default", 1), ("none", 1), ("host", 0):
        result = run([*map(str, words), "build", f"--network={network}", tmp_path])
        assert (result.returncode, "reached" in result.stderr) == (status, status == 0), result.stderr


@pytest.mark.parametrize(
    ("words", "text", "cause"),
    [
        ("absent", "", "is no folder"),
        (".", None, "has no Dockerfile"),
        (".", "RUN true", "expected FROM"),
        (".", "#" * (1 << 20) + "\n", "larger than 1 MiB"),
        ("--target=other .", "FROM scratch AS one", "no stage 'other'"),
        (".", "FROM Capitals", "is no name for an image"),
        ("--user=7 .", "FROM scratch", "folder stands alone"),
        ("-t a --program=ls --no-cache", "", "cannot be used with"),
    ],
    ids=lambda it: str(it)[:20],
)
def test_bad_build_is_refused_before_a_step_runs(tmp_path, words, text, cause):
    if text is not None:
        (tmp_path / "Dockerfile").write_text(text)
    result = nabla("build", *words.split(), cwd=tmp_path, env={"SOLO5_NABLA_HOME": str(tmp_path / "store")})
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and cause in result.stderr, result.stderr
