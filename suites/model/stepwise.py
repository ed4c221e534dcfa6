"""Holds each generated step against one uncached pass over the same tokens. Repro scripts show these.

The oracle follows the tokens that the runtime chose, so a tie cannot part the two.
"""

from typing import Any

import numpy as np

from llm_conformance.adapters.protocol import Function


def with_uncached(loaded: Any, answers: list[Any], oracle: Function) -> list[Any]:
    """Give each answer the logits that its steps should have had."""
    for answer in answers:
        ids, first = answer["prompt"] + answer["tokens"][:-1], len(answer["prompt"])
        rows = oracle(loaded, ids)
        if len(rows) == len(ids):
            answer["uncached"] = rows[first - 1 :]
        else:  # a pass gives its last row alone
            answer["uncached"] = [oracle(loaded, ids[:end])[-1] for end in range(first, len(ids) + 1)]
    return answers


def log_softmax(logits: Any) -> Any:
    return np.array(logits, float) - np.logaddexp.reduce(np.array(logits, float))


def step_errors(answer: Any, options: dict[str, Any]) -> list[float]:
    """For each step, in deviations of its logits: how far the choice and all that was reported are off."""
    errors, total = [], 0.0
    for step, token in enumerate(answer["tokens"]):
        right, seen = np.array(answer["uncached"][step], float), answer["prompt"] + answer["tokens"][:step]
        right[seen] /= options.get("repetition_penalty", 1) ** np.sign(right[seen])
        right, live = log_softmax(right), right > -1e30
        least = np.sort(np.delete(right, answer.get("barred", [])))[-options.get("top_k", 1)]
        gaps = [0.0 if "num_beams" in options else max(least - right[token], 0.0)]
        for row in filter(len, answer["logits"][step : step + 1]):
            gaps.append(np.abs(log_softmax(row)[live] - right[live]).max())
        gaps += [abs(p - right[token]) for p in answer.get("logprobs", [])[step : step + 1]]
        total += right[token]
        if "score" in answer and step == len(answer["tokens"]) - 1:
            gaps.append(abs(answer["score"] - total) / (step + 1))
        errors.append(float(np.nan_to_num(np.max(gaps) / right[live].std(), nan=np.inf, posinf=np.inf)))
    return errors


def as_uncached(actual: list[Any], expected: dict[str, Any]) -> bool:
    """Rounding in a quantized cache may send a few steps to other experts, so there the median counts."""
    shapes = [[each["prompt"], len(each["tokens"])] for each in actual]
    reported = [
        len(each[key]) == len(each["tokens"])
        for each in actual
        for key in ("logits", "logprobs")
        if key in each
    ]
    worst: Any = np.median if expected["quantized"] else np.max
    return (
        shapes == expected["answers"]
        and all(reported)
        and all(worst(step_errors(each, expected["options"])) <= expected["tolerance"] for each in actual)
    )


def steps_report(actual: list[Any], expected: dict[str, Any]) -> str:
    lines = [f"expected: {count} tokens after {prompt}" for prompt, count in expected["answers"]]
    for each in actual:
        errors = np.round(step_errors(each, expected["options"]), 4)
        lines.append(f"actual:   {each['tokens']} after {each['prompt']}, with errors {errors}")
    return "\n".join([*lines, f"allowed:  {expected['tolerance']}"])


def beam_scores(answers: list[Any]) -> list[float]:
    return [answer["score"] for answer in answers]


def search_beams(loaded: Any, batch: dict[str, Any], oracle: Function) -> list[float]:
    """The scores with which beam search ends, best first. Beams that tie have the same."""
    scores, width = [], batch["options"].get("num_beams", 1)
    for prompt in batch["prompts"]:
        beams = [(0.0, prompt)]
        for _ in range(batch["generate"]):
            rows = [(score + log_softmax(oracle(loaded, ids)[-1]), ids) for score, ids in beams]
            longer = [(row[id], [*ids, int(id)]) for row, ids in rows for id in np.argsort(row)[-width:]]
            beams = sorted(longer, reverse=True)[:width]
        scores += [float(score) for score, _ in beams]
    return scores


def same_scores(actual: list[float], expected: list[float], tolerance: float) -> bool:
    return len(actual) == len(expected) and np.allclose(actual, expected, tolerance, tolerance)
