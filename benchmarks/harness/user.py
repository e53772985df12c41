"""A user without privileges, who exists only in an enclosure and has what rootless podman needs."""

from dataclasses import dataclass
from pathlib import Path

from harness import BUILD, Command, output_of
from harness.enclosure import Enclosure

HOME = Path("/mnt")
PROGRAMS = Path("/run/build/bin")
PODMAN = ["podman", "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=file"]
# The home and the programs are mounted, since the user may be unable to pass the folders above them.
# A host without udev leaves the tun device to root, where distributions give it to everyone.
SET_UP = """
home=$1 build=$2
mkdir "$3/ann" "$3/accounts" /run/build
mount --bind "$3/ann" $home
mount --bind "$build" /run/build
mkdir -m 700 $home/run
chown -R 4242:4242 $home
cd "$3/accounts"
printf 'root:x:0:0::/root:/bin/sh\\nann:x:4242:4242::%s:/bin/sh\\n' $home >passwd
printf 'root:x:0:\\nann:x:4242:\\n' >group
echo ann:300000:65536 | tee subuid >subgid
for file in *; do mount --bind $file /etc/$file; done
mknod -m 666 /run/tun c 10 200
mount --bind /run/tun /dev/net/tun
"""


@dataclass(frozen=True)
class User:
    # The words that run a command as the user, in HOME and with our programs in PATH.
    inside: Command
    # Where the host sees HOME.
    home: Path


def add_user(host: Enclosure) -> User:
    output_of([*host.inside, "sh", "-ec", SET_UP, "sh", HOME, BUILD, host.folder])
    become = ["setpriv", "--reuid=ann", "--regid=ann", "--init-groups"]
    environment = [f"HOME={HOME}", f"XDG_RUNTIME_DIR={HOME}/run", f"PATH={PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin"]
    return User([*host.inside, *become, "env", f"--chdir={HOME}", *environment], host.folder / "ann")
