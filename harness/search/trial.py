"""Puts inputs to a claim, and tells which of them fail."""

from collections.abc import Hashable, Iterator
from functools import cache, partial
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.harness.claim import NO_CLAIM, Claim, Failure, a_result
from llm_conformance.harness.options import Options
from llm_conformance.harness.search.disk_cache import disk_cached
from llm_conformance.harness.search.run_cache import RunCache
from llm_conformance.harness.search.sources import Source, Sweep, chunks
from llm_conformance.harness.workers.pipeline import Pipeline
from llm_conformance.reports.results import Status

# A restart costs seconds and a hang the whole timeout, so a cell may lose only so many workers.
RESTARTS = 12
RESTARTS_PER_HANG = 6
RECENT_OUTPUTS = 100

# For each input: a Failure, None if the claim held, or NO_CLAIM if it was not judged.
Verdicts = list[Any]


class Trials:
    """The trials of one cell."""

    def __init__(self, options: Options, run_cache: RunCache) -> None:
        self._options = options
        self._run_cache = run_cache
        self.restarts = 0
        self.declined: list[str] = []  # why some inputs were not judged
        self.unreachable = ""  # why someone else's server ceased to answer. What was found until then stays.
        self._recent: dict[tuple[Pipeline, str], Any] = {}

    @property
    def exhausted(self) -> bool:
        return self.restarts >= RESTARTS or bool(self.unreachable)

    def search(self, claim: Claim, source: Source) -> Iterator[tuple[int, list[Failure]]]:
        """For each batch of the source: how many inputs were judged, and those that failed."""
        for key in self._batches(source):
            if self.exhausted:
                return
            if isinstance(source, Sweep) and source.pack > 1:
                yield self._packed(claim, source.pack, key)
            else:
                yield tally(self.judge(claim, self._run_cache[key], key))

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

    def _packed(self, claim: Claim, size: int, key: Hashable) -> tuple[int, list[Failure]]:
        packs = cache(lambda: list(chunks(self._run_cache[key], size)))  # seldom needed, and slow to read
        joined = self._run_cache.once((key, "joined"), lambda: [(_join(pack), len(pack)) for pack in packs()])
        cases, failures = 0, []
        for index, verdict in enumerate(self.judge(claim, [input for input, _ in joined], key)):
            if verdict is None:
                cases += joined[index][1]
                continue
            judged, alone = tally(self.judge(claim, packs()[index]))
            cases += judged or verdict is not NO_CLAIM
            failures += alone or tally([verdict])[1]
        return cases, failures

    def judge(self, claim: Claim, inputs: list[Any], key: Any = None) -> Verdicts:
        """With a `key`, the expected values are cached for the next runtime."""
        expected = self._expected(claim, inputs, key)
        claimed = []
        verdicts: Verdicts = [NO_CLAIM] * len(inputs)
        for index, value in enumerate(expected):
            if isinstance(value, Raised):
                verdicts[index] = Failure(claim.oracle_runs, inputs[index], a_result(None), value)
            elif value is not NO_CLAIM:
                claimed.append(index)
        outputs = self._outputs(claim.pipeline, [inputs[index] for index in claimed])
        for index, actual in zip(claimed, outputs, strict=True):
            if actual is NO_CLAIM:
                continue
            if not isinstance(actual, Raised) and claim.relation(actual, expected[index]):
                verdicts[index] = None
            else:
                failure = Failure(claim, inputs[index], expected[index], actual)
                if not (claim.void and claim.void(failure)):
                    verdicts[index] = None if failure.status is Status.PASS else failure
        return verdicts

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
        while len(outputs) < len(inputs) and not self.exhausted:
            outputs += pipeline.run(inputs[len(outputs) :])
            if isinstance(last := outputs[-1], Raised):
                self.restarts += {"crash": 1, "hang": RESTARTS_PER_HANG}.get(last.type, 0)
        for index, output in enumerate(outputs):
            if isinstance(output, Raised):
                try:
                    pipeline.raise_unless_finding(output)
                except Unsupported as reason:
                    outputs[index] = NO_CLAIM
                    if str(reason) not in self.declined:
                        self.declined.append(str(reason))
                except CannotJudge as error:
                    if output.blame != "access":
                        raise
                    outputs[index], self.unreachable = NO_CLAIM, self.unreachable or str(error)
        return outputs + [NO_CLAIM] * (len(inputs) - len(outputs))


def tally(verdicts: Verdicts) -> tuple[int, list[Failure]]:
    judged = sum(verdict is not NO_CLAIM for verdict in verdicts)
    return judged, [verdict for verdict in verdicts if isinstance(verdict, Failure)]


def _join(members: list[Any]) -> Any:
    if isinstance(members[0], str):
        return "".join(members)
    return [item for member in members for item in member]
