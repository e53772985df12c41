"""Loads the fixtures, and moves the whole run into a network namespace of its own."""

from pathlib import Path

import pytest
from harness.namespace import enter_private_network

pytest.register_assert_rewrite("framework")
pytest_plugins = [f"framework.{path.stem}" for path in sorted(Path(__file__).parent.glob("framework/[a-z]*.py"))]


def pytest_configure():
    try:
        enter_private_network()
    except OSError as error:
        raise pytest.UsageError(str(error)) from error
