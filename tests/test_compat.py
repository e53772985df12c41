"""Solo5's spt and hvt ABIs, spoken by guests of our own, and the drop-in names."""

import re
import socket
import subprocess
import time

import pytest
from framework.guest import BIN, PATIENCE, image
from framework.process import figures

SPT = [".spt", "-abi1.spt", "-clang.spt", "-stripped.spt", "-unrecognised.spt"]
HVT = [".hvt", "-abi1.hvt", "-unrecognised.hvt"]
each_kind = pytest.mark.parametrize("kind", [".nabla", *SPT, *HVT])


def incremented(size, sector):
    count = size // sector
    return b"".join(bytes([number % 7 == 0 or number == count - 1]) * sector for number in range(count))


@each_kind
def test_console_tls_and_exit_status(guest, kind):
    assert guest.run(f"tour{kind}", "tls say", "é x", options=["--mem=2"]).stdout == "é x"
    assert guest.run(f"tour{kind}", "exit 42").status == 42


@each_kind
def test_clocks_agree_with_the_hosts_and_deadline_zero_returns(guest, kind):
    before, start = time.time_ns(), time.monotonic_ns()
    seen = figures(guest.run(f"tour{kind}", "clocks").stdout)
    assert before <= seen["wall"] <= time.time_ns()
    assert 200_000_000 <= seen["slept"] <= time.monotonic_ns() - start
    assert seen["slept_by_the_wall"] > 198_000_000


@each_kind
@pytest.mark.parametrize(("sector", "mode"), [(512, "ring"), (4096, "ring"), (512, "direct")])
def test_block_device(guest, disk, kind, sector, mode):
    storage = disk(1 << 20)
    options = [f"--block-sector-size:storage={sector}", f"--block:storage={storage}", f"--block-mode:storage={mode}"]
    assert guest.run(f"tour-disk{kind}", "increment", options=options).status == 0
    assert storage.read_bytes() == incremented(1 << 20, sector)


@pytest.mark.parametrize("kind", [".nabla", ".spt", ".hvt"])
@pytest.mark.parametrize("mode", ["ring", "direct"])
def test_63_devices(guest, disk, kind, mode):
    disks = {f"d{number:02}": disk(number << 14, f"{number}.img") for number in range(1, 64)}
    options = [
        word for name, path in disks.items() for word in (f"--block:{name}={path}", f"--block-mode:{name}={mode}")
    ]
    result = guest.run(f"tour-63{kind}", "many-disks", options=options)
    assert result.status == 0, result.stderr
    assert all(path.read_bytes() == incremented(path.stat().st_size, 512) for path in disks.values())


def test_guests_of_all_kinds_share_a_disk_read_only(guest, disk):
    storage = disk(1 << 16)
    storage.write_bytes(b"\2\0\0\0" * (1 << 14))
    options = [f"--block:storage={storage}", "--block-read-only:storage"]
    readers = [guest.start(f"tour-disk{kind}", "sum 1 idle", options=options) for kind in (".nabla", ".spt", ".hvt")]
    assert [figures(reader.expect("ready"))["sum"] for reader in readers] == [256] * 3
    assert "solo5_block_write" in guest.run("tour-disk.spt", "increment", options=options).stdout
    assert storage.read_bytes() == b"\2\0\0\0" * (1 << 14)


@each_kind
def test_network_on_an_inherited_descriptor(guest, kind):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        ours.settimeout(PATIENCE)
        process = guest.start(
            f"tour-net{kind}", "echo", options=[f"--net:service=@{theirs.fileno()}"], pass_fds=[theirs.fileno()]
        )
        for frame in (b"\1" * 60, b"\2" * 1514):
            ours.send(frame)
            assert ours.recv(2000) == frame
        ours.send(b"\0")
        result = process.finish()
    assert (result.status, figures(result.stdout)["mtu"]) == (0, 1500)


