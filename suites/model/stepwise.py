"""Compares each generated step with an uncached pass over the same tokens. Repro scripts include this code.

The uncached pass is given the tokens that the runtime chose, so a tie cannot make the two diverge.
"""

from typing import Any

import numpy as np

from llm_conformance.adapters.protocol import Function


def with_uncached(loaded: Any, outputs: list[Any], oracle: Function) -> list[Any]:
    """Adds the logits of an uncached pass to each output."""
    for output in outputs:
        ids, first = output["prompt"] + output["tokens"][:-1], len(output["prompt"])
        rows = oracle(loaded, ids)
        if len(rows) == len(ids):
            output["uncached"] = rows[first - 1 :]
        else:  # this runtime returns only the last row
            output["uncached"] = [oracle(loaded, ids[:end])[-1] for end in range(first, len(ids) + 1)]
    return outputs


def log_softmax(logits: Any) -> Any:
    return np.array(logits, float) - np.logaddexp.reduce(np.array(logits, float))


def sampling_logprobs(logprobs: Any, options: dict[str, Any]) -> Any:
    """The log probabilities after `temperature`, `top_k` and `top_p`. Excluded ids keep their order."""
    scaled = logprobs / options.get("temperature", 1)
    top = log_softmax(np.sort(scaled)[::-1][: options.get("top_k", 1)])
    kept = 1 + (np.exp(top).cumsum()[:-1] < options.get("top_p", 1)).sum()
    return scaled - np.logaddexp.reduce(np.sort(scaled)[-kept:])


def step_errors(output: Any, options: dict[str, Any]) -> list[float]:
    """Each step's largest error in its token, logits, logprob or beam score, in standard deviations."""
    errors, total = [], 0.0
    for step, token in enumerate(output["tokens"]):
        logits, seen = np.array(output["uncached"][step], float), output["prompt"] + output["tokens"][:step]
        logits[seen] /= options.get("repetition_penalty", 1) ** np.sign(logits[seen])
        logprobs, unmasked = log_softmax(logits), logits > -1e30
        ranked = np.sort(np.delete(logprobs, output.get("barred", [])))
        if "rank" in options:
            gaps = [abs(ranked[-options["rank"]] - logprobs[token])]
        else:
            gaps = [
                0.0
                if "num_beams" in options
                else max(ranked[-options.get("top_k", 1)] - logprobs[token], 0.0)
            ]
        for row in filter(len, output["logits"][step : step + 1]):
            gaps.append(np.abs(log_softmax(row)[unmasked] - logprobs[unmasked]).max())
        true = (sampling_logprobs(logprobs, options) if output.get("renormalized") else logprobs)[token]
        gaps += [abs(reported - true) for reported in output.get("logprobs", [])[step : step + 1]]
        total += logprobs[token]
        if "score" in output and step == len(output["tokens"]) - 1:
            gaps.append(abs(output["score"] - total) / (step + 1))
        errors.append(
            float(np.nan_to_num(np.max(gaps) / logprobs[unmasked].std(), nan=np.inf, posinf=np.inf))
        )
    return errors


def errors_by_output(actual: list[Any], expected: dict[str, Any]) -> list[list[float]]:
    return list(map(step_errors, actual, expected["options"]))


def expected_count(output: Any, limit: int, options: dict[str, Any]) -> int:
    """An output ends at its limit, or with its first stop token."""
    stops = [end for end, id in enumerate(output["tokens"], start=1) if id < options.get("stop_below", 0)]
    return min([limit, *stops])


def steps_match_uncached(actual: list[Any], expected: dict[str, Any]) -> bool:
    """A quantized cache may route a few steps to other experts, so only its median step must match."""
    shapes_match = len(actual) == len(expected["answers"]) and all(
        out["prompt"] == prompt and len(out["tokens"]) == expected_count(out, limit, options)
        for out, (prompt, limit), options in zip(
            actual, expected["answers"], expected["options"], strict=True
        )
    )
    complete = [
        len(out[key]) == len(out["tokens"]) for out in actual for key in ("logits", "logprobs") if key in out
    ]
    combine: Any = np.median if expected["quantized"] else np.max
    return (
        shapes_match
        and all(complete)
        and all(combine(errors) <= expected["tolerance"] for errors in errors_by_output(actual, expected))
    )


def format_step_errors(actual: list[Any], expected: dict[str, Any]) -> str:
    lines = [f"expected: {count} tokens after {prompt}" for prompt, count in expected["answers"]]
    for output, sizes in zip(actual, errors_by_output(actual, expected), strict=False):
        errors = np.round(sizes, 4)
        lines.append(f"actual:   {output['tokens']} after {output['prompt']}, with logit errors {errors}")
    return "\n".join([*lines, f"largest logit error allowed: {expected['tolerance']}"])


def beam_scores(outputs: list[Any]) -> list[float]:
    return [output["score"] for output in outputs]


def search_beams(loaded: Any, batch: dict[str, Any], oracle: Function) -> list[float]:
    """The final scores of a simple beam search, best first. Unlike tokens, scores do not depend on ties."""
    scores, width = [], batch["options"].get("num_beams", 1)
    for prompt in batch["prompts"]:
        beams = [(0.0, prompt)]
        for _ in range(batch["generate"]):
            rows = [(score + log_softmax(oracle(loaded, ids)[-1]), ids) for score, ids in beams]
            longer = [(row[id], [*ids, int(id)]) for row, ids in rows for id in np.argsort(row)[-width:]]
            beams = sorted(longer, reverse=True)[:width]
        scores += [float(score) for score, _ in beams]
    return scores


def beam_scores_match(actual: list[float], expected: list[float], tolerance: float) -> bool:
    return len(actual) == len(expected) and np.allclose(actual, expected, tolerance, tolerance)
