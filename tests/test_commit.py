"""`diff`, `commit` and `export`."""

import json
import os
import re
import subprocess
import tarfile
from pathlib import Path

import pytest
from framework.archives import BUSYBOX, base, entry, layout_of, tar
from framework.guest import image, wait_until
from framework.instances import Commands

FILES = tar(
    entry("a/b/changed", b"old"),
    entry("a/b/same", b"same"),
    entry("a/c/same", b"same"),
    entry("linked", b"old"),
    entry("twin", type=tarfile.LNKTYPE, linkname="linked"),
    entry("mode"),
    entry("moved/deep/file", b"moved"),
    entry("remade/gone"),
    entry("remade/kept", b"old"),
    entry("was-file"),
    entry("was-folder/file"),
)
CHANGE = """
echo new >/a/b/changed; echo new >>/linked; chmod 600 /mode; mv /moved /arrived; rm /srv/gone
rm -r /remade /was-file /was-folder; mkdir /remade /was-file; echo new >/remade/kept; ln -s a /was-folder
touch /was-file/new /passing /volume/file; rm /passing; cat /a/c/same /etc/hosts >/dev/null; chown 70:71 /a/b/changed
"""
CHANGES = """C /a, C /a/b, C /a/b/changed, A /arrived, A /arrived/deep, A /arrived/deep/file, C /linked, C /twin,
C /mode, D /moved, C /remade, D /remade/gone, C /remade/kept, C /srv, D /srv/gone, C /was-file,
A /was-file/new, C /was-folder"""
LOOK = """cd /; for it in $(find a arrived linked twin mode moved remade srv was-* 2>/dev/null | sort); do
stat -c '%N %A %u %g %Y' $it; test ! -f $it || { stat -c %h $it; cat $it; }; done"""
SH = ("busybox", "sh", "-c")


@pytest.fixture
def docker(guest, tmp_path, monkeypatch):
    """With a store of its own, which has the image `app`."""
    monkeypatch.chdir(tmp_path)
    commands = Commands(guest, tmp_path / "home")
    commands("load", layout_of(base(), FILES, pack=bytes, Env=["A=1"], Cmd=["busybox", "true"], Labels={"a": "1"}))
    yield commands
    commands.remove_all()


def output(docker, *words):
    result = docker.attempt(*words)
    assert result.status == 0, result
    return result.stdout


def test_changes_are_listed_and_committed_whether_or_not_the_instance_runs(docker):
    docker("run", "-d", "--name=box", "-v", "data:/volume", "-w", "/new", "app", "busybox", "sleep", "1000")
    assert docker("diff", "box") == ""
    docker("exec", "box", *SH, CHANGE)
    seen = docker("exec", "box", *SH, LOOK)
    for name in "running", "stopped":
        assert sorted(docker("diff", "box").splitlines()) == sorted(CHANGES.replace("\n", " ").split(", "))
        docker("commit", "box", name)
        assert output(docker, "run", name, *SH, LOOK) == seen + "\n"
        docker("stop", "-t0", "box")
    docker("export", "-o", "root.tar", "box")
    docker("import", "root.tar", "exported")
    assert output(docker, "run", "exported", *SH, LOOK) == seen + "\n"
    with tarfile.open("root.tar") as archive:
        assert not [name for name in archive.getnames() if name.startswith(("volume/", "proc/", "dev/", ".", "/"))]
    layers = [json.loads(docker("image", "inspect", name))[0]["RootFS"]["Layers"] for name in ("app", "stopped")]
    assert layers[1][:-1] == layers[0]
    assert (docker.home / "images/.layers" / layers[1][-1][7:]).stat().st_size < 100_000


def test_an_image_that_was_built_here_is_committed_by_anyone(anyones_docker):
    docker = anyones_docker
    docker.attempt("build", "-t", "tools", "--program", BUSYBOX)
    output(docker, "run", "--name=first", "tools", *SH, "echo one >/file; chown 5 /file; rm /etc/group")
    docker("rmi", "tools")
    docker("commit", "first", "one")
    output(docker, "run", "--name=second", "one", *SH, "echo two >>/file")
    whole_id = docker("container", "commit", "second")
    docker("rm", "first", "second")
    docker("rmi", "one")
    look = "cat /file; stat -c %u /file; test ! -e /etc/group"
    assert output(docker, "run", whole_id, *SH, look) == "one\ntwo\n5\n"
    docker("image", "prune", "-f")
    assert not list((docker.home / "images/.layers").iterdir())


