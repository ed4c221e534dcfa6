"""The claim that a store of prompt caches keeps the newest ones, and finds the best one for a prompt."""

from itertools import islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.roles import Twin
from llm_conformance.harness.api import Check, Failure, Generated, Given
from llm_conformance.suites.model.controls import CacheUnderTest
from llm_conformance.suites.model.histories import varied_token_ids
from llm_conformance.suites.model.requests import Case
from llm_conformance.suites.model.wording import describe_call
from llm_conformance.suites.shared.prompts import common_prefix_length

# A prompt is written as a word, with two ids for each letter, since a single token is not worth caching.
IDS_BY_LETTER = {letter: list(islice(varied_token_ids(index), 2)) for index, letter in enumerate("abc")}
WORDS = st.text("abc", min_size=1, max_size=3)
# These are stored twice, extend one another, branch, and outnumber the limit.
FIXED_WORDS = ["cc", "a", "ba", "abc", "ba", "ab", "aba", "c", "bb"]


def check_prompt_store(check: Check, cache: CacheUnderTest) -> None:
    for operation in cache.twin.operations(Twin.prompt_store):
        option_sets = cache.sample(operation.traits["options"])
        stored = st.lists(WORDS, min_size=1, max_size=8)
        cases = st.builds(make_case, stored, st.integers(1, 5), st.sampled_from(option_sets))
        check.that(
            "store",
            operation,
            expected_lookups,
            Generated(cases, 12),
            Given([make_case(FIXED_WORDS, limit, options) for options in option_sets for limit in (2, 5)]),
            relation=lookups_match,
            explain=_explain,
        )


def make_case(stored: list[str], limit: int, options: Case) -> Case:
    """Each stored prompt is looked up as it is, extended and cut short."""

    def to_ids(word: str) -> list[int]:
        return [id for letter in word for id in IDS_BY_LETTER[letter]]

    words = dict.fromkeys(variant for word in stored for variant in (word, word + "b", word[:-1]) if variant)
    prompts = list(map(to_ids, words))
    return {"stored": list(map(to_ids, stored)), "limit": limit, "prompts": prompts, "options": options}


def expected_lookups(case: Case) -> Case:
    """A cache that can be trimmed serves its own prefixes too, so those need no entry."""
    can_trim, kept = "recurrent" not in case["options"], list[list[int]]()
    for ids in case["stored"]:
        kept = [other for other in kept if other != (ids[: len(other)] if can_trim else ids)]
        kept = [*kept, ids][-case["limit"] :]
    reused = []
    for prompt in case["prompts"]:
        usable = [ids for ids in kept if can_trim or prompt[: len(ids)] == ids]
        longest = max((common_prefix_length(ids, prompt) for ids in usable), default=0)
        reused.append(min(longest, len(prompt) - 1))
    return {"size": len(kept), "prompts": case["prompts"], "reused": reused}


def lookup_matches(found: list[list[int]], prompt: list[int], reused: int) -> bool:
    """The last token may or may not come from the cache. `cache.reuse` checks that generation copes."""
    cached, rest = found
    return cached + rest == prompt and min(len(cached), len(prompt) - 1) == reused


def lookups_match(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    return (
        set(actual["sizes"]) == {expected["size"]}
        and len(actual["found"]) == len(expected["prompts"])
        and all(map(lookup_matches, actual["found"], expected["prompts"], expected["reused"]))
    )


def _explain(failure: Failure) -> str:
    call, case, expected = describe_call(failure), failure.input, failure.expected
    history = f"It has room for {case['limit']}, and was given the caches of {case['stored']} in that order."
    if failure.raised:
        return f"{call} fails: {str(failure.raised).rstrip('.')}. {history}"
    for found, prompt, reused in zip(
        failure.actual["found"], case["prompts"], expected["reused"], strict=False
    ):
        if not lookup_matches(found, prompt, reused):
            return (
                f"For the prompt {prompt}, {call} returns a cache of {found[0]} and leaves {found[1]} to "
                f"run, but should return a cache of {prompt[:reused]}. {history}"
            )
    return f"{call} counts its caches as {failure.actual['sizes']}, but holds {expected['size']}. {history}"
