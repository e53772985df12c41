"""Several guests on one volume. libos/ext4 has more on a simulated disk, and blkserver/client on the board."""

import ast
import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import pytest
from framework.blkserver import holders
from framework.guest import wait_until
from framework.images import assert_volume_is_clean, output_of, read_from_volume
from framework.process import is_alive, status

# Runs each line of its input, and prints the value or the error's name.
INTERPRETER = """
import ctypes, errno, fcntl, mmap, os, select, sqlite3, struct, sys, time
from pathlib import Path
for line in sys.stdin:
    source = eval(line)
    try:
        try: code = compile(source, "", "eval")
        except SyntaxError: code = compile(source, "", "exec")
        value = eval(code)
    except OSError as error: value = errno.errorcode[error.errno]
    print(repr(value), "<end>", flush=True)
"""
SLEEP = ["busybox", "sleep", "1000"]


class Python:
    """A guest that works in the volume."""

    def __init__(self, process):
        self.process = process

    def begin(self, source):
        self.process.stdin.write(f"{source!r}\n".encode())
        self.process.stdin.flush()

    def result(self):
        return ast.literal_eval(self.process.expect("<end>\n").removesuffix("<end>\n"))

    def __call__(self, source):
        self.begin(source)
        return self.result()

    def do(self, source):
        assert self(source + "\npass") is None

    def end(self):
        result = self.process.finish()
        assert (result.status, result.stderr) == (0, "")

    def kill(self):
        self.process.kill()
        assert self.process.finish().stderr == ""


@pytest.fixture
def python(linux):
    def start(mode="size=64M", options=()):
        options = ["-v", f"data:/data:{mode}", "-w", "/data", *options]
        command = ["python3", "-c", INTERPRETER]
        guest = Python(linux.start(linux.from_recipe("python"), *command, options=options, stdin=subprocess.PIPE))
        guest.do("")
        return guest

    return start


def together(source, *guests):
    for number, guest in enumerate(guests):
        guest.begin(f"me = {number}\n{source}")
    assert [guest.result() for guest in guests] == [None] * len(guests)


def end_cleanly(linux, *guests):
    for guest in guests:
        guest.end()
    volume = linux.volume("data")
    wait_until(lambda: not holders(volume), "the helpers' end")
    header = output_of("dumpe2fs", "-h", volume)
    assert "needs_recovery" not in header and "orphan inode" not in header
    assert_volume_is_clean(volume)


def test_each_sees_the_others_names_bytes_and_owners(linux, python):
    a, b = python(), python()
    a.do("os.mkdir('d'); Path('d/f').write_text('first'); f = os.open('d/f', os.O_RDWR)")
    assert b("Path('d/f').read_text()") == "first"
    b.do("Path('d/f').write_text('second'); os.chmod('d/f', 0o600); os.setxattr('d/f', 'user.x', b'y')")
    assert a("os.pread(f, 99, 0), os.getxattr(f, 'user.x')") == (b"second", b"y")
    a.do("os.seteuid(1000)")
    assert a("open('d/f').read()") == "EACCES"
    b.do("os.chown('d/f', 1000, 0)")
    assert a("open('d/f').read()") == "second"
    b.do("os.rename('d/f', 'g'); os.mkdir('d/f')")
    assert a("os.path.isdir('d/f'), os.stat('g').st_ino == os.fstat(f).st_ino") == (True, True)
    end_cleanly(linux, a, b)


def test_metadata_that_was_read_ahead_is_not_taken_for_new(linux, python):
    writer = python()
    writer.do("for n in range(400): Path(f'{n:03}').touch()")
    reader = python("ro")
    for size in range(1, 4):
        count = 100 * size
        writer.do(f"for n in range(400): os.truncate(f'{{n:03}}', {size})")
        # It stops half way through the table of inodes, and goes on there in its next turn.
        assert reader(f"{{os.stat(f'{{n:03}}').st_size for n in range({count - 100}, {count})}}") == {size}
    end_cleanly(linux, reader, writer)


