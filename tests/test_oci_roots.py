"""solo5-nabla-oci packs a root once, finds it again, and never takes one root for another."""

import os
import shutil
import subprocess

import pytest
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
    assert "raise --cache-size" in own(f"--cache-size={mebibytes}M", "run", *own.bundle("true")).stderr


def test_cache_may_be_removed_under_a_running_guest(own):
    name = own.start("sleep", "1000")
    shutil.rmtree(own.cache)
    assert own.must("exec", name, "head", "-c4", "/etc/passwd") == "root" == own.shell("head -c4 /etc/passwd")
