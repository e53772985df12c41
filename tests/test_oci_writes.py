"""What a container writes reaches its engine's own root, and what the engine writes there is seen."""

import os
import struct
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from framework.guest import ROOT, wait_until
from framework.images import output_of, run
from framework.oci import NAMESPACES
from framework.podman import ONCE, RUN
from framework.process import descendants
from harness.enclosure import why_not_here

CHANGES = """
mkdir -m 2751 /made; cd /made
echo text >file; chown 12:34 file; chmod 4711 file; ln file second; ln -s file link; mkfifo fifo
echo 'ann:x:12:34::/:/bin/sh' >>/etc/passwd; rm /etc/group; rm -r /etc/nginx; mkdir /etc/nginx
mv /srv/www /srv/moved; cp /bin/busybox /made/echo
/tools/special
"""
LOOK = """
cd /made; stat -c '%n %a %u:%g %h %F' file link fifo; stat -c %a .; test file -ef second && ./echo linked
tail -n1 /etc/passwd; echo /etc/g* /etc/nginx/* /srv/*/*; /tools/special show
"""
SEEN = """\
file 4711 12:34 2 regular file
link 777 0:0 1 symbolic link
fifo 644 0:0 1 fifo
2751
linked
ann:x:12:34::/:/bin/sh
/etc/g* /etc/nginx/* /srv/moved/index.html
mapped green 0x400
"""


@dataclass
class Engine:
    words: list
    # One folder, as we and as the engine see it.
    folder: Path
    path: str

    def __call__(self, *words):
        return output_of(*self.words, *words)

    def tools(self):
        return f"--volume={self.path}:/tools:ro"


@pytest.fixture(scope="session")
def special(tmp_path_factory):
    program = tmp_path_factory.mktemp("special") / "special"
    output_of("gcc", "-static", "-o", program, ROOT / "tests/oci/special_files.c")
    return program


@pytest.fixture(params=["root", *(pytest.param(it, marks=pytest.mark.full) for it in ("overlay", "vfs"))])
def engine(request, tmp_path, special):
    """Root's podman, and a user's with each driver."""
    if request.param == "root":
        engine = Engine(request.getfixturevalue("podman"), tmp_path / "shared", f"{tmp_path}/shared")
    else:
        engine = Engine(
            request.getfixturevalue("rootless_podman")(request.param), tmp_path / "home/shared", "/mnt/shared"
        )
    engine.folder.mkdir()
    engine.folder.chmod(0o777)
    output_of("cp", special, engine.folder)
    yield engine
    engine("rm", "--all", "--force", "--time=0")


def test_writes_are_restarted_compared_exported_and_committed(engine):
    engine(*RUN, "--detach", "--network=none", "--name=it", engine.tools(), "box")
    engine("exec", "it", "sh", "-ec", CHANGES)
    engine("restart", "--time=0", "it")
    assert engine("exec", "it", "sh", "-ec", LOOK + "stat -c %F socket") == SEEN + "socket\n"

    changes = set(engine("diff", "it").splitlines())
    assert {"A /made/second", "C /etc/passwd", "D /etc/group", "D /srv/www", "A /srv/moved/index.html"} <= changes
    assert not [it for it in changes if it[2:].startswith(("/bin", "/usr", "/lib"))]

    engine("export", f"--output={engine.path}/root.tar", "it")
    with tarfile.open(engine.folder / "root.tar") as root:
        file, second = root.getmember("made/file"), root.getmember("made/second")
        assert (file.mode & 0o7777, file.uid, file.gid, second.linkname) == (0o4711, 12, 34, "made/file")
        assert "etc/group" not in root.getnames() and root.extractfile("made/special").read() == b"mapped"

    engine("commit", "--quiet", "it", "mine")
    assert engine(*ONCE, engine.tools(), "mine", "sh", "-ec", LOOK) == SEEN
    # Another container of the first image has none of it.
    assert engine(*ONCE, "box", "sh", "-c", "echo /mad* /etc/g*; tail -c6 /etc/passwd") == "/mad* /etc/group\nfalse\n"


