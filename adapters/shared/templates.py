"""What the script templates of several runtimes share. See `protocol.template`."""

from __future__ import annotations

import copy
import keyword
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.shared.sessions import next_prompt

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from llm_conformance.adapters.protocol import FailedCase

Lines = list[str]
Steps = list[tuple[str, Any]]

SEEDS = range(6)  # the harness looks for one under which the tokens differ, and not only the logits
NOISE_COMMENT = "# makes earlier tokens matter more"
CONFIG_METADATA = ("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version")


def keywords(case: FailedCase, values: Mapping[str, Any]) -> str:
    """Source code for keyword arguments."""
    return ", ".join(
        f"{name}={case.literal(value)}"
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        else f"**{case.literal({name: value})}"
        for name, value in values.items()
    )


def call(function: str, *arguments: str) -> str:
    """Source code for a call. Empty arguments are left out."""
    return f"{function}({', '.join(filter(None, arguments))})"


def weights_and_seeds(case: FailedCase, changes: list[Lines]) -> list[tuple[Lines, int]]:
    """The alternatives for a model's weights. An exception rarely needs any but the default ones."""
    if case.raised:
        return [(change, 0) for change in [[], *changes]]
    return [(change, seed) for change in changes for seed in SEEDS]


def without_defaults(config: dict[str, Any], parse: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    """The config without the settings that make no difference to what `parse` returns."""

    def is_unchanged() -> bool:
        try:
            return bool(parse(copy.deepcopy(config)) == parsed)
        except Exception:  # the setting is required
            return False

    def prune(section: dict[str, Any]) -> None:
        for name in list(section):
            value = section.pop(name)
            if name not in CONFIG_METADATA and not is_unchanged():
                section[name] = value
                if isinstance(value, dict):
                    prune(value)

    config = {name: value for name, value in copy.deepcopy(config).items() if name not in CONFIG_METADATA}
    parsed = parse(copy.deepcopy(config))
    prune(config)
    return config


def compare_logits(case: FailedCase, library: str, calls: Lines, reference: Lines) -> Lines:
    """`calls` sets `actual`, and `reference` sets `expected`. `library` is "torch" or "mx"."""
    if case.raised:
        return [*calls, 'print("likeliest tokens:", actual.argmax(-1).tolist())']
    return [
        *calls,
        "",
        *reference,
        'print("expected: likeliest tokens", expected.argmax(-1).tolist())',
        'print("actual:   likeliest tokens", actual.argmax(-1).tolist())',
        f'print("largest logit difference:", {library}.abs(actual - expected).max().item())',
        "import sys",
        f"sys.exit(0 if {library}.allclose(actual, expected, atol={case.tolerance:g}) else 1)",
    ]


def compare_with_reference_model(case: FailedCase, logprobs: str) -> Lines:
    """Compares the next token's log probabilities, given as source code, with those in `case.expected`."""
    import numpy as np

    if case.raised or case.tolerance is None:
        return [f'print("next token:", {logprobs}.argmax().item())']
    logits = np.array(case.expected[-1])
    ids = np.argsort(-logits)[:6]
    expected = (logits[ids] - np.logaddexp.reduce(logits)).round(4).tolist()
    return [
        f"logprobs = {logprobs}",
        "",
        "# The likeliest next tokens and their log probabilities, from a float64 implementation in numpy.",
        f"tokens, expected = {ids.tolist()}, {expected}",
        "actual = [round(logprobs[token].item(), 4) for token in tokens]",
        'print("expected: next token", tokens[0], "and log probabilities", expected)',
        'print("actual:   next token", logprobs.argmax().item(), "and log probabilities", actual)',
        "import math",
        "import sys",
        f"sys.exit(0 if all(math.isclose(a, e, abs_tol={case.tolerance * logits.std():.2g}) "
        "for a, e in zip(actual, expected)) else 1)",
    ]


def compare_changed_logits(case: FailedCase) -> Lines:
    """`actual` lists the ids whose logits were changed."""
    if case.raised:
        return ['print("changed the logits of", actual)']
    return [
        f'print("expected: changes at most the logits of {case.expected}")',
        'print("actual:   changes the logits of", actual)',
        "import sys",
        f"sys.exit(0 if set(actual) <= {set(case.expected)} else 1)",
    ]


def compare_reused_tokens(case: FailedCase, prompt_length: int) -> Lines:
    """`actual` is the number of tokens that the last request took from the cache."""
    minimum = case.expected[failing_request(case)]
    return [
        f'print("expected: at least {minimum} of the {prompt_length} prompt tokens come from the cache")',
        'print("actual:  ", actual)',
        "import sys",
        f"sys.exit(0 if actual >= {minimum} else 1)",
    ]


def wrong_output(case: FailedCase, default: int = 0) -> int:
    """The index of the first wrong output of a batch or a session."""
    return case.reported.get("answer", default) if isinstance(case.reported, dict) else default


def failing_request(case: FailedCase) -> int:
    last = len(case.input["requests"]) - 1
    if case.claim == "reused tokens" and not case.raised:
        counts = enumerate(zip(case.actual, case.expected, strict=False))
        return next((index for index, (reused, minimum) in counts if reused < minimum), last)
    return wrong_output(case, last)


def session_outputs(case: FailedCase) -> list[Any]:
    """The `prompt` and `tokens` of each request, up to the one that fails.

    Generated ids depend on the script's weights, so they are given as source code, such as "tokens1[0]".
    """
    outputs: list[Any] = []
    for number, request in enumerate(case.input["requests"][: failing_request(case) + 1], start=1):
        tokens = [f"tokens{number}[{index}]" for index in range(case.input["generate"])]
        outputs.append({"prompt": next_prompt(outputs, request), "tokens": tokens, "name": f"tokens{number}"})
    return outputs


def ids_source(ids: list[Any], outputs: list[Any]) -> str:
    """Source code for a list that may hold the generated ids of `session_outputs`."""
    source = ", ".join(map(str, ids))
    for output in outputs:
        source = source.replace(", ".join(output["tokens"]), f"*{output['name']}")
    return f"[{source}]"


def is_used_in_a_later_prompt(output: Any, outputs: list[Any]) -> bool:
    """Whether a prompt contains ids that this request generated."""
    return any(output["tokens"][0] in other["prompt"] for other in outputs)


def cache_steps(case: FailedCase) -> Steps:
    """Chunks or a History in the form of a BatchHistory. A fork or a switch names the cache that waits."""
    role = case.operation.operation.role  # type: ignore[attr-defined]
    if role is roles.Twin.cached:
        return [("extend", [chunk]) for chunk in case.input]
    steps: Steps = []
    waiting: list[str] = []
    for step, value in case.input:
        if step in ("fork", "switch"):
            waiting.append(f"other{len(waiting) + 1}" if step == "fork" else waiting.pop(0))
            steps.append((step, waiting[-1]))
        else:
            steps.append(
                (step, [value] if step == "extend" and role is not roles.Twin.batch_history else value)
            )
    return steps


def ends_with_comparable_pass(case: FailedCase, steps: Steps) -> bool:
    """A quantized cache is compared with an uncached pass by its median row, which no template does."""
    return steps[-1][0] in ("extend", "extract") and (case.raised or case.claim != "quantized pass")


def fork_lines(step: str, other: str) -> Lines:
    if step == "fork":
        return ["import copy", f"cache, {other} = copy.deepcopy(cache), cache"]
    return [f"cache, {other} = {other}, cache"]


def last_pass(steps: Steps) -> tuple[list[list[int]], int]:
    """All tokens of each row that the last step feeds, and how many of them are new."""
    rows: list[list[int]] = []
    kept: dict[str, list[list[int]]] = {}
    for step, value in steps:
        if step == "extend":
            rows = [row + new for row, new in zip(rows or [[]] * len(value), value, strict=True)]
        elif step == "merge":
            rows = rows + [[id for chunk in chunks for id in chunk] for chunks in value]
        elif step == "trim":
            rows = [row[:-value] for row in rows]
        elif step == "reset":
            rows = []
        elif step == "repeat":
            rows = [row for row in rows for _ in range(value)]
        elif step in ("select", "reorder"):
            rows = [rows[index] for index in value]
        elif step in ("save", "fork"):
            kept[value if step == "fork" else "file"] = rows
        elif step == "load":
            rows = kept["file"]
        elif step == "switch":
            rows, kept[value] = kept[value], rows
    step, value = steps[-1]
    return ([rows[value[0]] + value[1]], len(value[1])) if step == "extract" else (rows, len(value[0]))