@pytest.mark.parametrize("kind", [".nabla", ".spt", ".hvt"])
def test_jumbo_frames_on_a_tap(guest, tap, kind):
    device, protocol = tap(mtu=9000), 0x88B5
    process = guest.start(f"tour-net{kind}", "echo", options=[f"--net:service={device.name}"])
    assert figures(process.expect("mac"))["mtu"] == 9000
    frame = b"\xff" * 6 + b"\2" * 6 + protocol.to_bytes(2, "big") + bytes(range(250)) * 36
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(protocol)) as wire:
        wire.bind((device.name, protocol))
        wire.settimeout(1)

        def comes_back():
            # The kernel drops frames until it has seen the tap's link come up.
            try:
                return wire.send(frame) and wire.recv(10000) == frame
            except OSError:
                return False

        assert any(comes_back() for _ in range(PATIENCE))


@pytest.mark.parametrize("kind", SPT)
def test_spt_calls_are_redirected_and_none_reaches_the_host(guest, disk, tmp_path, kind):
    log = tmp_path / "calls"
    traced = ("strace", "-o", log, BIN / "solo5-spt")
    assert (
        guest.run(
            f"tour-disk{kind}", "tls clocks increment", options=[f"--block:storage={disk(8192)}"], command=traced
        ).status
        == 0
    )
    sealed = log.read_text().rpartition("\nseccomp(")[2]
    trapped = set(re.findall(r"si_syscall=__NR_(\w+)", sealed))
    made = set(re.findall(r"^(\w+)\(.*\n(?!--- SIGSYS)", sealed, re.MULTILINE))
    assert made <= {"read", "write", "ppoll", "clock_gettime", "exit_group"}
    # A host whose vDSO can't read the clock traps on that too.
    assert ("pread64" in trapped) if "unrecognised" in kind else (trapped <= {"clock_gettime"})


@pytest.mark.parametrize("kind", HVT)
def test_hvt_hypercalls_trap_only_if_they_arent_recognised(guest, tmp_path, kind):
    traced = ("strace", "-o", tmp_path / "calls", BIN / "solo5-hvt")
    assert guest.run(f"tour{kind}", "repeat-hypercall 100", command=traced).status == 0
    assert ((tmp_path / "calls").read_text().count("--- SIGSEGV") > 100) == ("unrecognised" in kind)


@pytest.mark.parametrize("kind", [".spt", ".hvt"])
def test_memory_is_laid_out_as_solo5_has_it(guest, kind):
    seen = figures(guest.run(f"tour{kind}", "layout", options=["--mem=4G"]).stdout)
    assert seen["heap"] + seen["heap_size"] == 4 << 30
    assert 0x100000 <= seen["code"] < seen["heap"] < (4 << 30) - 4096 < seen["stack"] < 4 << 30


@pytest.mark.parametrize(
    ("command", "name", "line", "status"),
    [
        ("solo5-spt", "tour.spt", "exit 3", 3),
        ("solo5-spt", "tour.spt", "crash 8", 139),
        ("solo5-spt", "tour.spt", "dup", 159),
        ("solo5-spt", "tour.nabla", "exit 3", 3),
        ("solo5-hvt", "tour.hvt", "exit 3", 3),
        ("solo5-hvt", "tour.hvt", "crash 8", 255),
        ("solo5-hvt", "tour.hvt", "dup", 255),
        ("solo5-hvt", "absent.hvt", "", 1),
    ],
)
def test_drop_in_exit_status(guest, command, name, line, status):
    assert guest.run(name, line, command=[BIN / command], options=["--mem=32", "--"]).status == status


@pytest.mark.parametrize("name", ["solo5-spt", "solo5-hvt", "solo5-spt.2"])
def test_drop_in_version_and_help(tmp_path, name):
    (tmp_path / name).symlink_to(BIN / "solo5-nabla")
    version = subprocess.run([tmp_path / name, "--version"], capture_output=True, text=True)
    assert (version.returncode, version.stdout) == (0, "")
    assert version.stderr.startswith(f"{name[:9]} tender, version v")
    assert version.stderr.splitlines()[1:] == ["ABI version 2", "ABI version 1"]
    usage = subprocess.run([tmp_path / name, "--help"], capture_output=True, text=True)
    assert (usage.returncode, usage.stdout, usage.stderr[:6]) == (1, "", "usage:")
    assert subprocess.run([tmp_path / name, image("tour.spt"), "exit", "5"], capture_output=True).returncode == 5
