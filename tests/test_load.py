"""`load`, `pull`, `tag`, `images` and `rmi`."""

import gzip
import json
import lzma
import os
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest
from framework.archives import (
    CONFIG,
    INDEX,
    MANIFEST,
    Layout,
    base,
    digest,
    entry,
    layout_of,
    skopeo,
    succeed,
    tar,
)
from framework.guest import BIN, BUILD, wait_until
from framework.images import nabla, output_of


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SOLO5_NABLA_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def refuse(*words, cause):
    result = nabla(*words)
    assert result.returncode == 1 and cause in result.stderr and "\033" not in result.stderr, result.stderr
    assert succeed("images", "-q") == ""


def example(folder):
    top = tar(
        entry("srv/.wh.gone"),
        entry("srv/old/.wh..wh..opq"),
        entry("srv/old/new", b"new\n", uid=70, gid=3_000_000, mode=0o4640, mtime=86400),
        entry(
            "srv/twin", type=tarfile.LNKTYPE, linkname="srv/old/new", uid=70, gid=3_000_000, mode=0o4640, mtime=86400
        ),
    )
    layout = Layout(folder)
    script = "busybox find . | busybox sort; busybox stat -c '%u:%g %a %h %Y' twin; busybox id -u; pwd; echo $A"
    config = {"Env": ["A=é = b"], "User": "web", "WorkingDir": "/srv", "Labels": {"a": "\033[2J\x9b"}}
    image = layout.image(base(), top, Entrypoint=["busybox", "sh", "-c"], Cmd=[script], StopSignal="SIGQUIT", **config)
    return layout.finish(image)


EXAMPLE_OUTPUT = ".\n./old\n./old/new\n./twin\n70:3000000 4640 2 86400\n70\n/srv\né = b\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return example(tmp_path_factory.mktemp("original") / "layout")


def test_settings_are_dockers(original, home):
    assert succeed("load", original) == "Loaded image: app:latest\n"
    assert succeed("run", "app") == EXAMPLE_OUTPUT
    assert succeed("run", "app", "busybox cat old/new /etc/hostname") == "new\nnabla\n"
    assert succeed("run", "--entrypoint", "busybox", "app", "grep", "-c", "^nameserver", "/etc/resolv.conf") != "0\n"
    listed = succeed("images", "--json")
    assert "\033" not in listed and "\x9b" not in listed
    [image] = json.loads(listed)
    assert (image["labels"], image["stop_signal"], image["created"]) == ({"a": "\033[2J\x9b"}, "SIGQUIT", 1577934245)
    layers = json.loads(succeed("image", "inspect", "app"))[0]["RootFS"]["Layers"]
    devices = [f"--device={home}/images/.layers/{layer.removeprefix('sha256:')}" for layer in layers]
    output_of("fsck.erofs", *devices, home / "images/app:latest.image")


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ([], "docker-archive:redis.tar:docker.io/library/redis:latest"),
        ([], "oci-archive:redis.tar"),
        (["--dest-compress", "--dest-compress-format=zstd"], "oci-archive:redis.tar:latest"),
        ([], "dir:redis.tar"),
    ],
)
def test_what_skopeo_writes_loads(original, options, target):
    skopeo(*options, f"oci:{original}", target)
    assert succeed("load", "-i", "redis.tar") == "Loaded image: redis:latest\n"
    assert succeed("run", "docker.io/library/redis") == EXAMPLE_OUTPUT


def test_what_podman_saves_loads(podman_store):
    example("first")
    podman_store("pull oci:first")
    podman_store("tag first docker.io/library/second:2")
    podman_store("save --multi-image-archive -o both.tar first second:2")
    podman_store("save --format=oci-archive -o oci.tar first")
    assert succeed("load", "both.tar") == "Loaded image: localhost/first:latest\nLoaded image: second:2\n"
    assert succeed("run", "second:2") == EXAMPLE_OUTPUT
    succeed("rmi", "first")
    succeed("load", "oci.tar")
    assert succeed("run", "first") == EXAMPLE_OUTPUT


def zstd_in_frames(data):
    skipped = struct.pack("<II", 0x184D2A50, 3) + b"abc"
    return skipped.join(subprocess.check_output(["zstd", "-q"], input=part) for part in (data[:700], data[700:]))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress, zstd_in_frames])
def test_a_compressed_archive_loads_from_a_pipe(compress):
    whole = subprocess.check_output(["tar", "-C", layout_of(tar(entry("a")), pack=zstd_in_frames), "-c", "."])
    result = subprocess.run([BIN / "solo5-nabla", "load"], input=compress(whole), capture_output=True)
    assert result.stdout == b"Loaded image: app:latest\n", result.stderr


def test_attributes_arrive(home):
    succeed("load", layout_of(tar(entry("a", b"data", pax_headers={"SCHILY.xattr.user.note": "one\ntwo"}))))
    assert b"\4\1\7\0noteone\ntwo" in (home / "images/app:latest.image").read_bytes()