def test_running_container_is_copied_to_and_from_and_lists_its_processes(engine):
    # By the time of the copy, the guest has long stopped asking the host about either name.
    script = """
        for _ in $(seq 50); do test -e /etc/new; read -r _ </etc/group; usleep 10000; done
        su nobody -s /bin/sleep 999 &
        until test -e /etc/new && grep -q replaced /etc/group; do usleep 10000; done; cat /etc/new >/answer; wait
    """
    engine(*RUN, "--detach", "--network=none", "--name=it", "box", "sh", "-c", script)

    def has_child():
        rows = [line.split() for line in engine("top", "it", "user", "ppid", "args").splitlines()]
        return any(row[:2] == ["nobody", "1"] and row[-1] == "999" for row in rows)

    wait_until(has_child, "the child in podman's top")
    assert engine("top", "it").splitlines()[1:] and "solo5" not in engine("top", "it")
    for name, text in ("new", "copied\n"), ("group", "replaced\n"):
        (engine.folder / name).write_text(text)
        engine("cp", f"{engine.path}/{name}", "it:/etc/")
    wait_until(lambda: run([*engine.words, "exec", "it", "cat", "/answer"]).stdout == "copied\n", "the answer")
    engine("cp", "it:/answer", engine.path)
    assert (engine.folder / "answer").read_text() == "copied\n"
    # It would land beneath the guest's own tmpfs.
    assert run([*engine.words, "cp", f"{engine.path}/new", "it:/dev/shm/"]).returncode != 0


def test_steps_of_a_build_land_in_its_layers(engine):
    steps = ["COPY special /tools/", f"RUN set -e; {'; '.join(CHANGES.strip().splitlines())}"]
    steps += ["USER 12:34", "RUN /made/echo $(id -u) >/tmp/last", "USER 0"]
    (engine.folder / "Containerfile").write_text("\n".join(["FROM localhost/box", *steps]))
    engine("build", "--pull-never", "--network=none", "--tag=built", engine.path)
    # For an image with a user, podman would add /etc/group.
    assert engine(*ONCE, "--passwd=false", "built", "sh", "-ec", LOOK + "cat /tmp/last") == SEEN + "12\n"


@pytest.mark.full
def test_overlay_is_a_volume_of_a_step_or_hides_writes_from_a_folder(engine):
    steps = ["FROM localhost/box", "VOLUME /srv", "RUN rm /srv/www/index.html && touch /srv/new && echo /srv/* >/seen"]
    (engine.folder / "Containerfile").write_text("\n".join(steps))
    engine("build", "--pull-never", "--network=none", "--tag=volume", engine.path)
    (engine.folder / "script").write_text("#!/bin/sh\nrm $0; cat /seen; echo /over/s*")
    (engine.folder / "script").chmod(0o755)
    output = engine(*ONCE, f"--volume={engine.path}:/over:O", "volume", "/over/script")
    assert output == "/srv/new /srv/www\n/over/special\n" and (engine.folder / "script").exists()


def test_buildah_keeps_what_each_run_wrote(engine_host, container_archive):
    def buildah(*words):
        return output_of(*engine_host.inside, "buildah", "--root=/var/lib/b", "--runroot=/run/b", *words).strip()

    name = buildah("from", "--quiet", f"docker-archive:{container_archive}")
    start = ["run", "--runtime=solo5-nabla-oci", "--network=none", name, "--", "sh", "-ec"]
    buildah(*start, "echo one >/count; rm /etc/group")
    assert buildah(*start, "echo two >>/count; cat /count; echo /etc/g*") == "one\ntwo\n/etc/g*"
    assert engine_host.path(buildah("mount", name) + "/count").read_text() == "one\ntwo\n"


def test_write_to_a_plain_root_lands_there_and_survives_a_kill(oci):
    name = oci.start("sh", "-c", "echo kept >/etc/word; echo ready; sleep 1000")
    wait_until(lambda: "ready" in oci.output(name), "the write")
    oci.must("delete", "--force", name)
    assert (oci.root / "etc/word").read_text() == "kept\n" == oci.shell("cat /etc/word")


@pytest.mark.parametrize("end", ["kill {} KILL", "kill --all {} KILL", "pause {}; delete --force {}"])
def test_store_through_a_mapping_survives_a_kill(oci, special, end):
    output_of("cp", special, oci.root)
    *words, name = oci.bundle("/special", "store")
    running = oci.launch("run", *words, name)
    running.expect("ready")
    for command in end.replace("{}", name).split(";"):
        oci.must(*command.split())
    running.finish()
    assert (oci.root / "stored").read_text() == "mapped"


def test_unchanged_program_is_mapped_from_the_image_and_a_changed_one_is_not(oci):
    script = "cp /bin/busybox /tmp/sleep; echo ready; read _; exec /tmp/sleep 1000"
    *words, name = oci.bundle("sh", "-c", script)
    running = oci.launch("run", *words, name, stdin=subprocess.PIPE)
    running.expect("ready")

    def mapped_code():
        lines = Path(f"/proc/{oci.state(name)['pid']}/maps").read_text().splitlines()
        return sum(" r-x" in line and str(oci.cache) in line for line in lines)

    before = mapped_code()
    running.stdin.close()
    wait_until(lambda: mapped_code() == before - 1, "the copy to run")


