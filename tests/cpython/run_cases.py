"""Runs one of CPython's regression test modules, natively or in a guest, and reports each case as it ends.

Usage: run_cases.py MODULE TEXT, for the cases whose ids hold TEXT, with the ids of those to leave out on stdin. A
report is a line of stdout: MARK, then JSON. A case is also reported when it starts, to show where a run died.
"""

import faulthandler
import importlib
import json
import os
import socket
import sys
import unittest
from collections.abc import Iterator

MARK = "@case "
SECONDS_FOR_A_CASE = 60


class Reporter(unittest.TestResult):
    def __init__(self) -> None:
        super().__init__()
        # Cases close and replace the standard streams.
        self.output = os.dup(1)
        self.pid = os.getpid()

    def report(self, case: unittest.TestCase, outcome: str, detail: str = "") -> None:
        if os.getpid() == self.pid:
            line = "\n" + MARK + json.dumps([case.id(), outcome, detail[-2000:]]) + "\n"
            os.write(self.output, line.encode())

    def startTest(self, test: unittest.TestCase) -> None:
        for found in (self.errors, self.failures, self.skipped):
            found.clear()
        self.report(test, "died")
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)

    def stopTest(self, test: unittest.TestCase) -> None:
        if problems := self.errors + self.failures:
            self.report(test, "failed", problems[0][1])
        elif self.skipped:
            self.report(test, "skipped", self.skipped[0][1])
        else:
            self.report(test, "passed")


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for member in suite:
        if isinstance(member, unittest.TestSuite):
            yield from cases(member)
        else:
            yield member


def main() -> None:
    left_out = set(sys.stdin.read().splitlines())
    # Neither the tests that need the internet nor those of vsock, which no network namespace confines.
    vars(importlib.import_module("test.support"))["use_resources"] = []
    del socket.AF_VSOCK, socket.IOCTL_VM_SOCKETS_GET_LOCAL_CID
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(f"test.{sys.argv[1]}"))
    chosen = (case for case in cases(suite) if sys.argv[2] in case.id() and case.id() not in left_out)
    unittest.TestSuite(chosen).run(Reporter())
    # A case that failed may have left threads that never end.
    os._exit(0)


if __name__ == "__main__":
    main()
