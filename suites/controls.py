"""The controls that run before a cache is blamed. docs/caches.md gives the reason for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from llm_conformance.adapters.protocol import Function, Unsupported
from llm_conformance.adapters.recompute import recompute, some_columns
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.runtime import Route, Subject
from llm_conformance.harness.wire import Raised
from llm_conformance.reports.results import Status
from llm_conformance.suites.histories import LONGEST, split
from llm_conformance.suites.measure import TOLERANCE, WEAKEST_BUG, agree, error

HEAD, TAIL = split(11, 9)
PROBE = HEAD + TAIL
OTHER_SEEDS = (1, 2)
ABOVE_NOISE = 3  # a tolerance is at least this many times the measured noise


def measure_noise(twin: Subject, model: Model) -> float:
    """The error between passes that use no cache. Raises Unsupported if the oracle is of no use."""
    uncached = twin.way("uncached")
    whole, head, tail = outputs = [uncached(tokens) for tokens in (PROBE, HEAD, TAIL)]
    for output in outputs:
        if isinstance(output, Raised):
            raise Unsupported(f"the uncached pass fails, so there is no oracle: {output}")
    if error(whole, whole):
        raise Unsupported("the uncached pass gives NaN or equal scores, so there is no oracle")
    noise = error(head, whole[: len(HEAD)]) if len(whole) == len(PROBE) else 0.0
    dtype = twin.runtime.options.dtype
    if dtype != "float32":
        exact = twin.runtime.open(model, "twin", dtype="float32").way("uncached")(PROBE)
        noise = max(noise, error(whole, exact))
    elif noise > WEAKEST_BUG:
        raise Unsupported(
            f"the uncached pass is not causal: later tokens change earlier scores (e = {noise:.2g})"
        )
    if ABOVE_NOISE * noise > WEAKEST_BUG:
        raise Unsupported(
            f"cannot be judged: noise in {dtype} is e = {noise:.2g}, and a bug can be {WEAKEST_BUG}"
        )
    if (power := error(tail, whole[-len(tail) :])) < WEAKEST_BUG:
        raise Unsupported(
            f"the check has no power: dropping the prefix changes the scores by e = {power:.2g}"
        )
    return noise


@dataclass(frozen=True)
class Cache:
    """A cache class of a twin, as its adapter declares it, and what it is held against."""

    twin: Subject
    model: Model
    name: str
    steps: tuple[str, ...] = ()
    tolerance: float = TOLERANCE
    max_tokens: int = LONGEST
    quantized: bool = False
    # Held against one pass on a fresh cache of this class, where the uncached pass differs from that.
    against_itself: bool = False
    crashes: bool = False  # even in one pass

    def way(self, role: str) -> Route:
        return self._trimmed(self.twin.way(role).using(cache=self.name))

    def oracle(self, function: Function = recompute) -> Route:
        role, options = ("one_pass", {"cache": self.name}) if self.against_itself else ("uncached", {})
        oracle = self.twin.way(role).steps[0].function
        return self._trimmed(Route(self.twin).then(function, oracle=oracle, **options))

    def _trimmed(self, route: Route) -> Route:
        return route.then(some_columns) if self.twin.runtime.options.real_weights else route

    @property
    def relation(self) -> Function:
        return partial(agree, tolerance=self.tolerance)

    def holds(self, chunks: list[list[int]]) -> bool:
        return bool(_outcome(self.relation, self.way("cached")(chunks), self.oracle()(chunks)))

    def grade(self, failure: Failure, note: Callable[[str], None] | None = None) -> Status:
        excuse = self._excuse(failure)
        if excuse and note:
            note(excuse)
        return Status.PASS if excuse else Status.FAIL

    def _excuse(self, failure: Failure) -> str | None:
        """Why a failure is the twin's and not the cache's, if the same input holds in another twin."""
        if failure.kind == "hang":
            return None
        claim = failure.claim
        assert isinstance(claim.expected, Route)
        for change in [{"scale": 2}] if failure.raised else [{"seed": seed} for seed in OTHER_SEEDS]:
            try:
                other = self.twin.runtime.open(self.model, "twin", **change)
                actual = replace(claim.route, subject=other)(failure.input)
                expected = replace(claim.expected, subject=other)(failure.input)
            except Unsupported:  # real weights have no other seed, and a checkpoint no other size
                return None
            if _outcome(claim.relation, actual, expected):
                if failure.raised:
                    return f"A crash of the {self.name} cache was set aside: a larger twin is right."
                return f"A difference in the {self.name} cache was set aside as a tie: other weights lack it."
        return None


def _outcome(relation: Function, actual: Any, expected: Any) -> bool:
    return not isinstance(actual, Raised) and not isinstance(expected, Raised) and relation(actual, expected)


def cache_classes(twin: Subject, model: Model) -> list[Cache]:
    """The classes that the adapter declares, the default first, with tolerances above the noise."""
    floor = float(f"{ABOVE_NOISE * measure_noise(twin, model):.2g}")
    classes = [Cache(twin, model, **declared) for declared in twin.way("caches")()]
    return [
        replace(cache, tolerance=max(cache.tolerance, floor), against_itself=cache.quantized)
        for cache in classes
    ]
