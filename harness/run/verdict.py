"""The exit status of a run."""

from collections import defaultdict

from llm_conformance.adapters.registry import FILES_RUNTIME, default_runtimes
from llm_conformance.harness.options import Options
from llm_conformance.harness.rules import import_suites_package, properties, suite_of_property
from llm_conformance.reports.coverage import message_if_nothing_judged
from llm_conformance.reports.results import FIX_WITHHELD_NOTE, Result, Status, runtime_label, worst


def result_fails_run(result: Result, strict: bool) -> bool:
    has_unaccepted = result.stale or not all(finding.in_baseline for finding in result.findings)
    return result.status is Status.FAIL or bool(
        strict and has_unaccepted and result.status in (Status.WARN, Status.KNOWN, Status.FIXED)
    )


def undo_fixed_status_if_runtime_fails(results: list[Result]) -> None:
    """A ledger entry's input also passes if the whole feature breaks, so a failing runtime fixed nothing."""
    failing = {
        _model_and_runtime_of(result) for result in results if result.status in (Status.FAIL, Status.ERROR)
    }
    for result in results:
        if result.stale and _model_and_runtime_of(result) in failing:
            result.notes.append(
                f"{FIX_WITHHELD_NOTE} for {', '.join(result.stale)}: its example input passes, "
                f"but {result.runtime} has other failures."
            )
            result.stale = []
            if result.status is Status.FIXED:
                result.status = worst([Status.PASS, *(finding.status for finding in result.findings)])


def _model_and_runtime_of(result: Result) -> tuple[str, str, str | None]:
    return result.model, result.runtime, result.runtime_version


def models_without_tokenizer_checks(results: list[Result]) -> list[str]:
    """The models that were run on every runtime and property, yet had no tokenizer property judged."""
    by_model = defaultdict(list)
    for result in results:
        by_model[result.model].append(result)
    everything = {(runtime, id) for runtime in default_runtimes() for id in properties()}
    return [
        model
        for model, cells in by_model.items()
        if everything <= {(cell.runtime, cell.property) for cell in cells}
        and not model.startswith("tiny:")  # which has none
        and any(cell.runtime_version for cell in cells)
        and not any(map(_is_judged_tokenizer_result, cells))
    ]


def _is_judged_tokenizer_result(result: Result) -> bool:
    return result.status.judged and import_suites_package().judges_tokenizer(
        result.property, result.runtime == FILES_RUNTIME
    )


def exit_code_and_reason(results: list[Result], options: Options) -> tuple[int, str]:
    """The exit status, and the reason for it where the counts alone would not show it."""
    if any(result_fails_run(result, options.strict) for result in results):
        strict_only = all(result.status is not Status.FAIL for result in results)
        return (
            1,
            "The run fails because --strict also counts warnings, known faults, and known faults that no "
            "longer occur."
            if strict_only
            else "",
        )
    if any(result.status is Status.ERROR for result in results):
        return 2, "Some cells could not be judged."
    if nothing := message_if_nothing_judged(results):
        return 2, nothing
    if unread := models_without_tokenizer_checks(results):
        advice = "To run only the checks that need no tokenizer, select them with --property."
        return 2, f"No tokenizer property was judged for {', '.join(unread)}. {advice}"
    for model in options.models:
        own = [result for result in results if result.model == model]
        if own and all(result.status is Status.MISSING for result in own):
            return 2, f"The model {model} was requested, but is not available."
    for protocol in options.protocols if options.shard == (1, 1) else ():
        if not any(protocol in result.protocols for result in results):
            return 2, f"The protocol {protocol} was requested, but nothing was judged through it."
    for name, own in _results_by_requested_name(results, options):
        if all(result.status is Status.MISSING for result in own):
            return 2, f"{name} was requested, but is missing."
        if message_if_nothing_judged(own):
            return 2, f"{name} was requested, but it judged nothing: none of its checks apply."
    return 0, ""


def _results_by_requested_name(results: list[Result], options: Options) -> list[tuple[str, list[Result]]]:
    """Each runtime, property and suite that was named, with its cells. A shard may have none of one."""
    runtimes = {spec.partition("==")[0] for spec in options.runtimes} | {*options.pythons, *options.urls}
    cells = defaultdict(list)
    for result in results:
        if result.runtime in runtimes:
            cells[runtime_label(result)].append(result)
    for result in results:
        for name in {result.property, suite_of_property(result.property)}.intersection(options.properties):
            cells[name].append(result)
    return list(cells.items())
