"""podman, in an enclosure."""

import resource

from harness import ROOT, Command
from harness.enclosure import Enclosure

# podman asks for limits that a nested host may not grant.
LIMITS = [
    f"--ulimit={name}={most}:{most}"
    for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC))
    for most in [resource.getrlimit(kind)[1]]
]


def podman(host: Enclosure, runtime: str = "solo5-nabla-oci") -> Command:
    """The words before podman's command. It is set up with the file that users get, and with none of the host's."""
    options = ["--cgroup-manager=cgroupfs", "--events-backend=file", f"--network-config-dir={host.folder / 'networks'}"]
    configuration = f"CONTAINERS_CONF={ROOT / 'launcher/oci/share/podman.conf'}"
    return [*host.inside, configuration, "podman", "--storage-driver=overlay", *options, f"--runtime={runtime}"]