def test_the_image_gets_the_instances_settings(docker):
    flags = [
        "-e",
        "B=2",
        "-u",
        "web",
        "-w",
        "/srv",
        "--label",
        "b=2",
        "--stop-signal=INT",
        "-v",
        "/data",
        "-p",
        "80",
        "-t",
    ]
    docker("create", "--name=box", *flags, "app", "busybox", "id")
    whole_id = docker(
        "commit", "-a", "me", "-m", "why", "-c", "ENV C=3", "-c", "LABEL a=3", "--pause=false", "box", "mine"
    )
    [shown] = json.loads(docker("image", "inspect", "mine"))
    assert (shown["Id"], shown["Author"], shown["Comment"]) == (whole_id, "me", "why")
    assert shown["Config"].pop("Env")[1:] == ["A=1", "B=2", "C=3"]
    assert shown["Config"] == {
        "Cmd": ["busybox", "id"],
        "Entrypoint": [],
        "ExposedPorts": {"80/tcp": {}},
        "Labels": {"a": "3", "b": "2"},
        "StopSignal": "SIGINT",
        "User": "web",
        "Volumes": {"/data": {}},
        "WorkingDir": "/srv",
    }


def test_commit_sees_one_moment(docker):
    """Each round writes its number to files on both sides of a large one, in whichever order they are read."""
    script = """mkdir /d; cd /d; touch 1 2; head -c 8000000 /dev/urandom >3; touch 4 5; echo ready
    while :; do n=$((n + 1)); for it in 1 2 4 5; do echo $n >>$it; done; done"""
    docker("run", "-d", "--name=box", "app", *SH, f"({script}) & wait")
    docker.await_log("box", "ready")
    docker("commit", "box", "mine")
    rounds = [int(it) for it in output(docker, "run", "mine", *SH, "for it in 1 2 4 5; do wc -l </d/$it; done").split()]
    assert rounds == sorted(rounds, reverse=True) and rounds[0] - rounds[-1] <= 1
    wait_until(lambda: int(docker("exec", "box", "busybox", "tail", "-n1", "/d/5") or 0) > rounds[0], "the next rounds")


def test_programs_go_on_when_a_commit_fails(docker):
    docker("run", "-d", "--name=box", "app", *SH, "head -c 2000000 /dev/urandom >/large; echo ready; sleep 1000")
    docker.await_log("box", "ready")
    docker.refuse("commit", "--max-size=1m", "box", "mine", cause="--max-size")
    docker.refuse("commit", "-c", "RUN true", "box", "mine", cause="expected CMD")
    docker("exec", "box", *SH, r"touch /.wh.a /$(printf '\033')")
    docker.refuse("commit", "box", "mine", cause="rename it")
    assert "\033" not in docker("diff", "box")
    assert docker("images", "-q", "mine") == "" and len(list((docker.home / "images/.layers").iterdir())) == 2


def test_a_unikernel_has_no_files_and_a_damaged_layer_is_named(docker):
    docker("create", "--name=unikernel", image("tour"))
    output(docker, "run", "--name=box", "app", "busybox", "touch", "/file")
    with open(docker.home / "instances/box/layer.ext4", "r+b") as layer:
        layer.write(b"x" * 4096)
    for words in ["diff"], ["commit"], ["export", "-o", "root.tar"]:
        docker.refuse(*words, "unikernel", cause="is a unikernel")
        docker.refuse(*words, "box", cause="the writable layer")
    assert not Path("root.tar").exists()