def test_this_machines_platform_is_chosen():
    layout = Layout()
    images = [layout.image(tar(), architecture=name, Cmd=[name]) for name in ("arm64", "amd64")]
    layout.finish(layout.blob(INDEX, {"manifests": images[:1]}))
    refuse("load", "layout", cause="it has images for linux/arm64, and none for linux/amd64")
    succeed("load", layout.finish(layout.blob(INDEX, {"manifests": images})))
    assert json.loads(succeed("images", "--json"))[0]["command"] == ["amd64"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_what_else_an_index_lists_is_passed_over(is_nested):
    layout = Layout()
    absent = {"mediaType": MANIFEST, "digest": digest(b"absent"), "size": 6}
    artifact = {"config": layout.blob("application/vnd.example.config", b"\0"), "layers": []}
    entries = [
        absent,
        {**absent, "digest": "sha512:" + "0" * 128, "platform": {"os": "linux", "architecture": "arm64"}},
        layout.blob("application/xml", b"<xml/>"),
        layout.blob(MANIFEST, artifact),
        layout.blob(MANIFEST, {"config": {**absent, "mediaType": CONFIG}, "layers": []}),
    ]

    def load(*entries):
        index = {"manifests": [layout.blob(INDEX, {"manifests": entries})] if is_nested else entries}
        (layout.folder / "index.json").write_text(json.dumps(index))
        return "load", "layout"

    refuse(*load(*entries), cause=f"lacks the file blobs/sha256/{absent['digest'][7:]}")
    assert succeed(*load(*entries, layout.image(tar(entry("a"))))) == "Loaded image: layout:latest\n"


@pytest.mark.parametrize("root", [{"type": "layers"}, {"type": "layers", "diff_ids": None}])
def test_an_image_without_layers_loads_as_go_writes_it(root):
    layout = Layout()
    process = dict.fromkeys(["Cmd", "Env", "Entrypoint", "Labels", "Volumes", "ExposedPorts"])
    config = layout.blob(CONFIG, {"os": "linux", "architecture": "amd64", "config": process, "rootfs": root})
    layout.finish(layout.blob(MANIFEST, {"schemaVersion": 2, "config": config, "layers": None}))
    assert succeed("load", "layout") == "Loaded image: app:latest\n"


@pytest.mark.parametrize("tag", ["alpine", "_7"])
def test_a_bare_reference_is_a_tag(tag):
    succeed("build", "-t", "alpine", "--program", "/bin/true")
    mine, layout = succeed("images", "-q", "alpine"), Layout("redis.tar")
    assert succeed("load", layout.finish(layout.image(tar()), name=tag)) == f"Loaded image: redis:{tag}\n"
    assert succeed("load", layout.finish(layout.image(tar()), name=f"x/alpine@{digest(b'')}")).count("ID: ") == 1
    assert succeed("images", "-q", "alpine") == mine


def test_a_digest_names_an_image():
    layout = Layout()
    manifest = layout.image(base(), Cmd=["busybox", "id"], User=":5")
    succeed("load", layout.finish(index := layout.blob(INDEX, {"manifests": [manifest]})))
    for name in f"app@{manifest['digest']}", f"docker.io/library/app:any@{index['digest']}":
        assert succeed("run", name).startswith("uid=0(root) gid=5")
    for name in f"app@{digest(b'')}", f"other@{index['digest']}":
        assert f"there is no image {name}" in nabla("run", "--pull=never", name).stderr
    succeed("tag", f"app@{index['digest']}", "other")
    assert succeed("rmi", f"app@{index['digest']}") == "Untagged: app:latest\n"


def test_every_blob_is_verified():
    folder = layout_of(tar(entry("a", b"data")), pack=bytes)
    for blob in (folder / "blobs/sha256").iterdir():
        whole = blob.read_bytes()
        blob.write_bytes(whole.replace(b"data", b"date") if b"data" in whole else whole + b" ")
        refuse("load", "layout", cause=f"{blob.name} doesn't match its digest")
        blob.write_bytes(whole)


def test_nothing_is_written_outside_the_store(tmp_path):
    (tmp_path / "victim").mkdir()
    link = entry("out", type=tarfile.SYMTYPE, linkname=str(tmp_path / "victim"))
    succeed("load", layout_of(tar(link, entry("out/a"), entry(f"{tmp_path}/victim/b"))))
    assert list((tmp_path / "victim").iterdir()) == []


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([entry("a/../../\033b")], "leads out of the image's root"),
        ([entry("a", type=tarfile.LNKTYPE, linkname="/etc/shadow")], "is no file of the image"),
        ([entry("a", type=tarfile.SYMTYPE, linkname="a"), entry("a/b")], "loop of links"),
        ([entry("a" * 256)], "longer than 255"),
        ([entry("a", pax_headers={"comment": "a" * (1 << 20)})], "more than 1 MiB"),
        ([entry("a", bytes(5 << 20))], "unpacks to more than 4 MiB; if it should, raise --max-size"),
        ([entry(str(number), b"a") for number in range(1100)], "unpacks to more than 4 MiB"),
    ],
)
def test_a_bad_layer_is_refused(home, entries, cause):
    refuse("load", "--max-size=4M", layout_of(tar(*entries)), cause=cause)
    assert list((home / "images/.scratch").iterdir()) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "neither manifest.json nor index.json"),
        (b"text\n" * 200, "not a tar file"),
        (tar(entry("bin/sh")), "build --rootfs"),
        (tar(entry("index.json", bytes(9000)))[:5000], "cut short"),
        (tar(entry("manifest.json", b'[{"Config": "../../etc/passwd"}]')), "lacks the file"),
        (gzip.compress(bytes(5 << 20)), "unpacks to more than"),
    ],
    ids=range(6),
)
def test_what_is_no_archive_is_refused(content, cause):
    Path("a.tar").write_bytes(content)
    refuse("load", "--max-size=4M", "a.tar", cause=cause)