def test_working_folder_follows_anothers_rename_so_no_loop_can_be_made(linux, python):
    a, b = python(), python()
    a.do("os.makedirs('x/inner'); os.mkdir('y'); os.mkdir('gone'); gone = os.open('gone', 0); os.chdir('x/inner')")
    b.do("os.mkdir('y/new'); os.rename('x', 'y/new/z'); os.rmdir('gone')")
    assert a("os.rename('/data/y', 'loop'), 0") == "EINVAL"
    assert a("os.getcwd()") == "/data/y/new/z/inner"
    assert a("os.mkdir('child', dir_fd=gone)") == "ENOENT"
    end_cleanly(linux, a, b)


@pytest.mark.parametrize("end", [Python.end, Python.kill])
def test_deleted_file_lasts_until_the_last_guest_closes_it(linux, python, end):
    a, b = python(), python()
    free = a("os.statvfs('.').f_ffree")
    a.do("f = open('f', 'w+b', 0); f.write(b'kept' * 9999)")
    b.do("os.unlink('f'); Path('other').write_bytes(bytes(99999)); os.unlink('other')")
    end(b)
    c = python()
    c.do("Path('other').write_bytes(bytes(99999)); os.unlink('other')")
    assert a("os.pread(f.fileno(), 99999, 0) == b'kept' * 9999, os.fstat(f.fileno()).st_nlink") == (True, 0)
    assert c("os.statvfs('.').f_ffree") == free - 1
    a.do("f.close()")
    wait_until(lambda: c("os.statvfs('.').f_ffree") == free, "the file to be freed")
    end_cleanly(linux, a, c)


@pytest.mark.parametrize("mode", ["rw", "ro"])
def test_file_that_an_idle_guest_has_closed_can_be_freed(linux, python, mode):
    busy = python()
    free = busy("os.statvfs('.').f_ffree")
    busy.do("Path('f').touch()")
    idle = python(mode)
    idle.do("f = open('f')")
    busy.do("os.unlink('f')")
    idle.do("f.close()")
    wait_until(lambda: busy("os.statvfs('.').f_ffree") == free, "the file to be freed")
    end_cleanly(linux, busy, idle)


def test_appends_renames_and_exclusive_creation_are_atomic(linux, python):
    guests = [python() for _ in range(3)]
    script = """
log, won = os.open('log', os.O_WRONLY | os.O_CREAT | os.O_APPEND), []
for n in range(40):
    os.write(log, f'{me} {n} {"x" * 5000}\\n'.encode())
    Path(f'new{me}').write_text(str(me) * 5000)
    os.rename(f'new{me}', 'current')
    assert len(set(text := Path('current').read_text())) == 1 and len(text) == 5000
    try: os.close(os.open(f'prize{n}', os.O_CREAT | os.O_EXCL)); won.append(n)
    except FileExistsError: time.sleep(0.002)
"""
    together(script, *guests)
    assert sorted(n for guest in guests for n in guest("won")) == list(range(40))
    end_cleanly(linux, *guests)
    lines = read_from_volume(linux.volume("data"), "log").decode().splitlines()
    assert sorted(lines) == sorted(f"{me} {n} {'x' * 5000}" for me in range(3) for n in range(40))


def test_locks_hold_between_guests_and_end_with_them(linux, python):
    a = python()
    a.do("f = open('f', 'w+'); fcntl.flock(f, fcntl.LOCK_EX); fcntl.lockf(f, fcntl.LOCK_EX, 10, 1 << 40)")
    b = python()
    b.do("f = open('f', 'r+'); SH, EX = fcntl.LOCK_SH | fcntl.LOCK_NB, fcntl.LOCK_EX | fcntl.LOCK_NB")
    assert [b(it) for it in ("fcntl.flock(f, SH)", "fcntl.lockf(f, SH, 1, 9 + (1 << 40))")] == ["EAGAIN"] * 2
    b.do("fcntl.lockf(f, EX, 1 << 40)")
    ask = "struct.unpack('hhqqi4x', fcntl.fcntl(f, fcntl.F_GETLK, struct.pack('hhqqi4x', fcntl.F_RDLCK, 0, 0, 0, 0)))"
    assert b(ask) == (1, 0, 1 << 40, 10, 0)
    a.do("fcntl.flock(f, fcntl.LOCK_SH); fcntl.lockf(f, fcntl.LOCK_UN)")
    assert b("fcntl.flock(f, EX)") == "EAGAIN"
    b.do("fcntl.flock(f, SH); fcntl.lockf(f, EX)")
    a.begin("fcntl.lockf(f, fcntl.LOCK_EX), open('f').read()")
    b.do("os.write(f.fileno(), b'last words')")
    b.kill()
    assert a.result() == (None, "last words")
    end_cleanly(linux, a)


