"""A suggested entry's patterns are tried on every failure, so they must not backtrack exponentially."""

import regex

from llm_conformance.harness.ledger.suggestion import _regex_allowing_gaps


def test_a_loose_pattern_allows_gaps_and_fails_fast_on_a_near_miss():
    assert regex.search(_regex_allowing_gaps("a\tb"), "xa, \t\n b")
    assert not regex.search(_regex_allowing_gaps("<|>" * 30 + "!"), "<|start|>" * 500 + " " * 50 + "!")
