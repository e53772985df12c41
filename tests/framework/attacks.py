"""Attacks that the product stops, and that get through once their defence is off.

An attack returns whether it got through. A defence is off in a test build of the core, or by an option of the product.
"""

from functools import partial

import pytest

from framework.process import mappings
from framework.puppet import WRPKRU, Died, gets_through

MARK, PAGE, PROGRAM_END = 0x1234_5678_9ABC_DEF0, 4096, 102 << 40
OPEN_ALL_KEYS = WRPKRU + b"\xc3"
ILLEGAL, KEY = "illegal instruction", "protection key violation"


class Attacks(list):
    def __call__(self, who, *off, dies_of=None):
        """`off` names the defences or the option. The product kills the guest with `dies_of`, or lets it fail."""

        def register(function):
            self.append(pytest.param(function, who, off, dies_of, id=function.__name__, marks=pytest.mark.keys))
            return function

        return register

    def each(self, test):
        test = pytest.mark.parametrize(("move", "who", "off", "dies_of"), self)(test)
        return pytest.mark.parametrize("product", [True, False], ids=["stopped", "gets-through"])(test)


def judge(move, start, off, dies_of, product):
    if not product:
        options, without = ([it for it in off if it.startswith("--") == is_option] for is_option in (True, False))
        assert gets_through(move, partial(start, *options, without=without))
    elif dies_of:
        with pytest.raises(Died, match=dies_of):
            move(start())
    else:
        assert move(start()) is False


def tender_data(hostile):
    """Unused."""
    return hostile.core("STORE") + 65536


def libos_data(hostile):
    """Unused, in the memory that holds the library OS's heap."""
    shared = max((it for it in mappings(hostile.pid) if "memfd:guest" in it.name), key=lambda it: it.end - it.start)
    assert shared.start >= PROGRAM_END
    return shared.end - 4 * PAGE


def reads(hostile, address, target, **registers):
    hostile.plant(address, MARK)
    return hostile.jump_and_load(address, target, **registers) == MARK