def test_lease_is_refused_since_no_other_guest_would_break_it(python):
    guest, lease = python(), "fcntl.fcntl(os.open(%r, os.O_CREAT), fcntl.F_SETLEASE, fcntl.F_RDLCK)"
    assert [guest(lease % path) for path in ("/data/f", "/tmp/f")] == ["EINVAL", 0]


def test_readers_see_a_writer_and_lock_against_it_and_each_other(linux, python):
    python().end()
    first, second = python("ro"), python("ro")
    writer = python()
    writer.do("f = open('f', 'w+', 1); f.write('line\\n')")
    for reader in first, second:
        reader.do("f = open('f')")
        assert (reader("f.read()"), reader("os.unlink('f')")) == ("line\n", "EROFS")
    first.do("fcntl.flock(f, fcntl.LOCK_SH); fcntl.lockf(f, fcntl.LOCK_SH)")
    assert second("fcntl.flock(f, fcntl.LOCK_EX | fcntl.LOCK_NB)") == "EAGAIN"
    assert writer("fcntl.lockf(f, fcntl.LOCK_EX | fcntl.LOCK_NB)") == "EAGAIN"
    writer.do("os.unlink('f'); f.write('more\\n'); f.close()")
    assert [reader("f.read()") for reader in (first, second)] == ["more\n"] * 2
    end_cleanly(linux, first, second, writer)


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_loses_no_update(linux, python, journal):
    a, b = python(), python()
    connect = "db = sqlite3.connect('db', timeout=100, isolation_level=None)"
    a.do(f"{connect}; db.executescript('pragma journal_mode={journal}; create table t(n primary key, who)')")
    b.do(connect)
    script = """
for _ in range(40):
    db.execute('begin immediate')
    [(count,)] = db.execute('select count(*) from t')
    db.execute('insert into t values(?, ?)', (count, me))
    db.execute('commit')
    time.sleep(0.002)
"""
    together(script, a, b)
    a.do("db.executescript('begin immediate; delete from t')")
    a.kill()
    assert b("db.execute('select who, count(*) from t group by who').fetchall()") == [(0, 40), (1, 40)]
    assert b("db.execute('pragma integrity_check').fetchall()") == [("ok",)]
    end_cleanly(linux, b)


def test_shared_mappings_are_one_memory(linux, python, either_way):
    a, b = (python(options=either_way) for _ in range(2))
    a.do("Path('f').write_bytes(bytes(4096))")
    # A child does it, since its mappings are another host process's.
    script = """
with open('f', 'r+b') as file: memory = mmap.mmap(file.fileno(), 0)
if not os.fork():
    for n in range(me, 20, 2):
        while memory[0] != n: pass
        memory[100 + n] = me + 1
        memory[0] = n + 1
    os._exit(0)
assert os.wait()[1] == 0
"""
    together(script, a, b)
    a.do("memory[1] = 7")
    a.kill()
    assert b("memory[:2], memory[100:120]") == (b"\x14\x07", b"\1\2" * 10)
    end_cleanly(linux, b)


@pytest.mark.full
def test_stores_outlast_the_end_of_a_turn_when_memory_is_short(linux, python):
    storer, other = python(options=["-m", "64m"]), python()
    other.begin("while not os.path.exists('done'): time.sleep(0.002)")
    storer.do("""
def mapped(path, size):
    with open(path, 'w+b') as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), 0)
memory, pages, lost = mapped('f', 4 << 20), slice(0, None, 4096), 0
if not (child := os.fork()):
    large = mapped('/tmp/large', 100 << 20)
    while True: large[pages]
for n in range(1, 16):
    memory[pages] = bytes([n]) * 1024
    time.sleep(0.03)
    lost += 1024 - memory[pages].count(n)
os.kill(child, 9)
Path('done').touch()
""")
    assert (storer("lost"), other.result()) == (0, None)
    end_cleanly(linux, storer, other)


