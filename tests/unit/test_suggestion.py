"""A suggested entry's patterns are tried on every failure, so they must not backtrack exponentially."""

import regex

from llm_conformance.harness.ledger.suggestion import _loose_pattern


def test_a_loose_pattern_allows_gaps_and_fails_fast_on_a_near_miss():
    assert regex.search(_loose_pattern("a\tb"), "xa, \t\n b")
    assert not regex.search(_loose_pattern("<|>" * 30 + "!"), "<|start|>" * 500 + " " * 50 + "!")
