"""The words that run real podman with our runtime: `podman` for root, and `rootless_podman` for another user."""

import shutil

import pytest
from harness import podman as engine
from harness.archives import add_file

from framework.guest import BUILD
from framework.images import output_of

RUN = ["run", *engine.LIMITS]
ONCE = [*RUN, "--rm", "--network=none"]
PARTS = ["solo5-nabla-core", "solo5-nabla-init", "libos.nabla", "fileserver"]
PARTS += ["solo5-nabla-image", "solo5-nabla-commands", "flusher"]
# The user exists only in this mount namespace. /mnt is the home, since no user may pass the test's own folders.
AS_USER = """
cd "$1"; shift
for file in passwd group subuid subgid; do mount --bind $file /etc/$file; done
mount --bind home /mnt
cd /mnt
exec setpriv --reuid=ann --regid=ann --init-groups env HOME=/mnt XDG_RUNTIME_DIR=/mnt/run "$@"
"""


@pytest.fixture(scope="module")
def podman(engine_host, container_archive):
    words = engine.podman(engine_host)
    output_of(*words, "load", "--quiet", "--input", container_archive)
    return [str(word) for word in words]


@pytest.fixture
def as_engines_user(engine_host, container_archive, tmp_path):
    """The words that run a command as the user 4242, whose home is `tmp_path / "home"`, with box.tar in it."""
    for name, text in {
        "passwd": "root:x:0:0::/root:/bin/sh\nann:x:4242:4243::/mnt:/bin/sh\n",
        "group": "root:x:0:\nann:x:4243:\nteam:x:5000:ann\n",
        "subuid": "ann:300000:65536\n",
        "subgid": "ann:300000:65536\n",
    }.items():
        (tmp_path / name).write_text(text)
    (home := tmp_path / "home").mkdir()
    (home / "run").mkdir(0o700)
    programs = ["bin/solo5-nabla", "bin/solo5-nabla-oci", "bin/solo5-blkserver", "bin/solo5-netserver"]
    for part in *programs, *(f"lib/solo5-nabla/{it}" for it in PARTS):
        add_file(home, BUILD / part, part)
    shutil.copy(container_archive, home / "box.tar")
    output_of("chown", "-R", "4242:4243", home)
    return [str(word) for word in [*engine_host.inside, "unshare", "--mount", "sh", "-ec", AS_USER, "sh", tmp_path]]


@pytest.fixture
def rootless_podman(as_engines_user):
    """Takes the storage driver."""

    def start(driver):
        words = [*as_engines_user, "podman", f"--storage-driver={driver}", "--cgroup-manager=cgroupfs"]
        words += ["--events-backend=file", "--runtime=/mnt/bin/solo5-nabla-oci"]
        output_of(*words, "load", "--quiet", "--input", "box.tar")
        return words

    return start
