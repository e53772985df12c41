"""Bad input gets one line that names the cause and status 1, and changes nothing."""

import os
import random
import resource
import shutil
import socket
import struct
import subprocess
from pathlib import Path

import pytest
from framework.guest import BIN, image

ABI_NOTE, MANIFEST_NOTE = b"ABI1Solo5\0\0\0", b"MFT1Solo5\0\0\0"


def assert_refused(result, cause):
    assert (result.status, result.stdout) == (1, "")
    assert result.stderr.startswith("solo5-nabla: ")
    assert result.stderr.count("\n") == 1
    assert cause in result.stderr


@pytest.fixture
def altered(tmp_path):
    """A copy of an image with a 32-bit word changed, that far behind the end of `marker`."""

    def make(name, marker, distance, word):
        data = bytearray(image(name).read_bytes())
        struct.pack_into("<I", data, data.index(marker) + len(marker) + distance, word)
        (tmp_path / "altered").write_bytes(data)
        return tmp_path / "altered"

    return make


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--mem=0"], "--mem=0: expected a size"),
        (["--mem=1,5G"], "expected a size"),
        (["--mem=99999999999999999999"], "expected a size"),
        (["--mem", "64"], "needs a value"),
        (["--mem=1", "--stack=1", "--block:storage=disk.img"], "give it --mem=2"),
        (["--mpk=maybe"], "expected auto or require or off"),
        (["--x-exec-heap=no"], "takes no value"),
        (["--frob\x1b[2J\n"], "no such option"),
        (["--gdb"], "gdb --args"),
        (["--block=disk.img"], "expected --block:NAME"),
        (["--block:a-b=disk.img"], "letters and digits"),
        (["--block:storage="], "needs a value"),
        (["--block:other=disk.img"], "declares no block device named 'other'; it declares storage"),
        (["--net:storage=tap0"], "declares no network device named 'storage'"),
        (["--block:storage=disk.img"] * 2, "--block:storage is given twice"),
        (["--block-read-only:other"], "there is no --block:other"),
        (["--net-mac:x=02:00:00:00:00:01"], "there is no --net:x"),
        (["--block:storage=disk.img", "--block-sector-size:storage=521"], "a power of two"),
        (["--block:storage=disk.img", "--block-sector-size:storage=256"], "a power of two"),
        (["--block:storage=disk.img", "--block-sector-size:storage=4096"], "4096"),
        (["--block:storage=absent.img"], "absent.img"),
        (["--block:storage=empty.img"], "empty"),
        (["--block:storage=."], "."),
        (["--block:storage=volume:v", "--block-mode:storage=direct"], "direct"),
        ([], "needs a block device named 'storage'; add --block:storage=FILE"),
    ],
)
def test_bad_option(guest, disk, tmp_path, options, cause):
    storage = disk(6144)
    disk(0, "empty.img")
    result = guest.run("tour-disk", "increment", options=options, cwd=tmp_path)
    assert_refused(result, cause)
    assert "\x1b" not in result.stderr
    assert (storage.read_bytes(), sorted(os.listdir(tmp_path))) == (bytes(6144), ["disk.img", "empty.img"])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent0", "no network interface named 'absent0'"),
        ("lo", "not a tap"),
        ("sixteen-letters!", "expected a tap's name"),
        ("@3", "it isn't open"),
        ("@-1", "expected a tap's name"),
        ("@1", "it is the console"),
    ],
)
def test_bad_network_device(guest, source, cause):
    assert_refused(guest.run("tour-net", options=[f"--net:service={source}"]), cause)
    assert "absent0" not in Path("/proc/net/dev").read_text()


def test_descriptor_that_carries_no_frames_is_refused_and_left_as_it_was(guest, disk):
    descriptors = dict.fromkeys([*os.openpty(), os.open(disk(), os.O_RDWR)], "neither a tap nor a socket")
    descriptors[socket.socket(socket.AF_UNIX).detach()] = "SOCK_SEQPACKET"
    for descriptor, cause in descriptors.items():
        assert_refused(guest.run("tour-net", options=[f"--net:service=@{descriptor}"], pass_fds=[descriptor]), cause)
        assert os.get_blocking(descriptor)
    for descriptor in descriptors:
        os.close(descriptor)


def test_tap_that_is_busy_or_down(guest, tap):
    options = [f"--net:service={tap().name}"]
    guest.start("tour-net", "idle", options=options).expect("ready")
    assert_refused(guest.run("tour-net", options=options), "is in use")
    subprocess.run(["ip", "link", "set", "tap0", "down"], check=True)
    assert_refused(guest.run("tour-net", options=options), "ip link set tap0 up")


