"""`cp`, to and from instances that run and that are stopped."""

import fcntl
import gzip
import io
import os
import random
import re
import stat
import subprocess
import tarfile
from pathlib import Path

import pytest
from framework.archives import entry, tar
from framework.guest import wait_until

SLEEP = ("busybox", "sleep", "1000")
LARGE = random.Random(1).randbytes(300_000) + bytes(200_000)
is_root = pytest.mark.skipif(os.stat("/").st_uid != 0 or os.getuid() != 0, reason="only root can give files away")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


@pytest.fixture
def box(docker, tools):
    """Runs a script in the instance `box`."""
    docker("run", "-d", "--name=box", tools, *SLEEP)
    return lambda script: docker("exec", "box", "busybox", "sh", "-ec", script)


def make_tree(top):
    (top / "inner/empty").mkdir(parents=True)
    (top / "inner/large").write_bytes(LARGE)
    (top / "inner/large").chmod(0o751)
    (top / "twin").hardlink_to(top / "inner/large")
    (top / "link").symlink_to("/no/where")
    (top / os.fsdecode(b"odd \xff\n")).touch()
    os.mkfifo(top / "pipe")
    for number in range(140):
        (top / "inner" / str(number)).write_text(str(number))
    (top / "inner").chmod(0o550)
    for path in top, *top.rglob("*"):
        os.utime(path, ns=(0, 86400_250_000_001), follow_symlinks=False)


def described(top):
    def describe(path):
        status = path.lstat()
        content = path.readlink() if path.is_symlink() else path.is_file() and (path.read_bytes(), status.st_nlink)
        return status.st_mode, status.st_mtime_ns, content

    return {path.relative_to(top): describe(path) for path in [top, *top.rglob("*")]}


def attempt_with_input(docker, data, *words):
    Path("input").write_bytes(data)
    with open("input") as file:
        return docker.attempt(*words, stdin=file)


def test_a_tree_comes_back_as_it_was_whether_or_not_the_instance_runs(anyones_docker):
    docker = anyones_docker
    make_tree(source := docker.home / "source")
    for path in source, *source.rglob("*"):
        os.lchown(path, docker.home.stat().st_uid, -1)
    docker.attempt("build", "-t", "tools", "--program", "busybox")
    docker("create", "--name=box", "--no-fork", "-v", "data:/data", "tools", *SLEEP)
    docker("cp", source, "box:/created")
    docker("cp", source, "box:/data")
    assert docker.state("box")["Status"] == "created"
    docker("start", "box")
    docker("container", "cp", source, "box:running")
    docker("cp", "box:/created", docker.home / "a")
    docker("kill", "box")
    docker("cp", "box:/running", docker.home / "b")
    docker("cp", "box:/data/source", docker.home / "c")
    assert all(described(docker.home / name) == described(source) for name in "abc")
    assert docker.attempt("run", "-v", "data:/v", "tools", "busybox", "cat", "/v/source/inner/7").stdout == "7"
    assert not docker.processes()


@pytest.mark.parametrize("way", ["in", "out"])
def test_a_copy_goes_where_docker_puts_it(docker, box, way):
    script = "mkdir -p from/folder to/folder; echo new >from/file; echo new >from/folder/inner; echo old >to/file"
    script += "; ln -s file from/link; ln -s folder from/folder-link"
    subprocess.run(["sh", "-ec", script], check=True)
    box(script)
    start, end = ("from/", "box:/to/") if way == "in" else ("box:/from/", "to/")
    for source, destination, *options in [
        ("file", "a"),
        ("file", "file"),
        ("file", "folder"),
        ("folder", "b"),
        ("folder/.", "c/"),
        ("folder/", "folder"),
        ("folder/.", "folder"),
        ("link", "folder"),
        ("link", "b", "-L"),
        ("folder-link/", "b"),
    ]:
        docker("cp", *options, start + source, end + destination)
    for source, destination, cause in [
        ("file", "absent/", "doesn't exist"),
        ("folder", "absent/.", "doesn't exist"),
        ("file", "absent/file", "No such file"),
        ("folder", "file", "is a file"),
        ("file", "file/", "Not a directory"),
        ("file/.", "d", "Not a directory"),
        ("absent", "d", "No such file"),
    ]:
        docker.refuse("cp", start + source, end + destination, cause=cause)
    look = "cd to; find . -type f | xargs grep -l new; find . -type l | sed s/$/@/"
    found = box(look) if way == "in" else subprocess.check_output(["sh", "-ec", look], text=True)
    wanted = "a file folder/file b/inner c/inner folder/folder/inner folder/inner folder/link@"
    wanted += " b/link b/folder-link/inner"
    assert sorted(found.split()) == sorted(f"./{path}" for path in wanted.split())


