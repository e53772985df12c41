"""`-v /HOST:/PATH`, as a user meets it. fileserver/server/tests has the guest that writes the ring itself."""

import fcntl
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from framework.guest import BUILD, wait_until
from framework.images import nabla
from framework.process import descriptors, status

BUSYBOX = "/bin/busybox"
# Evaluates each line of its input, and prints the value or the error's name.
EVALUATOR = """
import ctypes, errno, fcntl, mmap, os, select, struct, sys, threading
from pathlib import Path
libc = ctypes.CDLL(None)
def events(queue, count):
    found = []
    while len(found) < count:
        data = os.read(queue, 4096)
        while data:
            _, mask, _, length = struct.unpack("iIII", data[:16])
            found.append((mask & 0xffff, data[16:16 + length].rstrip(b"\\0").decode()))
            data = data[16 + length:]
    return found
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except OSError as error:
        print(repr(errno.errorcode[error.errno]), flush=True)
"""
IN_MODIFY, IN_CLOSE_WRITE, IN_MOVED_TO, IN_CREATE, IN_DELETE_SELF, IN_IGNORED = 2, 8, 0x80, 0x100, 0x400, 0x8000
IN_Q_OVERFLOW = 0x4000
needs_users = pytest.mark.skipif(
    Path("/proc/self/uid_map").read_text().split()[2] == "1", reason="a test run that isn't root's has only one user"
)


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared").mkdir()
    return tmp_path / "shared"


@pytest.fixture
def busybox(linux, shared):
    def run(*args, options=(), mode="rw"):
        return linux.run(linux.build(BUSYBOX), BUSYBOX, *args, options=["-v", f"{shared}:/data:{mode}", *options])

    return run


@pytest.fixture
def python(linux, shared):
    """Starts a guest that works in the shared folder. The result evaluates an expression there."""

    def start(*options):
        options = ["-v", f"{shared}:/data", "-w", "/data", *options]
        process = linux.start(
            linux.from_recipe("python"), "python3", "-c", EVALUATOR, options=options, stdin=subprocess.PIPE
        )

        def begin(expression):
            process.stdin.write(f"{expression}\n".encode())
            process.stdin.flush()

        def evaluate(expression=None):
            if expression:
                begin(expression)
            return eval(process.expect("\n"))

        evaluate.process, evaluate.begin = process, begin
        return evaluate

    return start


def server_of(folder, name="fileserver"):
    """The process id of the server that shares it, while there is one; or by its name, that of the supervisor."""
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            words, comm = (entry / "cmdline").read_bytes().split(b"\0"), (entry / "comm").read_text()
        except OSError:
            continue
        if comm == f"{name}\n" and b"rw:" + bytes(folder) in words:
            return int(entry.name)
    return None


def soon(guest, expression, value):
    wait_until(lambda: guest(expression) == value, f"{expression} to be {value!r}")


def test_large_files_cross_in_both_directions(busybox, shared):
    (shared / "from host").write_bytes(content := os.urandom(3 << 20 | 123))
    assert busybox("dd", "if=/data/from host", "of=/data/from guest", "bs=1M").status == 0
    assert busybox("cp", "/data/from guest", "/data/sent").status == 0
    assert (shared / "sent").read_bytes() == content


@pytest.mark.parametrize(
    "options",
    [["--tmpfs=/var/run", "--volume={}:/run/app"], ["--volume={}:/run/app/deep", "--tmpfs=/var/run"]],
    ids=["later", "deeper"],
)
def test_tmpfs_on_a_link_hides_no_folder_inside_it(linux, shared, tmp_path, options):
    root = tmp_path / "root"
    (root / "run").mkdir(parents=True)
    (root / "var").mkdir()
    (root / "var/run").symlink_to("../run")
    (shared / "token").write_text("seen\n")
    image = linux.build(BUSYBOX, options=[f"--rootfs={root}"])
    options = [option.format(shared) for option in options]
    assert linux.run(image, BUSYBOX, "grep", "-rh", "seen", "/run", options=options).stdout == "seen\n"