def test_inotify_reports_anothers_changes(linux, python):
    watcher, other = python(), python()
    other.do("Path('log').touch(); Path('old').touch(); Path('doomed').touch()")
    watcher.do("""
libc = ctypes.CDLL(None)
events = libc.inotify_init()
assert [libc.inotify_add_watch(events, it, 0x3c2) for it in (b'.', b'log')] == [1, 2]
def heard(count):
    found = set()
    while len(found) < count:
        data = os.read(events, 4096)
        while data:
            watch, mask, _, length = struct.unpack_from('iIII', data)
            found.add((watch, mask, data[16 : 16 + length].rstrip(b'\\0').decode()))
            data = data[16 + length :]
    return found
""")
    watcher.begin("heard(6)")
    other.do("Path('log').write_text('x'); os.rename('old', 'new'); os.unlink('doomed'); os.mkdir('d')")
    modified, moved_from, moved_to, created_folder, deleted = 0x2, 0x40, 0x80, 0x40000100, 0x200
    names = {(modified, "log"), (moved_from, "old"), (moved_to, "new"), (created_folder, "d"), (deleted, "doomed")}
    assert watcher.result() == {(2, modified, ""), *((1, *it) for it in names)}
    end_cleanly(linux, watcher, other)


def keepers(linux):
    def is_keeper(pid):
        with suppress(OSError):
            return status(pid)["Name"] == "keeper" and status(pid)["Seccomp"] == "2"

    return [pid for pid in holders(linux.volume("data")) if is_keeper(pid)]


@pytest.mark.parametrize("rounds", [3, pytest.param(40, marks=pytest.mark.full)])
def test_no_write_that_returned_is_lost_whoever_is_killed(linux, tools, rounds):
    script = 'cd /data; n=0; while :; do echo "$0 $n" >>log; echo $n >"$0.$((n % 9))"; echo $n; n=$((n + 1)); done'
    chance, acknowledged, running = random.Random(rounds), {}, {}
    for name in map(str, range(rounds + 1)):
        running[name] = linux.start(tools, "dash", "-c", script, name, options=["-v", "data:/data:size=256M"])
        running[name].expect("0\n")
        if len(running) == 2:
            with suppress(ProcessLookupError):
                os.kill(chance.choice(wait_until(lambda: keepers(linux), "a keeper")), signal.SIGKILL)
            time.sleep(chance.random() / 10)
            victims = list(running) if name == str(rounds) else [chance.choice(list(running))]
            for victim in victims:
                assert is_alive(running[victim].pid)
                running[victim].kill()
            for victim in victims:
                result = running.pop(victim).finish()
                assert result.stderr == ""
                acknowledged[victim] = 1 + result.stdout.count("\n")
    end_cleanly(linux)
    lines = [line.split() for line in read_from_volume(linux.volume("data"), "log").decode().splitlines()]
    for name, count in acknowledged.items():
        assert [int(n) for who, n in lines if who == name] in (list(range(count)), list(range(count + 1)))


def test_guest_that_is_alone_asks_its_keeper_nothing(linux, python):
    guest = python()
    [keeper] = wait_until(lambda: keepers(linux), "the keeper")
    before = status(keeper)["voluntary_ctxt_switches"]
    guest.do("""
for n in range(50):
    with open(str(n), 'w') as f: fcntl.flock(f, fcntl.LOCK_EX); fcntl.lockf(f, fcntl.LOCK_EX); f.write('x')
    os.unlink(str(n))
""")
    assert status(keeper)["voluntary_ctxt_switches"] == before


def test_damage_by_another_is_an_error_on_that_volume_alone(linux, python):
    victim, other = python(), python()
    victim.do("f = open('f', 'w')")
    other.do("Path('g').touch(); os.sync()")
    other.process.send_signal(signal.SIGSTOP)
    with linux.volume("data").open("r+b") as volume:
        volume.seek(4096)
        volume.write(random.Random(1).randbytes(1 << 20))
    other.process.kill()
    assert victim("os.listdir('.')") == "EIO"
    assert victim("Path('/tmp/x').write_text('fine')") == 4
    assert "the volume 'data'" in victim.process.finish().stderr


def test_disk_that_is_attached_whole_is_not_shared(linux, python, guest, disk):
    python_guest = python()
    disks = [f"--block:disk={linux.volume('data')}", f"--block:control={disk()}"]
    assert f"in use by process {python_guest.process.pid}" in guest.run("blk_remote", options=disks).stderr
    python_guest.end()


