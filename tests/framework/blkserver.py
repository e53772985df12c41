"""Storage fixtures: `blkserver` starts shared servers, `remote` starts guests that do block I/O on command, and
`raw_ring` makes clients that speak the protocols byte by byte, as docs/formats.md gives them."""

import contextlib
import fcntl
import itertools
import json
import mmap
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from framework.guest import BIN, PATIENCE, wait_until

BLKSERVER = BIN / "solo5-blkserver"
OK, INVALID, FAILED = 0, 2, 3
READ, WRITE, FLUSH, DISCARD, PING = range(5)
MIB = 1 << 20


def blkserver_command(*words, **how):
    command = [str(word) for word in (BLKSERVER, *words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **how)


def assert_refused(result, *causes, status=1):
    """That status, and one line that holds each of `causes`."""
    assert (result.returncode, result.stderr.count("\n")) == (status, 1), result.stderr
    assert all(str(cause) in result.stderr for cause in causes), result.stderr


def process_status(pid):
    """/proc/PID/status as a dictionary; empty once the process has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        lines = (line.partition(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        status = {name: value.strip() for name, _, value in lines}
        return {} if status["State"][0] in "ZX" else status
    return {}


def children(pid):
    pids = (int(entry) for entry in os.listdir("/proc") if entry.isdigit())
    return [child for child in pids if process_status(child).get("PPid") == str(pid)]


def holders(path):
    """The processes that have `path` open."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for link in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if link.readlink() == path:
                        found.add(int(process.name))
    return found


def server_of(path):
    """The pids of a private server's supervisor, worker and restarter."""

    def whole():
        named = {process_status(pid).get("Name"): pid for pid in holders(path)}
        pids = [named.get(name) for name in ("solo5-blkserver", "blkworker", "blkrestarter")]
        return all(pids) and pids

    return wait_until(whole, "the server")


def wakeups(pid):
    """Changes whenever a thread of the process has run."""
    threads = sorted(Path(f"/proc/{pid}/task").iterdir())
    switches = [process_status(thread.name).get("voluntary_ctxt_switches") for thread in threads]
    return switches, Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[11:13]


class Server:
    """A shared server. `prefix` is a command to run it under."""

    def __init__(self, folder, options, prefix):
        self.socket, self.log = folder / "socket", folder / "log"
        self.options, self.prefix = options, prefix
        self.start()

    def start(self, *more):
        command = [*self.prefix, BLKSERVER, "serve", "--socket", self.socket, *self.options, *more]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([str(word) for word in command], stdin=subprocess.DEVNULL, stderr=log)
        wait_until(lambda: "listening" in self.log.read_text() or self.process.poll() is not None, "the server")
        assert self.process.poll() is None, self.log.read_text()
        self.pid = self.status()["pid"]

    def stop(self, how=signal.SIGKILL):
        if self.process.poll() is None:
            os.kill(self.pid, how)
        return self.process.wait(PATIENCE)

    def command(self, *words, **how):
        return blkserver_command("--socket", self.socket, *words, **how)

    def do(self, *words):
        result = self.command(*words)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def create(self, name, size="4M", *options):
        self.do("volume", "create", name, "--size", size, *options)
        return name

    def contents(self, name):
        copy = self.socket.with_name("exported")
        self.do("volume", "export", name, copy, "--force")
        return copy.read_bytes()

    def status(self):
        return json.loads(self.do("status", "--json"))

    def volume(self, name):
        return next(volume for volume in self.status()["volumes"] if volume["name"] == name)

    def worker(self):
        return wait_until(lambda: self.status()["worker_pid"], "a worker")

    def kill_worker(self):
        pid = self.worker()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: self.worker() != pid, "the next worker")

    def connect(self):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect(str(self.socket))
        connection.settimeout(PATIENCE)
        return connection


@pytest.fixture
def blkserver(tmp_path):
    """Starts `serve OPTIONS`: on a new store of `size`, on `store`, or with size=None on none."""
    servers, numbers = [], itertools.count()
    # A socket's path must be short, and some tests reach it as another user.
    folders = Path(tempfile.mkdtemp(prefix="blk"))
    folders.chmod(0o755)

    def start(*options, size="64M", store=None, prefix=()):
        folder = folders / str(next(numbers))
        folder.mkdir()
        folder.chmod(0o755)
        if size and not store:
            store = tmp_path / f"store{folder.name}"
            assert blkserver_command("format", store, "--size", size).returncode == 0
        servers.append(Server(folder, [*(["--store", store] if store else []), *options], prefix))
        servers[-1].store = store
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
    shutil.rmtree(folders)