def test_folders_files_and_volumes_mount_inside_each_other(busybox, shared, tmp_path):
    for name in "hosts", "settings":
        (tmp_path / name).write_text(f"{name}\n")
    mounts = [
        f"{tmp_path}/hosts:/etc/hosts",
        f"{tmp_path}/settings:/data/volume/settings:ro",
        "inner:/data/volume:size=16M",
    ]
    mounts += [f"{tmp_path}/made:/data/volume/made:z", "/dev/null:/etc/group"]
    script = (
        "echo more >>/etc/hosts; echo new >/data/volume/made/new; exec cat /etc/hosts /data/volume/settings /etc/group"
    )
    options = [f"--volume={mount}" for mount in mounts]
    result = busybox("sh", "-c", script.replace("exec", f"exec {BUSYBOX}"), options=options)
    assert (result.stdout, result.stderr) == ("hosts\nmore\nsettings\n", "")
    assert (tmp_path / "hosts").read_text() == "hosts\nmore\n"
    assert (tmp_path / "made/new").read_text() == "new\n"
    assert "busy" in busybox("rm", "/etc/hosts", options=options).stderr


def test_read_only_folder_refuses_changes(busybox, shared):
    (shared / "file").write_text("kept")
    for command in ["touch", "/data/new"], ["rm", "-f", "/data/file"], ["chmod", "0", "/data/file"]:
        assert "Read-only file system" in busybox(*command, mode="ro").stderr
    assert busybox("cat", "/data/file", mode="ro").stdout == "kept"


