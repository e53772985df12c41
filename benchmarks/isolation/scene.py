"""Starts real guests in the lab, with every kind of device, so that there is a process under each policy."""

import os
import select
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness import BIN, BenchmarkError, Command, built, output_of
from harness.fleet import configure
from harness.servers import launcher, program

from isolation import filters
from isolation.sealed import Policy, Sandbox, capture, policy_of, sealed_processes

PATIENCE = 600
SPT = "solo5-spt"


@dataclass(frozen=True)
class Cast:
    """What is made on the host, where that is quick."""

    policies: dict[str, Policy]
    # Upstream's tender.
    spt: Path | None
    with_linux: bool


def build_image(scratch: Path) -> None:
    output_of([*launcher(scratch), "build", "-t", "idle", f"--program={program('sh')}"])


class Scene:
    """Nothing here is ended or removed: the lab is."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.taps = folder, 0
        self.running: list[subprocess.Popen[bytes]] = []

    def tap(self) -> str:
        self.taps += 1
        name = f"tap{self.taps}"
        configure(f"tuntap add {name} mode tap", f"address add 10.0.{self.taps}.1/24 dev {name}", f"link set {name} up")
        return name

    def send_frames(self) -> None:
        """So that a read of a tap has something to fetch."""
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            sender.setblocking(False)
            for number in range(1, self.taps + 1):
                for size in range(0, 1400, 100):
                    sender.sendto(bytes(size), (f"10.0.{number}.255", 9))

    def start(self, command: Command, ready: bytes = b"ready") -> "subprocess.Popen[bytes]":
        reading, writing = os.pipe()
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=writing, stderr=writing)
        os.close(writing)
        said = b""
        while ready not in said:
            if not select.select([reading], [], [], PATIENCE)[0] or not (more := os.read(reading, 4096)):
                raise BenchmarkError(f"{' '.join(map(str, command))} didn't start: {said[-500:]!r}")
            said += more
        # A console is most often a pipe, and must never fill.
        self.running += [process, subprocess.Popen(["cat"], stdin=reading, stdout=subprocess.DEVNULL)]
        os.close(reading)
        return process

    def solo5_guest(self, *tender: str | Path) -> Command:
        tap = self.tap()
        (disk := self.folder / f"{tap}.img").write_bytes(bytes(1 << 20))
        return [*tender, f"--net:service={tap}", f"--block:storage={disk}", built("tests/tour-both.spt"), "idle"]

    def linux_guest(self, *options: str) -> Command:
        network = [f"--tap={self.tap()}", f"--ip=10.0.{self.taps}.2/24"]
        (shared := self.folder / f"folder{self.taps}").mkdir()
        shared.chmod(0o777)
        mounts = ["-v", f"data{self.taps}:/data:size=32M", "-v", f"{shared}:/shared"]
        run = [*launcher(self.folder), "run", "-i", *network, *mounts, *options]
        return [*run, "idle", "sh", "-c", "echo ready; read _"]

    def seal_a_relay(self) -> None:
        """It installs its filter when its first client comes."""
        run = ["run", "-d", "-i", "--name=relayed", "--network=none", "idle", "sh", "-c", "read _"]
        for words in (run, ["exec", "relayed", "sh", "-c", ":"]):
            output_of([*launcher(self.folder), *words], PATIENCE)

    def sandboxes(self, cast: Cast) -> dict[str, Sandbox]:
        """Of several processes under one policy, the one that may do most."""
        commands = [self.solo5_guest(BIN / "solo5-nabla", "run")]
        if cast.with_linux:
            # A volume on a shared server brings a reconnector.
            server = f"--socket={self.folder / 'server.sock'}"
            output_of([BIN / "solo5-blkserver", "format", self.folder / "store", "--size=128M"], PATIENCE)
            self.start([BIN / "solo5-blkserver", "serve", server, f"--store={self.folder / 'store'}"], b"listening")
            commands += [self.linux_guest(), self.linux_guest(server, "--no-fork")]
            self.seal_a_relay()
        guests = list(map(self.start, commands))
        ours = sorted(map(capture, sealed_processes()), key=lambda it: len(filters.aims(it.program)))
        found = {policy_of(sandbox, cast.policies): sandbox for sandbox in ours}
        if cast.spt:
            guests.append(self.start(self.solo5_guest(cast.spt)))
            found[SPT] = capture(guests[-1].pid)
        # Trinity takes their place. The processes that serve them go on.
        for guest in guests:
            guest.send_signal(signal.SIGSTOP)
        return found