class Remote:
    """tests/guests/blk_remote.c, running."""

    VERBS = ("exit", "info", "read", "write", "flush", "discard", "churn", "read_without_sleep", "sleep")

    def __init__(self, process, control):
        self.process, self.control, self.counter = process, control, 0

    def tell(self, verb, offset=0, size=0, value=0):
        self.counter = (self.counter + 1) % 256
        with self.control.open("r+b", buffering=0) as control:
            os.pwrite(control.fileno(), struct.pack("<4Q", self.VERBS.index(verb), offset, size, value), 512)
            os.pwrite(control.fileno(), bytes([self.counter]), 0)

    def answer(self):
        return tuple(int(number) for number in self.process.expect("\n").split())

    def ask(self, *command, **parts):
        self.tell(*command, **parts)
        return self.answer()

    def write(self, offset, size, byte):
        return self.ask("write", offset, size, byte)[0]

    def read(self, offset, size):
        """The byte that fills the range: 256 if there are several, and None if the read fails."""
        status, byte = self.ask("read", offset, size)
        return byte if status == OK else None

    def flush(self):
        return self.ask("flush")[0]

    def start_churn(self, seed):
        """Checked random reads and writes, on a disk that starts blank."""
        self.ask("churn", value=seed)
        return self

    def end_churn(self):
        faults, requests = self.ask("info")
        assert faults == 0 and requests > 0, (faults, requests)
        self.answer()

    def exit(self):
        self.tell("exit")
        result = self.process.finish()
        assert result.status == 0, result.stderr
        return result


@pytest.fixture
def remote(guest, disk):
    """Starts a Remote on a file, or on a volume of `server`. With refused=True, returns the result of the attempt."""
    numbers = itertools.count()

    def start(source, *options, server=None, refused=False, **how):
        control = disk(1024, f"control{next(numbers)}")
        options = [
            *([f"--socket={server.socket}", f"--block:disk=volume:{source}"] if server else [f"--block:disk={source}"]),
            *(f"--block:control={control}", "--block-mode:control=direct", "--block-read-only:control"),
            *("--mem=16", *options),
        ]
        started = Remote(guest.start("blk_remote", options=options, **how), control)
        if refused:
            started.tell("exit")
            return started.process.finish()
        started.answer()
        return started

    return start


class RawRing:
    SLOTS, DATA = 4096, 5 * 4096
    SIZE = DATA + 1152 * 4096
    SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL

    def __init__(self, seals=SEALS, size=SIZE, version=1):
        self.ring = os.memfd_create("ring", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        os.ftruncate(self.ring, size)
        fcntl.fcntl(self.ring, fcntl.F_ADD_SEALS, seals)
        self.memory = mmap.mmap(self.ring, size)
        self.memory[:8] = b"S5BR" + struct.pack("<I", version)
        self.words = memoryview(self.memory).cast("Q")
        self.kick = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.wake, self.far_wake = socket.socketpair()
        self.sequence = 0

    def attach(self, server, volume, read_only=False, connection=None, **instead):
        """Returns the reply. `instead` replaces the descriptor named ring, kick or wake."""
        request = {"volume": volume, "read_only": read_only, "sector_size": None, "guest": os.getpid(), "resume": None}
        descriptors = {"ring": self.ring, "kick": self.kick, "wake": self.far_wake.fileno(), **instead}
        with connection.dup() if connection else server.connect() as connection:
            message = json.dumps({"version": 1, "request": {"attach": request}}).encode()
            socket.send_fds(connection, [message], list(descriptors.values()))
            return json.loads(connection.recv(65536))

    def slot(self, sequence):
        """The index of its first word."""
        return (self.SLOTS + (sequence - 1) % 256 * 64) // 8

    def push(self, operation, offset=0, length=0, page=0, kick=True):
        self.sequence += 1
        at = self.slot(self.sequence)
        self.words[at + 1], self.words[at + 2], self.words[at + 3] = offset, length, operation | page << 32
        self.words[at] = self.sequence << 8 | self.sequence % 256
        if kick:
            os.eventfd_write(self.kick, 1)
        return self.sequence

    def is_done(self, sequence):
        return self.words[self.slot(sequence) + 4] >> 8 == sequence

    def status(self, sequence):
        wait_until(lambda: self.is_done(sequence), f"the reply to request {sequence}")
        return self.words[self.slot(sequence) + 4] & 255

    def do(self, *request, **parts):
        return self.status(self.push(*request, **parts))

    def fill(self, page, data):
        start = self.DATA + page * 4096
        self.memory[start : start + len(data)] = data

    def wait_for_doorbell(self):
        poller = select.poll()
        poller.register(self.wake, select.POLLIN)
        assert poller.poll(PATIENCE * 1000), "the doorbell never rang"
        return self.wake.recv(65536)

    def close(self):
        if not self.memory.closed:
            self.words.release()
            for resource in self.memory, self.wake, self.far_wake:
                resource.close()
            os.close(self.ring)
            os.close(self.kick)


@pytest.fixture
def raw_ring():
    """Makes a RawRing, and attaches it if given a server and a volume."""
    rings = []

    def make(*where, read_only=False, **shape):
        rings.append(RawRing(**shape))
        if where:
            reply = rings[-1].attach(*where, read_only)
            assert "attached" in reply, reply
        return rings[-1]

    yield make
    for ring in rings:
        ring.close()
