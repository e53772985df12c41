"""The linter that holds the order of the library OS's layers."""

import subprocess
from pathlib import Path

import pytest

LINTER = Path(__file__).parent.parent / "ci/layers"
ROOT = """
//! 1. `low`: first.
//! 2. `middle`: second.
//! 3. `high`: third.
#[cfg(test)]
mod testing;
use low::Errno;
use high::{Task};
"""


def lint(folder, source, file="middle/inner.rs"):
    (folder / "lib.rs").write_text(ROOT)
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text(source)
    return subprocess.run([LINTER, folder], capture_output=True, text=True)


@pytest.mark.parametrize(
    "source",
    [
        "use crate::high::Thing;",
        "use crate::high;",
        "use crate::{Errno, low::{a, b as c}, high::{self, Thing},};",
        "use crate::{\n    low,\n    high as other,\n};",
        "use super::super::high::Thing;",
        "use self::super::super::high;",
        "use super::{sibling, super::high};",
        "mod tests { fn f() {} use super::super::super::high::*; }",
        "fn f() { let _ = ('\"', '{'); crate::high::run::<u8>(); }",
        "macro_rules! m { () => { $crate::high::run() }; }",
        "use crate::Task;",
    ],
)
def test_an_upward_path_is_refused(tmp_path, source):
    result = lint(tmp_path, source)
    assert result.returncode == 1
    assert "middle/inner.rs:1: crate::" in result.stderr
    assert "lies above middle" in result.stderr


@pytest.mark.parametrize("source", ["use crate::*;", "use crate as root;", "use super::super::{self as root};"])
def test_the_root_cannot_be_imported_to_get_around_it(tmp_path, source):
    assert "is in no layer" in lint(tmp_path, source).stderr


def test_a_file_outside_the_layers_is_refused(tmp_path):
    assert "stray.rs: it is in no layer" in lint(tmp_path, "", "stray.rs").stderr


def test_paths_to_the_same_and_lower_layers_pass(tmp_path):
    source = """
        // crate::high
        use crate::{Errno, low::high, middle};
        use super::high;
        pub(crate) fn f<'a>(_: &'a u8) -> &'a str { "crate::high" }
        pub(super) mod tests { use super::super::high; use crate::testing; }
    """
    result = lint(tmp_path, source)
    assert (result.returncode, result.stderr) == (0, "")