def test_no_link_leads_out_of_the_instance_or_the_destination(docker, box, tmp_path):
    (secret := tmp_path / "secret").write_text("host")
    box(f"mkdir -p {tmp_path} /a /b/up /c; echo guest >{secret}; echo attack | tee /b/up/secret /c/file")
    box(f"ln -s ../../..{secret} /a/file; ln -s {tmp_path} /a/up")
    docker("cp", "-L", "box:/a/file", "followed")
    assert Path("followed").read_text() == "guest\n"
    docker("cp", "followed", "box:/a/up/new")
    docker("cp", "box:/a", "out")
    docker.refuse("cp", "box:/b/.", "out", cause="out/up: Not a directory")
    docker.refuse("cp", "box:/b/up/secret", "out/up", cause="is a symbolic link")
    docker("cp", "box:/c/.", "out")
    assert not Path("out/file").is_symlink()
    Path("followed").write_text("through")
    docker("cp", "followed", "box:/a/file")
    assert box(f"cat {secret} {tmp_path}/new") == "throughguest"
    for name in "up/secret", "../secret":
        result = attempt_with_input(docker, tar(entry(name, b"attack")), "cp", "-", "box:/a")
        assert "leads out of the destination" in result.stderr
    assert (secret.read_text(), box(f"cat {secret}"), (tmp_path / "new").exists()) == ("host", "through", False)


@is_root
def test_owners_and_privileges_travel_only_with_archive(docker, box):
    box("mkdir /a; cd /a; touch file; chown 5:6 file; chmod 6755 file; mknod disk b 8 0")
    for name, options in ("plain", []), ("kept", ["-a"]):
        result = docker.attempt("cp", *options, "box:/a", name)
        assert result.status == 0 and f"{name}/disk is left out" in result.stderr and os.listdir(name) == ["file"]
        docker("cp", *options, "kept/file" if options else "/bin/dash", f"box:/{name}")
    found = [(it.st_uid, it.st_gid, stat.S_IMODE(it.st_mode)) for it in map(os.stat, ["plain/file", "kept/file"])]
    assert found == [(0, 0, 0o755), (5, 6, 0o6755)]
    docker("cp", "kept/file", "box:/roots")
    assert box("stat -c %u:%g:%a /kept /roots; /plain -c 'echo runs'").split() == ["5:6:6755", "0:0:6755", "runs"]


def test_a_dash_is_a_tar_stream(docker, box):
    attribute = {"SCHILY.xattr.user.note": "kept"}
    files = [
        entry("a/b/file", LARGE, uid=7, pax_headers=attribute),
        entry("a/twin", type=tarfile.LNKTYPE, linkname="a/b/file"),
    ]
    assert attempt_with_input(docker, gzip.compress(tar(*files)), "cp", "-", "box:/tmp").status == 0
    for data, folder, cause in [
        (tar(entry("a/b/file", LARGE))[:100_000], "/tmp", "cut short"),
        (tar(entry("a", b"a file")), "/tmp", "/tmp/a: Is a directory"),
        (b"text", "/tmp", "not a tar file"),
        (tar(), "/absent", "No such file"),
        (tar(), "/tmp/a/twin", "Not a directory"),
    ]:
        result = attempt_with_input(docker, data, "cp", "-", f"box:{folder}")
        assert result.status == 1 and cause in result.stderr, result
    output = subprocess.check_output([docker.program, "cp", "box:/tmp/a", "-"], **docker.popen)
    with tarfile.open(fileobj=io.BytesIO(output)) as archive:
        assert sorted(archive.getnames()) == ["a", "a/b", "a/b/file", "a/twin"]
        assert sorted(it.islnk() for it in archive if not it.isdir()) == [False, True]
        twin = archive.getmember("a/twin")
        assert (archive.extractfile(twin).read(), twin.uid) == (LARGE, 7)
        assert attribute.items() <= twin.pax_headers.items()


