"""The patterns of a suggested ledger entry are tried on every failure, so none may backtrack."""

import regex

from llm_conformance.harness.ledger.suggestion import _like


def test_a_loose_pattern_takes_what_lies_between_and_gives_up_on_a_near_miss():
    assert regex.search(_like("a\tb"), "xa, \t\n b")
    assert not regex.search(_like("<|>" * 30 + "!"), "<|start|>" * 500 + " " * 50 + "!")
