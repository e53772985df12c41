"""solo5-nabla-oci packs a root once, finds it again, and never takes one root for another."""

import os
import shutil
import subprocess

import pytest
from framework.guest import ROOT
from framework.images import output_of
from framework.oci import Runtime


@pytest.fixture
def own(tmp_path, container_root):
    """As `oci`, with a root and a cache that the test may change."""
    subprocess.run(["cp", "-a", container_root, tmp_path / "root"], check=True)
    shutil.rmtree(tmp_path / "root/guests")
    runtime = Runtime(tmp_path, tmp_path / "root", tmp_path / "cache")
    yield runtime
    runtime.close()


def packed(runtime):
    return {path.stat().st_ino for path in runtime.cache.glob("*.erofs")}


@pytest.fixture
def on_overlay(own, tmp_path):
    """Runs a script in a container of a store like podman's, whose one image is `own.root`."""
    (store := tmp_path / "overlay").mkdir()
    (image := store / ("0" * 64)).mkdir()
    own.root = own.root.rename(image / "diff")

    def shell(container, script, mount="mount -t overlay none"):
        for name in "diff", "work", "merged":
            (store / container / name).mkdir(parents=True, exist_ok=True)
        (store / container / "lower").write_text(f"{image.name}/diff")
        mount += f" -o lowerdir={own.root},upperdir=$PWD/diff,workdir=$PWD/work merged"
        # The end of the namespace's first process ends a FUSE server too.
        enter = ["unshare", "--mount", "--pid", "--fork", "--mount-proc"]
        inside = [*enter, "sh", "-ec", f'cd {store / container}; {mount}; "$@"', "sh"]
        if not shell.has_mounted and subprocess.run([*inside, "true"], capture_output=True).returncode:
            pytest.skip(f"this fails in the temporary folder: {mount}")
        shell.has_mounted = True
        bundle = own.bundle("sh", "-ec", script, root={"path": str(store / container / "merged")})
        return output_of(*inside, own.program, f"--root={tmp_path}/state", "run", *bundle)

    shell.has_mounted = False
    return shell


def test_twenty_at_once_share_one_file(own):
    names = [own.bundle("sh", "-c", "echo ready; read _") for _ in range(20)]
    guests = [own.launch("run", *words, stdin=subprocess.PIPE) for words in names]
    for guest in guests:
        guest.expect("ready")
    [stored] = packed(own)
    for *_, name in names:
        assert os.stat(root := f"/proc/{own.state(name)['pid']}/fd/3").st_ino == stored, os.readlink(root)


def test_copy_of_a_root_is_stored_once(own, tmp_path):
    own.shell("true")
    subprocess.run(["cp", "-a", own.root, tmp_path / "copy"], check=True)
    os.utime(tmp_path / "copy/etc")
    own.shell("true", root={"path": str(tmp_path / "copy")})
    assert len(packed(own)) == 1


def test_change_that_keeps_size_and_time_is_seen(own):
    for text in "one", "two", "one":
        (own.root / "etc/word").write_text(text)
        os.utime(own.root / "etc/word", (0, 0))
        assert own.shell("cat /etc/word") == text
    assert len(packed(own)) == 2


def test_overlay_of_a_folder_that_changes_is_seen_to_change(own, tmp_path):
    for name in "upper", "work", "merged":
        (tmp_path / name).mkdir()
    mount = "mount -t overlay -o lowerdir=$PWD/root,upperdir=$PWD/upper,workdir=$PWD/work none merged"
    own.inside = ["unshare", "--mount", "sh", "-ec", f'cd {tmp_path}; {mount}; exec "$@"', "sh"]
    if subprocess.run([*own.inside, "true"], capture_output=True).returncode:
        own.inside = ()
        pytest.skip("no overlay can be mounted in the temporary folder")
    for layer, text in ("root", "one"), ("root", "two"), ("upper", "six"):
        (tmp_path / layer / "etc").mkdir(exist_ok=True)
        (tmp_path / layer / "etc/word").write_text(text)
        assert own.shell("cat /etc/word", root={"path": str(tmp_path / "merged")}) == text


