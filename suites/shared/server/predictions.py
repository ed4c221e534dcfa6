"""Reads a model's predictions from a response, and measures how far two are apart. Repro scripts run this.

A prediction has the response's `text`, its `prompt_tokens`, and `steps`. A step has the chosen `token`, and
in `top` the log probabilities of the most likely ones.
"""

from __future__ import annotations

import re
from typing import Any

TIE_TOLERANCE = 0.02


def token_key(token: str) -> str:
    """Servers write the spaces in a token in several ways, and may print a special token as nothing."""
    text = token.replace("\u0120", " ").replace("\u2581", " ").replace("\u010a", "\n")
    return "" if re.fullmatch(r"<.+>|\[[A-Z_/]+\]", text) or not text.isascii() else text.strip() or text


def make_step(token: str, top: dict[str, Any]) -> dict[str, Any]:
    """Servers write an impossible token's log probability as null or -9999."""
    known = [(value, text) for text, value in top.items() if type(value) in (int, float) and value > -100]
    return {
        "token": token_key(token),
        "top": {token_key(text): round(value, 4) for value, text in sorted(known)},
    }


def best_token(step: dict[str, Any]) -> str:
    return max(step["top"], key=step["top"].get)


def tokens_match_text(tokens: list[str], text: str) -> bool:
    return re.sub(r"[^!-~]", "", text).startswith(re.sub(r"\s", "", "".join(tokens[:-1])))


def prediction(response: Any, skip: int = 0) -> dict[str, Any]:
    """The first `skip` steps are left out, and their tokens are listed as `skipped`."""
    text = response["reasoning"] + response["text"]
    steps = [make_step(str(entry["token"]), entry["top"]) for entry in response["logprobs"] or []]
    if not all(len(step["top"]) > 1 for step in steps[:1]) or not all(step["top"] for step in steps):
        steps = []  # it has no alternatives, or only those that are left after sampling
    # mlx-lm names the wrong token in each entry, which serve.logprobs reports.
    if not tokens_match_text([step["token"] for step in steps], text) and tokens_match_text(
        list(map(best_token, steps)), text
    ):
        steps = [step | {"token": best_token(step)} for step in steps]
    return {
        "text": text,
        "prompt_tokens": (response["usage"] or {}).get("prompt_tokens"),
        "steps": steps[skip:],
        "skipped": [step["token"] for step in steps[:skip]],
    }


def predictions(responses: list[Any], keep: list[int]) -> list[dict[str, Any]]:
    return [prediction(responses[index]) for index in keep]


def last_prediction(responses: list[Any]) -> dict[str, Any]:
    return prediction(responses[-1])


def step_gap(actual: dict[str, float], expected: dict[str, float]) -> float:
    """The mean difference in log probability. A token that one side does not list is at most its last."""
    differences = [
        abs(value - expected[token]) if token in expected else max(0, value - min(expected.values()))
        for token, value in actual.items()
        if token
    ]
    best = max(expected, key=expected.__getitem__)
    if best and best not in actual:
        differences.append(max(0, expected[best] - min(actual.values())))
    return sum(differences) / max(1, len(differences))


def gap(actual: dict[str, Any], expected: dict[str, Any]) -> float:
    """The mean gap of the steps that have the same context: up to the first at which the tokens differ."""
    if not actual["steps"]:
        return gap_from_text(actual["text"], expected)
    gaps = []
    for step, reference in zip(actual["steps"], expected["steps"], strict=False):
        gaps.append(step_gap(step["top"], reference["top"]))
        if step["token"] != reference["token"]:
            break
    return sum(gaps) / max(1, len(gaps))


def gap_from_text(text: str, expected: dict[str, Any]) -> float:
    """Without log probabilities: how far the first differing token is behind the expected one, for that
    side.
    """
    rest = re.sub(r"<[^<>]+>|[^!-~]", "", text)
    for step in expected["steps"]:
        token, top = step["token"].strip(), step["top"]
        if not rest.startswith(token):
            could_be_chosen = [value for other, value in top.items() if rest.startswith(other.strip())]
            return max(top.values()) - max(could_be_chosen, default=min(top.values()))
        rest = rest[len(token) :]
    return 0.0


def is_close(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """A case has an `allowed_gap` only if the mean gap of its group is too large."""
    return "allowed_gap" not in expected or gap(actual, expected) <= expected["allowed_gap"]


def gap_between(actual: dict[str, Any], expected: dict[str, Any]) -> float:
    """For two responses of one server. Without log probabilities, it is 1 if their first words differ."""
    if expected["steps"]:
        return gap(actual, expected)
    return float(actual["text"].split()[:3] != expected["text"].split()[:3])


def all_close(actual: list[dict[str, Any]], expected: dict[str, Any], allowed: float) -> bool:
    return all(gap_between(each, expected) <= allowed for each in actual)


def passed_over(actual: dict[str, Any]) -> list[list[str]]:
    """[chosen, most likely] for each step at which those differ, apart from ties."""
    return [
        [step["token"], best_token(step)]
        for step in actual["steps"]
        if step["token"] and step["top"].get(step["token"], -100) < max(step["top"].values()) - TIE_TOLERANCE
    ]


def is_greedy(actual: dict[str, Any], expected: Any) -> bool:
    return not passed_over(actual)