def test_command_line_that_is_too_long(guest):
    assert_refused(guest.run("tour", "say", "x" * 8188), "8192 bytes long, and the limit is 8191")


def test_guest_may_not_write_its_own_image(guest, tmp_path):
    copy = Path(shutil.copy(image("tour-disk"), tmp_path))
    os.truncate(copy, 1 << 20)
    os.link(copy, tmp_path / "alias")
    assert_refused(
        guest.run(copy, "increment", options=[f"--block:storage={tmp_path}/alias"]), "is code that the guest runs"
    )


@pytest.mark.parametrize("words", [[], ["frob"], ["run"], ["run", "--mem=2", "--"], ["doctor", "x"], ["explain", "-x"]])
def test_bad_command(words):
    result = subprocess.run([BIN / "solo5-nabla", *words], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


def test_file_that_is_no_unikernel(guest, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "empty").touch()
    for path, cause in [
        (tmp_path / "absent\n.nabla", "No such file"),
        (tmp_path, "not a regular file"),
        (tmp_path / "fifo", "not a regular file"),
        (tmp_path / "empty", "not an ELF file"),
        (Path(__file__), "not an ELF file"),
        (Path("/bin/true"), "has no ABI note"),
    ]:
        assert_refused(guest.run(path), cause)


@pytest.mark.parametrize("size", [10, 100, 700, 5000])
def test_truncated_image(guest, tmp_path, size):
    (tmp_path / "cut").write_bytes(image("tour").read_bytes()[:size])
    assert_refused(guest.run(tmp_path / "cut"), "is truncated")


@pytest.mark.parametrize(
    ("name", "marker", "distance", "word", "cause"),
    [
        ("tour", b"\x7fELF", 12, 183 << 16 | 3, "not a 64-bit x86 executable"),
        ("tour", b"\x7fELF", 20, 0, "entry point is outside its code"),
        ("tour", ABI_NOTE, 0, 3, "virtio"),
        ("tour", ABI_NOTE, 0, 4, "muen"),
        ("tour", ABI_NOTE, 0, 6, "xen"),
        ("tour", ABI_NOTE, 0, 77, "unknown Solo5 target 77"),
        ("tour", ABI_NOTE, 4, 2, "version 2 of the nabla ABI"),
        ("tour.spt", ABI_NOTE, 4, 3, "version 3 of the spt ABI"),
        ("tour.hvt", ABI_NOTE, 4, 0, "version 0 of the hvt ABI"),
        ("tour", MANIFEST_NOTE, 4, 2, "manifest of version 2"),
        ("tour", MANIFEST_NOTE, 8, 65, "declares 64 devices"),
        ("tour", MANIFEST_NOTE, 8, 2, "manifest has the wrong size"),
        ("tour.spt", b"\x7fELF", 64, 7, "both writable and executable"),
    ],
)
def test_inconsistent_or_foreign_image(guest, altered, name, marker, distance, word, cause):
    assert_refused(guest.run(altered(name, marker, distance, word)), cause)


def test_memory_that_the_image_cant_use(guest):
    assert_refused(guest.run("tour.spt", options=["--mem=1"]), "give it --mem=2")
    assert_refused(guest.run("tour.hvt", options=["--mem=5G"]), "can't address more than 4 GiB")
    assert_refused(guest.run("tour.spt", options=["--stack=1"]), "leave out --stack")


@pytest.mark.parametrize("name", ["tour", "tour.spt", "tour.hvt"])
def test_damaged_headers_never_fail_the_tender_itself(guest, tmp_path, name):
    """What the loader accepts, the core can map: the guest runs or faults, or is refused in one line."""
    original, chance = image(name).read_bytes(), random.Random(name)
    headers = 64 + 56 * struct.unpack_from("<H", original, 56)[0]
    outcomes = set()

    def limit_processor_time():
        """Damaged code can loop."""
        resource.setrlimit(resource.RLIMIT_CPU, (1, 1))

    for _ in range(150):
        data = bytearray(original)
        at = chance.randrange(16, headers - 8, 4)
        old = struct.unpack_from("<Q", data, at)[0]
        word = chance.choice([0, 1, 4096, old + 4096, old - 4096, old * 2, 2**32, 2**40 - 4096, 2**63, -1, -4096])
        struct.pack_into("<Q", data, at, word % 2**64)
        (tmp_path / "damaged").write_bytes(data)
        result = guest.run(tmp_path / "damaged", options=["--mem=1G"], preexec_fn=limit_processor_time)
        outcomes.add(result.status)
        if result.status == 1:
            assert_refused(result, "damaged")
        else:
            assert result.status in (0, 137, 139, 159, 255), result.stderr
            assert "a bug" not in result.stderr
    assert {0, 1} <= outcomes
