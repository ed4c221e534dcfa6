"""Runs a claim on inputs, and gives each input an outcome."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from llm_conformance.adapters.errors import CannotJudge, DeclaredAbsent, Raised
from llm_conformance.harness.claim import Claim, Failure, Outcome, a_result
from llm_conformance.harness.outcomes import HELD, NotJudged
from llm_conformance.harness.search.disk_cache import disk_cached
from llm_conformance.harness.search.run_cache import RunCache
from llm_conformance.harness.search.sources import Source, Sweep, chunks
from llm_conformance.harness.settings import Settings
from llm_conformance.harness.workers.pipeline import Pipeline

# A restart costs seconds and a hang costs the whole timeout, so each cell has a budget of restarts.
MAX_RESTARTS = 12
RESTARTS_PER_HANG = 6
MAX_MEMOIZED_OUTPUTS = 100
SAMPLES_PER_BATCH = 128
SEARCH_STOPPED = NotJudged(
    "search-stopped", "testing stopped early, because the runtime crashed or hung too often", "runtime"
)
SERVER_UNREACHABLE = NotJudged("server-unreachable", "the server could not be reached", "runtime")


class Trial(NamedTuple):
    input: Any
    outcome: Outcome
    cases: int = 1  # a pack that passes counts for all of its members; `input` is the first of them
    sampled: bool = False  # recorded in results.json; every run samples the same positions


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
        return SEARCH_STOPPED if self.restarts >= MAX_RESTARTS else None

    def search(self, claim: Claim, source: Source) -> Iterator[list[Trial]]:
        """Yields the trials of each batch of the source."""
        for key in self._batch_keys(source):
            if stop_reason := self.stop_reason:
                yield [Trial(None, stop_reason, len(self._run_cache[key]))]
            elif isinstance(source, Sweep) and source.pack > 1:
                yield list(self._run_packed(claim, source.pack, key))
            else:
                inputs = self._run_cache[key]
                outcomes, stride = self.judge(claim, inputs, key), 1 + len(inputs) // SAMPLES_PER_BATCH
                yield [
                    Trial(inputs[index], outcome, sampled=index % stride == 0)
                    for index, outcome in enumerate(outcomes)
                ]

    def _batch_keys(self, source: Source) -> Iterator[Hashable]:
        """The key of each batch in the run cache."""
        if source in self._run_cache:
            yield from ((source, index) for index in range(self._run_cache[source]))
            return
        count = 0
        for count, batch in enumerate(source.batches(self._options), start=1):
            self._run_cache[source, count - 1] = batch
            yield source, count - 1
        self._run_cache[source] = count

    def _run_packed(self, claim: Claim, size: int, key: Hashable) -> Iterator[Trial]:
        packs = cache(lambda: list(chunks(self._run_cache[key], size)))  # rarely needed, and slow to read
        joined = self._run_cache.get_or_compute(
            (key, "joined"), lambda: [(_concatenate(pack), pack[0], len(pack)) for pack in packs()]
        )
        for index, outcome in enumerate(self.judge(claim, [input for input, _, _ in joined], key)):
            concatenated, first, count = joined[index]
            sampled = index % (1 + len(joined) // SAMPLES_PER_BATCH) == 0
            if outcome == HELD:
                yield Trial(first, outcome, count, sampled)
                continue
            separately = self.judge(claim, packs()[index])
            yield Trial(first, separately[0], sampled=sampled)
            yield from map(Trial, packs()[index][1:], separately[1:])
            if isinstance(outcome, Failure) and not failures_in(separately):
                yield Trial(concatenated, outcome)

    def failures(self, claim: Claim, inputs: list[Any]) -> list[Failure]:
        return failures_in(self.judge(claim, inputs))

    def judge(self, claim: Claim, inputs: list[Any], key: Any = None) -> list[Outcome]:
        """With a `key`, the expected values are cached for the next runtime."""
        expected = self._expected_values(claim, inputs, key)
        runnable = [
            input
            for input, value in zip(inputs, expected, strict=True)
            if not isinstance(value, NO_EXPECTED_VALUE)
        ]
        outputs = iter(self._memoized_outputs(claim.pipeline, runnable))
        outcomes: list[Outcome] = []
        for input, value in zip(inputs, expected, strict=True):
            if isinstance(value, NotJudged):
                outcomes.append(value)
            elif isinstance(value, Raised):
                outcomes.append(_apply_excuse(Failure(claim.oracle_runs, input, a_result(None), value)))
            elif isinstance(actual := next(outputs), NotJudged):
                outcomes.append(actual)
            elif claim.holds(input, actual, value):
                outcomes.append(HELD)
            else:
                outcomes.append(_apply_excuse(Failure(claim, input, value, actual)))
        return outcomes

    def _expected_values(self, claim: Claim, inputs: list[Any], key: Any) -> list[Any]:
        expected = claim.expected
        if isinstance(expected, Pipeline):
            return self._memoized_outputs(
                expected, list(map(claim.oracle_input, inputs)) if claim.oracle_input else inputs
            )
        if key is None:
            return list(map(expected, inputs))
        compute = partial(
            disk_cached, self._options.effort, expected, inputs, lambda: list(map(expected, inputs))
        )
        return self._run_cache.get_or_compute((key, expected), compute)

    def _memoized_outputs(self, pipeline: Pipeline, inputs: list[Any]) -> list[Any]:
        """Shrinking, or removing a known trigger, often produces an input that has already been run."""
        if not pipeline.loaded.load.memoize:
            return self._run(pipeline, inputs)
        keys = [(pipeline, repr(input)) for input in inputs]
        new = {key: input for key, input in zip(keys, inputs, strict=True) if key not in self._memo}
        outputs = self._memo | dict(zip(new, self._run(pipeline, list(new.values())), strict=True))
        self._memo = dict(list(outputs.items())[-MAX_MEMOIZED_OUTPUTS:])
        return [outputs[key] for key in keys]

    def _run(self, pipeline: Pipeline, inputs: list[Any]) -> list[Any]:
        outputs: list[Any] = []
        while len(outputs) < len(inputs) and not self.stop_reason:
            outputs += pipeline.run(inputs[len(outputs) :])
            if isinstance(last := outputs[-1], Raised):
                self.restarts += {"crash": 1, "hang": RESTARTS_PER_HANG}.get(last.type, 0)
        for index, output in enumerate(outputs):
            if isinstance(output, Raised):
                try:
                    pipeline.raise_unless_finding(output)
                except DeclaredAbsent as absent:
                    outputs[index] = NotJudged(absent.capability, str(absent), "capability")
                except CannotJudge as error:
                    if output.blame != "access":
                        raise
                    outputs[index] = SERVER_UNREACHABLE
                    self.unreachable_reason = self.unreachable_reason or str(error)
        return outputs + [self.stop_reason] * (len(inputs) - len(outputs))


NO_EXPECTED_VALUE = (NotJudged, Raised)  # what an oracle returns when it has no answer


def _apply_excuse(failure: Failure) -> Outcome:
    """The failure, or a NotJudged if the claim's `excuse` shows that the mismatch proves nothing."""
    excuse = failure.claim.excuse(failure) if failure.claim.excuse else None
    return replace(excuse, cause="runtime") if excuse else failure


def failures_in(outcomes: Iterable[Outcome]) -> list[Failure]:
    return [outcome for outcome in outcomes if isinstance(outcome, Failure)]


def _concatenate(members: list[Any]) -> Any:
    if isinstance(members[0], str):
        return "".join(members)
    return [item for member in members for item in member]
