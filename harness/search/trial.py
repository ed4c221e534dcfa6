"""Runs a claim on inputs, and gives each its outcome."""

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

# A restart costs seconds and a hang the whole timeout, so a cell may lose only so many workers.
RESTARTS = 12
RESTARTS_PER_HANG = 6
RECENT_OUTPUTS = 100
SAMPLE = 128  # of each batch
STOPPED = NotJudged("search-stopped", "the search stopped early, after too many crashes", "runtime")
UNREACHABLE = NotJudged("server-unreachable", "the server could not be reached", "runtime")


class Trial(NamedTuple):
    input: Any
    outcome: Outcome
    cases: int = 1  # a pack that holds stands for all of its members, and `input` is the first
    sampled: bool = False  # it is among those that results.json names. Every run picks the same places


class Trials:
    """The trials of one cell."""

    def __init__(self, options: Settings, run_cache: RunCache) -> None:
        self._options = options
        self._run_cache = run_cache
        self.restarts = 0
        self.unreachable = ""  # why someone else's server stopped answering. Earlier findings are kept.
        self._recent: dict[tuple[Pipeline, str], Any] = {}

    @property
    def stopped(self) -> NotJudged | None:
        """Why nothing more is run."""
        if self.unreachable:
            return UNREACHABLE
        return STOPPED if self.restarts >= RESTARTS else None

    def search(self, claim: Claim, source: Source) -> Iterator[list[Trial]]:
        """Batch by batch."""
        for key in self._batches(source):
            if stopped := self.stopped:
                yield [Trial(None, stopped, len(self._run_cache[key]))]
            elif isinstance(source, Sweep) and source.pack > 1:
                yield list(self._packed(claim, source.pack, key))
            else:
                inputs = self._run_cache[key]
                outcomes, step = self.judge(claim, inputs, key), 1 + len(inputs) // SAMPLE
                yield [Trial(inputs[at], each, sampled=at % step == 0) for at, each in enumerate(outcomes)]

    def _batches(self, source: Source) -> Iterator[Hashable]:
        """The key of each batch in the run cache."""
        if source in self._run_cache:
            yield from ((source, index) for index in range(self._run_cache[source]))
            return
        count = 0
        for count, batch in enumerate(source.batches(self._options), start=1):
            self._run_cache[source, count - 1] = batch
            yield source, count - 1
        self._run_cache[source] = count

    def _packed(self, claim: Claim, size: int, key: Hashable) -> Iterator[Trial]:
        packs = cache(lambda: list(chunks(self._run_cache[key], size)))  # seldom needed, and slow to read
        joined = self._run_cache.once(
            (key, "joined"), lambda: [(_join(pack), pack[0], len(pack)) for pack in packs()]
        )
        for index, outcome in enumerate(self.judge(claim, [input for input, _, _ in joined], key)):
            whole, first, count = joined[index]
            sampled = index % (1 + len(joined) // SAMPLE) == 0
            if outcome == HELD:
                yield Trial(first, outcome, count, sampled)
                continue
            alone = self.judge(claim, packs()[index])
            yield Trial(first, alone[0], sampled=sampled)
            yield from map(Trial, packs()[index][1:], alone[1:])
            if isinstance(outcome, Failure) and not failures_in(alone):
                yield Trial(whole, outcome)

    def failures(self, claim: Claim, inputs: list[Any]) -> list[Failure]:
        return failures_in(self.judge(claim, inputs))

    def judge(self, claim: Claim, inputs: list[Any], key: Any = None) -> list[Outcome]:
        """With a `key`, the expected values are cached for the next runtime."""
        expected = self._expected(claim, inputs, key)
        runnable = [x for x, value in zip(inputs, expected, strict=True) if not isinstance(value, NO_ANSWER)]
        outputs = iter(self._outputs(claim.pipeline, runnable))
        outcomes: list[Outcome] = []
        for input, value in zip(inputs, expected, strict=True):
            if isinstance(value, NotJudged):
                outcomes.append(value)
            elif isinstance(value, Raised):
                outcomes.append(_unless_excused(Failure(claim.oracle_runs, input, a_result(None), value)))
            elif isinstance(actual := next(outputs), NotJudged):
                outcomes.append(actual)
            elif claim.holds(input, actual, value):
                outcomes.append(HELD)
            else:
                outcomes.append(_unless_excused(Failure(claim, input, value, actual)))
        return outcomes

    def _expected(self, claim: Claim, inputs: list[Any], key: Any) -> list[Any]:
        expected = claim.expected
        if isinstance(expected, Pipeline):
            return self._outputs(
                expected, list(map(claim.oracle_input, inputs)) if claim.oracle_input else inputs
            )
        if key is None:
            return list(map(expected, inputs))
        answers = partial(
            disk_cached, self._options.effort, expected, inputs, lambda: list(map(expected, inputs))
        )
        return self._run_cache.once((key, expected), answers)

    def _outputs(self, pipeline: Pipeline, inputs: list[Any]) -> list[Any]:
        """Shrinking, or taking a known trigger out, often leads to an input that was run before."""
        if not pipeline.loaded.load.memoize:
            return self._run(pipeline, inputs)
        keys = [(pipeline, repr(each)) for each in inputs]
        new = {key: each for key, each in zip(keys, inputs, strict=True) if key not in self._recent}
        known = self._recent | dict(zip(new, self._run(pipeline, list(new.values())), strict=True))
        self._recent = dict(list(known.items())[-RECENT_OUTPUTS:])
        return [known[key] for key in keys]

    def _run(self, pipeline: Pipeline, inputs: list[Any]) -> list[Any]:
        outputs: list[Any] = []
        while len(outputs) < len(inputs) and not self.stopped:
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
                    outputs[index], self.unreachable = UNREACHABLE, self.unreachable or str(error)
        return outputs + [self.stopped] * (len(inputs) - len(outputs))


NO_ANSWER = (NotJudged, Raised)  # from an oracle


def _unless_excused(failure: Failure) -> Outcome:
    excuse = failure.claim.excuse(failure) if failure.claim.excuse else None
    return replace(excuse, cause="runtime") if excuse else failure


def failures_in(outcomes: Iterable[Outcome]) -> list[Failure]:
    return [outcome for outcome in outcomes if isinstance(outcome, Failure)]


def _join(members: list[Any]) -> Any:
    if isinstance(members[0], str):
        return "".join(members)
    return [item for member in members for item in member]
