"""Runs a claim on inputs, and gives each input an outcome."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from llm_conformance.adapters.errors import CannotJudge, DeclaredAbsent, Raised
from llm_conformance.harness.claim import CaseOutcome, Claim, Failure, expect_any_result
from llm_conformance.harness.outcomes import CASE_PASSED, NotJudged
from llm_conformance.harness.search.disk_cache import disk_cached
from llm_conformance.harness.search.run_cache import RunCache
from llm_conformance.harness.search.sources import Source, Sweep, split_into_batches
from llm_conformance.harness.settings import Settings
from llm_conformance.harness.workers.pipeline import Pipeline

# A restart costs seconds and a hang costs the whole timeout, so each cell has a budget of restarts.
MAX_WORKER_RESTARTS_PER_CELL = 12
RESTARTS_CHARGED_PER_HANG = 6
MAX_MEMOIZED_OUTPUTS = 100
INPUTS_RECORDED_PER_BATCH = 128
STOPPED_AFTER_TOO_MANY_CRASHES = NotJudged(
    "search-stopped", "testing stopped early, because the runtime crashed or hung too often", "runtime"
)
SERVER_UNREACHABLE = NotJudged("server-unreachable", "the server could not be reached", "runtime")


class InputOutcome(NamedTuple):
    input: Any
    outcome: CaseOutcome
    cases: int = 1  # a pack that passes counts for all of its members; `input` is the first of them
    is_recorded_in_results: bool = False  # recorded in results.json; every run samples the same positions


class Trials:
    """Runs the inputs of one cell, and counts the worker restarts that they cause."""

    def __init__(self, options: Settings, run_cache: RunCache) -> None:
        self._options = options
        self._run_cache = run_cache
        self.restarts = 0
        self.unreachable_reason = ""  # why an external server stopped responding; earlier findings are kept
        self._memo: dict[tuple[Pipeline, str], Any] = {}

    @property
    def stop_reason(self) -> NotJudged | None:
        """Why no more inputs are run, or None."""
        if self.unreachable_reason:
            return SERVER_UNREACHABLE
        return STOPPED_AFTER_TOO_MANY_CRASHES if self.restarts >= MAX_WORKER_RESTARTS_PER_CELL else None

    def search(self, claim: Claim, source: Source) -> Iterator[list[InputOutcome]]:
        """Yields the trials of each batch of the source."""
        for key in self._cache_input_batches(source):
            if stop_reason := self.stop_reason:
                yield [InputOutcome(None, stop_reason, len(self._run_cache[key]))]
            elif isinstance(source, Sweep) and source.pack > 1:
                yield list(self._run_inputs_concatenated(claim, source.pack, key))
            else:
                inputs = self._run_cache[key]
                outcomes, stride = (
                    self.judge(claim, inputs, key),
                    1 + len(inputs) // INPUTS_RECORDED_PER_BATCH,
                )
                yield [
                    InputOutcome(inputs[index], outcome, is_recorded_in_results=index % stride == 0)
                    for index, outcome in enumerate(outcomes)
                ]

    def _cache_input_batches(self, source: Source) -> Iterator[Hashable]:
        """The key of each batch in the run cache."""
        if source in self._run_cache:
            yield from ((source, index) for index in range(self._run_cache[source]))
            return
        count = 0
        for count, batch in enumerate(source.input_batches(self._options), start=1):
            self._run_cache[source, count - 1] = batch
            yield source, count - 1
        self._run_cache[source] = count

    def _run_inputs_concatenated(self, claim: Claim, size: int, key: Hashable) -> Iterator[InputOutcome]:
        packs = cache(
            lambda: list(split_into_batches(self._run_cache[key], size))
        )  # rarely needed, and slow to read
        joined = self._run_cache.get_or_compute(
            (key, "joined"), lambda: [(_concatenate_inputs(pack), pack[0], len(pack)) for pack in packs()]
        )
        for index, outcome in enumerate(self.judge(claim, [input for input, _, _ in joined], key)):
            concatenated, first, count = joined[index]
            sampled = index % (1 + len(joined) // INPUTS_RECORDED_PER_BATCH) == 0
            if outcome == CASE_PASSED:
                yield InputOutcome(first, outcome, count, sampled)
                continue
            separately = self.judge(claim, packs()[index])
            yield InputOutcome(first, separately[0], is_recorded_in_results=sampled)
            yield from map(InputOutcome, packs()[index][1:], separately[1:])
            if isinstance(outcome, Failure) and not failures_in(separately):
                yield InputOutcome(concatenated, outcome)

    def failures(self, claim: Claim, inputs: list[Any]) -> list[Failure]:
        return failures_in(self.judge(claim, inputs))

    def judge(self, claim: Claim, inputs: list[Any], key: Any = None) -> list[CaseOutcome]:
        """With a `key`, the expected values are cached for the next runtime."""
        expected = self._expected_values(claim, inputs, key)
        runnable = [
            input
            for input, value in zip(inputs, expected, strict=True)
            if not isinstance(value, TYPES_MEANING_NO_EXPECTED_VALUE)
        ]
        outputs = iter(self._run_pipeline_with_memo(claim.pipeline, runnable))
        outcomes: list[CaseOutcome] = []
        for input, value in zip(inputs, expected, strict=True):
            if isinstance(value, NotJudged):
                outcomes.append(value)
            elif isinstance(value, Raised):
                outcomes.append(
                    _skip_if_mismatch_is_inconclusive(
                        Failure(claim.reference_does_not_raise_claim, input, expect_any_result(None), value)
                    )
                )
            elif isinstance(actual := next(outputs), NotJudged):
                outcomes.append(actual)
            elif claim.holds(input, actual, value):
                outcomes.append(CASE_PASSED)
            else:
                outcomes.append(_skip_if_mismatch_is_inconclusive(Failure(claim, input, value, actual)))
        return outcomes

    def _expected_values(self, claim: Claim, inputs: list[Any], key: Any) -> list[Any]:
        expected = claim.expected
        if isinstance(expected, Pipeline):
            return self._run_pipeline_with_memo(
                expected, list(map(claim.oracle_input, inputs)) if claim.oracle_input else inputs
            )
        if key is None:
            return list(map(expected, inputs))
        compute = partial(
            disk_cached, self._options.effort, expected, inputs, lambda: list(map(expected, inputs))
        )
        return self._run_cache.get_or_compute((key, expected), compute)

    def _run_pipeline_with_memo(self, pipeline: Pipeline, inputs: list[Any]) -> list[Any]:
        """Shrinking, or removing a known trigger, often produces an input that has already been run."""
        if not pipeline.loaded.load.memoize:
            return self._run_pipeline_counting_restarts(pipeline, inputs)
        keys = [(pipeline, repr(input)) for input in inputs]
        new = {key: input for key, input in zip(keys, inputs, strict=True) if key not in self._memo}
        outputs = self._memo | dict(
            zip(new, self._run_pipeline_counting_restarts(pipeline, list(new.values())), strict=True)
        )
        self._memo = dict(list(outputs.items())[-MAX_MEMOIZED_OUTPUTS:])
        return [outputs[key] for key in keys]

    def _run_pipeline_counting_restarts(self, pipeline: Pipeline, inputs: list[Any]) -> list[Any]:
        outputs: list[Any] = []
        while len(outputs) < len(inputs) and not self.stop_reason:
            outputs += pipeline.run(inputs[len(outputs) :])
            if isinstance(last := outputs[-1], Raised):
                self.restarts += {"crash": 1, "hang": RESTARTS_CHARGED_PER_HANG}.get(last.type, 0)
        for index, output in enumerate(outputs):
            if isinstance(output, Raised):
                try:
                    pipeline.raise_unless_runtime_is_at_fault(output)
                except DeclaredAbsent as absent:
                    outputs[index] = NotJudged(absent.capability, str(absent), "capability")
                except CannotJudge as error:
                    if output.blame != "access":
                        raise
                    outputs[index] = SERVER_UNREACHABLE
                    self.unreachable_reason = self.unreachable_reason or str(error)
        return outputs + [self.stop_reason] * (len(inputs) - len(outputs))


TYPES_MEANING_NO_EXPECTED_VALUE = (NotJudged, Raised)  # what an oracle returns when it has no answer


def _skip_if_mismatch_is_inconclusive(failure: Failure) -> CaseOutcome:
    """The failure, or a NotJudged if the claim's `excuse` shows that the mismatch proves nothing."""
    excuse = failure.claim.excuse(failure) if failure.claim.excuse else None
    return replace(excuse, cause="runtime") if excuse else failure


def failures_in(outcomes: Iterable[CaseOutcome]) -> list[Failure]:
    return [outcome for outcome in outcomes if isinstance(outcome, Failure)]


def _concatenate_inputs(members: list[Any]) -> Any:
    if isinstance(members[0], str):
        return "".join(members)
    return [item for member in members for item in member]
