"""`save`, `import`, `push`, `run --pull`, `image` and `system df`."""

import gzip
import io
import json
import lzma
import os
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest
from framework.archives import BUSYBOX, base, entry, layout_of, skopeo, succeed, tar
from framework.guest import BIN
from framework.images import nabla, output_of

LONG = "d" * 200 + "/" + "é" * 100
# The owner, the group and the others may read.
ACL = struct.pack("<I" + "HHi" * 3, 2, 1, 4, -1, 4, 4, -1, 0x20, 4, -1)
SETTINGS = {
    "Cmd": ["echo", "é $A"],
    "Entrypoint": ["busybox"],
    "Env": ["A=1 = 2"],
    "ExposedPorts": {"53/udp": {}, "80/tcp": {}},
    "Labels": {"a": "\033b"},
    "StopSignal": "SIGQUIT",
    "User": "web",
    "Volumes": {"/data": {}},
    "WorkingDir": "/srv",
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SOLO5_NABLA_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def refuse(*words, cause, status=1, **how):
    result = nabla(*words, **how)
    assert (result.returncode, result.stdout) == (status, "") and cause in result.stderr, result


def every_kind(**extended):
    attributes = {f"SCHILY.xattr.{name}": value for name, value in {"user.note": "one\ntwo", **extended}.items()}
    owned = {"uid": 70, "gid": 3_000_000, "mode": 0o6750, "mtime": 86400.25, "pax_headers": attributes}
    return tar(
        entry("d" * 200, type=tarfile.DIRTYPE, mode=0o1777, uid=5),
        entry(LONG, b"data" * 2000, **owned),
        entry("empty", mtime=1 << 33),
        entry("link", type=tarfile.SYMTYPE, linkname=LONG, mode=0o777, uid=9),
        entry("loop", type=tarfile.BLKTYPE, devmajor=259, devminor=70000),
        entry("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        entry("pipe", type=tarfile.FIFOTYPE),
        entry("twin", type=tarfile.LNKTYPE, linkname=LONG, **owned),
    )


def members(layer):
    fields = "type", "mode", "uid", "gid", "mtime", "linkname", "devmajor", "devminor"
    with tarfile.open(fileobj=io.BytesIO(layer)) as archive:
        return {
            member.name: (
                [getattr(member, field) for field in fields],
                {key: value for key, value in member.pax_headers.items() if key.startswith("SCHILY.")},
                member.isfile() and archive.extractfile(member).read(),
            )
            for member in archive
            if member.name != "."
        }


def saved_layer(path):
    with tarfile.open(path) as archive:
        [image] = json.load(archive.extractfile("manifest.json"))
        [layer] = image["Layers"]
        return archive.extractfile(layer).read()


def inspect(name):
    return json.loads(succeed("image", "inspect", name))[0]


def import_empty(*words):
    Path("empty.tar").write_bytes(tar())
    return succeed("import", "empty.tar", *words).strip()


def test_files_and_settings_survive_save_and_load():
    layer = every_kind(**{"system.posix_acl_access": ACL.decode(errors="surrogateescape"), "security.x": "y"})
    succeed("load", layout_of(layer, **SETTINGS))
    succeed("save", "-o", "first.tar", "app")
    assert members(saved_layer("first.tar")) == members(layer)
    succeed("image", "rm", "app")
    assert succeed("image", "load", "first.tar") == "Loaded image: app:latest\n"
    assert (inspect("app")["Config"], inspect("app")["Created"][:19]) == (SETTINGS, "2020-01-02T03:04:05")
    assert subprocess.check_output([BIN / "solo5-nabla", "save", "app"]) == Path("first.tar").read_bytes()


@pytest.mark.parametrize("transport", ["docker-archive", "oci-archive"])
def test_skopeo_reads_what_is_saved(transport):
    succeed("load", layout_of(every_kind(), **SETTINGS))
    succeed("save", "-o", "app.tar", "app")
    skopeo(f"{transport}:app.tar", "oci:copy:latest")
    succeed("load", "copy")
    succeed("save", "-o", "copy.tar", "copy")
    assert (members(saved_layer("copy.tar")), inspect("copy")["Config"]) == (members(every_kind()), SETTINGS)


def test_podman_loads_what_is_saved(podman_store):
    succeed("load", layout_of(every_kind(), **SETTINGS))
    succeed("save", "-o", "app.tar", "app")
    assert "docker.io/library/app:latest" in podman_store("load -i app.tar")
    assert json.loads(podman_store("image inspect docker.io/library/app"))[0]["Config"] == SETTINGS
    root = Path(podman_store("image mount docker.io/library/app").strip())
    status = (root / "twin").stat()
    assert (status.st_uid, status.st_gid, status.st_mode, status.st_nlink) == (70, 3_000_000, 0o106750, 2)
    assert (os.getxattr(root / LONG, "user.note"), (root / "link").read_bytes()) == (b"one\ntwo", b"data" * 2000)
    assert (root / "loop").stat().st_rdev == os.makedev(259, 70000)


def test_a_sandbox_survives_save_and_load():
    succeed("build", "-t", "app", "--program", BUSYBOX, "--sandbox-deny=mkdir,mkdirat")
    succeed("save", "-o", "app.tar", "app")
    succeed("load", "-t", "copy", "app.tar")
    assert succeed("run", "copy", "busybox", "sh", "-c", "busybox mkdir /tmp/a || echo denied") == "denied\n"
    refuse("load", layout_of(tar(), Labels={"solo5-nabla.sandbox": "{"}), cause="the label solo5-nabla.sandbox")


def test_save_takes_names_as_docker_does():
    first = import_empty("app:1", "-c", "USER 1")
    import_empty("app:2", "-c", "USER 2")
    succeed("tag", "app:1", "example.org/other")
    succeed("save", "-o", "all.tar", "app", "example.org/other:latest")
    succeed("save", "-o", "unnamed.tar", first[:19])
    names = ["app:1", "example.org/other:latest", "app:2"]
    assert succeed("load", "all.tar") == "".join(f"Loaded image: {name}\n" for name in names)
    assert [inspect(name)["Config"]["User"] for name in names] == ["1", "1", "2"]
    assert json.loads(output_of("tar", "-xOf", "unnamed.tar", "manifest.json"))[0]["RepoTags"] == []


def test_a_failed_save_leaves_the_old_file():
    Path("old.tar").write_text("old")
    succeed("build", "-t", "odd", "--copy", "old.tar:/.wh.etc")
    import_empty("app")
    refuse("save", "-o", "old.tar", "app", "absent", cause="there is no image absent:latest")
    refuse("save", "-o", "old.tar", "odd", cause="a layer can't hold /.wh.etc")
    refuse("save", "-o", "/dev/full", "app", cause="No space left")
    limited = subprocess.run(["prlimit", "--fsize=1000", "--core=0", BIN / "solo5-nabla", "save", "-o=old.tar", "app"])
    assert limited.returncode != 0
    assert (Path("old.tar").read_text(), sorted(os.listdir())) == ("old", ["empty.tar", "home", "old.tar"])


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
def test_import_keeps_every_kind_of_file(compress):
    printed = subprocess.check_output([BIN / "solo5-nabla", "import", "-", "app"], input=compress(every_kind()))
    assert printed.decode() == inspect("app")["Id"] + "\n"
    succeed("save", "-o", "app.tar", "app")
    assert members(saved_layer("app.tar")) == members(every_kind())


def test_import_applies_changes():
    Path("root.tar").write_bytes(base())
    changes = ['CMD ["echo", "é $A"]', 'entrypoint ["busybox"]', "ENV A 0", 'ENV A="1 = 2"', "EXPOSE 80 53/udp"]
    changes += ["LABEL a=\033b", "STOPSIGNAL SIGQUIT", "USER web", "VOLUME /data", "WORKDIR srv"]
    succeed("import", *(f"--change={change}" for change in changes), "root.tar", "app")
    assert inspect("app")["Config"] == SETTINGS
    assert succeed("run", "app", "sh", "-c", "busybox id -u; pwd; echo $A") == "70\n/srv\n1 = 2\n"
    assert inspect(import_empty("-c", "CMD a $B"))["Config"]["Cmd"] == ["/bin/sh", "-c", "a $B"]


@pytest.mark.parametrize(
    ("content", "change", "cause"),
    [
        (b"", "USER 1", "it is empty"),
        (b"text\n" * 200, "USER 1", "not a tar file"),
        (tar(entry("a", bytes(9000)))[:5000], "USER 1", "shorter than"),
        (tar(entry("../a")), "USER 1", "leads out of"),
        (tar(entry("a", bytes(2 << 20))), "USER 1", "raise --max-size"),
        (tar(*(entry(str(number)) for number in range(2100))), "USER 1", "raise --max-size"),
        (tar(), "RUN true", "expected CMD"),
        (tar(), "ENV A=${B%c}", "expected $NAME"),
        (tar(), "ENV A='b", "not closed"),
        (tar(), "EXPOSE 80:80", "expected ports"),
    ],
    ids=range(10),
)
def test_a_bad_import_stores_nothing(content, change, cause):
    Path("root.tar").write_bytes(content)
    refuse("import", "--max-size=1M", "-c", change, "root.tar", "app", cause=cause)
    assert succeed("images", "-q") == ""


@pytest.mark.full
def test_what_is_pushed_is_pulled_by_run(registry):
    name = f"{registry}/team/app"

    def push(word):
        succeed("build", "-t", name, "--program", "/bin/echo", "--", "echo", word)
        tag, _, digest = succeed("push", name).split()
        succeed("rmi", name)
        assert tag == "latest:"
        return digest

    refuse("push", name, cause=f"there is no image {name}:latest")
    refuse("run", name, cause=f"{name} was not pulled", status=125)
    first = push("first")
    refuse("run", "--pull=never", name, cause="no image has that name", status=125)
    refuse("policy", name, cause="no image has that name")
    assert succeed("run", name) == "first\n"
    succeed("tag", name, "old")
    push("second")
    succeed("tag", "old", name)
    refuse("push", "--tls-verify", name, cause=f"can't push {name}:latest")
    assert (succeed("run", name), succeed("run", "--pull=always", name)) == ("first\n", "second\n")
    assert succeed("run", "--rm", "--name=pinned", f"{name}@{first}") == "first\n"


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """Puts a script in skopeo's place, which only writes its arguments to this file, and fails."""
    script = tmp_path / "bin/skopeo"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/asked\nexit 1\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
    for folder in "build", "redis":
        Path(folder).mkdir()
    Path("hello.nabla").touch()
    return tmp_path / "asked"


@pytest.mark.parametrize(
    "words",
    [
        "kv.nabla",
        "kv.nabal",
        "./kv",
        "/absent/kv",
        "build/kv",
        "biuld/unikernels/kv.nabla",
        "v1.0/kv.hvt",
        "hello",
        "--block:storage=disk kv",
        "0123456789ab",
        "--pull=never nginx",
    ],
)
def test_a_mistyped_path_is_not_pulled(asked, words):
    status = 125 if words.endswith(("0123456789ab", "nginx")) else 1
    refuse("run", *words.split(), cause="No such file or directory", status=status)
    assert not asked.exists()


@pytest.mark.parametrize("words", ["nginx", "redis", "team/app", "a.b:1.2", "--pull=missing build/kv"])
def test_a_name_is_pulled(asked, words):
    refuse("create", *words.split(), cause="was not pulled")
    assert f"docker://{words.split()[-1]}" in asked.read_text()


def test_prune_and_df_spare_what_instances_have():
    def counts():
        return succeed("system", "df", "--format={{.Type}} {{.TotalCount}} {{.Active}}").splitlines()

    unnamed, kept, named = import_empty(), import_empty(), import_empty("app")
    succeed("tag", "app", "other")
    succeed("create", "--name=user", "-v", "data:/data:size=16M", kept, "true")
    assert counts() == ["Images 3 1", "Containers 1 0", "Local Volumes 1 1"]
    assert succeed("system", "df").split("\n")[1].split() == ["Images", "3", "1", "59.4kB", "32.8kB", "(55%)"]
    assert inspect(named[7:12])["RepoTags"] == ["app:latest", "other:latest"]
    assert "Deleted" not in succeed("image", "prune", input="n\n")
    assert succeed("image", "prune", "-f") == f"Deleted Images:\ndeleted: {unnamed}\n\nTotal reclaimed space: 16.4kB\n"
    removed = f"untagged: app:latest\nuntagged: other:latest\ndeleted: {named}\n"
    assert succeed("image", "prune", "-af") == f"Deleted Images:\n{removed}\nTotal reclaimed space: 16.4kB\n"
    assert succeed("image", "ls", "-q", "--no-trunc") == f"{kept}\n"
    succeed("rm", "user")
    assert counts() == ["Images 1 0", "Containers 0 0", "Local Volumes 1 0"]


def test_images_are_filtered_and_inspected_as_in_docker():
    def listed(*filters):
        return sorted(succeed("images", "--format={{.Repository}}", *(f"--filter={it}" for it in filters)).split())

    unnamed, named = import_empty(), import_empty("-c", "LABEL keep=1", "app")
    import_empty("-c", "LABEL other=1", "team/app:2")
    assert succeed("images", "-qf", "dangling=true", "--no-trunc") == f"{unnamed}\n"
    assert (listed("reference=a*"), listed("reference=*/*:2", "reference=app")) == (["app"], ["app", "team/app"])
    assert (listed("label=keep=1"), listed("label=keep", "label=other"), listed("until=1h")) == (["app"], [], [])
    refuse("images", "-f", "colour=red", cause="expected dangling")
    assert succeed("inspect", "-f", "{{.Id}}", "app") == f"{named}\n"
    assert "No such container" in nabla("container", "inspect", "app").stderr
    succeed("image", "prune", "-af", "--filter=label!=keep")
    assert listed() == ["app"]


def test_an_image_that_loses_its_last_name_stays_under_its_id():
    def unnamed():
        return sorted(succeed("images", "-qf", "dangling=true", "--no-trunc").split())

    first = import_empty("-c", "USER 1", "app")
    succeed("save", "-o", "first.tar", "app")
    second = import_empty("-c", "USER 2", "app")
    import_empty("-c", "USER 3", "other")
    succeed("tag", "other", "app")
    assert unnamed() == sorted([first, second])
    succeed("load", "first.tar")
    assert unnamed() == [second] and inspect("app")["Id"] == first