def test_mounts_are_held_to_what_they_are(docker, tools):
    Path("shared").mkdir()
    Path("mounted").write_text("old")
    Path("file").write_text("new")
    mounts = ["-v", "./shared:/shared", "-v", "./shared:/fixed:ro", "-v", "./mounted:/mounted", "--tmpfs", "/memory"]
    docker("run", "-d", "--name=box", "--read-only", "-u", "nobody", *mounts, tools, *SLEEP)
    for destination in "/shared", "/mounted", "/memory":
        docker("cp", "file", f"box:{destination}")
    assert Path("shared/file").read_text() == Path("mounted").read_text() == "new"
    docker("pause", "box")
    docker.refuse("cp", "file", "box:/memory", cause="is paused")
    docker("kill", "box")
    for destination, cause in ("/fixed", "Read-only"), ("/tmp", "Read-only"), ("/memory", "would be lost"):
        docker.refuse("cp", "file", f"box:{destination}", cause=cause)
    docker("cp", "box:/fixed/file", "back")
    assert Path("back").read_text() == "new"


def test_a_full_layer_leaves_the_old_file(docker, tools):
    docker("run", "--name=box", "--storage-opt=size=16m", tools, "busybox", "sh", "-c", "mkdir /a; echo old >/a/file")
    Path("file").write_bytes(b"x" * (17 << 20))
    docker.refuse("cp", "file", "box:/a", cause="/a/file: No space left")
    docker("cp", "box:/a", ".")
    assert {path.name: path.read_text() for path in Path("a").iterdir()} == {"file": "old\n"}


def test_a_start_waits_for_a_copy_and_a_killed_copy_leaves_nothing(docker, tools):
    docker("create", "--name=box", tools, *SLEEP)
    Path("large").write_bytes(LARGE * 4)
    docker("cp", "large", "box:/")
    with subprocess.Popen([docker.program, "cp", "box:/large", "-"], stdout=subprocess.PIPE, **docker.popen) as copy:
        assert b"large" in copy.stdout.read(2048) and docker.state("box")["Status"] == "created"
        start, layer = docker.start("start", "box"), (docker.home / "instances/box/layer.ext4").stat().st_ino
        wait_until(lambda: re.search(f"->.*:{layer} ", Path("/proc/locks").read_text()), "the start's wait")
        copy.kill()
    assert start.finish().status == 0
    assert docker("exec", "box", "busybox", "stat", "-c%s", "/large") == str(4 * len(LARGE))
    docker("rm", "-f", "box")
    wait_until(lambda: not docker.processes(), "the helpers' end")


def test_bad_words_are_refused(docker, box):
    os.mkfifo("pipe")
    for source, destination, cause in [
        ("a", "./b:c", "INSTANCE:PATH"),
        ("box:/a", "", "INSTANCE:PATH"),
        ("box:/a", "box:/b", "both name an instance"),
        ("absent:/a", ".", "No such container"),
        ("box:/etc/passwd", "pipe", "neither a file nor a folder"),
        ("box:/proc/version", ".", "makes up such files"),
        ("box:/" + "a/" * 3000, ".", "too long"),
    ]:
        docker.refuse("cp", source, destination, cause=cause)


def test_a_copy_outlasts_the_end_of_its_guest(docker, box):
    """The messages about devices fill a small pipe, which holds the copy half way."""
    name = "d" * 250
    box(f"for n in $(seq 40); do mkdir -p /a/$n; mknod /a/$n/{name} c 1 3; head -c 70000 /dev/zero >/a/$n/file; done")
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    with subprocess.Popen([docker.program, "cp", "box:/a", "out"], stderr=writer, **docker.popen) as copy:
        os.close(writer)
        with open(reader, "rb", buffering=0) as messages:
            messages.read(1)
            docker("kill", "box")
            messages.read()
    assert copy.returncode == 0
    assert [path.stat().st_size for path in Path("out").glob("*/file")] == [70000] * 40


def test_a_copy_outlasts_a_program_that_ends_as_it_begins(docker, tools):
    Path("tree").mkdir()
    for number in range(20):
        Path(f"tree/{number}").write_bytes(LARGE)
    docker("run", "-d", "--name=box", tools, "dash", "-c", "until [ -e /in ]; do :; done")
    docker("cp", "tree", "box:/in")
    docker("cp", "box:/in", "back")
    assert described(Path("back")) == described(Path("tree"))


def test_no_empty_folder_stands_in_for_one_that_has_gone(docker, tools):
    Path("project/data").mkdir(parents=True)
    docker("create", "--name=box", "-v", "./data:/data", tools, *SLEEP, cwd="project")
    Path("project").rename("moved")
    docker.refuse("cp", "box:/data", "out", cause="the working folder is gone")
    assert docker("diff", "box") == "" and not Path("project").exists()