def test_a_slow_load_shows_progress():
    command = [BIN / "solo5-nabla", "load"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as load:
        os.set_blocking(load.stderr.fileno(), False)
        wait_until(lambda: load.stdin.write(bytes(512)) and b"read " in (load.stderr.read() or b""), "progress")
        load.kill()


def test_names_come_and_go_as_in_docker():
    layout = Layout()
    layout.finish(layout.image(tar(entry("a"))), name=None)
    succeed("load", "-t", "docker.io/library/app:1", "layout")
    succeed("tag", "app:1", "example.org/team/app")
    head, *rows = [line.split("  ") for line in succeed("images").splitlines()]
    assert [word.strip() for word in head if word] == ["REPOSITORY", "TAG", "IMAGE ID", "CREATED", "SIZE"]
    assert [row[0] for row in rows] == ["app", "example.org/team/app"]
    whole = succeed("images", "-q", "--no-trunc", "app").strip()
    assert (layout.folder / "blobs" / whole.replace(":", "/")).exists()
    assert "has 2 names" in nabla("rmi", whole[7:11]).stderr
    assert succeed("rmi", "app:1") == "Untagged: app:1\n"
    assert succeed("rmi", whole[7:11]) == f"Untagged: example.org/team/app:latest\nDeleted: {whole}\n"


def test_an_image_without_a_name_takes_none_from_another():
    succeed("build", "-t", "layout", "--program", "/bin/true")
    layout = Layout()
    layout.finish(layout.image(base(), Cmd=["busybox", "echo", "loaded"]), name=None)
    words = succeed("load", "layout").split()
    assert words[:3] == ["Loaded", "image", "ID:"] and "<none>" in succeed("images")
    assert (succeed("run", "layout"), succeed("run", words[3][7:19])) == ("", "loaded\n")


def test_a_file_of_version_1_still_runs(home):
    succeed("build", "-t", "app", "--program", "/bin/echo")
    whole = (home / "images/app:latest.image").read_bytes()
    old = {"created": 1, "command": ["/bin/echo", "old"], "environment": [], "working_folder": None, "user": None}
    settings = json.dumps({**old, "passwd": "", "group": ""}).encode().ljust(4080)
    footer = struct.pack("<II", 4080, 1) + b"NABLAIMG"
    (home / "images/docker.io+library+old:1.image").write_bytes(whole[:-4096] + settings + footer)
    assert succeed("run", "docker.io/library/old:1") == "old\n"
    assert succeed("run", succeed("images", "-q", "docker.io/library/old").strip()) == "old\n"


def test_an_image_of_a_unikernel_runs():
    unikernel = entry("boot/hello", (BUILD / "unikernels/hello.nabla").read_bytes())
    succeed("load", layout_of(tar(unikernel), Entrypoint=["/boot/hello"], Cmd=["image"]))
    assert "image" in succeed("run", "app") and "caller" in succeed("run", "app", "caller")
    assert nabla("run", "--block:disk=/dev/null", "app").stderr.startswith("solo5-nabla: the image app:latest ")


def test_pull_from_a_registry(original, registry):
    name = f"{registry}/team/app"
    refuse("pull", name, cause=f"can't pull {name}:latest")
    skopeo("--dest-tls-verify=false", "--format=v2s2", "--digestfile=digest", f"oci:{original}", f"docker://{name}")
    refuse("pull", "--tls-verify", name, cause="can't pull")
    assert succeed("pull", name) == f"Status: Downloaded newer image for {name}:latest\n{name}:latest\n"
    assert succeed("run", name) == EXAMPLE_OUTPUT
    pinned, whole_id = f"{name}@{Path('digest').read_text()}", succeed("images", "-q", "--no-trunc", name)
    succeed("rmi", pinned)
    assert succeed("pull", "-q", pinned) == whole_id
    assert succeed("run", pinned) == EXAMPLE_OUTPUT


def test_a_pulled_tag_is_also_known_by_the_digest_of_its_index(registry):
    layout, name = Layout(), f"{registry}/app"
    manifests = [layout.image(base(), architecture=it, Cmd=["busybox", "echo", it]) for it in ("arm64", "amd64")]
    layout.finish(layout.blob(INDEX, {"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}))
    skopeo("--all", "--dest-tls-verify=false", "--digestfile=digest", "oci:layout", f"docker://{name}")
    succeed("pull", name)
    assert succeed("run", f"{name}@{Path('digest').read_text()}") == "amd64\n"
