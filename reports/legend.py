"""What each status means, and how to get a cell judged, in plain words."""

import re

from llm_conformance.reports.results import Result, Status

MEANINGS = {
    Status.FAIL: "A fault that is new: no ledger or baseline has it.",
    Status.ERROR: "The check itself could not be finished.",
    Status.KNOWN: "A real fault, which a ledger or the baseline already lists.",
    Status.FIXED: "A listed fault no longer shows.",
    Status.WARN: "Risky, and possibly meant.",
    Status.PASS: "Held on every input that was tried.",
    Status.MISSING: "The runtime is not installed, or the model could not be fetched.",
    Status.UNSUPPORTED: "Not judged: the runtime or the model has nothing that this is about.",
}
NOT_RUN = "This run did not include this cell. To judge it, leave out --runtime, --property and --shard."
# The first whose pattern is found in the reason.
REMEDIES = {
    r"--base\b": "",  # the reason says it
    r"\(see [\w.]+\)|; see [\w.]+": "Mend the fault of that property first.",
    r"has no [\w ]+ operation|runs no |has no \w+$|nothing of this property applies": (
        "The suite knows no call of this runtime that does this for this model, so choose another runtime. "
        "If it does have one, add that to its adapter (docs/adapters.md)."
    ),
    r"chat template": "Judge a model whose chat template does that, such as the profile agent.",
    r"weights|safetensors|tensor": "Give a folder that holds the weights, or add --real-weights.",
    r"": "Judge it with a model or a runtime that has this.",
}


def account(result: Result) -> str:
    """Of a cell with no finding."""
    reason = result.reason.rstrip(".") + "." * bool(result.reason)
    if result.status is Status.MISSING:
        return f"{MEANINGS[result.status]} {reason} `llm-conformance list` shows how to get each runtime."
    if result.status is Status.UNSUPPORTED:
        remedy = next(text for pattern, text in REMEDIES.items() if re.search(pattern, result.reason))
        return f"Not judged: {reason} {remedy}".strip()
    return f"Held on {result.cases:,} inputs, in {result.seconds:.1f} s." + f" Not judged: {reason}" * bool(
        reason
    )
