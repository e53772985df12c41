"""Reads a target, so that whether it is met is computed and never typed.

A target is clauses joined by " and ". Each is "at least", "at most" or "under", and then one of:
PEER, "1.3 times PEER", "50 UNIT", "10 UNIT more than PEER".
"""

import operator
import re
from collections.abc import Mapping

TESTS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
NUMBER = r"\d[\d,]*(?:\.\d+)?"


def is_met(target: str, unit: str, medians: Mapping[str, float | None]) -> bool | None:
    """The first median is ours, and an absent contender's is None. Returns None where it can't be told."""
    verdicts = [judge(clause, unit, medians) for clause in re.split(f" and (?={'|'.join(TESTS)})", target) if clause]
    if False in verdicts:
        return False
    return None if None in verdicts or not verdicts else True


def judge(clause: str, unit: str, medians: Mapping[str, float | None]) -> bool | None:
    amount = f"(?P<amount>{NUMBER}) {re.escape(unit)}"
    peer = f"(?P<peer>{'|'.join(map(re.escape, medians))})"
    for bound in (f"(?:(?P<factor>{NUMBER}) times )?{peer}", amount, f"{amount} more than {peer}"):
        if match := re.fullmatch(f"(?P<test>{'|'.join(TESTS)}) {bound}", clause):
            parts = match.groupdict()
            ours, theirs = next(iter(medians.values())), medians[parts["peer"]] if "peer" in parts else 0
            if ours is None or theirs is None:
                return None
            factor, more = parts.get("factor") or "1", parts.get("amount") or "0"
            limit = theirs * float(factor.replace(",", "")) + float(more.replace(",", ""))
            return bool(TESTS[parts["test"]](ours, limit))
    raise ValueError(f"can't read the target {clause!r}; benchmarks/harness/targets.py gives the forms")
