"""Runs the machine, and relays what comes out of it."""

import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack

from . import LabError
from .kernel import Kernel

DISK_SIZE = 512 << 20
SECTOR_SIZES = [512, 4096]
FIRST_DISK_SLOT = 0x10

TIMED_OUT = 124
CRASHED = 125
# In seconds. A boot takes about ten, and a minute on a busy host.
BOOT_PATIENCE = 180
BOOTED = b"the lab has booted"

# Without tsc=reliable, two emulated processors make the kernel fall back on a clock that the vDSO can't read.
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 oops=panic tsc=reliable no_timer_check cryptomgr.notests"

Sink = Callable[[bytes], object]


class Machine:
    """A QEMU command line, and the nameless files and pipes that it refers to."""

    def __init__(self, resources: ExitStack) -> None:
        self.resources = resources
        self.arguments = ["setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"]
        self.descriptors: list[int] = []
        self.sinks: dict[int, Sink] = {}

    def add(self, *arguments: str) -> None:
        self.arguments += arguments

    def share(self, descriptor: int) -> str:
        self.descriptors.append(descriptor)
        return f"/proc/self/fd/{descriptor}"

    def file(self, content: bytes, size: int) -> str:
        with tempfile.TemporaryFile() as file:
            file.write(content)
            file.truncate(size)
            return self.share(os.dup(file.fileno()))

    def output(self, name: str, sink: Sink) -> str:
        ours, theirs = os.pipe()
        self.resources.callback(os.close, ours)
        self.sinks[ours] = sink
        self.add("-chardev", f"file,id={name},path={self.share(theirs)}")
        return name

    def run(self, log: Sink) -> None:
        qemu = self.resources.enter_context(
            subprocess.Popen(
                self.arguments,
                pass_fds=self.descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        )
        self.resources.callback(qemu.kill)
        for descriptor in self.descriptors:
            os.close(descriptor)
        assert qemu.stdout is not None
        relay(self.sinks | {qemu.stdout.fileno(): log})


def relay(sinks: dict[int, Sink]) -> None:
    with selectors.DefaultSelector() as selector:
        for descriptor in sinks:
            selector.register(descriptor, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                if data := os.read(key.fd, 1 << 16):
                    sinks[key.fd](data)
                else:
                    selector.unregister(key.fd)


def copy_to(descriptor: int) -> Sink:
    def write(data: bytes) -> None:
        while data:
            data = data[os.write(descriptor, data) :]

    return write


class BootError(LabError):
    """The command was never started."""


def run(kernel: Kernel, initrd: bytes, *, cpus: int, memory: int, timeout: int) -> int:
    """Returns the status of the command in `initrd`. Now and then a boot hangs, so it gets a second try."""
    try:
        return boot_and_run(kernel, initrd, cpus, memory, timeout)
    except BootError as error:
        print(f"ci/lab: {error}, and is started again", file=sys.stderr)
        return boot_and_run(kernel, initrd, cpus, memory, timeout)


def boot_and_run(kernel: Kernel, initrd: bytes, cpus: int, memory: int, timeout: int) -> int:
    console, status = bytearray(), bytearray()

    def on_alarm(*_: object) -> None:
        if BOOTED not in console:
            raise BootError(f"the machine hasn't booted after {BOOT_PATIENCE} s", CRASHED)
        signal.signal(signal.SIGALRM, give_up)
        signal.alarm(timeout - BOOT_PATIENCE)

    def give_up(*_: object) -> None:
        raise LabError(f"the command was still running after {timeout} s; allow more with --timeout", TIMED_OUT)

    try:
        with ExitStack() as resources:
            machine = Machine(resources)
            # With SMAP, an iretq in user mode makes both kernels oops under QEMU 7.2.
            machine.add("-accel", "tcg", "-cpu", "max,-smap", "-M", "q35", "-smp", str(cpus), "-m", str(memory))
            machine.add("-nodefaults", "-display", "none", "-nic", "none", "-no-reboot")
            machine.add("-kernel", str(kernel.image), "-append", KERNEL_OPTIONS)
            machine.add("-initrd", machine.file(initrd, len(initrd)))
            machine.add("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
            add_disks(machine)
            machine.add("-serial", "chardev:" + machine.output("console", console.extend))
            add_ports(machine, [copy_to(1), copy_to(2), status.extend])

            signal.signal(signal.SIGALRM, on_alarm if timeout > BOOT_PATIENCE else give_up)
            signal.alarm(min(timeout, BOOT_PATIENCE))
            resources.callback(signal.alarm, 0)
            machine.run(console.extend)
        if not status:
            raise LabError("the machine stopped before the command ended; its last words are above", CRASHED)
    except LabError:
        sys.stderr.writelines(line + "\n" for line in console.decode(errors="replace").splitlines()[-60:])
        raise
    return int(status)


def add_disks(machine: Machine) -> None:
    for number, sector in enumerate(SECTOR_SIZES):
        drive = f"disk{number}"
        machine.add("-drive", f"id={drive},file={machine.file(b'', DISK_SIZE)},if=none,format=raw,discard=unmap")
        sizes = f"logical_block_size={sector},physical_block_size={sector}"
        machine.add("-device", f"nvme,drive={drive},serial={drive},addr={FIRST_DISK_SLOT + number:#x},{sizes}")


def add_ports(machine: Machine, sinks: list[Sink]) -> None:
    # Without ioeventfd a write has reached us when it returns, so turning the machine off loses nothing.
    machine.add("-device", "virtio-serial-pci,max_ports=4,ioeventfd=off")
    for number, sink in enumerate(sinks, start=1):
        machine.add("-device", f"virtserialport,nr={number},chardev={machine.output(f'port{number}', sink)}")
