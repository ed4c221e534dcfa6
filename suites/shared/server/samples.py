"""Reads sampled letters and log probabilities from responses, and judges them. Repro scripts run this."""

from __future__ import annotations

from typing import Any

LOGPROB_TOLERANCE = 0.05  # covers a half-precision cache. Neighbouring letters differ by 0.35


def letter_counts(response: Any) -> Any:
    if response["refused"]:
        return "refused"
    letters = "".join(response["text"].split())
    return {letter: letters.count(letter) for letter in sorted(set(letters))}


def letter_counts_of_each(responses: list[Any]) -> list[Any]:
    return list(map(letter_counts, responses))


def counts_in_range(actual: Any, expected: dict[str, list[int]]) -> bool:
    """`expected` has the least and the greatest count for each letter that may occur, and for groups."""
    if actual == "refused":
        return True
    in_range = all(
        low <= sum(actual.get(letter, 0) for letter in group) <= high
        for group, (low, high) in expected.items()
    )
    return in_range and actual.keys() <= expected.keys() and bool(actual)


def all_counts_in_range(actual: list[Any], expected: list[dict[str, list[int]]]) -> bool:
    return len(actual) == len(expected) and all(map(counts_in_range, actual, expected))


def letters_or_refused(response: Any) -> str:
    return "refused" if response["refused"] else "".join(response["text"].split())


def is_same_or_refused(actual: Any, expected: Any) -> bool:
    return actual in (expected, "refused")


def which_repeat_the_first(responses: list[Any]) -> Any:
    texts = list(map(letters_or_refused, responses))
    return "refused" if "refused" in texts else [text == texts[0] for text in texts]


def choices_and_tokens(response: Any) -> Any:
    if response["refused"]:
        return "refused"
    return {
        "choices": response["choices"],
        "completion_tokens": (response["usage"] or {}).get("completion_tokens"),
    }


def text_and_logprobs(response: Any) -> Any:
    entries = [entry for entry in response["logprobs"] or [] if not entry.get("is_in_other_form")]
    return "refused" if response["refused"] else {"text": response["text"], "tokens": entries}


def logprob_problems(actual: Any, expected: dict[str, Any]) -> list[str]:
    """`expected` has the true `logprobs` of the letters, and how many of the `top` ones were asked for."""
    if actual == "refused":
        return []
    true, entries = expected["logprobs"], actual["tokens"]
    if not entries:
        return ["there are none in the protocol's form"]

    def is_wrong(letter: Any, value: Any) -> bool:
        return type(value) not in (int, float) or abs(value - true.get(letter, 0)) > LOGPROB_TOLERANCE

    letters = [entry for entry in entries if entry["token"] in true]
    best = set(sorted(true, key=true.__getitem__)[-expected["top"] :])
    problems = {
        "its tokens are not those of the text": "".join(entry["token"] for entry in letters)
        != actual["text"].strip(),
        "a token's log probability is wrong": any(
            is_wrong(entry["token"], entry["logprob"]) for entry in letters
        ),
        # Text completions may list the sampled token too.
        "the alternatives are not the most likely tokens": any(
            not best <= entry["top"].keys() <= best | {entry["token"]} for entry in letters
        ),
        "an alternative's log probability is wrong": any(
            is_wrong(*pair) for entry in letters for pair in entry["top"].items() if pair[0] in true
        ),
    }
    return [problem for problem, found in problems.items() if found]


def has_true_logprobs(actual: Any, expected: dict[str, Any]) -> bool:
    return not logprob_problems(actual, expected)


def token_bytes(response: Any) -> Any:
    return "refused" if response["refused"] else [entry["bytes"] for entry in response["logprobs"] or []]


def ends_with_or_is_refused(actual: Any, expected: list[Any]) -> bool:
    """The tokens of the format's markers may come first."""
    return bool(actual == "refused" or actual[-len(expected) :] == expected)