def test_guest_whose_output_is_not_read_holds_up_no_other(linux, python):
    stuck, other = python(), python()
    stuck.begin("Path('f').write_text('x'); print('.' * 1000000)")
    wait_until(lambda: other("os.listdir('.')") == ["f"], "the file")
    assert other("Path('f').read_text()") == "x"


def test_volume_of_the_earlier_release_is_shared_and_keeps_its_size(linux, python, tmp_path):
    features = "none,has_journal,ext_attr,filetype,extent,64bit,flex_bg,sparse_super,large_file,huge_file,dir_nlink"
    words = f"-qF -b 4096 -I 256 -i 16384 -m 0 -O {features},extra_isize,metadata_csum"
    lazy, volume = "nodiscard,lazy_itable_init=1,lazy_journal_init=1", linux.volume("data")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/f").write_text("old")
    volume.parent.mkdir(exist_ok=True)
    output_of("mke2fs", *words.split(), "-E", lazy, "-d", tmp_path / "old", volume, "16G")
    a, b = python(), python()
    a.do("open('f', 'a').write(' new'); os.setxattr('f', 'user.x', bytes(999))")
    a.kill()
    assert b("open('f').read(), len(os.getxattr('f', 'user.x')), os.statvfs('.').f_blocks") == ("old new", 999, 4 << 20)
    end_cleanly(linux, b)


@pytest.mark.parametrize("read_only", ["/a", "/b"])
def test_guest_may_have_one_volume_at_two_paths(docker, tools, read_only):
    [writable] = {"/a", "/b"} - {read_only}
    mounts = [f"--volume=v:{path}:size=16M{',ro' * (path == read_only)}" for path in ("/a", "/b")]
    docker("run", "-d", "--name=a", *mounts, tools, *SLEEP)
    script = f"echo 1 >{writable}/f; cd {read_only}; cat f; mv {writable}/f {writable}/g; ls; rm g"
    result = docker.attempt("exec", "a", "busybox", "sh", "-c", script)
    assert result.stdout == "1\ng\n" and "Read-only file system" in result.stderr, result
    docker("pause", "a")
    assert docker("run", "-v", "v:/d", tools, "busybox", "cat", "/d/g") == "1"


def test_paused_instance_holds_up_no_other(docker, tools):
    script = "echo ready; while :; do echo x >/d/busy; done"
    docker("run", "-d", "--name=a", "-v", "v:/d:size=16M", tools, "dash", "-c", script)
    docker.await_log("a", "ready")
    docker("pause", "a")
    assert docker("run", "-v", "v:/d", tools, "dash", "-c", "echo mine >/d/f; busybox cat /d/f") == "mine"
    docker("unpause", "a")
    assert docker("exec", "a", "busybox", "cat", "/d/f") == "mine"


def test_volumes_from(anyones_docker):
    docker, folder = anyones_docker, anyones_docker.home / "folder"
    docker("build", "-t", "box", "--program=busybox")
    mounts = ["-v", "named:/named:size=16M", "-v", "/anonymous", "-v", f"{folder}:/folder", "--tmpfs=/memory"]
    docker("run", "-d", "--name=a", *mounts, "box", *SLEEP)
    script = "for it in named anonymous folder; do echo $it >/$it/f; done; test ! -e /memory"
    docker("run", "--rm", "--volumes-from=a", "box", "busybox", "sh", "-c", script)
    files = ["/named/f", "/anonymous/f", "/folder/f"]
    assert docker("exec", "a", "busybox", "cat", *files) == "named\nanonymous\nfolder"
    result = docker.attempt("run", "--rm", "--volumes-from=a:ro", "--tmpfs=/folder", "box", "busybox", "rm", *files)
    assert (result.stderr.count("Read-only"), result.stderr.count("No such file")) == (2, 1)
    docker.refuse("run", "--volumes-from=none", "box", *SLEEP, cause="No such container: none")
    docker.refuse("run", "--volumes-from=a:z", "box", *SLEEP, cause="INSTANCE:ro")
    docker.refuse("run", "--volumes-from=a", f"--socket={folder}/socket", "box", *SLEEP, cause="kept elsewhere")
    docker("rm", "-fv", "a")
    docker("volume", "rm", "named")
    assert [it for it in (docker.home / "volumes").rglob("*") if not it.is_dir()] == []