def test_cache_keeps_the_roots_used_last_within_its_size(own):
    own.cache.mkdir()
    (own.cache / "mine.erofs").touch()

    def use(text):
        (own.root / "etc/word").write_text(text)
        os.utime(own.root / "etc/word", (0, 0))
        assert own.must(f"--cache-size={mebibytes}M", "run", *own.bundle("cat", "/etc/word")) == text
        return max(own.cache.glob("*.erofs"), key=lambda path: path.stat().st_mtime_ns)

    mebibytes = 100
    first = use("a")
    mebibytes = -(-first.stat().st_size * 2 >> 20)
    second = use("b")
    assert use("a") == first
    third = use("c")
    assert set(own.cache.glob("*.erofs")) == {first, third, own.cache / "mine.erofs"} and not second.exists()

    (own.root / "large").write_bytes(bytes(mebibytes << 20))
    bundle = own.bundle("true", root={"readonly": True})
    assert "raise --cache-size" in own(f"--cache-size={mebibytes}M", "run", *bundle).stderr


@pytest.mark.parametrize("script", ["truncate -s 101M large", "for _ in $(seq 20); do mkdir n; mv $d n; mv n $d; done"])
def test_container_starts_again_though_its_root_can_no_longer_be_packed(own, script):
    for step in f"d={'d' * 250}; mkdir $d; echo kept >/word; {script}; cat /word", "cat /word":
        assert own.must("--cache-size=100M", "run", *own.bundle("sh", "-ec", step)) == "kept\n"
    assert "has no packed root" in own.log.read_text()


def test_container_gives_no_other_its_bytes_through_a_hard_link(own, on_overlay):
    (own.root / "one").write_text("image")
    os.utime(own.root / "one", (0, 0))
    os.link(own.root / "one", own.root / "two")
    with_index = "mount -t overlay none -o index=on"
    on_overlay("a", "printf other >/one; touch -d @0 /one", with_index)
    shutil.rmtree(own.root.with_name("solo5-nabla"))
    assert on_overlay("a", "cat /two", with_index) == "other"
    assert on_overlay("b", "cat /two", with_index) == "image"


@pytest.mark.parametrize("mount", ["mount -t overlay none -o redirect_dir=on", "fuse-overlayfs"])
def test_what_a_container_wrote_is_not_stored_with_its_image(own, on_overlay, mount):
    on_overlay("a", "mv /etc /moved; echo private$((6 * 7)) >/word", mount)
    assert on_overlay("a", "head -c4 /moved/passwd; cat /word", mount) == "rootprivate42\n"
    stored = own.root.parent.rglob("*.erofs")
    assert [b"private42" in path.read_bytes() for path in stored] == [False]


def test_file_of_the_image_is_read_as_it_was_written_under_fuse_overlayfs(own, on_overlay):
    (own.root / "word").write_text("old")
    # A truncation leaves nothing in the host's page cache that could hide the lower file.
    script = "exec 3<>/word; truncate -s 0 /word; truncate -s 3 /word; cat <&3"
    assert on_overlay("a", script, "fuse-overlayfs") == "\0\0\0"


def test_listing_of_a_folder_that_changes_is_not_disturbed_by_another(own, on_overlay):
    output_of("gcc", "-static", "-o", own.root / "two_listings", ROOT / "tests/oci/two_listings.c")
    assert on_overlay("a", "cd /root; touch $(seq 20); /two_listings; ls") == "20\n"


def test_cache_may_be_removed_under_a_running_guest(own):
    name = own.start("sleep", "1000")
    shutil.rmtree(own.cache)
    assert own.must("exec", name, "head", "-c4", "/etc/passwd") == "root" == own.shell("head -c4 /etc/passwd")
