"""The `debian` fixture: an image of Debian with real programs, which ci/debian-root lists."""

from pathlib import Path

import pytest

from framework.guest import BIN, ROOT
from framework.images import output_of


@pytest.fixture(scope="session")
def debian_archive():
    """The root as a tar file. Only `full` tests may use it."""
    archive = Path(output_of(ROOT / "ci/debian-root", "--path").rstrip("\n"))
    assert archive.exists(), "the Debian root is missing; run: ci/setup test-full"
    return archive


@pytest.fixture(scope="session")
def debian(images, debian_archive):
    """The image's name in the store of `images`. For example: `linux.run(debian, "git", "--version")`."""
    return images.once([BIN / "solo5-nabla", "import", "-c", "ENV LANG=C.UTF-8", debian_archive], [])