def test_links_lead_into_the_guests_own_tree(busybox, shared, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (shared / "absolute").symlink_to(tmp_path / "secret")
    (shared / "relative").symlink_to("../secret")
    (shared / "program").symlink_to("../bin/busybox")
    result = busybox("cat", "/data/absolute", "/data/relative", "/data/../secret")
    assert (result.stdout, result.stderr.count("No such file")) == ("", 3)
    assert busybox("cmp", "/data/program", BUSYBOX).status == 0


def test_programs_and_libraries_run_from_a_folder(linux, shared):
    shutil.copy(BUILD / "tests/linux/files_xattrs", shared / "program")
    shutil.copy("/lib/x86_64-linux-gnu/libc.so.6", shared)
    options = ["-v", f"{shared}:/data:ro", "-e", "LD_LIBRARY_PATH=/data", "-e", "LD_DEBUG=libs"]
    result = linux.run(linux.build("/bin/true"), "/data/program", options=options)
    assert (result.status, "calling init: /data/libc.so.6" in result.stderr) == (0, True), result.stderr


@pytest.mark.parametrize(
    ("mount", "complaint"),
    [
        ("{}/pipe:/pipe", "is a socket, pipe or device"),
        ("{}/file:/bin", "a file on a file"),
        ("{}/file/x:/x", "can't open"),
    ],
)
def test_what_cannot_be_mounted_is_named(busybox, shared, mount, complaint):
    os.mkfifo(shared / "pipe")
    (shared / "file").touch()
    result = busybox("true", options=["-v", mount.format(shared)])
    assert (result.status, complaint in result.stderr, str(shared) in result.stderr) == (125, True, True), result.stderr


def test_filter_gains_no_call(linux, shared):
    def calls(*options):
        return json.loads(nabla("policy", "--json", *options, linux.build(BUSYBOX), env=linux.environment).stdout)[
            "calls"
        ]

    assert calls("-v", f"{shared}:/data") == calls()


def test_hosts_changes_reach_a_running_guest(python, shared):
    guest = python("-u", "1000")
    assert guest("Path('file').read_text()") == "ENOENT"
    (shared / "file").write_text("first")
    assert guest("(held := open('file')).read()") == "first"
    with (shared / "file").open("a") as file:
        file.write(" and more")
    assert guest("held.read()") == " and more"
    (shared / "new").write_text("second")
    (shared / "new").rename(shared / "file")
    soon(guest, "Path('file').read_text()", "second")
    assert guest("os.pread(held.fileno(), 5, 0)") == b"first"
    shared.chmod(0o600)
    soon(guest, "Path('file').read_text()", "EACCES")
    shared.chmod(0o755)
    (shared / "file").unlink()
    (shared / "file").mkdir()
    soon(guest, "os.chdir('file')", None)
    (shared / "file").rename(shared / "moved")
    (shared / "moved/inside").touch()
    soon(guest, "os.path.exists('/data/file'), os.listdir()", (False, ["inside"]))


def publish(folder, version):
    """As the kubelet writes a ConfigMap."""
    (folder / f"..{version}").mkdir()
    (folder / f"..{version}/key").write_text(str(version))
    (folder / "..data_tmp").symlink_to(f"..{version}")
    (folder / "..data_tmp").rename(folder / "..data")
    shutil.rmtree(folder / f"..{version - 1}", ignore_errors=True)


def test_config_map_changes_are_seen_and_announced(python, shared):
    publish(shared, 1)
    (shared / "key").symlink_to("..data/key")
    guest = python()
    assert guest("Path('key').read_text()") == "1"
    guest(f"libc.inotify_add_watch(folder := libc.inotify_init(), b'.', {IN_MOVED_TO})")
    guest(f"libc.inotify_add_watch(file := libc.inotify_init(), b'key', {IN_DELETE_SELF})")
    publish(shared, 2)
    assert guest("events(folder, 1), Path('key').read_text()") == ([(IN_MOVED_TO, "..data")], "2")
    assert guest("events(file, 2)") == [(IN_DELETE_SELF, ""), (IN_IGNORED, "")]


def test_each_change_is_announced_once_whoever_makes_it(python, shared):
    guest = python()
    guest(f"libc.inotify_add_watch(queue := libc.inotify_init(), b'.', {IN_CREATE | IN_MODIFY | IN_CLOSE_WRITE})")
    guest("Path('ours').write_text('text')")
    (shared / "theirs").write_text("text")
    expected = [(mask, name) for name in ("ours", "theirs") for mask in (IN_CREATE, IN_MODIFY, IN_CLOSE_WRITE)]
    assert guest("events(queue, 6)") == expected


def test_appends_of_the_host_and_two_guests_are_all_kept(python, shared):
    guests = [python(), python()]
    with (shared / "log").open("ab", buffering=0) as log:
        for guest in guests:
            guest("(log := open('log', 'ab', buffering=0)).name")
        for guest in guests:
            guest.begin("sum(log.write(b'guest\\n') for _ in range(2000))")
        for _ in range(2000):
            log.write(b"host\n")
    assert [guest() for guest in guests] == [12000, 12000]
    assert sorted((shared / "log").read_text().split()) == ["guest"] * 4000 + ["host"] * 2000


def can_lock(lock, *arguments):
    try:
        lock(*arguments)
    except BlockingIOError:
        return False
    return True


@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_locks_hold_between_the_guest_and_the_host(python, shared, call):
    guest, lock = python(), getattr(fcntl, call)
    with (shared / "file").open("w+") as ours:
        lock(ours, fcntl.LOCK_SH)
        assert guest(f"fcntl.{call}(file := open('file', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)") == "EAGAIN"
        guest.begin(f"fcntl.{call}(file, fcntl.LOCK_EX)")
        lock(ours, fcntl.LOCK_UN)
        assert guest() is None
        assert not can_lock(lock, ours, fcntl.LOCK_SH | fcntl.LOCK_NB)
        guest("file.close()")
        wait_until(lambda: can_lock(lock, ours, fcntl.LOCK_EX | fcntl.LOCK_NB), "the guest's lock to go")


def test_shared_mapping_leaves_the_hosts_bytes_alone(python, shared):
    (shared / "file").write_text("." * 8)
    guest = python()
    guest("(mapping := mmap.mmap(os.open('file', os.O_RDWR), 0)).write(b'a'), mapping.seek(7), mapping.write(b'z')")
    with (shared / "file").open("r+") as file:
        file.seek(3)
        file.write("h")
    assert guest("mapping.flush(), mapping[:]") == (None, b"a..h...z")
    assert (shared / "file").read_text() == "a..h...z"


def test_mappings_follow_what_the_host_does(python, shared):
    (shared / "file").write_text("." * 8)
    guest = python()
    guest("(file := os.open('file', os.O_RDWR))")
    guest("len(views := [mmap.mmap(file, 0, kind) for kind in (mmap.MAP_SHARED, mmap.MAP_PRIVATE)])")
    assert guest("[view[:] for view in views]") == [b"." * 8] * 2
    with (shared / "file").open("r+") as file:
        file.write("host")
        file.truncate(6)
    wait_until(lambda: guest("[view[:] for view in views]") == [b"host..\0\0"] * 2, "the change in both mappings")


def test_threads_work_at_once_on_more_files_than_are_cached(python, shared):
    guest = python()
    each = "os.write(f := os.open(f'{n}-{i}', 65), b'x' * 70000), i or os.fsync(f), os.close(f)"
    work = f"lambda n: [({each}) for i in range(8)]"
    guest(f"len(threads := [threading.Thread(target={work}, args=(n,)) for n in range(100)])")
    guest("[thread.start() for thread in threads], [thread.join() for thread in threads]")
    assert guest("sum(entry.stat().st_size for entry in os.scandir())") == 800 * 70000
    assert len(os.listdir(shared)) == 800


def test_processes_share_the_folder_and_may_be_killed_at_any_point(busybox, shared):
    work = "mkdir $n; for i in $(seq 20); do echo $i >$n/$i; done; cat $n/* | wc -l >>counts"
    victims = "for n in 1 2 3; do (while :; do echo >>victim; ls; done >/dev/null) & usleep 20000; kill -9 $!; done"
    result = busybox("sh", "-c", f"cd /data; for n in a b c d; do ({work}) & done; {victims}; wait")
    assert (result.status, (shared / "counts").read_text().split()) == (0, ["20"] * 4), result.stderr


def test_sync_waits_for_the_hosts_and_reports_its_failure(linux, shared):
    failing = [sys.executable, Path(__file__).parent / "framework/_failing_call.py", 74, 28]  # fsync, ENOSPC
    run = [BUILD / "bin/solo5-nabla", "run", "-v", f"{shared}:/data", linux.build(BUSYBOX)]
    command = [BUSYBOX, "dd", "if=/dev/zero", "of=/data/file", "count=1", "conv=fsync"]
    assert linux.guests.launch([*run, *command], env=linux.environment).finish().status == 0
    result = linux.guests.launch([*failing, *run, *command], env=linux.environment).finish()
    assert "No space left on device" in result.stderr


def test_idle_server_lets_go_of_files_sleeps_and_ends_with_its_guest(python, shared):
    guest = python()
    guest("Path('file').write_text('kept'), libc.inotify_add_watch(libc.inotify_init(), b'.', 2)")
    server = server_of(shared)
    assert (status(server)["Seccomp"], int(status(server)["CapEff"], 16) & ~0b1011) == ("2", 0)
    if os.access(f"/proc/{server}/fd", os.R_OK):
        wait_until(lambda: not any(path.endswith("/file") for path in descriptors(server).values()), "the release")

    def sleeps():
        before = Path(f"/proc/{server}/schedstat").read_text()
        guest("select.select([], [], [], 0.3)")
        return Path(f"/proc/{server}/schedstat").read_text() == before

    wait_until(sleeps, "the server to sleep")
    guest.process.kill()
    wait_until(lambda: not server_of(shared) and not server_of(shared, "filesupervisor"), "the server's end")
    assert (shared / "file").read_text() == "kept"


def kill_server(folder):
    os.kill(server := wait_until(lambda: server_of(folder), "a server"), signal.SIGKILL)
    wait_until(lambda: server_of(folder) != server, "the server's end")


def test_open_files_locks_and_watches_outlast_a_killed_server(python, shared):
    guest = python()
    guest("(gone := open('gone', 'w+b', buffering=0)).write(b'still '), os.unlink('gone')")
    guest("fcntl.flock(whole := open('whole', 'w'), fcntl.LOCK_EX), fcntl.lockf(part := open('part', 'w'), 2)")
    guest(f"libc.inotify_add_watch(queue := libc.inotify_init(), b'.', {IN_CREATE})")
    os.kill(server_of(shared), signal.SIGSTOP)
    guest.begin("gone.write(b'here')")
    kill_server(shared)
    assert [guest(), guest("os.pread(gone.fileno(), 99, 0)"), guest("events(queue, 1)")] == [
        4,
        b"still here",
        [(IN_Q_OVERFLOW, "")],
    ]
    with (shared / "whole").open("w") as whole, (shared / "part").open("w") as part:
        locks, how = [(fcntl.flock, whole), (fcntl.lockf, part)], fcntl.LOCK_EX | fcntl.LOCK_NB
        assert not any(can_lock(*lock, how) for lock in locks)
        guest("whole.close(), part.close()")
        wait_until(lambda: all(can_lock(*lock, how) for lock in locks), "the locks' release")
    (shared / "new").touch()
    assert guest("events(queue, 1)") == [(IN_CREATE, "new")]
    assert "host folders" not in guest.process.finish().stderr


def test_each_call_takes_effect_once_however_often_the_server_is_killed(linux, shared):
    program = BUILD / "tests/linux/guest/once"
    process = linux.start(linux.build(program), options=["-v", f"{shared}:/data", "-w", "/data"])
    process.expect("ready")
    for _ in range(150):
        size = (shared / "log").stat().st_size
        wait_until(lambda size=size: process.poll() is not None or (shared / "log").stat().st_size > size, "a turn")
        if process.poll() is None:
            kill_server(shared)
    server = wait_until(lambda: process.poll() is not None or server_of(shared), "a server")
    if os.access(f"/proc/{server}/fd", os.R_OK):
        (shared / "pause").touch()
        process.expect("paused")
        wait_until(lambda: len(descriptors(server)) < 20, "its files to be let go")
    (shared / "stop").touch()
    result = process.finish()
    assert result.status == 0, result.stdout + result.stderr
    turns = (shared / "log").read_text().split()
    assert turns == [str(turn) for turn in range(len(turns))]


@pytest.mark.parametrize("how", ["crash", "with its supervisor"])
def test_death_of_a_server_that_is_not_replaced_gives_errors(python, shared, how):
    guest = python()
    guest("(file := open('file', 'wb', buffering=0)).name, os.chdir('/')")
    os.kill(server := server_of(shared), signal.SIGSTOP)
    guest.begin("file.write(b'lost')")
    if how == "crash":
        os.kill(server, signal.SIGSYS)
        os.kill(server, signal.SIGCONT)
    else:
        os.kill(server_of(shared, "filesupervisor"), signal.SIGKILL)
        os.kill(server, signal.SIGKILL)
    assert [guest(), guest("os.fsync(file)"), guest("os.listdir('/data')")] == ["EIO"] * 3
    result = guest.process.finish()
    assert (result.status, result.stderr.count("the server of host folders has ended")) == (0, 1)


@needs_users
def test_roots_guest_has_the_hosts_ids(busybox, shared):
    assert "Permission denied" in busybox("touch", "/data/file", options=["-u", "1000:100"]).stderr
    assert busybox("chown", "1000", "/data").status == 0
    assert busybox("mkdir", "-m", "750", "/data/new", options=["-u", "1000:100"]).status == 0
    made = (shared / "new").stat()
    assert (made.st_uid, made.st_gid, made.st_mode) == (1000, 100, stat.S_IFDIR | 0o750)


@pytest.fixture
def as_user(linux):
    """Runs busybox for a user who isn't root, from a copy of the programs that this user can reach."""
    with tempfile.TemporaryDirectory() as name:
        top, image = Path(name), linux.build(BUSYBOX)
        for part in (
            "bin/solo5-nabla",
            *(f"lib/solo5-nabla/{it}" for it in ("solo5-nabla-core", "solo5-nabla-init", "libos.nabla", "fileserver")),
        ):
            (top / part).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(BUILD / part, top / part)
        shutil.copytree(
            linux.home / "images", top / "images", ignore=lambda _, names: [it for it in names if image not in it]
        )
        (top / "shared").mkdir()
        subprocess.run(["chown", "-R", "4001:4001", top], check=True)

        def run(*args, user="0"):
            options = ["--network=none", "-u", user, "-v", f"{top}/shared:/data"]
            how = {"env": {"SOLO5_NABLA_HOME": name}, "user": 4001, "group": 4001, "extra_groups": [], "cwd": "/"}
            return linux.guests.launch(
                [top / "bin/solo5-nabla", "run", *options, image, BUSYBOX, *args], **how
            ).finish()

        run.shared = top / "shared"
        yield run


@needs_users
def test_a_users_files_belong_to_the_guests_user(as_user):
    (as_user.shared / "roots").touch(0o600)
    assert as_user("touch", "/data/first", "/data/second", user="999:9").status == 0
    assert as_user("chown", "5:6", "/data/second").status == 0
    listing = as_user("stat", "-c", "%u:%g", "/data/first", "/data/second", "/data/roots", user="7:8")
    assert listing.stdout.split() == ["7:8", "5:6", "65534:65534"]
    assert (as_user.shared / "second").stat().st_uid == 4001
    assert "Permission denied" in as_user("cat", "/data/roots").stderr


@needs_users
def test_a_users_link_or_fifo_refuses_an_owner_that_it_cannot_keep(as_user):
    assert as_user("ln", "-s", "nowhere", "/data/link").status == 0
    assert as_user("mkfifo", "/data/fifo").status == 0
    assert as_user("chown", "-h", "5:6", "/data/link", "/data/fifo").stderr.count("Operation not permitted") == 2
    assert as_user("chown", "-h", "0:0", "/data/link", "/data/fifo").status == 0


@pytest.mark.lab
def test_folder_works_under_keys_and_the_kernel_confines_its_server(linux, shared):
    (shared / "in").write_text("from the host\n")
    script = (
        f"read -r line </data/in; echo $line >/data/out; echo ready; read -r _; exec {BUSYBOX} mv /data/out /data/in"
    )
    options = ["--mpk=require", "-v", f"{shared}:/data"]
    process = linux.start(linux.build(BUSYBOX), BUSYBOX, "sh", "-c", script, options=options, stdin=subprocess.PIPE)
    process.expect("ready")
    assert (shared / "out").read_text() == "from the host\n"
    assert all(name.isdigit() for name in os.listdir(f"/proc/{server_of(shared)}/root"))
    result = process.finish()
    assert (result.status, result.stderr, os.listdir(shared)) == (0, "", ["in"])
