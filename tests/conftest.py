"""Loads the fixtures, and moves the whole run into a network namespace of its own."""

import signal
from pathlib import Path

import pytest
from harness.namespace import enter_private_network

pytest.register_assert_rewrite("framework")
pytest_plugins = [f"framework.{path.stem}" for path in sorted(Path(__file__).parent.glob("framework/[a-z]*.py"))]


def pytest_configure():
    # A shell's `&` and nohup ignore these. Guests would inherit that, but they don't inherit a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.SIGHUP, signal.SIGQUIT:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    try:
        enter_private_network()
    except OSError as error:
        raise pytest.UsageError(str(error)) from error