@pytest.mark.full
def test_podman_loads_what_is_committed(docker, podman_store):
    output(docker, "run", "--name=box", "-v", "/volume", "app", *SH, CHANGE)
    docker("commit", "-m", "why", "box", "mine")
    docker("save", "-o", "mine.tar", "mine")
    podman_store("load -i mine.tar")
    [shown] = json.loads(podman_store("image inspect docker.io/library/mine"))
    assert f"sha256:{shown['Id']}" == docker("images", "-q", "--no-trunc", "mine")
    assert (len(shown["RootFS"]["Layers"]), shown["History"][-1]["comment"]) == (3, "why")
    root = podman_store("image mount docker.io/library/mine").strip()
    theirs = subprocess.check_output([BUSYBOX, "sh", "-c", LOOK.replace("cd /;", f"cd {root};")], text=True)
    # podman gives the present time to a folder that no layer lists.
    assert re.sub(r" \d+\n", "\n", theirs) == re.sub(r" \d+\n", "\n", output(docker, "run", "mine", *SH, LOOK))


@pytest.mark.parametrize(
    ("flags", "changes", "wanted"),
    [
        ([], [], (["busybox"], ["sleep", "9"])),
        (["--entrypoint="], [], ([], ["sleep", "9"])),
        (["--entrypoint=nice"], [], (["nice"], ["sleep", "9"])),
        ([], ['ENTRYPOINT ["id"]'], (["id"], [])),
        ([], ['CMD ["-u"]', 'ENTRYPOINT ["id"]'], (["id"], ["-u"])),
        ([], ["ENTRYPOINT []"], ([], ["sleep", "9"])),
    ],
)
def test_the_entry_point_and_the_command_are_divided_as_in_docker(docker, flags, changes, wanted):
    docker("create", "--name=first", "--entrypoint=busybox", "app")
    docker("commit", "first", "entered")
    docker("create", "--name=box", *flags, "entered", "sleep", "9")
    docker("commit", *(f"--change={it}" for it in changes), "box", "mine")
    config = docker.inspect("mine")["Config"]
    assert (config["Entrypoint"], config["Cmd"]) == wanted


def test_changes_are_read_as_a_dockerfiles_lines(docker):
    docker("create", "--name=box", "--expose=53/udp", "-e", "PATH=/bin", "app")
    lines = ["ENV PATH=/opt:$PATH \\", """  B="$A ${A}x" C='$A' D=\\$A""", "", "# why", "CMD echo $A"]
    lines += ["ENV E=${NONE:-$A}${A:+y}${NONE:+n}", "WORKDIR /$A", 'VOLUME ["/v$A"]']
    docker("commit", "-c", "\r\n".join(lines), "box", "mine")
    config = docker.inspect("mine")["Config"]
    assert config["Env"] == ["A=1", "PATH=/opt:/bin", "B=1 1x", "C=$A", "D=$A", "E=1y"]
    assert (config["Cmd"], config["WorkingDir"]) == (["/bin/sh", "-c", "echo $A"], "/1")
    assert (config["Volumes"], config["ExposedPorts"]) == ({"/v1": {}}, {"53/udp": {}})


def test_the_limit_counts_files_that_are_only_a_name(docker):
    output(docker, "run", "--name=box", "app", *SH, "busybox touch $(busybox seq 300)")
    docker.refuse("commit", "--max-size=100k", "box", cause="--max-size")


def test_an_image_that_was_built_here_is_read_only_for_its_first_commit(docker):
    Path("large").write_bytes(b"x" * (16 << 20))
    output(docker, "build", "-t", "built", "--program", BUSYBOX, "--copy=large:/large")
    docker("run", "-d", "--name=box", "built", "busybox", "sleep", "1000")
    docker("commit", "box", "first")
    with subprocess.Popen([docker.program, "commit", "box", "second"], stdout=subprocess.PIPE, **docker.popen) as again:
        os.waitid(os.P_PID, again.pid, os.WEXITED | os.WNOWAIT)
        assert int(Path(f"/proc/{again.pid}/io").read_text().split()[1]) < 4 << 20
    assert output(docker, "run", "second", "busybox", "tail", "-c1", "/large") == "x"
    docker("rmi", "app", "built", "first", "second")
    docker("rm", "-f", "box")
    assert not list((docker.home / "images/.layers").iterdir())
