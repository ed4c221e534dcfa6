"""The requests in the repro script of a generation finding. See `ServerLoad.template`."""

from __future__ import annotations

import json
from typing import Any

from llm_conformance.adapters.protocol import Function

LOGPROBS_FUNCTION = """\
def next_logprobs(port, prompt):
    request = {"prompt": prompt, "n_predict": 1, "temperature": 0, "n_probs": 1000, "cache_prompt": False}
    [step] = json.load(send(port, "/completion", request))["completion_probabilities"]
    return {entry["id"]: round(entry["logprob"], 4) for entry in step["top_logprobs"]}
"""
COMPARISON = """\
print("expected:", expected)
print("actual:  ", actual)
sys.exit(0 if all(abs(a - b) <= {tolerance:.2g} for a, b in zip(actual, expected)) else 1)"""


def script_lines(
    operation: Function,
    input: Any,
    actual: Any,
    expected: Any,
    options: dict[str, Any],
    draft_flags: list[str],
) -> list[str]:
    if operation.__name__ == "uncached" and "tolerance" in options:
        return _next_token_lines(input, actual[-1], expected[-1], options["tolerance"])
    if operation.__name__ == "completion" and isinstance(expected, dict) and "tolerance" in expected:
        for output in actual:
            if lines := _generation_lines(input, output, expected["tolerance"], draft_flags):
                return lines
    return []


def _log_softmax(logits: Any) -> Any:
    import numpy as np

    return np.array(logits, float) - np.logaddexp.reduce(np.array(logits, float))


def _next_token_lines(prompt: list[int], actual: Any, reference: Any, tolerance: float) -> list[str]:
    expected = _log_softmax(reference)
    if len(actual) != len(expected):
        return []
    errors = abs(_log_softmax(actual) - expected)
    ids = list(dict.fromkeys([*(-expected).argsort()[:3].tolist(), int(errors.argmax())]))
    if not errors[ids].max() > tolerance * expected.std():
        return []
    return [
        LOGPROBS_FUNCTION,
        f"logprobs = next_logprobs(start(), {json.dumps(prompt)})",
        "# Log probabilities of a few tokens. A float64 pass over the same weights gave the expected ones.",
        f"actual = [logprobs[id] for id in {ids}]",
        f"expected = {expected[ids].round(4).tolist()}",
        COMPARISON.format(tolerance=tolerance * expected.std()),
    ]


def _generation_lines(batch: Any, output: Any, tolerance: float, draft_flags: list[str]) -> list[str]:
    """Empty unless a generated token's own log probability is wrong."""
    rows = [_log_softmax(row) for row in output.get("uncached", [])]
    steps = list(zip(rows, output["tokens"], output["logprobs"], strict=False))
    allowed = tolerance * max((row.std() for row in rows), default=0)
    if not any(abs(row[token] - reported) > allowed for row, token, reported in steps):
        return []
    options, flags = dict(batch["options"]), []
    request = {"prompt": output["prompt"], "n_predict": batch["generate"], "temperature": 0}
    if "top_k" in options:
        request |= {"top_k": options.pop("top_k"), "temperature": 1, "seed": 0}
    request |= {"ignore_eos": True, "n_probs": 1, "cache_prompt": False}
    drafts = {"itself": "model", "rounded": 'str(HERE / "model/rounded.gguf")'}
    for flag, value in options.items():
        flags += [json.dumps(flag), drafts.get(value) or json.dumps(str(value))]
    if "--model-draft" in options:
        flags += map(json.dumps, draft_flags)
    return [
        LOGPROBS_FUNCTION,
        f"port = start({', '.join(flags)})",
        f"request = {request!a}".replace("'", '"'),
        'steps = json.load(send(port, "/completion", request))["completion_probabilities"]',
        'tokens, actual = [step["id"] for step in steps], [round(step["logprob"], 4) for step in steps]',
        "port = start()  # the log probabilities of the same tokens, one request each, without those options",
        'expected = [next_logprobs(port, request["prompt"] + tokens[:i])[id] for i, id in enumerate(tokens)]',
        COMPARISON.format(tolerance=allowed),
    ]
