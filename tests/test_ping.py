"""The ping unikernel."""

import fcntl
import random
import struct
import subprocess

import pytest
from framework.guest import PATIENCE

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x2, 0x1000


@pytest.mark.parametrize(("mtu", "payload"), [(1500, 0), (1500, 57), (1500, 1472), (9000, 8972)])
def test_answers_the_real_ping(guest, tap, mtu, payload):
    device = tap(mtu)
    guest.start("ping", "10.0.0.77", options=[f"--net:service={device.name}"]).expect("ready")
    command = f"ping -f -c 50 -w {PATIENCE} -M do -p deadbeef -s {payload} 10.0.0.77".split()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert " 50 received" in output and "wrong data" not in output and "corrupted" not in output


def test_answers_on_an_inherited_tap(guest, tap):
    device = tap()
    with open("/dev/net/tun", "r+b", buffering=0) as file:
        fcntl.ioctl(file, TUNSETIFF, struct.pack("16sH22x", device.name.encode(), IFF_TAP | IFF_NO_PI))
        guest.start("ping", options=[f"--net:service=@{file.fileno()}"], pass_fds=[file.fileno()]).expect("ready")
    subprocess.run(["ping", "-c", "1", "-w", str(PATIENCE), device.guest], capture_output=True, check=True)


def with_checksum(data, at):
    total = sum(struct.unpack(f">{len(data) // 2}H", data)) % 0xFFFF
    return data[:at] + struct.pack(">H", 0xFFFF - total) + data[at + 2 :]


def echo_request(sequence):
    icmp = with_checksum(struct.pack(">BBHHH", 8, 0, 0, 1, sequence) + b"payload!", 2)
    header = struct.pack(">BBHHHBBH", 0x45, 0, 20 + len(icmp), 0, 0, 64, 1, 0) + bytes([10, 0, 0, 1, 10, 0, 0, 2])
    return b"\xff" * 6 + b"\x02" * 6 + b"\x08\x00" + with_checksum(header, 10) + icmp


def test_damaged_requests_get_no_answer(guest, wire):
    network, descriptor = wire
    guest.start("ping", options=[f"--net:service=@{descriptor}"], pass_fds=[descriptor]).expect("ready")
    request, generator = echo_request(1), random.Random(1)
    for length in range(1, len(request)):
        network.send(request[:length])
    for place in range(12, len(request)):
        network.send(request[:place] + bytes([request[place] ^ generator.randrange(1, 256)]) + request[place + 1 :])
    network.send(echo_request(2))
    reply = network.recv(2000)
    assert (reply[34], reply[40:]) == (0, b"\x00\x02payload!")


@pytest.mark.parametrize("address", ["10.0.0", "10.0.0.256", "10.0.0.2/24", "x"])
def test_refuses_a_bad_address(guest, tap, address):
    result = guest.run("ping", address, options=[f"--net:service={tap().name}"])
    assert (result.status, result.stdout) == (1, "ping: expected one IPv4 address, as in 10.0.0.2\n")
