"""When a guest's memory is used up, Linux's rule says which process is killed."""

import pytest
from framework.guest import BUILD

SQUEEZE = BUILD / "tests/linux/guest/squeeze"


@pytest.mark.parametrize(
    ("adjustments", "victim", "peak"),
    [
        (["0", "0"], "large", range(36, 42)),
        (["0", "1000"], "small", range(4, 8)),
        (["-1000", "0"], "toucher", range(8, 26)),
    ],
)
def test_largest_process_is_killed_unless_its_score_is_adjusted(linux, adjustments, victim, peak):
    options = ["--mem=64", "--cap-add=SYS_RESOURCE"]
    result = linux.run(linux.build(SQUEEZE), SQUEEZE, *adjustments, options=options)
    assert result.stdout.split()[0] == victim, result.stderr
    assert int(result.stdout.split()[1]) in peak, "the peak is the victim's own"
    assert "squeeze was killed: the guest's 64 MiB of memory are used up" in result.stderr
