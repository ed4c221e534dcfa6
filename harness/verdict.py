"""The exit status of a run."""

from llm_conformance.harness.options import Options
from llm_conformance.reports.results import Result, Status


def fails(result: Result, strict: bool) -> bool:
    return result.status is Status.FAIL or (
        strict and result.status in (Status.WARN, Status.KNOWN, Status.FIXED)
    )


def verdict(results: list[Result], options: Options) -> tuple[int, str]:
    """The exit status, and the reason for it where the counts alone would not show it."""
    if any(fails(result, options.strict) for result in results):
        strict_only = all(result.status is not Status.FAIL for result in results)
        return 1, "With --strict, warn, known and fixed fail too." if strict_only else ""
    if any(result.status is Status.ERROR for result in results):
        return 2, "Some cells could not be judged."
    if not any(result.status.judged for result in results):
        return 2, "Nothing was judged."
    asked_for = [("model", model) for model in options.models]
    asked_for += [("runtime", spec.partition("==")[0]) for spec in options.runtimes]
    for field, name in asked_for:
        # A cell is `missing` if its model or its runtime is. Blame the one whose cells all are.
        own = [result for result in results if getattr(result, field) == name]
        if own and all(result.status is Status.MISSING for result in own):
            return 2, f"{name} was asked for and is missing."
    return 0, ""