def test_file_that_looks_like_the_images_but_has_moved_there_keeps_its_bytes(oci):
    for name in "abc":
        (oci.root / name / "inner").mkdir(parents=True)
        (oci.root / name / "inner/word").write_text(name)
        os.utime(oci.root / name / "inner/word", (0, 0))
    # The guest forgets a name a second after its last use.
    script = "mv /a /old; mkdir /a; mv /b/inner /a; rmdir /b; mv /c /b; cat /?/inner/word; sleep 2.5; cat /?/inner/word"
    assert oci.shell(script) == "bcbc"


def test_set_user_id_file_is_refused_where_other_users_could_run_it(public_oci):
    assert "not permitted" in public_oci.run("chmod", "4755", "/bin/busybox").stderr
    public_oci.folder.chmod(0o700)
    public_oci.shell("chmod 4755 /bin/busybox")
    assert (public_oci.root / "bin/busybox").stat().st_mode & 0o4000


def test_root_is_not_private_if_a_list_or_another_mount_lets_others_in(public_oci):
    oci = public_oci
    (closed := oci.folder / "closed").mkdir(0o710)
    (oci.folder / "open").mkdir()
    oci.root = oci.root.rename(closed / "root")
    oci.shell("chmod 2755 /bin/busybox; chmod 755 /bin/busybox")

    for part in "", "/bin":
        script = f'mount --bind {oci.root}{part} {oci.folder}/open; exec "$@"'
        oci.inside = ["unshare", "--mount", "sh", "-ec", script, "sh"]
        assert "not permitted" in oci.run("chmod", "2755", "/bin/busybox").stderr
    oci.inside = ()

    # The owner, the user 4242, the group, the mask and others.
    entries = [(0x1, 7, -1), (0x2, 1, 4242), (0x4, 0, -1), (0x10, 1, -1), (0x20, 0, -1)]
    packed = b"".join(struct.pack("HHi", *entry) for entry in entries)
    os.setxattr(closed, "system.posix_acl_access", struct.pack("I", 2) + packed)
    assert "not permitted" in oci.run("chmod", "2755", "/bin/busybox").stderr


def test_file_server_has_no_files_of_the_host_in_a_user_namespace(public_oci):
    mapping = [{"containerID": 0, "hostID": 200000, "size": 65536}]
    linux = {"namespaces": [*NAMESPACES, {"type": "user"}], "uidMappings": mapping, "gidMappings": mapping}
    name = public_oci.start("sh", "-c", "echo ready; sleep 1000", linux=linux)
    wait_until(lambda: "ready" in public_oci.output(name), "the script")
    [server] = [pid for pid, it in descendants(public_oci.state(name)["pid"]).items() if it == "fileserver"]
    assert all(it.isdigit() for it in os.listdir(f"/proc/{server}/root"))


def test_podmans_mount_points_are_made_where_the_images_links_lead_inside_the_root(oci, tmp_path):
    for name in "outside", "data":
        (tmp_path / name).mkdir()
    (tmp_path / "data/word").write_text("mounted\n")
    (oci.root / "nowhere").symlink_to("/not/yet")
    (oci.root / "way-out").symlink_to(f"/host/{os.getpid()}/root{tmp_path}/outside")
    sources = {"/host": "/proc", "/nowhere": tmp_path / "data", "/way-out/made": tmp_path / "data"}
    mounts = [{"destination": at, "source": str(it), "options": ["rbind"]} for at, it in sources.items()]
    podmans = {"annotations": {"io.container.manager": "libpod"}, "root": {"readonly": True}}
    own = [{"destination": at, "type": kind} for at, kind in (("/proc", "proc"), ("/dev", "tmpfs"))]
    oci.run("true", mounts=own + mounts, **podmans)
    assert not os.listdir(tmp_path / "outside")
    (oci.root / "not/yet").rmdir()
    assert oci.shell("cat /not/yet/word", mounts=[*own, mounts[1]], **podmans) == "mounted\n"


def test_device_can_be_anywhere_in_the_root_and_is_not_left_there(oci):
    linux = {"devices": [{"path": "/srv/sink", "type": "c", "major": 1, "minor": 3, "gid": 6}]}
    for _ in range(2):
        assert oci.shell("echo lost >/srv/sink; cat /srv/sink; stat -c %t:%T:%g /srv/sink", linux=linux) == "1:3:6\n"
    assert (oci.root / "srv/sink").read_text() == ""


def test_what_the_host_has_mounted_inside_a_root_is_out_of_reach(oci, tmp_path):
    if why := why_not_here():
        pytest.skip(why)
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").touch()
    script = f'mount --bind {outside} {oci.root}/root; exec "$@"'
    oci.inside = ["unshare", "--mount", "sh", "-ec", script, "sh"]
    assert oci.shell("touch /root/new; ls /root") == "new\n"
    assert os.listdir(outside) == ["secret"]
