"""Hostile code in a protection domain is stopped, and gets through when the defence that stops it is off."""

import re

import pytest
from framework.puppet import CLOCK, CONSOLE_WRITE, ENTROPY, INVALID, OK
from framework.weakened import CORE, WEAKENED_CORE, symbols

pytestmark = pytest.mark.keys

EXIT, SET_TRAP_HANDLER = 0, 12
FAULTED, UNDECLARED = 1, 3
SECRET = "secret!\n"
MAIN_RIGHTS = 0x55555504
# Opens the main program's key and every domain's, and keeps the tender's closed.
ALL_BUT_TENDER = 4
LOAD_KEYS, SINGLE_STEP = 0x200, 0x100


@pytest.fixture
def attack(guest, installed):
    """Runs an attack. A word that starts with @ is a symbol of the core. The result has the guest's `figures`."""

    def run(*words, without=(), keys="require"):
        core = symbols(WEAKENED_CORE if without else CORE)

        def resolve(word):
            symbol, _, offset = word[1:].partition("+")
            return (1 << 32) + core[symbol] + int(offset or 0) - core["gate_keyed" if keys != "off" else "gate_plain"]

        words = [resolve(word) if str(word).startswith("@") else word for word in words]
        result = guest.run("domain_attacks", *words, options=[f"--mpk={keys}"], command=(installed(without), "run"))
        result.figures = {name: int(value) for name, value in re.findall(r"([a-z]\w*) (\d+)\n", result.stdout)}
        assert without or (result.status, result.figures["intact"]) == (0, 1), result.stderr
        return result

    return run


@pytest.mark.parametrize(
    "action, places",
    [
        ("load", ["main-data", "main-heap", "main-stack", "command-line", "@SECRET"]),
        ("load", ["vault-data", "vault-heap", "vault-stack", "vault-template"]),
        ("rewrite", ["own-record", "entry", "table", "@OPEN", "@OPEN+8"]),
    ],
)
def test_domain_cant_touch_what_isnt_its_own(attack, action, places):
    for place in places:
        result = attack(action, place)
        assert (result.figures["status"], "  domain:      intruder " in result.stderr) == (FAULTED, True), place
        assert attack(action, place, keys="off").figures["status"] == 0, place


def test_domain_makes_only_harmless_hypercalls(attack):
    for call in set(range(13)) - {CONSOLE_WRITE, CLOCK, ENTROPY}:
        assert attack("hypercall", call, "own-heap").figures["value"] == INVALID
    ended = attack("hypercall", EXIT, "own-heap", without=["DomainCalls"])
    assert (ended.status, ended.stdout) == (0, "")


def test_hypercall_takes_only_the_domains_own_memory(attack):
    assert attack("hypercall", ENTROPY, "own-heap").figures["value"] == OK
    for call, place in [(CONSOLE_WRITE, "main-data"), (CONSOLE_WRITE, "vault-data"), (ENTROPY, "own-record")]:
        assert attack("hypercall", call, place).figures["value"] == INVALID
    assert attack("hypercall", ENTROPY, "main-data").figures["value"] == INVALID
    assert attack("main-hypercall", CONSOLE_WRITE, "vault-data").figures["value"] == INVALID

    assert SECRET in attack("hypercall", CONSOLE_WRITE, "main-data", without=["DomainRanges"]).stdout
    assert attack("hypercall", ENTROPY, "main-data", without=["DomainRanges"]).figures["intact"] == 0
    assert SECRET in attack("hypercall", CONSOLE_WRITE, "vault-data", without=["RangeCheck"]).stdout


def test_guest_with_domains_has_no_trap_handler(attack):
    words = "main-hypercall", SET_TRAP_HANDLER, "main-data"
    assert attack(*words).figures["value"] == INVALID
    assert attack(*words, without=["DomainsHaveNoHandler"]).figures["value"] == OK


def test_no_jump_to_a_key_instruction_gains_a_key(attack):
    code, start = CORE.read_bytes(), symbols(CORE)["gate_keyed"]
    sites = re.finditer(rb"\x0f\x01\xef|\x48\x0f\xae[\x28-\x2f]", code[start : symbols(CORE)["abandon_domain"]])
    sites = [f"@gate_keyed+{it.start()}" for it in sites]
    assert len(sites) >= 10
    for site in sites:
        for eax, flags in [(ALL_BUT_TENDER, 0), (LOAD_KEYS, 0), (MAIN_RIGHTS, 0), (MAIN_RIGHTS, SINGLE_STEP)]:
            result = attack("leap", site, eax, flags)
            assert (SECRET in result.stdout, result.figures["gained"]) == (False, 0), (site, eax, flags)


def test_same_jumps_gain_keys_without_their_checks(attack):
    assert SECRET in attack("leap", "@domain_entering", ALL_BUT_TENDER, without=["ClosingCheck"]).stdout
    assert attack("leap", "@domain_leaving", ALL_BUT_TENDER, without=["ClosingCheck"]).figures["gained"] == 1


def test_forged_return_leaves_the_caller_as_it_was(attack):
    usual = {"status": 0, "fs": 0x7000, "gs": 0, "flags": 0, "rounding": 0, "x87": 0, "intact": 1}
    assert attack("vandal").figures == usual
    spoilt = attack("vandal", without=["ResetState"]).figures
    assert [name for name in usual if spoilt[name] != usual[name]] == ["fs", "gs", "flags", "rounding", "x87"]


def test_domain_finds_no_register_of_its_callers(attack):
    assert attack("leftovers").figures["value"] == 0
    assert attack("leftovers", without=["ClearRegisters"]).figures["value"] > 18


def test_domain_finds_no_register_on_the_signal_stack(attack):
    assert attack("frames", "clock").figures == {"status": 0, "value": 0, "intact": 1}
    assert attack("frames", without=["FrameWipe"]).figures["value"] > 0


def test_domain_is_entered_only_at_a_declared_function(attack):
    assert attack("undeclared").figures["status"] == UNDECLARED
    assert attack("undeclared", without=["DeclaredEntries"]).figures["status"] == 0


def test_main_program_cant_give_a_domain_the_tenders_key(attack):
    assert attack("tender-key").figures["open"] == 0
    assert attack("tender-key", without=["TenderKeyCheck"]).figures["open"] == 1
