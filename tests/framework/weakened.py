"""The `installed` fixture: an installation with a stand-in for the library OS, or a core that lacks some defences."""

import os
import re
import shutil

import pytest
from harness.stepping import symbols

from framework.guest import BIN, BUILD, ROOT

PARTS = BUILD / "lib/solo5-nabla"
CORE = PARTS / "solo5-nabla-core"
WEAKENED_CORE = BUILD / "tests/weakened-core"


def defences():
    source = (ROOT / "tender-mpk/core/src/defence.rs").read_text()
    return re.findall(r"^ +(\w+),$", source.split("pub enum Defence {")[1].split("}")[0], re.MULTILINE)


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Returns the path of `solo5-nabla`. Ask just before each start: all of one kind share a folder."""
    folders = {}

    def install(without=(), libos=PARTS / "libos.nabla"):
        kind = bool(without), libos
        if kind == (False, PARTS / "libos.nabla"):
            return BIN / "solo5-nabla"
        if kind not in folders:
            folders[kind] = folder = tmp_path_factory.mktemp("installation")
            (folder / "bin").mkdir()
            (folder / "lib/solo5-nabla").mkdir(parents=True)
            # It finds the other parts from its own real path.
            link_or_copy(BIN / "solo5-nabla", folder / "bin/solo5-nabla")
            (folder / "bin/solo5-blkserver").symlink_to(BIN / "solo5-blkserver")
            for part in PARTS.iterdir():
                (folder / part.relative_to(BUILD)).symlink_to(libos if part.name == "libos.nabla" else part)
        if without:
            # Its constants have the same offset in the file as in memory.
            code, at = bytearray(WEAKENED_CORE.read_bytes()), symbols(WEAKENED_CORE)["DEFENCES_OFF"]
            code[at : at + 8] = sum(1 << defences().index(name) for name in without).to_bytes(8, "little")
            core = folders[kind] / CORE.relative_to(BUILD)
            core.unlink()
            core.write_bytes(code)
            core.chmod(0o755)
        return folders[kind] / "bin/solo5-nabla"

    return install
