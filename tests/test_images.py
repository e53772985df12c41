"""`build`, `images`, `rmi`, and what `run` makes of an image's command line."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from framework.blkserver import assert_refused
from framework.guest import BIN, BUILD, wait_until
from framework.images import nabla, output_of

BUSYBOX = shutil.which("busybox")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SOLO5_NABLA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SOLO5_BLKSERVER", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def build(*words, name="app"):
    result = nabla("build", "-t", name, *words)
    assert result.returncode == 0, result.stderr
    return result


def run(*words, **how):
    result = nabla("run", "--mpk=off", *words, stdin=subprocess.DEVNULL, **how)
    assert result.returncode == 0, result.stderr
    return result.stdout


def extract(home):
    output_of("fsck.erofs", "--extract=extracted", "--preserve", home / "images/app:latest.image")
    return Path("extracted").resolve()


def write(path, text, mode=0o644):
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.fixture
def with_libraries():
    """A program that prints 42, with a library beside it that needs another."""
    write("lib/inner.c", "int inner(void) { return 40; }")
    write("lib/outer.c", "int inner(void); int outer(void) { return inner() + 2; }")
    write("bin/main.c", '#include <stdio.h>\nint outer(void); int main(void) { printf("%d", outer()); }')
    output_of("gcc", "-shared", "-fPIC", "lib/inner.c", "-o", "lib/libinner.so")
    output_of("gcc", "-shared", "-fPIC", "lib/outer.c", "-Llib", "-linner", "-Wl,-rpath,$ORIGIN", "-olib/libouter.so")
    output_of("gcc", "bin/main.c", "-Llib", "-louter", "-Wl,-rpath,$ORIGIN/../lib", "-o", "bin/main")


def test_program_comes_with_its_libraries_byte_for_byte(home):
    build("--program", "/usr/sbin/nginx")
    root = extract(home)
    listed = [word for word in output_of("ldd", "/usr/sbin/nginx").split() if word.startswith("/")]
    for path in map(os.path.realpath, ["/usr/sbin/nginx", *listed]):
        assert (root / path[1:]).read_bytes() == Path(path).read_bytes()
    assert (root / "tmp").stat().st_mode & 0o7777 == 0o1777


def test_libraries_are_found_by_run_path_and_a_missing_one_is_named(with_libraries):
    build("--program", "bin/main")
    Path("lib/libinner.so").rename("libinner.so")
    assert_refused(nabla("build", "-t", "app", "--program", "bin/main"), "libouter.so needs libinner.so")
    assert run("app") == "42"
    build("--program", "bin/main", "-e", f"LD_LIBRARY_PATH={Path.cwd()}")
    assert run("app") == "42"


def test_script_comes_with_its_interpreter():
    build("--program", write("script", '#!/usr/bin/env dash\necho "hello $1"\n', 0o755))
    assert run("app", Path.cwd() / "script", "you") == "hello you\n"


def test_rootfs_keeps_modes_links_and_its_own_users(home):
    write("root/etc/passwd", "ann:x:7:8::/home/ann:/bin/sh\n")
    write("root/private/secret", "text", 0o4710).with_name("other").hardlink_to("root/private/secret")
    os.utime("root/private/secret", ns=(0, 1_500_000_000_123_456_789))
    Path("root/private").chmod(0o555)
    Path("root/link").symlink_to("/private/secret")
    build("--rootfs", "root", "--program", BUSYBOX)
    assert run("app", "busybox", "stat", "-Lc", "%a %h %Y", "/link") == "4710 2 1500000000\n"
    assert "HOME=/home/ann\n" in run("-u", "ann", "app", "busybox", "env")
    assert list((home / "images/.scratch").iterdir()) == []


def test_copy_follows_dockers_rules(home):
    write("folder/inner/file", "inner")
    write("a:b", "single")
    build("--copy", "folder:/there", "--copy", "a:b:/there", "--copy=a:b:/new/", "--copy", "a:b:/there/inner/file")
    root = extract(home)
    assert [(root / path).read_text() for path in ("there/a:b", "new/a:b", "there/inner/file")] == ["single"] * 3


def test_links_in_a_rootfs_lead_nowhere_outside_it(home, tmp_path):
    outside = write("outside/file", "host")
    Path("root").mkdir()
    Path("root/absolute").symlink_to(outside.parent)
    Path("root/etc").symlink_to("../" * 30 + str(outside.parent))
    build("--rootfs", "root", "--copy", f"{write('new', 'image')}:/absolute/file")
    assert (list(outside.parent.iterdir()), outside.read_text()) == ([outside], "host")
    assert (extract(home) / outside.relative_to("/")).read_text() == "image"


def test_longest_name_is_taken_and_a_longer_one_is_named():
    write(f"root/{'n' * 255}", "long")
    build("--rootfs", "root", "--program", BUSYBOX)
    assert run("app", "busybox", "cat", "n" * 255) == "long"
    assert_refused(nabla("build", "-t", "app", "--copy", f"{BUSYBOX}:/{'n' * 256}"), f"{'n' * 256}: File name too long")


def test_work_of_a_build_grows_no_faster_than_the_depth():
    def calls(depth):
        output_of("mkdir", "-p", f"{depth}/{'d/' * depth}")
        Path(f"{depth}/{'d/' * depth}file").write_text("deep")
        output_of(
            "strace", "-fo", "trace", BIN / "solo5-nabla", "build", "-tapp", f"--rootfs={depth}", "--program=busybox"
        )
        return Path("trace").read_text().count("\n")

    assert calls(100) * 8 >= calls(800)
    assert run("app", "busybox", "cat", f"{'d/' * 800}file") == "deep"


def test_sizes_may_have_fractions(home):
    build("--program", BUSYBOX)
    total = ["app", "busybox", "head", "-n1", "/proc/meminfo"]
    assert run("--mem=1.5g", "-v", "v:/d:size=0.25g", *total) == run("-m", "1.5g", *total) == run("--mem=1536", *total)
    assert (home / "volumes/v.ext4").stat().st_size == 256 << 20
    assert_refused(nabla("load", "--max-size=1.5k", input="x" * 2000), "more than 1.5 KiB")


def test_command_that_cannot_start_is_warned_of():
    assert "needs /lib64/ld-linux-x86-64.so.2" in build("--copy", "/bin/true:/bin/", "--", "true").stderr


def test_arguments_replace_the_command_and_options_the_defaults():
    script = 'echo "$A $B $PWD $HOME"'
    build("--program", "/bin/dash", "-e", "A=1", "-eB=2", "-w", "/work", "-u", "www-data", "--", "dash", "-c", script)
    assert run("app") == "1 2 /work /var/www\n"
    assert (
        run("-e", "B=x y=é", "-e", "A", "-w=/tmp", "-u0", "app", env={**os.environ, "A": "3"}) == "3 x y=é /tmp /root\n"
    )
    assert run("app", "dash", "-c", 'printf "[%s]" "$@"', "-", "", "--mem=1", b"\xff\n") == "[][--mem=1][\ufffd\n]"


def test_user_and_groups_arrive():
    build("--program", BUSYBOX, "--copy", f"{write('group', 'staff:x:50:nobody')}:/etc/group")
    assert run("-u", "nobody", "app", "busybox", "id", "-G").split() == ["65534", "50"]
    assert run("--user=1000:staff", "app", "busybox", "id").startswith("uid=1000 gid=50")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_env_file_saved_on_windows_reads_as_a_clean_one(encoding):
    Path("env").write_bytes('FIRST=é "q" =\r\n# note\r\n\r\nWINS=file\r\n'.encode(encoding))
    build("--program", BUSYBOX)
    printed = run("-e", "WINS=flag", "--env-file", "env", "app", "busybox", "env")
    assert printed.split("\n")[-4:] == ['FIRST=é "q" =', "WINS=flag", "HOME=/root", ""]


def test_image_in_use_can_be_rebuilt_and_removed(guest):
    script = "echo ready; read _; read line </note; echo $line"
    build("--program", "/bin/dash", "--copy", f"{write('note', 'old')}:/", "--", "dash", "-c", script)
    old = guest.launch([BIN / "solo5-nabla", "run", "app"], stdin=subprocess.PIPE)
    old.expect("ready\n")
    build("--program", "/bin/dash", "--copy", f"{write('note', 'new')}:/", "--", "dash", "-c", script)
    assert run("app") == "ready\nnew\n"
    assert nabla("rmi", "app").returncode == 0
    assert old.finish().stdout == "old\n"


def test_killed_build_keeps_the_old_image_and_the_next_clears_up(home, guest):
    build("--program", BUSYBOX)
    stopping = ["strace", "-o", "trace", "--trace=fsync", "--inject=fsync:signal=STOP"]
    builder = guest.launch([*stopping, BIN / "solo5-nabla", "build", "-t", "app", "--program", "/bin/true"])
    wait_until(lambda: Path("trace").exists() and "stopped by" in Path("trace").read_text(), "the packing")
    build("--program", "/bin/true", name="meanwhile")
    assert len(list((home / "images/.scratch").iterdir())) == 1
    os.kill(int(Path(f"/proc/{builder.pid}/task/{builder.pid}/children").read_text()), signal.SIGKILL)
    builder.finish()
    assert run("app", "busybox", "echo", "old") == "old\n"
    build("--program", "/bin/true")
    assert list((home / "images/.scratch").iterdir()) == []


def test_listing_and_removal():
    assert json.loads(nabla("images", "--json").stdout) == []
    build("--program", "/bin/true", "--", "true", "\x1b[2J", name="example.org:5000/team/app:V1")
    build("--program", "/bin/true")
    listed = json.loads(nabla("images", "--json").stdout)
    assert [(it["repository"], it["tag"]) for it in listed] == [("app", "latest"), ("example.org:5000/team/app", "V1")]
    table = nabla("images").stdout
    assert table.count("\n") == 3 and "\x1b" not in table
    assert_refused(nabla("rmi", "absent", "app"), "no image absent:latest")
    assert len(json.loads(nabla("images", "--json").stdout)) == 1


def test_damaged_or_newer_image_is_named(home):
    build("--program", "/bin/true")
    path = home / "images/app:latest.image"
    whole = path.read_bytes()
    path.chmod(0o644)
    path.write_bytes(whole[:-12] + b"\x63\0\0\0" + whole[-8:])
    assert_refused(nabla("run", "app"), "app:latest has format version 99", status=125)
    path.write_bytes(whole[:-4096])
    assert_refused(nabla("run", "app"), "app:latest is damaged", status=125)
    assert nabla("rmi", "app").returncode == 0


def test_image_wins_over_a_file_unless_that_is_given_as_a_path():
    shutil.copy(BUILD / "unikernels/hello.nabla", "app")
    build("--program", BUSYBOX, "--", "busybox", "echo", "image")
    assert run("app") == "image\n" != run("./app")


@pytest.mark.parametrize(("options", "name", "calls"), [(["--cpus=1"], "linux-fork", 9), (["--no-fork"], "linux", 7)])
def test_policy_has_few_calls_and_makes_no_volume(home, options, name, calls):
    build("--program", "/bin/true")
    result = nabla("policy", "--json", *options, "--tap=tap0", "--ip=10.0.0.2/24", "-v", "data:/data", "app")
    policy = json.loads(result.stdout)
    assert policy["policy"] == name and len(policy["calls"]) <= calls
    assert not (home / "volumes").exists()


def test_store_is_in_the_xdg_folder_by_default(tmp_path):
    assert nabla("build", "-t", "app", "--program", "/bin/true", env={"HOME": str(tmp_path)}).returncode == 0
    assert (tmp_path / ".local/share/solo5-nabla/images/app:latest.image").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("build --program /bin/true", "-t NAME"),
        ("build -t App --program /bin/true", "'App' is no name"),
        (f"build -t sha256:{'0' * 64} --program /bin/true", "would be taken for an ID"),
        ("build -t app", "would be empty"),
        ("build -t app --program /bin/true .", "put a command after --"),
        ("build -t app --program absent", "can't find the program absent"),
        ("build -t app --program /etc/passwd", "neither a program nor a script"),
        ("build -t app --program crlf", "CRLF"),
        ("build -t app --program /dev/zero", "neither a file nor a folder"),
        ("build -t app --copy crlf:relative", "expected SRC:/DEST"),
        ("build -t app --copy crlf:/etc/passwd/x", "/etc/passwd/x"),
        ("build -t app --rootfs crlf", "needs a folder"),
        ("build -t app --program /bin/true -u ann", "has no 'ann'"),
        ("run --pull=never absent", "no image has that name"),
        ("run -e", "-e: it needs a value"),
        ("run -e A=b ./crlf", "-e is for an image"),
        ("run --block:disk=crlf app", "use --tap and -v"),
        ("run -w here app", "-w here: expected an absolute path"),
        ("run --env-file absent app", "can't read absent"),
        ("run --env-file /dev/zero app", "4 MiB"),
        ("run --env-file crlf app", "line 2"),
        ("run --tap=tap0 app", "add --ip"),
        ("run --ip=10.0.0.2/24 app", "add --tap"),
        ("run --tap=tap0 --ip=10.0.0.2 app", "prefix"),
        ("run --tap=tap0 --ip=10.0.0.2/24 --gateway=10.0.1.1 app", "not another host of 10.0.0.2/24"),
        ("run --tap=tap0 --ip=10.0.0.2/24 --gateway=fd00::1 app", "needs an IPv6 address"),
        ("run -v srv/www:/srv app", "a host's folder starts with /"),
        ("run -v a:/x -v b:/x/ app", "two volumes"),
    ],
)
def test_bad_command_line_is_one_line(words, cause):
    Path("crlf").write_bytes(b"#!/bin/sh\r\nexit 1\r\n")
    if words.startswith("run") and words.endswith("app"):
        build("--copy", "crlf:/", "--", "/crlf")
    is_for_image = words.startswith("run") and words.endswith(("app", "absent"))
    assert_refused(nabla(*words.split()), cause, status=125 if is_for_image else 1)
